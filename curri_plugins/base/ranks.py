"""Shares work among the processes of a distributed launch. With one process, each call simply does the work."""

import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from curri_plugins.base import errors
from curri_plugins.base.errors import CurriError, CurriWarning

Item = TypeVar("Item")
Result = TypeVar("Result")

# A judge may take any amount of time, so processes wait for each other in a separate process group, where the timeout
# of the trainer's collectives does not apply. A process that dies closes its sockets, which ends the wait at once.
_TIMEOUT = timedelta(days=7)


def count() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    """Return the rank of this process."""
    return dist.get_rank() if count() > 1 else 0


def is_main() -> bool:
    return index() == 0


def notify(message: str) -> None:
    """Print a message on the main process only. Use it for messages that all processes have."""
    if is_main():
        errors.notify(message)


def warn(message: str, category: type[CurriWarning] = CurriWarning) -> None:
    """Warn on the main process only."""
    if is_main():
        errors.warn(message, category)


def gather(value: Result) -> list[Result]:
    """Return the `value` of every process, on every process."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group(dist.group.WORLD))
    return values


def all_reduce_sum(tensor: Any) -> None:
    """Sum `tensor` over all processes, in place."""
    if count() > 1:
        dist.all_reduce(tensor)


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Run `work` on every process and return all the results. An error on one process is raised on all."""
    if count() > 1:
        _group(dist.group.WORLD)  # `new_group` is a collective call, so it must precede the slow part.
    try:
        result = work()
    except Exception as error:
        gather((f"{type(error).__name__}: {error}", None))
        raise
    outcomes: list[tuple[str | None, Result]] = gather((None, result))
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise CurriError(f"Process {rank} failed, so all stop. {failure}")
    return [result for _, result in outcomes]


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` on the main process only, and return its result or raise its error on all processes."""
    results: list[Any] = on_each(lambda: work() if is_main() else None)
    return results[0]


def in_chunks(
    work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], per_rank: int
) -> Iterator[tuple[Sequence[Item], list[Result]]]:
    """Yield each chunk of `items` with its results, in order. A chunk's items are dealt to the processes in turn.

    `work` returns one result for each item. It is called on every process for every chunk, even with no items.
    """
    ranks = count()
    for start in range(0, len(items), per_rank * ranks):
        chunk = items[start : start + per_rank * ranks]
        shares = on_each(functools.partial(work, chunk[index() :: ranks]))
        yield chunk, [shares[position % ranks][position // ranks] for position in range(len(chunk))]


@functools.cache
def _group(world: Any) -> Any:
    """Return the process group with the long timeout. `world` is only the cache key."""
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)
