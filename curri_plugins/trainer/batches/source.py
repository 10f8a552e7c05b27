"""The one interface behind which a step's groups are stored, sampled by the round, or sampled for that step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from curri_plugins import files, ranks
from curri_plugins.curriculum.grid import Rows
from curri_plugins.curriculum.schedule import Schedule, Stage
from curri_plugins.errors import CurriError
from curri_plugins.rollouts.scale import AUTO
from curri_plugins.trainer.batches.loader import order_epoch
from curri_plugins.trainer.curriculum import Curriculum
from curri_plugins.trainer.setup import Setup

AroundSampling = Callable[[], AbstractContextManager[None]]
"""What the run does before and after responses are sampled or picked."""


class Preempted(Exception):
    """SIGTERM came while sampling. What was judged is in the round's file."""


class GroupSource:
    """Steps count from 0 here."""

    has_rounds = False
    """Whether each round has a schedule of its own. If not, one spans the run."""

    def __init__(self, setup: Setup, curriculum: Curriculum | None) -> None:
        self.setup, self.curriculum = setup, curriculum
        self.schedule: Schedule | None = None
        """None where the trainer's own order stands."""
        self._resumed_step = setup.state.global_step

    def start(self, steps: range) -> None:
        """After `restore`, if the run is resumed."""
        raise NotImplementedError

    def begin_epoch(self, step: int) -> None:
        """Make the trainer's loader ready. Raises `Preempted` if SIGTERM cut that short."""
        raise NotImplementedError

    def batches(self, step: int, loaded: list[Any]) -> list[Any]:
        """This process's batches for `step`, given those that the loader has yielded."""
        return loaded

    def dataset_rows(self, stage: Stage) -> Rows:
        return stage.rows if self.schedule else np.arange(len(self.setup.dataset))

    def ends_round(self, step: int) -> bool:
        return False

    def will_sample_again(self, step: int) -> bool:
        """Whether a run resumed at `step` would have to repeat the latest sampling."""
        return False

    def state_dict(self) -> files.Record:
        return {}

    def large_files(self) -> dict[str, Path]:
        """By their names in a checkpoint."""
        return {}

    def restore(self, state: files.Record, folder: Path) -> None:
        """`state` holds the entries of `state_dict`, among others."""

    def close(self) -> None:
        """At the end of a run that went well."""

    def release(self) -> None:
        """At the end of any run. It needs no other process."""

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

    def _order_epoch(self, step: int, numbers_visits: bool) -> None:
        setup = self.setup
        if step % setup.timeline.epoch_steps and (step != self._resumed_step or setup.args.ignore_data_skip):
            raise CurriError(
                f"An epoch begins at step {step}, in the middle of the planned one, so rows would be skipped or seen "
                "twice. Set ignore_data_skip=False, and let no callback set should_epoch_stop."
            )
        assert self.schedule is not None
        order_epoch(setup.loader, self.schedule, setup.timeline, step, numbers_visits)
