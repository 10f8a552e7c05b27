"""Dividing a round's responses between a generator plugin and the built-in engine."""

import dataclasses
from collections.abc import Collection, Sequence

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import is_chat
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models
from curri_plugins.models.generation.rows import Request
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationContext, GenerationRequest, Sample, Source
from curri_plugins.plugins.resolve import Plugin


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
