"""The selector alone, against prompts whose chance of success is known."""

import json
import math
import sys
from collections import Counter

import numpy as np
import pytest
from datasets import ClassLabel, Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from curri_plugins import CurriError, RowResult, SelectionContext, Traversal
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.bins import Bins, find_first_copies
from curri_plugins.curriculum.learnability import Learnability
from curri_plugins.curriculum.signal import gives_gradient


def traverse(count, bins=1, first_copies=None):
    cells = {(k + 1, 1): rows for k, rows in enumerate(np.split(np.arange(count), bins))}
    return Traversal(cells, np.zeros(count), np.zeros(count), 1, np.ones(1, int), 1, 0, first_copies)


def run(rewards, count, steps, size=8, bins=1, first_copies=None, selector=None):
    """`rewards(row, step, rng)`. Returns each step's rows."""
    traversal = traverse(count, bins, first_copies)
    selector = selector or Learnability()
    chosen = []
    for step in range(steps):
        chosen.append(selector(SelectionContext(step + 1, size, traversal, stream(step))).tolist())
        rng = stream("rewards", step)
        selector.report([RowResult(row, None, None, [*map(float, rewards(row, step, rng))]) for row in chosen[-1]])
    return chosen


def passing(chance):
    return lambda row, step, rng: rng.random(4) < chance(row, step)


@pytest.mark.parametrize("others", [0, 1])
def test_with_no_prior_it_finds_the_prompts_whose_rewards_differ(others):
    chosen = run(passing(lambda row, step: others if row % 5 else 0.5), 200, 200)
    assert all(len(set(rows)) == 8 for rows in chosen)
    # A shuffle gives 0.2. Prompts that are never solved take longer to give up on than those that always are.
    assert np.mean(np.array(chosen[100:]) % 5 == 0) > (0.6 if others else 0.45)


