"""The 95% interval of a rate."""

from collections.abc import Sequence


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    from scipy.stats import binomtest  # It takes half a second to import.

    found = binomtest(round(rate * count), count).proportion_ci(method="wilson")
    return found.low, found.high


def widened(interval: Sequence[float], rate: float, count: int) -> list[float]:
    """To at least Wilson's. The bootstrap's is too narrow on a few prompts, and has no width if all agree."""
    low, high = wilson_interval(rate, count)
    return [min(interval[0], low), max(interval[1], high)]
