"""Putting our rows into the data loader that the trainer has built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from datasets import Dataset

from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.sampling.groups import Choose, Groups, draw
from curri_plugins.training.batches.collating import Example, GroupCollator
from curri_plugins.training.config import GroupConfig

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def serve(loader: Any, rows: Any, collate: Callable[..., Any]) -> None:
    """Make `loader` yield `rows`. It gets a new inner loader, so that no persistent worker goes on with the old."""
    inner = loader.base_dataloader
    options = {name: getattr(inner, name) for name in _LOADER_OPTIONS}
    loader.base_dataloader = type(inner)(rows, batch_sampler=inner.batch_sampler, collate_fn=collate, **options)


def drawing(size: int | None, *name: Any) -> Choose:
    """From a group that is larger than `size`, by the random stream of that `name`."""

    def choose(rewards: Sequence[float], replayed: int) -> Sequence[int]:
        if size is None or len(rewards) <= size:
            return range(len(rewards))
        return draw(rewards, replayed, size, stream("group", *name))

    return choose


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """What the loader serves in place of the trainer's rows."""

    dataset: Dataset
    groups: Groups
    size: int | None
    name: tuple[Any, ...]
    """Of the random streams that draw from a group larger than `size`."""
    stride: int
    """An index is a group's number, plus this for each visit that is to have a draw of its own."""

    def __len__(self) -> int:
        return len(self.dataset)  # Accelerate works out an epoch's tail from this.

    def __getitem__(self, index: Any) -> Any:
        group = self.groups.get(int(index) % self.stride, drawing(self.size, *self.name, int(index)))
        return self.dataset[group.row], group


class Feed:
    """Serves rows or groups through a loader of the trainer's."""

    def __init__(self, loader: Any, settings: GroupConfig | None = None, labels_pairs: bool = False) -> None:
        if isinstance(loader, DataLoaderDispatcher):
            raise CurriError("Soft labels and groups need accelerator_config's dispatch_batches=False.")
        self._loader, self._size = loader, settings.size if settings else None
        was_fed = isinstance(loader.dataset, Examples)  # The trainer keeps a loader with persistent workers.
        self.rows = loader.dataset.dataset if was_fed else loader.dataset
        self.collate_rows = loader.collate_fn.collate if was_fed else loader.collate_fn
        pairs_inwards = bool(settings and settings.is_listwise)
        self.collate = GroupCollator(self.collate_rows, labels_pairs, pairs_inwards)

    def examples(self, groups: Groups, *name: Any) -> Examples:
        return Examples(self.rows, groups, self._size, name, max(len(self.rows), len(groups)))

    def serve(self, examples: Examples) -> None:
        serve(self._loader, examples, self.collate)

    def serve_nothing(self) -> None:
        """The loader then only counts the trainer's batches."""
        serve(self._loader, range(len(self.rows)), _empty_batch)


def _empty_batch(rows: Any) -> dict[str, Any]:
    return {}
