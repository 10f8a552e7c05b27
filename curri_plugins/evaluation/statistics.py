"""Computes the rates of an evaluation, each with its confidence interval and the outcome of the paired test."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from curri_plugins.base.intervals import paired_test

# The win rate between two equal models. This is also the largest distance of a prompt's rate from it.
EVEN = 0.5

# L2 penalties on the intercept and the slope of the length-controlled fit. They keep both finite.
_PENALTIES = np.array([0.01, 0.1])

# The weight of one win in log-odds near an even rate, where the slope of the logit is 4.
_LOG_ODDS_OF_A_WIN = 4 * EVEN

# A question's number and its result: 1 for a win, ½ for a tie or 0 for a loss.
Outcome = tuple[int, float]


def outcome(margin: float) -> float:
    """Return 1 for a positive margin, ½ for zero and 0 for a negative margin."""
    return (1 + float(np.sign(margin))) / 2


def by_question(outcomes: Iterable[Outcome]) -> dict[int, float]:
    """Return each question's mean outcome, so that a question counts once however many pairs or turns it has."""
    values: defaultdict[int, list[float]] = defaultdict(list)
    for question, value in outcomes:
        values[question].append(value)
    return {question: fmean(values[question]) for question in sorted(values)}


def rate(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return the win rate, with a tie as half a win.

    The counts in `test` are of prompts. The other counts are of pairs or turns.
    """
    values = [value for _, value in outcomes]
    counts = {"count": len(values), "wins": values.count(1), "ties": values.count(EVEN), "losses": values.count(0)}
    return rate_of_prompts(by_question(outcomes).values()) | counts


def rate_of_prompts(rates: Collection[float]) -> dict[str, Any]:
    """Return the mean of the prompts' rates, tested against an even rate."""
    test = paired_test((each - EVEN for each in rates), bound=EVEN)
    interval = [min(max(EVEN + bound, 0.0), 1.0) for bound in test.interval]
    return {"rate": fmean(rates), "interval": interval, "test": test.record()}


def difference_of_rates(differences: Iterable[float]) -> dict[str, Any]:
    """Return the mean of the per-prompt differences between two rates, tested against 0."""
    test = paired_test(differences, bound=1)
    return {"mean": test.mean, "interval": np.clip(test.interval, -1, 1).tolist(), "test": test.record()}


def length_controlled(outcomes: Sequence[Outcome], gaps: Sequence[float]) -> dict[str, Any]:
    """Return the win rate that a logistic fit predicts for answers of equal length.

    This follows Length-Controlled AlpacaEval (arXiv 2404.04475). Each of `gaps` is the length of the model's answer
    minus the length of the baseline's.
    """
    questions, values = (np.array(column) for column in zip(*outcomes, strict=True))
    if values.min() == values.max() or not np.any(gaps):  # There is nothing for length to explain.
        return rate_of_prompts(by_question(outcomes).values()) | {"count": len(values)}
    test = paired_test(_log_odds_at_equal_length(questions, values, np.asarray(gaps)), bound=_LOG_ODDS_OF_A_WIN)
    return {
        "rate": float(expit(test.mean)),
        "interval": expit(test.interval).tolist(),
        "test": {"outcome": test.outcome, "prompts": test.prompts},
        "count": len(values),
    }


def rates_by(keyed: Iterable[tuple[Hashable, Outcome]]) -> dict[str, dict[str, Any]]:
    """Return the `rate` for each key, skipping None. A tuple key such as `(1, 2)` becomes `"1,2"`."""
    groups: defaultdict[Any, list[Outcome]] = defaultdict(list)
    for key, result in keyed:
        if key is not None:
            groups[key].append(result)
    return {
        ",".join(map(str, key)) if isinstance(key, tuple) else str(key): rate(groups[key]) for key in sorted(groups)
    }


def is_repetitive(repetition: float, in_data: float = 0.0) -> bool:
    """Return whether answers loop, which means that their repetition is more than halfway from the data's to 1.

    Args:
        repetition: The mean share of an answer's bigrams that occurred earlier in that answer.
        in_data: The same share for the chosen responses, if there are any. In some tasks, correct answers repeat.
    """
    return repetition > (1 + in_data) / 2


def _log_odds_at_equal_length(questions: np.ndarray, values: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Return a jackknife pseudo-value for each question.

    The mean of the pseudo-values is the fitted log-odds of a win at equal lengths. Their spread gives the uncertainty
    of that estimate, including the uncertainty of the fitted slope.
    """
    _, question_of_value, sizes = np.unique(questions, return_inverse=True, return_counts=True)
    weights = 1 / sizes[question_of_value]
    features = np.stack([np.ones(len(values)), np.tanh(gaps / np.sqrt(np.mean(np.square(gaps))))], axis=1)

    def loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ coefficients
        penalty_gradient = _PENALTIES * coefficients
        value = weights @ (np.logaddexp(0, logits) - values * logits) + penalty_gradient @ coefficients / 2
        return value, features.T @ (weights * (expit(logits) - values)) + penalty_gradient

    coefficients = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B").x
    fitted = expit(features @ coefficients)
    gradients = np.zeros((len(sizes), 2))
    np.add.at(gradients, question_of_value, (weights * (fitted - values))[:, None] * features)
    hessians = np.zeros((len(sizes), 2, 2))
    np.add.at(
        hessians, question_of_value, np.einsum("i,ij,ik->ijk", weights * fitted * (1 - fitted), features, features)
    )

    # One Newton step gives the fit without each question.
    other_hessians = hessians.sum(0) + np.diag(_PENALTIES) - hessians
    steps = np.linalg.solve(other_hessians, gradients[..., None])[:, 0, 0]
    return coefficients[0] + (len(sizes) - 1) * (steps.mean() - steps)
