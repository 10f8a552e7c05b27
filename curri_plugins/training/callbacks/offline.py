from typing import Any

from curri_plugins.base.checks import takes
from curri_plugins.plugins.resolve import resolve
from curri_plugins.sampling.rounds import OfflineConfig
from curri_plugins.settings import OfflineSamplingSettings
from curri_plugins.training.callbacks.sampling import SamplingCallback


class OfflineSamplingCallback(SamplingCallback):
    """For each pass, draw a new pair from each prompt's stored responses. It needs no judge and samples no text."""

    @takes(OfflineSamplingSettings, options='of the picker, as in `OfflineSamplingCallback("mix_r", weigh_loss=False)`')
    def __init__(self, settings: OfflineSamplingSettings, **options: Any) -> None:
        picker = resolve("pair_picker", settings.picker, **options)
        super().__init__(picker, settings)
        self._config = OfflineConfig(picker, settings.labels, self._reward_scale)
