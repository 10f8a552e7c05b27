"""What our callbacks share: finding their trainer, and passing its events on once, whatever their order."""

from typing import Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from curri_plugins.errors import CurriError
from curri_plugins.trainer.attach import Attachment, find_trainer
from curri_plugins.trainer.config import RunConfig
from curri_plugins.trainer.session import Participant, Session
from curri_plugins.weights import quantized


class CurriCallback(Participant, TrainerCallback, ExportableState):
    """The first of ours in the trainer's list passes the events to the session.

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

    def _check_is_dpo(self, args: Any) -> None:
        if not any(kind.__name__.endswith("DPOConfig") for kind in type(args).__mro__):
            raise CurriError(f"{type(self).__name__} needs a DPOTrainer, but the trainer has a {type(args).__name__}.")

    @property
    def _trainer(self) -> Any:
        return self.attachment and self.attachment.trainer

    @property
    def _led(self) -> Session | None:
        session = self.attachment and self.attachment.session
        return session if session and session.callbacks[0] is self else None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.attachment = Attachment.of(find_trainer(self))
        quantized.keep_trainable(kwargs["model"])  # Before TRL precomputes the reference.
        self.prepare(args, kwargs["model"])

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.attachment is None or self.attachment.trainer.state is not state:
            raise CurriError(
                f"{type(self).__name__} was added to a trainer that was already built. Add it with "
                "curri_plugins.attach(trainer, callback), or pass it in callbacks=[...]."
            )
        if self.attachment.callbacks[0] is self:
            self.attachment.begin(kwargs["train_dataloader"], kwargs["optimizer"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._led:
            self._led.begin_epoch(control)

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
        if self._led:
            self._led.close()

    def state(self) -> Any:
        """The trainer asks for this in the middle of every save, which is just when our files must be written."""
        if self.attachment and (session := self.attachment.session) and session.is_open:
            # The trainer rebuilds a callback once for each entry in its list here, which would lose the plugins.
            # It replaces a dict by what we return, so the list stays empty.
            session.state.stateful_callbacks[type(self).__name__] = {}
            if self._led:
                session.save()
        return []
