"""The two kinds of array that describe a dataset."""

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
Rows = NDArray[np.int64]
"""Places in it."""
