"""What the callback that samples responses shares with the one that picks stored ones."""

from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.rounds import SamplingConfig
from curri_plugins.sampling.scale import AUTO
from curri_plugins.settings import OfflineSamplingSettings, OnlineSamplingSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig
from curri_plugins.training.objective import terms
from curri_plugins.training.reference import finding


class SamplingCallback(CurriCallback):
    _config: SamplingConfig

    def __init__(self, sampler: Plugin, settings: OnlineSamplingSettings | OfflineSamplingSettings) -> None:
        super().__init__(settings.ref_model)
        labels, reward_scale, resample_every = settings.labels, settings.reward_scale, settings.resample_every
        self._label_options: dict[str, Any] = {} if labels == "soft" else {"labels": labels}
        self._reward_scale: float | str = sampler.traits.reward_margin or AUTO
        if reward_scale and reward_scale != AUTO:
            if labels == "hard" and not sampler.traits.reads_reward_scale:
                raise CurriError("reward_scale has no effect on labels='hard'. Remove it, or choose other labels.")
            self._label_options["reward_scale"] = self._reward_scale = reward_scale
        self._resample_every = 1 if resample_every == "epoch" else resample_every

    def prepare(self, args: Any, model: Any) -> None:
        super().prepare(args, model)
        finding.check_not_synced(type(self).__name__, args)
        finding.check_nothing_precomputed(type(self).__name__, args)
        if self._config.labels == "soft":
            terms.check_supported(args, "labels='soft'", "labels='sampled'", plain=False)
        if self._config.weighs_loss:
            terms.check_supported(args, "weigh_loss=True", "weigh_loss=False", plain=True)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.sampling, config.resample_every = self._config, self._resample_every
        config.label_options = self._label_options
        if self._config.uses_reference:
            config.reference_users.append(type(self).__name__)
