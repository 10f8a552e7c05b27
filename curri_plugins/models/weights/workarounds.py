"""Workarounds for models that other libraries have patched, quantized or saved under other names.

TRL's fused head replaces `forward` with a closure over the model's first `forward`. `copy.deepcopy` does not copy a
closure, so every pass of the copy that does not use that head, such as sampling, would run the original model.
"""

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
    """Repair `model` if it is such a copy. Any other model is left alone."""
    model = model.get_base_model() if adapters.is_peft(model) else model
    patched = vars(model).get("forward")
    if not isinstance(patched, MethodType) or getattr(patched, _IS_REPAIRED, False):
        return
    fused = patched.__func__
    first = _first_forward(inspect.unwrap(fused, stop=lambda function: _first_forward(function) is not None))
    if first is None or first.__self__ is model:
        return
    plain = first.__func__

    @functools.wraps(fused)
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        return fused(self, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(self, *args, **kwargs)

    setattr(forward, _IS_REPAIRED, True)
    model.forward = MethodType(forward, model)


def _first_forward(function: Callable[..., Any]) -> MethodType | None:
    """Return the method that `function` falls back to, if `function` is the forward of TRL's fused head."""
    if not (inspect.isfunction(function) and function.__code__.co_name == "_fused_forward"):
        return None
    first = inspect.getclosurevars(function).nonlocals.get("original_forward")
    return first if isinstance(first, MethodType) else None


def keep_trainable(model: Any) -> None:
    """With AVX-512 BF16, bitsandbytes repacks a layer that runs in evaluation mode, for a kernel without gradients."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False


def check_is_trainable(model: Any) -> None:
    states = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise CurriError(
            "The 4-bit model has been run in evaluation mode on this CPU, so bitsandbytes has repacked its weights for "
            "a kernel without gradients. Load it again, and pass our callbacks to the trainer before anything runs it."
        )


def load_renamed_weights(model: Any, checkpoint: Path) -> None:
    """Load the weights that the trainer passed over. FSDP and DeepSpeed have files of their own, as have adapters."""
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
