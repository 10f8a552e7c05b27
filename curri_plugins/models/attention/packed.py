"""A batch as one row of tokens, with no padding and each shared prefix once, and attention over that row."""

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from curri_plugins.models.attention import route
from curri_plugins.models.attention.route import MaskRule

_QUERIES_PER_CALL = 256  # Bounds a mask, and spares the kernel most of what the mask hides.


@dataclass(frozen=True)
class Segments:
    """How many queries and keys each sequence has. Its queries are those of its last tokens."""

    queries: Sequence[int]
    keys: Sequence[int]


def attend(
    rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, segments: Segments, **kwargs: Any
) -> Tensor:
    """All are (tokens, heads, dim), with the sequences end to end. One call if there is a kernel for that."""
    device, longest = query.device, (max(segments.queries), max(segments.keys))
    if "window" not in rule.memo:
        rule.memo["window"] = rule.window(longest[1], device)
    window, is_flash = rule.memo["window"], "flash" in rule.implementation
    kernel = None if rule.is_eager(kwargs) or kwargs.get("dropout") else varlen_kernel(query, value)
    if window is None or not (is_flash or kernel):
        with route.without_cudnn(device):
            return _one_by_one(rule, module, query, key, value, segments, **kwargs)
    if device not in rule.memo:
        ends = [[0, *itertools.accumulate(counts)] for counts in (segments.queries, segments.keys)]
        rule.memo[device] = [torch.tensor(each, dtype=torch.int32, device=device) for each in ends]
    if kernel and not is_flash:
        options = {"window_size": (-1 if window == math.inf else window - 1, 0), "scale": kwargs.get("scaling")}
        return kernel(query, key, value, *rule.memo[device], *longest, **options)
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    kwargs |= dict(zip(names, (*rule.memo[device], *longest), strict=True)) | {"position_ids": None}
    return _with_models_flash(rule, module, query, key, value, **kwargs)


def varlen_kernel(query: Tensor, value: Tensor) -> Callable[..., Tensor] | None:
    """PyTorch's Flash Attention for sequences of many lengths, where it can run. Its masks align at the end."""
    size = query.shape[-1]
    if not (query.is_cuda and query.element_size() == 2 and size == value.shape[-1] <= 256 and size % 8 == 0):
        return None
    if torch.version.hip or torch.cuda.get_device_capability(query.device) < (8, 0):
        return None
    return _installed_varlen()


@functools.cache
def _installed_varlen() -> Callable[..., Tensor] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    kernel: Any = varlen_attn
    if "enable_gqa" in (options := inspect.signature(kernel).parameters):
        return functools.partial(kernel, enable_gqa=True)

    def with_all_heads(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        group = query.shape[1] // key.shape[1]
        return kernel(query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), *args, **kwargs)

    return with_all_heads if "window_size" in options else None


def _with_models_flash(rule: MaskRule, module: Any, *states: Tensor, **kwargs: Any) -> Tensor:
    """It knows soft caps and sinks. It finds its kernel by the name in the configuration."""
    ours, module.config._attn_implementation = module.config._attn_implementation, rule.implementation
    try:
        attention = ALL_ATTENTION_FUNCTIONS[rule.implementation]
        return attention(module, *(each.transpose(0, 1)[None] for each in states), None, **kwargs)[0][0]
    finally:
        route.restore(module.config, ours)


def _one_by_one(
    rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, segments: Segments, **kwargs: Any
) -> Tensor:
    is_eager, outputs = rule.is_eager(kwargs), []
    parts = query.split([*segments.queries]), key.split([*segments.keys]), value.split([*segments.keys])
    for queries, keys, values in zip(*parts, strict=True):
        stop = len(keys) - len(queries)
        for some in queries.split(_QUERIES_PER_CALL):
            start, stop = stop, stop + len(some)
            q, k, v = (each.transpose(0, 1)[None] for each in (some, keys[:stop], values[:stop]))
            is_causal = start == 0 and rule.memo["window"] == math.inf and not is_eager
            bias = None if is_causal else _bias(rule, start, stop, query)
            if is_eager:
                outputs.append(eager(module, q, k, v, bias, **kwargs)[0])
            else:
                outputs.append(_sdpa(q, k, v, bias, kwargs)[0].transpose(0, 1))
    return torch.cat(outputs)


