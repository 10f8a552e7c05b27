"""Tells whether a loss can learn from one prompt's rewards."""

import math
from collections.abc import Iterable, Sequence

from curri_plugins.plugins.protocols import RowResult

# Two rewards are equal if they differ by less than this fraction of their size: a weighted sum rounds in float32.
ROUNDING = 1e-6
# Rewards that differ by more than this are never equal, however large they are. GRPO adds this much to a group's
# standard deviation, so such a gap gives advantages of the usual size.
MAX_TIED_GAP = 1e-4


def finite(rewards: Iterable[float]) -> list[float]:
    """Drops NaN and infinite values, which count as no reward."""
    return [reward for reward in rewards if math.isfinite(reward)]


def mean(rewards: Sequence[float]) -> float:
    """Divides before it adds, so that the mean of very large rewards does not overflow."""
    return sum(reward / len(rewards) for reward in rewards)


def is_tied(rewards: Sequence[float]) -> bool:
    """Returns whether finite `rewards` are all equal, apart from rounding. Fewer than two count as tied."""
    if len(rewards) < 2:
        return True
    lowest, highest = min(rewards), max(rewards)
    return math.isclose(lowest, highest, rel_tol=ROUNDING) and highest - lowest <= MAX_TIED_GAP


def gives_gradient(rewards: Sequence[float], is_trained: Sequence[bool] | None = None) -> bool:
    """Returns whether any of a prompt's responses that reach the loss has an advantage.

    Args:
        rewards: One for each response. A value that is not finite counts as no reward.
        is_trained: Whether each response reaches the loss. A masked response still counts in the group's mean.
    """
    scored = finite(rewards)
    if is_tied(scored):
        return False
    baseline = mean(scored)
    trained = scored if is_trained is None else finite(r for r, kept in zip(rewards, is_trained, strict=True) if kept)
    largest = max((abs(reward - baseline) for reward in trained), default=0.0)
    rounding = ROUNDING * max(baseline - min(scored), max(scored) - baseline)
    return largest > rounding or largest == math.inf


def has_signal(result: RowResult) -> bool:
    """Returns whether the loss got a gradient from a prompt. Where the result does not say, its rewards decide."""
    return gives_gradient(result.rewards) if result.has_signal is None else result.has_signal
