from typing import Any

from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.sampling.scale import AUTO
from curri_plugins.settings import SoftLabelSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig
from curri_plugins.training.objective import terms


class SoftLabelCallback(CurriCallback):
    """Train on stored pairs with the loss −p log σ(h) − (1 − p) log σ(−h).

    p comes from a column, or is σ(reward_scale · |score_chosen − score_rejected|).
    """

    @takes(SoftLabelSettings)
    def __init__(self, settings: SoftLabelSettings) -> None:
        super().__init__()
        if settings.column is not None and settings.reward_scale not in (AUTO, None):
            raise CurriError("reward_scale has no effect on a column of probabilities. Give only one.")
        self._settings = SoftLabelSettings(settings.column, settings.reward_scale or AUTO)

    def prepare(self, args: Any, model: Any) -> None:
        terms.check_supported(args, "SoftLabelCallback", "remove the callback", plain=False)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.soft_labels = self._settings
