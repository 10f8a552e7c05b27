"""Work that the processes of a distributed launch share. With one process, each call simply does the work."""

import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from curri_plugins.base import errors
from curri_plugins.base.errors import CurriError, CurriWarning

Item = TypeVar("Item")
Result = TypeVar("Result")

# A judge may take any time, so ranks wait for each other in a group of our own, out of reach of the time-out that
# guards the trainer's collectives. A rank that dies closes its sockets, which ends the others' wait at once.
_PATIENCE = timedelta(days=7)


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def is_main() -> bool:
    return index() == 0


def notify(message: str) -> None:
    """Say once what every rank knows."""
    if is_main():
        errors.notify(message)


def warn(message: str, category: type[CurriWarning] = CurriWarning) -> None:
    if is_main():
        errors.warn(message, category)


@functools.cache
def _group(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def gather(value: Result) -> list[Result]:
    """Every rank's `value`, on every rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group(dist.group.WORLD))
    return values


def add_up(tensor: Any) -> None:
    """In place, over the ranks."""
    if count() > 1:
        dist.all_reduce(tensor)


def on_each(work: Callable[[], Result]) -> list[Result]:
    """Run `work` on every rank and return all the results. An error on one rank is raised on all."""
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
    """Run `work` on the first rank alone and return its result, or raise its error, on all."""
    results: list[Any] = on_each(lambda: work() if is_main() else None)
    return results[0]


def in_chunks(
    work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], per_rank: int
) -> Iterator[tuple[Sequence[Item], list[Result]]]:
    """Yield each chunk of `items` with its results, in order. The ranks take turns at the items of a chunk.

    `work` returns one result an item. It is called on every rank for every chunk, with no items if need be.
    """
    ranks = count()
    for start in range(0, len(items), per_rank * ranks):
        chunk = items[start : start + per_rank * ranks]
        shares = on_each(functools.partial(work, chunk[index() :: ranks]))
        yield chunk, [shares[position % ranks][position // ranks] for position in range(len(chunk))]
