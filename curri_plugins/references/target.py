"""Chooses the learning rate that reaches a KL target. The controller sees only measurements, never a model.

A good learning rate differs between models, but the KL by which one optimizer step moves the policy is comparable
across them. `StepSize` estimates how the two relate, and `Distance` tracks the KL to the initial model.
`LearningRateController` takes the lowest rate that their limits allow.

The square root of a small KL behaves like a length: it is proportional to the learning rate, and the lengths of several
steps add up to at least the distance that they cover. Every "length" below is such a square root. A step's "share" is
its learning rate as a fraction of the schedule's peak.
"""

import math
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from curri_plugins.base.arrays import Scores

# The most that one step may move the policy at the schedule's peak, in nats per trained token.
_MAX_STEP_KL = 0.01
# Runs longer than this many steps take smaller ones, because the noise of the steps adds up.
_LONG_RUN = 400
# The default target on offline data, in nats per response, and its upper bound in nats per token.
_NATS_PER_RESPONSE = 3.0
_MAX_AUTO_TARGET = 1.0
# A KL must be this many times the rounding floor to be measured well enough to steer by.
_ABOVE_FLOOR = 5

# Initial values of `StepSize.unit_rate`, meant to be too low for any model. The first few measurements, called the
# search, raise them.
_FIRST_UNIT_RATE = 1e-5
_FIRST_UNIT_RATE_OF_ADAPTER = 2e-4
# The largest factor by which one measurement raises the estimate. It is smaller if rounding the weights may hide the
# size of a step.
_MAX_RISE = 10.0
_MAX_RISE_IF_ROUNDED = 3.0
# Once the search has ended, this many steps in a row are measured. Adam's steps shrink quickly at first.
_FIRST_MEASUREMENTS = 5
# The weight of a measurement in the estimate, on a log scale: during those steps, and after them.
_FIRST_GAIN = 0.7
_GAIN = 0.3
# A step whose length is within this factor of the estimate counts as steady, and doubles the time to the next check.
_STEADY = 2.0
_MAX_INTERVAL = 24
# Steps are no longer measured once the schedule stays below this share of its peak, as little is left to control.
_TAIL_SHARE = 0.25
# The estimate stays within this factor of its value after the first measurements. If steps shrink more than that, the
# gradient is vanishing, and a rate that made up for it would be far too high when the gradient returns.
_MAX_GROWTH = 8.0
# An upper bound that no optimizer needs to exceed. It ends the search if steps never move the model.
_MAX_UNIT_RATE = 1e3
# A step's signal is compared with this many recent nonzero signals.
_RECENT_SIGNALS = 15
# A step whose signal is this many times below their median says nothing about a normal step.
_WEAK_SIGNAL = 10.0
# A step whose signal is this many times their median is always measured. This many times their maximum is a spike.
_STRONG_SIGNAL = 3.0

# The rate falls to 0 as KL nears this multiple of the target. That leaves a margin below twice the target.
_CEILING = 1.5
# One step may cover at most this share of the length that is left below the ceiling.
_BRAKE = 0.25
# KL is measured again before the steps, if all in one direction, could cover this share of the length that is left to
# twice the target.
_UNCHECKED_SHARE = 0.7
# KL is also measured whenever this fraction of the schedule's total learning rate has been used.
_WINDOW = 1 / 6
# Adam's usual β₁: the model keeps moving for a while after the last step that had a gradient.
_MOMENTUM = 0.9
# The weight that earlier windows keep in the estimate of how fast KL grows with the sum of the learning rates.
_WINDOW_MEMORY = 0.5
# Lower bound on progress, as a fraction of an even pace. A sudden stop would keep the noise of the last steps.
_MIN_PACE = 0.25
# The largest factor by which the step length changes from one window to the next, while aiming at a target.
_MAX_CHANGE = 2.0


def auto_target(response_tokens: float) -> float:
    """Return the default target on offline data, in nats per token."""
    return min(_NATS_PER_RESPONSE / response_tokens, _MAX_AUTO_TARGET)


def min_measurable(floor: float) -> float:
    """Return the smallest KL that can be distinguished from the rounding error `floor`."""
    return _ABOVE_FLOOR * floor


