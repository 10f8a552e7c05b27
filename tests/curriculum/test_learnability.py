"""The selector alone, against prompts whose chance of success is known."""

from collections import Counter

import numpy as np
import pytest
from datasets import ClassLabel, Dataset

from curri_plugins import CurriError, RowResult, SelectionContext, Traversal
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.bins import Bins
from curri_plugins.curriculum.learnability import Learnability


def run(rewards, count, steps, size=8, bins=1):
    """`rewards(row, step, rng)`. Returns each step's rows."""
    cells = {(k + 1, 1): rows for k, rows in enumerate(np.split(np.arange(count), bins))}
    traversal = Traversal(cells, np.zeros(count), np.zeros(count), 1, np.full(steps, size), 1, 0)
    selector, chosen = Learnability(), []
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
    assert np.mean(np.array(chosen[100:]) % 5 == 0) > 0.6  # A shuffle gives 0.2.


def test_bins_guide_it_where_no_prompt_comes_twice_and_it_follows_a_change():
    chosen = np.array(run(passing(lambda row, step: 0.5 * (row // 20_000 == step // 150)), 100_000, 300, bins=5))
    assert np.mean(chosen[50:150] // 20_000 == 0) > 0.7
    assert np.mean(chosen[250:] // 20_000 == 1) > 0.7


def test_a_prompt_that_comes_within_reach_is_found_again():
    chosen = run(passing(lambda row, step: 0.5 * (row < 20 if step < 100 else row >= 80)), 100, 400)
    assert np.mean(np.array(chosen[300:]) >= 80) > 0.6


def test_with_a_dense_reward_it_is_nearly_a_shuffle():
    rows = np.ravel(run(lambda row, step, rng: rng.normal(row, 1 + row % 2, 4), 96, 120, bins=3))
    assert sorted(rows[:96]) == list(range(96))
    assert set(Counter(rows).values()) <= {8, 9, 10, 11}


def test_the_scale_of_the_rewards_does_not_matter():
    def rewards(row, step, rng):
        return (rng.random(4) < row / 40) + 0.001 * rng.random(4)  # A small penalty, such as for length, breaks ties.

    chosen = run(rewards, 80, 60)
    assert run(lambda *given: 128 * rewards(*given) - 256, 80, 60) == chosen
    assert np.mean(np.array(chosen[30:]) < 40) > 0.8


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
