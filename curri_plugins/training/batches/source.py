"""The one interface behind which a step's groups are stored, sampled by the round, or sampled for that step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.schedule import Stage
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.sampling.scale import AUTO
from curri_plugins.training.batches.loader import Examples, Feed
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

AroundSampling = Callable[[], AbstractContextManager[None]]
"""What the run does before and after responses are sampled or picked."""


class Preempted(Exception):
    """SIGTERM came while sampling. What was judged is in the round's file."""


@dataclass(frozen=True)
class Supplied:
    """What a step trains on. Unless the trainer's loader has made the batches, it also has the rest."""

    batches: list[Any]
    """This process's."""
    rows: Sequence[int] = ()
    """Of all processes, as are `rewards`."""
    rewards: Sequence[Sequence[float]] = ()
    own: Sequence[int] = ()
    """Which of `rows` are in `batches`, in order."""
    alone: Callable[[int], Any] | None = None
    """Makes a batch of just one of `rows`, by its index."""
    sampled: Sequence[RowResult] = ()
    """The rewards of the responses that were sampled for this step. They are known by its end."""


class GroupSource:
    """Steps count from 0 here."""

    has_rounds = False
    """Whether each round is a traversal of its own. If not, one spans the run."""

    def __init__(self, setup: Setup, selection: Selection, curriculum: Curriculum | None, feed: Feed | None) -> None:
        """There is a `feed` unless the trainer's loader is left as it is."""
        self.setup, self.selection, self.curriculum, self._feed = setup, selection, curriculum, feed
        self._examples: Examples | None = None
        """The epoch's groups. None where the dataset's rows are trained on as they are."""
        self._resumed_step = setup.state.global_step
        self._reads_ahead = True

    def start(self, steps: range) -> None:
        """After `restore`, if the run is resumed."""
        raise NotImplementedError

    def begin_epoch(self, step: int) -> None:
        """Make the trainer's loader ready. Raises `Preempted` if SIGTERM cut that short."""
        raise NotImplementedError

    def supply(self, step: int, rows: Rows | None, loaded: list[Any]) -> Supplied:
        """`loaded` are the batches that the trainer's loader has yielded for `step`."""
        if rows is None or self._reads_ahead:
            return Supplied(loaded)
        assert self._feed is not None
        if self._examples is None:
            return self._collated(
                [self._feed.rows[row] for row in rows.tolist()], rows.tolist(), self._feed.collate_rows
            )
        return self._of_groups([self._examples[index] for index in self._indices(step, rows)])

    def finish_step(self, step: int, supplied: Supplied) -> None:
        """Once the optimizer has stepped."""
        if self.setup.rewards:
            self.setup.rewards.add(step, supplied.sampled)

    def stage_at(self, step: int) -> Stage | None:
        return self.selection.stage_at(step)

    def ends_round(self, step: int) -> bool:
        return False

    def will_sample_again(self, step: int) -> bool:
        """Whether a run resumed at `step` would have to repeat the latest sampling."""
        return False

    def state_dict(self) -> files.Record:
        return {}

    def large_files(self) -> Mapping[str, Path | bytes]:
        """By their names in a checkpoint."""
        return {}

    def restore(self, state: files.Record, folder: Path) -> None:
        """`state` holds the entries of `state_dict`, among others."""

    def close(self) -> None:
        """At the end of a run that went well."""

    def release(self) -> None:
        """At the end of any run. It needs no other process."""

    def _indices(self, step: int, rows: Rows) -> Rows:
        """In what the loader serves. A group's also carries its step, as `Examples` reads it."""
        return rows if self._examples is None else rows + step * self._examples.stride

    def _of_groups(self, examples: Sequence[Any]) -> Supplied:
        assert self._feed is not None
        groups = [group for _, group in examples]
        rewards: list[Sequence[float]] = [group.rewards if group.has_scores else [] for group in groups]
        return self._collated(examples, [group.row for group in groups], self._feed.collate, rewards)

    def _collated(
        self,
        items: Sequence[Any],
        rows: list[int],
        collate: Callable[..., Any],
        rewards: Sequence[Sequence[float]] = (),
    ) -> Supplied:
        """Each process takes its share of each global batch, as Accelerate deals them."""
        whole = self.setup.loader.total_batch_size
        size = whole // ranks.count()
        shares = [range(len(items))[start : start + size] for start in range(ranks.index() * size, len(items), whole)]
        if self.selection.wants_losses and not any(rewards):
            rewards = self.setup.stored_scores(rows)
        batches = [collate([items[index] for index in share]) for share in shares]
        own = [index for share in shares for index in share]
        return Supplied(batches, rows, rewards, own, lambda index: collate([items[index]]))

    def _serve_epoch(self, step: int, can_read_ahead: bool = True) -> None:
        """If the rows of the epoch that holds `step` are known, the loader gets their global order."""
        setup, timeline, schedule = self.setup, self.setup.timeline, self.selection.schedule
        if self._feed and self._examples is not None:
            self._feed.serve(self._examples)
        if self._feed is None or not self.selection.has_begun:
            return
        self._check_epoch_is_whole(step)
        self._reads_ahead = can_read_ahead and schedule is not None and not self.selection.wants_losses
        if not self._reads_ahead:
            self._feed.serve_nothing()
        # Steps outside the schedule are skipped on resume, or lie past the end, but the loader still counts them.
        steps = timeline.span(step)
        order = [
            self._indices(number, schedule.rows_at(number, size))
            if schedule and self._reads_ahead and number in schedule.steps
            else np.zeros(size, dtype=np.int64)
            for number, size in zip(steps, timeline.filled_sizes(steps).tolist(), strict=True)
        ]
        setup.loader.set_sampler(np.concatenate(order).tolist())

    def _check_epoch_is_whole(self, step: int) -> None:
        if step % self.setup.timeline.epoch_steps and (step != self._resumed_step or self.setup.args.ignore_data_skip):
            raise CurriError(
                f"An epoch begins at step {step}, in the middle of the planned one, so rows would be skipped or seen "
                "twice. Set ignore_data_skip=False, and let no callback set should_epoch_stop."
            )

    def _fix_scale(self) -> None:
        """From now on it stays, so that replayed rewards keep their meaning."""
        scale = self.setup.scale
        if scale.prompts and not scale.is_fixed:
            scale.is_fixed = True
            if scale.setting == AUTO:
                ranks.notify(
                    f"reward_scale is {scale.value:.4g}: a prompt's scores have a standard deviation of "
                    f"{1 / scale.value:.4g}, over {scale.prompts:,} prompts."
                )
        if scale.setting and scale.is_fixed:
            self.setup.log.add_settings(reward_scale=scale.value)
