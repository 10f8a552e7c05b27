"""One run of a comparison: a trial on the validation prompts, or a seed on the test prompts."""

import contextlib
import gc
import math
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from transformers import TrainerCallback, set_seed

from curri_plugins import files
from curri_plugins.cache import Cache
from curri_plugins.comparing import search
from curri_plugins.comparing.arms import Arm
from curri_plugins.comparing.measuring import Measure, Metric
from curri_plugins.comparing.splits import Splits
from curri_plugins.errors import CurriWarning
from curri_plugins.generation.chat_template import explaining_refusals
from curri_plugins.generation.network import Diverged
from curri_plugins.health.checks import DEGENERATE
from curri_plugins.recipe import builder
from curri_plugins.recipe.methods import Obstacles, build_callbacks
from curri_plugins.seeds import derive_seed, digest
from curri_plugins.trainer.attach import attach
from curri_plugins.trainer.callbacks.health import HealthCallback

_RESULT = "result.json"
_LOOKS = 3
"""A trial is looked at after each third."""
_HEALTH_SIZE: dict[str, Any] = {"num_prompts": 16, "max_new_tokens": 48}
"""The same for every run, whatever its length."""


@dataclass(frozen=True)
class Job:
    arm: str
    number: int
    is_trial: bool
    parameters: search.Parameters = field(default_factory=dict)
    """A trial's are chosen when its turn comes."""

    def __str__(self) -> str:
        return f"{self.arm}, {'trial' if self.is_trial else 'seed'} {self.number + 1}"


@dataclass(frozen=True)
class Runner:
    """All that a process needs to take any job."""

    arms: dict[str, Arm]
    training: dict[str, Dataset]
    folders: dict[str, Path]
    """Named by all that an arm's results depend on."""
    splits: Splits
    metric: Metric
    space: search.Space
    seed: int
    cache: Cache

    def folder(self, job: Job) -> Path:
        kind = "trial" if job.is_trial else f"{digest(job.parameters)[:6]}-seed"
        return self.folders[job.arm] / f"{kind}-{job.number + 1}"

    def stored(self, job: Job) -> files.Record | None:
        return files.read_json(path) if (path := self.folder(job) / _RESULT).exists() else None

    def ready(self, job: Job, running: Iterable[Job] = ()) -> Job:
        """With its parameters. A trial's differ from those of the trials that have finished or are running."""
        if not job.is_trial:
            return job
        own = self.space.nearest(self.arms[job.arm].recipe().args)
        taken = [other.parameters for other in running if other.arm == job.arm]
        taken += [files.read_json(path)["parameters"] for path in self.folders[job.arm].glob(f"trial-*/{_RESULT}")]
        chosen = search.choose(self.space, own, self._earlier(job), taken, derive_seed(self.seed, job.number))
        return replace(job, parameters=chosen)

    def _earlier(self, trial: Job) -> list[files.Record]:
        return [record for number in range(trial.number) if (record := self.stored(replace(trial, number=number)))]

    def __call__(self, job: Job) -> files.Record:
        """What the run prints goes to its `log.txt`. Our warnings are in the result."""
        (folder := self.folder(job)).mkdir(parents=True, exist_ok=True)
        with (
            (folder / "log.txt").open("w", encoding="utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
            warnings.catch_warnings(record=True) as caught,
            explaining_refusals(),
        ):
            warnings.simplefilter("always", CurriWarning)
            result = self._run(job, folder)
            log.writelines(f"{each.category.__name__}: {each.message}\n" for each in caught)
        # Not its subclasses: a trial's ill health is no news.
        ours = (str(each.message) for each in caught if each.category is CurriWarning)
        result["warnings"] = list(dict.fromkeys(ours))
        files.write_json(folder / _RESULT, result)
        gc.collect()
        clear_device_cache()
        return result

    def _run(self, job: Job, folder: Path) -> files.Record:
        arm, parameters = self.arms[job.arm], job.parameters
        trial = search.Pruner(self.space, self._earlier(job)) if job.is_trial else None
        seed = self.seed if trial else self.seed + 1 + job.number
        recipe = arm.recipe(**search.changes(parameters, arm), seed=seed, data_seed=seed, output_dir=str(folder))
        rows = self.training[job.arm]
        set_seed(seed)  # An adapter is drawn before the trainer sets it.
        trainer = builder.build_trainer(recipe, rows)
        measure = Measure(self.metric, trainer, self.splits.validation if trial else self.splits.test, self.cache)
        every = 1 / _LOOKS if trial else sys.maxsize  # The last step is always checked.
        health = HealthCallback(every, arm.settings.get("max_kl"), ref_model=trainer.ref_model, **_HEALTH_SIZE)
        referee = _Referee(health, measure, trial, () if arm.settings.get("no_health") else DEGENERATE)
        if arm.is_stock:
            trainer.add_callback(health)
        else:
            attach(trainer, *build_callbacks(recipe.options, Obstacles.of(recipe.args, rows)), health)
        trainer.add_callback(referee)
        began = time.perf_counter()
        try:
            trainer.train()
        except Diverged:
            referee.state, referee.health = "degenerate", {"troubles": ["runaway_kl"]}
        seconds = time.perf_counter() - began - referee.seconds
        values = measure() if referee.state == "complete" or (not trial and "kl" in referee.health) else None
        return {
            "parameters": parameters,
            "seed": seed,
            "state": referee.state,
            "value": values and _mean(values),
            "values": None if trial else values,
            "looks": referee.looks,
            "steps": trainer.state.global_step,
            "seconds": seconds,
            "health": referee.health | {"warned": referee.warned},
            "folder": str(folder.relative_to(folder.parents[2])),
        }


class _Referee(TrainerCallback):
    """After each health check, ends a trial that has one of the `fatal` troubles, or is behind the others."""

    def __init__(
        self, health: HealthCallback, measure: Measure, trial: search.Pruner | None, fatal: Sequence[str]
    ) -> None:
        self._callback, self._measure, self._trial, self._fatal = health, measure, trial, fatal
        self.state, self.looks, self.warned = "complete", list[float](), list[str]()
        self.health: files.Record = {}
        self.seconds = 0.0
        """Spent on watching and measuring, which a plain run would not."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        latest = self._callback.monitor.latest
        if latest.get("step") != state.global_step:
            return
        self.health = latest | {"samples": latest.get("samples", [])[:2]}
        is_last = state.global_step >= state.max_steps
        if set(latest["troubles"]) & set(self._fatal) and (self._trial or is_last):
            self.state = "degenerate"
        elif self._trial and not is_last:
            began = time.perf_counter()
            self.looks.append(_mean(self._measure()))
            self.state = "pruned" if self._trial.should_prune(len(self.looks) - 1, self.looks[-1]) else self.state
            self.seconds += time.perf_counter() - began
        control.should_training_stop |= self.state != "complete"

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.seconds += self._callback.monitor.seconds
        self.warned = self._callback.monitor.warned


def _mean(values: list[float | None]) -> float:
    return fmean(value for value in values if value is not None and not math.isnan(value))
