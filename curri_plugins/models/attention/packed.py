"""Packs a batch into one row of tokens, without padding or repeated prefixes, and computes attention on that row."""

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

# Queries per attention call. This bounds the size of the mask, and skips most of the work on masked keys.
_QUERIES_PER_CALL = 256


@dataclass(frozen=True)
class _Segments:
    """The number of queries and keys of each sequence. The queries belong to the sequence's last tokens."""

    queries: Sequence[int]
    keys: Sequence[int]


class Packed:
    """A packed row of tokens, and the `Route` on which each token attends to the prefix of its own sequence."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        lengths = np.array([len(sequence) for sequence in sequences])
        columns = np.arange(lengths.max())
        real = columns < lengths[:, None]
        tokens = np.full(real.shape, -1)
        tokens[real] = np.concatenate(sequences)

        sources, shared = _shared_prefixes(tokens, real)
        own = real & (columns >= shared[:, None])
        # The index in the packed row of each token of each sequence: (sequences, width). Padding points to 0.
        indices = np.where(own, np.cumsum(own).reshape(own.shape) - 1, 0)
        for row, (source, count) in enumerate(zip(sources, shared, strict=True)):
            indices[row, :count] = indices[source, :count]
        has_own_tokens = shared < lengths

        self.input_ids = torch.as_tensor(tokens[own], device=device)[None]
        self.position_ids = torch.as_tensor(own.nonzero()[1], device=device)[None]
        self.indices = torch.as_tensor(indices, device=device)
        """(sequences, width): where each token of each sequence is in the packed row. Padding points at 0."""
        self._segments = _Segments((lengths - shared)[has_own_tokens].tolist(), lengths[has_own_tokens].tolist())
        # The indices of all tokens of the sequences that have tokens of their own, concatenated.
        self._key_indices = torch.as_tensor(indices[real & has_own_tokens[:, None]], device=device)
        self.was_used = False
        # The flat positions of all tokens, and of the unshared ones, in a padded batch of those sequences.
        self._in_batch = [
            torch.as_tensor(np.flatnonzero(cells[has_own_tokens]), device=device) for cells in (real, own)
        ]

    def model_inputs(self) -> dict[str, Any]:
        # Without a mask, transformers would look for packed sequences in the position ids, and change the mask.
        mask = torch.ones_like(self.input_ids)
        return {"input_ids": self.input_ids, "position_ids": self.position_ids, "attention_mask": mask}

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """Attend with queries for each sequence's own tokens only, so that a shared prefix is computed once."""
        self.was_used = True
        # Under autocast the rotary embedding leaves queries and keys in float32.
        queries, keys, values = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        keys, values = (states.index_select(0, self._key_indices.to(states.device)) for states in (keys, values))
        return attend(rule, module, queries, keys, values, self._segments, **kwargs)[None]

    def to_batch(self, states: Tensor) -> Tensor:
        """Unpack (1, packed tokens, dim) to (sequences, width, dim), padded on the right with zeros."""
        shape = (len(self._segments.keys), max(self._segments.keys))
        key_indices = self._key_indices.to(states.device)
        padded = states.new_zeros(shape[0] * shape[1], states.shape[2])
        return padded.index_copy(0, self._in_batch[0].to(states.device), states[0][key_indices]).unflatten(0, shape)

    def from_batch(self, states: Tensor) -> Tensor:
        """Reverse `to_batch`."""
        return states.flatten(0, 1).index_select(0, self._in_batch[1].to(states.device))[None]


def attend(
    rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, segments: _Segments, **kwargs: Any
) -> Tensor:
    """Compute attention for concatenated sequences, in a single call if a variable-length kernel is available.

    `query`, `key`, `value` and the result are all (tokens, heads, dim).
    """
    device = query.device
    longest = (max(segments.queries), max(segments.keys))
    if "window" not in rule.memo:
        rule.memo["window"] = rule.window(longest[1], device)
    window = rule.memo["window"]
    is_flash = "flash" in rule.implementation
    kernel = None if rule.is_eager(kwargs) or kwargs.get("dropout") else varlen_kernel(query, value)
    if window is None or not (is_flash or kernel):
        with route.without_cudnn(device):
            return _attend_per_sequence(rule, module, query, key, value, segments, **kwargs)
    if device not in rule.memo:
        ends = [[0, *itertools.accumulate(counts)] for counts in (segments.queries, segments.keys)]
        rule.memo[device] = [torch.tensor(each, dtype=torch.int32, device=device) for each in ends]
    if kernel and not is_flash:
        options = {"window_size": (-1 if window == math.inf else window - 1, 0), "scale": kwargs.get("scaling")}
        return kernel(query, key, value, *rule.memo[device], *longest, **options)
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    kwargs.update(zip(names, (*rule.memo[device], *longest), strict=True))
    kwargs["position_ids"] = None
    return _attend_with_model_flash(rule, module, query, key, value, **kwargs)


