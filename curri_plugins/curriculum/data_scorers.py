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
    """The prompt scorer `length`: the number of tokens in the prompt, or in the whole text if a row has no prompt."""

    cheap = True
    measures_length = True
    uses_model = False

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        return [len(_prompt_tokens(row, context)) for row in rows]


class Column:
    """The scorer `column`, which reads the scores of prompts or of pairs from the dataset.

    Args:
        column: A column of numbers, or of labels that differ only in a number, such as "Level 1" and "Level 2". With
            the selector `learnability`, it may hold any categories.

    Example:
        ```python
        CurriculumCallback(prompt_scorer={"name": "column", "column": "level"})
        ```
    """

    cheap = True
    zero_is_tie = False
    uses_model = False

    def __init__(self, column: str) -> None:
        if not isinstance(column, str):
            raise CurriError(f"column={column!r} must be the name of a column.")
        self.columns = (column,)
        self.category_column = column

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[Any]:
        return _read_numbered_labels([_parse_number(row[self.columns[0]]) for row in rows])

    def of_columns(self, values: Scores) -> Scores:
        return values


class ScoreGap:
    """The pair scorer `score_gap`: |score_chosen − score_rejected|."""

    cheap = True
    uses_model = False
    columns = ("score_chosen", "score_rejected")

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        numbers = [[_parse_number(row[column]) for row in rows] for column in self.columns]
        # A value that is not a number becomes NaN. The caller knows the row's index, and reports the error.
        arrays = [
            np.array([value if isinstance(value, int | float) else np.nan for value in values], float)
            for values in numbers
        ]
        return self.of_columns(*arrays).tolist()

    def of_columns(self, chosen: Scores, rejected: Scores) -> Scores:
        with np.errstate(invalid="ignore"):
            return _round_gaps(np.abs(chosen - rejected))


class ScoreSpread:
    """The pair scorer `score_spread`: the sample standard deviation of the scores of a row's responses.

    Args:
        column: The column with the list of scores. By default `scores`, or else `score_chosen` and `score_rejected`.

    Example:
        ```python
        CurriculumCallback(pair_scorer={"name": "score_spread", "column": "ratings"})
        ```
    """

    cheap = True
    uses_model = False

    def __init__(self, column: str | None = None) -> None:
        self._column = column or "scores"
        self.columns = (column,) if column else ScoreGap.columns
        self.optional_columns = (self._column,)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        lists = (row.get(self._column) or [_parse_number(row.get(name)) for name in ScoreGap.columns] for row in rows)
        return _round_gaps(np.array([np.array(scores, float).std(ddof=1) for scores in lists]).round(12)).tolist()


def _round_gaps(gaps: Scores) -> Scores:
    """Round to 12 significant digits.

    0.3 − 0.1 and 0.9 − 0.7 differ in their last bits, but are equal gaps that must land in the same bin.
    """
    scale = 10.0 ** (11 - np.floor(np.log10(gaps.clip(min=1e-200))))
    return np.round(gaps * scale) / scale


def _parse_number(value: Any) -> Any:
    """Parse a number that is stored as text, as in spreadsheets. Other values are left for the caller to report."""
    with suppress(CurriError):
        return as_score(value, "") if isinstance(value, str) else value
    return value


def _read_numbered_labels(values: Sequence[Any]) -> list[Any]:
    """Replace each label by its number, if its words are those of the first label.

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


def _prompt_tokens(row: Row, context: ScoringContext) -> Sequence[int]:
    whole = None if "prompt" in row else row.get("input_ids") or row.get("chosen_ids")
    return row.get("prompt_ids") or whole or context.encode(row)
