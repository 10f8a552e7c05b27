"""Putting a prompt together from its columns, and noticing those that it leaves out."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from curri_plugins.base.errors import warn
from curri_plugins.base.text import Row, Text, as_messages, plain_text
from curri_plugins.data import names
from curri_plugins.data.messages import Messages, as_text, as_turns, is_messages, joined_parts

_PART = re.compile(
    "system|history|context|tool|function|instruction|prompt|question|query|input|conversation|message|dialog|passage"
    "|document|image|video|audio|persona|preamble|background|prefix|article|developer"
)
_ABOUT_A_PART = re.compile(
    "^num|(id|ids|idx|index|hash|count|len|length|tokens|type|source|score|rating|category|lang|language|model|name"
    "|complexity|difficulty|quality|label|kwargs|choice|metadata)$"
)

_FILE_OR_ADDRESS = re.compile(r"[!-~]+\.[a-z]\w{1,4}|\w+://\S+")
_CONTEXT = (*names.SYSTEM, *names.HISTORY, *names.CONVERSATION, *names.TOOLS)


def prompt_of(record: Row, repeated: Sequence[dict[str, Any]] = ()) -> Text:
    """Empty if there is none. `repeated` are the turns with which all of the record's responses begin."""
    prompt = _own_prompt(record)
    if repeated:
        stands_for_a_turn = isinstance(prompt, str) and (not prompt or any(t["role"] == "user" for t in repeated))
        prompt = [*repeated] if stands_for_a_turn else _joined(as_messages(prompt, "user"), [*repeated])
    return in_context(prompt, record)


def has_prompt(record: Row) -> bool:
    return any(names.cell(record, some) is not None for some in (names.PROMPT, names.CONVERSATION))


def in_context(prompt: Text, record: Row) -> Text:
    """`prompt` after the record's system text and earlier turns. A second time, it changes nothing."""
    if not names.column(record, _CONTEXT):
        return prompt
    if (key := names.first_filled(record, names.CONVERSATION)) is not None:
        prompt = _within(prompt, record[key], key)
    if (key := names.first_filled(record, names.HISTORY)) is not None:
        # A `context` of pairs is more often titles with passages than questions with answers.
        if turns := as_turns(record[key], of_pairs=key != "context"):
            prompt = _joined(turns, as_messages(prompt, "user")) if prompt else turns
        elif isinstance(record[key], str) and not names.column(record, (*names.PROMPT, *names.CONVERSATION)):
            prompt = prompt or record[key]
    system = _system_text(record)
    if not prompt or not (system or "system" in record or tools_of(record)):
        return prompt
    messages = as_messages(prompt, "user")
    return [{"role": "system", "content": system}, *messages] if system and not _system_of(messages) else messages


def with_context(record: Row, taken: Collection[str] = ()) -> Row:
    """Return `record` with its plain-text context before its question.

    `taken` are the columns that the user has given another part.
    """
    columns = [name for name in names.columns(record, names.CONTEXT) if names.squashed(name) not in taken]
    if not columns or not (asked := _holders_of_question(record)):
        return record
    seen = plain_text(next(iter(asked.values())))
    found = {name: [text for text in _passages(record[name]) if text not in seen] for name in columns}
    if not (passages := [text for some in found.values() for text in some]):
        return record
    for key, text in asked.items():
        if isinstance(text, str):
            asked[key] = "\n\n".join([*passages, text])
        elif first := _first_question(text):
            first["content"] = "\n\n".join([*passages, plain_text([first])])
    return {**record, **asked}


def _holders_of_question(record: Row) -> dict[str, Text]:
    """The prompt, and each conversation that begins with the same question, as a chosen one may."""
    key = names.column(record, names.PROMPT)
    has_prompt = not names.is_blank(record.get(key)) and not isinstance(record[key], Mapping)
    found = {key: as_text(record[key], "prompt")} if has_prompt else {}
    question = _first_question(as_messages(found[key], "user")) if has_prompt else None
    for name, value in record.items():
        if name != key and isinstance(value, list) and is_messages(value) and name not in names.HISTORY:
            first = _first_question(turns := as_messages(as_text(value, name), "user"))
            if first and plain_text([first]) == plain_text([question := question or first]):
                found[name] = turns
    return found


def _first_question(turns: Messages) -> dict[str, Any] | None:
    return next((turn for turn in turns if turn["role"] == "user"), None)


def _passages(value: Any) -> list[str]:
    texts = value if isinstance(value, list) else [value]
    stripped = [text.strip() for text in texts] if all(isinstance(text, str) for text in texts) else []
    return [text for text in stripped if text and not _FILE_OR_ADDRESS.fullmatch(text)]


