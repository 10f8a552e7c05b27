"""Forward passes in float32, for a model that trains in 16 bits.

In 16 bits, any change to the weights makes every later rounding fall differently. That alone can look like a KL of
0.001 to 0.1 nats per token, which is more than an optimizer step moves the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# The operations that autocast runs in 16 bits, or that refuse a float32 input beside a 16-bit weight.
_WIDENED = {
    *(functional.linear, functional.conv1d, functional.scaled_dot_product_attention),
    *(functional.layer_norm, functional.rms_norm, functional.group_norm),
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.einsum, torch.matmul),
    *(Tensor.baddbmm, Tensor.matmul, Tensor.__matmul__),
}


@contextmanager
def in_float32(models: Sequence[nn.Module], device: torch.device) -> Iterator["Float32Mode"]:
    """Run forward passes in float32. Each weight is cast as it is used, so no copy of a model is made."""
    layers: list[Any] = [layer for model in models for layer in model.modules()]
    quantized = {layer: layer.compute_dtype for layer in layers if getattr(layer, "compute_dtype", None)}
    try:
        for layer in quantized:
            layer.compute_dtype = torch.float32
        with Float32Mode(device.type) as mode:
            mode.was_needed = bool(quantized)
            yield mode
    finally:
        for layer, dtype in quantized.items():
            layer.compute_dtype = dtype


class Float32Mode(TorchFunctionMode):
    """Accelerate turns autocast on inside the model's `forward`, so it has to be turned off for each operation."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        self.was_needed = False
        """Whether any operation would have run in 16 bits."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding:
            return self._widen(function(*args, **kwargs))
        if function not in _WIDENED:
            return function(*args, **kwargs)
        self.was_needed |= torch.is_autocast_enabled(self._device_type)
        with torch.autocast(self._device_type, enabled=False):
            return function(*map(self._widen, args), **{name: self._widen(value) for name, value in kwargs.items()})

    def _widen(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)):
            return value
        self.was_needed = True
        return value.float()
