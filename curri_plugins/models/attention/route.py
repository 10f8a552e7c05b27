"""Sends a model's attention calls to a `Route`, and checks that the route leaves the results unchanged.

All parts of a transformer except attention process each token independently, so a route may lay out the tokens freely.
The model still asks for its masks, but receives a `MaskRule`: a function of positions that says what the mask would
allow. Sliding windows and similar patterns therefore work without any model-specific code.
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

# The errors that a model raises when it uses its mask or its positions in a way that a route does not support.
ROUTING_ERRORS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# Types of layers that read earlier tokens without calling an attention function.
_MIXER_LAYER_TYPES = {"linear_attention", "conv"}

# The name under which our attention and mask functions are registered with transformers.
_IMPLEMENTATION_NAME = "curri_route"

# The current route, and the attention implementation that it replaces.
_active_route: ContextVar[tuple["Route", str]] = ContextVar(_IMPLEMENTATION_NAME)


class Route(Protocol):
    """Computes attention for one layout of tokens."""

    def attend(
        self, rule: "MaskRule", module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """Map (batch, heads, tokens, dim) to (batch, tokens, heads, dim), like any attention function."""


class MaskRule:
    """Replaces one attention mask during one forward pass."""

    def __init__(self, route: Route, implementation: str, mask_function: Callable[..., Tensor]) -> None:
        self.route = route
        # A cache for what the route builds in one layer and needs again in the next.
        self.memo: dict[Any, Any] = {}
        # The attention implementation that the model was loaded with.
        self.implementation = implementation
        self._mask_function = mask_function

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Accept a slice of the whole mask. Gemma 4 slices its masks by the logits to keep, which here are all."""
        if any(part.start or part.stop is not None for part in index):
            raise IndexError("a part of a mask is asked for")
        return self

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return whether each query position may attend to each key position. The two are broadcast together."""
        zero = queries.new_zeros(())
        return self._mask_function(zero, zero, queries, keys)

    def window(self, length: int, device: torch.device) -> float | None:
        """Return the size of the sliding window in a sequence of `length` tokens, counting the query itself.

        The size is infinite for a plain causal mask, and None if the mask is not a sliding window. Only the edges of
        the window are tested, so that no square mask is built.
        """
        if self._mask_function is causal_mask_function:
            return math.inf
        queries = torch.arange(length, device=device)
        window = self.allows(queries[-1], queries).sum()
        keys = torch.stack([queries - window, queries - window + 1, queries, queries + 1]).clamp(0, length - 1)
        is_window = (self.allows(queries, keys) == ((keys <= queries) & (keys > queries - window))).all()
        size = int(window * is_window)
        if size == length:
            return math.inf
        return size or None

    def is_eager(self, kwargs: dict[str, Any]) -> bool:
        """Return whether to use the model's eager attention, which may do more than SDPA (soft caps, sinks)."""
        if self.implementation in ("eager", "sdpa"):
            return self.implementation == "eager"
        return kwargs.get("softcap") is not None or kwargs.get("s_aux") is not None


@contextmanager
def routed(model: nn.Module, route: Route) -> Iterator[None]:
    """Send the attention calls of `model` to `route`."""
    config = text_config(model)
    previous = switch(config)
    token = _active_route.set((route, previous))
    try:
        yield
    finally:
        _active_route.reset(token)
        restore(config, previous)


def switch(config: Any) -> str:
    """Send the attention calls of the model with this `config` to us. Return the value to pass to `restore`."""
    previous = config._attn_implementation
    config._attn_implementation = _IMPLEMENTATION_NAME
    return previous


def restore(config: Any, previous: str) -> None:
    config._attn_implementation = previous


def why_not_routable(model: nn.Module, decodes: bool = False) -> str | None:
    """Return why the config of `model` rules out routing, or None. Callers must also compare real outputs."""
    config = text_config(model)
    # Qwen3.5 uses the interface without declaring it.
    if not (getattr(model, "_supports_attention_backend", False) or find_mixers(model)):
        return f"{config.model_type} models do not use the attention interface of transformers"
    if _is_hybrid(model) and (decodes or not find_mixers(model)):
        return f"{config.model_type} models have layers other than attention that look at earlier tokens"
    if getattr(config, "attn_temperature_tuning", False):
        return f"{config.model_type} models scale attention by a token's place in the batch"
    return None


