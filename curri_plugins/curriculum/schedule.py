"""Plans which rows each optimizer step trains on, and defines the selector `grid`, which follows that plan.

The trainer decides the number of steps and the number of rows in each. A *slot* is the position of one row in that
sequence of batches. The pacing assigns each slot to a cell, its *owner*. Each cell then fills its slots with shuffled
passes over its rows. A cell's *turn* is the range of slots in which it is the current cell.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from curri_plugins.base.arrays import Rows
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.plugins.protocols import Cell, SelectionContext, Traversal


@dataclass(frozen=True)
class Stage:
    """Consecutive steps that train mainly on one cell of the grid."""

    number: int
    """The stage's position in its pass over the grid, counted from 1."""
    cells: tuple[Cell, ...]
    """One cell, or several consecutive cells if there are too few steps to give each its own."""
    steps: range
    """The optimizer steps, counted from 0."""
    rows: Rows

    @classmethod
    def of_whole(cls, traversal: Traversal) -> Self:
        """Return a single stage that covers all the cells and steps of `traversal`."""
        first = traversal.first_step - 1
        return cls(1, tuple(traversal.cells), range(first, first + len(traversal.step_sizes)), traversal.rows)


@dataclass(frozen=True)
class Schedule:
    """The rows of every step in a traversal, and its stages."""

    stages: list[Stage]
    slots: Rows
    """The row in each slot."""
    offsets: Rows
    """The first slot of each step, followed by the total number of slots."""
    seed: int

    @property
    def steps(self) -> range:
        return range(self.stages[0].steps.start, self.stages[-1].steps.stop)

    def stage_at(self, step: int) -> Stage:
        return self.stages[bisect.bisect_right(self.stages, step, key=lambda stage: stage.steps.start) - 1]

    def rows_at(self, step: int, multiple_of: int = 1) -> Rows:
        """Return the rows of `step`, padded to a multiple of `multiple_of` with rows from the same stage."""
        position = step - self.steps.start
        rows = self.slots[self.offsets[position] : self.offsets[position + 1]]
        if len(rows) and (missing := -len(rows) % multiple_of):
            padding = shuffled_passes(self.stage_at(step).rows, missing, stream(self.seed, "fill", step))
            return np.concatenate([rows, padding])
        return rows


class GridSelector:
    """The selector `grid`, which trains on one cell after another, as in 2D-Curri-DPO (arXiv 2504.07856).

    Args:
        pacing: `"per_epoch"` goes through the grid once in each epoch. `"proportional"` and `"equal"` go through it
            once in the run, and give each cell steps in proportion to its size, or the same number of steps.
        smoothing: How much consecutive stages overlap, from 0 to 1. By default 0.3 with `"per_epoch"`, and otherwise
            0.1.

    Example:
        ```python
        CurriculumCallback(selector="grid", pacing="equal", smoothing=0.2)
        ```
    """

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


def build_schedule(
    cells: Mapping[Cell, Rows],
    step_sizes: Sequence[int] | Rows,
    *,
    pacing: str = "proportional",
    smoothing: float = 0.0,
    seed: int = 0,
    first_step: int = 0,
) -> Schedule:
    """Plan one pass over `cells`, in the given order, for steps with `step_sizes` rows each."""
    offsets = np.concatenate([[0], np.cumsum(step_sizes)])
    names = list(cells)
    members = list(cells.values())
    if pacing == "equal":
        groups = [group.tolist() for group in np.array_split(np.arange(len(names)), min(len(names), len(step_sizes)))]
        suppliers = [np.concatenate([members[index] for index in group]) for group in groups]
        owners, bounds = _pace_equally(len(groups), offsets, smoothing)
    else:
        suppliers = members
        sizes = np.array([len(rows) for rows in members])
        owners, starts = _pace_proportionally(sizes, int(offsets[-1]), smoothing, stream(seed, "allowance"))
        groups, bounds = _round_to_steps(starts, offsets)

    slots = np.empty(len(owners), dtype=np.int64)
    for number, rows in enumerate(suppliers):
        owned = np.flatnonzero(owners == number)
        slots[owned] = shuffled_passes(rows, len(owned), stream(seed, "passes", number))
    stages = [
        Stage(
            number=number + 1,
            cells=tuple(names[index] for index in group),
            steps=range(first_step + bounds[number], first_step + bounds[number + 1]),
            rows=members[group[0]] if len(group) == 1 else np.concatenate([members[index] for index in group]),
        )
        for number, group in enumerate(groups)
    ]
    return Schedule(stages, slots, offsets, seed)


