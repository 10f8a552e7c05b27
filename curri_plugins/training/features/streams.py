"""Streaming datasets: making groups of them, counting the rows that TRL drops, and recognising them on resume."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import torch
from datasets import Dataset
from datasets.iterable_dataset import FilteredExamplesIterable
from torch.utils.data import IterableDataset, get_worker_info
from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row
from curri_plugins.data.sources import every_row
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.sampling import stored
from curri_plugins.training import compat
from curri_plugins.training.component import Component, RunContext, Step
from curri_plugins.training.config import GroupConfig
from curri_plugins.training.features.source import draw_at_most
from curri_plugins.training.loss.collating import Example

# A stream is cut into chunks of about this many rows, and each is grouped as a dataset in memory would be.
_CHUNK_ROWS = 512
# The pairs of the largest group. More adjacent rows with one prompt must be a mistake.
_MAX_ADJACENT_ROWS = MAX_RESPONSES**2


@dataclass(eq=False)
class GroupStream(IterableDataset[Example]):
    """The groups that the trainer's loader serves in place of a stream of rows.

    A training stream `is_endless`, because the trainer takes it for one long epoch and could not skip past its end.
    """

    rows: Any
    settings: GroupConfig
    chat_tokenizer: ChatTokenizer
    seed: int
    is_endless: bool

    def __iter__(self) -> Iterator[Example]:
        worker = get_worker_info()
        if worker and worker.id:  # Each worker would repeat its own shards, and the small ones more often.
            return
        warned: set[str] = set()
        for epoch in itertools.count() if self.is_endless else [0]:
            count = 0
            self.rows.set_epoch(epoch)
            for chunk in chunks(every_row(self.rows)):
                groups = self._groups(chunk, warned)
                for index in range(len(groups)):
                    yield {}, groups.get(index, draw_at_most(self.settings.size, self.seed, epoch, count + index))
                count += len(groups)
            if not count:
                raise CurriError(
                    "The stream gave no rows when it was read again. Pass a stream that can be iterated more than once."
                )

    def _groups(self, chunk: Dataset, warned: set[str]) -> stored.StoredGroups:
        if stored.has_response_lists(chunk):
            return stored.ListGroups(chunk, self.chat_tokenizer)
        loss = self.settings.loss
        not_pooled = Counter[str]()
        pools = stored.checked_pairs(chunk, loss).pool(loss.traits.needs_scores, not_pooled)
        for reason in not_pooled.keys() - warned:
            ranks.warn(f"Some prompts of the stream {reason}.")
        warned.update(not_pooled)
        return stored.PooledGroups(chunk, pools)


def chunks(rows: Iterable[Row]) -> Iterator[Dataset]:
    """Cut a stream into small datasets. Adjacent rows that share a prompt stay together."""
    chunk: list[Row] = []
    for _, of_prompt in itertools.groupby(rows, lambda row: row.get("prompt", row.get("prompt_ids"))):
        adjacent = list(itertools.islice(of_prompt, _MAX_ADJACENT_ROWS + 1))
        if len(adjacent) > _MAX_ADJACENT_ROWS:
            raise CurriError(
                f"Over {_MAX_ADJACENT_ROWS:,} adjacent rows of the stream have one prompt. Check its columns."
            )
        chunk += adjacent
        if len(chunk) >= _CHUNK_ROWS:
            yield _as_dataset(chunk)
            chunk = []
    if chunk:
        yield _as_dataset(chunk)


def first_chunk(rows: Any) -> Dataset:
    """Return the chunk that stands for the stream in whatever is decided before the first step."""
    rows.set_epoch(0)
    chunk = next(chunks(rows), None)
    if chunk is None:
        raise CurriError("The stream has no rows, or TRL drops them all because their prompts fill max_length.")
    return chunk


class DroppedRows(Component):
    """Counts the rows that TRL drops from a stream because their prompt fills `max_length`, and warns at the end.

    TRL adds its filter before any callback runs, and `datasets` has no public way to observe a filter. So for the
    length of a run, the filter is replaced by one that calls it and counts.
    """

    _filter: "_CountingFilter | None" = None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.data.is_stream and not run.adapter.samples

    def start(self) -> None:
        loader = self.run.data.loader
        served = compat.global_stream(loader)
        rows = served.rows if isinstance(served, GroupStream) else served
        stock = getattr(rows, "_ex_iterable", None)
        if not isinstance(stock, FilteredExamplesIterable):
            return
        if "_prepare_dataset" in getattr(stock.mask_function, "__qualname__", ""):
            self._filter = _CountingFilter(stock.mask_function, loader.num_workers)
            counting = FilteredExamplesIterable(
                stock.ex_iterable, self._filter, with_indices=True, formatting=stock.formatting
            )
            self.run.cleanup.enter_context(compat.replaced(rows, _ex_iterable=counting))

    def close(self) -> None:
        if self._filter is None:
            return
        counts = self._filter.counts.sum(0).tolist()
        # Accelerate gives each process its own shards if there are enough. Otherwise every process reads every row.
        has_own_shards = isinstance(self.run.data.loader.dataset, datasets.IterableDataset)
        read, dropped = np.sum(ranks.gather(counts) if has_own_shards else [counts], axis=0)
        if dropped:
            ranks.warn(
                f"TRL dropped {dropped:,} of the {read:,} rows that were read from the stream, because their prompt "
                f"fills max_length={self.run.data.max_length}. Raise max_length to train on them."
            )


class StreamRecord(Component):
    """Hashes each process's batches during the first pass over a stream, so that a resumed run notices changed rows."""

    name = "stream"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._has_begun = False
        self._is_recording = run.state.global_step == 0
        self._latest: files.Record = {"batches": 0, "hashes": [""] * ranks.count()}
        stored_record = run.stored.get("stream")
        if stored_record and run.has_same_rows and run.has_same_tokens and not run.args.ignore_data_skip:
            self._compare(stored_record)  # Not in `restore`, so that a wrong stream leaves the run's folder alone.
        self._before_step = (run.state.global_step, self._latest)
        """The latest step that read from the stream and the record from before it, for a save during that step."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.has_plan and isinstance(run.data.loader.dataset, IterableDataset)

    def before_epoch(self, control: TrainerControl) -> None:
        """Stop recording after the first pass, since later passes hold the same rows."""
        if self._has_begun or self.run.state.epoch >= 1:
            self._is_recording = False
        self._has_begun = True

    def before_step(self, step: Step) -> None:
        if self._is_recording:
            self._before_step = (step.index, self._latest)
            own = _extend_hash(self._latest["hashes"][ranks.index()], step.batches)
            self._latest = {"batches": self._latest["batches"] + len(step.batches), "hashes": ranks.gather(own)}

    def state_dict(self) -> files.Record | None:
        step, earlier = self._before_step
        record = earlier if step == self.run.state.global_step else self._latest
        return record | {"layout": self._layout, "is_recording": self._is_recording} if record["batches"] else None

    def _compare(self, record: files.Record) -> None:
        """Read the stream up to the checkpoint, and raise if it serves other batches than it did then."""
        if record["layout"] != self._layout:
            ranks.warn(
                "The stream is split into other batches than before the checkpoint, so only its first rows are "
                "compared with that run's. Use the same processes, batch size and loader workers to compare them all."
            )
            return
        loader = self.run.data.loader
        loader.set_epoch(0)
        with global_generators_seeded(self.run.args.seed):
            own = _extend_hash("", itertools.islice(loader, record["batches"]))
        if ranks.gather(own) != record["hashes"]:
            raise CurriError(
                "The checkpoint was made with other data: the stream's rows up to the checkpoint, or their order, have "
                "changed. Resume with the same stream, or load the checkpoint as the model of a new run."
            )
        self._latest = {"batches": record["batches"], "hashes": record["hashes"]}
        self._is_recording = record["is_recording"]

    @property
    def _layout(self) -> list[int]:
        return [ranks.count(), self.run.args.train_batch_size, self.run.args.dataloader_num_workers]


class _CountingFilter:
    """Calls the filter `keeps`, and counts each row once, however many epochs the stream is read for."""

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


def _as_dataset(rows: list[Row]) -> Dataset:
    columns = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns}, on_mixed_types="use_json")


def _extend_hash(earlier: str, batches: Iterable[Any]) -> str:
    for batch in batches:
        earlier = digest(earlier, _as_json(batch))
    return earlier


def _as_json(value: Any) -> Any:
    """Convert a batch to JSON values. Pixels and other objects are left out."""
    if isinstance(value, Mapping):
        return {str(name): _as_json(item) for name, item in value.items() if "pixel" not in str(name)}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return _as_json(vars(value))
    return value if isinstance(value, str | int | float) else None
