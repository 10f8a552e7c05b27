from typing import Any

from curri_plugins.base.declarations import takes
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.plugins.resolve import resolve
from curri_plugins.settings import ListwiseSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.callbacks.groups import check_takes_groups
from curri_plugins.training.config import GroupConfig, RunConfig


class ListwiseCallback(CurriCallback):
    """Train on each prompt's whole ranked list, with the loss of LiPO-λ (arXiv 2402.01878)."""

    @takes(ListwiseSettings)
    def __init__(self, settings: ListwiseSettings) -> None:
        super().__init__()
        loss = resolve("loss", "lipo", reward_scale=settings.reward_scale)
        self._config = GroupConfig(loss, MAX_RESPONSES, is_listwise=True)

    def check_trainer(self, trainer: Any) -> None:
        check_takes_groups("ListwiseCallback", trainer)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.groups = self._config
