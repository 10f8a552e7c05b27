"""Describes a schedule to users: a table and advice before the first step, and JSON for `plan.json`."""

from collections import Counter
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from curri_plugins.base.arrays import Scores
from curri_plugins.base.text import as_table
from curri_plugins.curriculum.grid import Grid
from curri_plugins.curriculum.schedule import Schedule, Stage
from curri_plugins.plugins.protocols import Cell, Traversal

# The rank correlation with prompt length at which a prompt scorer is reported as only measuring length.
_LENGTH_CORRELATION = 0.8
# A cell is reported as tiny if it has less than this fraction of the average cell's rows.
_TINY_CELL_SHARE = 0.2


def describe(grid: Grid, traversal: Traversal, schedule: Schedule | None, pair_scorer: str | None) -> dict[str, Any]:
    """Return the plan as JSON. Steps count from 1, as in the trainer's logs. Without a schedule there is one stage.

    `cells` lists each cell once, with its stage in the first pass over the grid. `stages` lists those of all passes.
    """
    complexity = traversal.prompt_complexity
    distinguishability = traversal.distinguishability
    visits = np.bincount(schedule.slots, minlength=len(complexity)) if schedule else None
    planned = schedule.stages if schedule else [Stage.of_whole(traversal)]
    stage_of = {cell: stage for stage in reversed(planned) for cell in stage.cells}
    cell_rows = {cell: grid.cells[cell] for cell in traversal.cells}
    cells = [
        {
            "cell": list(cell),
            "stage": stage_of[cell].number,
            "rows": len(rows),
            "passes": None if visits is None else float(visits[rows].mean()),
            "prompt_complexity": [float(complexity[rows].min()), float(complexity[rows].max())],
            "distinguishability": [float(distinguishability[rows].min()), float(distinguishability[rows].max())],
        }
        for cell, rows in cell_rows.items()
    ]
    stages = [
        {
            "stage": stage.number,
            "cells": [list(cell) for cell in stage.cells],
            "rows": len(stage.rows),
            "steps": len(stage.steps),
            "first_step": stage.steps.start + 1,
        }
        for stage in planned
    ]
    dropped = {
        "rows": len(grid.dropped),
        "by": pair_scorer,
        "up_to": float(distinguishability[grid.dropped].max(initial=-np.inf)),
    }
    return {
        **({"dropped": dropped} if dropped["rows"] else {}),
        "grid": list(grid.shape),
        "rows": len(traversal.rows) + len(grid.dropped),
        "unseen_rows": 0 if visits is None else int((visits[traversal.rows] == 0).sum()),
        "steps": len(traversal.step_sizes),
        "stages": stages,
        "cells": cells,
        "empty_cells": [list(cell) for cell in grid.empty_cells],
    }


def render(plan: dict[str, Any]) -> str:
    """Format a plan as a table of the cells in training order, with their total steps. Empty columns are left out."""
    steps = Counter[tuple[int, int]]()
    for stage in plan["stages"]:
        steps[tuple(stage["cells"][0])] += stage["steps"]
    table = [
        ("stage", "difficulty (prompt,pair)", "rows", "steps", "passes", "prompt complexity", "distinguishability")
    ]
    for cell in plan["cells"]:
        passes = "" if cell["passes"] is None else f"{cell['passes']:.2f}"
        counts = (str(cell["rows"]), str(steps[tuple(cell["cell"])] or "shared"), passes)
        spans = (format_range(*cell["prompt_complexity"]), format_range(*cell["distinguishability"]))
        table.append((str(cell["stage"]), _format_cell(cell["cell"]), *counts, *spans))
    columns = [column for column in zip(*table, strict=True) if set(column[1:]) - {"", "0"}]
    lines = [as_table(zip(*columns, strict=True), "right")]
    if plan["empty_cells"]:
        lines.append(f"Empty cells, skipped: {' '.join(map(_format_cell, plan['empty_cells']))}")
    if dropped := plan.get("dropped"):
        lines.append(
            f"Dropped: the hardest {dropped['rows']:,} of the {plan['rows']:,} rows, with a {dropped['by']} of up to "
            f"{dropped['up_to']:.4g}. The number of steps is unchanged."
        )
    if plan["unseen_rows"]:
        lines.append(f"{plan['unseen_rows']} of the {plan['rows']} rows are not reached in these steps.")
    return "\n".join(lines)


def grid_warnings(grid: Grid, batch: int, complexity: Scores, lengths: Scores | None) -> list[str]:
    """Return warnings about collapsed axes, tiny cells, and a prompt scorer that only measures length.

    `lengths` holds the prompts' lengths. It is None if the scorer is meant to measure length.
    """
    found = []
    for axis, name in enumerate(("Prompt complexity", "Distinguishability")):
        filled = max(cell[axis] for cell in grid.cells)
        if filled < grid.shape[axis]:
            found.append(
                f"{name} has collapsed to {filled} of its {grid.shape[axis]} bins, since equal scores share a bin. "
                "Use a finer scorer for it, or fewer bins."
            )
    min_rows = max(batch, _TINY_CELL_SHARE * len(complexity) / len(grid.cells))
    tiny = [f"({k},{m}) has {len(rows)}" for (k, m), rows in grid.cells.items() if len(rows) < min_rows]
    if tiny:
        found.append(
            f"Tiny cells, with fewer than {min_rows:.0f} rows: {', '.join(tiny)}. Each gets about one step or less, "
            "or is repeated many times with pacing='equal'. Use fewer bins, or a smaller batch."
        )
    correlation = 0.0 if lengths is None else _rank_correlation(complexity, lengths)
    if abs(correlation) >= _LENGTH_CORRELATION:
        found.append(
            f"Prompt complexity mostly follows the prompts' length (rank correlation {correlation:+.2f}). The scorer "
            "`length` would sort them much the same way, at no cost."
        )
    return found


def corners(grid: Grid) -> list[Cell]:
    """Return the non-empty cell nearest to each corner of the grid, without duplicates."""
    directions = ((-1, -1), (-1, 1), (1, -1), (1, 1))
    nearest = [max(grid.cells, key=lambda cell: dk * cell[0] + dm * cell[1]) for dk, dm in directions]
    return list(dict.fromkeys(nearest))


def format_range(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def _format_cell(cell: Cell) -> str:
    return f"({cell[0]},{cell[1]})"


def _rank_correlation(first: Scores, second: Scores) -> float:
    """Return Spearman's correlation, or 0 if either array is constant."""
    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else 0.0
