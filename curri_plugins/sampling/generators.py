"""The generators `local` and `server`, and the code that divides requests between a generator and the local engine."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

from curri_plugins.base import event_loop
from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import answer_in, is_chat, tools_in
from curri_plugins.judges.client import TRUNCATED_FINISH_REASONS, FailureCounter, NoAnswer, Server
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.draw import Decoding, Request
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationContext, GenerationRequest, Sample, Source
from curri_plugins.plugins.resolve import Plugin, check_options

# A shorter API key, such as "none", is a placeholder. In a completion it is an ordinary word, and is not redacted.
_MIN_SECRET_LENGTH = 8


class Local:
    """The generator `local`, which samples with the built-in engine."""

    sampling_backend = None

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        return context.sample_locally(requests)


class ServerGenerator:
    """The generator `server`: an OpenAI-compatible server that hosts the initial model and returns log-probabilities.

    Args:
        serves: The model that the server replaces in a sampling round: `"reference"` or `"policy"`.
        max_failure_rate: The share of requests that may fail during scoring before an error is raised.
        **connection: The options of the connection, such as `base_url` and `model`, as for a judge on a server.

    Example:
        ```python
        generator = {"name": "server", "base_url": "http://localhost:8000/v1", "model": "my-model"}
        OnlineSamplingCallback(judge=my_reward_function, sampler="hybrid", generator=generator)
        ```
    """

    frozen = True
    uses_model = False

    @checked
    def __init__(
        self, serves: Literal["reference", "policy"] = "reference", max_failure_rate: float = 0.5, **connection: Any
    ) -> None:
        check_options("The generator 'server'", Server, connection)
        self.sources = (REFERENCE if serves == "reference" else POLICY,)
        self._server = Server(**connection)
        self._failures = FailureCounter("{failed:,} of {asked:,} requests to sample failed", max_failure_rate)
        # Sample one token now, so that an unsuitable server fails before any work is done.
        request = GenerationRequest({"prompt": "a"}, seed=0, max_new_tokens=1)
        context = GenerationContext(temperature=1.0, top_k=None, top_p=None, sample_locally=lambda _: [])
        event_loop.wait_for(self._sample(request, context))

    def cache_key(self) -> Any:
        return self._server.cache_key()

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        if mixed := [request.source for request in requests if request.source not in (POLICY, REFERENCE)]:
            raise CurriError(f"A server cannot mix logits, so it cannot sample from {mixed[0]}.")
        answers = self._server.map(lambda request: self._sample(request, context), requests)
        failures = [answer for answer in answers if isinstance(answer, NoAnswer)]
        if failures and any(request.prompt_ids is not None for request in requests):
            raise failures[0]  # Training needs every completion, whereas scoring can skip some.
        self._failures.count(len(requests), failures)
        self._failures.warn()
        return [Sample([], [], "", truncated=True) if isinstance(answer, NoAnswer) else answer for answer in answers]

    async def _sample(self, request: GenerationRequest, context: GenerationContext) -> Sample:
        row = request.row
        body: dict[str, Any] = {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed % 2**31,
            "temperature": context.temperature,
            # Always send these, because the server's defaults may truncate the distribution.
            "top_p": context.top_p or 1.0,
            "top_k": context.top_k or -1,  # SGLang rejects 0.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        if request.prompt_ids is not None:
            path = "/completions"
            body |= {"prompt": list(request.prompt_ids), "return_token_ids": True}
        elif isinstance(row["prompt"], str):
            path = "/completions"
            body |= {"prompt": row["prompt"]}
        else:
            path = "/chat/completions"
            body |= {"messages": row["prompt"], "tools": tools_in(row)}
            body["chat_template_kwargs"] = row.get("chat_template_kwargs") or None
        body |= {"logprobs": 1} if path == "/completions" else {"logprobs": True, "top_logprobs": 1}
        return await self._server.post(path, body, self._read_sample)

    def _read_sample(self, found: Any) -> Sample:
        choice = found["choices"][0]
        message = choice.get("message") or {}
        text = choice["text"] if "text" in choice else choice["message"]["content"] or ""
        # Some servers omit the EOS token, so an empty completion may have no logprobs.
        if text and not choice.get("logprobs"):
            raise NoAnswer(f"The server at {self._server.base_url} returns no logprobs, which sampling needs.")
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("content") or []
        values = logprobs.get("token_logprobs") or [token["logprob"] for token in tokens]
        ids = choice.get("token_ids") or [token["id"] for token in tokens if "id" in token]
        text = self._server.without_key(text, least=_MIN_SECRET_LENGTH)
        is_parsed = message.get("reasoning") or message.get("reasoning_content")
        answer = text if is_parsed else answer_in(text)
        return Sample(
            ids, [float(value) for value in values], text, choice["finish_reason"] in TRUNCATED_FINISH_REASONS, answer
        )


def check_can_supply(generator: Plugin, sampler: Plugin, sources: Collection[Source]) -> None:
    """Raise an error if `sources` has a mix of logits that the generator cannot sample from."""
    supplied = None if sampler.traits.proposals else generator.traits.sources
    if supplied is None:
        return
    mixed = sorted(set(sources) - {*supplied, POLICY, REFERENCE})
    if mixed:
        raise CurriError(
            f"The {generator} cannot mix logits, but the {sampler} asks for {mixed[0]}. Use generator='local', "
            "sampler='mix_p_resampled', or a sampler that takes each response from one model."
        )


def check_is_used(generator: Plugin, sampler: Plugin) -> None:
    """Raise an error if the generator cannot serve the sampler, or if the sampler would never use it."""
    supplied = generator.traits.sources
    named = sampler.traits.sources
    check_can_supply(generator, sampler, named or ())
    if supplied is not None and named is not None and not set(supplied) & set(named):
        raise CurriError(
            f"The {generator} supplies only {supplied[0]}, which the {sampler} never asks for. Use another "
            "generator or sampler; for a server that stands in for the policy, set its serves='policy'."
        )


def check_frozen_generator(generator: Plugin, policy_moves: bool, reference_moves: bool) -> None:
    """Raise an error if a generator with frozen weights replaces a model that changes during the run."""
    supplied = (generator.traits.sources or (POLICY, REFERENCE)) if generator.traits.frozen else ()
    if policy_moves and POLICY in supplied:
        raise CurriError(
            f"The {generator} keeps the initial weights, so it can stand in for the policy for one round only. Set "
            "resample_every to the number of epochs and start a run for each round, or use generator='local'."
        )
    if reference_moves and REFERENCE in supplied:
        raise CurriError(
            f"The {generator} keeps the initial weights, but the reference moves. Give the sampler anchor='initial', "
            "or use a fixed reference."
        )


def sample_for_training(
    generator: Plugin, models: Models, requests: Sequence[GenerationRequest], decoding: Decoding, models_differ: bool
) -> list[Sample]:
    """Return a sample with token ids for each request: from the generator if it has the source, otherwise locally."""

    def engine_request(request: GenerationRequest) -> Request:
        # If the policy equals the reference model, a mix needs only one of them, which saves a forward pass.
        source = request.source if models_differ else policy_only(request.source)
        prompt_ids = tuple(request.prompt_ids or ())
        return Request(prompt_ids, request.seed, request.max_new_tokens, source, is_chat(request.row))

    def sample_locally(batch: Sequence[GenerationRequest]) -> list[Sample]:
        return models.sample([engine_request(request) for request in batch], decoding, scored=False)

    supplied = generator.traits.sources
    uses_generator = [supplied is None or request.source in supplied for request in requests]
    generator_requests = [request for request, uses in zip(requests, uses_generator, strict=True) if uses]
    local_requests = [request for request, uses in zip(requests, uses_generator, strict=True) if not uses]
    context = GenerationContext(decoding.temperature, decoding.top_k, decoding.top_p, sample_locally)
    generated = calls.generate(generator, generator_requests, context) if generator_requests else []
    _check_vocabulary(generator, models, generated)
    local_samples = iter(sample_locally(local_requests))
    generator_samples = (
        _with_training_ids(models.chat_tokenizer, sample, request)
        for sample, request in zip(generated, generator_requests, strict=True)
    )
    return [next(generator_samples if uses else local_samples) for uses in uses_generator]


def policy_only(source: Source) -> Source:
    """Return a source that gives the same distribution from the policy alone, if the reference model equals it."""
    return Source(sum(source), 0.0) if sum(source) else source


def _with_training_ids(chat_tokenizer: ChatTokenizer, sample: Sample, request: GenerationRequest) -> Sample:
    """Return `sample` with the token ids to train on, which stop at the first EOS token or at the length limit."""
    chat = is_chat(request.row)
    ids = sample.token_ids or chat_tokenizer.encode_sample(sample.text, not sample.truncated, chat)
    # A server may not know the chat template's end-of-turn token, and generate past it.
    end = next((n for n, token in enumerate(ids[:-1]) if token in chat_tokenizer.end_tokens(chat)), None)
    if end is not None:
        ids = ids[: end + 1]
        sample = Sample(ids, sample.log_probs[: end + 1], chat_tokenizer.decode(ids, chat), truncated=False)
    if not sample.truncated and ids[-1] not in chat_tokenizer.end_tokens(chat):
        ids = [*ids, chat_tokenizer.end_token(chat)]
    if sample.answer is None:
        sample = dataclasses.replace(sample, answer=chat_tokenizer.answer(request.prompt_ids or (), ids, chat))
    is_cut = sample.truncated or len(ids) > request.max_new_tokens
    return dataclasses.replace(sample, token_ids=ids[: request.max_new_tokens], truncated=is_cut)


def _check_vocabulary(generator: Plugin, models: Models, samples: Sequence[Sample]) -> None:
    """Raise an error if the samples' token ids seem to come from a different tokenizer."""
    known = [sample for sample in samples if sample.token_ids and sample.text]
    is_foreign = any(max(sample.token_ids) >= models.policy.vocabulary_size for sample in known)
    if not is_foreign:
        # Only a majority of mismatches counts, because two programs may decode a broken character differently.
        decode = models.chat_tokenizer.decode
        mismatches = sum(decode(sample.token_ids, True).split() != sample.text.split() for sample in known)
        is_foreign = len(known) > 3 and 2 * mismatches > len(known)
    if is_foreign:
        raise CurriError(f"The tokens of the {generator} are not the trainer's. It must run the same model.")
