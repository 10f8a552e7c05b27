"""The base class of the sources, which turn a step's rows into its batches through the trainer's own data loader."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from accelerate.data_loader import DataLoaderDispatcher
from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.schedule import Stage
from curri_plugins.sampling.groups import Choose, Groups, draw_responses
from curri_plugins.training.component import Component, RunContext, Step
from curri_plugins.training.config import GroupConfig
from curri_plugins.training.features.curriculum import Curriculum, Selection
from curri_plugins.training.loss.collating import Example, GroupCollator

# The options of a `DataLoader` that carry over to the one that replaces it.
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


class Source(Component):
    """Gives each step its batches. Steps count from 0 here.

    If an epoch's rows are known ahead, the trainer's loader gets their order and collates them in its workers.
    Otherwise the loader only counts the batches, and `before_step` collates them.
    """

    name = "source"
    depends_on_rows = True

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._selection = run.get(Selection)
        self._curriculum = run.find(Curriculum)
        self._feed: Feed | None = None
        """The feed of the trainer's data loader, or None if that loader is left unchanged."""
        self._examples: Examples | None = None
        """The epoch's groups. None if the dataset's rows are trained on as they are."""
        self._resumed_step = run.state.global_step
        self._loader_collates = True

    def before_step(self, step: Step) -> None:
        if self._loader_collates:
            return
        rows = self._selection.select(step.index)
        assert self._feed is not None
        assert rows is not None
        if self._examples is None:
            items = [self._feed.rows[row] for row in rows.tolist()]
            self._collate(step, items, rows.tolist(), self._feed.collate_rows)
        else:
            self._collate_groups(step, [self._examples[index] for index in self._indices(step.index, rows)])

    def stage_at(self, step: int) -> Stage:
        return self._selection.stage_at(step)

    def ends_round(self, step: int) -> bool:
        return False

    @property
    def _planned_steps(self) -> range:
        """The steps whose rows we choose: all, unless the callbacks joined a resumed run."""
        max_steps = self.run.timeline.max_steps
        return range(min(self.run.first_step, max_steps - 1), max_steps)

    def _indices(self, step: int, rows: Rows) -> Rows:
        """Return the rows' indices in what the loader serves. A group's index also holds its step."""
        return rows if self._examples is None else rows + step * self._examples.stride

    def _collate_groups(self, step: Step, examples: Sequence[Example]) -> None:
        assert self._feed is not None
        groups = [group for _, group in examples]
        rewards: list[Sequence[float]] = [group.rewards if group.has_scores else [] for group in groups]
        self._collate(step, examples, [group.row for group in groups], self._feed.collate, rewards)

    def _collate(
        self,
        step: Step,
        items: Sequence[Any],
        rows: list[int],
        collate: Callable[..., Any],
        rewards: Sequence[Sequence[float]] = (),
    ) -> None:
        """Fill in `step`. Each process takes its share of each global batch, as Accelerate deals them."""
        global_size = self.run.data.loader.total_batch_size
        size = global_size // ranks.count()
        positions = range(len(items))
        shares = [positions[start : start + size] for start in range(ranks.index() * size, len(items), global_size)]
        if self._selection.wants_losses and not any(rewards):
            rewards = self.run.data.pair_scores(rows)
        step.batches = [collate([items[index] for index in share]) for share in shares]
        step.rows = rows
        step.rewards = rewards
        step.own = [index for share in shares for index in share]
        step.batch_of_row = lambda index: collate([items[index]])

    def _serve_epoch(self, is_known_ahead: bool = True) -> None:
        """Give the loader the epoch's groups, and the global order of its rows if that is known."""
        if self._feed is None:
            return
        if self._examples is not None:
            self._feed.serve(self._examples)
        if not self._selection.has_begun:
            return
        self._check_epoch_is_whole()
        schedule = self._selection.schedule
        self._loader_collates = is_known_ahead and schedule is not None and not self._selection.wants_losses
        if not self._loader_collates:
            self._feed.serve_nothing()
        steps = self.run.timeline.span(self.run.state.global_step)
        order = []
        for step, size in zip(steps, self.run.timeline.filled_sizes(steps).tolist(), strict=True):
            if self._loader_collates and schedule and step in schedule.steps:
                order.append(self._indices(step, schedule.rows_at(step, size)))
            else:  # The loader still counts a step that is skipped on resume, or that lies past the end.
                order.append(np.zeros(size, dtype=np.int64))
        self.run.data.loader.set_sampler(np.concatenate(order).tolist())

    def _check_epoch_is_whole(self) -> None:
        step = self.run.state.global_step
        trainer_skips_ahead = step == self._resumed_step and not self.run.args.ignore_data_skip
        if step % self.run.timeline.epoch_steps and not trainer_skips_ahead:
            raise CurriError(
                f"An epoch begins at step {step}, in the middle of the planned one, so rows would be skipped or seen "
                "twice. Set ignore_data_skip=False, and let no callback set should_epoch_stop."
            )

    def _fix_scale(self) -> None:
        """Stop updating the reward scale, so that replayed rewards keep their meaning."""
        scale = self.run.scale
        if scale.prompts and not scale.is_fixed:
            scale.is_fixed = True
        if scale.setting and scale.is_fixed:
            self.run.log.add_settings(reward_scale=scale.value)


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """The groups that a loader serves in place of the trainer's rows.

    Attributes:
        dataset: The trainer's rows.
        groups: The groups, each of which names its row.
        size: The most responses of a group in one step.
        stream_name: Names the random streams that draw from a group which is larger than `size`.
        stride: An index is a group's number plus a multiple of this, so that each visit has a draw of its own.
        metrics: Metrics of the groups, which an evaluation adds to its own.
    """

    dataset: Dataset
    groups: Groups
    size: int | None
    stream_name: tuple[Any, ...]
    stride: int
    metrics: Mapping[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dataset)  # Accelerate works out an epoch's last batch from this.

    def __getitem__(self, index: Any) -> Any:
        group = self.groups.get(int(index) % self.stride, draw_at_most(self.size, *self.stream_name, int(index)))
        return self.dataset[group.row], group


