"""The selector's part in a run: asking it for each step's rows, and telling it their results."""

from collections.abc import Sequence

import numpy as np

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.curriculum.schedule import Schedule, Stage, build_schedule
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import RowResult, SelectionContext, Traversal
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.training.setup import Setup


class Selection:
    """Steps count from 0 here. Until `begin` or `shuffle`, the trainer's order stands."""

    def __init__(self, selector: Plugin | None, setup: Setup) -> None:
        self._selector, self._setup = selector or resolve("selector", "grid"), setup
        self._traversal: Traversal | None = None
        self.schedule: Schedule | None = None
        self.follows_rewards = self._selector.traits.follows_rewards
        self.wants_losses = self._selector.traits.report is not None and not self.follows_rewards
        self._selected: tuple[int, list[int]] | None = None
        """A step and its rows. After SIGTERM, a save can come between selecting them and reporting on them."""

    @property
    def has_begun(self) -> bool:
        return bool(self.schedule or self._traversal)

    def check_followed_reward(self, names: Sequence[str]) -> None:
        """Raises an error if the selector follows a reward function that is not among the run's `names`."""
        wanted = self._selector.traits.followed_reward
        if wanted is not None and wanted not in names:
            raise CurriError(
                f"The {self._selector} has reward={wanted!r}, but the run has no reward function or judge of that "
                f"name. {suggest(wanted, names)}"
            )

    def begin(self, traversal: Traversal) -> None:
        plan = self._selector.traits.plan
        self._traversal, self.schedule = traversal, plan and plan(traversal)

    def shuffle(self, rows: Rows, steps: range, seed: int) -> None:
        """The selector has no say in these steps."""
        sizes = self._setup.timeline.step_sizes(steps)
        self.schedule = build_schedule({(1, 1): rows}, sizes, seed=seed, first_step=steps.start)

    def select(self, step: int) -> Rows | None:
        if not self.has_begun:
            return None
        size = int(self._setup.timeline.filled_sizes(range(step, step + 1))[0])
        return self.schedule.rows_at(step, size) if self.schedule else self.ask(step, size)

    def ask(self, step: int, size: int) -> Rows:
        assert self._traversal is not None
        if not size:
            return np.zeros(0, np.int64)
        if self._selected is None or self._selected[0] != step:
            seed = self._setup.order_seed
            context = SelectionContext(step + 1, size, self._traversal, stream(seed, "selector", step))
            with global_generators_seeded(derive_seed(seed, "selector", step)):
                rows = calls.select(self._selector, context)
            if len({each.tobytes() for each in ranks.gather(rows)}) > 1:
                raise CurriError(f"The {self._selector} must choose alike on all processes. Draw from context.rng.")
            self._selected = step, rows.tolist()
        return np.array(self._selected[1])

    def report(self, results: Sequence[RowResult]) -> None:
        self._selected = None
        if results and (report := self._selector.traits.report):
            report(results)

    def stage_at(self, step: int) -> Stage | None:
        if self.schedule:
            return self.schedule.stage_at(step)
        return Stage.of_whole(self._traversal) if self._traversal else None

    def state_dict(self) -> files.Record:
        return {"selected": self._selected}

    def restore(self, state: files.Record) -> None:
        self._selected = state["selected"]
