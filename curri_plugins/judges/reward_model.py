"""A sequence classifier as judge, given its input in the form that it was trained on."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from curri_plugins.base import ranks
from curri_plugins.base.checks import Count, checked
from curri_plugins.base.errors import CurriError, suggest, warn
from curri_plugins.base.text import Row, Text, as_messages, defused, plain_text
from curri_plugins.models.attention.route import rope_switch, split_at
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import OffloadedModel, stored_file
from curri_plugins.models.weights import adapters
from curri_plugins.models.weights.fingerprint import fingerprint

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
        return shown | {"content": defused(text, self._markers)}

    def _text(self, row: Row, prompt: Text, completion: Text, kind: str) -> tuple[Encoding, list[int]]:
        tokenizer = self._chat_tokenizer.tokenizer
        response = defused(plain_text(completion), self._markers)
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


_SHOWN = 600  # Characters of the first input.


class RewardModel:
    """The reward is the model's one logit or, if it has several classes, the log-odds of the class `label`.

    It reads text, with its own tokenizer and template. Past `max_length`, the start of the prompt is cut.
    """

    @checked
    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: Count = 16,
        max_length: Count | None = None,
        label: str | int | None = None,
        input_format: Literal["auto", "chat", "pair", "text", "text_with_eos"] = "auto",
    ) -> None:
        self._loaded = OffloadedModel(
            "reward model", AutoModelForSequenceClassification, model, tokenizer, device, dtype
        )
        self._model, self._chat_tokenizer = self._loaded.model.eval(), self._loaded.chat_tokenizer
        if input_format == "chat" and not self._chat_tokenizer.can_chat:
            raise CurriError("input_format='chat' needs a chat template, and the reward model's tokenizer has none.")
        self._batch_size, self._input_format = batch_size, input_format
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (context, self._chat_tokenizer.tokenizer.model_max_length)))
        if max_length is not None and max_length > limit:
            raise CurriError(f"max_length={max_length} is more than the {limit} tokens that the reward model reads.")
        self._max_length = max_length or limit
        names = self._model.config.id2label
        if label is None and [*names.values()] == ["LABEL_0", "LABEL_1"] and self._has_one_output():
            names = {0: "reward"}  # Those two are only the default of a configuration that names none.
        self._label = _find_label(names, label)
        self._inputs = RewardInputs(
            self._chat_tokenizer, input_format, self._max_length, len(names) == 1, is_from_reward_trainer(model)
        )
        self._has_shown_input = False
        self.in_steady_use = self._loaded.in_steady_use

    def cache_key(self) -> Any:
        formats = [self._inputs.likely_format(prompt) for prompt in ("a", [{"role": "user", "content": "a"}])]
        return [self._fingerprint, self._chat_tokenizer.fingerprint(False), self._max_length, self._label, formats]

    def __enter__(self) -> Self:
        self._loaded.load()
        return self

    def __exit__(self, *error: Any) -> None:
        self._loaded.offload()
        cut, self._inputs.cut = self._inputs.cut, 0
        if cut:
            warn(f"The reward model read only the last {self._max_length} tokens of {cut} longer conversations.")

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Sequence[Any] | None = None,
    ) -> list[float | None]:
        blank = [None] * len(prompts)
        encodings = [
            self._inputs.encode({"prompt": prompt, "tools": own, "chat_template_kwargs": arguments}, completion)
            for prompt, completion, own, arguments in zip(
                prompts, completions, tools or blank, chat_template_kwargs or blank, strict=True
            )
        ]
        if encodings and not self._has_shown_input:
            self._show(prompts[0], encodings[0]["input_ids"])
        lengths = {row: len(encoding["input_ids"]) for row, encoding in enumerate(encodings) if encoding["input_ids"]}
        rewards: dict[int, float] = {}
        for alike in split_at(rope_switch(self._model), lengths):
            for start in range(0, len(alike), self._batch_size):
                rows = alike[start : start + self._batch_size]
                rewards |= zip(rows, self._rewards([encodings[row] for row in rows]).tolist(), strict=True)
        return [rewards.get(row) for row in range(len(encodings))]

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._model)

    def _show(self, prompt: Text, ids: list[int]) -> None:
        self._has_shown_input, text = True, self._chat_tokenizer.tokenizer.decode(ids)
        text = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
        kind = self._inputs.format_for(prompt)
        ranks.notify(f"The reward model's first input, with input_format={kind!r}: {text!r}")
        if self._input_format == "auto" and kind == "chat" and isinstance(prompt, str):
            ranks.warn(
                f"The prompts are plain text, and the reward model has a chat template, so it reads chats. {CHOICE}"
            )

    def _has_one_output(self) -> bool:
        chat_tokenizer = self._chat_tokenizer
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        ids = chat_tokenizer.template.encode(chat, {}) if chat_tokenizer.can_chat else chat_tokenizer.encode("a")
        return self._logits([{"input_ids": ids}]).shape[1] == 1

    def _rewards(self, encodings: list[Encoding]) -> Tensor:
        logits = self._logits(encodings)
        if logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification":
            return logits[:, self._label if logits.shape[1] > 1 else 0]
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(1)

    @torch.no_grad()
    def _logits(self, encodings: list[Encoding]) -> Tensor:
        """(rows, outputs)."""
        width = max(len(encoding["input_ids"]) for encoding in encodings)

        def padded(name: str, filling: int) -> Tensor:
            rows = [encoding.get(name, []) for encoding in encodings]
            return torch.tensor([row + [filling] * (width - len(row)) for row in rows], device=self._model.device)

        inputs = {"attention_mask": (padded("input_ids", -1) >= 0).long()}
        if any("token_type_ids" in encoding for encoding in encodings):
            inputs["token_type_ids"] = padded("token_type_ids", 0)
        with self._padding_token({encoding["input_ids"][-1] for encoding in encodings}) as padding:
            return self._model(input_ids=padded("input_ids", padding), **inputs).logits.float().view(len(encodings), -1)

    @contextmanager
    def _padding_token(self, last_tokens: set[int]) -> Iterator[int]:
        """A decoder scores the last token that is not padding. Where it has no pad token, lend one that ends no row."""
        config = self._model.config.get_text_config()
        own = trained_with = getattr(config, "pad_token_id", None)
        if adapters.is_peft(self._model) and self._chat_tokenizer.tokenizer.pad_token_id is not None:
            trained_with = (
                self._chat_tokenizer.tokenizer.pad_token_id
            )  # The base model's configuration never heard of it.
        config.pad_token_id = (
            min(set(range(len(last_tokens) + 1)) - last_tokens) if trained_with is None else trained_with
        )
        try:
            yield config.pad_token_id
        finally:
            config.pad_token_id = own


def _find_label(names: dict[int, str], label: str | int | None) -> int:
    numbers = {name.lower(): number for number, name in names.items()}
    if label is None:
        if len(names) == 1 or list(numbers) == ["label_0", "label_1"]:
            return len(names) - 1
        if "positive" in numbers:
            return numbers["positive"]
        raise CurriError(
            f"The reward model has the classes {list(names.values())}. Say which is good: "
            "judge={'name': 'reward_model', 'model': ..., 'label': ...}."
        )
    if label in names:
        return int(label)
    if str(label).lower() not in numbers:
        raise CurriError(f"The reward model has no class {label!r}. {suggest(label, names.values())}")
    return numbers[str(label).lower()]