def find_mixers(model: Any) -> dict[nn.Module, nn.Module]:
    """Map each convolutional or recurrent layer of a hybrid model to its mixer, the module that reads earlier tokens.

    The result is empty unless the mixer of every such layer is found.
    """
    kinds = _layer_types(model)
    if not _MIXER_LAYER_TYPES.intersection(kinds):
        return {}
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    if set(kinds) - _ATTENTION_LAYER_TYPES - _MIXER_LAYER_TYPES or len(layers) != len(kinds):
        return {}
    found = {}
    for kind, layer in zip(kinds, layers, strict=True):
        mixers = [part for part in layer.children() if any(isinstance(each, nn.Conv1d) for each in part.modules())]
        if len(mixers) != (kind in _MIXER_LAYER_TYPES):
            return {}
        if mixers:
            found[layer] = mixers[0]
    return found


def outputs_agree(found: Tensor, expected: Tensor, is_low_precision: bool) -> bool:
    """Return whether a routed pass matches a plain one, up to rounding. Low precision means 16 bits."""
    if found.shape != expected.shape or not expected.numel():
        return found.shape == expected.shape
    is_low_precision |= expected.is_cuda and _rounds_to_tf32()
    found = found.float()
    expected = expected.float()
    rounding = expected.abs().max() * (2**-8 if is_low_precision else 2**-20)
    tolerance = (0.1 if is_low_precision else 1e-3) * expected.std(correction=0) + rounding
    return bool((found - expected).square().mean().sqrt() <= tolerance)


@contextmanager
def first_attention_inputs(model: nn.Module) -> Iterator[list[list[Tensor]]]:
    """Record the hidden states and positions that the first attention layer receives in each forward pass.

    These depend only on each token and its position. Unlike the logits, they can therefore be compared tightly even in
    16 bits, where a wrong position may change the logits less than rounding does.
    """
    passes: list[list[Tensor]] = []

    def record(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        states: Any = kwargs.get("hidden_states", args[0] if args else None)
        rotation = kwargs.get("position_embeddings", kwargs.get("position_ids"))
        inputs = [states, *(rotation if isinstance(rotation, tuple) else [rotation])]

        def is_per_token(value: Any) -> bool:
            if not (isinstance(value, Tensor) and value.dim() in (2, 3)):
                return False
            return value.shape[1] == states.shape[1] and len(value) in (1, len(states))

        passes.append([value.detach().expand(len(states), *value.shape[1:]) for value in inputs if is_per_token(value)])

    layers = (
        m for m in model.modules() if type(m).__name__.endswith("Attention") and getattr(m, "layer_idx", None) == 0
    )
    with ExitStack() as stack:
        if layer := next(layers, None):
            stack.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        yield passes


def are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Return whether the tensors match pairwise, within a few bfloat16 rounding errors."""
    return len(found) == len(expected) and all(
        a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=2**-6 * a.is_floating_point(), atol=2**-7)
        for a, b in zip(found, expected, strict=True)
    )


def rope_switch(model: Any) -> int | None:
    """Return the length above which LongRoPE switches frequencies, or None if the model does not use LongRoPE.

    One row above that length switches the frequencies of the whole batch.
    """
    config = text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def split_at(switch: int | None, lengths: Mapping[int, int]) -> list[list[int]]:
    """Split the rows into those longer than `switch` and the rest, which must not share a batch.

    `lengths` maps each row to its length. Each group is sorted longest first, and an empty group is left out.
    """
    longest_first = sorted(lengths, key=lambda row: -lengths[row])
    long = sum(switch is not None and length > switch for length in lengths.values())
    return [rows for rows in (longest_first[:long], longest_first[long:]) if rows]


def without_cudnn(device: torch.device) -> AbstractContextManager[Any]:
    """Disable cuDNN attention, which builds a graph for each new shape. Our shapes change with every call."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()


def text_config(model: Any) -> Any:
    return model.config.get_text_config()


def _is_hybrid(model: Any) -> bool:
    return getattr(model, "_is_stateful", False) or bool(set(_layer_types(model)) - _ATTENTION_LAYER_TYPES)


def _layer_types(model: Any) -> list[str]:
    return getattr(model.config.get_text_config(), "layer_types", None) or []


def _rounds_to_tf32() -> bool:
    """Return whether TF32 is on. Reading `allow_tf32` raises an error once `fp32_precision` has been set."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else matmul.allow_tf32


@torch.compiler.disable
def _make_rule(*, mask_function: Callable[..., Tensor], **_: Any) -> MaskRule:
    return MaskRule(*_active_route.get(), mask_function)


@torch.compiler.disable
def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule, **kwargs: Any
) -> tuple[Tensor, None]:
    return attention_mask.route.attend(attention_mask, module, query, key, value, **kwargs), None


AttentionInterface.register(_IMPLEMENTATION_NAME, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION_NAME, _make_rule)