class Feed:
    """Serves rows or groups through one of the trainer's data loaders.

    Args:
        loader: The loader, as Accelerate has prepared it.
        settings: The settings of `GroupCallback`, if the run has one.
        labels_pairs: Whether pairs get our loss. Otherwise they keep TRL's.
    """

    def __init__(self, loader: Any, settings: GroupConfig | None = None, labels_pairs: bool = False) -> None:
        if isinstance(loader, DataLoaderDispatcher):
            raise CurriError("Soft labels and groups need accelerator_config's dispatch_batches=False.")
        self._loader = loader
        self._size = settings.size if settings else None
        was_fed = isinstance(loader.dataset, Examples)  # The trainer keeps a loader that has persistent workers.
        self.rows = loader.dataset.dataset if was_fed else loader.dataset
        self.collate_rows = loader.collate_fn.collate if was_fed else loader.collate_fn
        self.collate = GroupCollator(self.collate_rows, labels_pairs)

    def examples(self, groups: Groups, *stream_name: Any) -> Examples:
        return Examples(self.rows, groups, self._size, stream_name, max(len(self.rows), len(groups)))

    def serve(self, examples: Examples) -> None:
        self._replace_inner_loader(examples, self.collate)

    def serve_nothing(self) -> None:
        """Make the loader yield empty batches, which the trainer only counts."""
        self._replace_inner_loader(range(len(self.rows)), _empty_batch)

    def _replace_inner_loader(self, rows: Any, collate: Callable[..., Any]) -> None:
        """Build a new `DataLoader`, so that no persistent worker goes on with the old rows."""
        inner = self._loader.base_dataloader
        options = {name: getattr(inner, name) for name in _LOADER_OPTIONS}
        self._loader.base_dataloader = type(inner)(
            rows, batch_sampler=inner.batch_sampler, collate_fn=collate, **options
        )


def draw_at_most(size: int | None, *stream_name: Any) -> Choose:
    """Return a function that chooses up to `size` responses of a group, by the random stream of that name."""

    def choose(rewards: Sequence[float], replayed: int) -> Sequence[int]:
        if size is None or len(rewards) <= size:
            return range(len(rewards))
        return draw_responses(rewards, replayed, size, stream("group", *stream_name))

    return choose


def _empty_batch(rows: Any) -> dict[str, Any]:
    return {}
