"""Finds the rows of a dataset that list the same prompt."""

import numpy as np
from datasets import Dataset

from curri_plugins.base.arrays import Rows
from curri_plugins.base.seeds import derive_seed
from curri_plugins.base.text import IMAGE_COLUMNS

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
