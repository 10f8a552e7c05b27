"""Runs the health checks, warns once of each trouble, and keeps the samples."""

import dataclasses
import math
import time
from collections.abc import Mapping
from typing import Any

from curri_plugins import health
from curri_plugins.base import files, ranks
from curri_plugins.base.errors import UNCHANGED, HealthWarning
from curri_plugins.health import SampleStatistics
from curri_plugins.models.network import Diverged
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.pacing import Pacing
from curri_plugins.training.health.probe import Probe
from curri_plugins.training.health.sampler import Samples, chosen_length
from curri_plugins.training.setup import Setup

_LOGGED = ("rewards/chosen", "rewards/margins", "rewards/accuracies")
_PASSES_PER_TOKEN = 6
"""A first guess at what a check costs: two models, with several rows each."""
_METRICS = {"kl": "kl_to_start", "length": "sample_length"}


class Monitor:
    def __init__(self, config: RunConfig, setup: Setup, probe: Probe | None) -> None:
        """Without a `probe` it reads only the logs."""
        assert config.health is not None
        self._config, self._settings, self._setup, self._probe = config, config.health, setup, probe
        self._pacing: Pacing | None = None
        self._at_start: SampleStatistics | None = None
        self._progress = health.Progress(logged_step=setup.state.global_step)
        self._chosen_length = chosen_length(config, setup)
        self.warned: list[str] = []
        self._checked_step = setup.state.global_step
        self.wants_stop = False
        self.seconds = 0.0
        """Spent on sampling."""
        self.latest: files.Record = {}
        """The latest check's record."""

    def _restore(self, state: files.Record) -> None:
        self._progress, self.warned = health.Progress(**state["progress"]), state["warned"]
        self._at_start = state["at_start"] and SampleStatistics(**state["at_start"])
        self._checked_step = state["checked_step"]
        if state["max_kl"] not in (self._config.max_kl, self._settings.max_kl):  # A new budget is enforced anew.
            self.warned = [name for name in self.warned if name != "runaway_kl"]

    def start(self, state: files.Record | None) -> None:
        """`state` is this component's in the checkpoint that is resumed."""
        if state:
            self._restore(state)
        if (probe := self._probe) is None:
            return
        began, setup, models = time.perf_counter(), self._setup, probe.starting_model.models
        if self._at_start is None and (probe.starting_model.kind is None or (probe.has_sampled and not self._step)):
            self._keep_start(probe, *probe.sample())
        if self._settings.every or not self._config.target_kl:  # Which otherwise has samples for us.
            with models.phase():
                cost = _PASSES_PER_TOKEN * probe.sampler.size[1] * models.seconds_per_pass()
            self._pacing = Pacing(self._settings.every, self._step, setup.timeline.max_steps, cost)
        self.seconds += time.perf_counter() - began

    def after_step(self, step: int, reference_moved_by: float) -> None:
        if reference_moved_by:
            self._progress.move_reference(reference_moved_by)
        if (rewards := self._setup.rewards) and rewards.has_warned and "all_tied" not in self.warned:
            self.warned.append("all_tied")
            self.wants_stop |= self._settings.stop
        if self._pacing.is_due(step) if self._pacing else self._probe and self._probe.has_sampled:
            self.check(step)

    def after_log(self, log: Mapping[str, Any]) -> None:
        setup, step, progress = self._setup, self._setup.state.global_step, self._progress
        if not all(name in log for name in _LOGGED) or step == progress.logged_step:
            return
        if not all(math.isfinite(log[name]) for name in _LOGGED):
            self._report(step, {"runaway_kl": str(Diverged())})
            return
        progress.add(log, step, setup.timeline.max_steps, setup.args.beta)
        self._report(step, {"chosen_falling": health.chosen_falling(progress, self._chosen_length)})
        if (
            not self.warned and self._has_signal
        ):  # A model that has gone bad ranks pairs by chance too, but not for want of learning.
            troubles = {
                "not_learning": health.not_learning(progress, setup.timeline.max_steps, setup.timeline.step_rows)
            }
            self._report(step, troubles)

    def check(self, step: int) -> None:
        """Sample from the policy, unless that was done at this step."""
        if self._probe is None or step == self._checked_step:
            return
        began, self._checked_step = time.perf_counter(), step
        try:
            record, troubles = self._examine(self._probe)
        except Diverged:
            record, troubles = {}, {"runaway_kl": str(Diverged())}
        self.latest = {"step": step, **record, "troubles": [name for name, text in troubles.items() if text]}
        self._setup.log.health(self.latest)
        self._setup.log.pending_metrics |= {
            _METRICS.get(k, k): value for k, value in record.items() if isinstance(value, float)
        }
        self._report(step, troubles)
        self.seconds += (seconds := time.perf_counter() - began)
        if self._pacing:
            self._pacing.note_check(step, seconds)

    def check_kept(self, step: int) -> None:
        """Check the weights of an earlier `step`, which the run has put back in the model at its end."""
        if self._probe:
            self._probe.forget_samples()
            self._checked_step = -1
            self.check(step)

    def state_dict(self) -> files.Record:
        return {
            "progress": dataclasses.asdict(self._progress),
            "max_kl": self._config.max_kl,
            "warned": self.warned,
            "at_start": self._at_start and vars(self._at_start),
            "checked_step": self._checked_step,
        }

    @property
    def _step(self) -> int:
        return self._setup.state.global_step

    @property
    def _has_signal(self) -> bool:
        """If no reward gave a gradient, the run says why, and the learning rate is not to blame."""
        return self._setup.rewards is None or not self._setup.rewards.why_no_signal

    def _examine(self, probe: Probe) -> tuple[files.Record, dict[str, str | None]]:
        found, *first = probe.sample(with_start=self._at_start is None)
        start, sampler = self._at_start or self._keep_start(probe, *first), probe.sampler
        setup = self._setup
        is_over = setup.state.global_step >= setup.timeline.max_steps and self._has_signal
        rate = None if self._config.target_kl else setup.args.learning_rate
        unchanged = None
        if is_over and found.kl is not None and found.kl < max(health.UNCHANGED_KL, probe.floor):
            unchanged = health.unchanged(probe.describe_kl(found.kl), rate, setup.timeline.max_steps)
        return found.record(), {
            "not_learning": unchanged,
            "repetition": health.repetition(found.statistics, start, sampler.data),
            "runaway_kl": health.runaway_kl(found.kl, self._config.max_kl),
            "length_drift": health.length_drift(found.statistics, start, sampler.data),
        }

    def _keep_start(self, probe: Probe, samples: Samples) -> SampleStatistics:
        self._at_start = samples.statistics
        kl, prompts = 0.0 if probe.starting_model.kind else None, probe.sampler.prompts
        self._setup.log.health({"step": 0, "prompts": prompts, **samples.record(), "kl": kl, "troubles": []})
        return samples.statistics

    def _report(self, step: int, troubles: Mapping[str, str | None]) -> None:
        for name, message in troubles.items():
            if message and (name not in self.warned or message.startswith(UNCHANGED)):
                message = health.for_a_target(message) if self._config.target_kl else message
                self.warned.append(name)
                self.wants_stop |= self._settings.stop
                self._setup.log.event("health", step, check=name, message=message)
                ending = " The run is saved, and stops here." if self._settings.stop else ""
                ranks.warn(f"Health check {name}, at step {step}: {message}{ending}", HealthWarning)
