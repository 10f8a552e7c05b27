"""Scorers that need no model."""

import math
from collections.abc import Sequence
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.plugins.protocols import Row, ScoringContext


class Length:
    """The number of tokens in the prompt or, where a row has no prompt of its own, in the whole text."""

    cheap = True

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        return [len(_tokens(row, context)) for row in rows]


class Column:
    """The number in a column of the data set."""

    cheap = True

    def __init__(self, column: str) -> None:
        if not isinstance(column, str):
            raise CurriError(f"column={column!r} must be the name of a column.")
        self.columns = (column,)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[Any]:
        return [row[self.columns[0]] for row in rows]


class ScoreGap:
    """|score_chosen − score_rejected|."""

    cheap = True
    columns = ("score_chosen", "score_rejected")

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        return [_gap(row["score_chosen"], row["score_rejected"]) for row in rows]


def _gap(chosen: Any, rejected: Any) -> float:
    try:
        gap = abs(float(chosen) - float(rejected))
    except (TypeError, ValueError):
        return math.nan  # The caller knows the row's number, and reports it.
    # 0.3 − 0.1 and 0.9 − 0.7 differ in their last bits, but are a tie that no bin edge should split.
    return float(f"{gap:.12g}")


def _tokens(row: Row, context: ScoringContext) -> Sequence[int]:
    whole = None if "prompt" in row else row.get("input_ids") or row.get("chosen_ids")
    return row.get("prompt_ids") or whole or context.encode(row)
