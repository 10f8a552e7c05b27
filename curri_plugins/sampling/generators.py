"""The generators `local` and `server`, and dividing a round's requests between a generator and the engine."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

from curri_plugins.base import event_loop
from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import answer_in, is_chat, tools_in
from curri_plugins.judges.client import CUT_SHORT, Failures, NoAnswer, Server
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.draw import Decoding, Request
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationContext, GenerationRequest, Sample, Source
from curri_plugins.plugins.resolve import Plugin, check_options


class Local:
    """The built-in engine."""

    sampling_backend = None

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        return context.sample_locally(requests)


_SHORTEST_KEY = 8  # A shorter one, such as "none", is a placeholder, and in a response just a word.


class ServerGenerator:
    """An OpenAI-compatible server that holds the starting model and returns log-probabilities.

    In a round, it stands in for the model that it `serves`. The other options are those of the connection.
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
        self._failures = Failures("{failed:,} of {asked:,} requests to sample failed", max_failure_rate)
        probe = GenerationRequest({"prompt": "a"}, 0, 1), GenerationContext(1.0, None, None, lambda _: [])
        event_loop.wait_for(self._sample(*probe))

    def cache_key(self) -> Any:
        return self._server.cache_key()

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        if mixed := [request.source for request in requests if request.source not in (POLICY, REFERENCE)]:
            raise CurriError(f"A server cannot mix logits, so it cannot sample from {mixed[0]}.")
        answers = self._server.map(lambda request: self._sample(request, context), requests)
        failures = [answer for answer in answers if isinstance(answer, NoAnswer)]
        if failures and any(request.prompt_ids is not None for request in requests):
            raise failures[0]  # A round cannot do without a response. Scoring can.
        self._failures.count(len(requests), failures)
        self._failures.warn()
        return [Sample([], [], "", truncated=True) if isinstance(answer, NoAnswer) else answer for answer in answers]

    async def _sample(self, request: GenerationRequest, context: GenerationContext) -> Sample:
        row = request.row
        body: dict[str, Any] = {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed % 2**31,
            "temperature": context.temperature,
            # Left out, these would take the server's defaults, which truncate.
            "top_p": context.top_p or 1.0,
            "top_k": context.top_k or -1,  # SGLang refuses 0.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        if request.prompt_ids is not None:
            path, body = "/completions", body | {"prompt": list(request.prompt_ids), "return_token_ids": True}
        elif isinstance(row["prompt"], str):
            path, body = "/completions", body | {"prompt": row["prompt"]}
        else:
            path, body = "/chat/completions", body | {"messages": row["prompt"], "tools": tools_in(row)}
            body["chat_template_kwargs"] = row.get("chat_template_kwargs") or None
        body |= {"logprobs": 1} if path == "/completions" else {"logprobs": True, "top_logprobs": 1}
        return await self._server.post(path, body, self._read_sample)

    def _read_sample(self, found: Any) -> Sample:
        choice = found["choices"][0]
        message = choice.get("message") or {}
        text = choice["text"] if "text" in choice else choice["message"]["content"] or ""
        # Some servers say nothing of an end token, and so nothing at all of a response that ends at once.
        if text and not choice.get("logprobs"):
            raise NoAnswer(f"The server at {self._server.base_url} returns no logprobs, which sampling needs.")
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("content") or []
        values = logprobs.get("token_logprobs") or [token["logprob"] for token in tokens]
        ids = choice.get("token_ids") or [token["id"] for token in tokens if "id" in token]
        text = self._server.without_key(text, least=_SHORTEST_KEY)
        is_parsed = message.get("reasoning") or message.get("reasoning_content")
        answer = text if is_parsed else answer_in(text)
        return Sample(ids, [float(value) for value in values], text, choice["finish_reason"] in CUT_SHORT, answer)


def check_can_supply(generator: Plugin, sampler: Plugin, sources: Collection[Source]) -> None:
    supplied = None if sampler.traits.proposals else generator.traits.sources
    if supplied is not None and (mixed := sorted(set(sources) - {*supplied, POLICY, REFERENCE})):
        raise CurriError(
            f"The {generator} cannot mix logits, but the {sampler} asks for {mixed[0]}. Use generator='local', "
            "sampler='mix_p_resampled', or a sampler that takes each response from one model."
        )


def check_is_used(generator: Plugin, sampler: Plugin) -> None:
    supplied, named = generator.traits.sources, sampler.traits.sources
    check_can_supply(generator, sampler, named or ())
    if supplied is not None and named is not None and not set(supplied) & set(named):
        raise CurriError(
            f"The {generator} supplies only {supplied[0]}, which the {sampler} never asks for. Use another "
            "generator or sampler; for a server that stands in for the policy, set its serves='policy'."
        )


def check_stays_fresh(generator: Plugin, policy_moves: bool, reference_moves: bool) -> None:
    supplied = (generator.traits.sources or (POLICY, REFERENCE)) if generator.traits.frozen else ()
    if policy_moves and POLICY in supplied:
        raise CurriError(
            f"The {generator} keeps the starting weights, so it can stand in for the policy for one round only. Set "
            "resample_every to the number of epochs and start a run for each round, or use generator='local'."
        )
    if reference_moves and REFERENCE in supplied:
        raise CurriError(
            f"The {generator} keeps the starting weights, but the reference moves. Give the sampler anchor='initial', "
            "or use a fixed reference."
        )


def sample(
    generator: Plugin, models: Models, requests: Sequence[GenerationRequest], decoding: Decoding, differ: bool
) -> list[Sample]:
    """Each sample has the token ids to train on."""

    def sample_locally(some: Sequence[GenerationRequest]) -> list[Sample]:
        # Two models that are equal mix to either one, so the second forward pass is skipped.
        return models.sample(
            [
                Request(tuple(r.prompt_ids or ()), r.seed, r.max_new_tokens, source, is_chat(r.row))
                for r in some
                for source in [r.source if differ else alone(r.source)]
            ],
            decoding,
            scored=False,
        )

    supplied = generator.traits.sources
    is_theirs = [supplied is None or request.source in supplied for request in requests]
    theirs = [request for request, taken in zip(requests, is_theirs, strict=True) if taken]
    ours = [request for request, taken in zip(requests, is_theirs, strict=True) if not taken]
    context = GenerationContext(decoding.temperature, decoding.top_k, decoding.top_p, sample_locally)
    found = calls.generate(generator, theirs, context) if theirs else []
    _check_vocabulary(generator, models, found)
    samples = (
        iter(sample_locally(ours)),
        (_with_ids(models.chat_tokenizer, *both) for both in zip(found, theirs, strict=True)),
    )
    return [next(samples[taken]) for taken in is_theirs]


def alone(source: Source) -> Source:
    """The same distribution from the policy alone, where the reference equals it."""
    return Source(sum(source), 0.0) if sum(source) else source


def _with_ids(chat_tokenizer: ChatTokenizer, sample: Sample, request: GenerationRequest) -> Sample:
    chat = is_chat(request.row)
    ids = sample.token_ids or chat_tokenizer.encode_sample(sample.text, not sample.truncated, chat)
    # A server may not know the template's end of turn, and run on.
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
    """Most, not all: two programs may well render a broken character differently."""
    known = [sample for sample in samples if sample.token_ids and sample.text]
    is_foreign = any(max(sample.token_ids) >= models.policy.vocabulary_size for sample in known)
    if (
        is_foreign
        or 2 * sum(models.chat_tokenizer.decode(s.token_ids, True).split() != s.text.split() for s in known)
        > len(known)
        > 3
    ):
        raise CurriError(f"The tokens of the {generator} are not the trainer's. It must run the same model.")
