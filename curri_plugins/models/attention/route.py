"""The seam: while a model is `routed`, each of its attention calls goes to a `Route`.

Everything in a transformer but attention treats each token alone, so a route may lay the tokens out as it likes.
The model still builds its masks, but gets back a `MaskRule`: what its own mask would allow, as a function of
positions. That is how sliding windows and the like carry over without our knowing the model.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from curri_plugins.models.attention import mixers

_NAME = "curri_route"
FAILURES = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)
"""What a model raises when it does something with its mask, or its positions, that a route cannot follow."""

_active: ContextVar[tuple["Route", str]] = ContextVar(_NAME)


class Route(Protocol):
    def attend(
        self, rule: "MaskRule", module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """From (batch, heads, tokens, dim) to (batch, tokens, heads, dim), as attention functions go."""


class MaskRule:
    """Stands in for one mask, for the length of one forward pass."""

    def __init__(self, route: Route, implementation: str, mask_function: Callable[..., Tensor]) -> None:
        self.route = route
        self.memo: dict[Any, Any] = {}
        """For the route to keep what it has built for one layer and needs again for the next."""
        self.implementation = implementation
        """The attention that the model was loaded with."""
        self._mask_function = mask_function

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 slices its masks for the logits that it is to keep, which here are all."""
        if any(part.start or part.stop is not None for part in index):
            raise IndexError("a part of a mask is asked for")
        return self

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether the token at each of the `queries` positions sees that at `keys`. The two are broadcast."""
        zero = queries.new_zeros(())
        return self._mask_function(zero, zero, queries, keys)

    def window(self, length: int, device: torch.device) -> float | None:
        """How many of the latest tokens each of `length` sees, itself included. None if there is no such number.

        Only the edges of the window are asked about, so that no square mask is built.
        """
        if self._mask_function is causal_mask_function:
            return math.inf
        queries = torch.arange(length, device=device)
        window = self.allows(queries[-1], queries).sum()
        keys = torch.stack([queries - window, queries - window + 1, queries, queries + 1]).clamp(0, length - 1)
        is_window = (self.allows(queries, keys) == ((keys <= queries) & (keys > queries - window))).all()
        size = int(window * is_window)
        return math.inf if size == length else size or None

    def is_eager(self, kwargs: dict[str, Any]) -> bool:
        """Whether the model's attention may do what SDPA does not, such as soft caps and sinks."""
        if self.implementation in ("eager", "sdpa"):
            return self.implementation == "eager"
        return kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None


def obstacle(model: nn.Module, decodes: bool = False) -> str | None:
    """Why `model` cannot be routed, as far as its configuration tells. Callers also compare real outputs."""
    config = text_config(model)
    # Qwen3.5 uses the interface without saying so.
    if not (getattr(model, "_supports_attention_backend", False) or mixers.find(model)):
        return f"{config.model_type} models do not use the attention interface of transformers"
    if mixers.is_hybrid(model) and (decodes or not mixers.find(model)):
        return f"{config.model_type} models have layers other than attention that look at earlier tokens"
    if getattr(config, "attn_temperature_tuning", False):
        return f"{config.model_type} models scale attention by a token's place in the batch"
    return None


def agree(found: Tensor, expected: Tensor, is_low_precision: bool) -> bool:
    """Whether a routed pass gave what a plain one did, beyond rounding. Low precision is 16 bits."""
    if found.shape != expected.shape or not expected.numel():
        return found.shape == expected.shape
    is_low_precision |= expected.is_cuda and _rounds_to_tf32()
    found, expected = found.float(), expected.float()
    rounding = expected.abs().max() * (2**-8 if is_low_precision else 2**-20)
    tolerance = (0.1 if is_low_precision else 1e-3) * expected.std(correction=0) + rounding
    return bool((found - expected).square().mean().sqrt() <= tolerance)


def _rounds_to_tf32() -> bool:
    """The older switch raises an error once the newer one has been set."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32


def without_cudnn(device: torch.device) -> AbstractContextManager[Any]:
    """cuDNN's attention builds a graph for each new shape, and ours are always new."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()


def text_config(model: Any) -> Any:
    return model.config.get_text_config()


def switch(config: Any) -> str:
    """Send the attention calls of the model with this `config` to us. Returns what to `restore`."""
    previous, config._attn_implementation = config._attn_implementation, _NAME
    return previous


def restore(config: Any, previous: str) -> None:
    config._attn_implementation = previous


@contextmanager
def routed(model: nn.Module, route: Route) -> Iterator[None]:
    config = text_config(model)
    previous = switch(config)
    token = _active.set((route, previous))
    try:
        yield
    finally:
        _active.reset(token)
        restore(config, previous)


@torch.compiler.disable
def _make_rule(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(*_active.get(), mask_function)


@torch.compiler.disable
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule, **kwargs: Any
) -> tuple[Tensor, None]:
    return attention_mask.route.attend(attention_mask, module, query, key, value, **kwargs), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _make_rule)
