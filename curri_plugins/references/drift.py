"""How far the policy has moved, along given responses. It takes one forward pass of each model, and no sampling."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import exact_kl
from curri_plugins.models.generation.models import Models

Responses = Sequence[Sequence[Sequence[int]]]
"""Each one's prompt, and its own tokens."""

_BUCKETS = 128
_RESPONSES_PER_CHUNK = 256


@dataclass(frozen=True)
class Position:
    kl: float
    """To the models' reference, in nats per token."""
    roots: np.ndarray
    """(tokens, buckets): the square roots of the policy's probabilities, with the vocabulary lumped into buckets."""

    def kl_from(self, roots: np.ndarray) -> float:
        """To an earlier position on the same responses. It is exact to second order, but for the lumping."""
        return float(2 * np.square(self.roots - roots, dtype=np.float64).sum(1).mean())


def locate(models: Models, responses: Responses) -> Position:
    """Call it in a phase. Every rank gets the same."""

    def work(share: Responses) -> list[np.ndarray]:
        prompts, tokens = zip(*share, strict=True)
        found = likelihood.per_token(models.engine.networks, prompts, tokens, _measure)
        return [np.array(each, np.float32) for each in found]

    rows = np.concatenate(
        [each for _, some in models.in_chunks(work, responses, _RESPONSES_PER_CHUNK) for each in some]
    )
    return Position(float(rows[:, 0].mean()), np.ascontiguousarray(rows[:, 1:]))


@contextmanager
def rounded_otherwise(models: Models, dtype: torch.dtype) -> Iterator[None]:
    """The policy's inputs change in their last bit, so every later rounding falls anew, as it does after a step."""

    def nudge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
        return (output * (1 + torch.finfo(dtype).eps / 2 * signs.to(output.device))).to(output.dtype)

    with models.policy.base.get_input_embeddings().register_forward_hook(nudge):
        yield


def _measure(tokens: Tensor, policy: Tensor, reference: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(policy.softmax(-1), (0, -policy.shape[1] % _BUCKETS))
    return torch.cat([exact_kl(policy, reference)[:, None], padded.view(len(policy), -1, _BUCKETS).sum(1).sqrt()], 1)
