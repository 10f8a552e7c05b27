import itertools
import warnings

import numpy as np
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from curri_plugins import CurriWarning
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling import stored
from curri_plugins.sampling.groups import draw_responses


def pool(pairs, scores=None, needs_scores=False):
    """Each group, as the reward of each of its responses."""
    rows = [{"prompt": "p", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    for row, (high, low) in zip(rows, scores or (), strict=False):
        row |= {"score_chosen": high, "score_rejected": low}
    _, pools = stored.pool(Dataset.from_list(rows), resolve("loss", "regression" if needs_scores else "lipo"))
    found = (pools[index] for index in range(len(pools)))
    return [[(pairs[m // 2][m % 2], r) for m, r in zip(each.members, each.rewards, strict=True)] for each in found]


def closure(pairs):
    known = set(pairs)
    while more := {(a, d) for (a, b), (c, d) in itertools.product(known, known) if b == c} - known:
        known |= more
    return known


@given(st.lists(st.tuples(*[st.sampled_from("abcde")] * 2), min_size=1, max_size=7))
def test_pooling_loses_no_preference_and_invents_none(pairs):
    with warnings.catch_warnings(action="ignore"):
        groups = pool(pairs)
    implied = {(a, b) for group in groups for (a, high), (b, low) in itertools.permutations(group, 2) if high > low}
    assert set(pairs) <= implied <= closure(pairs)


@pytest.mark.parametrize("pairs", [["ab", "bc", "ca"], ["ab", "cd"], ["ab", "ba"]])
def test_what_makes_no_ranking_stays_apart(pairs):
    with pytest.warns(CurriWarning, match="1 prompts have preferences that make no single ranking"):
        assert pool(pairs) == [[(better, 1), (worse, 0)] for better, worse in pairs]


def test_scores_pool_pairs_that_were_never_compared():
    assert pool(["ab", "cd"], [(4, 1), (3, 2)], needs_scores=True) == [[("a", 4), ("b", 1), ("c", 3), ("d", 2)]]


def test_scores_on_no_common_scale_are_not_mixed():
    pairs, scores = ["ab", "bc"], [(1, 0), (1, 0)]
    with pytest.warns(CurriWarning, match="scores that disagree"):
        assert pool(pairs, scores, needs_scores=True) == [[("a", 1), ("b", 0)], [("b", 1), ("c", 0)]]
    assert pool(pairs, scores) == [[("a", 2), ("b", 1), ("c", 0)]]


@pytest.mark.parametrize("scores", [(1, 1), (0, 1)])
def test_hard_labels_follow_the_label_where_the_scores_do_not(scores):
    assert pool(["ab"], [scores]) == [[("a", 1), ("b", 0)]]


@given(st.lists(st.integers(0, 2), min_size=2, max_size=12), st.integers(2, 6), st.integers(0, 10), st.integers(0, 99))
def test_a_draw_has_distinct_responses_and_a_preference_if_the_group_has_one(rewards, size, replayed, seed):
    replayed = min(replayed, len(rewards) - 2)
    drawn = draw_responses(rewards, replayed, size, np.random.default_rng(seed))
    assert len(set(drawn)) == len(drawn) == min(size, len(rewards))
    assert len({rewards[index] for index in drawn}) >= min(2, len(set(rewards)))
    assert sum(index < len(rewards) - replayed for index in drawn) >= min(size // 2, len(rewards) - replayed)
