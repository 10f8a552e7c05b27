"""Trains and monitors the runs of a comparison, one at a time on each device."""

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
from curri_plugins.models.chat_template import explaining_template_errors
from curri_plugins.models.network import Diverged
from curri_plugins.recipes import builder
from curri_plugins.recipes.methods import build_callbacks
from curri_plugins.training import checkpoint
from curri_plugins.training.features.health import HealthCallback

# A trial is evaluated after each third of its steps. Every run saves a checkpoint at the same points.
CHECKS_PER_TRIAL = 3

# The file in a checkpoint that holds the state of the `Referee`.
_PROGRESS_FILE = "referee.json"

# The file in a run's folder that holds its record. A run is finished if this file exists.
_RESULT_FILE = "result.json"

# The size of a health check, which is the same for every run, whatever its length. A run with a KL target uses its own.
_HEALTH_SIZE: dict[str, Any] = {"num_prompts": 16, "max_new_tokens": 48}

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"

# The pickled `Runner`. This is set only in a worker process.
_pickled_runner = b""


@dataclass(frozen=True)
class Job:
    """One run of an arm: a tuning trial, or one seed of the arm's best settings."""

    arm: str
    number: int
    is_trial: bool
    parameters: search.Parameters = field(default_factory=dict)
    """The hyperparameters. A trial gets them just before it starts."""

    def __str__(self) -> str:
        return f"{self.arm}, {'trial' if self.is_trial else 'seed'} {self.number + 1}"


RunAll = Callable[[Sequence[Job]], Iterator[tuple[Job, files.Record]]]


@dataclass(frozen=True)
class Runner:
    """Runs jobs. It holds everything that a worker process needs for any job."""

    arms: dict[str, Arm]
    training: dict[str, Dataset]
    folders: dict[str, Path]
    """The folder of each arm, named by a hash of everything that the arm's results depend on."""
    splits: Splits
    metric: Metric
    space: search.Space
    seed: int
    cache: Cache

    def folder(self, job: Job) -> Path:
        kind = "trial" if job.is_trial else f"{digest(job.parameters)[:6]}-seed"
        return self.folders[job.arm] / f"{kind}-{job.number + 1}"

    def stored(self, job: Job) -> files.Record | None:
        """Return the record of `job`, or None if it has not finished."""
        path = self.folder(job) / _RESULT_FILE
        return files.read_json(path) if path.exists() else None

    def with_parameters(self, job: Job, running_jobs: Iterable[Job] = ()) -> Job:
        """Return `job` with its parameters. A trial gets ones that no finished or running trial has."""
        if not job.is_trial:
            return job
        defaults = self.space.nearest(self.arms[job.arm].recipe().args)
        taken = [other.parameters for other in running_jobs if other.arm == job.arm]
        taken += [files.read_json(path)["parameters"] for path in self.folders[job.arm].glob(f"trial-*/{_RESULT_FILE}")]
        chosen = search.choose_parameters(
            self.space, defaults, self._earlier(job), taken, derive_seed(self.seed, job.number)
        )
        return replace(job, parameters=chosen)

    def _earlier(self, trial: Job) -> list[files.Record]:
        return [record for number in range(trial.number) if (record := self.stored(replace(trial, number=number)))]

    def __call__(self, job: Job) -> files.Record:
        """Run `job`, and store and return its record.

        The run's output goes to its `log.txt`, and our warnings also go into the record.
        """
        folder = self.folder(job)
        folder.mkdir(parents=True, exist_ok=True)
        with (
            (folder / "log.txt").open("w", encoding="utf-8") as log,
            contextlib.redirect_stdout(log),
            contextlib.redirect_stderr(log),
            warnings.catch_warnings(record=True) as caught,
            explaining_template_errors(),
        ):
            warnings.simplefilter("always", CurriWarning)
            result = self._run(job, folder)
            log.writelines(f"{each.category.__name__}: {each.message}\n" for each in caught)
        # Subclasses are left out, since health warnings are expected in a trial.
        messages = (str(each.message) for each in caught if each.category is CurriWarning)
        result["warnings"] = list(dict.fromkeys(messages))
        files.write_json(folder / _RESULT_FILE, result)
        for saved in [*folder.glob("checkpoint-*"), *folder.glob(f"{identity.EARLIER_RUNS}/*/checkpoint-*")]:
            shutil.rmtree(saved)
        gc.collect()
        clear_device_cache()
        return result

    def _run(self, job: Job, folder: Path) -> files.Record:
        arm = self.arms[job.arm]
        parameters = job.parameters
        pruner = search.Pruner(self.space, self._earlier(job)) if job.is_trial else None
        seed = self.seed if job.is_trial else self.seed + 1 + job.number
        changes = search.trainer_settings(parameters, arm)
        recipe = arm.recipe(**changes, seed=seed, data_seed=seed, output_dir=str(folder))
        rows = self.training[job.arm]
        set_seed(seed)  # An adapter is initialized before the trainer sets the seed.
        every = 1 / CHECKS_PER_TRIAL if job.is_trial else sys.maxsize  # The last step is always checked.
        health = HealthCallback(every, max_kl := arm.settings.get("max_kl"), **{} if arm.is_steered else _HEALTH_SIZE)
        keeps_loss = "loss_type" in arm.settings
        methods = [] if arm.is_stock else build_callbacks(recipe.options, recipe.args, keeps_loss=keeps_loss)
        trainer = builder.build_trainer(recipe, rows, callbacks=[*methods, health])
        held_out = self.splits.validation if job.is_trial else self.splits.test
        measure = Measure(self.metric, trainer, held_out, self.cache)
        start = None if job.is_trial else measure.at_start()
        referee = Referee(health, measure, pruner, not arm.settings.get("no_health"), has_budget=max_kl is not None)
        trainer.add_callback(referee)
        try:
            trainer.train(referee.resume(folder, parameters, trainer.args) or False)
        except Diverged:
            referee.state = "degenerate"
            referee.health = {"troubles": ["runaway_kl"]}
        seconds = referee.training_seconds()
        can_measure = referee.state == "complete" or (not job.is_trial and "kl" in referee.health)
        values = measure() if can_measure else None
        if arm.is_steered and job.is_trial:
            learning_rate = files.read_json(folder / "_curri" / "plan.json")["settings"]["learning_rate"]
            parameters = parameters | {"learning_rate": float(f"{learning_rate:.2g}")}
        return {
            "parameters": parameters,
            "seed": seed,
            "state": referee.state,
            "value": _mean(values) if values else None,
            "values": None if job.is_trial else values,
            "start": start,
            "looks": referee.intermediate_values,
            "steps": trainer.state.global_step,
            "seconds": seconds,
            "health": referee.health | {"warned": referee.warned},
            "folder": str(folder.relative_to(folder.parents[2])),
        }


