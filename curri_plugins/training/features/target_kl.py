"""`TargetKLCallback`: measure how far the policy moves, and set the learning rate by that."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save
from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.checks import takes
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
from curri_plugins.settings import TargetKLSettings
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.config import RunConfig
from curri_plugins.training.features import learning_rate
from curri_plugins.training.features.probe import Probe, response_length, why_cannot_sample
from curri_plugins.training.features.step_signal import draw_completions, largest_signal

_FILE = "position.safetensors"
# Samples are drawn anew once the policy has gone this share of the way to the target, as a square root of KL.
_STALE_DISTANCE = 0.6
# Samples also expire after this share of a short run, after this many steps, or after this share of a long run.
_STALE_SHARE = 0.5
_STALE_STEPS = 100
_STALE_SHARE_OF_LONG_RUN = 0.05
# KL has levelled off if it grew by less than this factor in the second half of the schedule's sum.
_LEVELLED_OFF = 1.3
_NO_INITIAL_MODEL = (
    "needs the initial model, and cannot copy sharded weights. Use LoRA or a reference that starts as the model does "
    "and is not synced or precomputed (in GRPO and RLOO, a beta above 0)"
)


class TargetKLCallback(CurriCallback):
    """Set the learning rate so that the run ends at a KL of about `target_kl` from the initial model.

    The trainer's `learning_rate` is not used. The shape of its schedule, and the ratios between its parameter groups,
    stay. No single step may move the model far. Where the run samples, `"auto"` aims at the size of a step instead.

    Example:
        ```python
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[TargetKLCallback(0.1)])
        ```
    """

    needs = Capability.SAMPLE_FROM_POLICY

    @takes(TargetKLSettings)
    def __init__(self, settings: TargetKLSettings) -> None:
        super().__init__()
        self._settings = settings

    def configure(self, config: RunConfig) -> None:
        config.target_kl = self._settings.target_kl


@dataclass
class _BegunStep:
    """An optimizer step that has begun.

    Attributes:
        signal: The largest advantage in the step, or 0 if it has nothing to learn from.
        share: The schedule's factor at this step, as a share of its peak.
        position: The scheduler's count of steps before this one.
        is_measured: Whether the KL of this step is measured.
    """

    signal: float
    share: float
    position: int
    is_measured: bool


@dataclass
class _Samples:
    """The policy's own responses, along which the KL to the initial model is measured."""

    completions: list[Completion]
    step: int
    kl: float
    """The KL at the time of sampling."""
    response_tokens: float
    """The highest mean length that the samples have had."""


