"""The common names of columns, and lookups that ignore how a name is spelt."""

import functools
from collections.abc import Mapping
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import DIFFICULTY_COLUMNS, Row, squashed

# Returned by `lookup` for a path that does not exist, since None is a valid value.
MISSING: Any = object()

PROMPT = ("prompt", "instruction", "question", "input", "query", "problem", "input_text", "user_prompt", "user_message")
# Columns with a whole conversation, which may end with an answer.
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
# Columns with the turns before the prompt.
HISTORY = (
    *("history", "chat_history", "conversation_history", "message_history", "dialogue_history", "dialog_history"),
    *("previous_turns", "previous_messages", "prior_turns", "context_messages", "context"),
)
# Columns with plain text that the prompt asks about.
CONTEXT = ("context", "contexts", "passage", "passages", "document", "documents", "article", "background", "history")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction", "system_instructions", "sys_prompt")
TOOLS = ("tools", "functions", "available_tools", "tool_definitions", "function_definitions")
ANY_PROMPT = (*PROMPT, *CONVERSATION, *HISTORY)
# Columns with the options of a multiple-choice question.
OPTIONS = ("choices", "options", "answer_choices", "answer_options")

RESPONSE = ("response", "completion", "answer", "output", "generation", "reply")
RESPONSES = ("responses", "completions", "answers", "generations", "outputs", "candidates", "summaries", "options")
SCORE = ("score", "fine-grained_score", "overall_score", "reward", "rating", "helpfulness")
# Columns with true or false in place of a score.
IS_GOOD = ("is_correct", "correct", "label", "desirable", "kto_tag")
SCORES = ("scores", "rewards", "ratings", "score", "reward", "rating")
RANKS = ("ranks", "rank")

WINNER = (
    *("winner", "winner_model", "preference", "preferred", "human_preference", "choice", "chosen", "selected"),
    *("selection", "comparison", "better", "best", "vote", "verdict", "decision", "accept", "label", "labels"),
    *(
        f"{word}_{noun}"
        for word in ("preferred", "better", "best", "chosen", "selected", "winning")
        for noun in RESPONSE
    ),
)

_BOOLEAN_SCORES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def _sides(*words: str) -> tuple[str, ...]:
    """Return the column names for one side of a pair, such as `chosen_response` and `response_chosen`."""
    nouns = (*RESPONSE, "messages", "conversation", "text")
    return tuple(name for word in words for noun in nouns for name in (word, f"{word}_{noun}", f"{noun}_{word}"))


CHOSEN = _sides("chosen", "preferred", "accepted")
REJECTED = _sides("rejected", "dispreferred", "non_preferred")


def normal(key: Any) -> str:
    """Return `key` as text, stripped and in lower case."""
    return str(key).strip().lower()


def column(record: Row, names: tuple[str, ...]) -> Any:
    """Return the record's key for the first of `names` that it has, or None."""
    keys = _columns(tuple(record), names)
    return keys[0] if keys else None


def columns(record: Row, names: tuple[str, ...]) -> tuple[Any, ...]:
    """Return the record's keys for all of `names` that it has, in the order of `names`."""
    return _columns(tuple(record), names)


def cell(record: Row, names: tuple[str, ...]) -> Any:
    """Return the value of the first of `names` that is a column, even if it is blank and a later one is not."""
    keys = _columns(tuple(record), names)
    return record[keys[0]] if keys else None


def first_filled(record: Row, names: tuple[str, ...]) -> Any:
    """Return the key of the first of `names` whose value is not blank, or None."""
    for key in _columns(tuple(record), names):
        if not is_blank(record[key]):
            return key
    return None


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def lookup(record: Any, path: str) -> Any:
    """Return the value at a dotted `path`, such as `metadata.scores.0`, or `MISSING`."""
    head, _, rest = path.partition(".")
    if isinstance(record, Mapping):
        key = path if path in record else column(record, (path,))
        if key is not None:
            return record[key]
        key = column(record, (head,)) if rest else None
        return MISSING if key is None else lookup(record[key], rest)
    if isinstance(record, list) and head.isdecimal() and int(head) < len(record):
        return lookup(record[int(head)], rest) if rest else record[int(head)]
    return MISSING


def at(record: Any, path: str) -> Any:
    """Return the value at a dotted `path`, or None."""
    value = lookup(record, path)
    return None if value is MISSING else value


def score_of(response: Row) -> float | None:
    """Return a response's score, or None if it has none.

    A rank is negated, so that the lowest rank is the best. True is 1, and false is 0.
    """
    if "rank" in response and "score" not in response:
        rank = as_score(response["rank"], "a rank")
        return None if rank is None else 0.0 - rank
    if key := column(response, SCORE) or column(response, IS_GOOD):
        word = normal(response[key])
        return _BOOLEAN_SCORES[word] if word in _BOOLEAN_SCORES else as_score(response[key], "a score")
    return None


def is_true_or_false(value: Any) -> bool:
    return normal(value).removesuffix(".0") in (*_BOOLEAN_SCORES, "0", "1")


def difficulty_of(record: Row) -> dict[str, float | None]:
    """Return the record's values in the curriculum's difficulty columns, for those that it has."""
    keys = {name: column(record, (name,)) for name in DIFFICULTY_COLUMNS}
    return {name: as_score(record[key], name) for name, key in keys.items() if key}


@functools.lru_cache(4096)
def _columns(keys: tuple[Any, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    spellings: dict[str, list[Any]] = {}
    for key in keys:
        spellings.setdefault(squashed(key), []).append(key)
    found = [spellings[name] for name in dict.fromkeys(map(squashed, names)) if name in spellings]
    if clash := next((matches for matches in found if matches[1:]), None):
        raise CurriError(
            f"the columns {clash[0]!r} and {clash[1]!r} differ only in case or punctuation. Rename or remove one."
        )
    return tuple(matches[0] for matches in found)
