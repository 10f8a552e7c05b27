from typing import Any

from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class CommandCallback(CurriCallback):
    """Passes on the settings that only `curri train` has, as fields of `RunConfig`. It is not public."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings

    def configure(self, config: RunConfig) -> None:
        vars(config).update(self._settings)