def eager(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **kwargs: Any) -> Tensor:
    """The model's own attention, from (batch, heads, tokens, dim) to (batch, tokens, heads, dim)."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, bias, **kwargs)[0]


def as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    # On an accelerator, `enable_gqa` would send a mask, float32 or an older card to the quadratic kernel.
    if not shares_heads(query.device) and (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    options: dict[str, Any] = {"scale": kwargs.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    return scaled_dot_product_attention(query, key, value, bias, kwargs.get("dropout", 0.0), bias is None, **options)


def shares_heads(device: torch.device) -> bool:
    return device.type == "cpu"


def _bias(rule: MaskRule, start: int, stop: int, like: Tensor) -> Tensor:
    """For the queries from `start` to `stop`: (1, 1, queries, stop)."""
    if (name := (start, stop, like.device)) not in rule.memo:
        keys = torch.arange(stop, device=like.device)
        rule.memo[name] = as_bias(rule.allows(keys[start:, None], keys[None, :]), like.dtype)[None, None]
    return rule.memo[name]


class Packed:
    """The packed tokens, and the route that lets each attend to what it would have seen in its own sequence."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        columns = np.arange(lengths.max())
        real = columns < lengths[:, None]
        tokens = np.full(real.shape, -1)
        tokens[real] = np.concatenate(sequences)

        lenders, shared = _shared_prefixes(tokens, real)
        own = real & (columns >= shared[:, None])
        indices = np.where(own, np.cumsum(own).reshape(own.shape) - 1, 0)
        for row, (lender, count) in enumerate(zip(lenders, shared, strict=True)):
            indices[row, :count] = indices[lender, :count]
        adds = shared < lengths

        self.input_ids = torch.as_tensor(tokens[own], device=device)[None]
        self.position_ids = torch.as_tensor(own.nonzero()[1], device=device)[None]
        self.indices = torch.as_tensor(indices, device=device)
        """(sequences, width): where each token of each sequence is in the packed row. Padding points at 0."""
        self._segments = Segments((lengths - shared)[adds].tolist(), lengths[adds].tolist())
        self._paths = torch.as_tensor(indices[real & adds[:, None]], device=device)
        """The tokens of each sequence that has any of its own, end to end."""
        self.was_used = False
        self._in_batch = [torch.as_tensor(np.flatnonzero(cells[adds]), device=device) for cells in (real, own)]

    def model_inputs(self) -> dict[str, Any]:
        # Without a mask, transformers would look for packed sequences in the position ids, and amend the mask rule.
        mask = torch.ones_like(self.input_ids)
        return {"input_ids": self.input_ids, "position_ids": self.position_ids, "attention_mask": mask}

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """A sequence asks only for its own tokens, so that a prefix's attention is computed once."""
        self.was_used = True
        # Under autocast the rotary embedding leaves queries and keys in float32.
        queries, keys, values = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        keys, values = (states.index_select(0, self._paths.to(states.device)) for states in (keys, values))
        return attend(rule, module, queries, keys, values, self._segments, **kwargs)[None]

    def to_batch(self, states: Tensor) -> Tensor:
        """(1, packed tokens, dim) to (sequences, width, dim), padded on the right with zeros."""
        shape, paths = (len(self._segments.keys), max(self._segments.keys)), self._paths.to(states.device)
        padded = states.new_zeros(shape[0] * shape[1], states.shape[2])
        return padded.index_copy(0, self._in_batch[0].to(states.device), states[0][paths]).unflatten(0, shape)

    def from_batch(self, states: Tensor) -> Tensor:
        return states.flatten(0, 1).index_select(0, self._in_batch[1].to(states.device))[None]


def _shared_prefixes(tokens: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each sequence, the earlier one with which it shares the longest prefix, and that length."""
    lenders, shared = np.zeros((2, len(tokens)), dtype=np.int64)
    for row in range(1, len(tokens)):
        common = np.logical_and.accumulate((tokens[:row] == tokens[row]) & real[row], axis=1).sum(axis=1)
        lenders[row], shared[row] = common.argmax(), common.max()
    return lenders, shared
