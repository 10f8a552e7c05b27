"""A judge that runs a sequence classifier, on inputs in the format that it was trained on."""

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
from curri_plugins.base.text import Row, Text, as_messages, escape_special_tokens, plain_text
from curri_plugins.models.attention.route import rope_switch, split_at
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import OffloadedModel, stored_file
from curri_plugins.models.weights import adapters
from curri_plugins.models.weights.fingerprint import fingerprint

_FORMAT_ADVICE = "Give the judge input_format='chat' if it was trained on chats, or 'text_with_eos' if on plain text."
_Encoding = dict[str, list[int]]

# The number of characters of the first input that are printed.
_MAX_SHOWN_CHARACTERS = 600


class RewardModel:
    """A judge whose reward is a sequence classifier's only logit or, with several classes, the log-odds of `label`.

    The model is given text, which it encodes with its own tokenizer and chat template.

    Args:
        model: A Hub id, a folder or an instance of a sequence classifier, or of an adapter with its head.
        tokenizer: A Hub id, a folder or an instance. By default it is the model's own.
        device: The device on which the model judges. By default it is the training device.
        dtype: The dtype to run the model in. By default it is the stored one.
        batch_size: The number of completions per forward pass.
        max_length: The maximum input length in tokens, by default the model's context. Longer inputs are truncated from
            the left.
        label: The name or index of the good class. By default it is `positive`, or the second of two unnamed classes.
        input_format: `"chat"` applies the chat template, `"pair"` calls `tokenizer(prompt, completion)`, `"text"`
            concatenates the two, and `"text_with_eos"` also appends the EOS token. `"auto"` infers the format from the
            model.

    Example:
        ```python
        judge = {"name": "reward_model", "model": "path/to/reward-model", "batch_size": 8}
        ```
    """

    reads_reasoning = False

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
        self._model = self._loaded.model.eval()
        self._chat_tokenizer = self._loaded.chat_tokenizer
        if input_format == "chat" and not self._chat_tokenizer.can_chat:
            raise CurriError("input_format='chat' needs a chat template, and the reward model's tokenizer has none.")
        self._batch_size = batch_size
        self._input_format = input_format
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (context, self._chat_tokenizer.tokenizer.model_max_length)))
        if max_length is not None and max_length > limit:
            raise CurriError(f"max_length={max_length} is more than the {limit} tokens that the reward model reads.")
        self._max_length = max_length or limit
        names = self._model.config.id2label
        if label is None and [*names.values()] == ["LABEL_0", "LABEL_1"] and self._has_one_output():
            names = {0: "reward"}  # The two labels are only the default of a config that names none.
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
        count = self._inputs.num_truncated
        self._inputs.num_truncated = 0
        if count:
            warn(
                f"The reward model read only the last {self._max_length} tokens of {count} longer conversations. If "
                "the model allows, raise its max_length."
            )

    def __call__(
        self,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Sequence[Any] | None = None,
    ) -> list[float | None]:
        blank = [None] * len(prompts)
        encodings = [
            self._inputs.encode({"prompt": prompt, "tools": row_tools, "chat_template_kwargs": arguments}, completion)
            for prompt, completion, row_tools, arguments in zip(
                prompts, completions, tools or blank, chat_template_kwargs or blank, strict=True
            )
        ]
        if encodings and not self._has_shown_input:
            self._show_first_input(prompts[0], encodings[0]["input_ids"])
        lengths = {row: len(encoding["input_ids"]) for row, encoding in enumerate(encodings) if encoding["input_ids"]}
        rewards: dict[int, float] = {}
        for group in split_at(rope_switch(self._model), lengths):
            for start in range(0, len(group), self._batch_size):
                rows = group[start : start + self._batch_size]
                rewards |= zip(rows, self._rewards([encodings[row] for row in rows]).tolist(), strict=True)
        return [rewards.get(row) for row in range(len(encodings))]

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._model)

    def _show_first_input(self, prompt: Text, ids: list[int]) -> None:
        self._has_shown_input = True
        text = self._chat_tokenizer.tokenizer.decode(ids)
        if len(text) > _MAX_SHOWN_CHARACTERS:
            text = f"{text[: _MAX_SHOWN_CHARACTERS // 2]} … {text[-_MAX_SHOWN_CHARACTERS // 2 :]}"
        kind = self._inputs.format_for(prompt)
        ranks.notify(f"The reward model's first input, with input_format={kind!r}: {text!r}")
        if self._input_format == "auto" and kind == "chat" and isinstance(prompt, str):
            ranks.warn(
                "The prompts are plain text, and the reward model has a chat template, so it reads chats. "
                f"{_FORMAT_ADVICE}"
            )

    def _has_one_output(self) -> bool:
        chat_tokenizer = self._chat_tokenizer
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        ids = chat_tokenizer.template.encode(chat, {}) if chat_tokenizer.can_chat else chat_tokenizer.encode("a")
        return self._logits([{"input_ids": ids}]).shape[1] == 1

    def _rewards(self, encodings: list[_Encoding]) -> Tensor:
        logits = self._logits(encodings)
        if logits.shape[1] == 1:
            return logits[:, 0]
        if self._model.config.problem_type == "multi_label_classification":
            return logits[:, self._label]
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(1)

    @torch.no_grad()
    def _logits(self, encodings: list[_Encoding]) -> Tensor:
        """Return the classifier's logits: (rows, outputs)."""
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
        """Set the pad token in the model's config for one pass, and yield it.

        A decoder scores the last token that is not padding. A model without a pad token gets one that ends no row.
        """
        config = self._model.config.get_text_config()
        original = getattr(config, "pad_token_id", None)
        pad_token_id = original
        if adapters.is_peft(self._model) and self._chat_tokenizer.tokenizer.pad_token_id is not None:
            # The base model's config does not know the pad token that the adapter was trained with.
            pad_token_id = self._chat_tokenizer.tokenizer.pad_token_id
        if pad_token_id is None:
            pad_token_id = min(set(range(len(last_tokens) + 1)) - last_tokens)
        config.pad_token_id = pad_token_id
        try:
            yield pad_token_id
        finally:
            config.pad_token_id = original


