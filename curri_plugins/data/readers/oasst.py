"""Readers for OpenAssistant's conversation trees, flat or nested. Sibling replies are ranked, and rank 0 is best."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.data.messages import as_text
from curri_plugins.data.names import at, column, normal, score_of
from curri_plugins.data.table import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext

_MAX_TURNS = 200

_ROLES = {"prompter": "user", "assistant": "assistant"}
_KEPT_COLUMNS = ("message_id", "message_tree_id", "lang")


class Messages:
    """Reads one message from each row, and links the messages by `parent_id`."""

    def matches(self, record: Row) -> bool:
        return all(column(record, (name,)) for name in ("message_id", "role", "text"))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        offsets: dict[Any, int] = {}
        replies: defaultdict[Any, list[Any]] = defaultdict(list)
        with spooling() as spool:
            for record in records:
                name = at(record, "message_id")
                if name in offsets:
                    context.drop("repeated messages")
                    continue
                offsets[name] = spool.add(vars(_Message.read(record, context.place())))
                parent = at(record, "parent_id")
                replies[None if parent == "" else parent].append(name)

            def tree(name: Any, depth: int) -> _Message:
                _check_depth(depth)
                message = _Message(**spool.get(offsets.pop(name)))
                message.replies = [tree(reply, depth + 1) for reply in replies.pop(name, ())]
                return message

            for root in replies.pop(None, ()):
                yield from _rankings(tree(root, 1), [], context)
        for _ in offsets:
            context.drop("messages whose conversation is incomplete")


class Trees:
    """Reads one conversation tree from each row, nested under `prompt.replies`."""

    def matches(self, record: Row) -> bool:
        prompt = record.get("prompt")
        return isinstance(prompt, Mapping) and {"role", "text"} <= {*map(normal, prompt)}

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        for record in records:
            root = _read_tree(record["prompt"], at(record, "message_tree_id"), context.place(), 1)
            yield from _rankings(root, [], context)


@dataclass
class _Message:
    turn: dict[str, Any]
    score: float | None
    deleted: bool
    record: Row
    place: str
    replies: list["_Message"] = field(default_factory=list)

    @classmethod
    def read(cls, record: Row, place: str) -> "_Message":
        if normal(record["role"]) not in _ROLES:
            raise CurriError(f"the role must be 'prompter' or 'assistant', not {record['role']!r}.")
        turn = {"role": _ROLES[normal(record["role"])], "content": as_text(record["text"], "text")}
        kept = {name: record[key] for name in _KEPT_COLUMNS if (key := column(record, (name,)))}
        is_deleted = normal(record.get("deleted")) in ("true", "1")
        return cls(turn, score_of({"rank": record.get("rank")}), is_deleted, kept, place)


def _read_tree(raw: Row, tree: Any, place: str, depth: int) -> _Message:
    _check_depth(depth)
    record = {"message_tree_id": tree} | {normal(key): value for key, value in raw.items()}
    message = _Message.read(record, place)
    message.replies = [_read_tree(reply, tree, place, depth + 1) for reply in record.get("replies") or ()]
    return message


def _rankings(message: _Message, history: list[dict[str, Any]], context: ReadingContext) -> Iterator[Ranking]:
    """Yield a ranking for each message in a tree that has ranked assistant replies."""
    _check_depth(len(history) + 1)
    if message.deleted:
        for _ in range(_count_messages(message)):
            context.drop("deleted messages and their replies")
        return
    conversation = [*history, message.turn]
    answers = [reply for reply in message.replies if reply.turn["role"] == "assistant" and not reply.deleted]
    ranked = [([answer.turn], answer.score) for answer in answers if answer.score is not None]
    places = [answer.place for answer in answers if answer.score is not None]
    for _ in range(len(answers) - len(ranked)):
        context.drop("unranked replies")
    if ranked:
        yield Ranking(conversation, ranked, message.record, places)
    for reply in message.replies:
        yield from _rankings(reply, conversation, context)


def _count_messages(message: _Message) -> int:
    found = [message]
    for each in found:
        found += each.replies
    return len(found)


def _check_depth(depth: int) -> None:
    if depth > _MAX_TURNS:
        raise CurriError(f"a conversation has more than {_MAX_TURNS} turns. Shorten or remove it.")
