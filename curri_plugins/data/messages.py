"""Converts chat messages to TRL's format, from other spellings and from JSON or Python literals in a cell."""

import ast
import json
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from curri_plugins.base import checks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text
from curri_plugins.data import names

Messages = list[dict[str, Any]]

# The keys under which a message may have its role and its content.
_ROLE_KEYS = ("role", "from", "author", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "ai", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("observation", "observations", "tool_response", "function_response"), "tool"),
}
# The keys of an object that holds a question and its answer together.
_QUESTION_KEYS = ("human", "user", "query", "question", "prompt", "input")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "ai", "response", "answer", "output")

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


def as_text(value: Any, what: str) -> Text:
    """Convert a value to a string or a list of messages. `what` names the value in errors."""
    if isinstance(value, str | int | float):
        return json.dumps(value) if isinstance(value, bool) else str(value)
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list) or not items:
        raise CurriError(f"{what} must be text or a list of messages, not {value!r:.80}.")
    messages: Messages = []
    for item in items:
        if (found := _messages_in(item)) is None:
            raise CurriError(f"each message of {what} needs a 'role' and a 'content', but one is {item!r:.80}.")
        messages += found
    return messages


def is_messages(value: Any) -> bool:
    """Return whether `value` is a message with a role, or a list that begins with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and _as_message(first) is not None


def as_turns(value: Any, of_pairs: bool = True) -> Messages | None:
    """Convert a list to messages, or return None if it is not a conversation.

    The items may be messages or, with `of_pairs`, `[question, answer]` pairs.
    """
    if not isinstance(value, list):
        return None
    turns = [_exchange(*item) if of_pairs and _is_pair(item) else _messages_in(item) for item in value]
    return None if None in turns else [message for turn in turns for message in turn or ()]


def after_last_question(text: Text) -> int:
    """Return the index after the user's last turn, or 0 if there is none."""
    turns = text if isinstance(text, list) else []
    return max((number + 1 for number, turn in enumerate(turns) if turn["role"] == "user"), default=0)


def joined_parts(content: Any) -> Any:
    """Join content parts into one string if all are text. A text-only chat template would print the list."""
    if not isinstance(content, list):
        return content
    texts = [_text_of_part(part) for part in content]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else content


def with_parsed_arguments(value: Any, depth: int = 6) -> Any:
    """Parse the arguments of tool calls, which OpenAI writes as JSON text and chat templates take as objects.

    If there is nothing to parse, `value` itself is returned.
    """
    if not depth:  # No layout nests its messages more deeply.
        return value
    if isinstance(value, list):
        items = [with_parsed_arguments(item, depth - 1) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    if not isinstance(value, dict):
        return value
    if isinstance(calls := value.get("tool_calls"), list):
        parsed = [*map(_parsed_call, calls)]
        return value if parsed == calls else value | {"tool_calls": parsed}
    inner = {
        key: with_parsed_arguments(item, depth - 1) for key, item in value.items() if isinstance(item, list | dict)
    }
    return value if all(item is value[key] for key, item in inner.items()) else value | inner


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
    checks.check_size(value, "a cell")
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


def _parsed_call(call: Any) -> Any:
    """Parse one tool call. Arguments that are not a JSON object stay text: a rejected response may have broken ones."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _parsed_call(call["function"])}
    text = call.get("arguments")
    if not isinstance(text, str):
        return call
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text or "{}")
        if isinstance(arguments, dict):
            return call | {"arguments": arguments}
    return call


def _text_of_part(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    return part.get("text", part.get("value")) if part.get("type") in (None, "text") else None


def _is_pair(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str | None) for text in item)


def _exchange(question: Any, answer: Any) -> Messages:
    turns = (("user", question), ("assistant", answer))
    return [{"role": role, "content": text} for role, text in turns if text is not None]


def _messages_in(item: Any) -> Messages | None:
    """Convert one message, or one object with a question and its answer. Return None for anything else."""
    if not isinstance(item, Mapping):
        return None
    if (message := _as_message(item)) is not None:
        return [message]
    question = names.cell(item, _QUESTION_KEYS)
    if not isinstance(question, str):
        return None
    system_text = names.cell(item, names.SYSTEM)
    system = [{"role": "system", "content": system_text}] if system_text else []
    return [*system, *_exchange(question, names.cell(item, _ANSWER_KEYS))]


def _as_message(item: Mapping[str, Any]) -> dict[str, Any] | None:
    # Drop nulls: Arrow gives each message the keys of all the others, and chat templates test whether a key exists.
    message = {names.normal(key): value for key, value in item.items() if value is not None}
    role_key = names.column(message, _ROLE_KEYS)
    content_key = names.column(message, _CONTENT_KEYS)
    if not isinstance(message.get(role_key), str) or not (content_key or "tool_calls" in message):
        return None
    role = names.normal(message.pop(role_key))
    content = joined_parts(message.pop(content_key, ""))
    others = message if role_key == "role" or "tool_calls" in message else {}
    return {"content": content, **others, "role": _ROLE_ALIASES.get(role, role)}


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
    return names.squashed(key).rstrip("ab012") in map(names.squashed, known)
