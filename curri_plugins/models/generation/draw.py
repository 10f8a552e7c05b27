"""Requests for the engine, the responses while they grow, and drawing their tokens from logits."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from curri_plugins.base.checks import Count, Positive, PositiveShare, checked
from curri_plugins.plugins.protocols import POLICY, Source


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    seed: int
    max_new_tokens: int
    source: Source = POLICY
    is_chat: bool = False
    drawn: int = 0
    """How many of the seed's random numbers an earlier part of the response has used."""

    @property
    def width(self) -> int:
        """The most tokens that a model's cache will hold for it."""
        return len(self.prompt) + self.max_new_tokens - 1


class Generation:
    """Owns its random numbers, so that it comes out the same in any batch, beyond rounding."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.log_probs: list[float] = []
        self.kl: list[float] = []
        """KL(policy ‖ reference) at each position, where it was asked for."""
        self.ended = False
        """Whether the last token is an end token."""

    @functools.cached_property
    def uniforms(self) -> np.ndarray:
        request = self.request
        return np.random.default_rng(request.seed).random(request.drawn + request.max_new_tokens)[request.drawn :]

    def rest(self, limit: float) -> Request | None:
        """A request for those of its remaining tokens that follow at most `limit` others, if there are any."""
        prompt = (*self.request.prompt, *self.token_ids) if self.token_ids else self.request.prompt
        token_budget = int(min(self.request.max_new_tokens - len(self.token_ids), limit + 1 - len(prompt)))
        if self.ended or token_budget < 1:
            return None
        return dataclasses.replace(self.request, prompt=prompt, max_new_tokens=token_budget, drawn=len(self.token_ids))

    def extend(self, rest: "Generation") -> None:
        self.token_ids += rest.token_ids
        self.log_probs += rest.log_probs
        self.kl += rest.kl
        self.ended = rest.ended

    @property
    def finished(self) -> bool:
        return self.ended or len(self.token_ids) == self.request.max_new_tokens

    @property
    def position(self) -> int:
        """Of the newest token."""
        return len(self.request.prompt) + len(self.token_ids) - 1


def fit(prompt: Sequence[int], new_tokens: int, context_length: int | None) -> tuple[Sequence[int], int]:
    """Cut the start of a prompt, and if need be the response, until both fit. A long prompt keeps half the context."""
    if context_length is None or len(prompt) + new_tokens <= context_length:
        return prompt, new_tokens
    kept = prompt[-max(context_length - new_tokens, context_length // 2) :]
    return kept, min(new_tokens, context_length - len(kept))


_BLOCK = 128  # Tokens. A draw picks a block first, since a running sum over a whole vocabulary is slow.


@checked
@dataclass(frozen=True)
class Decoding:
    """How tokens are drawn. A model's own `generation_config` has no say."""

    temperature: Positive = 1.0
    top_k: Count | None = None
    top_p: PositiveShare | None = None


def distribution(logits: Tensor, decoding: Decoding) -> Tensor:
    """(rows, vocabulary) logits to probabilities, not normalised after truncation: temperature, top-k, top-p."""
    probabilities = (logits if decoding.temperature == 1 else logits / decoding.temperature).softmax(-1)
    if decoding.top_k is None and decoding.top_p is None:
        return probabilities
    ranked, tokens = probabilities.topk(min(decoding.top_k or logits.shape[-1], logits.shape[-1]))
    if decoding.top_p is not None:
        before, mass = _running_sums(ranked)
        ranked = ranked.masked_fill(before >= decoding.top_p * mass[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(-1, tokens, ranked)


def draw(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """One token a row by inverse CDF, and its log-probability at temperature 1, untruncated. Each is (rows,)."""
    probabilities = distribution(logits, decoding)
    missing = -logits.shape[-1] % _BLOCK
    blocks = (pad(probabilities, (0, missing)) if missing else probabilities).unflatten(-1, (-1, _BLOCK))
    block, within = _invert(blocks.sum(-1), uniforms[:, None])
    place, _ = _invert(blocks.take_along_dim(block[:, :, None], 1)[:, 0], within)
    tokens = (block * _BLOCK + place).clamp_(max=logits.shape[-1] - 1)
    if decoding == Decoding():
        return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()
    return tokens[:, 0], logits.gather(-1, tokens)[:, 0] - logits.logsumexp(-1)


def _running_sums(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Before each weight and after it, in whole numbers: those of floats differ from run to run on CUDA."""
    whole = (weights / weights.amax(-1, keepdim=True) * 2**40).long()
    sums = whole.cumsum(-1)
    return sums - whole, sums


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The weight in which each row's share of the total falls, and the share of that weight. Each is (rows, 1)."""
    before, after = _running_sums(weights)
    # Strictly below the total, or rounding could step past the last weight that is not 0.
    targets = torch.minimum((shares * after[:, -1:]).long(), after[:, -1:] - 1)
    index = torch.searchsorted(after, targets, right=True).clamp_(max=weights.shape[-1] - 1)
    start, stop = before.gather(-1, index), after.gather(-1, index)
    return index, (targets - start) / (stop - start)


def exact_kl(policy_logits: Tensor, reference_logits: Tensor) -> Tensor:
    """KL(policy ‖ reference) over the vocabulary: (rows, vocabulary) twice to (rows,). It has no gradient."""
    policy, reference = policy_logits.log_softmax(-1), reference_logits.log_softmax(-1)
    log_ratios = reference.neg_().add_(policy).masked_fill_(policy.isneginf(), 0)
    terms = log_ratios.mul_(policy.exp_())
    return terms.sum(-1).clamp_(min=0)  # Rounding can take a KL near 0 below it.
