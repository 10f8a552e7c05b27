"""Gets answers, likelihoods and a judge's verdicts for the evaluated models, and caches them."""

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
from curri_plugins.models.generation.draw import Decoding, Request, fit
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.generation.models import Backend, Models, backend_of
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin

Item = TypeVar("Item")

_ITEMS_PER_CHUNK, _ITEMS_PER_BACKEND_CHUNK = 32, 1024  # For each process.


def compute(
    cache: Cache,
    title: str,
    identity: Any,
    items: Sequence[Item],
    work: Callable[[list[Item]], Sequence[Any]],
    models: Models | None = None,
    backend: Backend | None = None,
) -> list[Any]:
    """`work`'s result for each item, as JSON. Nothing is kept of a result that is None, or if `identity` is.

    `work` runs within a phase of `models`, if those are given.
    """
    keys, stored, missing = ranks.on_main(lambda: cache.look_up(identity, items))
    known = {key: json.loads(value) for key, value in stored.items()}

    def work_on(some: Sequence[str]) -> Sequence[Any]:
        return work([missing[key] for key in some]) if some else []

    in_chunks = models.in_chunks if models else ranks.in_chunks
    bar = tqdm(desc=title, total=len(known) + len(missing), initial=len(known), disable=not ranks.is_main())
    with bar, models.phase(backend) if models and missing else nullcontext():
        for chunk, results in in_chunks(work_on, [*missing], _ITEMS_PER_BACKEND_CHUNK if backend else _ITEMS_PER_CHUNK):
            known |= (found := dict(zip(chunk, results, strict=True)))
            if identity is not None:
                kept = {key: json.dumps(result) for key, result in found.items() if result is not None}
                ranks.on_main(functools.partial(cache.put, kept))
            bar.update(len(chunk))
    return [known[key] for key in keys]


Ids = Sequence[int]


@dataclass(frozen=True)
class Answer:
    prompt: Text
    """The conversation so far, with this model's own earlier answers."""
    text: str
    token_ids: list[int]
    truncated: bool
    kl: float | None
    """Summed over its positions."""
    without_reasoning: str | None = None
    """None if it has no reasoning."""

    @property
    def final(self) -> str:
        return self.text if self.without_reasoning is None else self.without_reasoning


class EvaluatedModel:
    def __init__(
        self, name: str, models: Models, max_length: int, cache: Cache, is_chat: bool, generator: Plugin | None = None
    ) -> None:
        self._generator = generator if backend_of(generator) else None
        self.name, self.models, self._cache, self._is_chat = name, models, cache, is_chat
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
        new_tokens: int,
        decoding: Decoding,
        seed: int,
        kl_to: "EvaluatedModel | None",
    ) -> list[list[Answer]]:
        """An answer for each turn of each question. Both models get the same random numbers."""
        chat_tokenizer = self.models.chat_tokenizer
        models = Models(self.models.policy, kl_to.models.policy if kl_to else None, chat_tokenizer)
        identity = ["answers", self.identity, kl_to and kl_to.identity, vars(decoding)]
        identity += [self._generator.cache_key()] if self._generator else []

        def work(items: list[tuple[Ids, int, int]]) -> list[Any]:
            requests = [
                Request(tuple(ids), seed, token_budget, is_chat=self._is_chat) for ids, token_budget, seed in items
            ]
            responses = models.respond(requests, decoding, measure_kl=kl_to is not None)
            return [[r.token_ids, not r.ended, sum(r.kl) if kl_to else None] for r in responses]

        answers: list[list[Answer]] = [[] for _ in questions]
        for turn in range(1 + max(len(question.later_turns) for question in questions)):
            numbers = [number for number, question in enumerate(questions) if turn <= len(question.later_turns)]
            rows = [_continued(questions[number], answers[number]) for number in numbers]
            fitted = self._fit([(chat_tokenizer.encode(row), new_tokens) for row in rows], "prompts")
            seeds = [derive_seed(seed, questions[number].row["prompt"], turn) for number in numbers]
            items = [(ids, token_budget, own_seed) for (ids, token_budget), own_seed in zip(fitted, seeds, strict=True)]
            title = f"The {self.name} answers, turn {turn + 1}"
            found = compute(self._cache, title, identity, items, work, models, backend_of(self._generator))
            for number, row, (prompt, _), (ids, truncated, kl) in zip(numbers, rows, fitted, found, strict=True):
                texts = chat_tokenizer.decode(ids, self._is_chat), chat_tokenizer.answer(prompt, ids, self._is_chat)
                answers[number].append(Answer(row["prompt"], texts[0], ids, truncated, kl, texts[1]))
            was_cut = [
                truncated and token_budget < new_tokens
                for (_, token_budget), (_, truncated, _) in zip(fitted, found, strict=True)
            ]
            self._warn_of_cuts(was_cut, "answers were cut off before max_new_tokens")
        return answers

    def margins(self, title: str, pairs: Sequence[tuple[Ids, Ids, Ids]]) -> list[float]:
        """log p(first response) − log p(second), after the same prompt."""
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

        def work(some: list[tuple[Ids, Ids]]) -> list[float]:
            return [sum(values) for values in log_probs(self.models.policy, *zip(*some, strict=True))]

        found = compute(self._cache, f"The {self.name} {title}", ["log-probs", self.identity], items, work)
        return [first - second for first, second in zip(found[::2], found[1::2], strict=True)]

    def _fit(self, wanted: Sequence[tuple[Ids, int]], noun: str) -> list[tuple[Ids, int]]:
        """Fit each prompt, and the tokens wanted after it, within the limit. Less room for an answer is no cut yet."""
        fitted = [fit(prompt, length, self._limit) for prompt, length in wanted]
        was_cut = [len(kept) < len(whole) for (kept, _), (whole, _) in zip(fitted, wanted, strict=True)]
        self._warn_of_cuts(was_cut, f"{noun} lost their beginning")
        return fitted

    def _warn_of_cuts(self, was_cut: Sequence[bool], what: str) -> None:
        if any(was_cut):
            warn(
                f"For the {self.name}, {sum(was_cut):,} of {len(was_cut):,} {what}, so that a prompt and its response "
                f"fit in {self._limit:,} tokens ({self._limit_name})."
            )


