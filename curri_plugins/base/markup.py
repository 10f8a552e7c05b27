"""What models write besides their answer: reasoning, and the markers of chat templates."""

import re
from collections.abc import Collection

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
