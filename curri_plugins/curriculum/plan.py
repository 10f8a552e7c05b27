"""A schedule as users read it: a table before the first step, and JSON for `plan.json`."""

from typing import Any

import numpy as np

from curri_plugins.base.text import as_table
from curri_plugins.curriculum.grid import Grid
from curri_plugins.curriculum.schedule import Schedule, Stage
from curri_plugins.plugins.protocols import Cell, Traversal


def describe(grid: Grid, traversal: Traversal, schedule: Schedule | None, pair_scorer: str | None) -> dict[str, Any]:
    """Steps count from 1 here, as in the trainer's logs. With no schedule, there is one stage."""
    complexity, distinguishability = traversal.prompt_complexity, traversal.distinguishability
    visits = np.bincount(schedule.slots, minlength=len(complexity)) if schedule else None
    planned = schedule.stages if schedule else [Stage.of_whole(traversal)]
    cells = [
        {
            "cell": list(cell),
            "stage": stage.number,
            "rows": len(rows := grid.cells[cell]),
            "passes": None if visits is None else float(visits[rows].mean()),
            "prompt_complexity": [float(complexity[rows].min()), float(complexity[rows].max())],
            "distinguishability": [float(distinguishability[rows].min()), float(distinguishability[rows].max())],
        }
        for stage in planned
        for cell in stage.cells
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
    """The cells in training order."""
    table = [("stage", "cell (k,m)", "rows", "steps", "passes", "prompt complexity", "distinguishability")]
    for cell in plan["cells"]:
        stage = plan["stages"][cell["stage"] - 1]
        steps = str(stage["steps"]) if cell["cell"] == stage["cells"][0] else "shared"
        counts = (str(cell["rows"]), steps, "" if cell["passes"] is None else f"{cell['passes']:.2f}")
        spans = (_span(*cell["prompt_complexity"]), _span(*cell["distinguishability"]))
        table.append((str(cell["stage"]), _label(cell["cell"]), *counts, *spans))
    lines = [as_table(table, "right")]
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


def _span(low: float, high: float) -> str:
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"
