"""The key-value cache of the fast decoder.

The rows of one prompt share a *tree*: the prompt, followed by their tokens in the order in which they were drawn. A
mask lets each row see only the prompt and its own tokens, so one matrix product serves all of them. A *block* holds the
trees that were admitted together.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from curri_plugins.models.attention import packed
from curri_plugins.models.attention.route import MaskRule
from curri_plugins.models.generation.draw import Generation, Request

# The range of rows per tree.
_MIN_BRANCHES = 2
_MAX_BRANCHES = 16
# The keys and values get room for at least this many more tokens at a time. Most completions end before their limit.
_MIN_GROWTH = 128
# The owners of cache slots that belong to no single row.
_PROMPT = -1
_UNUSED = -2


def trees_of(rows: Sequence[Generation]) -> list[list[Generation]]:
    """Group adjacent rows that have the same prompt into trees."""
    trees = []
    for _, adjacent in itertools.groupby(rows, lambda row: row.request.prompt):
        group = list(adjacent)
        size = _best_branches(group[0].request)
        trees += [group[start : start + size] for start in range(0, len(group), size)]
    return trees


def _best_branches(request: Request) -> int:
    """Return how many rows should share a tree.

    With more, the prompt's keys are read less often, but each row attends over more of its siblings' masked keys. The
    two costs balance at a multiple of √(prompt / completion). A power of two divides the usual groups evenly.
    """
    best = 4 * math.sqrt(len(request.prompt) / request.max_new_tokens)
    return min(max(2 ** round(math.log2(max(best, 1))), _MIN_BRANCHES), _MAX_BRANCHES)


def width_of(tree: Sequence[Generation]) -> int:
    """Return the largest number of tokens that a tree will hold."""
    return len(tree[0].request.prompt) + sum(row.request.max_new_tokens - 1 for row in tree)


class Block:
    """The keys and values of rows that were admitted together."""

    # Each of these has one entry per live row.
    _tree_of_row: Tensor
    _branch_of_row: Tensor  # The row's index among the live rows of its tree.
    _number_of_row: Tensor  # The row's id in `_owners`.
    _positions: Tensor  # The position of its newest token in its sequence.
    _slots: Tensor  # The cache slot of its newest token.
    _strides: Tensor  # The distance to its next slot.

    def __init__(self, rows: Sequence[Generation], device: torch.device) -> None:
        # The live trees, each with its live rows. They occupy the first entries of every tensor.
        self.trees = trees_of(rows)
        self._device = device
        self._lengths = [len(tree[0].request.prompt) for tree in self.trees]
        self._numbers = {row: number for number, row in enumerate(rows)}
        self._steps = 0
        columns = torch.arange(max(map(width_of, self.trees)), device=device)
        # The id of the row that each slot belongs to: (trees, width).
        self._owners = torch.where(columns < torch.tensor(self._lengths, device=device)[:, None], _PROMPT, _UNUSED)
        # The position of each slot's token in its row's sequence: (trees, width).
        self._token_positions = columns.repeat(len(self.trees), 1)
        # Keys and values alternately, each (trees, heads, width, dim), in the order of the model's attention calls.
        self._stores: list[Tensor] = []
        self._index_rows()

    @property
    def rows(self) -> list[Generation]:
        return [row for tree in self.trees for row in tree]

    @property
    def tokens_held(self) -> int:
        """The tokens that the cache may grow to."""
        return self._owners.numel()

    def add_layer(self, *prompts: Tensor) -> None:
        """Start the cache of the next layer from the prompts' keys and values, each (trees, heads, tokens, dim)."""
        self._stores += map(self._grown, prompts)

    def advance(self) -> Tensor:
        """Assign a slot to the next token of each row, and return the positions of those tokens: (rows,)."""
        self._positions = self._positions + 1
        self._slots = self._slots + self._strides
        self._owners[self._tree_of_row, self._slots] = self._number_of_row
        self._token_positions[self._tree_of_row, self._slots] = self._positions
        self._lengths = [length + len(tree) for length, tree in zip(self._lengths, self.trees, strict=True)]
        self._steps += 1
        if max(self._lengths) > self._stores[0].shape[2]:
            for index, store in enumerate(self._stores):  # One at a time, so that only one is held twice.
                self._stores[index] = self._grown(store[: len(self.trees)])
        return self._positions

    def attend(
        self, layer: int, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """Cache and attend for each row's newest token, from (rows, heads, 1, dim) to (rows, 1, heads, dim)."""
        device = query.device
        is_eager = rule.is_eager(kwargs)
        cached = []
        trees = self._tree_of_row.to(device)
        slots = self._slots.to(device)
        for store, new in zip(self._stores[2 * layer : 2 * layer + 2], (key, value), strict=True):
            store[trees, :, slots] = new[:, :, 0].to(store.dtype)
            cached.append(store[: len(self.trees), :, : max(self._lengths)])
        queries = query[:, :, 0][self._members.to(device)].transpose(1, 2).to(value.dtype)
        # Query heads that share a key head are treated as extra queries of that head, so that no key is copied.
        group = 1 if is_eager else query.shape[1] // key.shape[1]
        name = (self, device, group)
        if name not in rule.memo:
            rule.memo[name] = packed.as_bias(self._allowed(rule).to(device), value.dtype).repeat(1, group, 1)[:, None]
        if is_eager:
            outputs = packed.eager(module, queries, cached[0], cached[1], rule.memo[name], **kwargs)
        else:
            folded = queries.reshape(len(queries), key.shape[1], -1, query.shape[3])
            outputs = scaled_dot_product_attention(
                folded, cached[0], cached[1], rule.memo[name], scale=kwargs.get("scaling")
            )
            outputs = outputs.reshape(*queries.shape[:3], -1).transpose(1, 2)
        return outputs[trees, self._branch_of_row.to(device)][:, None]

    def release_finished(self) -> None:
        """Drop the finished rows. Their tokens stay in the cache until their whole tree has finished."""
        if not any(row.finished for row in self.rows):
            return
        trees = [[row for row in tree if not row.finished] for tree in self.trees]
        live = [slot for slot, tree in enumerate(trees) if tree]
        holes = [slot for slot in range(len(live)) if not trees[slot]]
        movers = live[len(live) - len(holes) :]
        for hole, mover in zip(holes, movers, strict=True):
            trees[hole] = trees[mover]
            self._lengths[hole] = self._lengths[mover]
        self.trees = trees[: len(live)]
        self._lengths = self._lengths[: len(live)]
        if not live:
            return
        if holes:
            moves = torch.tensor([holes, movers], device=self._device)
            for store in (self._owners, self._token_positions, *self._stores):
                store[moves[0].to(store.device)] = store[moves[1].to(store.device)]
        if len(live) <= len(self._owners) // 2:
            self._owners = self._owners[: len(live)]
            self._token_positions = self._token_positions[: len(live)]
            for index, store in enumerate(self._stores):
                self._stores[index] = store[: len(live)].clone()
        self._index_rows()

    def _grown(self, store: Tensor) -> Tensor:
        """Return a copy of keys or values with room for more tokens."""
        width = store.shape[2]
        growth = min(max(_MIN_GROWTH, width // 2), self._owners.shape[1] - width)
        return pad(store, (0, 0, 0, growth)).contiguous()

    def _allowed(self, rule: MaskRule) -> Tensor:
        """Return which cached tokens each row may attend to: (trees, branches, tokens)."""
        owners, token_positions = (
            each[: len(self.trees), None, : max(self._lengths)] for each in (self._owners, self._token_positions)
        )
        numbers, positions = (each[self._members][:, :, None] for each in (self._number_of_row, self._positions))
        return ((owners == _PROMPT) | (owners == numbers)) & rule.allows(positions, token_positions)

    def _index_rows(self) -> None:
        """Rebuild the per-row tensors after the live rows have changed."""
        row_fields: list[tuple[int, ...]] = []
        members = []
        branches = max(map(len, self.trees))
        for number, (tree, length) in enumerate(zip(self.trees, self._lengths, strict=True)):
            # A tree with fewer rows than the others is padded by repeating its last row.
            members.append([len(row_fields) + min(branch, len(tree) - 1) for branch in range(branches)])
            position = len(tree[0].request.prompt) + self._steps - 1
            row_fields += [
                (number, branch, self._numbers[row], position, length - len(tree) + branch, len(tree))
                for branch, row in enumerate(tree)
            ]
        self._members = torch.tensor(members, device=self._device)
        columns = torch.tensor(row_fields, device=self._device).T
        self._tree_of_row, self._branch_of_row, self._number_of_row, self._positions, self._slots, self._strides = (
            columns
        )
