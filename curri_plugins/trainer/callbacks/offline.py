from typing import Any

from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.rollouts.picking import OfflineSettings
from curri_plugins.trainer.callbacks.sampling import SamplingCallback


class OfflineSamplingCallback(SamplingCallback):
    """For each pass, draw a new pair from each prompt's stored responses. It needs no judge and samples no text.

    Args:
        picker: `"mix_p"`, `"mix_r"`, `"uniform"`, `"best_worst"`, or another plugin.
        labels: As in `OnlineSamplingCallback`, from the stored scores.
        reward_scale: `"auto"` is the picker's `reward_margin` if it was given one, or else 1 / the spread of a
            prompt's rewards.
        resample_every: `"epoch"`, a number of epochs, or `"step"`.
        ref_model: Not needed. If given, it must be the trainer's.
        **options: Of the picker, as in `OfflineSamplingCallback("mix_r", weigh_loss=False)`.
    """

    def __init__(
        self,
        picker: Spec = "mix_p",
        labels: str = "soft",
        reward_scale: float | str = "auto",
        resample_every: str | int = "epoch",
        ref_model: Any = None,
        **options: Any,
    ) -> None:
        plugin = resolve("pair_picker", picker, **options)
        super().__init__(plugin, labels, reward_scale, resample_every, ref_model)
        self._settings = OfflineSettings(plugin, labels, self._reward_scale)
