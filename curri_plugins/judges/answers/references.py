"""Finds a row's reference answer: its column, and the final answer in a worked solution."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from curri_plugins.base.text import Row, squashed
from curri_plugins.judges.answers.responses import find_boxes

# The usual names of the answer column, in order of precedence. A worked solution comes last.
ANSWER_COLUMNS = (
    *("answer", "final_answer", "correct_answer", "expected_answer", "reference_answer", "gold_answer", "answer_key"),
    *("ground_truth", "reward_model.ground_truth", "answers", "target", "gold", "solution"),
)
# The names that also hold the answer in a multiple-choice question. Elsewhere they usually hold a rating.
CHOICE_COLUMNS = ("correct", "correct_option", "correct_choice", "answer_index", "answer_idx", "label")

# The columns that `online_dataset` adds to a multiple-choice question.
LETTER_COLUMN = "answer_letter"
OPTIONS_COLUMN = "option_texts"

# The texts that spreadsheets and pandas write for a missing value.
_BLANKS = ("", "n/a", "#n/a", "nan")
# The keys under which SQuAD and TriviaQA list the accepted answers.
_ANSWER_KEYS = ("text", "value", "aliases")
# GSM8K's solutions end with "#### 18".
_HASHES = re.compile(r"####(.*)\Z")
_STATEMENT = re.compile(r"\banswer is:?(.*?)\.?\Z", re.IGNORECASE)


def find_column(row: Row, names: Iterable[str]) -> str | None:
    """Return the first of `names` that the row has, as the row spells it. A name may be a dotted path."""
    keys = {squashed(key): key for key in row}
    for name in names:
        if squashed(name) in keys:
            return keys[squashed(name)]
        head, _, rest = name.partition(".")
        if rest and (key := keys.get(squashed(head))):
            inner = find_column(row[key], [rest]) if isinstance(row[key], Mapping) else None
            if inner or row[key] is None:
                return f"{key}.{inner or rest}"
    return None


def value_at(row: Row, column: str) -> Any:
    """Return the value in a column that `find_column` returned, or None if this row lacks it."""
    if column in row:
        return row[column]
    head, _, rest = column.partition(".")
    return value_at(row[head], rest) if isinstance(row.get(head), Mapping) else None


def reference_texts(value: Any) -> list[str]:
    """Return the accepted answers in a cell, each reduced to its final answer. A blank cell has none."""
    if isinstance(value, Mapping):
        return [text for key in _ANSWER_KEYS for text in reference_texts(value.get(key))]
    if isinstance(value, list | tuple):
        # A list of numbers is more likely one answer with several parts than several accepted answers.
        are_alternatives = len(value) == 1 or all(isinstance(item, str) for item in value)
        return [text for item in value for text in reference_texts(item)] if are_alternatives else []
    text = cell_text(value)
    return [] if text.lower() in _BLANKS or not (final := _final_answer(text)) else [final]


def cell_text(value: Any) -> str:
    """Return a cell as text. A whole number has no decimals, even if its column stores it as a float."""
    if isinstance(value, float) and math.isfinite(value) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def _final_answer(solution: str) -> str:
    last_line = solution.rpartition("\n")[2]
    if marked := _HASHES.search(last_line):
        return marked[1].strip()
    if boxes := find_boxes(solution):
        return boxes[-1].value
    stated = _STATEMENT.search(last_line)
    return stated[1].strip() if stated else solution
