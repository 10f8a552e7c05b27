"""Trains and watches one run of a comparison, with one run at a time on each device."""

import contextlib
import functools
import gc
import math
import multiprocessing
import os
import pickle
import shutil
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from datasets import Dataset
from transformers import TrainerCallback, set_seed

from curri_plugins.base import files, identity
from curri_plugins.base.cache import Cache
from curri_plugins.base.errors import CurriError, CurriWarning
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.evaluation.comparing import search
from curri_plugins.evaluation.comparing.arms import Arm, Splits
from curri_plugins.evaluation.comparing.measuring import Measure, Metric
from curri_plugins.health import is_degenerate
from curri_plugins.models.chat_template import explaining_refusals
from curri_plugins.models.network import Diverged
from curri_plugins.recipes import builder
from curri_plugins.recipes.methods import build_callbacks
from curri_plugins.training.callbacks.health import HealthCallback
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


RunAll = Callable[[Sequence[Job]], Iterator[tuple[Job, files.Record]]]

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_sent = b""  # In a worker, its runner.


def choose_devices(wanted: Sequence[int | str] | None) -> list[str]:
    """Each is `cpu`, or an entry for `CUDA_VISIBLE_DEVICES`. No device at all means this process, as it is."""
    count = torch.cuda.device_count()
    visible = os.environ.get(_VISIBLE, ",".join(map(str, range(count)))).split(",")[:count]
    if wanted is None:
        return visible if count > 1 else []
    known = {"cpu": "cpu"} | {str(number): name for number, name in enumerate(visible)}
    if unknown := [device for device in wanted if str(device) not in known]:
        raise CurriError(f"There is no device {unknown[0]!r}. This machine has: {', '.join(known)}.")
    return [known[str(device)] for device in wanted]


@contextmanager
def running(runner: Runner, devices: Sequence[str]) -> Iterator[RunAll]:
    """Yields a function that runs jobs, and gives each with its result as it ends."""
    if not devices:
        yield lambda jobs: ((job, runner(runner.ready(job))) for job in jobs)
        return
    try:
        sent = pickle.dumps(runner)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CurriError(f"The judge cannot be sent to other processes: {error}. Name it as module:function.") from None
    others, threads = set(multiprocessing.active_children()), max(1, torch.get_num_threads() // len(devices))
    workers = [_start(device, threads, sent) for device in devices]
    try:
        yield functools.partial(_spread, runner, workers)
        for worker in workers:  # Left to end by itself, a worker frees its semaphores.
            worker.shutdown()
    except BrokenProcessPool as error:
        raise CurriError(
            "A worker process died: it may have run out of memory, or your script lacks `if __name__ == '__main__':`. "
            "Finished runs are kept."
        ) from error
    finally:
        for process in set(multiprocessing.active_children()) - others:  # After an error, some are in mid-run.
            process.terminate()
        for worker in workers:
            worker.shutdown(cancel_futures=True)


def _start(device: str, threads: int, sent: bytes) -> ProcessPoolExecutor:
    """The device is in its environment from the first, since any import may start CUDA."""
    worker, own = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), os.environ.get(_VISIBLE)
    os.environ[_VISIBLE] = "" if device == "cpu" else device
    try:
        worker.submit(_join, threads, sent)
    finally:
        os.environ.pop(_VISIBLE)
        os.environ.update({} if own is None else {_VISIBLE: own})
    return worker


def _spread(
    runner: Runner, workers: Sequence[ProcessPoolExecutor], jobs: Sequence[Job]
) -> Iterator[tuple[Job, files.Record]]:
    waiting, idle = deque(jobs), list(workers)
    busy: dict[Future[files.Record], tuple[Job, ProcessPoolExecutor]] = {}
    while waiting or busy:
        while waiting and idle:
            job, worker = runner.ready(waiting.popleft(), (other for other, _ in busy.values())), idle.pop()
            busy[worker.submit(_run, job)] = job, worker
        for future in wait(busy, return_when=FIRST_COMPLETED).done:
            job, worker = busy.pop(future)
            idle.append(worker)
            yield job, future.result()


def _join(threads: int, sent: bytes) -> None:
    global _sent
    torch.set_num_threads(threads)
    _sent = sent


@functools.cache
def _runner() -> Runner:
    return pickle.loads(_sent)


def _run(job: Job) -> files.Record:
    return _runner()(job)
