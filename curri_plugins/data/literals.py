"""Parses lists and objects that a cell holds as text: JSON, or as Python and NumPy print them."""

import ast
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import squashed
from curri_plugins.data import names
from curri_plugins.data.messages import as_turns, is_messages

# One token of a Python or NumPy literal.
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?P<call>[\w.]++\()|dtype=(?:'[^']*'|\w+)|[\w.+-]++|\S""",
    re.DOTALL,
)
_JSON_CONSTANTS = {"None": "null", "True": "true", "False": "false", "nan": "null"}
_OPENS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_PAIR_SCORE_COLUMNS = tuple(
    name for side in ("chosen", "rejected") for noun in names.SCORES for name in (f"{noun}_{side}", f"{side}_{noun}")
)

# Groups of column names, each with a test of whether a parsed value is what such a column should hold.
_STRUCTURED_COLUMNS: tuple[tuple[tuple[str, ...], Callable[[Any], bool]], ...] = (
    ((*names.HISTORY, *names.CONVERSATION), lambda value: as_turns(value) is not None),
    (
        (*names.RESPONSES, *names.SCORES, *names.RANKS, *_PAIR_SCORE_COLUMNS, "turns"),
        lambda value: isinstance(value, list),
    ),
    (
        (*names.TOOLS, *names.WINNER, "chat_template_kwargs", "metadata", "data", "annotations", "info"),
        lambda value: True,
    ),
    ((*names.SYSTEM, *names.PROMPT), lambda value: isinstance(value, dict) and bool({"parts", "full_text"} & {*value})),
)


def parse(text: Any) -> Any:
    """Parse a list or an object from JSON or a Python literal. Return None if `text` is neither."""
    if not isinstance(text, str) or not text.lstrip().startswith(("[", "{")):
        return None
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = json.loads(_as_json(text))
    except (ValueError, SyntaxError, RecursionError):
        return None
    limits.check_size(value, "a cell")
    return value


class CellParser:
    """Parses the lists and objects that the cells of one source hold as text.

    A response may itself be JSON, so a column is parsed only if its first value is structured data.
    """

    def __init__(self) -> None:
        self.holds_data: dict[str, bool] = {}
        # For each column that began with plain text, the number of later cells that look like messages.
        self.unparsed: Counter[str] = Counter()

    def parsed(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return `record` with its structured cells parsed."""
        texts = [(key, text) for key, text in record.items() if isinstance(text, str) and text]
        return record | {key: self._parsed(key, text, record) for key, text in texts}

    def _parsed(self, key: str, text: str, record: dict[str, Any]) -> Any:
        if not text[:20].lstrip().startswith(("[", "{")):
            if key not in self.holds_data and names.normal(text) not in ("nan", "none", "null"):
                self.holds_data[key] = False
            return text
        if self.holds_data.get(key) is False:
            self.unparsed[key] += bool(_OPENS_MESSAGES.match(text))
            return text
        value = parse(text)
        # If there is a rejected column, `chosen` holds a response, and not a label that names the winner.
        is_response = names.column(record, names.REJECTED) and key == names.column(record, names.CHOSEN)
        expected = (fits for group, fits in _STRUCTURED_COLUMNS if not is_response and names.column({key: None}, group))
        is_data = value is not None and (self._is_conversation(key, value) or any(fits(value) for fits in expected))
        if not is_data and _OPENS_MESSAGES.match(text) and _is_text_column(key):
            raise CurriError(f"{key} holds messages as text, but they are broken or cut short: …{text[-60:]!r}.")
        self.holds_data.setdefault(key, is_data)
        return value if is_data else text

    @staticmethod
    def _is_conversation(key: str, value: Any) -> bool:
        """Return whether a parsed value holds messages. OpenAI's layout has them under `input.messages`."""
        return is_messages(value) or (key == "input" and isinstance(value, dict) and is_messages(value.get("messages")))


def _as_json(text: str) -> str:
    """Convert a Python or NumPy literal to JSON.

    NumPy, and therefore `Dataset.to_csv`, puts no commas between items and wraps inner lists in `array(...)`.
    """
    parts: list[str] = []
    closers: list[str] = []
    ends_value = False
    for token in _TOKEN.finditer(text):
        word = token[0]
        if word == "," or word.startswith("dtype="):
            continue
        if word in "]})":
            parts.append(closers.pop() if closers else word)
        else:
            parts.append("," if ends_value and word != ":" else "")
            if token["call"] or word in "[{(":
                closers.append({"[": "]", "(": "]", "{": "}"}.get(word, ""))
                parts.append("" if token["call"] else word.replace("(", "["))
            elif token["string"]:
                parts.append(json.dumps(ast.literal_eval(word)))
            else:
                parts.append(_JSON_CONSTANTS.get(word) or re.sub(r"\.(?!\d)", ".0", word))
        ends_value = not (token["call"] or word in "[{(:")
    return "".join(parts)


def _is_text_column(key: str) -> bool:
    """Return whether a column holds a prompt or a response."""
    known = (*names.ANY_PROMPT, *names.CHOSEN, *names.REJECTED, *names.RESPONSE)
    return squashed(key).rstrip("ab012") in map(squashed, known)
