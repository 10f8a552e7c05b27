"""The limits on what is read. Input past a limit raises an error before it can take much time or memory."""

from typing import Any

from curri_plugins.base.errors import CurriError

# The maximum number of characters in a cell, a line, or a row of a JSON list.
MAX_CHARACTERS = 10_000_000
# The maximum number of values in one row. No more than this fit in a line of `MAX_CHARACTERS`.
MAX_VALUES = 5_000_000
# The maximum number of levels of nesting in one row.
_MAX_DEPTH = 500
# The maximum number of responses to one prompt. The number of pairs grows with its square.
MAX_RESPONSES = 256
# The number of empty rows that a file may have, in addition to ten for each non-empty row. This is the height of a
# worksheet, since Excel may save all of it.
_MAX_EMPTY_ROWS = 2**20

# Parts of the error messages about these limits.
TOO_DEEP = f"is nested too deeply: the limit is {_MAX_DEPTH} levels. Flatten it."
TOO_LONG = f"has more than {MAX_CHARACTERS:,} characters"

_SCALAR_TYPES = (int, float, bool, type(None))


def check_size(row: Any, place: str) -> None:
    """Raise an error if a row is too long, too large or nested too deeply. `place` is its location."""
    if type(row) is dict and all(
        type(v) in _SCALAR_TYPES or (type(v) is str and len(v) <= MAX_CHARACTERS) for v in row.values()
    ):
        return  # Fast path: most rows are flat.
    level = [row]
    values = 0
    for _ in range(_MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if any(isinstance(item, str) and len(item) > MAX_CHARACTERS for item in level):
            raise CurriError(f"{place} holds a cell that {TOO_LONG}. Shorten or remove it.")
        if not containers:
            return
        values += sum(map(len, containers))
        if values > MAX_VALUES:
            raise CurriError(f"{place} holds more than {MAX_VALUES:,} values. Shorten or remove it.")
        level = [value for item in containers for value in (item.values() if isinstance(item, dict) else item)]
    raise CurriError(f"{place} {TOO_DEEP}")


def check_response_count(count: int) -> None:
    if count > MAX_RESPONSES:
        raise CurriError(f"a prompt has {count} responses, and the limit is {MAX_RESPONSES}. Keep fewer.")


class EmptyRows:
    """Limits the number of empty rows in a file, since a small compressed file can hold billions of them."""

    def __init__(self, name: object) -> None:
        self._name = name
        self._allowance = _MAX_EMPTY_ROWS

    def count(self, is_empty: bool, characters: int = 0) -> bool:
        """Count one row and return `is_empty`. An empty row of many `characters` counts as several rows."""
        if is_empty:
            self._allowance -= 1 + characters // 100
        else:
            self._allowance += 10
        if self._allowance < 0:
            raise CurriError(f"{self._name} has more than {_MAX_EMPTY_ROWS:,} empty rows. Remove them.")
        return is_empty