class Referee(TrainerCallback):
    """Stops a run that degenerates, exceeds its KL budget or is pruned, and times its training.

    A run is ruled out only if `rules_out` is set. Its KL counts only with `has_budget`, which means that the user has
    set `max_kl`.
    """

    def __init__(
        self, health: HealthCallback, measure: Measure, pruner: search.Pruner | None, rules_out: bool, has_budget: bool
    ) -> None:
        self._health_callback = health
        self._measure = measure
        self._pruner = pruner
        self._rules_out = rules_out
        self._has_budget = has_budget
        self.state = "complete"
        self.intermediate_values: list[float] = []
        self.warned: list[str] = []
        self.health: files.Record = {}
        self._parameters: search.Parameters = {}
        self._started_at = self._paused_at = time.perf_counter()

    def resume(self, folder: Path, parameters: search.Parameters, args: Any) -> str | None:
        """Start the clock, and return the checkpoint of an interrupted run with these parameters, if there is one."""
        self._parameters = parameters
        self._started_at = time.perf_counter()
        try:
            saved = checkpoint.choose(True, args) if any(folder.glob(f"checkpoint-*/{_PROGRESS_FILE}")) else None
        except CurriError:
            return None
        progress = files.read_json(saved / _PROGRESS_FILE) if saved and (saved / _PROGRESS_FILE).exists() else {}
        if progress.get("parameters") != parameters:
            return None
        self.intermediate_values = progress["looks"]
        self._started_at -= progress["seconds"]
        return str(saved)

    def training_seconds(self) -> float:
        """Return the training time so far, without the checks, measurements and saves that a plain run would not do."""
        return time.perf_counter() - self._started_at - self._health_callback.monitor.seconds

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        began = time.perf_counter()
        step = state.global_step
        latest = self._health_callback.monitor.latest
        is_last = step >= state.max_steps
        if latest.get("step") == step:
            self._update_state(latest, is_last)
        control.should_training_stop |= self.state != "complete"
        is_due = control.should_save or step % math.ceil(state.max_steps / CHECKS_PER_TRIAL) == 0
        control.should_save = is_due and not control.should_training_stop
        self._paused_at = time.perf_counter()
        self._started_at += self._paused_at - began

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._started_at += time.perf_counter() - self._paused_at
        progress = {
            "parameters": self._parameters,
            "looks": self.intermediate_values,
            "seconds": self.training_seconds(),
        }
        files.write_json(Path(args.output_dir, f"checkpoint-{state.global_step}", _PROGRESS_FILE), progress)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.warned = self._health_callback.monitor.warned

    def _update_state(self, check: files.Record, is_last: bool) -> None:
        self.health = check | {"samples": check.get("samples", [])[:2]}
        may_rule_out = self._rules_out and (self._pruner or is_last)
        if may_rule_out and is_degenerate(check):
            self.state = "degenerate"
        elif may_rule_out and self._has_budget and "runaway_kl" in check["troubles"]:
            self.state = "past max_kl"
        elif self._pruner and not is_last:
            self.intermediate_values.append(_mean(self._measure()))
            if self._pruner.should_prune(len(self.intermediate_values) - 1, self.intermediate_values[-1]):
                self.state = "pruned"


