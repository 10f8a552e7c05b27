from typing import Any

from curri_plugins.limits import MOST_RESPONSES
from curri_plugins.plugins.resolve import resolve
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.callbacks.groups import check_takes_groups
from curri_plugins.trainer.config import GroupSettings, RunConfig


class ListwiseCallback(CurriCallback):
    """Train on each prompt's whole ranked list, with the loss of LiPO-λ (arXiv 2402.01878).

    Args:
        reward_scale: A response's label is the mean, over its list, of σ(reward_scale · its lead in score).
    """

    def __init__(self, reward_scale: float | str = "auto") -> None:
        super().__init__()
        loss = resolve("loss", "lipo", reward_scale=reward_scale)
        self._settings = GroupSettings(loss, MOST_RESPONSES, is_listwise=True)

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        check_takes_groups("ListwiseCallback", args, self._trainer)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.groups = self._settings
