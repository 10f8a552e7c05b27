"""The names that columns go by, and finding a column or a score however it is spelt."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import DIFFICULTY_COLUMNS, Row

MISSING: Any = object()

PROMPT = ("prompt", "instruction", "question", "input", "query", "problem", "input_text", "user_prompt", "user_message")
CONVERSATION = (
    "conversations",
    "conversation",
    "messages",
    "contents",
    "prompt_messages",
    "dialogue",
    "dialog",
    "chat",
)
"""A whole conversation, which may go on to an answer."""
HISTORY = (
    *("history", "chat_history", "conversation_history", "message_history", "dialogue_history", "dialog_history"),
    *("previous_turns", "previous_messages", "prior_turns", "context_messages", "context"),
)
"""The turns before the prompt."""
CONTEXT = ("context", "contexts", "passage", "passages", "document", "documents", "article", "background", "history")
"""Plain text that the prompt asks about."""
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "system_instructions", "sys_prompt")
TOOLS = ("tools", "functions", "available_tools", "tool_definitions", "function_definitions")
ANY_PROMPT = (*PROMPT, *CONVERSATION, *HISTORY)

RESPONSE = ("response", "completion", "answer", "output", "generation", "reply")
RESPONSES = ("responses", "completions", "answers", "generations", "outputs", "candidates", "summaries", "options")
SCORE = ("score", "fine-grained_score", "overall_score", "reward", "rating", "helpfulness")
IS_GOOD = ("is_correct", "correct", "label", "desirable", "kto_tag")
"""True or false, in place of a score."""
SCORES = ("scores", "rewards", "ratings", "score", "reward", "rating")
RANKS = ("ranks", "rank")


def _sides(*words: str) -> tuple[str, ...]:
    nouns = (*RESPONSE, "messages", "conversation", "text")
    return tuple(name for word in words for noun in nouns for name in (word, f"{word}_{noun}", f"{noun}_{word}"))


CHOSEN = _sides("chosen", "preferred", "accepted")
REJECTED = _sides("rejected", "dispreferred", "non_preferred")

WINNER = (
    *("winner", "winner_model", "preference", "preferred", "human_preference", "choice", "chosen", "selected"),
    *("selection", "comparison", "better", "best", "vote", "verdict", "decision", "accept", "label", "labels"),
    *(
        f"{word}_{noun}"
        for word in ("preferred", "better", "best", "chosen", "selected", "winning")
        for noun in RESPONSE
    ),
)


def normal(key: Any) -> str:
    return str(key).strip().lower()


def squashed(name: Any) -> str:
    """What is left of a name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", str(name).lower())


def column(record: Row, names: tuple[str, ...]) -> Any:
    """The record's own key for the first of `names` that it has, or None."""
    keys = _columns(tuple(record), names)
    return keys[0] if keys else None


def columns(record: Row, names: tuple[str, ...]) -> tuple[Any, ...]:
    return _columns(tuple(record), names)


def cell(record: Row, names: tuple[str, ...]) -> Any:
    """The value in the first of `names` that is a column. A blank in it is not filled from another."""
    keys = _columns(tuple(record), names)
    return record[keys[0]] if keys else None


def first_filled(record: Row, names: tuple[str, ...]) -> Any:
    """The key of the first of `names` that holds something, or None."""
    for key in _columns(tuple(record), names):
        if not is_blank(record[key]):
            return key
    return None


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def lookup(record: Any, path: str) -> Any:
    """The value at a dotted `path`, such as `metadata.scores.0`; or `MISSING`."""
    head, _, rest = path.partition(".")
    if isinstance(record, Mapping):
        if (key := path if path in record else column(record, (path,))) is not None:
            return record[key]
        return lookup(record[key], rest) if rest and (key := column(record, (head,))) is not None else MISSING
    if isinstance(record, list) and head.isdecimal() and int(head) < len(record):
        return lookup(record[int(head)], rest) if rest else record[int(head)]
    return MISSING


def at(record: Any, path: str) -> Any:
    return None if (value := lookup(record, path)) is MISSING else value


@functools.lru_cache(4096)
def _columns(keys: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    spellings: dict[str, list[Any]] = {}
    for key in keys:
        spellings.setdefault(squashed(key), []).append(key)
    found = [spellings[name] for name in dict.fromkeys(map(squashed, names)) if name in spellings]
    if twice := next((some for some in found if some[1:]), None):
        raise CurriError(f"the columns {twice[0]!r} and {twice[1]!r} have the same name to us. Rename or remove one.")
    return tuple(some[0] for some in found)


_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def score_of(response: Row) -> float | None:
    """A rank becomes a score by its sign: the lowest rank is the best. True is 1, and false is 0."""
    if "rank" in response and "score" not in response:
        rank = as_score(response["rank"], "a rank")
        return None if rank is None else 0.0 - rank
    if key := column(response, SCORE) or column(response, IS_GOOD):
        return _TRUTH[word] if (word := normal(response[key])) in _TRUTH else as_score(response[key], "a score")
    return None


def is_true_or_false(value: Any) -> bool:
    return normal(value).removesuffix(".0") in (*_TRUTH, "0", "1")


def difficulty_of(record: Row) -> dict[str, float | None]:
    keys = {name: column(record, (name,)) for name in DIFFICULTY_COLUMNS}
    return {name: as_score(record[key], name) for name, key in keys.items() if key}
