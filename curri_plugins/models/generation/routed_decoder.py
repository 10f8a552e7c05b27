"""The fast decoder: keys and values are ours, written in place, and rows come and go between tokens."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import MaskRule
from curri_plugins.models.generation.cache import Block
from curri_plugins.models.generation.rows import Generation
from curri_plugins.models.network import Network, host_index


class _Prefill:
    """Computes each distinct prompt once, and hands the block its keys and values."""

    def __init__(self, block: Block, device: torch.device) -> None:
        prompts = [tree[0].request.prompt for tree in block.trees]
        self.block, self.packed = block, Packed(prompts, device)
        self.last_tokens = self.packed.indices[range(len(prompts)), [len(ids) - 1 for ids in prompts]]

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        indices = self.packed.indices.to(key.device)
        # Under autocast the rotary embedding leaves keys in float32, which attention would cast at every token.
        self.block.add_layer(*(states[0][:, indices].transpose(0, 1) for states in (key.to(value.dtype), value)))
        return self.packed.attend(rule, module, query, key, value, **kwargs)


class _Step:
    """One new token for every live row. Only attention goes block by block."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.sizes, self.layer = blocks, [len(block.rows) for block in blocks], itertools.count()

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        layer = next(self.layer)
        if len(self.blocks) == 1:
            return self.blocks[0].attend(layer, rule, module, query, key, value, **kwargs)
        parts = zip(self.blocks, *(states.split(self.sizes) for states in (query, key, value)), strict=True)
        return torch.cat([block.attend(layer, rule, module, *states, **kwargs) for block, *states in parts])


class RoutedDecoder:
    refills = shares_prompts = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self.blocks: list[Block] = []

    @property
    def rows(self) -> list[Generation]:
        return [row for block in self.blocks for row in block.rows]

    @property
    def tokens_held(self) -> int:
        return sum(block.tokens_held for block in self.blocks)

    def admit(self, rows: Sequence[Generation]) -> Tensor:
        self.blocks.append(block := Block(rows, self._network.device))
        prefill = _Prefill(block, self._network.device)
        inputs = prefill.packed.model_inputs()
        kept = host_index(prefill.last_tokens)
        logits = self._network(prefill, **inputs, use_cache=False, logits_to_keep=kept).logits
        return logits[0, [number for number, tree in enumerate(block.trees) for _ in tree]]

    def step(self, tokens: Tensor, beside: Sequence[Block] = ()) -> Tensor:
        """The rows `beside` ours, those of another view of the same model, follow them in the same pass."""
        blocks, tokens = [*self.blocks, *beside], tokens.to(self._network.device)[:, None]
        positions = torch.cat([block.advance() for block in blocks])[:, None]
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        return self._network(_Step(blocks), **inputs, use_cache=False).logits[:, 0]

    def release_finished(self) -> None:
        for block in self.blocks:
            block.release_finished()
        self.blocks = [block for block in self.blocks if block.trees]
