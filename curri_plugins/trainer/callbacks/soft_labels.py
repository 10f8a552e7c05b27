from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.rollouts.scale import AUTO, check_reward_scale
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import RunConfig, SoftLabelSettings
from curri_plugins.trainer.objective import terms


class SoftLabelCallback(CurriCallback):
    """Train on stored pairs with the loss −p log σ(h) − (1 − p) log σ(−h).

    Args:
        column: Holds p, the probability that `chosen` is the better response.
        reward_scale: Without a column, p = σ(reward_scale · |score_chosen − score_rejected|). `"auto"` is 1 / the
            spread of a prompt's scores.
    """

    def __init__(self, column: str | None = None, reward_scale: float | str = AUTO) -> None:
        super().__init__()
        check_reward_scale(reward_scale)
        if column is not None and reward_scale not in (AUTO, None):
            raise CurriError("reward_scale has no effect on a column of probabilities. Give only one.")
        self._settings = SoftLabelSettings(column, reward_scale or AUTO)

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        terms.check_supported(args, "SoftLabelCallback", "remove the callback", plain=False)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.soft_labels = self._settings
