"""Computes the factor that turns the gap between two scores into log-odds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

AUTO: Final = "auto"
# The assumed range of rewards under "auto", in standard deviations: two on each side of the mean.
_AUTOMATIC_MARGIN = 4.0

# The largest share of the prompts that can be outliers. A larger share is part of the task, such as the few prompts
# whose completions a sparse reward separates, while a length penalty separates those of the others.
_MAX_OUTLIER_SHARE = 0.05
# An outlier's standard deviation is over this many times the largest of the other 95%. Normally distributed, binary and
# Likert scores stay below that, so they get the plain root mean square.
_OUTLIER_RATIO = 4.0
# The number of prompts needed to detect outliers. Among fewer, a large ratio of standard deviations is often chance.
_MIN_PROMPTS_FOR_OUTLIERS = 4
# The number of prompts from which the outliers are considered known, so that a checkpoint needs only the totals.
_MAX_PROMPTS_STORED = 256


def standard_deviation(scores: Iterable[float]) -> float:
    """Return the sample standard deviation of the finite scores, or 0 if they are all tied."""
    finite = [score for score in scores if math.isfinite(score)]
    if len(set(finite)) < 2:
        return 0.0
    mean = math.fsum(score / len(finite) for score in finite)
    return math.hypot(*(score - mean for score in finite)) / math.sqrt(len(finite) - 1)


def outlier_threshold(deviations: Iterable[float]) -> float:
    """Return the standard deviation above which a prompt is an outlier. Prompts with tied scores are ignored."""
    largest_first = sorted(filter(None, deviations), reverse=True)
    if len(largest_first) < _MIN_PROMPTS_FOR_OUTLIERS:
        return math.inf
    return _OUTLIER_RATIO * largest_first[math.ceil(_MAX_OUTLIER_SHARE * len(largest_first))]


@dataclass
class RewardScale:
    """The factor from scores to log-odds. Under `"auto"` it is 1 / σ, so a ranking gives the same model on any scale.

    σ is the root mean square of the sample standard deviations within a prompt. Prompts whose scores are tied are left
    out, and so are outliers, so that one mistyped score cannot flatten the labels of all other prompts.
    """

    setting: float | str | None = None
    """A fixed factor, `"auto"`, or None if only the order of the scores matters."""
    prompts: int = 0
    """The number of prompts that σ is computed from."""
    variances: float = 0.0
    """The sum of those prompts' variances."""
    is_fixed: bool = False
    deviations: list[float] = field(default_factory=list)
    """The standard deviation of each untied prompt. Kept only while there are too few prompts to know the outliers."""

    @property
    def value(self) -> float:
        if isinstance(self.setting, int | float):
            return self.setting
        return math.sqrt(self.prompts / self.variances) if self.setting == AUTO and self.prompts else 1.0

    @property
    def margin(self) -> float:
        """The assumed upper bound on the gap between two scaled rewards. The theory's rewards lie from 0 to 1."""
        return _AUTOMATIC_MARGIN if self.setting == AUTO else 1.0

    def observe(self, groups: Iterable[Sequence[float]]) -> None:
        """Update σ, unless it is fixed. Each group holds one prompt's scores."""
        if self.is_fixed:
            return
        deviations = [*self._earlier_deviations(), *filter(None, map(standard_deviation, groups))]
        threshold = outlier_threshold(deviations)
        variances = [deviation * deviation for deviation in deviations if deviation <= threshold]
        self.prompts = len(variances)
        self.variances = math.fsum(variances)
        self.deviations = deviations if self.prompts < _MAX_PROMPTS_STORED else []

    def _earlier_deviations(self) -> list[float]:
        """Return the earlier prompts' deviations. If only totals were kept, each is their root mean square."""
        if self.deviations or not self.prompts:
            return self.deviations
        return [math.sqrt(self.variances / self.prompts)] * self.prompts
