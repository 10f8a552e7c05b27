"""Counting the rows that TRL drops from a stream because their prompt fills `max_length`.

TRL adds its filter before any callback runs, and `datasets` has no public way to observe a filter. So for the length of
a run, the filter is replaced by one that calls it and counts.
"""

from collections.abc import Callable
from typing import Any

import torch
from datasets import IterableDataset
from datasets.iterable_dataset import FilteredExamplesIterable
from torch.utils.data import get_worker_info

from curri_plugins.base import ranks
from curri_plugins.base.text import Row
from curri_plugins.training.batches.streams import GroupStream


class _CountingFilter:
    """Calls `keeps`, and counts each row once, however many epochs the stream is read for."""

    def __init__(self, keeps: Callable[[Row], bool], workers: int) -> None:
        self._keeps = keeps
        # For each data loader worker: the rows that it has read, and the rows that it has dropped.
        self.counts = torch.zeros(max(workers, 1), 2, dtype=torch.int64, device="cpu")
        if workers:
            self.counts.share_memory_()

    def __call__(self, row: Row, index: int) -> bool:
        is_kept = self._keeps(row)
        worker = get_worker_info()
        counts = self.counts.numpy()[worker.id if worker else 0]
        if index >= counts[0]:
            counts += (1, not is_kept)
        return is_kept


class DroppedRows:
    """Counts what TRL's filter drops from the stream beneath `loader`. It does nothing if there is no such filter."""

    def __init__(self, loader: Any) -> None:
        served = getattr(loader.dataset, "dataset", loader.dataset)  # Beneath a process's share of it.
        self._stream = served.rows if isinstance(served, GroupStream) else served
        # Accelerate gives each process its own shards if there are enough. Otherwise every process reads every row.
        self._has_own_shards = isinstance(loader.dataset, IterableDataset)
        self._stock = getattr(self._stream, "_ex_iterable", None)
        self._filter: _CountingFilter | None = None
        if not isinstance(self._stock, FilteredExamplesIterable):
            return
        if "_prepare_dataset" in getattr(self._stock.mask_function, "__qualname__", ""):
            self._filter = _CountingFilter(self._stock.mask_function, loader.num_workers)
            self._stream._ex_iterable = FilteredExamplesIterable(
                self._stock.ex_iterable, self._filter, with_indices=True, formatting=self._stock.formatting
            )

    def report(self, max_length: int | None) -> None:
        """Warns of the dropped rows. Every process must call it."""
        if self._filter is None:
            return
        counts = self._filter.counts.sum(0).tolist()
        of_processes = ranks.gather(counts) if self._has_own_shards else [counts]
        read, dropped = map(sum, zip(*of_processes, strict=True))
        if dropped:
            ranks.warn(
                f"TRL dropped {dropped:,} of the {read:,} rows that were read from the stream, because their prompt "
                f"fills max_length={max_length}. Raise max_length to train on them."
            )

    def release(self) -> None:
        """Puts TRL's own filter back."""
        if self._filter is not None:
            self._stream._ex_iterable = self._stock
