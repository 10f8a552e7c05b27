"""Computes and caches the answers, log-probabilities and judge rewards of the evaluated models."""

import functools
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm.auto import tqdm

from curri_plugins.base import ranks
from curri_plugins.base.cache import Cache
from curri_plugins.base.ranks import warn
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.base.text import Row, Text, as_completion, as_messages
from curri_plugins.evaluation.questions import Question
from curri_plugins.judges.resolve import JudgeLog
from curri_plugins.models.generation.draw import Decoding, Request, fit_to_context
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.generation.models import Backend, Models, backend_of
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin

Item = TypeVar("Item")
Ids = Sequence[int]

# Number of items that each process computes between writes to the cache, without and with a generation backend.
_ITEMS_PER_CHUNK = 32
_ITEMS_PER_BACKEND_CHUNK = 1024


@dataclass(frozen=True)
class Answer:
    """A model's completion for one turn of a question."""

    prompt: Text
    """The conversation so far, with this model's own earlier answers."""
    text: str
    token_ids: list[int]
    truncated: bool
    kl: float | None
    """The KL to the baseline, summed over the answer's tokens. None if it was not measured."""
    without_reasoning: str | None = None
    """The text with its reasoning removed. None if the answer has no reasoning."""

    @property
    def final(self) -> str:
        return self.text if self.without_reasoning is None else self.without_reasoning


# One turn of a question, with the model's answer and the baseline's answer.
Duel = tuple[Question, Answer, Answer]


class EvaluatedModel:
    """A model whose answers and log-probabilities are cached under a fingerprint of its weights and tokenizer."""

    def __init__(
        self, name: str, models: Models, max_length: int, cache: Cache, is_chat: bool, generator: Plugin | None = None
    ) -> None:
        self._generator = generator if backend_of(generator) else None
        self.name = name
        self.models = models
        self._cache = cache
        self._is_chat = is_chat
        self._limit = min(filter(None, (max_length, models.context_length)))
        self._limit_name = "max_length" if self._limit == max_length else "the model's context length"
        self.identity = digest(fingerprint(models.policy.module), models.chat_tokenizer.fingerprint(is_chat))

    def shares_vocabulary(self, other: "EvaluatedModel") -> bool:
        ours, theirs = (
            (each.models.policy.vocabulary_size, each.models.chat_tokenizer.tokenizer.get_vocab())
            for each in (self, other)
        )
        return ours == theirs

    def answer(
        self,
        questions: Sequence[Question],
        max_new_tokens: int,
        decoding: Decoding,
        seed: int,
        kl_to: "EvaluatedModel | None",
    ) -> list[list[Answer]]:
        """Return an answer for each turn of each question.

        The seeds depend only on `seed`, the prompt and the turn, so the model and the baseline use the same random
        numbers. If `kl_to` is given, each answer also holds its KL to that model.
        """
        chat_tokenizer = self.models.chat_tokenizer
        models = Models(self.models.policy, kl_to.models.policy if kl_to else None, chat_tokenizer)
        identity = ["answers", self.identity, kl_to.identity if kl_to else None, vars(decoding)]
        if self._generator:
            identity.append(self._generator.cache_key())

        def work(items: list[tuple[Ids, int, int]]) -> list[Any]:
            requests = [
                Request(tuple(ids), seed, token_budget, is_chat=self._is_chat) for ids, token_budget, seed in items
            ]
            responses = models.respond(requests, decoding, measure_kl=kl_to is not None)
            return [
                [response.token_ids, not response.ended, sum(response.kl) if kl_to else None] for response in responses
            ]

        answers: list[list[Answer]] = [[] for _ in questions]
        for turn in range(1 + max(len(question.later_turns) for question in questions)):
            numbers = [number for number, question in enumerate(questions) if turn <= len(question.later_turns)]
            rows = [_next_turn(questions[number], answers[number]) for number in numbers]
            fitted = self._fit([(chat_tokenizer.encode(row), max_new_tokens) for row in rows], "prompts")
            seeds = [derive_seed(seed, questions[number].row["prompt"], turn) for number in numbers]
            items = [
                (ids, token_budget, request_seed)
                for (ids, token_budget), request_seed in zip(fitted, seeds, strict=True)
            ]
            title = f"The {self.name} answers, turn {turn + 1}"
            results = _compute_cached(self._cache, title, identity, items, work, models, backend_of(self._generator))
            for number, row, (prompt, _), (ids, truncated, kl) in zip(numbers, rows, fitted, results, strict=True):
                text = chat_tokenizer.decode(ids, self._is_chat)
                without_reasoning = chat_tokenizer.answer(prompt, ids, self._is_chat)
                answers[number].append(Answer(row["prompt"], text, ids, truncated, kl, without_reasoning))
            was_cut = [
                truncated and token_budget < max_new_tokens
                for (_, token_budget), (_, truncated, _) in zip(fitted, results, strict=True)
            ]
            self._warn_of_cuts(was_cut, "answers were stopped early")
        return answers

    def margins(self, title: str, pairs: Sequence[tuple[Ids, Ids, Ids]]) -> list[float]:
        """Return log p(first response) − log p(second response) for each (prompt, first, second) in `pairs`."""
        fitted = self._fit([(prompt, max(map(len, responses))) for prompt, *responses in pairs], "pairs' prompts")
        was_cut = [
            max(map(len, responses)) > token_budget
            for (_, token_budget), (_, *responses) in zip(fitted, pairs, strict=True)
        ]
        self._warn_of_cuts(was_cut, "pairs lost the end of a response")
        items = [
            (prompt, ids[:token_budget])
            for (prompt, token_budget), pair in zip(fitted, pairs, strict=True)
            for ids in pair[1:]
        ]

        def work(chunk: list[tuple[Ids, Ids]]) -> list[float]:
            return [sum(values) for values in log_probs(self.models.policy, *zip(*chunk, strict=True))]

        totals = _compute_cached(self._cache, f"The {self.name} {title}", ["log-probs", self.identity], items, work)
        return [first - second for first, second in zip(totals[::2], totals[1::2], strict=True)]

    def _fit(self, wanted: Sequence[tuple[Ids, int]], noun: str) -> list[tuple[Ids, int]]:
        """Fit each prompt, and the number of tokens wanted after it, within the length limit.

        Only a truncated prompt causes a warning here, since an answer may still fit in a reduced token budget.
        """
        fitted = [fit_to_context(prompt, length, self._limit) for prompt, length in wanted]
        was_cut = [len(kept) < len(whole) for (kept, _), (whole, _) in zip(fitted, wanted, strict=True)]
        self._warn_of_cuts(was_cut, f"{noun} lost their beginning")
        return fitted

    def _warn_of_cuts(self, was_cut: Sequence[bool], what: str) -> None:
        if any(was_cut):
            warn(
                f"For the {self.name}, {sum(was_cut):,} of {len(was_cut):,} {what}, so that a prompt and its response "
                f"fit in {self._limit:,} tokens ({self._limit_name})."
            )


