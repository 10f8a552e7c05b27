"""Converts chat messages from the spellings that datasets use to TRL's format."""

import json
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import SPECIAL_TOKEN_PATTERN, Text, plain_text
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
# A text with a chat template begins with a special token, and opens the assistant's turn.
_SPECIAL_START = re.compile(rf"\s*(?:{SPECIAL_TOKEN_PATTERN})")
_ASSISTANT_TURN = re.compile(r"[|｜>](?:assistant|model)\b|\[/INST\]", re.IGNORECASE)


class TemplatedText(str):
    """A prompt to which a chat template has already been applied. It must not be made into messages."""


def as_templated(prompt: Text) -> TemplatedText | None:
    """Return the text of a prompt that already has a chat template, or None for any other prompt."""
    turns = [turn for turn in prompt if turn["role"] == "user"][:1] if isinstance(prompt, list) else prompt
    text = plain_text(turns)
    if not (_SPECIAL_START.match(text) and _ASSISTANT_TURN.search(text)):
        return None
    if isinstance(prompt, list) and len(prompt) > 1:
        raise CurriError(
            f"one of the prompt's messages already has a chat template, which would be applied twice: {text!r:.80}. "
            "Remove the template from that message, or give the whole prompt as one text."
        )
    return TemplatedText(text)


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
