"""Scorers that need no model."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from curri_plugins.base.arrays import Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row
from curri_plugins.plugins.protocols import ScoringContext

# Text with exactly one number, as in "Level 3". A dash is a minus sign only after a space, so "level-3" is 3.
_NUMBERED_LABEL = re.compile(r"(?P<before>\D*?)(?P<number>(?:(?<=\s)-)?\d+(?:\.\d+)?)(?P<after>\D*)")


class Length:
    """The number of tokens in the prompt or, where a row has no prompt of its own, in the whole text."""

    cheap = True
    measures_length = True
    uses_model = False

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        return [len(_tokens(row, context)) for row in rows]


class Column:
    """Reads a column of numbers, or of labels that differ only in a number, such as "Level 1" and "Level 2".

    The selector `learnability` takes any categories too.
    """

    cheap = True
    zero_is_tie = False
    uses_model = False

    def __init__(self, column: str) -> None:
        if not isinstance(column, str):
            raise CurriError(f"column={column!r} must be the name of a column.")
        self.columns, self.category_column = (column,), column

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[Any]:
        return _read_numbered_labels([_number(row[self.columns[0]]) for row in rows])

    def of_columns(self, values: Scores) -> Scores:
        return values


class ScoreGap:
    """|score_chosen − score_rejected|."""

    cheap = True
    uses_model = False
    columns = ("score_chosen", "score_rejected")

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        numbers = [[_number(row[column]) for row in rows] for column in self.columns]
        # NaN for what is no number: the caller knows the row's, and reports it.
        arrays = [np.array([v if isinstance(v, int | float) else np.nan for v in some], float) for some in numbers]
        return self.of_columns(*arrays).tolist()

    def of_columns(self, chosen: Scores, rejected: Scores) -> Scores:
        with np.errstate(invalid="ignore"):
            return _rounded(np.abs(chosen - rejected))


class ScoreSpread:
    """The sample standard deviation of the list in `column`. By default of `scores`, or else of a pair's two."""

    cheap = True
    uses_model = False

    def __init__(self, column: str | None = None) -> None:
        self._column = column or "scores"
        self.columns = (column,) if column else ScoreGap.columns
        self.optional_columns = (self._column,)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        lists = (row.get(self._column) or [_number(row.get(name)) for name in ScoreGap.columns] for row in rows)
        return _rounded(np.array([np.array(scores, float).std(ddof=1) for scores in lists]).round(12)).tolist()


def _rounded(gaps: Scores) -> Scores:
    """To 12 digits: 0.3 − 0.1 and 0.9 − 0.7 differ in their last bits, but are a tie that no bin edge should split."""
    scale = 10.0 ** (11 - np.floor(np.log10(gaps.clip(min=1e-200))))
    return np.round(gaps * scale) / scale


def _number(value: Any) -> Any:
    """A sheet's numbers are text. Anything else is left to the caller, who knows the row's number."""
    with suppress(CurriError):
        return as_score(value, "") if isinstance(value, str) else value
    return value


def _read_numbered_labels(values: Sequence[Any]) -> list[Any]:
    """Replaces each label by its number, if its words are those of the first label.

    Other text, as in "gsm8k" beside "math500", has no order. It is left for the caller to report, with its row.
    """
    first_words = None
    numbers = list(values)
    for index, value in enumerate(values):
        if isinstance(value, str) and (label := _NUMBERED_LABEL.fullmatch(value)):
            words = (label["before"].strip().casefold(), label["after"].strip().casefold())
            first_words = first_words or words
            if words == first_words:
                numbers[index] = float(label["number"])
    return numbers


def _tokens(row: Row, context: ScoringContext) -> Sequence[int]:
    whole = None if "prompt" in row else row.get("input_ids") or row.get("chosen_ids")
    return row.get("prompt_ids") or whole or context.encode(row)
