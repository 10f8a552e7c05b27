"""The rule that chooses a learning rate, so that a run ends a given KL from its start.

A rate means nothing across models, but how far a step moves the policy means much the same everywhere.
"""

import math
from dataclasses import dataclass

import numpy as np

from curri_plugins.base.arrays import Scores

_NATS_PER_RESPONSE, _MOST_PER_TOKEN = 3.0, 1.0
_STEP_SHARE = 0.5
"""Of target / steps: the most that a step at the peak may move the policy. More would reach the target by noise."""
_MOMENTUM = 0.9
_WINDOWS = 10
_ABOVE_FLOOR = 5
_RAMP, _RISE, _FALL = 100.0, 2.0, 10.0
"""The most that the rate changes after a window: until it is first found, and from then on."""
_POWER = 0.85
"""KL to this power grows with the sum of the rates: 0.5 if all steps pull one way, and 1 for a random walk."""
_FIRST_RATE, _FIRST_RATE_OF_ADAPTER = 1e-4, 2e-3
"""Over the root of a step's KL. The pretrained models that we tried need two to four times as much."""
_MEMORY = 0.5
_LEAST_PACE = 0.25
"""Of an even one. A run that arrives early goes on, since to stop would keep the noise of its last steps."""


def auto_target(response_tokens: float) -> float:
    return min(_NATS_PER_RESPONSE / response_tokens, _MOST_PER_TOKEN)


def least_target(floor: float) -> float:
    """One that can be told from rounding."""
    return _ABOVE_FLOOR * floor


@dataclass
class Progress:
    """What a checkpoint keeps of the rule."""

    rate: float
    """At the schedule's peak."""
    step: int
    """The one after which the latest window ended."""
    floor: float = 0.0
    """The KL that rounding alone gives."""
    kl: float = 0.0
    is_found: bool = False
    gained: float = 0.0
    spent: float = 0.0
    """The recent windows' distance from the start, and their sum of learning rates."""
    total: float = 0.0
    """That sum over all windows."""


@dataclass(frozen=True)
class Rule:
    """The policy is measured at the end of each window of steps: against the start, and against the window's."""

    target: float
    shape: Scores
    """The trainer's schedule, for each step, with a peak of 1."""

    def first_rate(self, is_adapter: bool) -> float:
        return (_FIRST_RATE_OF_ADAPTER if is_adapter else _FIRST_RATE) * math.sqrt(self._step_kl)

    def ends_window(self, progress: Progress, step: int) -> bool:
        """Each is as long as all before it, up to a share of the run."""
        steps = len(self.shape)
        return step >= steps or step - progress.step >= min(progress.step, steps / _WINDOWS)

    def update(self, progress: Progress, step: int, window_kl: float, kl: float) -> float:
        """Sets the next rate. Returns the KL of one step of the window."""
        shape, worth = self.shape[progress.step : step], self._steps_worth(progress.step, step)
        spent = progress.rate * float(shape.sum())
        progress.gained = _MEMORY * progress.gained + kl**_POWER - progress.kl**_POWER
        progress.spent = _MEMORY * progress.spent + spent
        progress.step, progress.kl, progress.total = step, kl, progress.total + spent
        if not (window_kl and worth):  # With no gradient, nothing says how far a step would go.
            return 0.0
        # Rounding adds to what is measured. The rate changes only as far as is sure.
        wanted, least_kl = self._step_kl * worth, window_kl - 2 * progress.floor
        safe = math.sqrt(wanted / min(max(wanted, least_kl), window_kl))
        change, most = min(safe, self._needed(progress) / progress.rate), _RISE if progress.is_found else _RAMP
        progress.rate *= min(max(change, 1 / _FALL), most)
        progress.is_found |= change < most and least_kl > 0
        return window_kl / worth * float(shape.mean()) ** 2

    def equivalent_rate(self, progress: Progress) -> float:
        """The fixed one whose steps add up to the same."""
        return progress.total / float(self.shape[: progress.step].sum())

    @property
    def _step_kl(self) -> float:
        return _STEP_SHARE * self.target / len(self.shape)

    def _steps_worth(self, first: int, last: int) -> float:
        """A window's KL over that of one step at the peak. It goes by the rate's square, and momentum aligns steps."""
        count = last - first
        lags = np.arange(1, min(count, 100))
        return float((count + 2 * ((count - lags) * _MOMENTUM**lags).sum()) * self.shape[first:last].mean() ** 2)

    def _needed(self, progress: Progress) -> float:
        """The rate at which the rest of the schedule covers the rest of the way."""
        whole, schedule = self.target**_POWER, float(self.shape[progress.step :].sum())
        if progress.gained <= 0 or not schedule or progress.kl < least_target(progress.floor) / 2:
            return progress.rate if progress.kl > self.target else math.inf
        pace = max((whole - progress.kl**_POWER) / schedule, _LEAST_PACE * whole / float(self.shape.sum()))
        return pace * progress.spent / progress.gained
