from typing import Any

from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class HeldOutCallback(CurriCallback):
    """Has the run keep the rows that `curri train` set aside, for `curri evaluate`. It is not public."""

    def __init__(self, rows: Any, test_size: float | None) -> None:
        super().__init__()
        self._rows, self._test_size = rows, test_size

    def configure(self, config: RunConfig) -> None:
        config.held_out, config.test_size = self._rows, self._test_size
