"""Workarounds for models that other libraries have patched, quantized or saved under other names."""

import copy
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

from safetensors import safe_open

from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters, sharding

# Set on the repaired function. `functools.wraps` passes it on to any later wrapper, such as Accelerate's autocast.
_IS_REPAIRED = "_curri_uses_own_weights"


def use_own_weights(model: Any) -> None:
    """Repair a deep copy of a model that has TRL's fused head. Any other model is left alone.

    The fused head replaces `forward` with a closure over the model's original `forward`. `copy.deepcopy` does not copy
    a closure, so every pass of the copy that does not use that head, such as sampling, would run the original model.
    """
    model = model.get_base_model() if adapters.is_peft(model) else model
    patched = vars(model).get("forward")
    if not isinstance(patched, MethodType) or getattr(patched, _IS_REPAIRED, False):
        return
    fused = patched.__func__
    original = _original_forward(inspect.unwrap(fused, stop=lambda function: _original_forward(function) is not None))
    if original is None or original.__self__ is model:
        return
    plain = original.__func__

    @functools.wraps(fused)
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        return fused(self, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(self, *args, **kwargs)

    setattr(forward, _IS_REPAIRED, True)
    model.forward = MethodType(forward, model)


def keep_trainable(model: Any) -> None:
    """Stop bitsandbytes from repacking layers in evaluation mode.

    On a CPU with AVX-512 BF16, it would repack them for a kernel that has no gradients.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def check_is_trainable(model: Any) -> None:
    """Raise an error if bitsandbytes has already repacked the weights (see `keep_trainable`)."""
    states = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise CurriError(
            "The 4-bit model has been run in evaluation mode on this CPU, so bitsandbytes has repacked its weights for "
            "a kernel without gradients. Load it again, and pass our callbacks to the trainer before anything runs it."
        )


def load_renamed_weights(model: Any, checkpoint: Path) -> None:
    """Load the weights that the trainer skipped on resuming, because the checkpoint stores them under other names.

    Sharded models and adapters are left alone, since they have their own checkpoint files.
    """
    if adapters.is_peft(model) or sharding.is_sharded(model) or not hasattr(model, "from_pretrained"):
        return
    stored = set[str]()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if stored - model.state_dict().keys():
        with sharding.loading_whole():
            whole = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
        model.load_state_dict(whole.state_dict())


def _original_forward(function: Callable[..., Any]) -> MethodType | None:
    """Return the method that `function` falls back to, if `function` is the forward of TRL's fused head."""
    if not (inspect.isfunction(function) and function.__code__.co_name == "_fused_forward"):
        return None
    original = inspect.getclosurevars(function).nonlocals.get("original_forward")
    return original if isinstance(original, MethodType) else None
