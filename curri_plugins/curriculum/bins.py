"""Groups the prompts of a run that samples: into bins of complexity, and into copies of one prompt."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from datasets import ClassLabel, Dataset

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.seeds import derive_seed
from curri_plugins.base.text import IMAGE_COLUMNS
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


# Rows that are decoded at once, to bound memory.
ROWS_PER_READ = 4096
_ID_COLUMNS = {"id", "idx", "index", "uid", "uuid", "__index_level_0__"}


def find_first_copies(dataset: Dataset, bins: Rows | None = None, whole_rows: bool = False) -> Rows | None:
    """Finds, for each row, the first row with the same prompt and the same columns for reward functions to read.

    Only a column that is named like an id may differ between copies. Rows with images are never copies, because
    comparing them would mean reading every image before the first step.

    Args:
        dataset: The rows to compare.
        bins: Each row's bin. Rows in different bins are not copies.
        whole_rows: Whether copies must agree in every column, because the prompt is built from the whole row.

    Returns:
        A row number for each row, or None if no prompt is listed twice.
    """
    columns = dataset.column_names
    if IMAGE_COLUMNS.intersection(columns):
        return None
    has_transform = dataset.format["type"] == "custom"
    if "prompt" in columns and not (whole_rows or has_transform):
        columns = [name for name in columns if name.lower() not in _ID_COLUMNS]
    batches = dataset.with_format("arrow").select_columns(columns).iter(ROWS_PER_READ)
    hashes = np.fromiter((derive_seed(row) for batch in batches for row in batch.to_pylist()), np.uint64)
    if bins is not None:
        hashes += bins.astype(np.uint64)
    _, firsts, prompt_of_row = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[prompt_of_row] if len(firsts) < len(dataset) else None