class RewardInputs:
    """Chooses the input format of a reward model, and encodes prompts and completions in it."""

    def __init__(
        self,
        chat_tokenizer: ChatTokenizer,
        input_format: str,
        max_length: int,
        is_scalar: bool,
        from_reward_trainer: bool,
    ) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._format = input_format
        self._max_length = max_length
        tokenizer = chat_tokenizer.tokenizer
        is_encoder = tokenizer.sep_token is not None and tokenizer("a").input_ids[-1:] == [tokenizer.sep_token_id]
        if not is_scalar:
            self._plain_format = "text"
        elif is_encoder and not from_reward_trainer:
            self._plain_format = "pair"
        else:
            self._plain_format = "text_with_eos" if tokenizer.eos_token else "text"
        self._is_scalar = is_scalar
        self._from_reward_trainer = from_reward_trainer
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._markers = [*special, *chat_tokenizer.template.turn_markers]
        # The number of inputs that were longer than `max_length`.
        self.num_truncated = 0

    def format_for(self, prompt: Text) -> str:
        """Return `likely_format(prompt)`, but raise an error where it would be a mere guess."""
        kind = self.likely_format(prompt)
        if self._format == "auto" and kind == "chat" and self._from_reward_trainer and isinstance(prompt, str):
            raise CurriError(
                "The prompts are plain text, and the reward model has a chat template. It was trained with "
                "RewardTrainer, which applies the template only to conversational data, and does not record whether "
                f"it did. {_FORMAT_ADVICE}"
            )
        return kind

    def likely_format(self, prompt: Text) -> str:
        """Return the format that the user set, or else the one that the model was probably trained on.

        A classifier that is built on a chat model inherits its chat template, but was trained on plain text.
        """
        if self._format != "auto":
            return self._format
        if self._chat_tokenizer.can_chat and prompt and (self._is_scalar or isinstance(prompt, list)):
            return "chat"
        return "text" if self._plain_format == "pair" and not prompt else self._plain_format

    def encode(self, row: Row, completion: Text) -> _Encoding:
        """Encode a prompt and its completion. A long input is truncated from the left, but keeps its special tokens."""
        prompt = row["prompt"]
        kind = self.format_for(prompt)
        if kind == "chat":
            encoding, is_special = self._encode_chat(row, prompt, completion)
        else:
            encoding, is_special = self._encode_text(prompt, completion, kind)
        excess = len(encoding["input_ids"]) - self._max_length
        if excess <= 0:
            return encoding
        self.num_truncated += 1
        ordinary = [index for index, special in enumerate(is_special) if not special]
        dropped = set(ordinary[:excess])
        return {
            name: [value for index, value in enumerate(values) if index not in dropped]
            for name, values in encoding.items()
        }

    def _encode_chat(self, row: Row, prompt: Text, completion: Text) -> tuple[_Encoding, list[int]]:
        if isinstance(completion, str) and isinstance(prompt, str):
            completion = completion.strip()  # A completion of a plain prompt begins with the space that joins the two.
        answers = [self._sanitized(turn) for turn in as_messages(completion, "assistant")]
        ids = self._chat_tokenizer.template.encode([*as_messages(prompt, "user"), *answers], row)
        first = [token == self._chat_tokenizer.tokenizer.bos_token_id for token in ids[:1]]
        return {"input_ids": ids}, [*map(int, first), *[0] * (len(ids) - 1)]

    def _sanitized(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return the message with any special token in its text broken up, so that it cannot end its own turn."""
        text = plain_text([{"content": message.get("content")}])
        shown = {name: message[name] for name in ("role", "tool_calls") if message.get(name)}
        return shown | {"content": escape_special_tokens(text, self._markers)}

    def _encode_text(self, prompt: Text, completion: Text, kind: str) -> tuple[_Encoding, list[int]]:
        tokenizer = self._chat_tokenizer.tokenizer
        response = escape_special_tokens(plain_text(completion), self._markers)
        joined = plain_text(prompt) + ("" if isinstance(prompt, str) else "\n\n") + response
        if kind == "pair":
            texts: tuple[Any, ...] = ([plain_text(prompt)], [response.strip()])
        elif kind == "text_with_eos":
            texts = ([joined + (tokenizer.eos_token or "")],)
        else:
            texts = ([joined],)
        # Tokenize a batch of one, because an empty second text would otherwise count as no second text.
        found = tokenizer(*texts, return_special_tokens_mask=True, verbose=False)
        wanted = ("input_ids", "token_type_ids") if kind == "pair" else ("input_ids",)
        names = [name for name in wanted if name in found]
        return {name: found[name][0] for name in names}, found["special_tokens_mask"][0]


def is_from_reward_trainer(model: Any) -> bool:
    """Return whether TRL's `RewardTrainer` trained `model`, which is a name or an instance.

    That trainer tags the model and its model card, and saves its training arguments.
    """
    if not isinstance(model, str | os.PathLike):
        if "reward-trainer" in (getattr(model, "model_tags", None) or ()):
            return True
        model = getattr(model, "name_or_path", "")
    if not model:
        return False
    # The arguments are a pickle, so they are searched as bytes and never loaded.
    for name, mark in (("training_args.bin", b"RewardConfig"), ("README.md", b"reward-trainer")):
        path = stored_file(model, name)
        if path and mark in path.read_bytes():
            return True
    return False


def _find_label(names: dict[int, str], label: str | int | None) -> int:
    """Return the index of the class whose log-odds are the reward."""
    numbers = {name.lower(): number for number, name in names.items()}
    if label is None:
        if len(names) == 1 or list(numbers) == ["label_0", "label_1"]:
            return len(names) - 1
        if "positive" in numbers:
            return numbers["positive"]
        raise CurriError(
            f"The reward model has the classes {list(names.values())}. Name the class of good responses: "
            "judge={'name': 'reward_model', 'model': ..., 'label': ...}."
        )
    if label in names:
        return int(label)
    if str(label).lower() not in numbers:
        raise CurriError(f"The reward model has no class {label!r}. {suggest(label, names.values())}")
    return numbers[str(label).lower()]
