"""The input that a reward model was trained on: a chat, a pair of texts, or one text."""

import os
from typing import Any

from curri_plugins.base import markup
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row, Text, as_messages, plain_text
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import stored_file

CHOICE = "Give the judge input_format='chat' if it was trained on chats, or 'text_with_eos' if on plain text."
Encoding = dict[str, list[int]]


def is_from_reward_trainer(model: Any) -> bool:
    """`model` is a name or an instance. TRL's `RewardTrainer` tags the model and its card, and stores its arguments."""
    if not isinstance(model, str | os.PathLike):
        if "reward-trainer" in (getattr(model, "model_tags", None) or ()):
            return True
        model = getattr(model, "name_or_path", "")
    marks = {"training_args.bin": b"RewardConfig", "README.md": b"reward-trainer"}  # The pickle is not loaded.
    return bool(model) and any(
        (path := stored_file(model, name)) and mark in path.read_bytes() for name, mark in marks.items()
    )


class RewardInputs:
    def __init__(
        self, chat_tokenizer: ChatTokenizer, input_format: str, max_length: int, is_scalar: bool, is_trls: bool
    ) -> None:
        self._chat_tokenizer, self._format, self._max_length = chat_tokenizer, input_format, max_length
        tokenizer = chat_tokenizer.tokenizer
        is_encoder = tokenizer.sep_token is not None and tokenizer("a").input_ids[-1:] == [tokenizer.sep_token_id]
        if not is_scalar:
            self._without_template = "text"
        elif is_encoder and not is_trls:
            self._without_template = "pair"
        else:
            self._without_template = "text_with_eos" if tokenizer.eos_token else "text"
        self._is_scalar, self._refuses_to_guess = is_scalar, is_trls
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._markers = [*special, *chat_tokenizer.template.turn_markers]
        self.cut = 0
        """How many were longer than `max_length`."""

    def format_for(self, prompt: Text) -> str:
        kind = self.likely_format(prompt)
        if self._format == "auto" and kind == "chat" and self._refuses_to_guess and isinstance(prompt, str):
            raise CurriError(
                "The prompts are plain text, and the reward model has a chat template. RewardTrainer made it, which "
                f"uses the template only for data that is chats, and does not record which it had. {CHOICE}"
            )
        return kind

    def likely_format(self, prompt: Text) -> str:
        """A classifier that is built on a chat model has its template too, but was trained on bare text."""
        if self._format != "auto":
            return self._format
        if self._chat_tokenizer.can_chat and prompt and (self._is_scalar or isinstance(prompt, list)):
            return "chat"
        return "text" if self._without_template == "pair" and not prompt else self._without_template

    def encode(self, row: Row, completion: Text) -> Encoding:
        """Past `max_length`, the start of the prompt is cut."""
        prompt, kind = row["prompt"], self.format_for(row["prompt"])
        encoding, is_special = (self._chat if kind == "chat" else self._text)(row, prompt, completion, kind)
        if (excess := len(encoding["input_ids"]) - self._max_length) > 0:
            self.cut += 1
            lost = {*[index for index, special in enumerate(is_special) if not special][:excess]}
            return {
                name: [v for index, v in enumerate(values) if index not in lost] for name, values in encoding.items()
            }
        return encoding

    def _chat(self, row: Row, prompt: Text, completion: Text, kind: str) -> tuple[Encoding, list[int]]:
        # A response to a plain prompt begins with the space that joins the two.
        turns = as_messages(
            completion.strip() if isinstance(completion, str) and isinstance(prompt, str) else completion, "assistant"
        )
        answers = [self._defused(turn) for turn in turns]
        ids = self._chat_tokenizer.template.encode([*as_messages(prompt, "user"), *answers], row)
        first = [token == self._chat_tokenizer.tokenizer.bos_token_id for token in ids[:1]]
        return {"input_ids": ids}, [*map(int, first), *[0] * (len(ids) - 1)]

    def _defused(self, message: dict[str, Any]) -> dict[str, Any]:
        text = plain_text([{"content": message.get("content")}])
        shown = {name: message[name] for name in ("role", "tool_calls") if message.get(name)}
        return shown | {"content": markup.defused(text, self._markers)}

    def _text(self, row: Row, prompt: Text, completion: Text, kind: str) -> tuple[Encoding, list[int]]:
        tokenizer = self._chat_tokenizer.tokenizer
        response = markup.defused(plain_text(completion), self._markers)
        joined = plain_text(prompt) + ("" if isinstance(prompt, str) else "\n\n") + response
        if kind == "pair":
            texts: tuple[Any, ...] = ([plain_text(prompt)], [response.strip()])
        else:
            texts = ([joined + (tokenizer.eos_token or "") if kind == "text_with_eos" else joined],)
        # In a batch of one, since an empty second text would otherwise count as none.
        found = tokenizer(*texts, return_special_tokens_mask=True, verbose=False)
        names = [
            name
            for name in ("input_ids", "token_type_ids")
            if name in found and (kind == "pair" or name == "input_ids")
        ]
        return {name: found[name][0] for name in names}, found["special_tokens_mask"][0]
