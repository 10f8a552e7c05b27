"""One run of a comparison: a trial on the validation prompts, or a seed on the test prompts."""

import contextlib
import gc
import shutil
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from transformers import set_seed

from curri_plugins.base import files, identity
from curri_plugins.base.cache import Cache
from curri_plugins.base.errors import CurriWarning
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.evaluation.comparing import search
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.comparing.measuring import Measure, Metric
from curri_plugins.evaluation.comparing.referee import LOOKS, Referee, mean
from curri_plugins.evaluation.comparing.splits import Splits
from curri_plugins.models.chat_template import explaining_refusals
from curri_plugins.models.network import Diverged
from curri_plugins.training.callbacks.health import HealthCallback
from curri_plugins.training.recipes import builder
from curri_plugins.training.recipes.methods import build_callbacks

_RESULT = "result.json"
_HEALTH_SIZE: dict[str, Any] = {"num_prompts": 16, "max_new_tokens": 48}
"""The same for every run, whatever its length. A KL target has its own."""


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
        # Not its subclasses: a trial's health warnings are expected.
        ours = (str(each.message) for each in caught if each.category is CurriWarning)
        result["warnings"] = list(dict.fromkeys(ours))
        files.write_json(folder / _RESULT, result)
        for saved in [*folder.glob("checkpoint-*"), *folder.glob(f"{identity.EARLIER}/*/checkpoint-*")]:
            shutil.rmtree(saved)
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
        every = 1 / LOOKS if trial else sys.maxsize  # The last step is always checked.
        health = HealthCallback(every, max_kl := arm.settings.get("max_kl"), **{} if arm.is_steered else _HEALTH_SIZE)
        methods = [] if arm.is_stock else build_callbacks(recipe.options, recipe.args)
        trainer = builder.build_trainer(recipe, rows, callbacks=[*methods, health])
        measure = Measure(self.metric, trainer, self.splits.validation if trial else self.splits.test, self.cache)
        start = None if trial else measure.at_start()
        referee = Referee(health, measure, trial, not arm.settings.get("no_health"), has_budget=max_kl is not None)
        trainer.add_callback(referee)
        try:
            trainer.train(referee.resume(folder, parameters, trainer.args) or False)
        except Diverged:
            referee.state, referee.health = "degenerate", {"troubles": ["runaway_kl"]}
        seconds = referee.training_seconds()
        values = measure() if referee.state == "complete" or (not trial and "kl" in referee.health) else None
        if arm.is_steered and trial:
            found = files.read_json(folder / "_curri" / "plan.json")["settings"]["learning_rate"]
            parameters = parameters | {"learning_rate": float(f"{found:.2g}")}
        return {
            "parameters": parameters,
            "seed": seed,
            "state": referee.state,
            "value": values and mean(values),
            "values": None if trial else values,
            "start": start,
            "looks": referee.looks,
            "steps": trainer.state.global_step,
            "seconds": seconds,
            "health": referee.health | {"warned": referee.warned},
            "folder": str(folder.relative_to(folder.parents[2])),
        }
