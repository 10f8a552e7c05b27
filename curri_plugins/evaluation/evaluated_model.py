"""What is asked of the model, and of the baseline: answers, and the likelihood of given ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from curri_plugins.base.cache import Cache
from curri_plugins.base.ranks import warn
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.base.text import Row, Text, as_messages
from curri_plugins.evaluation import resumable
from curri_plugins.evaluation.questions import Question
from curri_plugins.models.generation import backend
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.likelihood import log_probs
from curri_plugins.models.generation.models import Models
from curri_plugins.models.generation.rows import Request, fit
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins.resolve import Plugin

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
        self._generator = generator if backend.of(generator) else None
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
            found = resumable.compute(self._cache, title, identity, items, work, models, backend.of(self._generator))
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

        found = resumable.compute(self._cache, f"The {self.name} {title}", ["log-probs", self.identity], items, work)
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
