"""Assembles a prompt from a record's columns, and warns about columns that the prompt leaves out."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from curri_plugins.base.errors import warn
from curri_plugins.base.text import Row, Text, as_messages, plain_text, squashed
from curri_plugins.data import names
from curri_plugins.data.messages import Messages, as_text, as_turns, is_messages, joined_parts

# Matches the name of a column that may hold a part of the prompt.
_PROMPT_PART = re.compile(
    "system|history|context|tool|function|instruction|prompt|question|query|input|conversation|message|dialog|passage"
    "|document|image|video|audio|persona|preamble|background|prefix|article|developer"
)
# Matches the name of a column that only describes such a part, such as `prompt_id`.
_METADATA = re.compile(
    "^num|(id|ids|idx|index|hash|count|len|length|tokens|type|source|score|rating|category|lang|language|model|name"
    "|complexity|difficulty|quality|label|kwargs|choice|metadata|concat)$"
)

_FILE_OR_URL = re.compile(r"[!-~]+\.[a-z]\w{1,4}|\w+://\S+")
# The columns that can turn a plain prompt into a conversation.
_CHAT_COLUMNS = (*names.SYSTEM, *names.HISTORY, *names.CONVERSATION, *names.TOOLS)


def prompt_of(record: Row, repeated: Sequence[dict[str, Any]] = ()) -> Text:
    """Return a record's full prompt, which is empty if it has none.

    `repeated` holds the turns with which all of the record's responses begin.
    """
    prompt = _own_prompt(record)
    if repeated:
        is_replaced = isinstance(prompt, str) and (not prompt or any(t["role"] == "user" for t in repeated))
        prompt = [*repeated] if is_replaced else _joined(as_messages(prompt, "user"), [*repeated])
    return in_context(prompt, record)


def has_prompt(record: Row) -> bool:
    return any(names.cell(record, group) is not None for group in (names.PROMPT, names.CONVERSATION))


def in_context(prompt: Text, record: Row) -> Text:
    """Put the record's system prompt and earlier turns before `prompt`. A second call changes nothing."""
    if not names.column(record, _CHAT_COLUMNS):
        return prompt
    if (key := names.first_filled(record, names.CONVERSATION)) is not None:
        prompt = _merge_conversation(prompt, record[key], key)
    if (key := names.first_filled(record, names.HISTORY)) is not None:
        # Pairs in a `context` column are more often (title, passage) than (question, answer).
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
    """Return `record` with its plain-text context inserted before its question.

    `taken` lists the columns that the user has mapped to something else.
    """
    columns = [name for name in names.columns(record, names.CONTEXT) if squashed(name) not in taken]
    if not columns:
        return record
    asked = _columns_with_question(record)
    if not asked:
        return record
    seen = plain_text(next(iter(asked.values())))
    found = {name: [text for text in _passages(record[name]) if text not in seen] for name in columns}
    passages = [text for texts in found.values() for text in texts]
    if not passages:
        return record
    for key, text in asked.items():
        if isinstance(text, str):
            asked[key] = "\n\n".join([*passages, text])
        elif first := _first_question(text):
            first["content"] = "\n\n".join([*passages, plain_text([first])])
    return {**record, **asked}


def tools_of(record: Row) -> Any:
    """Return a record's tools as chat templates take them, or None. OpenAI's older `functions` are wrapped as tools."""
    if (key := names.first_filled(record, names.TOOLS)) is None:
        return None
    tools = [record[key]] if isinstance(record[key], Mapping) else record[key]
    if not isinstance(tools, list) or (key != "tools" and not all(isinstance(tool, Mapping) for tool in tools)):
        return None
    if squashed(key).startswith("function"):
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return tools


def used_parts(record: Row) -> list[str]:
    """Return the record's columns that turn a plain prompt into a conversation."""
    if not names.column(record, _CHAT_COLUMNS):
        return []
    keys = (
        names.first_filled(record, group) for group in (names.SYSTEM, names.HISTORY, names.CONVERSATION, names.TOOLS)
    )
    return [key for key in keys if key and (isinstance(record[key], list) or key == names.column(record, names.SYSTEM))]


class UnusedPromptColumns:
    """Counts the columns that look like a part of the prompt, but whose text the model will not see.

    Columns in `known` were named by the user, and cause no warning.
    """

    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = {*map(squashed, known)}
        self._rows = Counter[str]()

    def see(self, record: Row, *texts: Text, tools: Any = None, others: Row | None = None) -> None:
        """Count the record's columns whose text appears in none of `texts`.

        The columns in `others` are checked too, although their names do not suggest a part of the prompt.
        """
        seen = ""
        unlisted = [(name, value) for name, value in (others or {}).items() if not _is_listed(name, value)]
        for name, value in (*_possible_parts(record), *unlisted):
            if value in texts or (tools and names.column({name.rpartition(".")[2]: None}, names.TOOLS)):
                continue
            seen = seen or "\n".join(map(plain_text, texts))
            if any(text is None or text.strip() not in seen for text in _texts_in(value)):
                self._rows[name] += squashed(name) not in self._known

    def warn(self, remedy: str) -> None:
        if columns := [f"{name!r} ({count:,} rows)" for name, count in self._rows.items() if count]:
            warn(f"The model will not see the column {', '.join(columns)}: it is left out of the prompt. {remedy}")


