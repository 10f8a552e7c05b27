"""Builds the curriculum's plugins from its settings, chooses the scorers for a dataset, and bins their scores."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.base.text import DIFFICULTY_COLUMNS
from curri_plugins.curriculum.grid import Grid, build_grid, build_grid_spreading_ties
from curri_plugins.curriculum.schedule import default_smoothing
from curri_plugins.plugins.registry import catalogue
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.settings import CurriculumSettings, Default, DefaultGrid

# The default number of prompt bins for a selector that follows the rewards.
_DEFAULT_REWARD_BINS = 10
# The values of `selector` that mean the grid, unless `for_run` replaces "auto".
_GRID_SELECTORS = ("auto", "grid")
# Settings that have no effect on a selector that follows the rewards.
_GRID_ONLY_SETTINGS = ("ordering", "pacing", "smoothing", "pair_scorer", "ties", "drop_hardest")


class CurriculumConfig:
    """The curriculum's settings, with their plugins built. `for_run` fills in the defaults that depend on a run."""

    def __init__(self, settings: CurriculumSettings) -> None:
        self.settings = settings
        self.prompt_scorer = resolve("prompt_scorer", settings.prompt_scorer)
        self.pair_scorer = None if settings.pair_scorer == "auto" else resolve("pair_scorer", settings.pair_scorer)
        self.ordering = resolve("ordering", settings.ordering)
        self.selector = _resolve_selector(settings)

    def for_run(self, samples: bool, stored: Mapping[str, Any] | None = None) -> Self:
        """Return a copy with the defaults that suit a run.

        Args:
            samples: Whether the run samples its completions.
            stored: The result of `describe` in the checkpoint that the run resumes from, if any.
        """
        config = copy.copy(self)
        settings = self.settings
        if stored and not stored.get("selector") and settings.selector in _GRID_SELECTORS:
            unset = [name for name in ("pacing", "smoothing", "ties") if not _is_given(settings, name)]
            changed: dict[str, Any] = {name: stored[name] for name in unset if stored[name] != vars(settings)[name]}
            settings = replace(settings, **changed)
        elif settings.selector == "auto" and samples and not self.asks_for_grid:
            settings = replace(settings, selector="learnability")
        config.selector = _resolve_selector(settings)
        if config.follows_rewards:
            if not samples:
                raise CurriError(
                    f"The {config.selector} chooses prompts by the rewards of sampled responses, and this run samples "
                    "none. Add OnlineSamplingCallback, or use selector='grid'."
                )
            bins = settings.grid[0] if _is_given(settings, "grid") else _DEFAULT_REWARD_BINS
            settings = replace(settings, grid=(bins, 1))
            if not _is_given(settings, "prompt_scorer"):
                config.prompt_scorer = resolve("prompt_scorer", "length")
        config.settings = settings
        return config

    @property
    def asks_for_grid(self) -> bool:
        """Whether the user has set something that only the grid has."""
        settings = self.settings
        has_only_pair_axis = settings.grid[0] == 1 < settings.grid[1]
        has_grid_setting = any(_is_given(settings, name) for name in _GRID_ONLY_SETTINGS)
        return settings.selector == "grid" or has_only_pair_axis or has_grid_setting

    @property
    def follows_rewards(self) -> bool:
        return self.selector.traits.follows_rewards

    @property
    def plugins(self) -> list[Plugin]:
        return [plugin for plugin in (self.prompt_scorer, self.pair_scorer, self.ordering, self.selector) if plugin]

    def describe(self) -> dict[str, Any]:
        """Return the settings as a checkpoint stores them. A setting that is None equals one that is absent."""
        described = {name: value for name, value in vars(self.settings).items() if name != "cache_dir"}
        described |= {"pair_scorer": None} | {plugin.kind: plugin.describe() for plugin in self.plugins}
        described |= {"drop_hardest": self.settings.drop_hardest or None, "pacing": None, "smoothing": None}
        if self.settings.selector in _GRID_SELECTORS:
            described |= {"selector": None, **self.selector.options}
        return described

    def choose_prompt_scorer(self, columns: Collection[str]) -> Plugin | None:
        """Return the prompt scorer for a dataset with these columns, or None if prompts need no scores."""
        scorer = self.prompt_scorer
        if self.settings.grid[0] == 1:
            return None
        column = scorer.traits.saved_as if _is_given(self.settings, "prompt_scorer") else DIFFICULTY_COLUMNS[0]
        if scorer.entry and not scorer.options and column in columns:
            ranks.notify(f"Using the dataset's {column} column instead of {scorer.name}.")
            return resolve("prompt_scorer", "column", column=column)
        return scorer

    def choose_pair_scorer(self, columns: Collection[str], of_groups: bool = False) -> Plugin | None:
        """Return the pair scorer for a dataset with these columns, or None if pairs are not scored."""
        if self.settings.grid[1] == 1 and not self.settings.drop_hardest:
            return None
        if self.pair_scorer is not None:
            return self.pair_scorer
        if (column := DIFFICULTY_COLUMNS[1]) in columns:
            ranks.notify(f"Using the dataset's {column} column.")
            return resolve("pair_scorer", "column", column=column)
        if of_groups and "scores" in columns:
            return resolve("pair_scorer", "score_spread", column="scores")
        score_gap = resolve("pair_scorer", "score_gap")
        if set(score_gap.instance.columns) <= set(columns):
            return score_gap
        if self.settings.drop_hardest:
            raise CurriError(
                "drop_hardest needs a pair scorer, and the dataset has no scores. Pass pair_scorer='held_out_margin'."
            )
        others = ", ".join(name for name in catalogue().names("pair_scorer") if not name.startswith("score_"))
        ranks.warn(
            "The dataset has no score_chosen and score_rejected for score_gap, so the curriculum has one axis, "
            f"prompt complexity. To add the second axis, choose a pair_scorer ({others}); or pass "
            f"grid=({self.settings.grid[0]}, 1)."
        )
        return None

    def build_grid(
        self, complexity: Scores, distinguishability: Scores, pair_scorer: Plugin | None, seed: int, round: int | None
    ) -> Grid:
        """Build the grid from the rows that `drop_hardest` keeps. Among equal scores, rows are dropped at random."""
        count = len(distinguishability)
        dropped = min(int(self.settings.drop_hardest * count + 1e-9), count - 1)
        if not dropped:
            if self.settings.drop_hardest:
                ranks.warn(
                    f"drop_hardest={self.settings.drop_hardest} of {count:,} rows is less than one, so none is "
                    "dropped. Raise drop_hardest."
                )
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
        shape = (self.settings.grid[0], self.settings.grid[1] if pair_scorer else 1)
        # For some scorers a score of 0 is not a tie. It then counts as one only if the user has set `ties`.
        has_ties = pair_scorer is not None and (pair_scorer.traits.zero_is_tie or _is_given(self.settings, "ties"))
        if shape[1] > 1 and self.settings.ties == "spread" and has_ties:
            return build_grid_spreading_ties(complexity, distinguishability, shape, stream(seed, round))
        return build_grid(complexity, distinguishability, shape)


def _is_given(settings: CurriculumSettings, name: str) -> bool:
    """Return whether the user has set this setting, rather than left it at its default."""
    value = vars(settings)[name]
    default = vars(CurriculumSettings)[name]
    if isinstance(default, Default | DefaultGrid):
        return not isinstance(value, type(default))
    return value != default


def _resolve_selector(settings: CurriculumSettings) -> Plugin:
    if settings.selector in _GRID_SELECTORS:
        smoothing = default_smoothing(settings.pacing) if settings.smoothing is None else settings.smoothing
        return resolve("selector", "grid", pacing=str(settings.pacing), smoothing=smoothing)
    selector = resolve("selector", settings.selector)
    without_effect = _GRID_ONLY_SETTINGS if selector.traits.follows_rewards else ("pacing", "smoothing")
    for name in without_effect:
        if _is_given(settings, name):
            raise CurriError(f"{name} has no effect under the {selector}. Remove it, or use selector='grid'.")
    return selector
