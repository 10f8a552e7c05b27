"""The KL target's part in a run: measure how far the policy moves, and set the learning rate by that."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.signal import has_signal
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.references import drift
from curri_plugins.references.drift import Completion
from curri_plugins.references.target import (
    Distance,
    LearningRateController,
    StepSize,
    Totals,
    auto_target,
    min_measurable,
)
from curri_plugins.training.batches import trained
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.probe import Probe
from curri_plugins.training.health.sampler import chosen_length
from curri_plugins.training.learning_rate import Schedule
from curri_plugins.training.setup import Setup

_FILE = "position.safetensors"
# Samples are drawn anew once the policy has gone this share of the way to the target, as a square root of KL.
_STALE_DISTANCE = 0.6
# They are also drawn anew after this share of a short run, after so many steps, or after this share of a long run.
_STALE_SHARE = 0.5
_STALE_STEPS = 100
_STALE_SHARE_OF_LONG_RUN = 0.05
# KL has levelled off if it grew by less than this factor in the second half of the schedule's sum.
_LEVELLED_OFF = 1.3


@dataclass
class _Step:
    """An optimizer step that has begun."""

    signal: float
    share: float
    """Its share of the schedule's peak."""
    position: int
    """The scheduler's count of steps before it."""
    is_measured: bool


@dataclass
class _Samples:
    """The policy's own responses, along which the KL to the initial model is measured."""

    completions: list[Completion]
    step: int
    kl: float
    """At the time of sampling."""
    response_tokens: float
    """The highest mean length that the samples have had."""


