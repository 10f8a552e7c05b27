"""Array types that describe a dataset, and fast selection of its rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
# Row indices into a dataset.
Rows = NDArray[np.int64]


def take(dataset: Any, rows: Sequence[int], keep_in_memory: bool = False) -> Any:
    """Return the given rows as a dataset with its own Arrow table.

    The rows are copied in Arrow, because Python would decode every token and message.
    """
    selected = dataset.with_format("arrow").select(rows, keep_in_memory=True)
    taken = selected.flatten_indices(keep_in_memory=keep_in_memory)
    return taken.with_format(dataset.format["type"], **dataset.format["format_kwargs"])