@dataclass
class StepSize:
    """An estimate of how far one optimizer step moves the policy. A checkpoint stores its fields.

    A step's `signal` is the size of its largest advantage: 0 if all rewards tie, and 1 for a loss with no advantages.
    """

    unit_rate: float
    """The learning rate at which a step would have a length of 1."""
    max_unit_rate: float | None = None
    measurements: int = 0
    """The number of measurements since the search ended. It is 0 during the search."""
    measured_step: int = 0
    measured_share: float = 0.0
    """The schedule's share of its peak at `measured_step`."""
    interval: int = 1
    """The number of steps between measurements."""
    recent_signals: list[float] = field(default_factory=list)

    @classmethod
    def first_guess(cls, is_adapter: bool) -> "StepSize":
        return cls(_FIRST_UNIT_RATE_OF_ADAPTER if is_adapter else _FIRST_UNIT_RATE)

    def unit_rate_for(self, signal: float) -> float:
        """Return the estimate for a step with this signal. A spike may lengthen the step in proportion."""
        if not self._is_spike(signal):
            return self.unit_rate
        return max(self.unit_rate * max(self.recent_signals) / signal, min(self.unit_rate, _FIRST_UNIT_RATE))

    def is_due(self, step: int, share: float, signal: float) -> bool:
        """Return whether to measure this step. A zero or weak signal is no evidence for a higher rate."""
        typical = median(self.recent_signals or [0.0])
        if signal * _WEAK_SIGNAL <= typical or not share:
            return False
        is_warming_up = share > 2 * self.measured_share
        return is_warming_up or signal > _STRONG_SIGNAL * typical or step - self.measured_step >= self.interval

    def note_signal(self, signal: float) -> None:
        if self._is_spike(signal):  # The estimate from weaker signals no longer holds, so search again.
            self.unit_rate = self.unit_rate_for(signal)
            self.measurements = 0
            self.interval = 1
        if signal:
            self.recent_signals = [*self.recent_signals, signal][-_RECENT_SIGNALS:]

    def update(self, step: int, share: float, learning_rate: float, kl: float, has_16_bit_weights: bool) -> None:
        """Update the estimate with a measurement: a step at `learning_rate` moved the policy by `kl`."""
        self.measured_step = step
        self.measured_share = share
        max_rise = _MAX_RISE_IF_ROUNDED if has_16_bit_weights or not kl else _MAX_RISE
        change = min(learning_rate / math.sqrt(kl) / self.unit_rate, max_rise) if kl else max_rise
        # After the search, one noisy batch moves the estimate only a little. A step that was far too long still does.
        if not self.measurements:
            gain = 1.0
        elif self.measurements < _FIRST_MEASUREMENTS:
            gain = _FIRST_GAIN
        else:
            gain = _GAIN
        highest = self.max_unit_rate or _MAX_UNIT_RATE
        self.unit_rate = min(self.unit_rate * min(change**gain, _STEADY * change), highest)
        if self.measurements or change < max_rise or self.unit_rate == highest:
            self.measurements += 1
        if self.measurements <= _FIRST_MEASUREMENTS:
            return
        self.max_unit_rate = self.max_unit_rate or min(_MAX_GROWTH * self.unit_rate, _MAX_UNIT_RATE)
        if change < 1 / _STEADY**2:
            self.interval = 1
        elif 1 / _STEADY <= change <= _STEADY or self.unit_rate == highest:
            self.interval = min(2 * self.interval, _MAX_INTERVAL)

    def _is_spike(self, signal: float) -> bool:
        return signal > _STRONG_SIGNAL * max(self.recent_signals, default=math.inf)


@dataclass
class Distance:
    """The KL to the initial model, and how it has grown. A checkpoint stores its fields.

    A window is the steps between two measurements.
    """

    step: int
    """The step after which `kl` was measured."""
    kl: float = 0.0
    gained: float = 0.0
    """The increase of `kl` over recent windows."""
    spent: float = 0.0
    """The sum of those windows' learning rates."""
    speed_limit: float | None = None
    """The maximum step length in the current window, while aiming at a target."""
    previous_rate: float = 0.0
    """The rate at the end of the latest window that had a signal."""
    window_spent: float = 0.0
    window_length: float = 0.0
    """The sum of the lengths of the current window's steps."""
    window_has_signal: bool = False
    momentum: float = 0.0
    """The latest step's length, as a share of the length of a step that has a signal."""
    halfway_kl: float | None = None
    """The first measurement after half of the schedule's sum."""


@dataclass
class Totals:
    """Sums over the steps that had a signal. A checkpoint stores its fields."""

    steps: int = 0
    learning_rate: float = 0.0
    share: float = 0.0
    """The sum of the steps' shares of the schedule's peak."""
    searching_share: float = 0.0
    """The part of `share` from steps during the search."""
    capped_share: float = 0.0
    """The part of `share` from steps that were near the cap on their KL."""


