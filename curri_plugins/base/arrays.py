"""The two kinds of array that describe a dataset, and taking its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
Rows = NDArray[np.int64]
"""Places in it."""


def take(dataset: Any, rows: Sequence[int], keep_in_memory: bool = False) -> Any:
    """As a table of their own. They are copied in Arrow, where Python would decode every token and message."""
    selected = dataset.with_format("arrow").select(rows, keep_in_memory=True)
    taken = selected.flatten_indices(keep_in_memory=keep_in_memory)
    return taken.with_format(dataset.format["type"], **dataset.format["format_kwargs"])