def test_bins_guide_it_where_no_prompt_comes_twice_and_it_follows_a_change():
    chosen = np.array(run(passing(lambda row, step: 0.5 * (row // 20_000 == step // 150)), 100_000, 300, bins=5))
    assert np.mean(chosen[50:150] // 20_000 == 0) > 0.7
    assert np.mean(chosen[250:] // 20_000 == 1) > 0.7


def test_a_prompt_that_comes_within_reach_is_found_again():
    chosen = run(passing(lambda row, step: 0.5 * (row < 20 if step < 100 else row >= 80)), 100, 400)
    assert np.mean(np.array(chosen[300:]) >= 80) > 0.6


def test_with_a_dense_reward_it_is_nearly_a_shuffle():
    rows = np.ravel(run(lambda row, step, rng: rng.normal(row, 1 + row % 2, 4), 96, 120, 8, 3))
    assert sorted(rows[:96]) == list(range(96))
    assert set(Counter(rows).values()) <= {8, 9, 10, 11}


@pytest.mark.parametrize("dense_offset", [0, -10])
@pytest.mark.parametrize(("count", "bins"), [(24, 1), (24, 2), (10_000, 2)])
def test_a_sparse_task_beside_a_dense_one_keeps_its_share(count, bins, dense_offset):
    def rewards(row, step, rng):
        return rng.random(4) < 0.03 if row < count // 2 else dense_offset + rng.random(4)

    assert np.mean(np.array(run(rewards, count, 150, size=4, bins=bins)) < count // 2) > 0.42  # A shuffle gives 0.5.


SCALES = st.lists(st.sampled_from([1e-3, 1, 100, 1e6, 1e30, -7]), min_size=4, max_size=4)
OFFSETS = st.sampled_from([0, -100, 1e6])


@settings(max_examples=20)
@given(SCALES, OFFSETS)
def test_no_task_gains_by_its_scale(scales, offset):
    def rewards(row, step, rng):
        return offset + scales[row % 4] * rng.permutation([0, 0, 1, row % 2])

    assert set(Counter(np.ravel(run(rewards, 48, 30, bins=4))).values()) == {5}


@settings(max_examples=20)
@given(SCALES, st.sampled_from([0, -100, 1e30, math.inf, math.nan]), st.sampled_from([1, 4]))
def test_no_prompt_whose_rewards_always_differ_is_starved(scales, outlier, bins):
    def rewards(row, step, rng):
        """Every third prompt ties, and two prompts sometimes get an outlier."""
        extra = outlier if row in (1, 2) and rng.random() < 0.3 else 0
        return [0, 0, extra, scales[row // 12] * (row % 3 > 0)]

    visits = Counter(np.ravel(run(rewards, 48, 150, bins=bins)))
    share_of_a_shuffle = min(visits[row] for row in range(48) if row % 3) / 25
    assert share_of_a_shuffle >= 1


def test_a_rare_large_penalty_does_not_change_how_the_other_prompts_count():
    def rewards(row, step, rng):
        return [0, 1, 0, -100 if row < 2 and rng.random() < 0.5 else 1]

    assert set(Counter(np.ravel(run(rewards, 48, 60))).values()) == {10}


HOSTILE = st.floats() | st.sampled_from([0, 1, sys.float_info.max, -sys.float_info.max, 5e-324])


@settings(max_examples=60)
@given(st.lists(st.lists(HOSTILE, max_size=4), min_size=1, max_size=6), st.integers(1, 9), st.integers(1, 5), st.data())
def test_it_ends_and_resumes_exactly_on_any_rewards(groups, count, size, data):
    signals = data.draw(st.lists(st.none() | st.booleans(), min_size=len(groups), max_size=len(groups)))
    traversal = traverse(count, first_copies=np.arange(count) // 2 * 2)
    selector = Learnability(data.draw(st.sampled_from([None, "task"])))
    for step, (rewards, signal) in enumerate(zip(groups, signals, strict=True)):
        rows = selector(SelectionContext(step + 1, size, traversal, stream(step))).tolist()
        assert len(rows) == size
        assert set(rows) <= set(range(count))
        resumed = Learnability(selector.followed_reward)
        resumed.load_state_dict(json.loads(json.dumps(selector.state_dict(), allow_nan=False)))
        for each in (selector, resumed):
            each.report([RowResult(row, None, None, rewards, {"task": rewards[1:]}, signal) for row in rows])
        assert json.dumps(resumed.state_dict()) == json.dumps(selector.state_dict())


def test_an_empty_traversal_raises_an_error():
    with pytest.raises(CurriError, match="no prompts to choose from"):
        Learnability()(SelectionContext(1, 2, traverse(0), stream(0)))


def test_restored_estimates_that_are_not_numbers_are_learnt_again():
    rewards = passing(lambda row, step: 0 if row % 5 else 0.5)
    run(rewards, 100, 5, selector=(broken := Learnability()))
    broken._arrays["sum"][:50] = broken._arrays["bin_sum"][:] = math.nan
    (selector := Learnability()).load_state_dict(broken.state_dict())
    assert np.mean(np.array(run(rewards, 100, 100, selector=selector)[50:]) % 5 == 0) > 0.6


def test_copies_of_a_prompt_share_what_is_learnt():
    def useful_share(count, first_copies=None):
        chosen = run(passing(lambda row, step: 1 if row % 5 else 0.5), count, 150, first_copies=first_copies)
        return np.mean(np.array(chosen[75:]) % 5 == 0)

    assert useful_share(10_000, np.arange(10_000) % 100) > useful_share(100) - 0.05 > 0.6
    assert useful_share(10_000) < 0.4


def test_estimates_that_were_stored_for_each_copy_are_pooled():
    run(passing(lambda row, step: 1 if row % 5 else 0.5), 2000, 60, selector=(selector := Learnability()))
    context = SelectionContext(61, 200, traverse(2000, first_copies=np.arange(2000) % 20), stream(0))
    assert np.mean(selector(context) % 5 == 0) > 0.9


def test_copies_are_rows_that_differ_only_in_an_id():
    rows = Dataset.from_dict({"prompt": ["a", "b", "a", "A", "a", "b"], "id": [0, 1, 2, 3, 4, 1]})
    assert find_first_copies(rows).tolist() == [0, 1, 0, 3, 0, 1]
    assert find_first_copies(rows.select([5, 4, 1])).tolist() == [0, 1, 0]
    assert find_first_copies(rows, bins=np.array([0, 0, 1, 0, 0, 0])).tolist() == [0, 1, 2, 3, 0, 1]
    assert find_first_copies(rows.add_column("answer", list("xxyxxx"))).tolist() == [0, 1, 2, 3, 0, 1]
    assert find_first_copies(rows, whole_rows=True).tolist() == [0, 1, 2, 3, 4, 1]
    assert find_first_copies(rows.with_transform(lambda batch: batch)).tolist() == [0, 1, 2, 3, 4, 1]
    assert find_first_copies(rows.add_column("image", list("uvwxyz"))) is None
    assert find_first_copies(rows.select([0, 1])) is None


@pytest.mark.parametrize(
    ("rewards", "is_trained", "expected"),
    [
        ([0, 0, 0, 4], None, True),
        ([0, 0, 0, 4], [True, True, True, False], True),  # The masked response still lifts the mean to 1.
        ([0, 1, 2], [False, True, False], False),
        ([0, 4], [False, False], False),
        ([0, 4, math.inf, math.nan], None, True),
        ([1, -math.inf], None, False),
        ([0.3, float(np.float32(0.1) + np.float32(0.2))], None, False),
        ([2e6, 2e6 + 1], None, True),
        ([sys.float_info.max] * 3 + [-sys.float_info.max], None, True),
    ],
)
def test_a_group_gives_a_gradient_if_an_advantage_reaches_the_loss(rewards, is_trained, expected):
    assert gives_gradient(rewards, is_trained) == expected


@pytest.mark.parametrize(
    ("values", "names", "of_row"),
    [
        (["b", "a", None, "b"], ["", "a", "b"], [2, 1, 0, 2]),
        ([True, False, True], ["false", "true"], [1, 0, 1]),
        (["Level 2", "3"], ["3", "Level 2"], [1, 0]),
    ],
)
def test_each_category_is_a_bin(values, names, of_row):
    bins = Bins.of_categories(Dataset.from_dict({"c": values}), "c")
    assert (bins.names, bins.of_row.tolist()) == (names, of_row)


def test_labels_are_categories_and_numbers_are_not():
    numbers = Dataset.from_dict({"c": [1, 0, 1], "typed": ["1.5", "2", "3"]})
    assert [Bins.of_categories(numbers, name) for name in ("c", "typed")] == [None, None]
    bins = Bins.of_categories(numbers.cast_column("c", ClassLabel(names=["sums", "maps"])).select([1, 2]), "c")
    assert [bins.names[number] for number in bins.of_row] == bins.names == ["sums", "maps"]
    with pytest.raises(CurriError, match="1,001 different values"):
        Bins.of_categories(Dataset.from_dict({"c": [f"id{n}" for n in range(1001)]}), "c")
