"""Putting our order, and our rows, into the data loader that the trainer has built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderDispatcher, SeedableRandomSampler
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler

from curri_plugins.curriculum.schedule import Schedule
from curri_plugins.errors import CurriError
from curri_plugins.rollouts.groups import Groups, draw
from curri_plugins.seeds import stream
from curri_plugins.trainer.batches.collating import Example, GroupCollator
from curri_plugins.trainer.config import GroupSettings
from curri_plugins.trainer.state.timeline import Timeline

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def check_sampling_strategy(args: Any) -> None:
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy != "random":
        message = f"train_sampling_strategy={strategy!r} conflicts with our order of the rows. Set it to 'random'"
        if "KTO" in type(args).__name__:
            message += ", which KTO allows only with loss_type='apo_zero_unpaired': its KL term needs a fixed order"
        raise CurriError(f"{message}.")


def check_can_order(loader: Any, args: Any) -> None:
    """Our order takes the place of a plain shuffle. Any other sampler has a purpose that it would defeat."""
    if not getattr(args, "dataloader_in_order", True):
        raise CurriError("dataloader_in_order=False would undo our order of the rows. Set it to True.")
    if args.accelerator_config.dispatch_batches or not args.accelerator_config.even_batches:
        raise CurriError(
            "Our order of the rows needs accelerator_config's dispatch_batches=False and even_batches=True."
        )
    batches = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", getattr(loader, "batch_sampler", None))
    if not hasattr(loader, "set_sampler") or type(batches) is not BatchSampler:
        raise CurriError(
            "The trainer's data loader makes its own batches, so it cannot take our order of the rows. "
            "Remove the custom batch sampler or get_train_dataloader."
        )
    sampler: Any = batches.sampler
    is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler)
    if not is_shuffle or sampler.replacement or len(sampler) != len(loader.dataset):
        raise CurriError(
            f"The trainer chooses its rows with a {type(sampler).__name__} that is no plain shuffle, and our order "
            "would take its place. Remove CurriculumCallback and any sampling callback, or that sampler."
        )


def order_epoch(loader: Any, schedule: Schedule, timeline: Timeline, step: int, numbers_visits: bool) -> None:
    """Give the loader the global order of the epoch that holds `step`. Accelerate deals it to the ranks.

    With `numbers_visits`, each index also carries its step, as `Examples` reads it.
    """
    steps, stride = timeline.span(step), len(loader.dataset) * numbers_visits
    filled = -(-timeline.step_sizes(steps) // timeline.multiple_of) * timeline.multiple_of
    # Steps outside the schedule are skipped on resume, or lie past the end, but the loader still counts them.
    parts = [
        schedule.rows_at(number, timeline.multiple_of) + number * stride
        if number in schedule.steps
        else np.zeros(size, dtype=np.int64)
        for number, size in zip(steps, filled, strict=True)
    ]
    loader.set_sampler(np.concatenate(parts).tolist())


def serve(loader: Any, rows: Any, collate: Callable[..., Any]) -> None:
    """Make `loader` yield `rows`. It gets a new inner loader, so that no persistent worker goes on with the old."""
    inner = loader.base_dataloader
    options = {name: getattr(inner, name) for name in _LOADER_OPTIONS}
    loader.base_dataloader = type(inner)(rows, batch_sampler=inner.batch_sampler, collate_fn=collate, **options)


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
        def choose(rewards: Sequence[float], replayed: int) -> Sequence[int]:
            if self.size is None or len(rewards) <= self.size:
                return range(len(rewards))
            return draw(rewards, replayed, self.size, stream("group", *self.name, int(index)))

        group = self.groups.get(int(index) % self.stride, choose)
        return self.dataset[group.row], group


class Feed:
    """Serves groups through a loader of the trainer's."""

    def __init__(self, loader: Any, settings: GroupSettings | None, labels_pairs: bool) -> None:
        if isinstance(loader, DataLoaderDispatcher):
            raise CurriError("Soft labels and groups need accelerator_config's dispatch_batches=False.")
        self._loader, self._size = loader, settings.size if settings else None
        was_fed = isinstance(loader.dataset, Examples)  # The trainer keeps a loader with persistent workers.
        self._dataset = loader.dataset.dataset if was_fed else loader.dataset
        collate = loader.collate_fn.collate if was_fed else loader.collate_fn
        self.collate = GroupCollator(collate, labels_pairs, pairs_inwards=bool(settings and settings.is_listwise))

    def examples(self, groups: Groups, *name: Any) -> Examples:
        return Examples(self._dataset, groups, self._size, name, max(len(self._dataset), len(groups)))

    def serve(self, groups: Groups, *name: Any) -> None:
        serve(self._loader, self.examples(groups, *name), self.collate)
