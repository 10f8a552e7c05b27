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
    escape_special_tokens,
    is_chat,
    opens_reasoning,
    plain_text,
)
from curri_plugins.models.chat_template import ChatTemplate

# The number of tokens at the end of a prompt that are searched for a tag that opens the reasoning.
_PROMPT_TAIL_TOKENS = 8
# The number of rows that `ChatTokenizer.follow` looks at.
_ROWS_TO_INSPECT = 16

_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_SIDES = ("chosen", "rejected")


class ChatTokenizer:
    """Encodes prompts and responses as TRL's trainers do, and decodes completions.

    The `generation_config` of `model` may list more end tokens. `owner` names the model in errors and warnings.
    """

    def __init__(self, processing_class: Any, model: Any = None, owner: str = "model") -> None:
        self.tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self.template = ChatTemplate(processing_class, owner)
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        if not isinstance(configured, list):
            configured = [configured]
        ends = [self.tokenizer.eos_token_id, *configured]
        self._end_tokens = frozenset(token for token in ends if token is not None)
        self._bos_count: int | None = None
        self._end_of_turn_in_text: int | None = None

    def follow(self, dataset: Any) -> Self:
        """Adopt the conventions of the first rows of a dataset that the trainer has tokenized.

        This matters for conversations that were rendered to text in advance, as Axolotl does. Such text already has a
        BOS token, so the trainer may end up with one or two. Its turns may also end in a token other than the
        tokenizer's EOS token. We take that to be the special token that ends most responses and occurs in their
        prompts.
        """
        if not len(dataset) or not {"prompt", "prompt_ids", "chosen_ids"} <= set(dataset.column_names):
            return self
        rows = [*dataset.with_format(None).select(range(min(len(dataset), _ROWS_TO_INSPECT)))]
        bos_counts = {self._count_leading_bos(row["prompt_ids"]) for row in rows}
        always_has_bos = len(bos_counts) == 1 and bos_counts != {0}
        if always_has_bos and bos_counts != {self._count_leading_bos(self.encode(row)) for row in rows}:
            self._bos_count = bos_counts.pop()
        endings = Counter(self._find_end_of_turn(row["prompt_ids"], row["chosen_ids"]) for row in rows)
        end, count = endings.most_common(1)[0]
        if 2 * count > len(rows) and end != self.tokenizer.unk_token_id:  # Some responses may have been truncated.
            self._end_of_turn_in_text = end
        return self

    @property
    def can_chat(self) -> bool:
        return self.template.text is not None

    def end_tokens(self, is_chat: bool) -> frozenset[int]:
        """Return the tokens that end a completion: the EOS tokens, and the end of turn even if no config lists it."""
        end_of_turn = self._end_of_turn(is_chat)
        return self._end_tokens if end_of_turn is None else self._end_tokens | {end_of_turn}

    def fingerprint(self, is_chat: bool = True) -> str:
        """Return a hash of the vocabulary, the chat template, the end tokens, and whether text gets a BOS token."""
        tokenizer = self.tokenizer
        ends = sorted(self.end_tokens(is_chat))
        followed = [] if self._bos_count is None else [self._bos_count]
        return digest(tokenizer.get_vocab(), self.template.text, ends, tokenizer("a").input_ids, *followed)

    def encode(self, prompt: Text | Row) -> list[int]:
        """Return the token ids of a prompt. An empty prompt becomes the BOS token, or else the EOS token."""
        ids = self._encode(as_row(prompt), None)
        if ids:
            return ids
        bos = self.tokenizer.bos_token_id
        return [self.tokenizer.eos_token_id if bos is None else bos]

    def encode_responses(self, prompt: Text | Row, responses: Sequence[Text]) -> tuple[list[int], list[list[int]]]:
        """Return the token ids of the prompt and of each response.

        As in TRL, the prompt ends at the first token that changes when any of the responses is appended.
        """
        row = as_row(prompt)
        alone = self._encode(row, None)
        joint = [self._encode(row, response) for response in responses]
        start = min(
            next((n for n, (a, b) in enumerate(zip(alone, ids, strict=False)) if a != b), len(alone)) for ids in joint
        )
        return alone[:start] or self.encode(""), [ids[start:] for ids in joint]

    def encode_sample(self, text: str, ended: bool, is_chat: bool = False) -> list[int]:
        """Return the token ids of a completion by another model. Text that spells a special token stays text."""
        text = escape_special_tokens(text, self.template.turn_markers)
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return [*ids, self.end_token(is_chat)] if ended or not ids else ids

    def end_token(self, is_chat: bool) -> int:
        """Return the token that the trainer would append to a response."""
        end_of_turn = self._end_of_turn(is_chat)
        return self.tokenizer.eos_token_id if end_of_turn is None else end_of_turn

    def decode(self, token_ids: Sequence[int], is_chat: bool = False) -> str:
        return self.tokenizer.decode(self._without_end_token(token_ids, is_chat), skip_special_tokens=True)

    def answer(self, prompt_ids: Sequence[int], token_ids: Sequence[int], is_chat: bool) -> str | None:
        """Return the part of a completion that follows its reasoning, or None if it has no reasoning."""
        if is_chat and (parsed := self.template.parse_answer(prompt_ids, token_ids)):
            return parsed
        # The tags may be special tokens, so look for them before special tokens are removed.
        opened = opens_reasoning(self.tokenizer.decode([*prompt_ids[-_PROMPT_TAIL_TOKENS:]]))
        answer = answer_in(opened + self.tokenizer.decode(self._without_end_token(token_ids, is_chat)))
        if answer:
            for token in self.tokenizer.added_tokens_decoder.values():
                if token.special:
                    answer = answer.replace(token.content, "")
        return answer

    def _end_of_turn(self, is_chat: bool) -> int | None:
        return self.template.end_of_turn if is_chat else self._end_of_turn_in_text

    def _find_end_of_turn(self, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> int | None:
        """Return the special token other than EOS that ends the response, if the prompt contains it too."""
        tokenizer = self.tokenizer
        tail = [
            token for token in response_ids[-3:] if token != tokenizer.eos_token_id and tokenizer.decode(token).strip()
        ]
        is_special = bool(tail) and getattr(tokenizer.added_tokens_decoder.get(tail[-1]), "special", False)
        return tail[-1] if is_special and tail[-1] in prompt_ids else None

    def _count_leading_bos(self, ids: Sequence[int]) -> int:
        return next((count for count, token in enumerate(ids) if token != self.tokenizer.bos_token_id), len(ids))

    def _without_end_token(self, token_ids: Sequence[int], is_chat: bool) -> list[int]:
        ended = bool(token_ids) and token_ids[-1] in self.end_tokens(is_chat)
        return list(token_ids[: len(token_ids) - ended])

    def _encode(self, row: Row, response: Text | None) -> list[int]:
        ids = self._tokenize(row, response)
        if self._bos_count is None:
            return ids
        return [self.tokenizer.bos_token_id] * self._bos_count + ids[self._count_leading_bos(ids) :]

    def _tokenize(self, row: Row, response: Text | None) -> list[int]:
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            messages = prompt if response is None else [*prompt, *as_messages(response, "assistant")]
            return self.template.encode(messages, row, add_generation_prompt=response is None)
        if response is None:
            return self.tokenizer(prompt).input_ids
        end = self.tokenizer.eos_token or ""
        return self.tokenizer(prompt + plain_text(response).removesuffix(end) + end).input_ids


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(getattr(tokenizer, "chat_template", None))


@contextmanager
def pinned_dates(tokenizer: Any, dates: dict[str, str]) -> Iterator[None]:
    """Make the tokenizer's chat template print fixed dates.

    `dates` maps each call of `strftime_now` in the template to its result. A call that is missing from `dates` is
    evaluated and added.
    """
    if not (prints_date(tokenizer) and isinstance(tokenizer, PreTrainedTokenizerBase)):
        yield
        return
    tokenizer.apply_chat_template = _PinnedDateTemplate(tokenizer, dates)
    try:
        yield
    finally:
        del tokenizer.apply_chat_template


def retokenize_with_dates(dataset: Any, tokenizer: Any, dates: dict[str, str]) -> Any:
    """Tokenize the pairs of a `DPOTrainer` again, as they would have been tokenized on the day of `dates`."""
    if isinstance(dataset, dict):
        return {name: retokenize_with_dates(each, tokenizer, dates) for name, each in dataset.items()}
    if not (dates and isinstance(dataset, Dataset) and {"prompt", "prompt_ids", *_SIDES} <= set(dataset.column_names)):
        return dataset
    chat_tokenizer = ChatTokenizer(tokenizer)
    first = dataset.with_format(None)[0]

    def tokens(row: dict[str, Any]) -> dict[str, list[int]]:
        prompt, responses = chat_tokenizer.encode_responses(row, [row[side] for side in _SIDES])
        return {"prompt_ids": prompt} | {f"{side}_ids": ids for side, ids in zip(_SIDES, responses, strict=True)}

    if not is_chat(first) or tokens(first)["prompt_ids"] != first["prompt_ids"]:  # Not tokenized as we would.
        return dataset
    with pinned_dates(tokenizer, dates):
        is_current = tokens(first)["prompt_ids"] == first["prompt_ids"]
        return dataset if is_current else dataset.map(tokens, keep_in_memory=True, load_from_cache_file=False)


@dataclass
class _PinnedDateTemplate:
    """Replaces a tokenizer's `apply_chat_template`, and writes the stored dates into the template."""

    tokenizer: Any
    dates: dict[str, str]

    def __call__(self, conversation: Any, *args: Any, chat_template: str | None = None, **kwargs: Any) -> Any:
        template = self.tokenizer.get_chat_template(chat_template, kwargs.get("tools"))
        return self._apply(conversation, *args, chat_template=_STRFTIME_CALL.sub(self._date, template), **kwargs)

    def _date(self, call: re.Match[str]) -> str:
        if call[0] not in self.dates:
            probe = [{"role": "user", "content": ""}]
            self.dates[call[0]] = self._apply(probe, chat_template=f"{{{{ {call[0]} }}}}", tokenize=False)
        return json.dumps(self.dates[call[0]], ensure_ascii=False)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.tokenizer).apply_chat_template(self.tokenizer, *args, **kwargs)
