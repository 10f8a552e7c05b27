"""What the callback that samples responses shares with the one that picks stored ones."""

from typing import Any

from curri_plugins.errors import CurriError, check_choice, check_count
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.rollouts.groups import LABELS
from curri_plugins.rollouts.rounds import SamplingSettings
from curri_plugins.rollouts.scale import AUTO, check_reward_scale
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import RunConfig
from curri_plugins.trainer.objective import terms
from curri_plugins.trainer.reference import finding


class SamplingCallback(CurriCallback):
    _settings: SamplingSettings

    def __init__(
        self, sampler: Plugin, labels: str, reward_scale: float | str | None, resample_every: str | int, ref_model: Any
    ) -> None:
        super().__init__(ref_model)
        check_choice("labels", labels, LABELS)
        if isinstance(resample_every, str):
            check_choice("resample_every", resample_every, ("epoch", "step"))
        else:
            check_count("resample_every", resample_every)
        self._label_options: dict[str, Any] = {} if labels == "soft" else {"labels": labels}
        check_reward_scale(reward_scale)
        self._reward_scale: float | str = sampler.trait("reward_margin") or AUTO
        if reward_scale and reward_scale != AUTO:
            if labels == "hard" and not sampler.trait("reads_reward_scale"):
                raise CurriError("reward_scale has no effect on labels='hard'. Remove it, or choose other labels.")
            self._label_options["reward_scale"] = self._reward_scale = reward_scale
        self._resample_every = 1 if resample_every == "epoch" else resample_every

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super().prepare(args, model)
        finding.check_not_synced(type(self).__name__, args)
        finding.check_nothing_precomputed(type(self).__name__, args)
        if self._settings.labels == "soft":
            terms.check_supported(args, "labels='soft'", "labels='sampled'", plain=False)
        if self._settings.weighs_loss:
            terms.check_supported(args, "weigh_loss=True", "weigh_loss=False", plain=True)

    def configure(self, config: RunConfig) -> None:
        self._claim_labels(config)
        config.sampling, config.resample_every = self._settings, self._resample_every
        config.label_options = self._label_options
        config.reference_users += [type(self).__name__] * self._settings.uses_reference
