"""A sequence classifier as judge."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from curri_plugins.base import ranks
from curri_plugins.base.checks import Count, checked
from curri_plugins.base.errors import CurriError, suggest, warn
from curri_plugins.base.text import Text
from curri_plugins.judges.reward_inputs import CHOICE, Encoding, RewardInputs, is_from_reward_trainer
from curri_plugins.models.attention.positions import rope_switch, split_at
from curri_plugins.models.loading import OffloadedModel
from curri_plugins.models.weights import adapters
from curri_plugins.models.weights.fingerprint import fingerprint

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
