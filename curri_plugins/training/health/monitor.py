"""Runs the health checks, warns once of each trouble, and keeps the samples."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import UNCHANGED, HealthWarning
from curri_plugins.models.network import Diverged, Network
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import POLICY, REFERENCE
from curri_plugins.references.moving import MovingReference
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health import checks
from curri_plugins.training.health.pacing import Pacing
from curri_plugins.training.health.sampler import Sampler, Samples, chosen_length
from curri_plugins.training.health.samples import SampleStatistics
from curri_plugins.training.health.start import StartingModel
from curri_plugins.training.setup import Setup

_LOGGED = ("rewards/chosen", "rewards/margins", "rewards/accuracies")
_PASSES_PER_TOKEN = 6
"""A first guess at what a check costs: two models, with several rows each."""
_METRICS = {"kl": "kl_to_start", "length": "sample_length"}


class Monitor:
    def __init__(
        self, config: RunConfig, setup: Setup, reference: Network | None, moving: MovingReference | None
    ) -> None:
        assert config.health is not None
        self._config, self._settings, self._setup = config, config.health, setup
        self._start = StartingModel(setup, reference, moving) if _can_sample(setup) else None
        self._sampler: Sampler | None = None
        self._pacing: Pacing | None = None
        self._at_start: SampleStatistics | None = None
        self._progress = checks.Progress(logged_step=setup.state.global_step)
        self._chosen_length = chosen_length(config, setup)
        self.warned: list[str] = []
        self._checked_step = setup.state.global_step
        self.wants_stop = False
        self.seconds = 0.0
        """Spent on sampling."""
        self.latest: files.Record = {}
        """The latest check's record."""

    def restore(self, state: files.Record, folder: Path) -> None:
        self._progress, self.warned = checks.Progress(**state["progress"]), state["warned"]
        self._at_start = state["at_start"] and SampleStatistics(**state["at_start"])
        self._checked_step = state["checked_step"]
        if state["max_kl"] != self._settings.max_kl:  # A new budget is enforced anew.
            self.warned = [name for name in self.warned if name != "runaway_kl"]
        for name, kept in zip(("num_prompts", "max_new_tokens"), state["size"] or (), strict=False):
            if vars(self._settings)[name] not in (None, kept):
                ranks.warn(f"The health checks keep the run's {name}={kept}, so that they compare with its start.")
        if self._start:
            self._start.restore(state["start"], folder)
            self._sampler = Sampler(self._config, self._setup, self._start, state["size"])

    def start(self) -> None:
        """After `restore`, if the run is resumed."""
        if self._start is None:
            return
        began, setup, is_new = time.perf_counter(), self._setup, self._sampler is None
        sampler = self._sampler = self._sampler or Sampler(self._config, setup, self._start, None)
        if is_new:
            self._start.find(sampler.requests[0].prompt)
        if self._start.kind is None and self._at_start is None:
            self._keep_start(sampler, *sampler.sample(POLICY))
        with self._start.models.phase():
            cost = _PASSES_PER_TOKEN * sampler.size[1] * self._start.models.seconds_per_pass()
        self._pacing = Pacing(self._settings.every, setup.state.global_step, setup.timeline.max_steps, cost)
        self.seconds += time.perf_counter() - began

    def after_step(self, step: int, reference_moved_by: float) -> None:
        if reference_moved_by:
            self._progress.move_reference(reference_moved_by)
        if (rewards := self._setup.rewards) and rewards.has_warned and "all_tied" not in self.warned:
            self.warned.append("all_tied")
            self.wants_stop |= self._settings.stop
        if self._pacing and self._pacing.is_due(step):
            self.check(step)

    def after_log(self, log: Mapping[str, Any]) -> None:
        setup, step, progress = self._setup, self._setup.state.global_step, self._progress
        if not all(name in log for name in _LOGGED) or step == progress.logged_step:
            return
        if not all(math.isfinite(log[name]) for name in _LOGGED):
            self._report(step, {"runaway_kl": str(Diverged())})
            return
        progress.add(log, step, setup.timeline.max_steps, setup.args.beta)
        self._report(step, {"chosen_falling": checks.chosen_falling(progress, self._chosen_length)})
        if (
            not self.warned and self._has_signal
        ):  # A model that has gone bad ranks pairs by chance too, but not for want of learning.
            troubles = {
                "not_learning": checks.not_learning(progress, setup.timeline.max_steps, setup.timeline.step_rows)
            }
            self._report(step, troubles)

    def check(self, step: int) -> None:
        """Sample from the policy, unless that was done at this step."""
        if self._sampler is None or self._pacing is None or step == self._checked_step:
            return
        began, self._checked_step = time.perf_counter(), step
        try:
            record, troubles = self._examine(self._sampler)
        except Diverged:
            record, troubles = {}, {"runaway_kl": str(Diverged())}
        self.latest = {"step": step, **record, "troubles": [name for name, text in troubles.items() if text]}
        self._setup.log.health(self.latest)
        self._setup.log.pending_metrics |= {
            _METRICS.get(k, k): value for k, value in record.items() if isinstance(value, float)
        }
        self._report(step, troubles)
        self.seconds += (seconds := time.perf_counter() - began)
        self._pacing.note_check(step, seconds)

    def state_dict(self) -> files.Record:
        return {
            "progress": dataclasses.asdict(self._progress),
            "max_kl": self._settings.max_kl,
            "warned": self.warned,
            "at_start": self._at_start and vars(self._at_start),
            "checked_step": self._checked_step,
            "start": self._start and self._start.kind,
            "size": self._sampler and self._sampler.size,
        }

    def large_files(self) -> dict[str, Path]:
        return self._start.large_files() if self._start else {}

    def close(self) -> None:
        if self._start:
            self._start.close()

    @property
    def _has_signal(self) -> bool:
        """If all rewards have tied, the run says that, and the learning rate is not to blame."""
        return self._setup.rewards is None or not self._setup.rewards.is_all_tied

    def _examine(self, sampler: Sampler) -> tuple[files.Record, dict[str, str | None]]:
        """The starting model's responses share the first check's batch."""
        found, *first = sampler.sample(*((POLICY, REFERENCE) if self._at_start is None else (POLICY,)))
        start = self._at_start or self._keep_start(sampler, *first)
        setup = self._setup
        is_over = setup.state.global_step >= setup.timeline.max_steps and self._has_signal
        unchanged = checks.unchanged(found.kl, setup.args.learning_rate, setup.timeline.max_steps) if is_over else None
        return found.record(), {
            "not_learning": unchanged,
            "repetition": checks.repetition(found.statistics, start, sampler.data),
            "runaway_kl": checks.runaway_kl(found.kl, self._settings.max_kl),
            "length_drift": checks.length_drift(found.statistics, start, sampler.data),
        }

    def _keep_start(self, sampler: Sampler, samples: Samples) -> SampleStatistics:
        self._at_start = samples.statistics
        kl = 0.0 if self._start and self._start.kind else None
        self._setup.log.health({"step": 0, "prompts": sampler.prompts, **samples.record(), "kl": kl, "troubles": []})
        return samples.statistics

    def _report(self, step: int, troubles: Mapping[str, str | None]) -> None:
        for name, message in troubles.items():
            if message and (name not in self.warned or message.startswith(UNCHANGED)):
                self.warned.append(name)
                self.wants_stop |= self._settings.stop
                self._setup.log.event("health", step, check=name, message=message)
                ending = " The run is saved, and stops here." if self._settings.stop else ""
                ranks.warn(f"Health check {name}, at step {step}: {message}{ending}", HealthWarning)


def _can_sample(setup: Setup) -> bool:
    is_prompt_learning = adapters.is_peft(setup.model) and setup.model.active_peft_config.is_prompt_learning
    if not (setup.has_images or is_prompt_learning):
        return True
    why = "a prompt-learning adapter" if is_prompt_learning else "images"
    ranks.warn(f"The health checks cannot sample with {why}. They read only the logs, and so measure no KL.")
    return False
