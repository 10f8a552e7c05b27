"""Paths through the grid: the four of 2D-Curri-DPO (arXiv 2504.07856), and two controls."""

from curri_plugins.base.seeds import stream
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Cell, Ordering
from curri_plugins.plugins.resolve import Spec, resolve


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
