"""A sequence classifier as judge."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from curri_plugins.errors import CurriError, check_count, suggest, warn
from curri_plugins.generation.loading import Guest
from curri_plugins.generation.text import Codec, as_messages, plain_text
from curri_plugins.plugins.protocols import Text
from curri_plugins.weights.fingerprint import fingerprint


class RewardModel:
    """The reward is the model's one logit or, if it has several classes, the log-odds of the class `label`.

    It reads text, with its own tokenizer and template. Past `max_length`, the start of the prompt is cut.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        device: Any = None,
        dtype: Any = None,
        batch_size: int = 16,
        max_length: int | None = None,
        label: str | int | None = None,
    ) -> None:
        check_count("batch_size", batch_size)
        if max_length is not None:
            check_count("max_length", max_length)
        self._guest = Guest("reward model", AutoModelForSequenceClassification, model, tokenizer, device, dtype)
        self._model, self._tokenizer = self._guest.model.eval(), self._guest.tokenizer
        self._batch_size = batch_size
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        limit = min(filter(None, (context, self._tokenizer.model_max_length)))
        if max_length is not None and max_length > limit:
            raise CurriError(f"max_length={max_length} is more than the {limit} tokens that the reward model reads.")
        self._max_length = max_length or limit
        self._label = _find_label(self._model.config.id2label, label)
        self._cut = 0

    def cache_key(self) -> Any:
        return [fingerprint(self._model), Codec(self._tokenizer).fingerprint(), self._max_length, self._label]

    def __enter__(self) -> Self:
        self._guest.arrive()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._guest.leave()
        cut, self._cut = self._cut, 0
        if cut:
            warn(f"The reward model read only the last {self._max_length} tokens of {cut} longer conversations.")

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[float | None]:
        sequences = [self._encode(*pair) for pair in zip(prompts, completions, strict=True)]
        by_length = sorted((row for row, ids in enumerate(sequences) if ids), key=lambda row: -len(sequences[row]))
        rewards: list[float | None] = [None] * len(sequences)
        for start in range(0, len(by_length), self._batch_size):
            rows = by_length[start : start + self._batch_size]
            for row, reward in zip(rows, self._rewards([sequences[row] for row in rows]).tolist(), strict=True):
                rewards[row] = reward
        return rewards

    def _encode(self, prompt: Text, completion: Text) -> list[int]:
        tokenizer = self._tokenizer
        if isinstance(prompt, str) or tokenizer.chat_template is None:
            text = plain_text(prompt) + ("" if isinstance(prompt, str) else "\n\n") + plain_text(completion)
            encoding = tokenizer(text, split_special_tokens=True, return_special_tokens_mask=True, verbose=False)
            ids = encoding.input_ids
            opening = next((n for n, is_special in enumerate(encoding.special_tokens_mask) if not is_special), 0)
        else:
            messages = [*prompt, *as_messages(self._as_mere_text(plain_text(completion)), "assistant")]
            ids, opening = tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True)["input_ids"], 0
        if (excess := len(ids) - self._max_length) > 0:
            self._cut += 1
            del ids[opening : opening + excess]
        return ids

    def _as_mere_text(self, response: str) -> str:
        """A response that spells one of the judge's special tokens must not end its turn, or start another."""
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special:
                response = response.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return response

    def _rewards(self, sequences: list[list[int]]) -> Tensor:
        width = max(map(len, sequences))
        tokens = torch.tensor([ids + [-1] * (width - len(ids)) for ids in sequences], device=self._model.device)
        with self._padding_token({ids[-1] for ids in sequences}) as padding:
            inputs = {"input_ids": tokens.masked_fill(tokens < 0, padding), "attention_mask": (tokens >= 0).long()}
            logits = self._model(**inputs).logits.float()
        if logits.shape[1] == 1 or self._model.config.problem_type == "multi_label_classification":
            return logits[:, self._label]
        others = [label for label in range(logits.shape[1]) if label != self._label]
        return logits[:, self._label] - logits[:, others].logsumexp(1)

    @contextmanager
    def _padding_token(self, last_tokens: set[int]) -> Iterator[int]:
        """A decoder scores the last token that is not padding. Where it has no pad token, lend one that ends no row."""
        config = self._model.config.get_text_config()
        own = getattr(config, "pad_token_id", None)
        config.pad_token_id = min(set(range(len(last_tokens) + 1)) - last_tokens) if own is None else own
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
