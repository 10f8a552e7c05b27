"""Converts between text and tokens as TRL does, with the date that a chat template prints held fixed."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from curri_plugins.base.seeds import digest
from curri_plugins.base.text import (
    Row,
    Text,
    answer_in,
    as_messages,
    as_row,
    defused,
    is_chat,
    opens_reasoning,
    plain_text,
)
from curri_plugins.models.chat_template import ChatTemplate

_PROMPT_END = 8  # Tokens: enough to hold a tag that opens the reasoning.
_ROWS_FOLLOWED = 16


class ChatTokenizer:
    def __init__(self, processing_class: Any, model: Any = None, owner: str = "model") -> None:
        self.tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self.template = ChatTemplate(processing_class, owner)
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        self._end_tokens = frozenset(token for token in ends if token is not None)
        self._first_tokens: int | None = None
        self._end_of_text_turn: int | None = None

    def follow(self, dataset: Any) -> Self:
        """Match the first rows that a trainer has tokenized, for chats that were rendered ahead, as Axolotl's are.

        Such text has the first token already, so a trainer may end up with one or two. And its turns end in a token
        that may not be the tokenizer's end token: the special one that ends most responses and is in their prompts.
        """
        if not len(dataset) or not {"prompt", "prompt_ids", "chosen_ids"} <= set(dataset.column_names):
            return self
        rows = [*dataset.with_format(None).select(range(min(len(dataset), _ROWS_FOLLOWED)))]
        theirs = {self._count_first(row["prompt_ids"]) for row in rows}
        if len(theirs) == 1 and theirs != {0} and theirs != {self._count_first(self.encode(row)) for row in rows}:
            self._first_tokens = theirs.pop()
        end, count = Counter(self._ending_turn(row["prompt_ids"], row["chosen_ids"]) for row in rows).most_common(1)[0]
        if 2 * count > len(rows) and end != self.tokenizer.unk_token_id:  # Some responses may have been cut.
            self._end_of_text_turn = end
        return self

    @property
    def can_chat(self) -> bool:
        return self.template.text is not None

    def end_tokens(self, is_chat: bool) -> frozenset[int]:
        """In a chat, the template's end of turn ends a response too, whatever the model's configuration lists."""
        end_of_turn = self._end_of_turn(is_chat)
        return self._end_tokens if end_of_turn is None else self._end_tokens | {end_of_turn}

    def fingerprint(self, is_chat: bool = True) -> str:
        """Covers the vocabulary, the chat template, the end tokens, and whether text gets a first token added."""
        tokenizer = self.tokenizer
        ends = sorted(self.end_tokens(is_chat))
        followed = [] if self._first_tokens is None else [self._first_tokens]
        return digest(tokenizer.get_vocab(), self.template.text, ends, tokenizer("a").input_ids, *followed)

    def encode(self, prompt: Text | Row) -> list[int]:
        """Never empty: with no token to go on from, a model starts from its first or last special token."""
        ids = self._encode(as_row(prompt), None)
        first = self.tokenizer.bos_token_id
        return ids or [self.tokenizer.eos_token_id if first is None else first]

    def encode_responses(self, prompt: Text | Row, responses: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """The ids of the prompt, and of each response. As in TRL, the prompt ends where the first departs from it."""
        row = as_row(prompt)
        alone, joint = self._encode(row, None), [self._encode(row, response) for response in responses]
        start = min(
            next((n for n, (a, b) in enumerate(zip(alone, ids, strict=False)) if a != b), len(alone)) for ids in joint
        )
        return alone[:start] or self.encode(""), [ids[start:] for ids in joint]

    def encode_sample(self, text: str, ended: bool, is_chat: bool = False) -> list[int]:
        """The ids of a response that another model wrote. What spells a special token stays text."""
        text = defused(text, self.template.turn_markers)
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*ids, self.end_token(is_chat)] if ended or not ids else ids

    def end_token(self, is_chat: bool) -> int:
        """The one that the trainer would put after a response."""
        end_of_turn = self._end_of_turn(is_chat)
        return self.tokenizer.eos_token_id if end_of_turn is None else end_of_turn

    def decode(self, token_ids: Sequence[int], is_chat: bool = False) -> str:
        return self.tokenizer.decode(self._without_end(token_ids, is_chat), skip_special_tokens=True)

    def answer(self, prompt_ids: Sequence[int], token_ids: Sequence[int], is_chat: bool) -> str | None:
        """What a response says after its reasoning. None if it has none."""
        if is_chat and (parsed := self.template.parse_answer(prompt_ids, token_ids)):
            return parsed
        # The tags may be special tokens, so they are looked for before those are taken out.
        opened = opens_reasoning(self.tokenizer.decode([*prompt_ids[-_PROMPT_END:]]))
        answer = answer_in(opened + self.tokenizer.decode(self._without_end(token_ids, is_chat)))
        for token in self.tokenizer.added_tokens_decoder.values() if answer else ():
            answer = answer.replace(token.content, "") if answer and token.special else answer
        return answer

    def _end_of_turn(self, is_chat: bool) -> int | None:
        return self.template.end_of_turn if is_chat else self._end_of_text_turn

    def _ending_turn(self, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> int | None:
        tokenizer = self.tokenizer
        tail = [
            token for token in response_ids[-3:] if token != tokenizer.eos_token_id and tokenizer.decode(token).strip()
        ]
        is_special = bool(tail) and getattr(tokenizer.added_tokens_decoder.get(tail[-1]), "special", False)
        return tail[-1] if is_special and tail[-1] in prompt_ids else None

    def _count_first(self, ids: Sequence[int]) -> int:
        return next((count for count, token in enumerate(ids) if token != self.tokenizer.bos_token_id), len(ids))

    def _without_end(self, token_ids: Sequence[int], is_chat: bool) -> list[int]:
        ended = bool(token_ids) and token_ids[-1] in self.end_tokens(is_chat)
        return list(token_ids[: len(token_ids) - ended])

    def _encode(self, row: Row, response: Text | None) -> list[int]:
        ids = self._tokenize(row, response)
        if self._first_tokens is None:
            return ids
        return [self.tokenizer.bos_token_id] * self._first_tokens + ids[self._count_first(ids) :]

    def _tokenize(self, row: Row, response: Text | None) -> list[int]:
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            messages = prompt if response is None else [*prompt, *as_messages(response, "assistant")]
            return self.template.encode(messages, row, add_generation_prompt=response is None)
        if response is None:
            return self.tokenizer(prompt).input_ids
        end = self.tokenizer.eos_token or ""
        return self.tokenizer(prompt + plain_text(response).removesuffix(end) + end).input_ids


_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_SIDES = ("chosen", "rejected")


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


@contextmanager
def pinned_dates(tokenizer: Any, dates: dict[str, str]) -> Iterator[None]:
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
    with pinned_dates(tokenizer, dates):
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
