"""The paired test behind every verdict, and the 95% interval of a plain rate.

The command line's help imports this module, so it imports neither NumPy nor SciPy until they are needed.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from curri_plugins.base.errors import CurriError

# The fewest prompts that get a verdict. Fewer can reveal only a very large difference, and say little about other
# prompts: a fault on one prompt in seven is missed by 20 prompts about 5% of the time, and by 5 prompts half the time.
MIN_PROMPTS = 20

# The probability that an interval misses the true mean, on both sides together.
ERROR_RATE = 0.05

TestOutcome = Literal["better", "worse", "no_difference", "too_few_prompts"]


@dataclass(frozen=True)
class PairedTest:
    """The result of `paired_test`. A win is a prompt with a positive difference, and a tie is one with exactly 0."""

    mean: float
    interval: tuple[float, float]
    wins: int
    ties: int
    losses: int

    @property
    def prompts(self) -> int:
        return self.wins + self.ties + self.losses

    @property
    def outcome(self) -> TestOutcome:
        return decide(self.interval, self.prompts)

    def record(self) -> dict[str, str | int]:
        """Return the outcome and the counts, as they appear in JSON."""
        return {name: getattr(self, name) for name in ("outcome", "prompts", "wins", "ties", "losses")}


def paired_test(differences: Iterable[float], bound: float | None = None, comparisons: int = 1) -> PairedTest:
    """Test whether the mean of paired differences is above or below 0.

    The interval is Student's, after one win and one loss are added to the data, as in Bonett and Price's interval for
    paired proportions. Ties add no variance, so the evidence is in the prompts that differ. The two added values keep
    a few such prompts from deciding: among many ties it takes six wins and no loss, as in the exact sign test.

    Args:
        differences: One number for each prompt, positive where the model is better. Average a prompt's pairs first.
        bound: The largest size that a difference can have, if there is one. It is the size of the added win and loss,
            so the test allows for a rare large loss that the sample missed. By default they have a typical size.
        comparisons: The number of tests whose intervals must all hold together 95% of the time (Bonferroni).

    Returns:
        The mean, its 95% interval, the counts, and the `outcome` that follows from the interval.

    Examples:
        >>> paired_test([1] * 14 + [-1] + [0] * 60).outcome
        'better'
    """
    from scipy.special import stdtrit

    values = [float(value) for value in differences]
    if not values or not all(map(math.isfinite, values)):
        raise CurriError("A paired test needs at least one prompt, and a finite difference for each.")
    added = _typical_size(values) if bound is None else bound
    padded = [*values, added, -added]
    centre = math.fsum(padded) / len(padded)
    variance = math.fsum((value - centre) ** 2 for value in padded) / (len(padded) - 1)
    quantile = float(stdtrit(len(padded) - 1, 1 - ERROR_RATE / 2 / comparisons))
    half_width = quantile * math.sqrt(variance / len(padded))
    return PairedTest(
        mean=math.fsum(values) / len(values),
        interval=(centre - half_width, centre + half_width),
        wins=sum(value > 0 for value in values),
        ties=values.count(0),
        losses=sum(value < 0 for value in values),
    )


def decide(interval: Sequence[float], prompts: int) -> TestOutcome:
    """Return the outcome that the interval of a mean difference gives, on so many prompts."""
    if prompts < MIN_PROMPTS:
        return "too_few_prompts"
    if interval[0] > 0:
        return "better"
    return "worse" if interval[1] < 0 else "no_difference"


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for a rate that was measured on `count` trials."""
    from scipy.stats import binomtest  # It takes half a second to import.

    found = binomtest(round(rate * count), count).proportion_ci(method="wilson")
    return float(found.low), float(found.high)


def widen_to_wilson(interval: Sequence[float], rate: float, count: int) -> list[float]:
    """Widen a stored bootstrap interval to at least Wilson's, since it is too narrow on a few prompts."""
    low, high = wilson_interval(rate, count)
    return [min(interval[0], low), max(interval[1], high)]


def _typical_size(values: Sequence[float]) -> float:
    """Return the mean size of the values, weighted by size, which ties and near ties do not lower."""
    total = math.fsum(map(abs, values))
    return math.fsum(value**2 for value in values) / total if total else 0.0
