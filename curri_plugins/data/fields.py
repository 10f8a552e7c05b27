"""Finding a value in a record, and reading it as text or as a score."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.plugins.protocols import Row, Text

MISSING: Any = object()

DIFFICULTY_COLUMNS = ("prompt_complexity", "distinguishability")
"""What `curri score` adds, and the curriculum uses by default."""

_NO_SCORE = ("", "-", "na", "n/a", "#n/a", "none", "null")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}


class DecimalCommaText(str):
    """A cell of a file that is separated by semicolons, in which a comma in a number is the decimal mark."""


def normal(key: Any) -> str:
    return str(key).strip().lower()


def lookup(record: Any, path: str) -> Any:
    """The value at a dotted `path`, such as `metadata.scores.0`, in any letter case; or `MISSING`."""
    if isinstance(record, Mapping):
        if path in record:
            return record[path]
        by_key = {normal(key): value for key, value in record.items()}
        if normal(path) in by_key:
            return by_key[normal(path)]
        head, _, rest = path.partition(".")
        return lookup(by_key[normal(head)], rest) if rest and normal(head) in by_key else MISSING
    head, _, rest = path.partition(".")
    if isinstance(record, list) and head.isdecimal() and int(head) < len(record):
        return lookup(record[int(head)], rest) if rest else record[int(head)]
    return MISSING


def first_of(record: Row, paths: Iterable[str]) -> Any:
    """The first of `paths` that has a value, or None."""
    for path in paths:
        if (value := lookup(record, path) if "." in path else record.get(path)) is not None and value is not MISSING:
            return value
    return None


def first_column(record: Row, names: Iterable[str]) -> Any:
    """The value of the first of `names` that is a column. A blank in it is not filled from another."""
    return next((record[name] for name in names if name in record), None)


def as_text(value: Any, what: str) -> Text:
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    messages = [value] if isinstance(value, Mapping) else value
    if not isinstance(messages, list) or not messages:
        raise CurriError(f"{what} must be text or a list of messages, not {value!r:.80}.")
    return [_as_message(message, what) for message in messages]


def _as_message(value: Any, what: str) -> dict[str, Any]:
    # Arrow gives every message the keys of all, as nulls, and chat templates test whether a key is there.
    items = value.items() if isinstance(value, Mapping) else ()
    message = {normal(key): item for key, item in items if item is not None}
    if "role" not in message and {"from", "value"} <= message.keys():
        return {"role": _SHAREGPT_ROLES.get(role := normal(message["from"]), role), "content": message["value"]}
    if not isinstance(message.get("role"), str) or not message.keys() & {"content", "tool_calls"}:
        raise CurriError(f"each message of {what} needs a 'role' and a 'content', but one is {value!r:.80}.")
    return {"content": "", **message, "role": normal(message["role"])}


def as_score(value: Any, what: str) -> float | None:
    """None where there is none. A number typed as text counts as the number."""
    if value is None or (isinstance(value, str) and normal(value) in _NO_SCORE):
        return None
    number = _with_decimal_point(value, what) if isinstance(value, str) else value
    try:
        score = float(number)
    except (TypeError, ValueError, OverflowError):
        raise CurriError(f"{what} is {value!r:.80}, which is not a number.") from None
    if not math.isfinite(score):
        raise CurriError(f"{what} is {value!r}. A score must be finite: correct it, or remove the row.")
    return score


def difficulty_of(record: Row) -> dict[str, float | None]:
    return {name: as_score(record[name], name) for name in DIFFICULTY_COLUMNS if name in record}


def _with_decimal_point(typed: str, what: str) -> str:
    """A leading apostrophe is how a spreadsheet marks a number as text."""
    text = typed.strip().removeprefix("'").replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text) and not isinstance(typed, DecimalCommaText):
        raise CurriError(f"{what} is {typed!r}, and its comma may mark decimals or thousands. Write it with a point.")
    return text.replace(",", ".")
