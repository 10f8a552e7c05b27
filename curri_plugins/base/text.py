"""Prompts and responses as TRL has them: strings or lists of chat messages, with their markup."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from curri_plugins.base.errors import CurriError

Text = str | list[dict[str, Any]]
"""A prompt or a response."""

Row = Mapping[str, Any]
"""One row of a dataset, by column."""

PROMPT_COLUMNS = ("prompt", "tools", "chat_template_kwargs")
"""All that goes into the tokens of a prompt."""

DIFFICULTY_COLUMNS = ("prompt_complexity", "distinguishability")
"""What `curri score` adds, and the curriculum uses by default."""
IMAGE_COLUMNS = {"image", "images"}


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_chat(row: Row) -> bool:
    return isinstance(row.get("prompt"), list)


def as_completion(text: str, prompt: Text) -> Text:
    """A response in the form of its prompt, as judges take it."""
    return text if isinstance(prompt, str) else as_messages(text, "assistant")


def plain_text(text: Text) -> str:
    """For a model that has no chat template."""
    return text if isinstance(text, str) else "\n\n".join(map(_text_of, text))


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    calls = message.get("tool_calls")
    return f"{content}{json.dumps(calls, ensure_ascii=False, default=str) if calls else ''}"


def foreign_role(response: Text) -> str | None:
    """The role of a response's first turn that is not the model's."""
    roles = () if isinstance(response, str) else (message.get("role") for message in response)
    return next((role for role in roles if role != "assistant"), None)


def as_row(prompt: Text | Row) -> Row:
    row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if row.get("prompt") is None:
        raise CurriError(f"A row needs a 'prompt' to be sampled for, but has only {list(row)}.")
    return row


def tools_in(row: Row) -> Any:
    """None, not an empty list, if there are none: some templates announce an empty list."""
    tools = row.get("tools")
    return (json.loads(tools) if tools and isinstance(tools, str) else tools) or None


def as_table(rows: Iterable[Sequence[str]], align: str = "left") -> str:
    """For the terminal. Control characters in a cell become spaces."""
    cells = [[re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cell) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", stralign=align, disable_numparse=True, preserve_whitespace=True)


MARKER = (
    r"<[|｜]/?[\w▁:.-]+(?:[ ▁]\w+)*[|｜]?>|<\w+\|>|\[\|\w+\|\]|\[/?(?:INST|SEP|CLS|SYSTEM_PROMPT|TOOL_[A-Z]+)\]"
    r"|<(?:/?s|bos|eos|pad|(?:start|end|begin)_of_\w+|extra_id_\d+|SPECIAL_\d+|im_(?:start|end)|eot_id|seed:[be]os)>"
)
"""The shapes of special tokens, for a model whose tokenizer we cannot see."""

_REASONING = (
    *((f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning", "seed:think")),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
_FINAL_CHANNEL = _REASONING[-1][1]
TAGS = frozenset(tag for tags in _REASONING for tag in tags)


def opens_reasoning(prompt: str) -> str:
    """The tag with which a rendered prompt leaves the reasoning open, or nothing."""
    return next((opening for opening, _ in _REASONING if prompt.rstrip().endswith(opening)), "")


def answer_in(text: str) -> str | None:
    """What follows the reasoning, which is empty if that never ends. None if the text does not begin with any."""
    start = text.lstrip()
    for opening, closing in _REASONING:
        if start.startswith(opening):
            return start.partition(closing)[2].lstrip()
    return start.removeprefix(_FINAL_CHANNEL) if start.startswith(_FINAL_CHANNEL) else None


def answer_in_reply(text: str) -> str:
    """As `answer_in`, for a server's reply: its template may have opened the reasoning, unseen by us."""
    answer = answer_in(text)
    return text.rpartition("</think>")[2] if answer is None else answer


def defused(text: str, markers: Collection[str] | None = None) -> str:
    """With a space in each marker that it spells, so that it cannot end its turn. By default, in each `MARKER`."""
    pattern = MARKER if markers is None else "|".join(re.escape(marker) for marker in markers if marker in text)
    return re.sub(f"(?={pattern}).", r"\g<0> ", text, flags=re.DOTALL) if pattern else text
