"""Bins of prompt complexity alone, for following the rewards."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from datasets import ClassLabel, Dataset

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.curriculum.grid import quantile_bins
from curri_plugins.curriculum.plan import span
from curri_plugins.plugins.protocols import Cell

MAX_CATEGORIES = 1000


@dataclass(frozen=True)
class Bins:
    of_row: Rows
    """From 0."""
    names: list[str]

    @classmethod
    def of_scores(cls, complexity: Scores, count: int) -> Self:
        of_row = quantile_bins(complexity, count) - 1
        members = (complexity[of_row == number] for number in range(of_row.max() + 1))
        return cls(of_row, [span(scores.min(), scores.max()) for scores in members])

    @classmethod
    def of_categories(cls, dataset: Dataset, column: str) -> Self | None:
        """One for each. None if the column holds numbers, be it as text."""
        feature = dataset.features[column]
        if not isinstance(feature, ClassLabel) and feature.dtype not in ("string", "large_string", "bool"):
            return None
        values = dataset.select_columns(column).with_format("arrow")[:][column].combine_chunks()
        encoded = values.cast("string").fill_null("").dictionary_encode()
        names = encoded.dictionary.to_pylist()
        labels = feature.names if isinstance(feature, ClassLabel) else None
        if not labels and all(map(_is_number, filter(None, names))):
            return None
        if len(names) > MAX_CATEGORIES:
            raise CurriError(
                f"The column {column!r} has {len(names):,} different values, and at most {MAX_CATEGORIES:,} can be "
                "categories. Name a coarser column, or one of numbers."
            )
        keys, places = np.unique([int(name or -1) for name in names] if labels else names, return_inverse=True)
        in_order = [dict(enumerate(labels)).get(key, "") for key in keys.tolist()] if labels else keys.tolist()
        return cls(places[encoded.indices.to_numpy()], in_order)

    def cells(self, rows: Rows) -> dict[Cell, Rows]:
        """Of those `rows`, which are ascending."""
        numbers, sizes = np.unique(self.of_row[rows], return_counts=True)
        members = np.split(rows[np.argsort(self.of_row[rows], kind="stable")], np.cumsum(sizes)[:-1])
        return {(int(number) + 1, 1): some for number, some in zip(numbers, members, strict=True)}


def _is_number(text: str) -> bool:
    try:
        return as_score(text, "") is not None
    except CurriError:
        return False
