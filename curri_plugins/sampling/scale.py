"""What turns a gap between two scores into log-odds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final

AUTO: Final = "auto"
_AUTOMATIC_MARGIN = 4.0  # Two standard deviations to each side.


@dataclass
class RewardScale:
    """Under `"auto"` it is 1 / σ, so that a ranking gives the same model on any scale.

    σ is the root mean square of the sample standard deviations within a prompt, over the prompts whose scores differ.
    """

    setting: float | str | None = None
    """None where only the order of the scores counts."""
    prompts: int = 0
    """Those seen so far whose scores differ."""
    variances: float = 0.0
    """Their sum."""
    is_fixed: bool = False

    @property
    def value(self) -> float:
        if isinstance(self.setting, int | float):
            return self.setting
        return math.sqrt(self.prompts / self.variances) if self.setting == AUTO and self.prompts else 1.0

    @property
    def margin(self) -> float:
        """How far apart two scaled rewards are taken to lie at most. The theory's run from 0 to 1."""
        return _AUTOMATIC_MARGIN if self.setting == AUTO else 1.0

    def observe(self, groups: Iterable[Sequence[float]]) -> None:
        """Each is one prompt's scores."""
        for scores in () if self.is_fixed else groups:
            if scores and min(scores) < max(scores):
                mean = math.fsum(scores) / len(scores)
                self.variances += math.fsum((score - mean) ** 2 for score in scores) / (len(scores) - 1)
                self.prompts += 1
