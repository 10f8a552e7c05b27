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


def describe(grid: Grid, traversal: Traversal, schedule: Schedule | None, pair_scorer: str | None) -> dict[str, Any]:
    """Steps count from 1 here, as in the trainer's logs. With no schedule, there is one stage.

    The cells come once, with their stage in the first traversal. The stages are those of every traversal.
    """
    complexity, distinguishability = traversal.prompt_complexity, traversal.distinguishability
    visits = np.bincount(schedule.slots, minlength=len(complexity)) if schedule else None
    planned = schedule.stages if schedule else [Stage.of_whole(traversal)]
    stage_of = {cell: stage for stage in reversed(planned) for cell in stage.cells}
    cells = [
        {
            "cell": list(cell),
            "stage": stage_of[cell].number,
            "rows": len(rows := grid.cells[cell]),
            "passes": None if visits is None else float(visits[rows].mean()),
            "prompt_complexity": [float(complexity[rows].min()), float(complexity[rows].max())],
            "distinguishability": [float(distinguishability[rows].min()), float(distinguishability[rows].max())],
        }
        for cell in traversal.cells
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
    """The cells in training order, with their steps in all traversals. A column that says nothing is left out."""
    steps = Counter[tuple[int, int]]()
    for stage in plan["stages"]:
        steps[tuple(stage["cells"][0])] += stage["steps"]
    table = [("stage", "cell (k,m)", "rows", "steps", "passes", "prompt complexity", "distinguishability")]
    for cell in plan["cells"]:
        passes = "" if cell["passes"] is None else f"{cell['passes']:.2f}"
        counts = (str(cell["rows"]), str(steps[tuple(cell["cell"])] or "shared"), passes)
        spans = (span(*cell["prompt_complexity"]), span(*cell["distinguishability"]))
        table.append((str(cell["stage"]), _label(cell["cell"]), *counts, *spans))
    columns = [column for column in zip(*table, strict=True) if set(column[1:]) - {"", "0"}]
    lines = [as_table(zip(*columns, strict=True), "right")]
    if plan["empty_cells"]:
        lines.append(f"Empty cells, skipped: {' '.join(map(_label, plan['empty_cells']))}")
    if dropped := plan.get("dropped"):
        lines.append(
            f"Dropped: the hardest {dropped['rows']:,} of the {plan['rows']:,} rows, with a {dropped['by']} of up to "
            f"{dropped['up_to']:.4g}. The others take their steps."
        )
    if plan["unseen_rows"]:
        lines.append(f"{plan['unseen_rows']} of the {plan['rows']} rows are not reached in these steps.")
    return "\n".join(lines)


def _label(cell: Cell) -> str:
    return f"({cell[0]},{cell[1]})"


def span(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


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