def _continued(question: Question, answers: Sequence[Answer]) -> Row:
    if not answers:
        return question.row
    last, turn = answers[-1], question.later_turns[len(answers) - 1]
    if isinstance(last.prompt, str):
        return {**question.row, "prompt": f"{last.prompt}{last.final}\n\n{turn}"}
    return {**question.row, "prompt": [*last.prompt, *as_messages(last.final, "assistant"), *as_messages(turn, "user")]}


Duel = tuple[Question, Answer, Answer]
"""One turn: the model's answer, and the baseline's."""


def judge_duels(judge: Plugin, title: str, duels: Sequence[Any], cache: Cache) -> list[tuple[float, ...] | None]:
    """Each answer's reward; or None, if one is missing. A judge that does not compare may get one answer a duel."""
    items = [
        [(dict(question.row), *_shown(question, answer, judge.traits.compares)) for answer in both]
        for question, *both in duels
    ]

    def work(some: list[Any]) -> list[Any]:
        if judge.traits.compares:
            rows = [row | {"prompt": prompt} for (row, prompt, *_), _ in some]
            groups = [[calls.Completion(*shown) for _, _, *shown in duel] for duel in some]
        else:
            rows = [row | {"prompt": prompt} for duel in some for row, prompt, *_ in duel]
            groups = [[calls.Completion(*shown)] for duel in some for _, _, *shown in duel]
        with global_generators_seeded(0):
            rewards = [
                reward for group in calls.judge_groups(judge, rows, groups, JudgeLog().keywords) for reward in group
            ]
        size = len(some[0])
        found = [rewards[start : start + size] for start in range(0, len(rewards), size)]
        return [None if None in each else each for each in found]

    with judge.entered():
        return [both and tuple(both) for both in compute(cache, title, judge.cache_key(), items, work)]


def _shown(question: Question, answer: Answer, is_compared: bool) -> tuple[Any, ...]:
    """The prompt, and the fields of a `Completion`.

    Rivals must have one prompt. After the first turn they have not, so all since then counts as the response.
    """
    first, reasoned = question.row["prompt"], [] if answer.without_reasoning is None else [answer.final]
    if not is_compared:
        return answer.prompt, as_completion(answer.text, answer.prompt), answer.token_ids, *reasoned
    if isinstance(answer.prompt, str):
        earlier = answer.prompt[len(first) :]
        return first, earlier + answer.text, answer.token_ids, *(earlier + text for text in reasoned)
    return first, [*answer.prompt[len(first) :], *as_messages(answer.text, "assistant")], answer.token_ids, *reasoned
