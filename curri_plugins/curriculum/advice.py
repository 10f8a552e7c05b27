"""What is worth knowing about a grid before paying for a run."""

import numpy as np
from scipy.stats import spearmanr

from curri_plugins.base.arrays import Scores
from curri_plugins.curriculum.grid import Grid
from curri_plugins.plugins.protocols import Cell

_FOLLOWS = 0.8  # Rank correlation.
_TINY = 0.2  # Of an even share of the rows.


def warnings_about(grid: Grid, batch: int, complexity: Scores, lengths: Scores | None) -> list[str]:
    """`lengths` are the prompts', or None where complexity is meant to be length."""
    found = []
    for axis, name in enumerate(("Prompt complexity", "Distinguishability")):
        if (filled := max(cell[axis] for cell in grid.cells)) < grid.shape[axis]:
            found.append(
                f"{name} has collapsed to {filled} of its {grid.shape[axis]} bins, since equal scores share a bin. "
                "Use a finer scorer for it, or fewer bins."
            )
    least = max(batch, _TINY * len(complexity) / len(grid.cells))
    if tiny := [f"({k},{m}) has {len(rows)}" for (k, m), rows in grid.cells.items() if len(rows) < least]:
        found.append(
            f"Tiny cells, with fewer than {least:.0f} rows: {', '.join(tiny)}. Each gets hardly a step, or under equal "
            "pacing is repeated many times. Use fewer bins, or a smaller batch."
        )
    if lengths is not None and abs(correlation := rank_correlation(complexity, lengths)) >= _FOLLOWS:
        found.append(
            f"Prompt complexity merely follows the prompts' length (rank correlation {correlation:+.2f}). "
            "The scorer `length` would sort them much the same way, at no cost."
        )
    return found


def rank_correlation(first: Scores, second: Scores) -> float:
    """Spearman's; 0 if either is constant."""
    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else 0.0


def corners(grid: Grid) -> list[Cell]:
    """The non-empty cell nearest to each corner."""
    directions = ((-1, -1), (-1, 1), (1, -1), (1, 1))
    return list(dict.fromkeys(max(grid.cells, key=lambda c: dk * c[0] + dm * c[1]) for dk, dm in directions))
