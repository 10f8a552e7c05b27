"""The limits on what is read. Past one, the input is refused before it can take much time or memory."""

from typing import Any

from curri_plugins.base.errors import CurriError

MAX_CHARACTERS = 10_000_000
"""In a cell, a line, or a row of a JSON list."""
MAX_VALUES = 5_000_000
"""In one row. No more fit in a line."""
MAX_DEPTH = 500
MAX_RESPONSES = 256
"""For one prompt. Their pairs grow by the square of this."""
MAX_EMPTY_ROWS = 2**20
"""Beyond ten for each row that holds something. It is the height of a sheet, all of which Excel may save."""

TOO_DEEP = f"is nested too deeply: the limit is {MAX_DEPTH} levels. Flatten it."
TOO_LONG = f"has more than {MAX_CHARACTERS:,} characters"

_PLAIN = (int, float, bool, type(None))


def check_size(row: Any, place: str) -> None:
    if type(row) is dict and all(
        type(v) in _PLAIN or (type(v) is str and len(v) <= MAX_CHARACTERS) for v in row.values()
    ):
        return  # As most rows are, and it is the quickest to tell.
    level, values = [row], 0
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if any(isinstance(item, str) and len(item) > MAX_CHARACTERS for item in level):
            raise CurriError(f"{place} holds a cell that {TOO_LONG}. Shorten or remove it.")
        if not containers:
            return
        if (values := values + sum(map(len, containers))) > MAX_VALUES:
            raise CurriError(f"{place} holds more than {MAX_VALUES:,} values. Shorten or remove it.")
        level = [value for item in containers for value in (item.values() if isinstance(item, dict) else item)]
    raise CurriError(f"{place} {TOO_DEEP}")


def check_response_count(count: int) -> None:
    if count > MAX_RESPONSES:
        raise CurriError(f"a prompt has {count} responses, and the limit is {MAX_RESPONSES}. Keep fewer.")


class EmptyRows:
    """Counts a file's rows. A small compressed file can hold billions of empty ones."""

    def __init__(self, name: object) -> None:
        self._name, self._allowance = name, MAX_EMPTY_ROWS

    def count(self, is_empty: bool, characters: int = 0) -> bool:
        """Returns `is_empty`. An empty row of many `characters` counts as several."""
        self._allowance += -1 - characters // 100 if is_empty else 10
        if self._allowance < 0:
            raise CurriError(f"{self._name} has more than {MAX_EMPTY_ROWS:,} empty rows. Remove them.")
        return is_empty