def tools_of(record: Row) -> Any:
    """As chat templates take them. OpenAI's older `functions` are tools without their wrapping."""
    if (key := names.first_filled(record, names.TOOLS)) is None:
        return None
    tools = [record[key]] if isinstance(record[key], Mapping) else record[key]
    if not isinstance(tools, list) or (key != "tools" and not all(isinstance(tool, Mapping) for tool in tools)):
        return None
    if names.squashed(key).startswith("function"):
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def used_parts(record: Row) -> list[str]:
    """The columns that turn a plain prompt into a chat."""
    if not names.column(record, _CONTEXT):
        return []
    keys = (names.first_filled(record, some) for some in (names.SYSTEM, names.HISTORY, names.CONVERSATION, names.TOOLS))
    return [key for key in keys if key and (isinstance(record[key], list) or key == names.column(record, names.SYSTEM))]


def _own_prompt(record: Row) -> Text:
    key = names.column(record, names.PROMPT)
    value = record.get(key)
    if isinstance(value, Mapping) and "full_text" in value:  # WebGPT.
        value = value["full_text"]
    prompt = "" if names.is_blank(value) else as_text(value, "prompt")
    # Alpaca's layout has the task in two parts.
    is_instruction = isinstance(prompt, str) and prompt == (names.cell(record, ("instruction",)) or "")
    if key != "input" and is_instruction and isinstance(more := record.get("input"), str) and more:
        return f"{prompt}\n\n{more}" if prompt else more
    return prompt


def _within(prompt: Text, conversation: Any, key: str) -> Text:
    """What a conversation's last answer answers; or `prompt` after the conversation, if that is its history."""
    if not prompt and isinstance(conversation, str):
        return conversation
    turns = as_turns(conversation) if prompt else as_turns(conversation) or as_text(conversation, key)
    if not isinstance(turns, list):
        return prompt
    asked = turns[: max((n + 1 for n, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)]
    if not prompt:
        return asked
    messages = as_messages(prompt, "user")
    if _holds(messages, _without_system(asked)[:1]) and len(_without_system(messages)) >= len(_without_system(asked)):
        return _joined(_system_of(asked), messages)
    if _holds(asked, _without_system(messages)):
        return _joined(messages, asked)
    return _joined(turns, messages) if turns[-1]["role"] != "user" else prompt


def _joined(earlier: Messages, later: Messages) -> Messages:
    """One after the other, without what one repeats of the other, and under one system message."""
    first, second = _without_system(earlier), _without_system(later)
    turns = (
        second if _holds(second, first) else first if first[len(first) - len(second) :] == second else first + second
    )
    return (_system_of(later) or _system_of(earlier)) + turns


def _holds(whole: Messages, part: Messages) -> bool:
    return any(whole[start : start + len(part)] == part for start in range(len(whole) - len(part) + 1))


def _system_of(messages: Messages) -> Messages:
    return [message for message in messages[:1] if message["role"] == "system"]


def _without_system(messages: Messages) -> Messages:
    return messages[len(_system_of(messages)) :]


def _system_text(record: Row) -> str:
    value = record.get(names.first_filled(record, names.SYSTEM))
    if isinstance(value, Mapping) and "parts" in value:  # Gemini.
        value = joined_parts(value["parts"])
    return "" if value is None else plain_text(as_text(value, "system"))


class LeftOut:
    """Counts the columns that look like a part of the prompt, but whose text the model will not see."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        """The user has named the `known` ones."""
        self._known, self._rows = {*map(names.squashed, known)}, Counter[str]()

    def see(self, record: Row, *texts: Text, tools: Any = None) -> None:
        seen = ""
        for name, value in _suspects(record):
            if value in texts or (tools and names.column({name.rpartition(".")[2]: None}, names.TOOLS)):
                continue
            seen = seen or "\n".join(map(plain_text, texts))
            if any(text is None or text.strip() not in seen for text in _texts_in(value)):
                self._rows[name] += names.squashed(name) not in self._known

    def warn(self, remedy: str) -> None:
        if columns := [f"{name!r} ({count:,} rows)" for name, count in self._rows.items() if count]:
            warn(f"The model will not see the column {', '.join(columns)}: it is left out of the prompt. {remedy}")


def _suspects(record: Row, parent: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if value is None or isinstance(value, int | float) or names.is_blank(value):
            continue
        if isinstance(value, dict) and not is_messages(value) and not _is_part(key, "image|video|audio|tool|function"):
            yield from () if parent else _suspects(value, f"{key}.")
        elif _is_part(key, "") or (isinstance(value, list) and not parent and _has_other_turns(key, value)):
            yield f"{parent}{key}", value


@functools.lru_cache(4096)
def _is_part(key: str, kind: str) -> bool:
    name = names.squashed(key)
    return bool(_PART.search(name) and re.search(kind, name) and not _ABOUT_A_PART.search(name))


def _has_other_turns(key: str, value: list[Any]) -> bool:
    return key not in ("chosen", "rejected") and is_messages(value)


def _texts_in(value: Any) -> Iterator[str | None]:
    """None for what is no text. Answers are passed over: a conversation may end in one that is not ours to use."""
    if is_messages(value) or (isinstance(value, list) and as_turns(value)):
        turns = as_turns([value] if isinstance(value, Mapping) else value) or []
        yield from (plain_text([turn]) for turn in turns if turn["role"] != "assistant")
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield value if isinstance(value, str) else None
