"""Tables whose `chosen` and `rejected` cells each list several responses.

A table stores a list as text, and a response may itself be a JSON list, so one cell cannot tell which is meant. The
whole column decides. Formats that have real lists do not need this: text in them is always one response.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.data import literals
from curri_plugins.data.messages import is_messages

# In rows. The first rows decide, so that streaming a large table does not begin with a pass over all of it.
_ROWS_INSPECTED = 1000
_REMEDY = "Save the data as JSON Lines, where several responses are a list and a single response is a string."


def as_responses(text: str | None) -> list[Any] | None:
    """Returns the texts or conversations that a cell lists, or None if it is not such a list."""
    value = literals.parse(text)
    if not isinstance(value, list):
        return None
    are_responses = all(isinstance(item, str) or (isinstance(item, list) and is_messages(item)) for item in value)
    return value if are_responses else None


def find_list_columns(records: Iterable[tuple[str, Mapping[str, Any]]], chosen: str, rejected: str) -> list[str]:
    """Returns those of the two columns that hold lists of responses: none, unless most cells of one are lists."""
    first_rows = list(itertools.islice(records, _ROWS_INSPECTED))
    are_lists = {
        column: [as_responses(record[column]) is not None for _, record in first_rows if record[column]]
        for column in (chosen, rejected)
    }
    if not any(2 * sum(flags) > len(flags) for flags in are_lists.values()):
        return []
    found = [column for column, flags in are_lists.items() if any(flags)]
    if found == [chosen]:
        place, record = next(row for row in first_rows if as_responses(row[1][chosen]) is not None)
        raise CurriError(
            f"{place}: {chosen} is {record[chosen]!r:.80}, but the cells of {rejected} are not lists. It may be "
            f"several responses, or one response that is written as a list. {_REMEDY}"
        )
    return found


def parse_list_cell(text: str, column: str, place: str) -> list[Any]:
    """Parses a cell of a column that `find_list_columns` returned."""
    responses = as_responses(text)
    if responses is None:
        raise CurriError(
            f"{place}: other cells of {column} are lists of responses, but this one is {text!r:.80}. Correct it if it "
            f"should be a list. {_REMEDY}"
        )
    return responses
