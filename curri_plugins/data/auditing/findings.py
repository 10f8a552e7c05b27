"""Counting a finding's rows, and keeping a few of them to show."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from curri_plugins.base.text import Text, plain_text
from curri_plugins.data.auditing.advice import ADVICE, SERIOUS
from curri_plugins.plugins.protocols import Example

_MAX_EXAMPLES = 5
_MAX_CHARACTERS = 300
_PLACE = re.compile(r"(?:(.*), )?(?:line|row|record) (\d+)")


@dataclass
class Finding:
    count: int = 0
    """Of rows of the source."""
    examples: list[dict[str, Any]] = field(default_factory=list)
    _latest: Iterable[str] = ()

    def add(self, example: Example, indices: Iterable[int] | None = None, note: str | None = None) -> None:
        """The rows that hold those responses, or all."""
        indices = sorted(range(len(example.places)) if indices is None else indices)
        for place in self._count(example.places[index] for index in indices):
            # A pair is shown whole, whichever side is at fault.
            shown = (0, 1) if example.is_pair else [index for index in indices if example.places[index] == place][:4]
            responses = [
                {"text": _excerpt(example.responses[index]), "score": example.scores and example.scores[index]}
                for index in shown
            ]
            self._show(place, example.prompt, note, responses=responses, is_pair=example.is_pair)

    def add_rows(self, places: Iterable[str], prompt: Text = "", note: str | None = None) -> None:
        for place in self._count(places):
            self._show(place, prompt, note, responses=[], is_pair=False)

    def _count(self, places: Iterable[str]) -> list[str]:
        """Returns those to show. A row may give several examples, but one after the other."""
        distinct = dict.fromkeys(places)
        new = [place for place in distinct if place not in self._latest]
        self.count, self._latest = self.count + len(new), distinct or self._latest
        return new[: min(2, _MAX_EXAMPLES - len(self.examples))]

    def _show(self, place: str, prompt: Text, note: str | None, **more: Any) -> None:
        question = prompt if isinstance(prompt, str) else prompt[-1:]
        self.examples.append({**locate(place), "prompt": _excerpt(question), **more, "note": note})


def locate(place: str | None) -> dict[str, Any]:
    found = _PLACE.match(place or "")
    return {"place": place, "file": found and found[1], "line": found and int(found[2])}


def describe(findings: dict[str, Finding]) -> dict[str, dict[str, Any]]:
    """The worst first."""
    order = list(ADVICE)

    def rank(name: str) -> tuple[bool, int]:
        return not findings[name].count, order.index(name)

    described = {}
    for name in sorted(findings, key=rank):
        advice, finding = ADVICE[name], findings[name]
        described[name] = {"count": finding.count, **advice._asdict(), "examples": finding.examples}
    return described


def serious(findings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: found for name, found in findings.items() if found["count"] and found["severity"] == SERIOUS}


def _excerpt(text: Text) -> str:
    spelt = plain_text(text)
    return spelt if len(spelt) <= _MAX_CHARACTERS else f"{spelt[:_MAX_CHARACTERS]} …"
