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
    """The rows of a dataset, binned by prompt complexity (k) and by the distinguishability of their pairs (m)."""

    shape: tuple[int, int]
    """The requested number of bins on each axis. Tied scores may fill fewer."""
    cells: dict[Cell, Rows]
    """The row numbers in each non-empty cell."""
    dropped: Rows = field(default_factory=lambda: np.zeros(0, np.int64))
    """The rows that `drop_hardest` left out, hardest first."""

    def of_rows(self, rows: Rows) -> "Grid":
        """Return the same grid with each row number n replaced by `rows[n]`."""
        return Grid(self.shape, {cell: rows[members] for cell, members in self.cells.items()}, rows[self.dropped])

    @property
    def empty_cells(self) -> list[Cell]:
        every = ((k + 1, m + 1) for k, m in np.ndindex(*self.shape))
        return [cell for cell in every if cell not in self.cells]


def quantile_bins(difficulty: Scores, bins: int) -> Rows:
    """Return each row's bin, from 1 for the easiest. Equal values share a bin, and no bin number is skipped.

    Equal values at sorted positions a to b − 1, out of n, go to the bin of their midpoint: bins · (a + b) / 2n.
    """
    _, group_of_row, sizes = np.unique(difficulty, return_inverse=True, return_counts=True)
    ends = np.cumsum(sizes)
    bin_of_group = bins * (2 * ends - sizes) // (2 * len(difficulty))
    # A hole in the numbering would change the diagonals that `sum_pd` and `sum_pc` walk.
    renumbered = np.cumsum(np.diff(bin_of_group, prepend=-1) > 0, dtype=np.int64)
    return renumbered[group_of_row]


def build_grid(prompt_complexity: Scores, distinguishability: Scores, shape: tuple[int, int]) -> Grid:
    """Bin the rows by quantiles on both axes. Cell (1, 1) has the simplest prompts and the clearest pairs."""
    k = quantile_bins(prompt_complexity, shape[0])
    m = quantile_bins(-distinguishability, shape[1])
    code = k * (shape[1] + 1) + m
    by_cell = np.argsort(code, kind="stable")
    members = np.split(by_cell, np.flatnonzero(np.diff(code[by_cell])) + 1)
    return Grid(shape, {(int(k[rows[0]]), int(m[rows[0]])): rows for rows in members})


def build_grid_spreading_ties(
    prompt_complexity: Scores, distinguishability: Scores, shape: tuple[int, int], rng: np.random.Generator
) -> Grid:
    """Build the grid from the untied pairs, then spread the tied pairs over its cells in proportion to their size."""
    tied = np.flatnonzero(distinguishability == 0)
    clear = np.flatnonzero(distinguishability != 0)
    if not len(clear):
        return build_grid(prompt_complexity, distinguishability, shape)
    cells = build_grid(prompt_complexity[clear], distinguishability[clear], shape).cells
    ends = np.cumsum([len(rows) for rows in cells.values()]) * len(tied) // len(clear)
    shares = dict(zip(cells, np.split(rng.permutation(tied), ends[:-1]), strict=True))
    return Grid(shape, {cell: np.sort(np.concatenate([clear[rows], shares[cell]])) for cell, rows in cells.items()})


def pc_first() -> Ordering:
    """Build the ordering that goes by prompt complexity first, and within each bin from clear pairs to close ones."""
    return lambda cells: sorted(cells)


def pd_first() -> Ordering:
    """Build the ordering that goes from clear pairs to close ones first, and within each bin by prompt complexity."""
    return lambda cells: sorted(cells, key=lambda cell: (cell[1], cell[0]))


def sum_pc() -> Ordering:
    """Build the ordering that goes by k + m, with simpler prompts first within a diagonal."""
    return lambda cells: sorted(cells, key=lambda cell: (sum(cell), cell[0]))


def sum_pd() -> Ordering:
    """Build the ordering that goes by k + m, with clearer pairs first within a diagonal."""
    return lambda cells: sorted(cells, key=lambda cell: (sum(cell), cell[1]))


def reverse(of: Spec = "sum_pd") -> Ordering:
    """Build an ordering that runs another one backwards, from hard to easy.

    Args:
        of: The ordering to reverse.

    Example:
        ```python
        CurriculumCallback(ordering={"name": "reverse", "of": "pc_first"})
        ```
    """
    forwards = resolve("ordering", of)

    def backwards(cells: list[Cell], seed: int = 0) -> list[Cell]:
        return calls.order(forwards, cells, seed)[::-1]

    return backwards


def random(seed: int | None = None) -> Ordering:
    """Build an ordering that shuffles the cells.

    Args:
        seed: The seed of the shuffle. By default, the run's seed.

    Example:
        ```python
        CurriculumCallback(ordering={"name": "random", "seed": 1})
        ```
    """
    own_seed = seed

    def shuffled(cells: list[Cell], seed: int = 0) -> list[Cell]:
        positions = stream("ordering", seed if own_seed is None else own_seed).permutation(len(cells))
        return [sorted(cells)[position] for position in positions]

    return shuffled
