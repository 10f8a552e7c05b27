"""Groups from a stream. It is cut into chunks, each of which is grouped as a dataset in memory would be."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from torch.utils.data import IterableDataset, get_worker_info

from curri_plugins.base import ranks
from curri_plugins.base.checks import MAX_RESPONSES
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.data.sources import every_row
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.sampling import stored
from curri_plugins.training.batches.collating import Example
from curri_plugins.training.batches.loader import drawing
from curri_plugins.training.config import GroupConfig

_CHUNK_ROWS = 512


def chunks(rows: Iterable[Row]) -> Iterator[Dataset]:
    """Adjacent rows that share a prompt stay together."""
    chunk: list[Row] = []
    for _, some in itertools.groupby(rows, lambda row: row.get("prompt", row.get("prompt_ids"))):
        chunk += (adjacent := [*itertools.islice(some, MAX_RESPONSES**2 + 1)])
        if len(adjacent) > MAX_RESPONSES**2:
            raise CurriError(
                f"Over {MAX_RESPONSES**2:,} adjacent rows of the stream have one prompt. Check its columns."
            )
        if len(chunk) >= _CHUNK_ROWS:
            yield _as_dataset(chunk)
            chunk = []
    if chunk:
        yield _as_dataset(chunk)


def head(rows: Any) -> Dataset:
    """The first chunk. It stands for the stream in whatever is settled before the first step."""
    rows.set_epoch(0)
    if (chunk := next(chunks(rows), None)) is None:
        raise CurriError("The stream has no rows, or TRL drops them all because their prompts fill max_length.")
    return chunk


def _as_dataset(rows: list[Row]) -> Dataset:
    columns = dict.fromkeys(name for row in rows for name in row)
    return Dataset.from_dict({name: [row.get(name) for row in rows] for name in columns}, on_mixed_types="use_json")


@dataclass(eq=False)
class GroupStream(IterableDataset[Example]):
    """What the trainer's loader serves in place of a stream of its rows."""

    rows: Any
    settings: GroupConfig
    chat_tokenizer: ChatTokenizer
    seed: int
    is_endless: bool
    """The trainer takes a stream for one long epoch, and could not skip past its end to resume."""

    def __iter__(self) -> Iterator[Example]:
        if (worker := get_worker_info()) and worker.id:  # Each would repeat its own shards, the small ones more often.
            return
        warned: set[str] = set()
        for epoch in itertools.count() if self.is_endless else [0]:
            count = 0
            self.rows.set_epoch(epoch)
            for chunk in chunks(every_row(self.rows)):
                groups = self._groups(chunk, warned)
                for index in range(len(groups)):
                    yield {}, groups.get(index, drawing(self.settings.size, self.seed, epoch, count + index))
                count += len(groups)
            if not count:
                raise CurriError("The stream gave no rows when it was read again. Give one that can be.")

    def _groups(self, chunk: Dataset, warned: set[str]) -> stored.StoredGroups:
        if stored.is_listed(chunk):
            lists = stored.Lists(chunk, self.chat_tokenizer)
            return stored.Ranked(lists) if self.settings.is_listwise else lists
        apart = Counter[str]()
        pools = stored.checked_pairs(chunk, self.settings.loss).pool(self.settings.loss.traits.needs_scores, apart)
        for reason in apart.keys() - warned:
            ranks.warn(f"Some prompts of the stream {reason}.")
        warned.update(apart)
        return stored.Pooled(chunk, pools)
