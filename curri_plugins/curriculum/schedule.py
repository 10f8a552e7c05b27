"""Plans which rows each optimizer step trains on, and the selector `grid` that follows the plan.

The trainer decides how many steps there are and how many rows each takes. Laid end to end, those places for rows
are the *slots*. A pacing says which cell owns each slot; each cell then fills its slots with shuffled passes.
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
    number: int
    """From 1 in each traversal."""
    cells: tuple[Cell, ...]
    """One cell, or neighbours that had to share their steps."""
    steps: range
    """Optimizer steps, from 0."""
    rows: Rows

    @classmethod
    def of_whole(cls, traversal: Traversal) -> Self:
        first = traversal.first_step - 1
        return cls(1, tuple(traversal.cells), range(first, first + len(traversal.step_sizes)), traversal.rows)


@dataclass(frozen=True)
class Schedule:
    stages: list[Stage]
    slots: Rows
    """The row in each slot."""
    offsets: Rows
    """The first slot of each step, and then the number of slots."""
    seed: int

    @property
    def steps(self) -> range:
        return range(self.stages[0].steps.start, self.stages[-1].steps.stop)

    def stage_at(self, step: int) -> Stage:
        return self.stages[bisect.bisect_right(self.stages, step, key=lambda stage: stage.steps.start) - 1]

    def rows_at(self, step: int, multiple_of: int = 1) -> Rows:
        """The rows of `step`, filled up to a multiple of `multiple_of` from the current stage."""
        position = step - self.steps.start
        rows = self.slots[self.offsets[position] : self.offsets[position + 1]]
        if len(rows) and (missing := -len(rows) % multiple_of):
            filling = shuffled_passes(self.stage_at(step).rows, missing, stream(self.seed, "fill", step))
            return np.concatenate([rows, filling])
        return rows


def build_schedule(
    cells: Mapping[Cell, Rows],
    step_sizes: Sequence[int] | Rows,
    *,
    pacing: str = "proportional",
    smoothing: float = 0.0,
    seed: int = 0,
    first_step: int = 0,
) -> Schedule:
    """Traverse `cells`, in the order given, over steps that take `step_sizes` rows each."""
    offsets = np.concatenate([[0], np.cumsum(step_sizes)])
    names, members = list(cells), list(cells.values())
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
    """A proportional traversal in each epoch, whose rows then move by normal noise of `smoothing` epochs."""
    first, sizes, length = traversal.first_step - 1, traversal.step_sizes, traversal.epoch_steps
    stages, slots = list[Stage](), []
    for start in range(first - first % length, first + len(sizes), length):
        begins, seed = max(start, first), derive_seed(traversal.seed, "epoch", start)
        own = sizes[begins - first : start + length - first]
        strict = build_schedule(traversal.cells, own, seed=seed, first_step=begins)
        places = np.linspace(0, 1, count := len(strict.slots)) + stream(seed, "noise").normal(0, smoothing, count)
        slots.append(strict.slots[np.argsort(places)])
        stages += strict.stages
    return Schedule(stages, np.concatenate(slots), np.concatenate([[0], np.cumsum(sizes)]), traversal.seed)


def shuffled_passes(rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    """The first `count` of an endless series of passes over `rows`, each in a new order."""
    passes = np.tile(rows, (-(-count // len(rows)), 1))
    return rng.permuted(passes, axis=1).ravel()[:count]


def _pace_equally(stages: int, offsets: Rows, smoothing: float) -> tuple[Rows, list[int]]:
    """The owner of each slot, and the steps at which the stages begin and end."""
    bounds = np.arange(stages + 1) * (len(offsets) - 1) // stages
    starts = offsets[bounds]
    owners = np.repeat(np.arange(stages), np.diff(starts))
    for stage in range(1, stages):
        _blend(owners, stage, starts[stage], borrowed=int(smoothing * (starts[stage + 1] - starts[stage]) / 2))
    return owners, bounds.tolist()


def _pace_proportionally(sizes: Rows, total: int, smoothing: float, rng: np.random.Generator) -> tuple[Rows, Rows]:
    """The owner of each slot, and the slots at which the cells' turns begin and end."""
    # The random offset decides which cells are rounded down, so that it is not always the last that loses a row.
    rows = int(sizes.sum())
    starts = np.concatenate([[0], (np.cumsum(sizes) * total + rng.integers(rows)) // rows])
    allowances = np.diff(starts)
    owners = np.repeat(np.arange(len(sizes)), allowances)
    # A turn begins early by the rows that it borrows, so no count changes. Its length depends on what the next turn
    # borrows from it, hence last to first: 2 · borrowed = smoothing · (own slots + borrowed).
    for cell in range(len(sizes) - 1, 0, -1):
        own = starts[cell + 1] - starts[cell]
        borrowed = min(int(smoothing * own / (2 - smoothing)), int(allowances[cell - 1]) // 2)
        starts[cell] -= borrowed
        _blend(owners, cell, starts[cell], borrowed)
    return owners, starts


def _blend(owners: Rows, owner: int, start: int, borrowed: int) -> None:
    """Give `borrowed` of the 2 · `borrowed` slots from `start` to the previous owner, at a share that falls to 0."""
    if borrowed:
        elapsed = np.arange(2 * borrowed + 1)
        given = np.floor(elapsed - elapsed**2 / (4 * borrowed) + 0.5)  # The integral of the share, rounded.
        owners[start : start + 2 * borrowed] = owner - np.diff(given).astype(np.int64)


def _round_to_steps(starts: Rows, offsets: Rows) -> tuple[list[list[int]], list[int]]:
    """The cells of each stage, and the steps at which the stages begin and end.

    A stage begins at the step boundary nearest to its cell's turn, as long as that leaves the previous stage a step
    and this one a step of its turn. A cell with no such step joins the previous stage.
    """
    groups, bounds = [[0]], [0]
    for cell in range(1, len(starts) - 1):
        last_step = int(np.searchsorted(offsets, starts[cell + 1])) - 1
        if starts[cell] in (0, starts[cell + 1]) or last_step <= bounds[-1]:
            groups[-1].append(cell)
            continue
        nearest = int(np.abs(offsets - starts[cell]).argmin())
        groups.append([cell])
        bounds.append(min(max(nearest, bounds[-1] + 1), last_step))
    return groups, [*bounds, len(offsets) - 1]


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
