"""The keys and values of rows that came in together.

A prompt's rows share one *tree*: the prompt, and then their tokens in the order in which they were drawn. A mask shows
each row the prompt and its own tokens, so that one product serves them all.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from curri_plugins.models.attention import packed
from curri_plugins.models.attention.route import MaskRule
from curri_plugins.models.generation.draw import Generation

_MAX_BRANCHES = 16  # The work on tokens that the mask hides grows with the square of this.
_PROMPT, _UNUSED = -1, -2


def trees_of(rows: Sequence[Generation]) -> list[list[Generation]]:
    """Neighbours with the same prompt."""
    groups = (list(group) for _, group in itertools.groupby(rows, lambda row: row.request.prompt))
    return [group[start : start + _MAX_BRANCHES] for group in groups for start in range(0, len(group), _MAX_BRANCHES)]


def width_of(tree: Sequence[Generation]) -> int:
    """The most tokens that it will hold."""
    return len(tree[0].request.prompt) + sum(row.request.max_new_tokens - 1 for row in tree)


class Block:
    # For each live row: its tree, its place and its number there, its newest token's position and slot, and the
    # distance to its next slot.
    _tree_of_row: Tensor
    _branch_of_row: Tensor
    _number_of_row: Tensor
    _positions: Tensor
    _slots: Tensor
    _strides: Tensor

    def __init__(self, rows: Sequence[Generation], device: torch.device) -> None:
        self.trees, self._device = trees_of(rows), device
        """Those that are live, with their live rows. They are at the front of every tensor."""
        self._lengths = [len(tree[0].request.prompt) for tree in self.trees]
        self._numbers, self._steps = {row: number for number, row in enumerate(rows)}, 0
        columns = torch.arange(max(map(width_of, self.trees)), device=device)
        self._owners = torch.where(columns < torch.tensor(self._lengths, device=device)[:, None], _PROMPT, _UNUSED)
        self._places = columns.repeat(len(self.trees), 1)
        """(trees, width), like the owners: each token's position in its row's sequence."""
        self._stores: list[Tensor] = []
        """Keys and values by turns, each (trees, heads, width, dim), in the order of the model's attention calls."""
        self._index()

    @property
    def rows(self) -> list[Generation]:
        return [row for tree in self.trees for row in tree]

    @property
    def tokens_held(self) -> int:
        return self._owners.numel()

    def add_layer(self, *prompts: Tensor) -> None:
        """The keys and the values of the prompts, each (trees, heads, tokens, dim)."""
        for states in prompts:
            self._stores.append(states.new_zeros(*states.shape[:2], self._owners.shape[1], states.shape[3]))
            self._stores[-1][:, :, : states.shape[2]] = states

    def advance(self) -> Tensor:
        """Give each row's next token a slot. Returns their positions: (rows,)."""
        self._positions, self._slots = self._positions + 1, self._slots + self._strides
        self._owners[self._tree_of_row, self._slots] = self._number_of_row
        self._places[self._tree_of_row, self._slots] = self._positions
        self._lengths = [length + len(tree) for length, tree in zip(self._lengths, self.trees, strict=True)]
        self._steps += 1
        return self._positions

    def attend(
        self, layer: int, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        """Each row's newest token, (rows, heads, 1, dim), to (rows, 1, heads, dim)."""
        device, is_eager, seen = query.device, rule.is_eager(kwargs), []
        trees, slots = self._tree_of_row.to(device), self._slots.to(device)
        for store, new in zip(self._stores[2 * layer : 2 * layer + 2], (key, value), strict=True):
            store[trees, :, slots] = new[:, :, 0].to(store.dtype)
            seen.append(store[: len(self.trees), :, : max(self._lengths)])
        queries = query[:, :, 0][self._members.to(device)].transpose(1, 2).to(value.dtype)
        # Query heads that share a key head pose as its several tokens, so that no key is copied for them.
        group = 1 if is_eager else query.shape[1] // key.shape[1]
        if (name := (self, device, group)) not in rule.memo:
            rule.memo[name] = packed.as_bias(self._allowed(rule).to(device), value.dtype).repeat(1, group, 1)[:, None]
        if is_eager:
            outputs = packed.eager(module, queries, seen[0], seen[1], rule.memo[name], **kwargs)
        else:
            folded = queries.reshape(len(queries), key.shape[1], -1, query.shape[3])
            outputs = scaled_dot_product_attention(
                folded, seen[0], seen[1], rule.memo[name], scale=kwargs.get("scaling")
            )
            outputs = outputs.reshape(*queries.shape[:3], -1).transpose(1, 2)
        return outputs[trees, self._branch_of_row.to(device)][:, None]

    def release_finished(self) -> None:
        """A row's tokens stay until its whole tree has finished."""
        if not any(row.finished for row in self.rows):
            return
        trees = [[row for row in tree if not row.finished] for tree in self.trees]
        live = [slot for slot, tree in enumerate(trees) if tree]
        holes = [slot for slot in range(len(live)) if not trees[slot]]
        movers = live[len(live) - len(holes) :]
        for hole, mover in zip(holes, movers, strict=True):
            trees[hole], self._lengths[hole] = trees[mover], self._lengths[mover]
        self.trees, self._lengths = trees[: len(live)], self._lengths[: len(live)]
        if not live:
            return
        if holes:
            moves = torch.tensor([holes, movers], device=self._device)
            for store in (self._owners, self._places, *self._stores):
                store[moves[0].to(store.device)] = store[moves[1].to(store.device)]
        if len(live) <= len(self._owners) // 2:
            self._owners, self._places = self._owners[: len(live)], self._places[: len(live)]
            for index, store in enumerate(self._stores):
                self._stores[index] = store[: len(live)].clone()
        self._index()

    def _allowed(self, rule: MaskRule) -> Tensor:
        """(trees, branches, tokens)."""
        owners, places = (each[: len(self.trees), None, : max(self._lengths)] for each in (self._owners, self._places))
        numbers, positions = (each[self._members][:, :, None] for each in (self._number_of_row, self._positions))
        return ((owners == _PROMPT) | (owners == numbers)) & rule.allows(positions, places)

    def _index(self) -> None:
        facts, members, branches = list[tuple[int, ...]](), [], max(map(len, self.trees))
        for number, (tree, length) in enumerate(zip(self.trees, self._lengths, strict=True)):
            # A tree with fewer rows than others asks again for its last.
            members.append([len(facts) + min(branch, len(tree) - 1) for branch in range(branches)])
            position = len(tree[0].request.prompt) + self._steps - 1
            facts += [
                (number, branch, self._numbers[row], position, length - len(tree) + branch, len(tree))
                for branch, row in enumerate(tree)
            ]
        self._members = torch.tensor(members, device=self._device)
        columns = torch.tensor(facts, device=self._device).T
        self._tree_of_row, self._branch_of_row, self._number_of_row, self._positions, self._slots, self._strides = (
            columns
        )