def build_schedule_per_epoch(traversal: Traversal, smoothing: float) -> Schedule:
    """Plan one proportional pass over the grid in each epoch.

    Each row is then shifted within its epoch by normal noise, with a standard deviation of `smoothing` epochs.
    """
    first_step = traversal.first_step - 1
    sizes = traversal.step_sizes
    epoch_steps = traversal.epoch_steps
    stages: list[Stage] = []
    slots = []
    for epoch_start in range(first_step - first_step % epoch_steps, first_step + len(sizes), epoch_steps):
        start = max(epoch_start, first_step)
        seed = derive_seed(traversal.seed, "epoch", epoch_start)
        epoch_sizes = sizes[start - first_step : epoch_start + epoch_steps - first_step]
        unsmoothed = build_schedule(traversal.cells, epoch_sizes, seed=seed, first_step=start)
        count = len(unsmoothed.slots)
        positions = np.linspace(0, 1, count) + stream(seed, "noise").normal(0, smoothing, count)
        slots.append(unsmoothed.slots[np.argsort(positions)])
        stages += unsmoothed.stages
    return Schedule(stages, np.concatenate(slots), np.concatenate([[0], np.cumsum(sizes)]), traversal.seed)


def shuffled_passes(rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    """Return `count` rows from repeated passes over `rows`, with each pass in a new random order."""
    passes = np.tile(rows, (-(-count // len(rows)), 1))
    return rng.permuted(passes, axis=1).ravel()[:count]


def _pace_equally(stages: int, offsets: Rows, smoothing: float) -> tuple[Rows, list[int]]:
    """Give each stage the same number of steps. Return each slot's owner, and the stages' boundaries in steps."""
    bounds = np.arange(stages + 1) * (len(offsets) - 1) // stages
    starts = offsets[bounds]
    owners = np.repeat(np.arange(stages), np.diff(starts))
    for stage in range(1, stages):
        _blend(owners, stage, starts[stage], borrowed=int(smoothing * (starts[stage + 1] - starts[stage]) / 2))
    return owners, bounds.tolist()


def _pace_proportionally(sizes: Rows, total: int, smoothing: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """Give each cell slots in proportion to its size. Return each slot's owner, and the turns' boundaries in slots."""
    # The random offset decides which cells are rounded down, so that it is not always the last that loses a row.
    rows = int(sizes.sum())
    starts = np.concatenate([[0], (np.cumsum(sizes) * total + rng.integers(rows)) // rows])
    allowances = np.diff(starts)
    owners = np.repeat(np.arange(len(sizes)), allowances)
    # A turn starts early by the number of rows that it borrows from the previous cell, so each cell keeps its number
    # of slots. That number solves 2 · borrowed = smoothing · (own slots + borrowed). A turn's length depends on what
    # the next turn borrows from it, so the loop runs from the last cell to the first.
    for cell in range(len(sizes) - 1, 0, -1):
        own = starts[cell + 1] - starts[cell]
        borrowed = min(int(smoothing * own / (2 - smoothing)), int(allowances[cell - 1]) // 2)
        starts[cell] -= borrowed
        _blend(owners, cell, starts[cell], borrowed)
    return owners, starts


def _blend(owners: Rows, owner: int, start: int, borrowed: int) -> None:
    """Give half of the 2 · `borrowed` slots from `start` to the previous owner, whose share falls linearly to 0."""
    if borrowed:
        elapsed = np.arange(2 * borrowed + 1)
        given = np.floor(elapsed - elapsed**2 / (4 * borrowed) + 0.5)  # The integral of the share, rounded.
        owners[start : start + 2 * borrowed] = owner - np.diff(given).astype(np.int64)


def _round_to_steps(starts: Rows, offsets: Rows) -> tuple[list[list[int]], list[int]]:
    """Return the cells of each stage, and the stages' boundaries in steps.

    A stage begins at the step boundary nearest to the start of its cell's turn, provided that the previous stage keeps
    a step and this stage gets a step within its turn. A cell without such a step joins the previous stage.
    """
    groups = [[0]]
    bounds = [0]
    for cell in range(1, len(starts) - 1):
        last_step = int(np.searchsorted(offsets, starts[cell + 1])) - 1
        if starts[cell] in (0, starts[cell + 1]) or last_step <= bounds[-1]:
            groups[-1].append(cell)
            continue
        nearest = int(np.abs(offsets - starts[cell]).argmin())
        groups.append([cell])
        bounds.append(min(max(nearest, bounds[-1] + 1), last_step))
    return groups, [*bounds, len(offsets) - 1]
