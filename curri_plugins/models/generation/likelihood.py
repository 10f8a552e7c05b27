"""Computes log-probabilities and other per-token values of given responses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import rope_switch, split_at
from curri_plugins.models.generation.decoders import can_be_routed
from curri_plugins.models.network import Diverged, Network, host_index

# Tokens per forward pass. Each may need logits for the whole vocabulary.
_TOKENS_PER_BATCH = 2048
# Tokens per call of `measure`. Each needs several float32 vectors of the vocabulary's size, which on a CPU should fit
# in its cache.
_TOKENS_PER_MEASURE = 128
_TOKENS_PER_MEASURE_ON_CPU = 8

Ids = Sequence[int]
# The token ids of each sequence, and the index at which its response starts.
Sequences = Sequence[tuple[Ids, int]]


def log_probs(network: Network, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[list[float]]:
    """Return the log-probability of each token of each response."""
    return per_token([network], prompts, responses, log_prob_of)


def log_prob_of(tokens: Tensor, logits: Tensor) -> Tensor:
    """Return the log-probability of each of `tokens`, (count,), under `logits`, (count, vocabulary)."""
    return logits.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]


def per_token(
    networks: Sequence[Network], prompts: Sequence[Ids], responses: Sequence[Ids], measure: Callable[..., Tensor]
) -> list[list[Any]]:
    """Return `measure(tokens, *logits)` for each token of each response.

    `measure` gets the tokens, (count,), and from each network the float32 logits that predict them, (count,
    vocabulary).
    """
    sequences = [([*prompt, *response], len(prompt)) for prompt, response in zip(prompts, responses, strict=True)]
    results: list[list[Any]] = [[] for _ in sequences]
    with ExitStack() as stack:
        for network in networks:
            stack.enter_context(network.evaluating())
        for batch in _batches(networks, sequences):
            batch_sequences = [sequences[row] for row in batch]
            tokens = _labels(batch_sequences, networks[0].device)
            predictions = [_response_logits(network, batch_sequences) for network in networks]
            size = _TOKENS_PER_MEASURE_ON_CPU if tokens.is_cpu else _TOKENS_PER_MEASURE
            parts = []
            for start in range(0, len(tokens), size):
                part = slice(start, start + size)
                logits = (values[rows[part]].to(tokens.device, torch.float32) for values, rows in predictions)
                parts.append(measure(tokens[part], *logits))
            found = torch.cat(parts).cpu()
            if found.isnan().any():
                raise Diverged
            for row, values in zip(batch, found.split([len(responses[row]) for row in batch]), strict=True):
                results[row] = values.tolist()
    return results


def response_log_probs(network: Network, sequences: Sequences) -> Tensor:
    """Return the total log-probability of each response, with gradients: (sequences,)."""
    logits, rows = _response_logits(network, sequences)
    logits = logits.float()
    values = logits[rows, _labels(sequences, logits.device)] - logits.logsumexp(-1)[rows]
    owners = torch.tensor(_sequence_of_each_token(sequences), dtype=torch.long, device=values.device)
    return values.new_zeros(len(sequences)).index_add(0, owners, values)


def _response_logits(network: Network, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """Return logits, and for each response token the index of the logits that predict it.

    This runs one forward pass, which is packed if the model supports that.
    """
    device = network.device
    owners = _sequence_of_each_token(sequences)
    positions = [position - 1 for ids, start in sequences for position in range(start, len(ids))]
    with torch.no_grad():
        can_pack = can_be_routed(network)
    if can_pack:
        packed = Packed([ids for ids, _ in sequences], device)
        kept, rows = packed.indices[owners, positions].unique(return_inverse=True)
        logits = network(packed, **packed.model_inputs(), use_cache=False, logits_to_keep=host_index(kept)).logits[0]
        return logits.to(device), rows
    width = max(len(ids) for ids, _ in sequences)
    # Padding is on the right, where no model needs position ids to ignore it.
    tokens = torch.tensor([[*ids, *[-1] * (width - len(ids))] for ids, _ in sequences], device=device)
    inputs: dict[str, Any] = {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": (tokens >= 0).long(),
        "use_cache": False,
    }
    if network.takes("logits_to_keep"):
        inputs["logits_to_keep"] = width - min(positions, default=0)
    logits = network(**inputs).logits
    logits = logits[owners, [position - width for position in positions]]
    return logits.to(device), torch.arange(len(owners), device=device)


def _sequence_of_each_token(sequences: Sequences) -> list[int]:
    return [number for number, (ids, start) in enumerate(sequences) for _ in ids[start:]]


def _labels(sequences: Sequences, device: torch.device) -> Tensor:
    return torch.tensor([token for ids, start in sequences for token in ids[start:]], dtype=torch.long, device=device)


def _batches(networks: Sequence[Network], sequences: Sequences) -> Iterator[list[int]]:
    """Yield batches of indices into `sequences`.

    With packing, the responses to a prompt stay together, and the prompt counts once. With padding, sequences of
    similar length stay together.
    """
    lengths = {row: len(ids) for row, (ids, start) in enumerate(sequences) if ids[start:]}
    can_pack = bool(lengths) and all(map(can_be_routed, networks))
    prompts = [tuple(ids[:start]) for ids, start in sequences]
    for rows in split_at(rope_switch(networks[0].base), lengths):
        batch: list[int] = []
        size = 0
        for row in sorted(rows, key=prompts.__getitem__) if can_pack else rows:
            added = lengths[row]
            if batch and not can_pack:
                added = lengths[batch[0]]  # The row is padded to the length of the first, which is the longest.
            elif batch and prompts[batch[-1]] == prompts[row]:
                added -= len(prompts[row])
            if batch and size + added > _TOKENS_PER_BATCH:
                yield batch
                batch = []
                size = 0
                added = lengths[row]
            batch.append(row)
            size += added
        yield batch
