"""The K × M grid of 2D-Curri-DPO (arXiv 2504.07856), and the orderings that traverse it."""

from dataclasses import dataclass, field

import numpy as np

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.seeds import stream
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Cell, Ordering
from curri_plugins.plugins.resolve import Spec, resolve


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int]
    """The bins asked for. Tied scores may fill fewer."""
    cells: dict[Cell, Rows]
    """The row numbers in each non-empty cell."""
    dropped: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows that are in no cell, the hardest first."""

    def of_rows(self, rows: Rows) -> "Grid":
        """With each row's number replaced by its entry in `rows`."""
        return Grid(self.shape, {cell: rows[members] for cell, members in self.cells.items()}, rows[self.dropped])

    @property
    def empty_cells(self) -> list[Cell]:
        every = ((k + 1, m + 1) for k, m in np.ndindex(*self.shape))
        return [cell for cell in every if cell not in self.cells]


def quantile_bins(difficulty: Scores, bins: int) -> Rows:
    """Each row's bin, from 1 for the easiest. Equal values share a bin, and no bin number is skipped.

    A group of equal values at sorted positions a to b − 1 of n goes where its middle falls: bins · (a + b) / 2n.
    """
    _, group_of_row, sizes = np.unique(difficulty, return_inverse=True, return_counts=True)
    ends = np.cumsum(sizes)
    bin_of_group = bins * (2 * ends - sizes) // (2 * len(difficulty))
    # A hole in the numbering would change the diagonals that `sum_pd` and `sum_pc` walk.
    renumbered = np.cumsum(np.diff(bin_of_group, prepend=-1) > 0, dtype=np.int64)
    return renumbered[group_of_row]


def build_grid(prompt_complexity: Scores, distinguishability: Scores, shape: tuple[int, int]) -> Grid:
    k = quantile_bins(prompt_complexity, shape[0])
    m = quantile_bins(-distinguishability, shape[1])
    code = k * (shape[1] + 1) + m
    by_cell = np.argsort(code, kind="stable")
    members = np.split(by_cell, np.flatnonzero(np.diff(code[by_cell])) + 1)
    return Grid(shape, {(int(k[rows[0]]), int(m[rows[0]])): rows for rows in members})


def build_grid_spreading_ties(
    prompt_complexity: Scores, distinguishability: Scores, shape: tuple[int, int], rng: np.random.Generator
) -> Grid:
    """The grid of the pairs that hold a preference, with the ties dealt to its cells in proportion to their size."""
    tied, clear = np.flatnonzero(distinguishability == 0), np.flatnonzero(distinguishability != 0)
    if not len(clear):
        return build_grid(prompt_complexity, distinguishability, shape)
    cells = build_grid(prompt_complexity[clear], distinguishability[clear], shape).cells
    ends = np.cumsum([len(rows) for rows in cells.values()]) * len(tied) // len(clear)
    shares = dict(zip(cells, np.split(rng.permutation(tied), ends[:-1]), strict=True))
    return Grid(shape, {cell: np.sort(np.concatenate([clear[rows], shares[cell]])) for cell, rows in cells.items()})


def pc_first() -> Ordering:
    """All the simplest prompts, from clear pairs to close ones; then the next prompts."""
    return lambda cells: sorted(cells)


def pd_first() -> Ordering:
    """All the clearest pairs, from simple prompts to complex ones; then the next pairs."""
    return lambda cells: sorted(cells, key=lambda cell: (cell[1], cell[0]))


def sum_pc() -> Ordering:
    """By k + m; on a diagonal, simpler prompts first."""
    return lambda cells: sorted(cells, key=lambda cell: (sum(cell), cell[0]))


def sum_pd() -> Ordering:
    """By k + m; on a diagonal, clearer pairs first."""
    return lambda cells: sorted(cells, key=lambda cell: (sum(cell), cell[1]))


def reverse(of: Spec = "sum_pd") -> Ordering:
    """Another ordering backwards: hard to easy."""
    forwards = resolve("ordering", of)

    def backwards(cells: list[Cell], seed: int = 0) -> list[Cell]:
        return calls.order(forwards, cells, seed)[::-1]

    return backwards


def random(seed: int | None = None) -> Ordering:
    """The cells shuffled, by the run's seed unless one is given."""
    own_seed = seed

    def shuffled(cells: list[Cell], seed: int = 0) -> list[Cell]:
        positions = stream("ordering", seed if own_seed is None else own_seed).permutation(len(cells))
        return [sorted(cells)[position] for position in positions]

    return shuffled
