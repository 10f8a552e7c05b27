"""Groups the prompts of an online run into bins of complexity, and finds the copies of each prompt."""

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
from curri_plugins.curriculum.plan import format_range
from curri_plugins.plugins.protocols import Cell

# Upper bound on the number of distinct values in a column of categories.
_MAX_CATEGORIES = 1000
# The number of rows that are decoded at once, to bound memory.
ROWS_PER_READ = 4096
# Columns that may differ between copies of a prompt.
_ID_COLUMNS = {"id", "idx", "index", "uid", "uuid", "__index_level_0__"}


@dataclass(frozen=True)
class Bins:
    """The bin of each row, and a name for each bin."""

    of_row: Rows
    """Each row's bin, counted from 0."""
    names: list[str]

    @classmethod
    def of_scores(cls, complexity: Scores, count: int) -> Self:
        """Make up to `count` quantile bins, each named by its range of scores."""
        of_row = quantile_bins(complexity, count) - 1
        members = (complexity[of_row == number] for number in range(of_row.max() + 1))
        return cls(of_row, [format_range(scores.min(), scores.max()) for scores in members])

    @classmethod
    def of_categories(cls, dataset: Dataset, column: str) -> Self | None:
        """Make one bin for each value in `column`. Return None if it holds numbers, even as text."""
        feature = dataset.features[column]
        if not isinstance(feature, ClassLabel) and feature.dtype not in ("string", "large_string", "bool"):
            return None
        values = dataset.select_columns(column).with_format("arrow")[:][column].combine_chunks()
        encoded = values.cast("string").fill_null("").dictionary_encode()
        names = encoded.dictionary.to_pylist()
        labels = feature.names if isinstance(feature, ClassLabel) else None
        if not labels and all(map(_is_number, filter(None, names))):
            return None
        if len(names) > _MAX_CATEGORIES:
            raise CurriError(
                f"The column {column!r} has {len(names):,} different values, and at most {_MAX_CATEGORIES:,} can be "
                "categories. Name a column with fewer categories, or a numeric one."
            )
        if labels:
            label_ids, bin_of_value = np.unique([int(name or -1) for name in names], return_inverse=True)
            label_names = dict(enumerate(labels))
            bin_names = [label_names.get(label_id, "") for label_id in label_ids.tolist()]
        else:
            sorted_names, bin_of_value = np.unique(names, return_inverse=True)
            bin_names = sorted_names.tolist()
        return cls(bin_of_value[encoded.indices.to_numpy()], bin_names)

    def cells(self, rows: Rows) -> dict[Cell, Rows]:
        """Split `rows`, which must be in ascending order, into one grid cell for each bin."""
        numbers, sizes = np.unique(self.of_row[rows], return_counts=True)
        members = np.split(rows[np.argsort(self.of_row[rows], kind="stable")], np.cumsum(sizes)[:-1])
        return {(int(number) + 1, 1): bin_rows for number, bin_rows in zip(numbers, members, strict=True)}


def find_first_copies(dataset: Dataset, bins: Rows | None = None, whole_rows: bool = False) -> Rows | None:
    """Find, for each row, the first row with the same prompt and the same columns for reward functions to read.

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


def _is_number(text: str) -> bool:
    try:
        return as_score(text, "") is not None
    except CurriError:
        return False
