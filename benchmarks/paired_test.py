"""False alarms and power of the verdict, by simulation: `python -m benchmarks.paired_test`.

Each scenario draws independent prompts with a known true difference, and returns the outcome of the product's test.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from curri_plugins.base.intervals import paired_test
from curri_plugins.evaluation.comparing.results import paired_test_over_seeds
from curri_plugins.evaluation.statistics import length_controlled, outcome, rate

Scenario = Callable[[np.random.Generator, int], str]

# Prompts: the fewest that get a verdict, a small held-out set, and a large one.
SIZES = (20, 75, 300)


def judged(rng: np.random.Generator, prompts: int, wins: float, losses: float) -> str:
    """One comparison for each prompt, which is won, lost or tied."""
    values = rng.choice([1, 0, 0.5], prompts, p=[wins, losses, 1 - wins - losses])
    return rate(list(enumerate(values.tolist())))["test"]["outcome"]


def ranked(rng: np.random.Generator, prompts: int, accuracy: float) -> str:
    """From 1 to 10 pairs for each prompt. A prompt has its own accuracy, so its pairs are correlated."""
    owners = np.repeat(np.arange(prompts), rng.integers(1, 11, prompts))
    is_right = rng.random(len(owners)) < rng.beta(accuracy, 1 - accuracy, prompts)[owners]
    return rate(list(zip(owners.tolist(), is_right.astype(float).tolist(), strict=True)))["test"]["outcome"]


def rewards(rng: np.random.Generator, prompts: int, gain: float) -> str:
    """Half of the prompts tie. On the others, the reward differs by `gain` plus standard normal noise."""
    return paired_test(rng.normal(gain, 1, prompts) * (rng.random(prompts) < 0.5)).outcome


def skewed(rng: np.random.Generator, prompts: int, bound: float | None) -> str:
    """Small gains on nine prompts in ten, which a large loss on the tenth cancels."""
    return paired_test(np.where(rng.random(prompts) < 0.9, 0.05, -0.45), bound).outcome


def verbose(rng: np.random.Generator, prompts: int, gain: float, noise: float = 1.0) -> str:
    """The model is usually the longer one, and the judge rewards length. `gain` is its lead at equal lengths."""
    gaps = rng.normal(40, 60, prompts)
    margins = gain + 2 * np.tanh(gaps / 72) + noise * rng.logistic(size=prompts)
    return length_controlled(list(enumerate(map(outcome, margins))), gaps)["test"]["outcome"]


def seeded(rng: np.random.Generator, prompts: int, gain: float) -> str:
    """Two arms of a comparison with five seeds. Each seed shifts its wins, and 70% of the results tie."""
    wins = rng.random((5, prompts)) < 0.5 + gain + rng.normal(0, 0.05, (5, 1)) + rng.uniform(-0.3, 0.3, prompts)
    return paired_test_over_seeds((2.0 * wins - 1) * (rng.random((5, prompts)) < 0.3)).outcome


EQUAL: dict[str, Scenario] = {
    "no ties": partial(judged, wins=0.5, losses=0.5),
    "80% ties": partial(judged, wins=0.1, losses=0.1),
    "1 to 10 correlated pairs a prompt": partial(ranked, accuracy=0.5),
    "real differences, half of them 0": partial(rewards, gain=0),
    "a rate with small gains and rare large losses": partial(skewed, bound=0.5),
    "length-controlled, with a judge that likes length": partial(verbose, gain=0),
    "compare, with 5 seeds and 70% ties": partial(seeded, gain=0),
}
BETTER: dict[str, Scenario] = {
    "65% wins, no ties": partial(judged, wins=0.65, losses=0.35),
    "18% wins, 80% ties, 2% losses": partial(judged, wins=0.18, losses=0.02),
    "65% accuracy on 1 to 10 correlated pairs": partial(ranked, accuracy=0.65),
    "real differences, half of them 0, the others of half a standard deviation": partial(rewards, gain=0.5),
    "length-controlled, 73% wins at equal lengths": partial(verbose, gain=1),
    "compare, with 5 seeds, 70% ties and 65% wins among the others": partial(seeded, gain=0.15),
}
HARD: dict[str, Scenario] = {
    "unbounded differences with small gains and rare large losses": partial(skewed, bound=None),
    "length-controlled, with a judge that sees only length": partial(verbose, gain=0, noise=0),
}


def shares(scenario: Scenario, prompts: int, tries: int) -> tuple[float, float]:
    """Return how often the outcome is "better", and how often "worse"."""
    rng = np.random.default_rng(0)
    outcomes = Counter(scenario(rng, prompts) for _ in range(tries))
    return outcomes["better"] / tries, outcomes["worse"] / tries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=2000)
    tries = parser.parse_args().tries
    print(f'"better" / "worse" on {SIZES} prompts')
    for title, scenarios in (("Equal models", EQUAL), ("Equal models, hard cases", HARD), ("A better model", BETTER)):
        print(title)
        for name, scenario in scenarios.items():
            cells = ("{:.1%} / {:.1%}".format(*shares(scenario, prompts, tries)) for prompts in SIZES)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
