"""Layouts of pairs with names of their own: OpenAI's fine-tuning files, and PKU-SafeRLHF."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row
from curri_plugins.data import names
from curri_plugins.data.messages import as_text
from curri_plugins.data.prompt_parts import prompt_of
from curri_plugins.plugins.protocols import Pair, ReadingContext


class OpenAI:
    """`input.messages`, `preferred_output` and `non_preferred_output`."""

    parses_cells = True

    def matches(self, record: Row) -> bool:
        has_outputs = all(names.column(record, (name,)) for name in ("preferred_output", "non_preferred_output"))
        return has_outputs and isinstance(record.get("input"), Mapping)

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            parts = {
                path: names.at(record, path) for path in ("input.messages", "preferred_output", "non_preferred_output")
            }
            if not all(parts.values()):
                context.drop("pairs without a prompt or both responses")
                continue
            prompt, chosen, rejected = (as_text(value, path) for path, value in parts.items())
            yield Pair(prompt, chosen, rejected, record={**record, "tools": names.at(record, "input.tools") or None})


class SafeRLHF:
    """`response_0`, `response_1`, and the number of the one that is `better`, or `safer`."""

    parses_cells = True

    @checked
    def __init__(self, prefer: Literal["better", "safer"] = "better") -> None:
        self._column = f"{prefer}_response_id"

    def matches(self, record: Row) -> bool:
        return all(names.column(record, (name,)) for name in ("response_0", "response_1", self._column))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            winner, texts = (
                as_score(names.at(record, self._column), self._column),
                [names.at(record, f"response_{n}") for n in (0, 1)],
            )
            if winner is None or None in texts:
                context.drop("pairs without a label or both responses")
            elif winner not in (0, 1):
                raise CurriError(f"{self._column} must be 0 or 1, not {winner:g}.")
            else:
                chosen, rejected = (as_text(text, "a response") for text in (texts[::-1] if winner else texts))
                yield Pair(prompt_of(record), chosen, rejected, record=record)
