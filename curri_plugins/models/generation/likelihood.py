"""What models say of given responses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import rope_switch, split_at
from curri_plugins.models.generation.decoders import can_be_routed
from curri_plugins.models.network import Diverged, Network, host_index

_TOKENS_PER_BATCH = 2048  # Each may have a vocabulary of logits.
# Tokens that are measured at once. Each takes several such vectors in float32, which on a CPU should fit its cache.
_MEASURED_AT_ONCE = 128
_MEASURED_AT_ONCE_ON_CPU = 8

Ids = Sequence[int]
Sequences = Sequence[tuple[Ids, int]]
"""Each one's tokens, and where its response starts."""


def log_probs(network: Network, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[list[float]]:
    """For each token of each response."""
    return per_token([network], prompts, responses, log_prob_of)


def log_prob_of(tokens: Tensor, logits: Tensor) -> Tensor:
    """(count,) and (count, vocabulary) to (count,)."""
    return logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]


def per_token(
    networks: Sequence[Network], prompts: Sequence[Ids], responses: Sequence[Ids], measure: Callable[..., Tensor]
) -> list[list[Any]]:
    """`measure(tokens, *logits)` for each token of each response, with the logits by which the networks predict it."""
    sequences = [([*prompt, *response], len(prompt)) for prompt, response in zip(prompts, responses, strict=True)]
    results: list[list[Any]] = [[] for _ in sequences]
    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(network.evaluating())
        for batch in _batches(networks, sequences):
            some = [sequences[row] for row in batch]
            tokens = _labels(some, networks[0].device)
            predictions = [_logits(network, some) for network in networks]
            size = _MEASURED_AT_ONCE_ON_CPU if tokens.is_cpu else _MEASURED_AT_ONCE
            parts = [
                measure(
                    tokens[part], *(values[rows[part]].to(tokens.device, torch.float32) for values, rows in predictions)
                )
                for part in (slice(start, start + size) for start in range(0, len(tokens), size))
            ]
            if (found := torch.cat(parts).cpu()).isnan().any():
                raise Diverged
            for row, values in zip(batch, found.split([len(responses[row]) for row in batch]), strict=True):
                results[row] = values.tolist()
    return results


def response_log_probs(network: Network, sequences: Sequences) -> Tensor:
    """Of each whole response, with gradients: (sequences,)."""
    logits, rows = _logits(network, sequences)
    logits = logits.float()
    values = logits[rows, _labels(sequences, logits.device)] - logits.logsumexp(-1)[rows]
    owners = torch.tensor(_owners(sequences), dtype=torch.long, device=values.device)
    return values.new_zeros(len(sequences)).index_add(0, owners, values)


def _logits(network: Network, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Logits, and which of them predicts each token of each response. One pass, packed if the model allows."""
    device, owners = network.device, _owners(sequences)
    positions = [position - 1 for ids, start in sequences for position in range(start, len(ids))]
    with torch.no_grad():
        packs = can_be_routed(network)
    if packs:
        packed = Packed([ids for ids, _ in sequences], device)
        kept, rows = packed.indices[owners, positions].unique(return_inverse=True)
        logits = network(packed, **packed.model_inputs(), use_cache=False, logits_to_keep=host_index(kept)).logits[0]
        return logits.to(device), rows
    width = max(len(ids) for ids, _ in sequences)
    # Padding is on the right, where no model needs position ids to ignore it.
    tokens = torch.tensor([[*ids, *[-1] * (width - len(ids))] for ids, _ in sequences], device=device)
    last: dict[str, Any] = {"logits_to_keep": width - min(positions, default=0)}
    inputs: dict[str, Any] = {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": (tokens >= 0).long(),
        "use_cache": False,
    }
    logits = network(**inputs | (last if network.takes("logits_to_keep") else {})).logits
    logits = logits[owners, [position - width for position in positions]]
    return logits.to(device), torch.arange(len(owners), device=device)


def _owners(sequences: Sequences) -> list[int]:
    return [number for number, (ids, start) in enumerate(sequences) for _ in ids[start:]]


def _labels(sequences: Sequences, device: torch.device) -> Tensor:
    return torch.tensor([token for ids, start in sequences for token in ids[start:]], dtype=torch.long, device=device)


def _batches(networks: Sequence[Network], sequences: Sequences) -> Iterator[list[int]]:
    """Packed, a prompt's responses stay together, and it counts once. Padded, rows of like length do."""
    lengths = {row: len(ids) for row, (ids, start) in enumerate(sequences) if ids[start:]}
    packs = bool(lengths) and all(map(can_be_routed, networks))
    prompts = [tuple(ids[:start]) for ids, start in sequences]
    for rows in split_at(rope_switch(networks[0].base), lengths):
        batch, size = list[int](), 0
        for row in sorted(rows, key=prompts.__getitem__) if packs else rows:
            is_shared = bool(batch) and prompts[batch[-1]] == prompts[row]
            added = lengths[row] - is_shared * len(prompts[row]) if packs else lengths[(batch or [row])[0]]
            if batch and size + added > _TOKENS_PER_BATCH:
                yield batch
                batch, size, added = [], 0, lengths[row]
            batch.append(row)
            size += added
        yield batch
