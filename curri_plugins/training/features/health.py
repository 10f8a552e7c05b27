"""`HealthCallback`: run the checks of `curri_plugins.health` on samples and logs, and warn once of each problem."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerControl

from curri_plugins import health
from curri_plugins.base import files, ranks
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import MODEL_UNCHANGED, HealthWarning
from curri_plugins.models.generation.models import resolve_backend_generator
from curri_plugins.models.network import Diverged
from curri_plugins.settings import HealthSettings
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import Component, RunContext
from curri_plugins.training.config import RunConfig
from curri_plugins.training.features.probe import Probe, Samples, response_length, why_cannot_sample
from curri_plugins.training.features.reference import ReferenceUpdater
from curri_plugins.training.features.rewards import RewardRecord

# The trainer's metrics that the checks read.
_READ_METRICS = ("rewards/chosen", "rewards/margins", "rewards/accuracies")
# The names under which two figures of a check are logged.
_METRIC_NAMES = {"kl": "kl_to_start", "length": "sample_length"}
# A first guess at the cost of sampling one position, in forward passes: two models, with several rows each.
_PASSES_PER_TOKEN = 6
# By default, the checks take this share of the run's time, and there are at most so many.
_SHARE_OF_TIME = 0.04
_MAX_CHECKS = 50
# The steps before the time of a step is estimated. The first is far slower than the others.
_WARM_UP_STEPS = 3


class HealthCallback(CurriCallback):
    """Warn when training goes wrong, and suggest a fix. The checks do not change the model's weights.

    Example:
        ```python
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[HealthCallback(stop=True)])
        ```
    """

    needs = Capability.SAMPLE_FROM_POLICY

    @takes(HealthSettings)
    def __init__(self, settings: HealthSettings) -> None:
        super().__init__(settings.ref_model)
        self._settings = dataclasses.replace(settings, ref_model=None)
        self._generator = (
            resolve_backend_generator(settings.generator, "a health check") if settings.generator else None
        )

    def configure(self, config: RunConfig) -> None:
        config.health = self._settings
        config.health_generator = self._generator

    @property
    def monitor(self) -> "HealthMonitor":
        """The monitor of the latest `train()`. It is not public."""
        run = self.attachment.run if self.attachment else None
        monitor = run.context.find(HealthMonitor) if run else None
        if monitor is None:
            raise AttributeError("No run has used the health checks yet.")
        return monitor


class HealthMonitor(Component):
    """Checks the trainer's logs, and samples of the policy if the run can sample.

    Attributes:
        latest: The record of the latest check.
        seconds: The time that the checks have taken.
    """

    name = "health"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        assert run.config.health is not None
        self._settings = run.config.health
        self._probe = run.find(Probe)
        if self._probe is None:
            ranks.warn(
                f"The health checks cannot sample with {why_cannot_sample(run)}. They read only the logs, and so "
                "measure no KL."
            )
        self._pacing: _Pacing | None = None
        self._at_start: health.SampleStatistics | None = None
        self._progress = health.Progress(logged_step=run.state.global_step)
        self._response_length = response_length(run)
        self._checked_step: int = run.state.global_step
        self._stored_max_kl: float | None = None
        self._wants_stop = False
        self.latest: files.Record = {}
        self.seconds = 0.0

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.health is not None

    @property
    def warned(self) -> list[str]:
        """The names of the checks that have warned."""
        return self.run.failed_checks

    def start(self) -> None:
        if self._probe:
            self._probe.when_prompts_are_known(self._begin)

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        updater = self.run.find(ReferenceUpdater)
        if updater and updater.latest_alpha:
            self._progress.move_reference(updater.latest_alpha)
        rewards = self.run.find(RewardRecord)
        if rewards and rewards.has_warned and "all_tied" not in self.warned:
            self.warned.append("all_tied")
            self._wants_stop |= self._settings.stop
        if self._is_due(global_step):
            self._check_samples(global_step)
        self._stop_if_unhealthy(control)

    def after_log(self, logs: Mapping[str, Any], control: TrainerControl) -> None:
        if "loss" in logs:
            self._check_logs(logs)
            self._stop_if_unhealthy(control)

    def after_epoch(self, control: TrainerControl) -> None:
        if not control.should_training_stop:
            return
        step = self.run.state.global_step
        self._check_samples(step)
        # Under save_strategy="best", an evaluation overrules our earlier request to save.
        if self._wants_stop and not any(ranks.gather(self.run.saved_step == step)):
            self._stop_if_unhealthy(control)

    def state_dict(self) -> files.Record:
        return {
            "progress": dataclasses.asdict(self._progress),
            "max_kl": self.run.config.max_kl,
            "warned": self.warned,
            "at_start": vars(self._at_start) if self._at_start else None,
            "checked_step": self._checked_step,
        }

    def restore(self, state: files.Record, folder: Path) -> None:
        self._progress = health.Progress(**state["progress"])
        self._at_start = health.SampleStatistics(**state["at_start"]) if state["at_start"] else None
        self._checked_step = state["checked_step"]
        self._stored_max_kl = state["max_kl"]
        self.warned.extend(state["warned"])

    def close(self) -> None:
        """Check the weights of an earlier step, if the run has put those back into the model."""
        best_step = self.run.best_step
        if self._probe and best_step and best_step < self.run.state.global_step:
            self._probe.forget_samples()
            self._checked_step = -1
            self._check_samples(best_step)

    def _begin(self) -> None:
        run, probe = self.run, self._probe
        assert probe is not None
        began = time.perf_counter()
        probe.prepare()
        has_new_budget = self._stored_max_kl not in (run.config.max_kl, self._settings.max_kl)
        if has_new_budget and "runaway_kl" in self.warned:
            self.warned.remove("runaway_kl")
        step = run.state.global_step
        # Otherwise the initial model is sampled along with the policy, at the first check.
        samples_start_now = probe.initial_model.kind is None or (probe.has_sampled and not step)
        if self._at_start is None and samples_start_now:
            self._keep_start(probe, *probe.sample())
        if self._settings.every or not run.config.target_kl:  # Otherwise the checks use the KL target's samples.
            models = probe.initial_model.models
            with models.phase():
                cost = _PASSES_PER_TOKEN * probe.max_new_tokens * models.seconds_per_pass()
            self._pacing = _Pacing(self._settings.every, step, run.timeline.max_steps, cost)
        self.seconds += time.perf_counter() - began

    def _is_due(self, step: int) -> bool:
        if self._pacing:
            return self._pacing.is_due(step)
        return self._probe is not None and self._probe.has_sampled

    def _stop_if_unhealthy(self, control: TrainerControl) -> None:
        if not self._wants_stop:
            return
        self._check_samples(self.run.state.global_step)
        if updater := self.run.find(ReferenceUpdater):
            updater.write_ahead(will_save=True)  # The trainer's arguments may not foresee this checkpoint.
        control.should_save = True
        control.should_training_stop = True

    def _check_logs(self, logs: Mapping[str, Any]) -> None:
        timeline = self.run.timeline
        step = self.run.state.global_step
        if not all(name in logs for name in _READ_METRICS) or step == self._progress.logged_step:
            return
        if not all(math.isfinite(logs[name]) for name in _READ_METRICS):
            self._report(step, {"runaway_kl": str(Diverged())})
            return
        self._progress.add(logs, step, timeline.max_steps, self.run.args.beta)
        self._report(step, {"chosen_falling": health.chosen_falling(self._progress, self._response_length)})
        # A model that has gone bad also ranks pairs by chance, but not because it learns too little.
        if not self.warned and self._has_signal:
            message = health.not_learning(self._progress, timeline.max_steps, timeline.step_rows)
            self._report(step, {"not_learning": message})

    def _check_samples(self, step: int) -> None:
        """Sample from the policy and check the samples, unless that was done at this step."""
        if self._probe is None or step == self._checked_step or self.run.data.waits_for_prompts:
            return
        began = time.perf_counter()
        log = self.run.log
        self._checked_step = step
        try:
            record, messages = self._examine(self._probe)
        except Diverged:
            record, messages = {}, {"runaway_kl": str(Diverged())}
        self.latest = {"step": step, **record, "troubles": [name for name, message in messages.items() if message]}
        log.health(self.latest)
        for name, value in record.items():
            if isinstance(value, float):
                log.pending_metrics[_METRIC_NAMES.get(name, name)] = value
        self._report(step, messages)
        seconds = time.perf_counter() - began
        self.seconds += seconds
        if self._pacing:
            self._pacing.note_check(step, seconds)

    @property
    def _has_signal(self) -> bool:
        """Whether any reward gave a gradient. If none did, the run warns about that instead of the learning rate."""
        rewards = self.run.find(RewardRecord)
        return rewards is None or not rewards.why_no_signal

    def _examine(self, probe: Probe) -> tuple[files.Record, dict[str, str | None]]:
        """Return the record of the policy's samples, and each check's warning."""
        run = self.run
        samples, *of_initial = probe.sample(with_initial=self._at_start is None)
        at_start = self._at_start or self._keep_start(probe, *of_initial)
        is_over = run.state.global_step >= run.timeline.max_steps and self._has_signal
        unchanged = None
        if is_over and samples.kl is not None and samples.kl < max(health.UNCHANGED_KL, probe.floor):
            rate = None if run.config.target_kl else run.args.learning_rate
            unchanged = health.unchanged(probe.describe_kl(samples.kl), rate, run.timeline.max_steps)
        return samples.record(), {
            "not_learning": unchanged,
            "repetition": health.repetition(samples.statistics, at_start, probe.data_statistics),
            "runaway_kl": health.runaway_kl(samples.kl, run.config.max_kl),
            "length_drift": health.length_drift(samples.statistics, at_start, probe.data_statistics),
        }

    def _keep_start(self, probe: Probe, samples: Samples) -> health.SampleStatistics:
        self._at_start = samples.statistics
        kl = 0.0 if probe.initial_model.kind else None
        self.run.log.health({"step": 0, "prompts": probe.prompts, **samples.record(), "kl": kl, "troubles": []})
        return samples.statistics

    def _report(self, step: int, messages: Mapping[str, str | None]) -> None:
        for name, message in messages.items():
            if not message or (name in self.warned and not message.startswith(MODEL_UNCHANGED)):
                continue
            if self.run.config.target_kl:
                message = health.for_a_target(message)
            self.warned.append(name)
            self._wants_stop |= self._settings.stop
            self.run.log.event("health", step, check=name, message=message)
            ending = " The run is saved, and stops here." if self._settings.stop else ""
            ranks.warn(f"Health check {name}, at step {step}: {message}{ending}", HealthWarning)


class _Pacing:
    """Decides when to sample next, so that the checks stay within their share of the run's time.

    Args:
        every: The user's interval, in steps or as a share of the run. With None, the clock decides.
        step: The step that the run starts from.
        max_steps: The last step, which is always checked.
        cost: A guess at the seconds of one check.
    """

    def __init__(self, every: float | None, step: int, max_steps: int, cost: float) -> None:
        self._every = None
        if every:
            self._every = math.ceil(every * max_steps) if every < 1 else int(every)
        self._first_step = step
        self._max_steps = max_steps
        self._cost = cost
        self._next = max_steps
        self._began = time.perf_counter()
        self._spent = 0.0

    def is_due(self, step: int) -> bool:
        if step == self._first_step + 1:
            self._began = time.perf_counter()
        elif step == self._first_step + _WARM_UP_STEPS:
            self._plan(step)
        if step >= self._max_steps:
            return True
        return step % self._every == 0 if self._every else step >= self._next

    def note_check(self, step: int, seconds: float) -> None:
        self._cost = seconds
        self._spent += seconds
        if step >= self._first_step + _WARM_UP_STEPS:
            self._plan(step)

    def _plan(self, step: int) -> None:
        """Schedule the next check, spacing those that fit in the time budget evenly up to the last step."""
        if self._every:
            return
        per_step = (time.perf_counter() - self._began - self._spent) / (step - self._first_step - 1)
        budget = _SHARE_OF_TIME * per_step * (self._max_steps - self._first_step) - self._spent
        steps = math.ceil((self._max_steps - step) / max(1, budget // max(self._cost, 1e-6)))
        self._next = ranks.gather(step + max(steps, self._max_steps // _MAX_CHECKS))[0]