def _columns_with_question(record: Row) -> dict[str, Text]:
    """Return, by column, the prompt and each conversation that begins with the same question, as `chosen` may."""
    key = names.column(record, names.PROMPT)
    has_prompt = not names.is_blank(record.get(key)) and not isinstance(record[key], Mapping)
    found = {key: as_text(record[key], "prompt")} if has_prompt else {}
    question = _first_question(as_messages(found[key], "user")) if has_prompt else None
    for name, value in record.items():
        if name != key and isinstance(value, list) and is_messages(value) and name not in names.HISTORY:
            turns = as_messages(as_text(value, name), "user")
            first = _first_question(turns)
            if not first:
                continue
            question = question or first
            if plain_text([first]) == plain_text([question]):
                found[name] = turns
    return found


def _first_question(turns: Messages) -> dict[str, Any] | None:
    return next((turn for turn in turns if turn["role"] == "user"), None)


def _passages(value: Any) -> list[str]:
    """Return the texts in a context cell, except for file names and URLs."""
    texts = value if isinstance(value, list) else [value]
    stripped = [text.strip() for text in texts] if all(isinstance(text, str) for text in texts) else []
    return [text for text in stripped if text and not _FILE_OR_URL.fullmatch(text)]


def _own_prompt(record: Row) -> Text:
    """Return the prompt column's value, without system prompt or history."""
    key = names.column(record, names.PROMPT)
    value = record.get(key)
    if isinstance(value, Mapping) and "full_text" in value:  # WebGPT.
        value = value["full_text"]
    prompt = "" if names.is_blank(value) else as_text(value, "prompt")
    # Alpaca's layout splits the prompt into `instruction` and `input`.
    is_instruction = isinstance(prompt, str) and prompt == (names.cell(record, ("instruction",)) or "")
    more = record.get("input")
    if key != "input" and is_instruction and isinstance(more, str) and more:
        return f"{prompt}\n\n{more}" if prompt else more
    return prompt


def _merge_conversation(prompt: Text, conversation: Any, key: str) -> Text:
    """Combine `prompt` with a conversation column.

    Return the conversation without its final answer or, if the conversation is the prompt's history, the conversation
    followed by `prompt`.
    """
    if not prompt and isinstance(conversation, str):
        return conversation
    turns: Text | None = as_turns(conversation)
    if not prompt and not turns:
        turns = as_text(conversation, key)
    if not isinstance(turns, list):
        return prompt
    asked = turns[: max((n + 1 for n, turn in enumerate(turns) if turn["role"] != "assistant"), default=0)]
    if not prompt:
        return asked
    messages = as_messages(prompt, "user")
    if _contains(messages, _without_system(asked)[:1]) and len(_without_system(messages)) >= len(
        _without_system(asked)
    ):
        return _joined(_system_of(asked), messages)
    if _contains(asked, _without_system(messages)):
        return _joined(messages, asked)
    return _joined(turns, messages) if turns[-1]["role"] != "user" else prompt


def _joined(earlier: Messages, later: Messages) -> Messages:
    """Concatenate two conversations under one system message, without the turns that one repeats from the other."""
    first = _without_system(earlier)
    second = _without_system(later)
    if _contains(second, first):
        turns = second
    elif first[len(first) - len(second) :] == second:
        turns = first
    else:
        turns = first + second
    return (_system_of(later) or _system_of(earlier)) + turns


def _contains(whole: Messages, part: Messages) -> bool:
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


def _possible_parts(record: Row, parent: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each column that looks like a part of the prompt, up to one level down."""
    for key, value in record.items():
        if value is None or isinstance(value, int | float) or names.is_blank(value):
            continue
        if isinstance(value, dict) and not is_messages(value) and not _is_part(key, "image|video|audio|tool|function"):
            if not parent:
                yield from _possible_parts(value, f"{key}.")
        elif _is_part(key, "") or (isinstance(value, list) and not parent and _has_other_turns(key, value)):
            yield f"{parent}{key}", value


def _is_listed(name: str, value: Any) -> bool:
    """Return whether a column's name already decides if it is a part of the prompt."""
    return bool(_PROMPT_PART.search(squashed(name))) or is_messages(value)


@functools.lru_cache(4096)
def _is_part(key: str, kind: str) -> bool:
    """Return whether a column's name suggests a part of the prompt, and also matches the pattern `kind`."""
    name = squashed(key)
    return bool(_PROMPT_PART.search(name) and re.search(kind, name) and not _METADATA.search(name))


def _has_other_turns(key: str, value: list[Any]) -> bool:
    return key not in ("chosen", "rejected") and is_messages(value)


def _texts_in(value: Any) -> Iterator[str | None]:
    """Yield the texts in a value, and None for each item that is not text.

    Assistant turns are skipped, since a conversation may end with an answer that does not belong in the prompt.
    """
    if is_messages(value) or (isinstance(value, list) and as_turns(value)):
        turns = as_turns([value] if isinstance(value, Mapping) else value) or []
        yield from (plain_text([turn]) for turn in turns if turn["role"] != "assistant")
    elif isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield value if isinstance(value, str) else None
