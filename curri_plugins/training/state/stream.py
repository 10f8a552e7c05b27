"""A running hash of the batches that a stream has served, so that a resumed run notices changed rows."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.models.randomness import global_generators_seeded


class StreamRecord:
    """Hashes each process's batches during the first pass over a stream.

    Args:
        loader: The trainer's data loader.
        args: The trainer's configuration.
        state: The trainer's state.
    """

    def __init__(self, loader: Any, args: Any, state: Any) -> None:
        self._loader = loader
        self._args = args
        self._state = state
        self._has_begun = False
        self._is_recording = isinstance(loader.dataset, IterableDataset) and state.global_step == 0
        self._latest: files.Record = {"batches": 0, "hashes": [""] * ranks.count()}
        self._before_step = (state.global_step, self._latest)
        """The step that read last, and the record before it, for a checkpoint in the middle of that step."""

    def begin_epoch(self) -> None:
        """Stop recording after the first pass, since later passes hold the same rows."""
        if self._has_begun or self._state.epoch >= 1:
            self._is_recording = False
        self._has_begun = True

    def add(self, batches: list[Any]) -> None:
        """Record the batches of the step that begins. Every process must call this."""
        if self._is_recording:
            self._before_step = (self._state.global_step, self._latest)
            own = _extend(self._latest["hashes"][ranks.index()], batches)
            self._latest = {"batches": self._latest["batches"] + len(batches), "hashes": ranks.gather(own)}

    def state_dict(self) -> files.Record | None:
        step, earlier = self._before_step
        record = earlier if step == self._state.global_step else self._latest
        return record | {"layout": self._layout, "is_recording": self._is_recording} if record["batches"] else None

    def restore(self, stored: files.Record | None) -> None:
        """Read the stream up to the checkpoint, and raise if it serves other batches than it did then."""
        if stored is None or self._args.ignore_data_skip:
            return
        if stored["layout"] != self._layout:
            ranks.warn(
                "The stream is split into other batches than before the checkpoint, so only its first rows are "
                "compared with that run's. Use the same processes, batch size and loader workers to compare them all."
            )
            return
        self._loader.set_epoch(0)
        with global_generators_seeded(self._args.seed):
            own = _extend("", itertools.islice(self._loader, stored["batches"]))
        if ranks.gather(own) != stored["hashes"]:
            raise CurriError(
                "The checkpoint was made with other data: the stream's rows up to the checkpoint, or their order, have "
                "changed. Resume with the same stream, or load the checkpoint as the model of a new run."
            )
        self._latest = {"batches": stored["batches"], "hashes": stored["hashes"]}
        self._before_step = (self._state.global_step, self._latest)
        self._is_recording = stored["is_recording"]

    @property
    def _layout(self) -> list[int]:
        return [ranks.count(), self._args.train_batch_size, self._args.dataloader_num_workers]


def _extend(earlier: str, batches: Iterable[Any]) -> str:
    for batch in batches:
        earlier = digest(earlier, _content(batch))
    return earlier


def _content(value: Any) -> Any:
    """Convert a batch to JSON values. Pixels and other objects are left out."""
    if isinstance(value, Mapping):
        return {str(name): _content(item) for name, item in value.items() if "pixel" not in str(name)}
    if isinstance(value, list | tuple):
        return [_content(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return _content(vars(value))
    return value if isinstance(value, str | int | float) else None
