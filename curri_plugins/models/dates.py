"""Some chat templates print the date. Within one run, and when it is resumed, it stays that of the first day."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from curri_plugins.base.text import is_chat
from curri_plugins.models.chat_tokenizer import ChatTokenizer

_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_SIDES = ("chosen", "rejected")


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


@contextmanager
def pinned(tokenizer: Any, dates: dict[str, str]) -> Iterator[None]:
    """`dates` maps each of the template's calls of `strftime_now` to what it gave. A new one is added."""
    if not (prints_date(tokenizer) and isinstance(tokenizer, PreTrainedTokenizerBase)):
        yield
        return
    tokenizer.apply_chat_template = _Pinned(tokenizer, dates)
    try:
        yield
    finally:
        del tokenizer.apply_chat_template


def backdated(dataset: Any, tokenizer: Any, dates: dict[str, str]) -> Any:
    """The pairs that `DPOTrainer` has tokenized today, as it would have on that day."""
    if isinstance(dataset, dict):
        return {name: backdated(each, tokenizer, dates) for name, each in dataset.items()}
    if not (dates and isinstance(dataset, Dataset) and {"prompt", "prompt_ids", *_SIDES} <= set(dataset.column_names)):
        return dataset
    chat_tokenizer, first = ChatTokenizer(tokenizer), dataset.with_format(None)[0]

    def tokens(row: dict[str, Any]) -> dict[str, list[int]]:
        prompt, responses = chat_tokenizer.encode_responses(row, [row[side] for side in _SIDES])
        return {"prompt_ids": prompt} | {f"{side}_ids": ids for side, ids in zip(_SIDES, responses, strict=True)}

    if not is_chat(first) or tokens(first)["prompt_ids"] != first["prompt_ids"]:  # Tokenized by other rules.
        return dataset
    with pinned(tokenizer, dates):
        is_current = tokens(first)["prompt_ids"] == first["prompt_ids"]
        return dataset if is_current else dataset.map(tokens, keep_in_memory=True, load_from_cache_file=False)


@dataclass
class _Pinned:
    """Takes the place of a tokenizer's `apply_chat_template`."""

    tokenizer: Any
    dates: dict[str, str]

    def __call__(self, conversation: Any, *args: Any, chat_template: str | None = None, **kwargs: Any) -> Any:
        template = self.tokenizer.get_chat_template(chat_template, kwargs.get("tools"))
        return self._apply(conversation, *args, chat_template=_CALL.sub(self._date, template), **kwargs)

    def _date(self, call: re.Match[str]) -> str:
        if call[0] not in self.dates:
            probe = [{"role": "user", "content": ""}]
            self.dates[call[0]] = self._apply(probe, chat_template=f"{{{{ {call[0]} }}}}", tokenize=False)
        return json.dumps(self.dates[call[0]], ensure_ascii=False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.tokenizer).apply_chat_template(self.tokenizer, *args, **kwargs)