def varlen_kernel(query: Tensor, value: Tensor) -> Callable[..., Tensor] | None:
    """Return PyTorch's variable-length Flash Attention, or None if it cannot run on these tensors.

    The kernel's causal mask aligns the last query with the last key.
    """
    size = query.shape[-1]
    if not (query.is_cuda and query.element_size() == 2 and size == value.shape[-1] <= 256 and size % 8 == 0):
        return None
    if torch.version.hip or torch.cuda.get_device_capability(query.device) < (8, 0):
        return None
    return _installed_varlen()


def eager(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, **kwargs: Any) -> Tensor:
    """Call the model's own eager attention, from (batch, heads, tokens, dim) to (batch, tokens, heads, dim)."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, bias, **kwargs)[0]


def as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask to an additive one."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def shares_heads(device: torch.device) -> bool:
    """Return whether SDPA should be given grouped key heads (`enable_gqa`) instead of repeated ones.

    On an accelerator, `enable_gqa` falls back to the quadratic kernel with a mask, in float32 or on an older GPU.
    """
    return device.type == "cpu"


@functools.cache
def _installed_varlen() -> Callable[..., Tensor] | None:
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    kernel: Any = varlen_attn
    options = inspect.signature(kernel).parameters
    if "enable_gqa" in options:
        return functools.partial(kernel, enable_gqa=True)

    def with_all_heads(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        group = query.shape[1] // key.shape[1]
        return kernel(query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), *args, **kwargs)

    return with_all_heads if "window_size" in options else None


def _attend_with_model_flash(rule: MaskRule, module: Any, *states: Tensor, **kwargs: Any) -> Tensor:
    """Call the model's own Flash Attention, which supports soft caps and sinks.

    That function finds its kernel by the name in the config, so the original name is put back during the call.
    """
    ours = module.config._attn_implementation
    module.config._attn_implementation = rule.implementation
    try:
        attention = ALL_ATTENTION_FUNCTIONS[rule.implementation]
        return attention(module, *(each.transpose(0, 1)[None] for each in states), None, **kwargs)[0][0]
    finally:
        route.restore(module.config, ours)


def _attend_per_sequence(
    rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, segments: _Segments, **kwargs: Any
) -> Tensor:
    is_eager = rule.is_eager(kwargs)
    outputs = []
    parts = query.split([*segments.queries]), key.split([*segments.keys]), value.split([*segments.keys])
    for queries, keys, values in zip(*parts, strict=True):
        stop = len(keys) - len(queries)
        for chunk in queries.split(_QUERIES_PER_CALL):
            start = stop
            stop = stop + len(chunk)
            q, k, v = (each.transpose(0, 1)[None] for each in (chunk, keys[:stop], values[:stop]))
            is_causal = start == 0 and rule.memo["window"] == math.inf and not is_eager
            bias = None if is_causal else _cached_bias(rule, start, stop, query)
            if is_eager:
                outputs.append(eager(module, q, k, v, bias, **kwargs)[0])
            else:
                outputs.append(_sdpa(q, k, v, bias, kwargs)[0].transpose(0, 1))
    return torch.cat(outputs)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and not shares_heads(query.device):
        key = key.repeat_interleave(group, 1)
        value = value.repeat_interleave(group, 1)
    options: dict[str, Any] = {"scale": kwargs.get("scaling"), "enable_gqa": query.shape[1] != key.shape[1]}
    return scaled_dot_product_attention(query, key, value, bias, kwargs.get("dropout", 0.0), bias is None, **options)


def _cached_bias(rule: MaskRule, start: int, stop: int, like: Tensor) -> Tensor:
    """Return the additive mask of the queries from `start` to `stop`: (1, 1, queries, stop)."""
    name = (start, stop, like.device)
    if name not in rule.memo:
        keys = torch.arange(stop, device=like.device)
        rule.memo[name] = as_bias(rule.allows(keys[start:, None], keys[None, :]), like.dtype)[None, None]
    return rule.memo[name]


def _shared_prefixes(tokens: np.ndarray, real: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each sequence, the earlier one that shares its longest prefix, and the length of that prefix."""
    sources, shared = np.zeros((2, len(tokens)), dtype=np.int64)
    for row in range(1, len(tokens)):
        common = np.logical_and.accumulate((tokens[:row] == tokens[row]) & real[row], axis=1).sum(axis=1)
        sources[row] = common.argmax()
        shared[row] = common.max()
    return sources, shared
