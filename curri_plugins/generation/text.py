"""Between text and tokens, the way TRL does it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.plugins.protocols import Row, Text
from curri_plugins.seeds import digest

PROMPT_COLUMNS = ("prompt", "tools", "chat_template_kwargs")
"""All that goes into the tokens of a prompt."""


class Codec:
    def __init__(self, processing_class: Any, model: Any = None) -> None:
        self.tokenizer = getattr(processing_class, "tokenizer", processing_class)
        configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = [self.tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        self.end_tokens = frozenset(token for token in ends if token is not None)

    def fingerprint(self) -> str:
        """Covers the vocabulary, the chat template, the end tokens, and whether text gets a first token added."""
        tokenizer = self.tokenizer
        return digest(tokenizer.get_vocab(), tokenizer.chat_template, sorted(self.end_tokens), tokenizer("a").input_ids)

    def encode(self, prompt: Text | Row) -> list[int]:
        """Never empty: with no token to go on from, a model starts from its first or last special token."""
        ids = self._encode(as_row(prompt), None)
        first = self.tokenizer.bos_token_id
        return ids or [self.tokenizer.eos_token_id if first is None else first]

    def encode_pair(self, prompt: Text | Row, response: Text) -> tuple[list[int], list[int]]:
        """The ids of the prompt and of the response. The response starts where the joint encoding departs."""
        row = as_row(prompt)
        alone, joint = self._encode(row, None), self._encode(row, response)
        common = next((n for n, (a, b) in enumerate(zip(alone, joint, strict=False)) if a != b), len(alone))
        return joint[:common] or self.encode(""), joint[common:]

    def encode_sample(self, text: str, ended: bool) -> list[int]:
        """The ids of a response that another model wrote. What spells a special token stays text."""
        ids = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
        return ids + [self.tokenizer.eos_token_id] * (ended or not ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        ended = bool(token_ids) and token_ids[-1] in self.end_tokens
        return self.tokenizer.decode(list(token_ids[: len(token_ids) - ended]), skip_special_tokens=True)

    def _encode(self, row: Row, response: Text | None) -> list[int]:
        prompt = row["prompt"]
        if isinstance(prompt, str):
            if response is None:
                return self.tokenizer(prompt).input_ids
            end = self.tokenizer.eos_token or ""
            return self.tokenizer(prompt + plain_text(response).removesuffix(end) + end).input_ids
        if self.tokenizer.chat_template is None:
            raise CurriError(
                "The prompts are chat messages, but the tokenizer has no chat template. "
                "Set tokenizer.chat_template, or use plain-text prompts."
            )
        tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
        return self.tokenizer.apply_chat_template(
            prompt if response is None else [*prompt, *as_messages(response, "assistant")],
            tools=tools or None,
            add_generation_prompt=response is None,
            tokenize=True,
            return_dict=True,
            **(row.get("chat_template_kwargs") or {}),
        )["input_ids"]


def as_messages(text: Text, role: str) -> list[dict[str, Any]]:
    return [{"role": role, "content": text}] if isinstance(text, str) else text


def as_completion(text: str, prompt: Text) -> Text:
    """A response in the form of its prompt, as judges take it."""
    return text if isinstance(prompt, str) else as_messages(text, "assistant")


def plain_text(text: Text) -> str:
    """For a model that has no chat template."""
    return text if isinstance(text, str) else "\n\n".join(str(message.get("content") or "") for message in text)


def as_row(prompt: Text | Row) -> Row:
    row = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
    if row.get("prompt") is None:
        raise CurriError(f"A row needs a 'prompt' to be sampled for, but has only {list(row)}.")
    return row
