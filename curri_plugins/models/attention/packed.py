"""A batch of sequences as one row of tokens: no padding, and a shared prefix only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from curri_plugins.models.attention import kernels
from curri_plugins.models.attention.route import MaskRule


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
        self._segments = kernels.Segments((lengths - shared)[adds].tolist(), lengths[adds].tolist())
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
        return kernels.attend(rule, module, queries, keys, values, self._segments, **kwargs)[None]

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
