"""From the curriculum's settings and a dataset to the scorers of the two axes, and from their scores to the grid."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from curri_plugins import ranks
from curri_plugins.curriculum.grid import Grid, Scores, build_grid, build_grid_spreading_ties
from curri_plugins.curriculum.schedule import PACINGS
from curri_plugins.data.names import DIFFICULTY_COLUMNS
from curri_plugins.errors import CurriError, check_choice, check_count, check_number
from curri_plugins.plugins.registry import catalogue
from curri_plugins.plugins.resolve import Plugin, Spec, resolve
from curri_plugins.seeds import stream


class Default(str):
    """The value of a setting that the user has not given, so that a resumed run may take its checkpoint's."""


# The defaults of every function and command that takes these settings.
PROMPT_SCORER, PAIR_SCORER, ORDERING = "perplexity_spread", "auto", "sum_pd"
GRID, PACING, SMOOTHING, TIES = (3, 3), "proportional", 0.1, Default("spread")


@dataclass(frozen=True)
class CurriculumSettings:
    prompt_scorer: Plugin
    pair_scorer: Plugin | None
    """None for `"auto"`."""
    ordering: Plugin
    grid: tuple[int, int]
    pacing: str
    smoothing: float
    ties: str
    cache_dir: str | os.PathLike[str] | None
    drop_hardest: float
    selector: Plugin

    @classmethod
    def of(
        cls,
        prompt_scorer: Spec = PROMPT_SCORER,
        pair_scorer: Spec = PAIR_SCORER,
        ordering: Spec = ORDERING,
        grid: Sequence[int] = GRID,
        pacing: str = PACING,
        smoothing: float = SMOOTHING,
        ties: str = TIES,
        cache_dir: str | os.PathLike[str] | None = None,
        drop_hardest: float = 0.0,
        selector: Spec = "auto",
    ) -> Self:
        """From the arguments of `CurriculumCallback`."""
        if not isinstance(grid, list | tuple) or len(grid) != 2:
            raise CurriError(f"grid={grid!r} must be two numbers of bins, as in (3, 3).")
        for bins in grid:
            check_count("grid", bins)
            check_number("grid", bins, 1, 100)
        check_choice("pacing", pacing, PACINGS)
        check_number("smoothing", smoothing, 0, 1)
        check_choice("ties", ties, ("last", "spread"))
        check_number("drop_hardest", drop_hardest, 0, 1)
        if drop_hardest == 1:
            raise CurriError("drop_hardest=1 would leave nothing to train on. It is a share, such as 0.2.")
        return cls(
            prompt_scorer=resolve("prompt_scorer", prompt_scorer),
            pair_scorer=None if pair_scorer == "auto" else resolve("pair_scorer", pair_scorer),
            ordering=resolve("ordering", ordering),
            grid=(int(grid[0]), int(grid[1])),
            pacing=pacing,
            smoothing=float(smoothing),
            ties=ties,
            cache_dir=cache_dir,
            drop_hardest=float(drop_hardest),
            selector=_resolve_selector(selector, pacing, float(smoothing)),
        )

    def describe(self) -> dict[str, Any]:
        described = {
            name: value.describe() if isinstance(value, Plugin) else value for name, value in vars(self).items()
        }
        del described["cache_dir"]
        selector = None if self.selector.name == "grid" else described["selector"]
        return described | {"drop_hardest": self.drop_hardest or None, "selector": selector}

    @property
    def plugins(self) -> list[Plugin]:
        return [plugin for plugin in (self.prompt_scorer, self.pair_scorer, self.ordering, self.selector) if plugin]

    def choose_prompt_scorer(self, columns: Collection[str]) -> Plugin | None:
        scorer = self.prompt_scorer
        if self.grid[0] == 1:
            return None
        if scorer.entry and not scorer.options and (column := scorer.trait("saved_as")) in columns:
            ranks.notify(f"Using the dataset's {column} column instead of sampling.")
            return resolve("prompt_scorer", "column", column=column)
        return scorer

    def choose_pair_scorer(self, columns: Collection[str], of_groups: bool = False) -> Plugin | None:
        if self.grid[1] == 1 and not self.drop_hardest:
            return None
        if self.pair_scorer is not None:
            return self.pair_scorer
        if (column := DIFFICULTY_COLUMNS[1]) in columns:
            ranks.notify(f"Using the dataset's {column} column.")
            return resolve("pair_scorer", "column", column=column)
        if of_groups and "scores" in columns:
            return resolve("pair_scorer", "score_spread", column="scores")
        score_gap = resolve("pair_scorer", "score_gap")
        if set(score_gap.trait("columns")) <= set(columns):
            return score_gap
        if self.drop_hardest:
            raise CurriError(
                "drop_hardest needs a pair scorer, and the dataset has no scores. Pass pair_scorer='held_out_margin'."
            )
        others = ", ".join(name for name in catalogue().names("pair_scorer") if not name.startswith("score_"))
        ranks.warn(
            "The dataset has no score_chosen and score_rejected for score_gap, so the curriculum has one axis, prompt "
            f"complexity. For the second, choose a pair_scorer ({others}); or pass grid=({self.grid[0]}, 1)."
        )
        return None

    def build_grid(
        self, complexity: Scores, distinguishability: Scores, pair_scorer: Plugin | None, seed: int, round: int | None
    ) -> Grid:
        """Of the rows that `drop_hardest` leaves. Chance decides among equal scores."""
        count = len(distinguishability)
        dropped = min(int(self.drop_hardest * count + 1e-9), count - 1)
        if not dropped:
            if self.drop_hardest:
                ranks.warn(f"drop_hardest={self.drop_hardest} of {count:,} rows is less than one, so none is dropped.")
            return self._bin(complexity, distinguishability, pair_scorer, seed, round)
        hardest_first = np.lexsort((stream(seed, "drop", round).random(count), distinguishability))
        if len(np.unique(distinguishability)) == 1:
            ranks.warn(
                f"The {pair_scorer} scores all rows alike, so drop_hardest drops at random. Try held_out_margin."
            )
        kept = np.sort(hardest_first[dropped:])
        grid = self._bin(complexity[kept], distinguishability[kept], pair_scorer, seed, round)
        return Grid(grid.shape, {cell: kept[rows] for cell, rows in grid.cells.items()}, hardest_first[:dropped])

    def _bin(
        self, complexity: Scores, distinguishability: Scores, pair_scorer: Plugin | None, seed: int, round: int | None
    ) -> Grid:
        shape = (self.grid[0], self.grid[1] if pair_scorer else 1)
        # A scorer's 0 need not be a tie, unless the user says so.
        has_ties = pair_scorer and (pair_scorer.trait("zero_is_tie", True) or not isinstance(self.ties, Default))
        if shape[1] > 1 and self.ties == "spread" and has_ties:
            return build_grid_spreading_ties(complexity, distinguishability, shape, stream(seed, round))
        return build_grid(complexity, distinguishability, shape)


def _resolve_selector(selector: Spec, pacing: str, smoothing: float) -> Plugin:
    if selector in ("auto", "grid"):
        return resolve("selector", "grid", pacing=pacing, smoothing=smoothing)
    if (pacing, smoothing) != (PACING, SMOOTHING):
        raise CurriError("pacing and smoothing are options of the selector 'grid'. Remove them, or the selector.")
    return resolve("selector", selector)
