from typing import Any

from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import RunConfig


class HeldOutCallback(CurriCallback):
    """Has the run keep the rows that `curri train` set aside, for `curri evaluate`. It is not public."""

    def __init__(self, rows: Any) -> None:
        super().__init__()
        self._rows = rows

    def configure(self, config: RunConfig) -> None:
        config.held_out = self._rows
