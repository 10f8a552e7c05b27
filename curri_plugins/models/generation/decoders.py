"""The engine's two decoders: a fast one with our own cache, and a plain one for any model."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.attention import route
from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import MaskRule
from curri_plugins.models.generation.cache import Block
from curri_plugins.models.generation.draw import Generation, Request
from curri_plugins.models.network import Network, host_index

# The token ids on which the fast decoder is compared with a plain forward pass.
_PROBE_SEQUENCES = ([5, 9, 4, 7, 6], [9, 3, 11], [10, 12, 14, 13])

# The names under which models take and return their cache.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


class Decoder(Protocol):
    """Runs one model token by token, and holds its cache. All logits are (rows, vocabulary)."""

    refills: bool
    """Whether new rows can be admitted while others are live."""
    shares_prompts: bool
    """Whether a prompt is cached once for all of its rows."""

    @property
    def rows(self) -> list[Generation]: ...

    @property
    def tokens_held(self) -> int: ...

    def admit(self, rows: Sequence[Generation]) -> Tensor:
        """Append `rows`, prefill their prompts, and return the logits of their first tokens."""

    def step(self, tokens: Tensor) -> Tensor:
        """Feed in the newest token of each live row, and return the logits of the next tokens."""

    def release_finished(self) -> None: ...


def open_decoder(network: Network) -> Decoder:
    return RoutedDecoder(network) if can_be_routed(network) else _PlainDecoder(network)


def can_be_routed(network: Network) -> bool:
    """Return whether the fast decoder gives correct results for this model. The check runs once per network."""
    if network.can_be_routed is None:
        is_possible = route.why_not_routable(network.base, decodes=True) is None
        fault = _routing_fault(network) if is_possible else None
        network.can_be_routed = is_possible and fault is None
        if fault:
            ranks.notify(f"{type(network.base).__name__} samples with its own cache, since our fast decoder {fault}.")
    return network.can_be_routed


class RoutedDecoder:
    """The fast decoder, which routes attention to our own cache."""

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
        block = Block(rows, self._network.device)
        self.blocks.append(block)
        prefill = _Prefill(block, self._network.device)
        inputs = prefill.packed.model_inputs()
        kept = host_index(prefill.last_tokens)
        logits = self._network(prefill, **inputs, use_cache=False, logits_to_keep=kept).logits
        return logits[0, [number for number, tree in enumerate(block.trees) for _ in tree]]

    def step(self, tokens: Tensor, beside: Sequence[Block] = ()) -> Tensor:
        """Return the logits of the next tokens.

        `beside` holds the blocks of another view of the same model. Their rows follow ours in the same forward pass.
        """
        blocks = [*self.blocks, *beside]
        tokens = tokens.to(self._network.device)[:, None]
        positions = torch.cat([block.advance() for block in blocks])[:, None]
        inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
        return self._network(_Step(blocks), **inputs, use_cache=False).logits[:, 0]

    def release_finished(self) -> None:
        for block in self.blocks:
            block.release_finished()
        self.blocks = [block for block in self.blocks if block.trees]


class _PlainDecoder:
    """The fallback decoder, which uses the model's own cache on a left-padded batch."""

    refills = shares_prompts = False

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if network.takes(name)), "past_key_values")
        self._cache: Any = None
        self._mask = torch.empty(0)
        self.rows: list[Generation] = []

    @property
    def tokens_held(self) -> int:
        return len(self.rows) * max((row.request.width for row in self.rows), default=0)

    def admit(self, rows: Sequence[Generation]) -> Tensor:
        prompts = list(dict.fromkeys(row.request.prompt for row in rows))
        width = max(map(len, prompts))
        padded = [(-1,) * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=self._network.device)
        self._mask = (tokens >= 0).long()
        self._cache = None
        self.rows = list(rows)
        logits = self._forward(tokens.clamp(min=0))
        prompt_of_row = [prompts.index(row.request.prompt) for row in rows]
        self._select(prompt_of_row)
        return logits[prompt_of_row]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._forward(tokens.to(self._network.device)[:, None])

    def release_finished(self) -> None:
        live = [slot for slot, row in enumerate(self.rows) if not row.finished]
        if 0 < len(live) < len(self.rows):
            self._select(live)
        self.rows = [self.rows[slot] for slot in live]

    def _select(self, slots: list[int]) -> None:
        self._mask = self._mask[slots]
        self._cache.reorder_cache(torch.tensor(slots, device=self._mask.device))

    def _forward(self, tokens: Tensor) -> Tensor:
        # A purely recurrent model takes a mask of the new tokens only. Attention takes one of all tokens so far.
        mask = self._mask[:, -tokens.shape[1] :] if self._cache_argument == "cache_params" else self._mask
        optional = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :], "logits_to_keep": 1}
        inputs: dict[str, Any] = {name: value for name, value in optional.items() if self._network.takes(name)}
        inputs[self._cache_argument] = self._cache
        outputs = self._network(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self._cache = next((outputs[name] for name in _CACHE_ARGUMENTS if name in outputs), None)
        if not hasattr(self._cache, "reorder_cache"):
            raise CurriError(
                f"curri-plugins cannot sample from {type(self._network.base).__name__}: it returns no cache that can "
                "be reordered. Use a causal language model, or plugins that do not sample, such as "
                "prompt_scorer='length'."
            )
        return outputs.logits[:, -1]


class _Prefill:
    """The route that computes each distinct prompt once, and stores its keys and values in the block."""

    def __init__(self, block: Block, device: torch.device) -> None:
        prompts = [tree[0].request.prompt for tree in block.trees]
        self.block = block
        self.packed = Packed(prompts, device)
        self.last_tokens = self.packed.indices[range(len(prompts)), [len(ids) - 1 for ids in prompts]]

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        indices = self.packed.indices.to(key.device)
        # Under autocast the rotary embedding leaves keys in float32, which attention would cast at every token.
        self.block.add_layer(*(states[0][:, indices].transpose(0, 1) for states in (key.to(value.dtype), value)))
        return self.packed.attend(rule, module, query, key, value, **kwargs)


class _Step:
    """The route for one new token of every live row. Only attention is computed block by block."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.sizes = [len(block.rows) for block in blocks]
        self.layer = itertools.count()

    def attend(
        self, rule: MaskRule, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **kwargs: Any
    ) -> Tensor:
        layer = next(self.layer)
        if len(self.blocks) == 1:
            return self.blocks[0].attend(layer, rule, module, query, key, value, **kwargs)
        parts = zip(self.blocks, *(states.split(self.sizes) for states in (query, key, value)), strict=True)
        return torch.cat([block.attend(layer, rule, module, *states, **kwargs) for block, *states in parts])


def _routing_fault(network: Network) -> str | None:
    """Compare the fast decoder with a plain pass on a few short sequences. Return how it differs, or None."""
    sequences = [[token % network.vocabulary_size for token in tokens] for tokens in _PROBE_SEQUENCES]
    inputs = [torch.tensor([sequence], device=network.device) for sequence in sequences]
    with route.first_attention_inputs(network.base) as plain:
        outputs = [network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False) for ids in inputs]
    expected = torch.stack([output.logits[0, -2:] for output in outputs])
    rows = [Generation(Request(tuple(sequence[:-1]), 0, 2)) for sequence in sequences]
    decoder = RoutedDecoder(network)
    try:
        with route.first_attention_inputs(network.base) as routed:
            first = decoder.admit(rows)
            found = torch.stack([first, decoder.step(torch.stack([ids[0, -1] for ids in inputs]))], dim=1)
    except torch.OutOfMemoryError:
        raise
    except route.ROUTING_ERRORS as error:
        return f"fails on it ({type(error).__name__}: {error})"
    if plain:  # The prefill has all prompts concatenated in one row, and the step has one row for each last token.
        both = [*zip(*plain, strict=True)]
        wanted = [torch.cat([each[:, :-1] for each in values], 1) for values in both]
        wanted += [torch.cat([each[:, -1:] for each in values]) for values in both]
        if not route.are_close([value for values in routed for value in values], wanted):
            return "gives its tokens other positions"
    # Logits that a cast to 16 bits leaves unchanged were computed in 16 bits, whatever their dtype is now.
    is_low_precision = any(
        torch.equal(expected.to(dtype).to(expected), expected) for dtype in (torch.bfloat16, torch.float16)
    )
    # In 16 bits, rounding alone sometimes causes a large error on such meaningless input. A wrong route always does.
    allowed_mismatches = 1 if is_low_precision else 0
    agreements = [
        route.outputs_agree(ours, theirs, is_low_precision) for ours, theirs in zip(found, expected, strict=True)
    ]
    return None if agreements.count(False) <= allowed_mismatches else "gives it other logits"
