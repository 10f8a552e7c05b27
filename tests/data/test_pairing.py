import warnings
from collections import Counter

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from curri_plugins import CurriWarning, Ranking, load_preferences
from curri_plugins.data.preferences import PAIRINGS, Pairing
from tests import tiny


@given(st.lists(st.integers(0, 3), min_size=2, max_size=14))
def test_balanced_makes_the_fewest_pairs_that_hold_every_response_evenly(scores):
    assume(len(set(scores)) > 1)
    scores.sort(reverse=True)
    pairs = list(PAIRINGS["balanced"](scores))
    assert all(scores[better] > scores[worse] for better, worse in pairs)
    # A pair holds two responses, and at most one of those that are tied with each other.
    assert len(set(pairs)) == len(pairs) == max(-(-len(scores) // 2), *Counter(scores).values())
    uses = Counter(index for pair in pairs for index in pair)
    assert sorted(uses) == [*range(len(scores))]
    for score in scores:
        counts = [count for index, count in uses.items() if scores[index] == score]
        assert max(counts) - min(counts) <= 1


def test_balanced_counts_the_repeats_that_it_leaves_out():
    rows = [{"prompt": "p", "responses": list("aaabcd"), "scores": [0, 1, 1, 1, 1, 0]}]
    with pytest.warns(CurriWarning, match="1 repeated responses.*1 repeats of a response with another score"):
        data = load_preferences(rows, "balanced")
    assert [row["chosen"] + row["rejected"] for row in data] == ["ad", "bd", "cd"]


@pytest.mark.parametrize(("scores", "warns"), [([1, 1, 1, 0], True), ([1, 1, 0, 0], False), ([3, 2, 2, 2], False)])
def test_top_warns_when_it_leaves_out_most_of_the_best(scores, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        load_preferences([{"prompt": "p", "responses": list("abcd"), "scores": scores}], "top")
    assert any("only 1 of the 3" in str(warning.message) for warning in caught) == warns


@given(st.lists(st.integers(0, 3), min_size=2, max_size=9).filter(lambda scores: len(set(scores)) > 1))
def test_the_default_pairs_leave_no_response_out(scores):
    responses = [(f"r{number}", score) for number, score in enumerate(scores)]
    pairs = [
        pair for pair in Pairing("auto", Counter())(Ranking("p", responses)) if pair.score_chosen > pair.score_rejected
    ]
    assert {text for pair in pairs for text in (pair.chosen, pair.rejected)} == {text for text, _ in responses}


def test_the_default_pairs_use_every_right_solution(shared_data):
    rows = tiny.lines(shared_data / "gsm8k_solutions.jsonl")
    right = {
        (row["prompt"], text)
        for row in rows
        for text, score in zip(row["responses"], row["scores"], strict=True)
        if score and not all(row["scores"])
    }
    assert {(row["prompt"], row["chosen"]) for row in load_preferences(rows)} == right