class TargetKL(Component):
    """Measures the policy around optimizer steps, and hands the measurements to a `LearningRateController`."""

    name = "target_kl"

    _probe: Probe
    _schedule: learning_rate.LearningRateSchedule
    _samples: _Samples
    _controller: LearningRateController

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._config = run.config
        learning_rate.check_has_no_absolute_rate(run.args)
        self._obstacle = learning_rate.why_rate_cannot_be_set(run.trainer.lr_scheduler, run.timeline.max_steps)
        if not self._obstacle and (reason := why_cannot_sample(run)):
            self._obstacle = f"cannot sample with {reason}, and so cannot measure a KL. Train without that"
        if self._obstacle:
            self._raise_unless_optional(self._obstacle)
        self._stored: tuple[files.Record, Path] | None = None
        trainable = (parameter for parameter in run.model.parameters() if parameter.requires_grad)
        self._has_16_bit_weights = any(parameter.element_size() < 4 for parameter in trainable)
        self._data_tokens = 1.0
        """The mean length of the offline responses."""
        self._rewards_differ = True
        """Whether any prompt of the latest sampling had rewards that differ. Offline, it stays true."""
        self._kl_on_samples = 0.0
        self._has_paused = False
        self._step: _BegunStep | None = None
        self._trained: list[Completion] = []
        """Some completions of the latest step that was measured."""
        self._before = np.zeros(0, np.float32)
        """The policy's snapshot on those completions, before that step."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return bool(run.config.target_kl)

    def restore(self, state: files.Record, folder: Path) -> None:
        self._stored = state, folder

    def start(self) -> None:
        if self._obstacle:
            self._give_up(self._obstacle)
            return
        run = self.run
        self._probe = run.get(Probe)
        self._schedule = learning_rate.LearningRateSchedule(run.trainer.lr_scheduler, run.timeline.max_steps)
        run.cleanup.callback(self._schedule.release)
        self._probe.when_prompts_are_known(self._begin)

    def before_step(self, step: Step) -> None:
        self.run.adapter.when_tokenized(step, lambda batches: self._inspect(batches, step.sampled))

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        controller = self._controller
        metrics = self.run.log.pending_metrics
        begun, self._step = self._step, None
        if begun and self._schedule.position > begun.position:
            kl = drift.kl_between(self._before, self._snapshot()) if begun.is_measured else None
            controller.record_step(global_step, begun.share, begun.signal, kl, self._has_16_bit_weights)
            if kl is not None:
                metrics["step_kl"] = max(kl - controller.floor, 0)
        if controller.should_measure_distance(global_step):
            self._kl_on_samples = metrics["kl_to_start"] = self._measure_on_samples(global_step)
            controller.record_distance(global_step, max(self._kl_on_samples, self._measure_beyond_samples()))
        self._set_next_rate()

    def state_dict(self) -> files.Record:
        return {
            "step_size": asdict(self._controller.step_size),
            "distance": asdict(self._controller.distance),
            "totals": asdict(self._controller.totals),
            "samples": vars(self._samples),
            "kl_on_samples": self._kl_on_samples,
            "rewards_differ": self._rewards_differ,
            "step": asdict(self._step) if self._step else None,
            "trained": self._trained,
        }

    def checkpoint_files(self) -> CheckpointFiles:
        return {_FILE: save({"roots": self._before}, {"version": str(files.FORMAT_VERSION)})}

    def close(self) -> None:
        if self.run.data.waits_for_prompts:
            return
        totals = self._controller.totals
        if not totals.share:  # The rewards' own warning says why no step had a signal.
            self.run.log.add_settings(learning_rate=None)
            return
        rate = totals.learning_rate / totals.share / self._schedule.peak
        self.run.log.add_settings(learning_rate=rate)
        ranks.notify(f"{self._describe_end()} A similar run without a KL target would use learning_rate={rate:.2g}.")

    def _begin(self) -> None:
        """Take the first measurements, or the checkpoint's, and set the learning rate of the first step."""
        try:
            self._probe.prepare()
            has_initial_model = self._probe.initial_model.kind is not None
            if has_initial_model:
                self._open_controller()
        except CurriError as error:
            if self._config.health or not self._config.target_is_optional:
                raise
            self._give_up(f"cannot sample. {str(error).rstrip('.')}")
            return
        if has_initial_model:
            self._set_next_rate()
        else:
            self._give_up(_NO_INITIAL_MODEL)

    def _open_controller(self) -> None:
        if not self._config.samples:
            self._data_tokens = response_length(self.run)
        if self._stored:
            self._load(*self._stored)
            return
        self._sample(1)
        step_size = StepSize.first_guess(adapters.is_peft(self.run.model))
        self._build_controller(step_size, Distance(self._samples.step, self._samples.kl), Totals())

    def _raise_unless_optional(self, obstacle: str) -> None:
        if not self._config.target_is_optional:
            raise CurriError(f"TargetKLCallback {obstacle}, or remove it.")

    def _give_up(self, obstacle: str) -> None:
        """Go on without a KL target if `AutoCallback` chose it. Otherwise raise."""
        self._raise_unless_optional(obstacle)
        ranks.warn(f"The run has TRL's default learning rate, since a KL target {obstacle}, or set a learning rate.")
        self._config.target_kl = None
        self.run.log.add_settings(target_kl=None)
        self.run.remove(self)

    def _inspect(self, batches: Sequence[Any], sampled: Sequence[RowResult]) -> None:
        """Look at a step's batches while the weights are still unchanged, and set its learning rate.

        A save after SIGTERM can make the trainer repeat the step, so the controller hears of it only in `after_step`.
        """
        run = self.run
        if not self._config.target_kl:  # The KL target was just dropped, at an environment's first prompts.
            return
        step = run.state.global_step + 1
        share = self._schedule.share
        differed_before = self._rewards_differ and run.timeline.continues_generation(step - 1)
        if sampled and not self._config.groups:  # A group may also hold earlier responses, and tells its own rewards.
            self._rewards_differ = any(map(has_signal, sampled))
        signal = largest_signal(batches) if self._rewards_differ or differed_before else 0.0
        completions = []
        if self._controller.should_measure_step(step, share, signal):
            completions = draw_completions(batches, signal, stream(run.args.seed, "step kl", step))
        if completions:
            self._trained = completions
            self._before = self._snapshot()
        self._step = _BegunStep(signal, share, self._schedule.position, is_measured=bool(completions))
        self._schedule.set_peak_rate(self._controller.rate(signal))

    def _load(self, state: files.Record, folder: Path) -> None:
        self._samples = _Samples(**state["samples"])
        self._samples.completions = [Completion(*each) for each in self._samples.completions]
        self._trained = [Completion(*each) for each in state["trained"]]
        self._kl_on_samples = state["kl_on_samples"]
        self._rewards_differ = state["rewards_differ"]
        self._step = _BegunStep(**state["step"]) if state["step"] else None
        self._before = load_file(folder / _FILE)["roots"]
        self._build_controller(StepSize(**state["step_size"]), Distance(**state["distance"]), Totals(**state["totals"]))
        if "unmeasured_rate" in state:
            self._controller.continue_from(state["unmeasured_rate"], self.run.state.global_step)

    def _build_controller(self, step_size: StepSize, distance: Distance, totals: Totals) -> None:
        config = self._config
        self._controller = LearningRateController(
            target=self._choose_target(),
            shape=self._schedule.shape,
            is_on_policy=self.run.adapter.samples or (config.samples and config.resample_every == "step"),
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
        config = self._config
        floor = self._probe.floor
        if isinstance(config.target_kl, float | int):
            if config.target_kl < min_measurable(floor):
                raise CurriError(
                    f"Rounding alone changes this model's outputs by {floor:.1g} nats per token, which is too much to "
                    f"measure target_kl={config.target_kl:.2g}. Raise the target, or set a learning rate instead."
                )
            target = config.target_kl
        else:
            config.auto_target = auto_target(max(self._samples.response_tokens, self._data_tokens))
            if self._aims_at_target and config.auto_target < min_measurable(floor):
                config.auto_target = min_measurable(floor)
                ranks.warn(
                    f"The KL target is raised to {config.auto_target:.2g}, because a smaller KL cannot be "
                    "distinguished from rounding errors."
                )
            target = min(config.auto_target if self._aims_at_target else math.inf, config.max_kl / 2)
        self.run.log.add_settings(target_kl=float(f"{target:.3g}") if self._aims_at_target else "auto")
        return target

    def _set_next_rate(self) -> None:
        controller = self._controller
        rate = controller.rate()
        self._schedule.set_peak_rate(rate)
        if not (rate or self._has_paused) and self.run.state.global_step < self.run.timeline.max_steps:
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
        self._samples = _Samples(samples.completions, self.run.state.global_step, samples.kl or 0.0, response_tokens)

    def _measure_on_samples(self, step: int) -> float:
        if not self._are_samples_stale(step):
            return self._probe.kl_along(self._samples.completions)
        self._sample(self._samples.response_tokens)
        self._controller.target = self._choose_target()
        self._controller.max_kl = self._config.max_kl
        return self._samples.kl

    def _measure_beyond_samples(self) -> float:
        """Return the KL on the trained completions, if the samples end before the positions that training changes."""
        if not self._trained:
            return 0.0
        reachable = min(_mean_length(self._trained), self._probe.max_new_tokens)
        return self._probe.kl_along(self._trained) if 2 * _mean_length(self._samples.completions) < reachable else 0.0

    def _are_samples_stale(self, step: int) -> bool:
        controller = self._controller
        steps = self.run.timeline.max_steps
        lifetime = min(_STALE_SHARE * steps, max(_STALE_STEPS, _STALE_SHARE_OF_LONG_RUN * steps))
        moved = abs(math.sqrt(controller.distance.kl) - math.sqrt(self._samples.kl))
        is_far = moved > _STALE_DISTANCE * math.sqrt(controller.target)
        return is_far or step >= steps or step - self._samples.step >= lifetime

    def _describe_end(self) -> str:
        """Say where the run ended and, if that is short of the target, why."""
        controller = self._controller
        steps = self.run.timeline.max_steps
        distance = controller.distance
        totals = controller.totals
        found = f"At step {distance.step:,}, KL to the initial model is {self._probe.describe_kl(self._kl_on_samples)}"
        if distance.kl > self._kl_on_samples:
            found += f" on its samples, which are short, and {distance.kl:.2g} on the completions that it trains on"
        if not self._aims_at_target:
            action = "slowed down" if controller.rate() else "stopped"
            braked = f" Training {action} to stay within max_kl={controller.max_kl:.2g}. Raise that to go further."
            return f"{found}.{braked if distance.kl > controller.target else ''}"
        found += f", for a target of {controller.target:.2g}."
        if distance.kl > controller.target:
            return f"{found} Up to twice the target is normal."
        if distance.step < steps or distance.kl >= controller.target / 2:
            return found
        if totals.steps < steps / 2:
            return (
                f"{found} It ends below the target because only {totals.steps:,} of {steps:,} steps had a learning "
                "signal: in the others, all rewards were tied, missing or masked."
            )
        if totals.capped_share < totals.share / 2:
            if totals.searching_share > totals.share / 4:
                return (
                    f"{found} It ends below the target because finding the learning rate took much of the run. Add "
                    "steps."
                )
            return (
                f"{found} It ends below the target because the rate rises only gradually, and KL grew slower than "
                "predicted."
            )
        found += (
            f" It ends below the target because a step may move the model by only {controller.max_step_kl:.1g} nats "
            "per token"
        )
        if distance.kl < _LEVELLED_OFF * (distance.halfway_kl or 0):
            return f"{found}, and at that size KL levelled off. A model can still improve while its KL is level."
        return f"{found}. KL was still growing, so train for more steps if you want a larger change."


def _mean_length(completions: Sequence[Completion]) -> float:
    return fmean(len(each.tokens) for each in completions)
