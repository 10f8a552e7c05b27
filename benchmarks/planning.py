"""From score columns to the order of an epoch, as `CurriculumCallback` does it."""

import resource
from typing import Any

import numpy as np
from datasets import Dataset

from benchmarks.workload import Workload, timed
from curri_plugins.curriculum import plan
from curri_plugins.curriculum.grid import build_grid
from curri_plugins.curriculum.scoring import Scoring, ScoringServices
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Traversal
from curri_plugins.plugins.resolve import resolve
from curri_plugins.training.timeline import Timeline


def schedule(workload: Workload, rows: int) -> dict[str, Any]:
    """Three epochs at a global batch of 64, with score gaps as tied as real ones."""
    rng = np.random.default_rng(0)
    scores = {f"score_{side}": rng.integers(2, 21, rows) / 2 for side in ("chosen", "rejected")}
    dataset = Dataset.from_dict({"complexity": rng.random(rows), **scores})
    scorers = resolve("prompt_scorer", "column", column="complexity"), resolve("pair_scorer", "score_gap")
    scoring = Scoring(ScoringServices(NotImplementedError, NotImplementedError, 0), None)  # No model is asked for.

    def work(dataset: Dataset) -> list[int]:
        complexity, gaps = (scoring.score(scorer, dataset) for scorer in scorers)
        grid = build_grid(complexity, gaps, (3, 3))
        cells = {cell: grid.cells[cell] for cell in calls.order(resolve("ordering", "sum_pd"), list(grid.cells), 0)}
        timeline = Timeline(3 * -(-len(dataset) // 64), len(dataset), 64, 8)
        sizes = timeline.step_sizes(range(timeline.max_steps))
        traversal = Traversal(cells, complexity, gaps, 1, sizes, timeline.epoch_steps, 0)
        built = resolve("selector", "grid").instance.plan(traversal)
        plan.describe(grid, traversal, built, "score_gap")
        return np.concatenate([built.rows_at(step, 8) for step in timeline.span(0)]).tolist()

    work(dataset.select(range(1000)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, _ = timed(lambda: work(dataset))
    return {
        "seconds": seconds,
        "work": rows,
        "added_gb": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20,
    }
