"""The base class of our callbacks, which finds their trainer and attaches the driver to it."""

from typing import Any

from transformers import TrainerCallback

from curri_plugins.base.errors import CurriError
from curri_plugins.training.adapters import is_known
from curri_plugins.training.assembly import Participant
from curri_plugins.training.attach import Attachment, find_trainer, is_attached
from curri_plugins.training.config import RunConfig


class CurriCallback(Participant, TrainerCallback):
    """A callback that holds only settings, so it can be shared between trainers, copied, pickled and subclassed.

    The state of a run belongs to the trainer's `Attachment`. What this class adds to `TrainerCallback` is not public.
    """

    def prepare(self, args: Any, model: Any) -> None:
        if self._ref_model and self._ref_model() is model:
            raise CurriError("ref_model is model, so the reference would train with the policy. Pass a copy, or None.")
        if getattr(model, "hf_device_map", None) and any(parameter.is_meta for parameter in model.parameters()):
            raise CurriError("device_map has offloaded some of the weights, which we must read. Use QLoRA, or FSDP2.")

    def _claim_labels(self, config: RunConfig) -> None:
        if config.labelled_by:
            raise CurriError(
                f"{config.labelled_by} and {type(self).__name__} would both set the pairs' labels. Keep one."
            )
        config.labelled_by = type(self).__name__

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = find_trainer(self)
        attachment = Attachment.of(trainer)
        if is_known(trainer):  # Any other is refused when it is used.
            attachment.prepare(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not is_attached(find_trainer(self)):
            raise CurriError(
                f"{type(self).__name__} was added to a trainer that was already built. Add it with "
                "curri_plugins.attach(trainer, callback), or pass it in callbacks=[...]."
            )
