"""A language model as judge: of one response, or of two."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, ClassVar, Self

from curri_plugins.base.checks import Count, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text, plain_text
from curri_plugins.judges import templates
from curri_plugins.judges.chat import open_chat
from curri_plugins.judges.verdicts import Keep, Verdict, Verdicts


class _LanguageModelJudge:
    _TEMPLATE: ClassVar[str]
    _FIELDS: ClassVar[tuple[str, ...]]
    never_negative = True

    @checked
    def __init__(
        self,
        template: str | None = None,
        max_new_tokens: Count = 512,
        cache_dir: str | os.PathLike[str] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_failure_rate: float = 0.5,
        **model: Any,
    ) -> None:
        """`model` has the options of a connection if one is `base_url`, and otherwise those of a local model."""
        text = self._TEMPLATE if template is None else template
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise CurriError("chat_template_kwargs must be a dict, such as {'enable_thinking': False}.")
        self._chat = open_chat(max_new_tokens, chat_template_kwargs, model)
        self._template = templates.Template(text, self._FIELDS, self._chat.markers)
        identity = self._chat.identity and [self._chat.identity, text, *filter(None, [chat_template_kwargs])]
        self._verdicts = Verdicts(identity, cache_dir, max_failure_rate)

    def cache_key(self) -> Any:
        return self._verdicts.identity

    def __enter__(self) -> Self:
        self._chat.load()
        return self

    def __exit__(self, *error: Any) -> None:
        self._chat.offload()
        self._verdicts.failures.warn()

    def _read(self, verdict: str) -> float | None:
        raise NotImplementedError

    def _ask(self, questions: list[str], keep: Keep) -> list[Verdict]:
        return self._chat.ask(questions, keep, self._last_verdict)

    def _last_verdict(self, answer: str) -> float | None:
        verdicts = re.findall(r"\[\[([^\[\]]*)\]\]", answer)
        repeats_the_instruction = {"A", "B", "C"} <= {*verdicts}
        return self._read(verdicts[-1].strip()) if verdicts and not repeats_the_instruction else None


class LLMScore(_LanguageModelJudge):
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


class LLMCompare(_LanguageModelJudge):
    """A response's reward is its share of wins, from 0 to 1, against each of its rivals in both orders."""

    compares = True
    _TEMPLATE, _FIELDS = templates.COMPARE, ("prompt", "first", "second")

    def __call__(
        self, prompts: Sequence[Text], completions: Sequence[Text], completion_groups: Sequence[Any] | None = None
    ) -> list[float | None]:
        """Without `completion_groups`, the responses to equal prompts are rivals."""
        groups = defaultdict(list)
        for index, group in enumerate(completion_groups or map(str, prompts)):
            groups[group].append(index)
        # A completion of several turns keeps its roles.
        texts = [text if isinstance(text, list) and text[1:] else plain_text(text) for text in completions]
        duels = [duel for indices in groups.values() for duel in itertools.permutations(indices, 2)]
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
