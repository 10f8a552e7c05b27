"""Having the two models' answers judged."""

from collections.abc import Sequence
from typing import Any

from curri_plugins.base.cache import Cache
from curri_plugins.base.text import as_completion, as_messages
from curri_plugins.evaluation import resumable
from curri_plugins.evaluation.evaluated_model import Answer
from curri_plugins.evaluation.questions import Question
from curri_plugins.judges.log import JudgeLog
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin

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
        return [both and tuple(both) for both in resumable.compute(cache, title, judge.cache_key(), items, work)]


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
