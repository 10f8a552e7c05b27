"""Measures the KL between the policy and a reference model, or between two snapshots of the policy, in float32.

In 16 bits, any change to the weights changes all later rounding errors. That alone can look like a KL of 0.001 to 0.1
nats per token, which is more than an optimizer step moves the model.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from curri_plugins.base.errors import warn
from curri_plugins.base.seeds import derive_seed
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import Decoding, Request, exact_kl, fit_to_context
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network

# A snapshot lumps the vocabulary into this many buckets, so that it is small enough to keep across a step.
_BUCKETS = 128
_COMPLETIONS_PER_CHUNK = 256
_PROMPTS_PER_CHUNK = 256
# A relative change that is negligible in float32, but that upsets any coarser rounding later in the model.
_NUDGE = 2**-16

# The operations that autocast runs in 16 bits, or that raise an error for a float32 input with a 16-bit weight.
_FLOAT32_OPERATIONS = {
    *(functional.linear, functional.conv1d, functional.scaled_dot_product_attention),
    *(functional.layer_norm, functional.rms_norm, functional.group_norm),
    *(torch.addmm, torch.baddbmm, torch.bmm, torch.einsum, torch.matmul),
    *(Tensor.baddbmm, Tensor.matmul, Tensor.__matmul__),
}


class Completion(NamedTuple):
    prompt: Sequence[int]
    tokens: Sequence[int]


def estimate_kl(
    models: Models,
    prompts: Sequence[Sequence[int]],
    *,
    seed: int,
    max_new_tokens: int,
    per: str = "token",
    is_chat: bool = False,
) -> float:
    """Estimate KL(policy ‖ reference) on one completion of the policy per prompt, exactly over the vocabulary.

    The log-ratio of the sampled tokens has the same mean, but several times the noise. On the training pairs, which the
    policy did not generate, it has the wrong sign. All processes must pass the same prompts, and get the same result.
    """
    requests = []
    for number, prompt in enumerate(prompts):
        kept, token_budget = fit_to_context(prompt, max_new_tokens, models.context_length)
        requests.append(Request(tuple(kept), derive_seed(seed, number), token_budget, is_chat=is_chat))

    def sample(share: Sequence[Request]) -> list[Completion]:
        return [Completion(each.request.prompt, each.token_ids) for each in models.engine.sample(share, Decoding())]

    with models.phase():
        completions = [each for _, chunk in models.in_chunks(sample, requests, _PROMPTS_PER_CHUNK) for each in chunk]
        per_token = kl_to_reference(models, completions)
    count = len(per_token) if per == "token" else len(completions)
    return float(per_token.sum(dtype=float)) / count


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
            probabilities = functional.pad(probabilities, (0, missing))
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
    """Perturb the input embeddings slightly, so that later rounding errors change."""

    def nudge(module: Any, inputs: Any, output: Tensor) -> Tensor:
        signs = torch.randint(2, output.shape[-1:], generator=torch.Generator().manual_seed(0)) * 2 - 1
        size = max(_NUDGE, torch.finfo(output.dtype).eps / 2)
        return (output * (1 + size * signs.to(output.device))).to(output.dtype)

    with network.base.get_input_embeddings().register_forward_hook(nudge):
        yield


def _per_token(
    models: Models, networks: Sequence[Network], completions: Sequence[Completion], measure: Callable[..., Tensor]
) -> np.ndarray:
    """Return `measure` at every token of the completions. The processes share the work, and all get the result."""

    def run(share: Sequence[Completion]) -> list[np.ndarray]:
        prompts, tokens = zip(*share, strict=True)
        return [np.array(values, np.float32) for values in likelihood.per_token(networks, prompts, tokens, measure)]

    def run_in_float32(share: Sequence[Completion]) -> list[np.ndarray]:
        if models.is_widened:
            try:
                with _in_float32([network.module for network in networks], models.policy.device) as mode:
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


@contextmanager
def _in_float32(models: Sequence[nn.Module], device: torch.device) -> Iterator["_Float32Mode"]:
    """Run forward passes in float32. Each weight is cast as it is used, so no copy of a model is made."""
    layers: list[Any] = [layer for model in models for layer in model.modules()]
    quantized = {layer: layer.compute_dtype for layer in layers if getattr(layer, "compute_dtype", None)}
    try:
        for layer in quantized:
            layer.compute_dtype = torch.float32
        with _Float32Mode(device.type) as mode:
            mode.was_needed = bool(quantized)
            yield mode
    finally:
        for layer, dtype in quantized.items():
            layer.compute_dtype = dtype


class _Float32Mode(TorchFunctionMode):
    """Casts the inputs of matrix products, attention and norms to float32.

    Accelerate turns autocast on inside the model's `forward`, so it has to be turned off for each operation.
    """

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type
        # Whether any operation would have run in 16 bits.
        self.was_needed = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding:
            return self._upcast(function(*args, **kwargs))
        if function not in _FLOAT32_OPERATIONS:
            return function(*args, **kwargs)
        self.was_needed |= torch.is_autocast_enabled(self._device_type)
        with torch.autocast(self._device_type, enabled=False):
            return function(*map(self._upcast, args), **{name: self._upcast(value) for name, value in kwargs.items()})

    def _upcast(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)):
            return value
        self.was_needed = True
        return value.float()