class Steering:
    """Measures the policy around optimizer steps, and hands the measurements to a `LearningRateController`."""

    _controller: LearningRateController
    _samples: _Samples

    def __init__(self, config: RunConfig, setup: Setup, probe: Probe, scheduler: Any) -> None:
        self._config, self._setup, self._probe = config, setup, probe
        self._schedule = Schedule(scheduler, setup.timeline.max_steps)
        trainable = (parameter for parameter in setup.model.parameters() if parameter.requires_grad)
        self._has_16_bit_weights = any(parameter.element_size() < 4 for parameter in trainable)
        self._data_tokens = 1 if config.samples else chosen_length(config, setup)
        self._rewards_differ = True
        """Whether any prompt of the latest sampling had rewards that differ. Offline, it stays true."""
        self._kl_on_samples = 0.0
        self._has_paused = False
        self._step: _Step | None = None
        self._trained: list[Completion] = []
        """Some completions of the latest step that was measured."""
        self._before = np.zeros(0, np.float32)
        """The policy's snapshot on those completions, before that step."""

    def start(self, state: files.Record | None, folder: Path | None) -> None:
        """Begin to steer. `state` is this component's in the checkpoint that is resumed."""
        if state and folder:
            self._restore(state, folder)
        else:
            self._sample(1)
            step_size = StepSize.first_guess(adapters.is_peft(self._setup.model))
            self._open(step_size, Distance(self._samples.step, self._samples.kl), Totals())
        self._set_next_rate()

    def before_step(self, batches: Sequence[Any], sampled: Sequence[RowResult]) -> None:
        """Look at a step's batches while the weights are still unchanged.

        A save after SIGTERM can make the trainer repeat the step, so the controller hears of it only in `after_step`.
        """
        step, share = self._setup.state.global_step + 1, self._schedule.share
        differed_before = self._rewards_differ and self._setup.timeline.continues_generation(step - 1)
        if sampled and not self._config.groups:  # A group may also hold earlier responses, and tells its own rewards.
            self._rewards_differ = any(map(has_signal, sampled))
        signal = trained.signal(batches) if self._rewards_differ or differed_before else 0.0
        completions = []
        if self._controller.should_measure_step(step, share, signal):
            completions = trained.completions(batches, signal, stream(self._setup.args.seed, "step kl", step))
        if completions:
            self._trained = completions
            self._before = self._snapshot()
        self._step = _Step(signal, share, self._schedule.position, is_measured=bool(completions))
        self._schedule.set_peak_rate(self._controller.rate(signal))

    def after_step(self, step: int) -> None:
        controller, metrics = self._controller, self._setup.log.pending_metrics
        begun, self._step = self._step, None
        if begun and self._schedule.position > begun.position:
            kl = drift.kl_between(self._before, self._snapshot()) if begun.is_measured else None
            controller.record_step(step, begun.share, begun.signal, kl, self._has_16_bit_weights)
            if kl is not None:
                metrics["step_kl"] = max(kl - controller.floor, 0)
        if controller.should_measure_distance(step):
            self._kl_on_samples = metrics["kl_to_start"] = self._measure_on_samples(step)
            controller.record_distance(step, max(self._kl_on_samples, self._measure_beyond_samples()))
        self._set_next_rate()

    def state_dict(self) -> files.Record:
        return {
            "step_size": asdict(self._controller.step_size),
            "distance": asdict(self._controller.distance),
            "totals": asdict(self._controller.totals),
            "samples": vars(self._samples),
            "kl_on_samples": self._kl_on_samples,
            "rewards_differ": self._rewards_differ,
            "step": self._step and asdict(self._step),
            "trained": self._trained,
        }

    def large_files(self) -> dict[str, bytes]:
        return {_FILE: save({"roots": self._before}, {"version": str(files.FORMAT_VERSION)})}

    def close(self) -> None:
        totals = self._controller.totals
        if not totals.share:  # The rewards' own warning says why no step had a signal.
            self._setup.log.add_settings(learning_rate=None)
            return
        rate = totals.learning_rate / totals.share / self._schedule.peak
        self._setup.log.add_settings(learning_rate=rate)
        ranks.notify(f"{self._describe_end()} The learning rate averaged {rate:.2g}, before the schedule's decay.")

    def release(self) -> None:
        self._schedule.release()

    def _restore(self, state: files.Record, folder: Path) -> None:
        self._samples = _Samples(**state["samples"])
        self._samples.completions = [Completion(*each) for each in self._samples.completions]
        self._trained = [Completion(*each) for each in state["trained"]]
        self._kl_on_samples = state["kl_on_samples"]
        self._rewards_differ = state["rewards_differ"]
        self._step = state["step"] and _Step(**state["step"])
        self._before = load_file(folder / _FILE)["roots"]
        self._open(StepSize(**state["step_size"]), Distance(**state["distance"]), Totals(**state["totals"]))
        if "unmeasured_rate" in state:
            self._controller.continue_from(state["unmeasured_rate"], self._setup.state.global_step)

    def _open(self, step_size: StepSize, distance: Distance, totals: Totals) -> None:
        config = self._config
        self._controller = LearningRateController(
            target=self._choose_target(),
            shape=self._schedule.shape,
            is_on_policy=self._setup.trainer_samples or (config.samples and config.resample_every == "step"),
            aims_at_target=self._aims_at_target,
            max_kl=config.max_kl,
            floor=self._probe.floor,
            step_size=step_size,
            distance=distance,
            totals=totals,
        )

    @property
    def _aims_at_target(self) -> bool:
        return not (self._config.samples and self._config.target_kl == "auto")

    def _choose_target(self) -> float:
        config, floor = self._config, self._probe.floor
        if isinstance(config.target_kl, float | int):
            if config.target_kl < min_measurable(floor):
                raise CurriError(
                    f"Rounding alone changes this model's outputs by {floor:.1g} nats per token, which is too much to "
                    f"steer to target_kl={config.target_kl:.2g}. Raise the target, or set a learning rate instead."
                )
            target = config.target_kl
        else:
            config.auto_target = auto_target(max(self._samples.response_tokens, self._data_tokens))
            if self._aims_at_target and config.auto_target < min_measurable(floor):
                config.auto_target = min_measurable(floor)
                ranks.warn(
                    f"The KL target is raised to {config.auto_target:.2g}, so that it can be told from rounding."
                )
            target = min(config.auto_target if self._aims_at_target else math.inf, config.max_kl / 2)
        self._setup.log.add_settings(target_kl=float(f"{target:.3g}") if self._aims_at_target else "auto")
        return target

    def _set_next_rate(self) -> None:
        controller = self._controller
        self._schedule.set_peak_rate(rate := controller.rate())
        if not (rate or self._has_paused) and self._setup.state.global_step < self._setup.timeline.max_steps:
            self._has_paused = True
            ranks.warn(
                f"KL to the initial model has passed {controller.ceiling:.2g}, so the learning rate is 0 while it "
                "stays there. To train further, raise target_kl or max_kl, or resume from an earlier checkpoint."
            )

    def _snapshot(self) -> np.ndarray:
        models = self._probe.policy
        with models.phase():
            return drift.snapshot(models, self._trained)

    def _sample(self, min_response_tokens: float) -> None:
        (samples,) = self._probe.sample()
        response_tokens = max(min_response_tokens, samples.statistics.length)
        self._samples = _Samples(samples.completions, self._setup.state.global_step, samples.kl or 0.0, response_tokens)

    def _measure_on_samples(self, step: int) -> float:
        if not self._are_samples_stale(step):
            return self._probe.kl_along(self._samples.completions)
        self._sample(self._samples.response_tokens)
        self._controller.target = self._choose_target()
        self._controller.max_kl = self._config.max_kl
        return self._samples.kl

    def _measure_beyond_samples(self) -> float:
        """Samples that end at once do not reach the positions that training changes, so KL is measured on those too."""
        if not self._trained:
            return 0.0
        reachable = min(_mean_length(self._trained), self._probe.sampler.size[1])
        return self._probe.kl_along(self._trained) if 2 * _mean_length(self._samples.completions) < reachable else 0.0

    def _are_samples_stale(self, step: int) -> bool:
        steps, controller = self._setup.timeline.max_steps, self._controller
        lifetime = min(_STALE_SHARE * steps, max(_STALE_STEPS, _STALE_SHARE_OF_LONG_RUN * steps))
        moved = abs(math.sqrt(controller.distance.kl) - math.sqrt(self._samples.kl))
        is_far = moved > _STALE_DISTANCE * math.sqrt(controller.target)
        return is_far or step >= steps or step - self._samples.step >= lifetime

    def _describe_end(self) -> str:
        controller, steps = self._controller, self._setup.timeline.max_steps
        distance, totals = controller.distance, controller.totals
        found = f"At step {distance.step:,}, KL to the initial model is {self._probe.describe_kl(self._kl_on_samples)}"
        if distance.kl > self._kl_on_samples:
            found += f" on its short samples, and {distance.kl:.2g} on the completions that it trains on"
        if not self._aims_at_target:
            action = "slowed down" if controller.rate() else "stopped"
            braked = f" Training {action} to stay within max_kl={controller.max_kl:.2g}. Raise that to go further."
            return f"{found}.{braked if distance.kl > controller.target else ''}"
        found += f", for a target of {controller.target:.2g}."
        if distance.step < steps or distance.kl >= controller.target / 2:
            return found
        if totals.steps < steps / 2:
            return (
                f"{found} It ends short because only {totals.steps:,} of {steps:,} steps had a learning "
                "signal: in the others, all rewards were tied, missing or masked."
            )
        if totals.capped_share < totals.share / 2:
            if totals.searching_share > totals.share / 4:
                return f"{found} It ends short because finding the learning rate took much of the run. Add steps."
            return f"{found} It ends short because the rate rises only gradually, and KL grew slower than predicted."
        found += f" It ends short because a step may move the model by only {controller.max_step_kl:.1g} nats per token"
        if distance.kl < _LEVELLED_OFF * (distance.halfway_kl or 0):
            return f"{found}, and at that size KL levelled off. A model can still improve while its KL is level."
        return f"{found}. KL was still growing, so more steps would go further."


def _mean_length(completions: Sequence[Completion]) -> float:
    return fmean(len(each.tokens) for each in completions)
