"""What the engine is asked for, and a response while it grows."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
