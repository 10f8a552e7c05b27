"""Rates, with intervals."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import bootstrap

from curri_plugins.base.intervals import widened
from curri_plugins.base.seeds import stream

_RESAMPLES = 2000
_PENALTIES = np.array([0.01, 0.1])
"""Of the intercept and the slope."""

Outcome = tuple[int, float]
"""A question's number, and 1 for a win, ½ for a tie or 0 for a loss."""


def outcome(margin: float) -> float:
    return (1 + float(np.sign(margin))) / 2


def by_question(outcomes: Iterable[Outcome]) -> dict[int, float]:
    """Each one's mean. A question counts once in any figure, however many pairs or turns it has."""
    values: defaultdict[int, list[float]] = defaultdict(list)
    for question, value in outcomes:
        values[question].append(value)
    return {question: fmean(values[question]) for question in sorted(values)}


def mean_and_interval(outcomes: Sequence[Outcome], seed: int) -> dict[str, Any]:
    means = np.array([*by_question(outcomes).values()])
    return {"mean": float(means.mean()), "interval": _bootstrap(lambda drawn: means[drawn].mean(), len(means), seed)}


def rate(outcomes: Sequence[Outcome], seed: int) -> dict[str, Any]:
    """The share of wins, with a tie as half of one."""
    values, (mean, interval) = [value for _, value in outcomes], mean_and_interval(outcomes, seed).values()
    counts = {name: values.count(value) for name, value in (("wins", 1), ("ties", 0.5), ("losses", 0))}
    return {"rate": mean, "interval": widened(interval, mean, _trials(outcomes)), "count": len(values), **counts}


def length_controlled(outcomes: Sequence[Outcome], gaps: Sequence[float], seed: int) -> dict[str, Any]:
    """The win rate that a logistic fit expects at equal lengths, after Length-Controlled AlpacaEval (arXiv 2404.04475).

    `gaps` are the model's lengths less the baseline's. A light L2 penalty keeps the fit finite.
    """
    questions, values = (np.array(column) for column in zip(*outcomes, strict=True))
    _, owners, sizes = np.unique(questions, return_inverse=True, return_counts=True)
    scale = np.sqrt(np.mean(np.square(gaps))) or 1.0
    features = np.stack([np.ones(len(values)), np.tanh(np.asarray(gaps) / scale)], axis=1)

    def fit(drawn: np.ndarray) -> float:
        if values.min() == values.max():  # There is nothing for length to explain.
            return float(values[0])
        weights = (np.bincount(drawn, minlength=len(sizes)) / sizes)[owners]

        def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            logits, pull = features @ coefficients, _PENALTIES * coefficients
            value = weights @ (np.logaddexp(0, logits) - values * logits) + pull @ coefficients / 2
            return value, features.T @ (weights * (expit(logits) - values)) + pull

        return float(expit(minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B").x[0]))

    found, interval = fit(np.arange(len(sizes))), _bootstrap(fit, len(sizes), seed, _RESAMPLES // 4)
    return {"rate": found, "interval": widened(interval, found, _trials(outcomes)), "count": len(values)}


def rates_by(keyed: Iterable[tuple[Hashable, Outcome]], seed: int) -> dict[str, dict[str, Any]]:
    groups: defaultdict[Any, list[Outcome]] = defaultdict(list)
    for key, found in keyed:
        if key is not None:
            groups[key].append(found)
    return {
        ",".join(map(str, key)) if isinstance(key, tuple) else str(key): rate(groups[key], seed)
        for key in sorted(groups)
    }


def _bootstrap(
    statistic: Callable[[np.ndarray], float], count: int, seed: int, resamples: int = _RESAMPLES
) -> list[float]:
    """The 95% interval of a `statistic` of the numbers of `count` questions."""
    if count == 1:
        return [float(statistic(np.arange(1)))] * 2
    settings = {"n_resamples": resamples, "method": "percentile", "batch": 100, "vectorized": False}
    found = bootstrap((np.arange(count),), statistic, random_state=stream(seed, "bootstrap"), **settings)
    return [*map(float, found.confidence_interval)]


def _trials(outcomes: Sequence[Outcome]) -> int:
    """How many independent wins and losses would tell as much: from one for each question, to one for each outcome."""
    means = np.array([*by_question(outcomes).values()])
    gain = means.mean() * (1 - means.mean()) / means.var() if means.var() > 1e-12 else 1
    return min(round(len(means) * gain), len(outcomes))
