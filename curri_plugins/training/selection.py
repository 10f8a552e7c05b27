"""The selector's part in a run: asking it for each step's rows, and telling it their results."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.curriculum.schedule import Schedule, Stage
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import RowResult, SelectionContext, Traversal
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.training.setup import Setup


class Selection:
    """Steps count from 0 here."""

    def __init__(self, selector: Plugin | None, setup: Setup) -> None:
        """With no `selector`, the rows of a traversal are shuffled. With no traversal, the trainer's order stands."""
        self._selector, self._setup = selector or resolve("selector", "grid"), setup
        self.traversal: Traversal | None = None
        self.schedule: Schedule | None = None
        self.wants_results = self._selector.traits.report is not None
        self._selected: tuple[int, list[int]] | None = None
        """A step and its rows. After SIGTERM, a save can come between selecting them and training on them."""
        self.unreported: Sequence[RowResult] = ()
        """Likewise, between the optimizer's step and the report."""

    def begin(self, traversal: Traversal) -> None:
        plan = self._selector.traits.plan
        self.traversal, self.schedule = traversal, plan and plan(traversal)

    def shuffle(self, rows: Rows, steps: range, seed: int) -> None:
        unscored, sizes = np.zeros(len(self._setup.dataset)), self._setup.timeline.step_sizes(steps)
        self.begin(Traversal({(1, 1): rows}, unscored, unscored, steps.start + 1, sizes, seed))

    def select(self, step: int) -> Rows | None:
        if self.traversal is None:
            return None
        if self._selected is None or self._selected[0] != step:
            seed, size = self._setup.order_seed, int(self._setup.timeline.filled_sizes(range(step, step + 1))[0])
            context = SelectionContext(step + 1, size, self.traversal, stream(seed, "selector", step))
            if self.schedule:
                rows = calls.select(self._selector, context)
            else:
                with global_generators_seeded(derive_seed(seed, "selector", step)):
                    rows = calls.select(self._selector, context)
                if len({each.tobytes() for each in ranks.gather(rows)}) > 1:
                    raise CurriError(f"The {self._selector} must choose alike on all processes. Draw from context.rng.")
            self._selected = step, rows.tolist()
        return np.array(self._selected[1])

    def report(self, results: Sequence[RowResult]) -> None:
        self.unreported = ()
        if results:
            self._selector.instance.report(results)

    def stage_at(self, step: int) -> Stage | None:
        if self.schedule:
            return self.schedule.stage_at(step)
        return Stage.of_whole(self.traversal) if self.traversal else None

    def state_dict(self) -> files.Record:
        return {"selected": self._selected, "unreported": [*map(asdict, self.unreported)]}

    def restore(self, state: files.Record) -> None:
        self.unreported = [RowResult(**result) for result in state["unreported"]]
        if state["selected"] and not self._selector.traits.plan:
            self._selected = state["selected"]
