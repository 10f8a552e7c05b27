"""The selector `grid`."""

from curri_plugins.base.arrays import Rows
from curri_plugins.curriculum.schedule import Schedule, build_schedule, build_schedule_per_epoch
from curri_plugins.plugins.protocols import SelectionContext, Traversal


class GridSelector:
    """One stage for each cell in turn, as in 2D-Curri-DPO (arXiv 2504.07856)."""

    def __init__(self, pacing: str = "per_epoch", smoothing: float | None = None) -> None:
        self._pacing = pacing
        self._smoothing = default_smoothing(pacing) if smoothing is None else smoothing
        self._planned: tuple[Traversal, Schedule] | None = None

    def plan(self, traversal: Traversal) -> Schedule:
        if self._planned is None or self._planned[0] is not traversal:
            self._planned = traversal, self._build(traversal)
        return self._planned[1]

    def __call__(self, context: SelectionContext) -> Rows:
        return self.plan(context.traversal).rows_at(context.step - 1, multiple_of=context.size)

    def _build(self, traversal: Traversal) -> Schedule:
        if self._pacing == "per_epoch":
            return build_schedule_per_epoch(traversal, self._smoothing)
        return build_schedule(
            traversal.cells,
            traversal.step_sizes,
            pacing=self._pacing,
            smoothing=self._smoothing,
            seed=traversal.seed,
            first_step=traversal.first_step - 1,
        )


def default_smoothing(pacing: str) -> float:
    return 0.3 if pacing == "per_epoch" else 0.1
