"""Work that the processes share in chunks and keep in the cache, so that an evaluation goes on where it stopped."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from tqdm.auto import tqdm

from curri_plugins.base import ranks
from curri_plugins.base.cache import Cache
from curri_plugins.models.generation.backend import Backend
from curri_plugins.models.generation.models import Models

Item = TypeVar("Item")

_ITEMS_PER_CHUNK, _ITEMS_PER_BACKEND_CHUNK = 32, 1024  # For each process.


def compute(
    cache: Cache,
    title: str,
    identity: Any,
    items: Sequence[Item],
    work: Callable[[list[Item]], Sequence[Any]],
    models: Models | None = None,
    backend: Backend | None = None,
) -> list[Any]:
    """`work`'s result for each item, as JSON. Nothing is kept of a result that is None, or if `identity` is.

    `work` runs within a phase of `models`, if those are given.
    """
    keys, stored, missing = ranks.on_main(lambda: cache.look_up(identity, items))
    known = {key: json.loads(value) for key, value in stored.items()}

    def work_on(some: Sequence[str]) -> Sequence[Any]:
        return work([missing[key] for key in some]) if some else []

    in_chunks = models.in_chunks if models else ranks.in_chunks
    bar = tqdm(desc=title, total=len(known) + len(missing), initial=len(known), disable=not ranks.is_main())
    with bar, models.phase(backend) if models and missing else nullcontext():
        for chunk, results in in_chunks(work_on, [*missing], _ITEMS_PER_BACKEND_CHUNK if backend else _ITEMS_PER_CHUNK):
            known |= (found := dict(zip(chunk, results, strict=True)))
            if identity is not None:
                kept = {key: json.dumps(result) for key, result in found.items() if result is not None}
                ranks.on_main(functools.partial(cache.put, kept))
            bar.update(len(chunk))
    return [known[key] for key in keys]
