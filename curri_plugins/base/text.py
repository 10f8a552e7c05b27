"""Prompts and responses in TRL's formats (strings or lists of chat messages), and their special tokens."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from curri_plugins.base.errors import CurriError

# A prompt or a response.
Text = str | list[dict[str, Any]]

# One row of a dataset, by column name.
Row = Mapping[str, Any]

# The columns that determine the tokens of a prompt.
PROMPT_COLUMNS = ("prompt", "tools", "chat_template_kwargs")

# The columns that `curri score` adds, and that the curriculum uses by default.
DIFFICULTY_COLUMNS = ("prompt_complexity", "distinguishability")
IMAGE_COLUMNS = {"image", "images"}

# A pattern for common special tokens, for use when the model's tokenizer is not available.
SPECIAL_TOKEN_PATTERN = (
    r"<[|｜]/?[\w▁:.-]+(?:[ ▁]\w+)*[|｜]?>|<\w+\|>|\[\|\w+\|\]|\[/?(?:INST|SEP|CLS|SYSTEM_PROMPT|TOOL_[A-Z]+)\]"
    r"|<(?:/?s|bos|eos|pad|(?:start|end|begin)_of_\w+|extra_id_\d+|SPECIAL_\d+|im_(?:start|end)|eot_id|seed:[be]os)>"
)

# The opening and closing tags that models put around their reasoning.
_REASONING_DELIMITERS = (
    *((f"<{tag}>", f"</{tag}>") for tag in ("think", "thinking", "thought", "reasoning", "seed:think")),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
)
_FINAL_CHANNEL = _REASONING_DELIMITERS[-1][1]
REASONING_TAGS = frozenset(tag for tags in _REASONING_DELIMITERS for tag in tags)


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def is_chat(row: Row) -> bool:
    return isinstance(row.get("prompt"), list)


def as_completion(text: str, prompt: Text) -> Text:
    """Return a completion in the same format as its prompt, which is how judges take it."""
    return text if isinstance(prompt, str) else as_messages(text, "assistant")


def plain_text(text: Text) -> str:
    """Join messages into one string, as for a model that has no chat template."""
    return text if isinstance(text, str) else "\n\n".join(map(_text_of, text))


def foreign_role(response: Text) -> str | None:
    """Return the role of the first turn in a response that is not the assistant's, or None."""
    roles = () if isinstance(response, str) else (message.get("role") for message in response)
    return next((role for role in roles if role != "assistant"), None)


def as_row(prompt: Text | Row) -> Row:
    row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if row.get("prompt") is None:
        raise CurriError(f"A row needs a 'prompt' to be sampled for, but has only {list(row)}.")
    return row


def tools_in(row: Row) -> Any:
    """Return a row's tools, or None if it has none. Some chat templates announce even an empty list."""
    tools = row.get("tools")
    if tools and isinstance(tools, str):
        tools = json.loads(tools)
    return tools or None


def as_table(rows: Iterable[Sequence[str]], align: str = "left") -> str:
    """Format rows as a table for the terminal. Control characters in a cell become spaces."""
    cells = [[re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", cell) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", stralign=align, disable_numparse=True, preserve_whitespace=True)


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Return a count with its noun, as in "1 prompt" or "2,000 prompts"."""
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def squashed(name: Any) -> str:
    """Return a name in lower case, without spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]+", "", str(name).lower())


def opens_reasoning(prompt: str) -> str:
    """Return the opening reasoning tag with which a rendered prompt ends, or an empty string."""
    return next((opening for opening, _ in _REASONING_DELIMITERS if prompt.rstrip().endswith(opening)), "")


def answer_in(text: str) -> str | None:
    """Return the text after the reasoning, or None if the text does not begin with reasoning.

    The answer is empty if the reasoning is never closed.
    """
    start = text.lstrip()
    for opening, closing in _REASONING_DELIMITERS:
        if start.startswith(opening):
            return start.partition(closing)[2].lstrip()
    return start.removeprefix(_FINAL_CHANNEL) if start.startswith(_FINAL_CHANNEL) else None


def answer_in_reply(text: str) -> str:
    """Return the answer in a server's reply. The server's chat template may already have opened the reasoning."""
    answer = answer_in(text)
    return text.rpartition("</think>")[2] if answer is None else answer


def escape_special_tokens(text: str, markers: Collection[str] | None = None) -> str:
    """Insert a space into each special token in `text`, so that the text cannot end its own turn.

    `markers` lists the special tokens. By default, anything that matches `SPECIAL_TOKEN_PATTERN` counts as one.
    """
    pattern = (
        SPECIAL_TOKEN_PATTERN
        if markers is None
        else "|".join(re.escape(marker) for marker in markers if marker in text)
    )
    return re.sub(f"(?={pattern}).", r"\g<0> ", text, flags=re.DOTALL) if pattern else text


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    calls = message.get("tool_calls")
    return f"{content}{json.dumps(calls, ensure_ascii=False, default=str) if calls else ''}"
