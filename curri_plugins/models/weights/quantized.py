"""Keeping a 4-bit model trainable on a CPU."""

from typing import Any

from curri_plugins.base.errors import CurriError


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
