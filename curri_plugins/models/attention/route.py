"""Sends a model's attention calls to a `Route`, and checks that the route leaves its results unchanged.

Everything in a transformer but attention treats each token alone, so a route may lay the tokens out as it likes.
The model still builds its masks, but gets back a `MaskRule`: what its own mask would allow, as a function of
positions. That is how sliding windows and the like carry over without our knowing the model.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function
from transformers.modeling_layers import GradientCheckpointingLayer

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING = {"linear_attention", "conv"}


def is_hybrid(model: Any) -> bool:
    return getattr(model, "_is_stateful", False) or bool(set(_layer_types(model)) - _ATTENTION)


def find(model: Any) -> dict[nn.Module, nn.Module]:
    """Each such layer, with the one module in it that looks at earlier tokens. Empty unless all are found."""
    if not _MIXING.intersection(kinds := _layer_types(model)):
        return {}
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    if set(kinds) - _ATTENTION - _MIXING or len(layers) != len(kinds):
        return {}
    found = {}
    for kind, layer in zip(kinds, layers, strict=True):
        mixers = [part for part in layer.children() if any(isinstance(each, nn.Conv1d) for each in part.modules())]
        if len(mixers) != (kind in _MIXING):
            return {}
        if mixers:
            found[layer] = mixers[0]
    return found


def _layer_types(model: Any) -> list[str]:
    return getattr(model.config.get_text_config(), "layer_types", None) or []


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
    if not (getattr(model, "_supports_attention_backend", False) or find(model)):
        return f"{config.model_type} models do not use the attention interface of transformers"
    if is_hybrid(model) and (decodes or not find(model)):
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


def rope_switch(model: Any) -> int | None:
    """The length past which LongRoPE takes its other frequencies, for a whole batch if one row is longer."""
    config = text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def split_at(switch: int | None, lengths: Mapping[int, int]) -> list[list[int]]:
    """The rows that may share a batch, each longest first."""
    longest_first = sorted(lengths, key=lambda row: -lengths[row])
    long = sum(switch is not None and length > switch for length in lengths.values())
    return [rows for rows in (longest_first[:long], longest_first[long:]) if rows]


@contextmanager
def first_attention_inputs(model: nn.Module) -> Iterator[list[list[Tensor]]]:
    """For each forward pass, what the first attention layer is given for each token: its state and its position.

    Those depend on nothing but the token and its position. So unlike the logits, they can be compared closely even in
    16 bits, where a wrong position may move the logits by less than rounding does.
    """
    passes: list[list[Tensor]] = []

    def see(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        states: Any = kwargs.get("hidden_states", args[0] if args else None)
        rotation = kwargs.get("position_embeddings", kwargs.get("position_ids"))
        found = [states, *(rotation if isinstance(rotation, tuple) else [rotation])]
        passes.append(
            [
                value.detach().expand(len(states), *value.shape[1:])
                for value in found
                if isinstance(value, Tensor)
                and value.dim() in (2, 3)
                and value.shape[1] == states.shape[1]
                and len(value) in (1, len(states))
            ]
        )

    layers = (
        m for m in model.modules() if type(m).__name__.endswith("Attention") and getattr(m, "layer_idx", None) == 0
    )
    with ExitStack() as stack:
        if layer := next(layers, None):
            stack.enter_context(layer.register_forward_pre_hook(see, with_kwargs=True))
        yield passes


def are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Within a few roundings of bfloat16."""
    return len(found) == len(expected) and all(
        a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=2**-6 * a.is_floating_point(), atol=2**-7)
        for a, b in zip(found, expected, strict=True)
    )
