"""A language model as judge: of one response, or of two."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, ClassVar, Self

from curri_plugins.errors import check_count
from curri_plugins.generation.text import plain_text
from curri_plugins.judges import templates
from curri_plugins.judges.chat import open_chat
from curri_plugins.judges.verdicts import Report, Verdicts
from curri_plugins.plugins.protocols import Text
from curri_plugins.server import NoAnswer


class _LanguageModelJudge:
    _TEMPLATE: ClassVar[str]
    _FIELDS: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        template: str | None = None,
        max_new_tokens: int = 512,
        cache_dir: str | os.PathLike[str] | None = None,
        **model: Any,
    ) -> None:
        """`model` has the options of a connection if one is `base_url`, and otherwise those of a local model."""
        check_count("max_new_tokens", max_new_tokens)
        text = self._TEMPLATE if template is None else template
        self._chat = open_chat(max_new_tokens, model)
        self._template = templates.Template(text, self._FIELDS, self._chat.special_tokens)
        self._verdicts = Verdicts([self._chat.identity, text], cache_dir)

    def cache_key(self) -> Any:
        return self._verdicts.identity

    def __enter__(self) -> Self:
        self._chat.arrive()
        return self

    def __exit__(self, *error: Any) -> None:
        self._chat.leave()
        self._verdicts.warn_of_failures()

    def _read(self, verdict: str) -> float | None:
        raise NotImplementedError

    def _ask(self, questions: list[str], report: Report) -> None:
        def hear(place: int, reply: str | NoAnswer) -> None:
            if isinstance(reply, str):
                verdicts = re.findall(r"\[\[([^\[\]]*)\]\]", reply)
                if len({*verdicts} & {"A", "B", "C"}) == 3:  # It has repeated the instruction.
                    verdicts = []
                value = self._read(verdicts[-1].strip()) if verdicts else None
                report(place, NoAnswer(f"The reply has no verdict: {reply[-200:]!r}") if value is None else value)
            else:
                report(place, reply)

        self._chat.ask(questions, hear)


class Scoring(_LanguageModelJudge):
    """The reward is a rating from 1 to 10."""

    _TEMPLATE, _FIELDS = templates.SCORE, ("prompt", "response")

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[float | None]:
        questions = [
            self._template.fill(prompt=prompt, response=plain_text(completion))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        return self._verdicts.get(questions, self._ask)

    def _read(self, verdict: str) -> float | None:
        return float(verdict) if re.fullmatch(r"\d+(\.\d+)?", verdict) and 1 <= float(verdict) <= 10 else None


class Comparing(_LanguageModelJudge):
    """A response's reward is its share of wins, from 0 to 1, against each of its rivals in both orders."""

    compares = True
    _TEMPLATE, _FIELDS = templates.COMPARE, ("prompt", "first", "second")

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], completion_groups: Sequence[Any] | None = None
    ) -> list[float | None]:
        """Without `completion_groups`, the responses to equal prompts are rivals."""
        groups = defaultdict(list)
        for place, group in enumerate(completion_groups or map(str, prompts)):
            groups[group].append(place)
        # A completion of several turns keeps its roles.
        texts = [text if isinstance(text, list) and text[1:] else plain_text(text) for text in completions]
        duels = [duel for places in groups.values() for duel in itertools.permutations(places, 2)]
        questions = [self._template.fill(prompt=prompts[a], first=texts[a], second=texts[b]) for a, b in duels]
        first_wins = dict(zip(duels, self._verdicts.get(questions, self._ask), strict=True))
        shares: list[list[float]] = [[] for _ in texts]
        for (first, second), wins in first_wins.items():
            # One order alone would let the judge's taste for a position through.
            if wins is not None and (loses := first_wins[second, first]) is not None:
                shares[first].append((wins + 1 - loses) / 2)
        return [fmean(share) if share else None for share in shares]

    def _read(self, verdict: str) -> float | None:
        return {"A": 1.0, "B": 0.0, "C": 0.5}.get(verdict.upper())
