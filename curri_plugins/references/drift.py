"""Measures how far the policy has moved, along given completions. Call these functions in a phase of the models."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor

from curri_plugins.base.errors import warn
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import exact_kl
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.models.precision import in_float32

# A snapshot lumps the vocabulary into this many buckets, so that it is small enough to keep across a step.
_BUCKETS = 128
_COMPLETIONS_PER_CHUNK = 256
# A relative change that is negligible in float32, but that upsets any coarser rounding later in the model.
_NUDGE = 2**-16


class Completion(NamedTuple):
    prompt: Sequence[int]
    tokens: Sequence[int]


def kl_to_reference(models: Models, completions: Sequence[Completion]) -> np.ndarray:
    """Return the exact KL(policy ‖ reference) at each token of the completions: (tokens,)."""

    def measure(tokens: Tensor, policy: Tensor, reference: Tensor) -> Tensor:
        return exact_kl(policy, reference)

    return _per_token(models, models.engine.networks, completions, measure)


def snapshot(models: Models, completions: Sequence[Completion]) -> np.ndarray:
    """Return the square roots of the policy's probabilities at each token of the completions: (tokens, buckets)."""

    def measure(tokens: Tensor, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(-1)
        if missing := -logits.shape[1] % _BUCKETS:
            probabilities = torch.nn.functional.pad(probabilities, (0, missing))
        return probabilities.view(len(logits), -1, _BUCKETS).sum(1).sqrt()

    return _per_token(models, [models.policy], completions, measure)


def kl_between(before: np.ndarray, after: np.ndarray) -> float:
    """Return the KL between two snapshots, in nats per token. It is exact to second order, apart from the buckets."""
    return float(2 * np.square(after - before, dtype=np.float64).sum(1).mean())


def rounding_floor(models: Models, completions: Sequence[Completion]) -> float:
    """Return the KL that rounding alone produces. It is about 0 unless a kernel cannot compute in float32."""
    plain = snapshot(models, completions)
    with _nudged(models.policy):
        return kl_between(plain, snapshot(models, completions))


@contextmanager
def _nudged(network: Network) -> Iterator[None]:
    def nudge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
        size = max(_NUDGE, torch.finfo(output.dtype).eps / 2)
        return (output * (1 + size * signs.to(output.device))).to(output.dtype)

    with network.base.get_input_embeddings().register_forward_hook(nudge):
        yield


def _per_token(
    models: Models, networks: Sequence[Network], completions: Sequence[Completion], measure: Callable[..., Tensor]
) -> np.ndarray:
    """Split the completions among the processes. Each process gets the values of all tokens."""

    def run(share: Sequence[Completion]) -> list[np.ndarray]:
        prompts, tokens = zip(*share, strict=True)
        return [np.array(values, np.float32) for values in likelihood.per_token(networks, prompts, tokens, measure)]

    def run_in_float32(share: Sequence[Completion]) -> list[np.ndarray]:
        if models.is_widened:
            try:
                with in_float32([network.module for network in networks], models.policy.device) as mode:
                    values = run(share)
                models.is_widened = mode.was_needed
                return values
            except (RuntimeError, AssertionError) as error:  # Fused kernels raise either for an unexpected dtype.
                if isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error):
                    raise
                models.is_widened = False
                warn(f"KL is measured in the precision of training, because the model fails in float32: {error}")
        return run(share)

    chunks = models.in_chunks(run_in_float32, completions, _COMPLETIONS_PER_CHUNK)
    return np.concatenate([values for _, chunk in chunks for values in chunk])
