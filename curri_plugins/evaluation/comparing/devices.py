"""One run at a time on each device."""

import functools
import multiprocessing
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

import torch

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.evaluation.comparing.runs import Job, Runner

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
