"""The base class of our callbacks."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import TrainerCallback

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.training import compat
from curri_plugins.training.adapter import Adapter, Capability
from curri_plugins.training.config import RunConfig

if TYPE_CHECKING:
    from curri_plugins.training.attach import Attachment


class CurriCallback(TrainerCallback):
    """A callback that holds only settings, so it can be shared between trainers, copied, pickled and subclassed.

    It adds its settings to the run's `RunConfig`, and the components in the same module do the work. It keeps no
    trainer or model alive. What this class adds to `TrainerCallback` is not public.
    """

    needs: Capability | None = None
    """What the trainer must allow. With None, the callback works in every trainer that we know."""
    configures_last = False
    """Whether `configure` reads the settings of other callbacks."""
    moves_reference = False
    _attachment: "weakref.ref[Attachment] | None" = None
    _ref_model: "weakref.ref[Any] | None" = None

    def __init__(self, ref_model: Any = None) -> None:
        if isinstance(ref_model, nn.Module):
            self._ref_model = weakref.ref(compat.unwrap(ref_model))
        elif ref_model is not None:
            raise CurriError(f"ref_model must be the trainer's reference model, not {ref_model!r}. Remove it.")

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy the settings, and no link to a trainer."""
        return vars(self) | {"_attachment": None, "_ref_model": None}

    @property
    def attachment(self) -> "Attachment | None":
        """The attachment of the trainer that used this callback last, or None once that trainer is freed."""
        return self._attachment() if self._attachment else None

    @attachment.setter
    def attachment(self, attachment: "Attachment") -> None:
        self._attachment = weakref.ref(attachment)

    def expand(
        self, adapter: Adapter, callbacks: list["CurriCallback"], stored_settings: files.Record | None
    ) -> list["CurriCallback"]:
        """Return the list of `callbacks` to run with. `stored_settings` are those of the checkpoint being resumed."""
        return callbacks

    def configure(self, config: RunConfig) -> None:
        """Add this callback's settings to `config`. It is called before each use of the trainer."""

    def check_trainer(self, trainer: Any) -> None:
        """Raise if the callback cannot work with the trainer's settings or model. The trainer may be half built."""

    def check_model(self, model: Any) -> None:
        """Raise if we cannot read the policy's weights, or if they are also the reference's."""
        if self._ref_model and self._ref_model() is model:
            raise CurriError("ref_model is model, so the reference would train with the policy. Pass a copy, or None.")
        if getattr(model, "hf_device_map", None) and any(parameter.is_meta for parameter in model.parameters()):
            raise CurriError(
                "device_map has offloaded some of the weights, which the callbacks must read. Use QLoRA, or FSDP2."
            )

    def check_reference(self, reference: Any) -> None:
        """Raise if the callback was given a `ref_model` that is not the trainer's `reference`."""
        if self._ref_model and (reference is None or self._ref_model() is not reference):
            raise CurriError(
                "The ref_model that a callback was given is not the trainer's. Remove it from the callback."
            )

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Imported here, because `attach` imports every feature, and each feature imports this module.
        from curri_plugins.training.attach import attach_during_init

        attach_during_init(compat.calling_trainer(self), self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if compat.ATTACHMENT not in vars(compat.calling_trainer(self)):
            raise CurriError(
                f"{type(self).__name__} was added to a trainer that was already built. Add it with "
                "curri_plugins.attach(trainer, callback), or pass it in callbacks=[...]."
            )


def collect_config(callbacks: Sequence[CurriCallback]) -> RunConfig:
    """Combine the callbacks' settings, and raise if they contradict each other."""
    config = RunConfig(callbacks)
    kinds = [type(callback) for callback in callbacks]
    for callback in sorted(callbacks, key=lambda callback: callback.configures_last):
        if kinds.count(type(callback)) > 1:
            raise CurriError(f"{type(callback).__name__} is in the trainer's callbacks twice. Keep one.")
        callback.configure(config)
    config.check()
    return config