def judge_duels(judge: Plugin, title: str, duels: Sequence[Any], cache: Cache) -> list[tuple[float, ...] | None]:
    """Return the rewards of each duel's answers, or None for a duel in which a reward is missing.

    If the judge scores answers independently, a duel may hold a single answer.
    """
    items = [
        [(dict(question.row), *_judge_input(question, answer, judge.traits.compares)) for answer in answers]
        for question, *answers in duels
    ]

    def work(chunk: list[Any]) -> list[Any]:
        if judge.traits.compares:
            rows = [row | {"prompt": prompt} for (row, prompt, *_), _ in chunk]
            groups = [[calls.Completion(*fields) for _, _, *fields in duel] for duel in chunk]
        else:
            rows = [row | {"prompt": prompt} for duel in chunk for row, prompt, *_ in duel]
            groups = [[calls.Completion(*fields)] for duel in chunk for _, _, *fields in duel]
        with global_generators_seeded(0):
            rewards = [
                reward for group in calls.judge_groups(judge, rows, groups, JudgeLog().keywords) for reward in group
            ]
        size = len(chunk[0])
        by_duel = [rewards[start : start + size] for start in range(0, len(rewards), size)]
        return [None if None in each else each for each in by_duel]

    with judge.entered():
        results = _compute_cached(cache, title, judge.cache_key(), items, work)
        return [None if rewards is None else tuple(rewards) for rewards in results]


def _compute_cached(
    cache: Cache,
    title: str,
    identity: Any,
    items: Sequence[Item],
    work: Callable[[list[Item]], Sequence[Any]],
    models: Models | None = None,
    backend: Backend | None = None,
) -> list[Any]:
    """Return the result of `work` for each item, computing only the results that are not cached.

    Results must be JSON-serializable. A result of None is not cached, and nothing is cached if `identity` is None. If
    `models` is given, `work` runs inside `models.phase`.
    """
    keys, stored, missing = ranks.on_main(lambda: cache.look_up(identity, items))
    known = {key: json.loads(value) for key, value in stored.items()}

    def work_on(chunk_keys: Sequence[str]) -> Sequence[Any]:
        return work([missing[key] for key in chunk_keys]) if chunk_keys else []

    in_chunks = models.in_chunks if models else ranks.in_chunks
    chunk_size = _ITEMS_PER_BACKEND_CHUNK if backend else _ITEMS_PER_CHUNK
    bar = tqdm(desc=title, total=len(known) + len(missing), initial=len(known), disable=not ranks.is_main())
    with bar, models.phase(backend) if models and missing else nullcontext():
        for chunk, results in in_chunks(work_on, [*missing], chunk_size):
            computed = dict(zip(chunk, results, strict=True))
            known |= computed
            if identity is not None:
                to_store = {key: json.dumps(result) for key, result in computed.items() if result is not None}
                ranks.on_main(functools.partial(cache.put, to_store))
            bar.update(len(chunk))
    return [known[key] for key in keys]


def _next_turn(question: Question, answers: Sequence[Answer]) -> Row:
    """Return the row for the question's next turn. Its prompt includes the model's `answers` so far."""
    if not answers:
        return question.row
    last = answers[-1]
    turn = question.later_turns[len(answers) - 1]
    if isinstance(last.prompt, str):
        return {**question.row, "prompt": f"{last.prompt}{last.final}\n\n{turn}"}
    return {**question.row, "prompt": [*last.prompt, *as_messages(last.final, "assistant"), *as_messages(turn, "user")]}


def _judge_input(question: Question, answer: Answer, is_compared: bool) -> tuple[Any, ...]:
    """Return the prompt that the judge sees, followed by the fields of a `Completion`.

    A judge that compares answers needs one prompt for both. After the first turn the two conversations differ, so
    everything after the first prompt counts as the response.
    """
    first_prompt = question.row["prompt"]
    final_texts = [] if answer.without_reasoning is None else [answer.final]
    if not is_compared:
        return answer.prompt, as_completion(answer.text, answer.prompt), answer.token_ids, *final_texts
    if isinstance(answer.prompt, str):
        earlier = answer.prompt[len(first_prompt) :]
        return first_prompt, earlier + answer.text, answer.token_ids, *(earlier + text for text in final_texts)
    conversation = [*answer.prompt[len(first_prompt) :], *as_messages(answer.text, "assistant")]
    return first_prompt, conversation, answer.token_ids, *final_texts
