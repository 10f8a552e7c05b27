"""Defines sampling requests and completions in progress, and draws tokens from logits."""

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

# Tokens per block of the vocabulary. A draw picks a block first, because a cumulative sum over the whole vocabulary is
# slow.
_VOCABULARY_BLOCK = 128


@dataclass(frozen=True)
class Request:
    """A request for one completion."""

    prompt: tuple[int, ...]
    seed: int
    max_new_tokens: int
    source: Source = POLICY
    is_chat: bool = False
    drawn: int = 0
    """The number of random numbers from `seed` that an earlier part of the completion has already used."""

    @property
    def width(self) -> int:
        """The largest number of tokens that a model's cache will hold for this request."""
        return len(self.prompt) + self.max_new_tokens - 1


@checked
@dataclass(frozen=True)
class Decoding:
    """The sampling settings. The model's own `generation_config` is ignored."""

    temperature: Positive = 1.0
    top_k: Count | None = None
    top_p: PositiveShare | None = None


class Generation:
    """A completion in progress. It has its own random numbers, so batching affects it only through rounding."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.log_probs: list[float] = []
        # KL(policy ‖ reference) at each position, if it was requested.
        self.kl: list[float] = []
        # Whether the last token is an end token.
        self.ended = False

    @functools.cached_property
    def uniforms(self) -> np.ndarray:
        request = self.request
        return np.random.default_rng(request.seed).random(request.drawn + request.max_new_tokens)[request.drawn :]

    def rest(self, limit: float) -> Request | None:
        """Return a request for the remaining tokens that have at most `limit` tokens of context, if there are any."""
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
        """The position of the newest token in the sequence."""
        return len(self.request.prompt) + len(self.token_ids) - 1


def fit_to_context(prompt: Sequence[int], new_tokens: int, context_length: int | None) -> tuple[Sequence[int], int]:
    """Return the prompt and the number of new tokens, both shortened as needed to fit the context.

    The prompt is truncated first, from the left, but a long prompt keeps at least half of the context.
    """
    if context_length is None or len(prompt) + new_tokens <= context_length:
        return prompt, new_tokens
    kept = prompt[-max(context_length - new_tokens, context_length // 2) :]
    return kept, min(new_tokens, context_length - len(kept))


def distribution(logits: Tensor, decoding: Decoding) -> Tensor:
    """Convert logits, (rows, vocabulary), to probabilities by applying temperature, top-k and top-p in that order.

    The probabilities are not renormalized after truncation.
    """
    probabilities = (logits if decoding.temperature == 1 else logits / decoding.temperature).softmax(-1)
    if decoding.top_k is not None and decoding.top_k < logits.shape[-1]:
        # As in transformers, tokens that tie with the k-th are kept. In 16 bits that is common.
        kth = probabilities.topk(decoding.top_k).values[:, -1:]
        probabilities = probabilities.masked_fill(probabilities < kth, 0)
    if decoding.top_p is None:
        return probabilities
    ranked, tokens = probabilities.sort(descending=True)
    before, mass = _running_sums(ranked)
    ranked = ranked.masked_fill(before >= decoding.top_p * mass[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(-1, tokens, ranked)


def draw(logits: Tensor, uniforms: Tensor, decoding: Decoding) -> tuple[Tensor, Tensor]:
    """Draw one token per row by inverse CDF, from one uniform random number per row.

    Returns:
        The tokens, and their log-probabilities at temperature 1 without truncation. Both are (rows,).
    """
    probabilities = distribution(logits, decoding)
    missing = -logits.shape[-1] % _VOCABULARY_BLOCK
    blocks = (pad(probabilities, (0, missing)) if missing else probabilities).unflatten(-1, (-1, _VOCABULARY_BLOCK))
    block, within = _inverse_cdf(blocks.sum(-1), uniforms[:, None])
    place, _ = _inverse_cdf(blocks.take_along_dim(block[:, :, None], 1)[:, 0], within)
    tokens = (block * _VOCABULARY_BLOCK + place).clamp_(max=logits.shape[-1] - 1)
    if decoding == Decoding():
        return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()
    return tokens[:, 0], logits.gather(-1, tokens)[:, 0] - logits.logsumexp(-1)


def exact_kl(policy_logits: Tensor, reference_logits: Tensor) -> Tensor:
    """Return KL(policy ‖ reference) over the vocabulary, without gradients: (rows, vocabulary) logits to (rows,)."""
    policy = policy_logits.log_softmax(-1)
    reference = reference_logits.log_softmax(-1)
    log_ratios = reference.neg_().add_(policy).masked_fill_(policy.isneginf(), 0)
    terms = log_ratios.mul_(policy.exp_())
    return terms.sum(-1).clamp_(min=0)  # Rounding can make a tiny KL negative.


def _running_sums(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cumulative sums before and after each weight, as integers. Float sums are nondeterministic on CUDA."""
    scaled = (weights / weights.amax(-1, keepdim=True) * 2**40).long()
    sums = scaled.cumsum(-1)
    return sums - scaled, sums


def _inverse_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of the weight that holds each row's quantile, and the quantile within that weight: (rows, 1)."""
    before, after = _running_sums(weights)
    # Strictly below the total, or rounding could step past the last weight that is not 0.
    targets = torch.minimum((quantiles * after[:, -1:]).long(), after[:, -1:] - 1)
    index = torch.searchsorted(after, targets, right=True).clamp_(max=weights.shape[-1] - 1)
    start = before.gather(-1, index)
    stop = after.gather(-1, index)
    return index, (targets - start) / (stop - start)