@dataclass
class LearningRateController:
    """Chooses the learning rate at the schedule's peak. Steps count from 1.

    Args:
        target: The KL to the initial model at which to end, in nats per token.
        shape: The trainer's schedule, as each step's share of the peak.
        is_on_policy: Whether the steps train on fresh samples, which correct the noise of earlier steps.
        aims_at_target: If false, the run takes steps of full length, and `target` only sets its ceiling.
        max_kl: The run's limit on the KL to the initial model.
        floor: The KL that rounding alone produces.
    """

    target: float
    shape: Scores
    is_on_policy: bool
    aims_at_target: bool
    max_kl: float
    floor: float
    step_size: StepSize
    distance: Distance
    totals: Totals = field(default_factory=Totals)

    @property
    def max_step_kl(self) -> float:
        """The cap on the KL of one step at the schedule's peak."""
        cap = _MAX_STEP_KL * min(1, math.sqrt(_LONG_RUN / len(self.shape)))
        return max(cap if self.is_on_policy else min(cap, self._even_step_kl), min_measurable(self.floor))

    @property
    def ceiling(self) -> float:
        return min(_CEILING * self.target, self.max_kl)

    def rate(self, signal: float = 0.0) -> float:
        """Return the rate for the next step, given its `signal` if that is known."""
        rate = self.step_size.unit_rate_for(signal) * self._step_length()
        return min(rate, self._rate_to_reach_target()) if self.aims_at_target else rate

    def continue_from(self, rate: float, step: int) -> None:
        """Take over after `step` from a run whose steps were not measured, and whose rate is now `rate`."""
        self.step_size.unit_rate = rate / (self._step_length() or math.sqrt(self.max_step_kl))
        unmeasured = float(self.shape[self.distance.step : step].sum())
        self.distance.window_spent = rate * unmeasured
        self.distance.window_length = self._step_length() * unmeasured
        self.totals.share = float(self.shape[: self.distance.step].sum())

    def should_measure_step(self, step: int, share: float, signal: float) -> bool:
        is_measurable = self.max_step_kl * share**2 > self.floor and self.rate() > 0
        is_in_tail = self.step_size.interval > 1 and self._highest_share_left(step - 1) < _TAIL_SHARE
        return is_measurable and not is_in_tail and self.step_size.is_due(step, share, signal)

    def record_step(self, step: int, share: float, signal: float, kl: float | None, has_16_bit_weights: bool) -> None:
        """Record a finished step, which ran at `share * rate(signal)`. `kl` is None if it was not measured."""
        learning_rate = share * self.rate(signal)
        distance = self.distance
        self.step_size.note_signal(signal)
        if signal:
            self._add_to_totals(learning_rate, share)
        if kl is not None:
            above_floor = max(kl - self.floor, self.floor / 2) if kl else 0.0
            self.step_size.update(step, share, learning_rate, above_floor, has_16_bit_weights)
        distance.momentum = 1.0 if signal else _MOMENTUM * distance.momentum
        distance.window_length += max(distance.momentum * learning_rate / self.step_size.unit_rate, math.sqrt(kl or 0))
        distance.window_spent += learning_rate
        distance.window_has_signal |= signal > 0

    def should_measure_distance(self, step: int) -> bool:
        distance = self.distance
        if step >= len(self.shape) or self.shape[distance.step : step].sum() >= _WINDOW * self.shape.sum():
            return True
        return distance.window_length > max(_UNCHECKED_SHARE * (math.sqrt(2 * self.target) - math.sqrt(distance.kl)), 0)

    def record_distance(self, step: int, kl: float) -> None:
        distance = self.distance
        if distance.window_has_signal and (rate := self.rate()):
            distance.previous_rate = rate
            distance.speed_limit = _MAX_CHANGE * rate / self.step_size.unit_rate
        distance.gained = _WINDOW_MEMORY * distance.gained + kl - distance.kl
        distance.spent = _WINDOW_MEMORY * distance.spent + distance.window_spent
        distance.step = step
        distance.kl = kl
        distance.window_spent = distance.window_length = 0.0
        distance.window_has_signal = False
        if distance.halfway_kl is None and self.shape[:step].sum() >= self.shape.sum() / 2:
            distance.halfway_kl = kl

    @property
    def _even_step_kl(self) -> float:
        """The KL of steps that would reach the target by noise alone, if they were independent."""
        return self.target / len(self.shape)

    def _add_to_totals(self, learning_rate: float, share: float) -> None:
        totals = self.totals
        step_size = self.step_size
        totals.steps += 1
        totals.learning_rate += learning_rate
        totals.share += share
        if not step_size.measurements:
            totals.searching_share += share
        elif step_size.unit_rate != step_size.max_unit_rate:
            at_cap = share * step_size.unit_rate * math.sqrt(self.max_step_kl)
            totals.capped_share += share * (learning_rate >= at_cap / _STEADY)

    def _step_length(self) -> float:
        """Return the maximum step length at the schedule's peak."""
        length = min(math.sqrt(self.max_step_kl), self._braking_length())
        if not self.aims_at_target:
            return length
        return min(length, self.distance.speed_limit or math.sqrt(max(self._even_step_kl, min_measurable(self.floor))))

    def _braking_length(self) -> float:
        headroom = max(math.sqrt(self.ceiling) - math.sqrt(self.distance.kl), 0)
        return _BRAKE * headroom / (self._highest_share_left(self.distance.step) or 1)

    def _highest_share_left(self, after_step: int) -> float:
        return float(np.max(self.shape[after_step:], initial=0))

    def _rate_to_reach_target(self) -> float:
        """Return the learning rate needed to reach the target by the last step."""
        distance = self.distance
        schedule_left = float(self.shape[distance.step :].sum())
        if distance.gained <= 0 or not (schedule_left and distance.spent) or distance.kl < self.floor:
            return math.inf
        pace = max((self.target - distance.kl) / schedule_left, _MIN_PACE * self.target / float(self.shape.sum()))
        rate = pace * distance.spent / distance.gained
        # KL often jumps at first and then levels off, so one fast window should not bring the rate near 0.
        return max(rate, distance.previous_rate / _MAX_CHANGE) if distance.kl < self.target else rate
