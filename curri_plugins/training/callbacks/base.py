"""What our callbacks share: finding their trainer, and passing its events on once, whatever their order."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from curri_plugins.base.errors import CurriError
from curri_plugins.training.adapters import is_known
from curri_plugins.training.assembly import Participant
from curri_plugins.training.attach import Attachment, find_trainer
from curri_plugins.training.config import RunConfig
from curri_plugins.training.pipeline import Pipeline


class CurriCallback(Participant, TrainerCallback, ExportableState):
    """The first of ours in the trainer's list passes the events to the pipeline.

    What it adds to `TrainerCallback` is not public.
    """

    attachment: Attachment | None = None

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        if model is self.ref_model:
            raise CurriError("ref_model is model, so the reference would train with the policy. Pass a copy, or None.")
        if getattr(model, "hf_device_map", None) and any(parameter.is_meta for parameter in model.parameters()):
            raise CurriError("device_map has offloaded some of the weights, which we must read. Use QLoRA, or FSDP2.")

    def _claim_labels(self, config: RunConfig) -> None:
        if config.labelled_by:
            raise CurriError(
                f"{config.labelled_by} and {type(self).__name__} would both set the pairs' labels. Keep one."
            )
        config.labelled_by = type(self).__name__

    @property
    def _trainer(self) -> Any:
        return self.attachment and self.attachment.trainer

    @property
    def _led(self) -> Pipeline | None:
        is_first = self.attachment and self.attachment.callbacks[:1] == [self]
        return self.attachment.pipeline if self.attachment and is_first else None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.attachment = Attachment.of(trainer := find_trainer(self))
        if is_known(trainer):  # Any other is refused when it is used.
            self.attachment.prepare(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.attachment is None or self.attachment.trainer.state is not state:
            raise CurriError(
                f"{type(self).__name__} was added to a trainer that was already built. Add it with "
                "curri_plugins.attach(trainer, callback), or pass it in callbacks=[...]."
            )
        if self.attachment.callbacks[0] is self:
            self.attachment.begin(kwargs["train_dataloader"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.begin_epoch(control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.after_optimizer_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.end_step(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.end_epoch(control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.after_log(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.attachment and self._led:
            self.attachment.end()

    def state(self) -> Any:
        """The trainer asks for this in the middle of every save, which is just when our files must be written."""
        if self.attachment and (pipeline := self.attachment.pipeline) and pipeline.run.is_open:
            # The trainer rebuilds a callback once for each entry in its list here, which would lose the plugins.
            # It replaces a dict by what we return, so the list stays empty.
            self._trainer.state.stateful_callbacks[type(self).__name__] = {}
            if self._led:
                pipeline.run.save()
        return []
