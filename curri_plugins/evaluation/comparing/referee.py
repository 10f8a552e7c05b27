"""What watches one run of a comparison: it ends a trial that is lost, and saves a run so that it can go on."""

import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.evaluation.comparing import search
from curri_plugins.evaluation.comparing.measuring import Measure
from curri_plugins.training.callbacks.health import HealthCallback
from curri_plugins.training.health.checks import is_degenerate
from curri_plugins.training.state import checkpoint

LOOKS = 3
"""A trial is looked at after each third, and any run is saved then."""
_PROGRESS = "referee.json"


class Referee(TrainerCallback):
    def __init__(
        self, health: HealthCallback, measure: Measure, trial: search.Pruner | None, rules_out: bool, has_budget: bool
    ) -> None:
        """With `rules_out`, a run does not count if it degenerates, or passes a KL budget that the user has set."""
        self._callback, self._measure, self._trial = health, measure, trial
        self._rules_out, self._has_budget = rules_out, has_budget
        self.state, self.looks, self.warned = "complete", list[float](), list[str]()
        self.health: files.Record = {}
        self._parameters: search.Parameters = {}
        self._began = self._paused = time.perf_counter()

    def resume(self, folder: Path, parameters: search.Parameters, args: Any) -> str | None:
        """The checkpoint of an interrupted run with these parameters, if there is one. The clock starts here."""
        self._parameters, self._began = parameters, time.perf_counter()
        try:
            saved = checkpoint.choose(True, args) if any(folder.glob(f"checkpoint-*/{_PROGRESS}")) else None
        except CurriError:
            return None
        progress = files.read_json(saved / _PROGRESS) if saved and (saved / _PROGRESS).exists() else {}
        if progress.get("parameters") != parameters:
            return None
        self.looks = progress["looks"]
        self._began -= progress["seconds"]
        return str(saved)

    def training_seconds(self) -> float:
        """So far, without watching, measuring and saving, which a plain run would not do."""
        return time.perf_counter() - self._began - self._callback.monitor.seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        began, step, latest = time.perf_counter(), state.global_step, self._callback.monitor.latest
        is_last = step >= state.max_steps
        if latest.get("step") == step:
            self._judge(latest, is_last)
        control.should_training_stop |= self.state != "complete"
        is_due = control.should_save or step % math.ceil(state.max_steps / LOOKS) == 0
        control.should_save = is_due and not control.should_training_stop
        self._paused = time.perf_counter()
        self._began += self._paused - began

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._began += time.perf_counter() - self._paused
        progress = {"parameters": self._parameters, "looks": self.looks, "seconds": self.training_seconds()}
        files.write_json(Path(args.output_dir, f"checkpoint-{state.global_step}", _PROGRESS), progress)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.warned = self._callback.monitor.warned

    def _judge(self, check: files.Record, is_last: bool) -> None:
        self.health = check | {"samples": check.get("samples", [])[:2]}
        may_rule_out = self._rules_out and (self._trial or is_last)
        if may_rule_out and is_degenerate(check):
            self.state = "degenerate"
        elif may_rule_out and self._has_budget and "runaway_kl" in check["troubles"]:
            self.state = "past max_kl"
        elif self._trial and not is_last:
            self.looks.append(mean(self._measure()))
            if self._trial.should_prune(len(self.looks) - 1, self.looks[-1]):
                self.state = "pruned"


def mean(values: list[float | None]) -> float:
    return fmean(value for value in values if value is not None and not math.isnan(value))
