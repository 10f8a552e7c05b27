import itertools
import math
from collections import Counter

import numpy as np
import pytest

from curri_plugins import Candidate, SamplingContext, Source
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import resolve
from curri_plugins.theory import run_bandit

REWARDS, IMPLICIT = [0.0, 0.3, 2.5, 1.0], [0.0, -1.5, 0.2, 0.4]
PAIRS = list(itertools.combinations(range(4), 2))


def picks(plugin, rewards=REWARDS, implicit=IMPLICIT, count=4000):
    candidates = [Candidate("", *values) for values in zip(rewards, implicit, strict=True)]
    context = SamplingContext({}, 1, np.random.default_rng(0))
    return [calls.pick(plugin, candidates, context) for _ in range(count)]


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        ("pair_picker", "mix_r", REWARDS),
        ("pair_picker", "mix_p", IMPLICIT),
        ("pair_picker", "uniform", [0] * 4),
        ("pair_sampler", "mix_r", REWARDS),
    ],
)
def test_pairs_are_drawn_by_the_theorys_clipped_weights(kind, name, values):
    drawn = picks(resolve(kind, name, **({} if name == "uniform" else {"reward_margin": 2})))
    weights = np.array([2 + math.exp(z) + math.exp(-z) for a, b in PAIRS for z in [min(abs(values[a] - values[b]), 2)]])
    counts = Counter(tuple(sorted(choice[:2])) for choice in drawn)
    assert [counts[pair] / len(drawn) for pair in PAIRS] == pytest.approx(weights / weights.sum(), abs=0.02)
    assert drawn[0].weight == pytest.approx(weights.mean() / 4 if kind == "pair_picker" else 1)


@pytest.mark.parametrize("name", ["mix_r", "mix_p"])
def test_the_weighted_pick_takes_the_theorys_step_in_expectation(name):
    rewards = np.array(REWARDS)
    before, after = run_bandit(rewards, name, steps=2).implicit_rewards
    step = np.zeros(4)
    for a, b, weight in (drawn := picks(resolve("pair_picker", name, reward_margin=9), rewards, before)):
        error = 1 / (1 + math.exp(rewards[b] - rewards[a])) - 1 / (1 + math.exp(before[b] - before[a]))
        step[[a, b]] += weight * error * np.array([1, -1]) / len(drawn)
    # The theory sums w over the 6 pairs and divides by the 4 arms. Ours is the mean of w / 4.
    assert 6 * step == pytest.approx(after - before, abs=0.07 * np.abs(after - before).max())


def test_best_and_worst_are_two_candidates_even_in_a_tie():
    plugin = resolve("pair_picker", "best_worst")
    assert picks(plugin, count=1) == [(2, 0, 1)]
    assert picks(plugin, [1] * 4, count=1) == [(3, 0, 1)]


@pytest.mark.parametrize(
    ("source", "margin", "kept"), [((1.5, -0.5), 0.9, 1), ((1.5, -0.5), -2, 0.410), ((1, 0), 9, 1)]
)
def test_mix_p_star_rejects_mixed_pairs_with_a_wide_margin(source, margin, kept):
    sampler, context = resolve("pair_sampler", "mix_p_star"), SamplingContext({}, 1, np.random.default_rng(0))
    candidates = [Candidate("", math.nan, value, Source(*source)) for value in (margin, 0)]
    answers = [calls.redraw(sampler, candidates, context) for _ in range(3000)]
    assert answers.count(None) / 3000 == pytest.approx(kept, abs=0.025)  # cosh 1 / cosh 2 = 0.410
    assert set(answers) <= {None, ((1, 0), (1, 0))}
