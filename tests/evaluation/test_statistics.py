import numpy as np
import pytest
from scipy.stats import ttest_1samp

from curri_plugins.evaluation.comparing.results import mean_with_interval, summarise
from curri_plugins.evaluation.statistics import length_controlled
from curri_plugins.health import SampleStatistics


@pytest.mark.parametrize("seeds", [2, 3, 8])
@pytest.mark.parametrize("spreads", [(0, 0, 1), (1, 0, 0.1), (0, 1, 0.1), (0.4, 0.3, 1), (1, 1, 1)])
def test_the_interval_covers_whether_seeds_prompts_or_neither_vary(seeds, spreads):
    rng, shapes = np.random.default_rng(0), ((seeds, 1), (1, 30), (seeds, 30))
    draws = (sum(rng.normal(0, s, shape) for s, shape in zip(spreads, shapes, strict=True)) for _ in range(400))
    covered = [low < 0 < high for _, (low, high) in map(mean_with_interval, draws)]
    assert np.mean(covered) > 0.92


def test_with_one_source_of_variance_it_is_the_t_interval():
    values = np.random.default_rng(0).normal(size=9)
    expected = pytest.approx(list(ttest_1samp(values, 0).confidence_interval()))
    assert mean_with_interval(np.tile(values, (3, 1)))[1] == expected
    assert mean_with_interval(np.tile(values, (3, 1)).T)[1] == expected


def summary(values, degenerate=(), is_share=True, start=0):
    """`values` has (seeds, prompts) for each arm."""
    trial = {"state": "complete", "value": 0, "parameters": {}, "looks": []}
    run = {"seconds": 1, "folder": "", "health": {"troubles": [], "warned": []}}
    finals = {
        name: [
            run
            | {
                "values": list(row),
                "start": list(start + 0 * np.array(row)),
                "state": "degenerate" if name in degenerate else "complete",
            }
            for row in rows
        ]
        for name, rows in values.items()
    }
    return summarise({name: [trial] for name in values}, finals, is_share)


def verdict(seeds=3, degenerate=(), size=40, **gains):
    rng = np.random.default_rng(0)
    prompts = rng.normal(size=size)
    values = {name: prompts + gain + rng.normal(0, 0.1, (seeds, size)) for name, gain in gains.items()}
    found = summary(values, degenerate, start=prompts)
    return found["winner"], found["verdict"]


def test_the_interval_of_a_share_ends_at_0_and_1():
    values = {"a": [[1, 1, 1, 0], [0, 0, 1, 0]]}
    low, high = summary(values, is_share=False)["arms"]["a"]["interval"]
    assert low < 0 < 1 < high
    assert summary(values)["arms"]["a"]["interval"] == [0, 1]


def test_who_wins():
    assert verdict(a=0, b=0.2) == (
        "b",
        "b is better than a, and than the initial model.",
    )  # Only as a paired difference does it show.
    assert verdict(a=0.2, b=0, c=0)[0] == "a"
    assert verdict(a=0, b=0)[0] is None
    assert "no detectable difference" in verdict(a=1, b=1, c=0)[1]
    assert verdict(seeds=1, a=0, b=5)[0] is None
    assert verdict(degenerate="b", a=2, b=5)[0] == "a"
    assert verdict(degenerate="b", a=0, b=5)[0] is None  # It is no better than untrained.
    assert verdict(a=-1, b=-2) == (None, "No arm beats the initial model: the best, a, is worse than it.")
    assert "too little data" in verdict(size=8, a=1, b=1)[1]
    assert verdict(size=19, a=0, b=5)[0] is None
    assert verdict(degenerate="ab", a=0, b=5)[0] is None


def test_wins_that_length_explains_are_taken_out():
    rng = np.random.default_rng(0)
    gaps = rng.normal(40, 60, 600)

    def rates(advantage, slope):
        wins = rng.random(600) < 1 / (1 + np.exp(-advantage - slope * np.tanh(gaps / 72)))
        return wins.mean(), length_controlled(list(enumerate(wins.astype(float))), gaps)

    raw, controlled = rates(0, 4)
    assert controlled["interval"][0] < 0.5 < controlled["interval"][1] < 0.62 < raw
    raw, controlled = rates(1, 0)
    assert controlled["rate"] == pytest.approx(raw, abs=0.03)
    assert length_controlled([(0, 1.0), (1, 0.5), (2, 0.0), (3, 1.0)], [0] * 4)["rate"] == pytest.approx(
        0.625, abs=0.01
    )


def test_repetition_and_diversity_by_hand():
    # The bigrams are (·,1) (1,1) (1,1) (1,1) and (·,1) (1,2): two of four repeat in the first, and three of six differ.
    found = SampleStatistics.of([[1, 1, 1, 1], [1, 2]], [False, True])
    assert found == SampleStatistics(repetition=0.25, diversity=0.5, length=3, ended_share=0.5)
