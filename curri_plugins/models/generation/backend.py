"""Another engine that samples from the policy, in the place of ours."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from curri_plugins.base.errors import CurriError
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import Decoding, exact_kl
from curri_plugins.models.generation.rows import Generation, Request
from curri_plugins.models.network import Diverged, Network
from curri_plugins.plugins.resolve import Plugin, Spec, resolve

Drawn = tuple[list[int], list[float | None]]
"""A response's tokens, perhaps too many, and their log-probabilities under the decoding. None stands for NaN."""


class Failed(CurriError):
    """A call of `Backend.sample` has failed, on every rank that took part."""


class Settings(NamedTuple):
    decoding: Decoding
    end_tokens: tuple[int, ...]
    context_length: int | None


class Backend(Protocol):
    """The attribute `sampling_backend` of a built-in generator, or of a scorer that has one. It is not public."""

    is_collective: bool
    """Whether every rank must take part in each call of `sample`. One that has no requests has no settings either."""
    context_length: int | None

    def following(self, policy: Any, tokenizer: Any) -> AbstractContextManager[None]:
        """Take the weights of `policy`, which stand still while this is entered. Every rank enters it."""

    def sample(self, requests: Sequence[Request], settings: Settings | None) -> list[Drawn]: ...


def of(plugin: Plugin | None) -> Backend | None:
    return plugin.traits.sampling_backend if plugin else None


def resolve_follower(generator: Spec, who: str) -> Plugin:
    """A generator that samples from whichever weights it is shown."""
    plugin = resolve("generator", generator)
    if not hasattr(plugin.instance, "sampling_backend"):
        raise CurriError(f"The {plugin} cannot be given the weights that {who} samples from. Use 'local' or 'vllm'.")
    return plugin


def check_fits(backend: Backend, requests: Sequence[Request]) -> None:
    limit, needed = backend.context_length, max(request.width for request in requests) + 1
    if limit and needed > limit:
        raise CurriError(f"A prompt and its response need {needed:,} tokens. Raise vllm_max_model_length={limit}.")


def sample(backend: Backend, requests: Sequence[Request], settings: Settings) -> list[Generation]:
    responses = [Generation(request) for request in requests]
    for response, (tokens, log_probs) in zip(responses, backend.sample(requests, settings), strict=True):
        kept = tokens[: response.request.max_new_tokens]
        length = next((index + 1 for index, token in enumerate(kept) if token in settings.end_tokens), len(kept))
        response.token_ids, response.ended = kept[:length], bool(kept) and kept[length - 1] in settings.end_tokens
        response.log_probs = [value for value in log_probs[:length] if value is not None]
        if len(response.log_probs) < length:
            raise Diverged
    return responses


def complete(
    responses: Sequence[Generation], networks: Sequence[Network], decoding: Decoding, measure_kl: bool, scored: bool
) -> None:
    """Add what a backend cannot tell, by passes of our own models over its tokens."""
    given = [response.request.prompt for response in responses], [response.token_ids for response in responses]
    if decoding != Decoding():  # It reports log-probabilities after the temperature and truncation.
        values = likelihood.log_probs(networks[0], *given) if scored else [[] for _ in responses]
        for response, own in zip(responses, values, strict=True):
            response.log_probs = own
    if measure_kl:
        values = likelihood.per_token(networks, *given, lambda _, *logits: exact_kl(*logits))
        for response, own in zip(responses, values, strict=True):
            response.kl = own