def choose_devices(wanted: Sequence[int | str] | None) -> list[str]:
    """Return the device of each worker: `cpu`, or an entry for `CUDA_VISIBLE_DEVICES`.

    An empty list means that the runs take place in this process.
    """
    count = torch.cuda.device_count()
    visible = os.environ.get(_VISIBLE_DEVICES, ",".join(map(str, range(count)))).split(",")[:count]
    if wanted is None:
        return visible if count > 1 else []
    known = {"cpu": "cpu"} | {str(number): name for number, name in enumerate(visible)}
    if unknown := [device for device in wanted if str(device) not in known]:
        raise CurriError(f"There is no device {unknown[0]!r}. This machine has: {', '.join(known)}.")
    return [known[str(device)] for device in wanted]


@contextmanager
def worker_pool(runner: Runner, devices: Sequence[str]) -> Iterator[RunAll]:
    """Yield a function that runs jobs on `devices`, and yields each job with its record as it finishes."""
    if not devices:
        yield lambda jobs: ((job, runner(runner.with_parameters(job))) for job in jobs)
        return
    try:
        pickled = pickle.dumps(runner)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CurriError(f"The judge cannot be sent to other processes: {error}. Name it as module:function.") from None
    others = set(multiprocessing.active_children())
    threads = max(1, torch.get_num_threads() // len(devices))
    workers = [_start_worker(device, threads, pickled) for device in devices]
    try:
        yield functools.partial(_run_on_workers, runner, workers)
        for worker in workers:  # A worker that exits normally frees its semaphores.
            worker.shutdown()
    except BrokenProcessPool as error:
        raise CurriError(
            "A worker process died: it may have run out of memory, or your script lacks `if __name__ == '__main__':`. "
            "Finished runs are kept."
        ) from error
    finally:
        for process in set(multiprocessing.active_children()) - others:  # After an error, some are still running.
            process.terminate()
        for worker in workers:
            worker.shutdown(cancel_futures=True)


def _mean(values: list[float | None]) -> float:
    return fmean(value for value in values if value is not None and not math.isnan(value))


def _start_worker(device: str, threads: int, pickled: bytes) -> ProcessPoolExecutor:
    """Start a worker process with its device already in its environment, since any import may initialize CUDA."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    previous = os.environ.get(_VISIBLE_DEVICES)
    os.environ[_VISIBLE_DEVICES] = "" if device == "cpu" else device
    try:
        worker.submit(_initialize_worker, threads, pickled)
    finally:
        os.environ.pop(_VISIBLE_DEVICES)
        if previous is not None:
            os.environ[_VISIBLE_DEVICES] = previous
    return worker


def _run_on_workers(
    runner: Runner, workers: Sequence[ProcessPoolExecutor], jobs: Sequence[Job]
) -> Iterator[tuple[Job, files.Record]]:
    waiting = deque(jobs)
    idle = list(workers)
    busy: dict[Future[files.Record], tuple[Job, ProcessPoolExecutor]] = {}
    while waiting or busy:
        while waiting and idle:
            job = runner.with_parameters(waiting.popleft(), (other for other, _ in busy.values()))
            worker = idle.pop()
            busy[worker.submit(_run_in_worker, job)] = job, worker
        for future in wait(busy, return_when=FIRST_COMPLETED).done:
            job, worker = busy.pop(future)
            idle.append(worker)
            yield job, future.result()


def _initialize_worker(threads: int, pickled: bytes) -> None:
    global _pickled_runner
    torch.set_num_threads(threads)
    _pickled_runner = pickled


@functools.cache
def _worker_runner() -> Runner:
    return pickle.loads(_pickled_runner)


def _run_in_worker(job: Job) -> files.Record:
    return _worker_runner()(job)
