"""Measures how much a loss can learn from one prompt's rewards."""

import math
import sys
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


def group_signal(rewards: Sequence[float], weighs_spread: bool, is_trained: Sequence[bool] | None = None) -> float:
    """Computes `RowResult.signal` for one prompt.

    Args:
        rewards: One for each response. A value that is not finite counts as no reward.
        weighs_spread: Whether the loss learns less from a small gap between rewards than from a large one.
        is_trained: Whether each response reaches the loss. A masked response still counts in the group's mean.

    Returns:
        0 if no trained response has an advantage. Otherwise the largest absolute advantage if `weighs_spread`, and
        1 if not.
    """
    scored = finite(rewards)
    if is_tied(scored):
        return 0.0
    baseline = mean(scored)
    trained = scored if is_trained is None else finite(r for r, kept in zip(rewards, is_trained, strict=True) if kept)
    largest = max((abs(reward - baseline) for reward in trained), default=0.0)
    if largest <= ROUNDING * max(baseline - min(scored), max(scored) - baseline) < math.inf:
        return 0.0
    return min(largest, sys.float_info.max) if weighs_spread else float(largest > 0)


def signal_of(result: RowResult) -> float:
    """Returns the result's signal. If it has no usable one, any rewards that differ count in full."""
    if result.signal is not None and 0 <= result.signal < math.inf:
        return result.signal
    return group_signal(result.rewards, weighs_spread=False)
