"""What the engine needs of a decoder, and which one a model gets."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.models.attention import positions, route
from curri_plugins.models.generation.plain_decoder import PlainDecoder
from curri_plugins.models.generation.routed_decoder import RoutedDecoder
from curri_plugins.models.generation.rows import Generation, Request
from curri_plugins.models.network import Network

_SEQUENCES = ([5, 9, 4, 7, 6], [9, 3, 11], [10, 12, 14, 13])


class Decoder(Protocol):
    """One model's cache. Logits are (rows, vocabulary)."""

    refills: bool
    """Whether it can admit rows while others are live."""
    shares_prompts: bool
    """Whether it holds a prompt once for all its rows."""

    @property
    def rows(self) -> list[Generation]: ...

    @property
    def tokens_held(self) -> int: ...

    def admit(self, rows: Sequence[Generation]) -> Tensor:
        """Append `rows`, read their prompts, and return the logits of their first tokens."""

    def step(self, tokens: Tensor) -> Tensor:
        """Read each live row's newest token, and return the logits of its next."""

    def release_finished(self) -> None: ...


def open_decoder(network: Network) -> Decoder:
    return RoutedDecoder(network) if can_be_routed(network) else PlainDecoder(network)


def can_be_routed(network: Network) -> bool:
    if network.can_be_routed is None:
        is_possible = route.obstacle(network.base, decodes=True) is None
        fault = _routing_fault(network) if is_possible else None
        network.can_be_routed = is_possible and fault is None
        if fault:
            ranks.notify(f"{type(network.base).__name__} samples with its own cache, since our fast decoder {fault}.")
    return network.can_be_routed


def _routing_fault(network: Network) -> str | None:
    """Decode a few short sequences, and say how that differs from a plain pass. None means that it does not."""
    sequences = [[token % network.vocabulary_size for token in tokens] for tokens in _SEQUENCES]
    inputs = [torch.tensor([sequence], device=network.device) for sequence in sequences]
    with positions.first_attention_inputs(network.base) as plain:
        outputs = [network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False) for ids in inputs]
    expected = torch.stack([output.logits[0, -2:] for output in outputs])
    rows = [Generation(Request(tuple(sequence[:-1]), 0, 2)) for sequence in sequences]
    decoder = RoutedDecoder(network)
    try:
        with positions.first_attention_inputs(network.base) as routed:
            first = decoder.admit(rows)
            found = torch.stack([first, decoder.step(torch.stack([ids[0, -1] for ids in inputs]))], dim=1)
    except torch.OutOfMemoryError:
        raise
    except route.FAILURES as error:
        return f"fails on it ({type(error).__name__}: {error})"
    if plain:  # The prompts lie end to end in one row; then each row has its last token.
        both = [*zip(*plain, strict=True)]
        wanted = [torch.cat([each[:, :-1] for each in values], 1) for values in both]
        wanted += [torch.cat([each[:, -1:] for each in values]) for values in both]
        if not positions.are_close([value for values in routed for value in values], wanted):
            return "gives its tokens other positions"
    # Logits that survive a trip through 16 bits were computed in 16 bits, whatever their dtype says now.
    is_low_precision = any(
        torch.equal(expected.to(dtype).to(expected), expected) for dtype in (torch.bfloat16, torch.float16)
    )
    # In 16 bits, rounding alone can throw a model far off on such nonsense, now and then. A wrong route always does.
    agreements = [route.agree(ours, theirs, is_low_precision) for ours, theirs in zip(found, expected, strict=True)]
    return None if sum(agreements) >= len(agreements) - is_low_precision else "gives it other logits"
