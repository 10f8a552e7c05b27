"""Which rows each step trains on."""

from curri_plugins.base.arrays import Rows
from curri_plugins.curriculum.schedule import Schedule, build_schedule
from curri_plugins.plugins.protocols import SelectionContext, Traversal


class GridSelector:
    """One stage for each cell in turn, as in 2D-Curri-DPO (arXiv 2504.07856)."""

    def __init__(self, pacing: str = "proportional", smoothing: float = 0.0) -> None:
        self._pacing, self._smoothing = pacing, smoothing
        self._planned: tuple[Traversal, Schedule] | None = None

    def plan(self, traversal: Traversal) -> Schedule:
        if self._planned is None or self._planned[0] is not traversal:
            schedule = build_schedule(
                traversal.cells,
                traversal.step_sizes,
                pacing=self._pacing,
                smoothing=self._smoothing,
                seed=traversal.seed,
                first_step=traversal.first_step - 1,
            )
            self._planned = traversal, schedule
        return self._planned[1]

    def __call__(self, context: SelectionContext) -> Rows:
        return self.plan(context.traversal).rows_at(context.step - 1, multiple_of=context.size)
