"""Models from the hub: loading them, sampling from them and judging their text, with plain transformers.

None of this uses our own engine, so a fault in it could not flatter the results.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

from benchmarks.study.settings import Settings

_BATCH_TOKENS = 1024


@functools.cache
def load(name: str, dtype: str, kind: Any = AutoModelForCausalLM) -> tuple[Any, Any]:
    model = kind.from_pretrained(name, dtype=dtype).to(torch.accelerator.current_accelerator(True) or "cpu").eval()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if kind is AutoModelForCausalLM:  # Without its own way of sampling, such as top-k.
        ends = model.generation_config.eos_token_id
        model.generation_config = GenerationConfig(eos_token_id=ends, pad_token_id=tokenizer.pad_token_id)
    else:
        model.config.pad_token_id = tokenizer.pad_token_id
    return model, tokenizer


def as_prompt(prompt: str | list[dict[str, str]], tokenizer: Any, most_tokens: int) -> str:
    """Plain text, in the model's chat template if it has one. A long prompt loses its beginning."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prompt = prompt.removeprefix(tokenizer.bos_token) if tokenizer("").input_ids else prompt
    elif not isinstance(prompt, str):
        prompt = "".join(f"{turn['role'].title()}: {turn['content']}\n\n" for turn in prompt) + "Assistant:"
    return cut(prompt, tokenizer, slice(-most_tokens, None))


def cut(text: str, tokenizer: Any, kept: slice) -> str:
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
    return text if spans[kept] == spans else text[spans[kept][0][0] : spans[kept][-1][1]]


@dataclass(frozen=True)
class Response:
    text: str
    kl: float
    """To the starting model: exact over the vocabulary at each position, and summed."""


@torch.no_grad()
def sample(
    model: Any, tokenizer: Any, prompts: Sequence[str], settings: Settings, temperature: float, start: Any = None
) -> list[Response]:
    """One response to each prompt, from the global random generator. The KL is 0 unless `start` is given."""
    responses = []
    for batch in _batches(prompts, settings.prompt_tokens + settings.response_tokens):
        inputs = tokenizer(batch, return_tensors="pt", padding=True, padding_side="left").to(model.device)
        drawn = model.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            temperature=temperature,
            max_new_tokens=settings.response_tokens,
            use_cache=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
        tokens = drawn.sequences[:, inputs.input_ids.shape[1] :]
        is_end = torch.isin(tokens, torch.tensor(model.generation_config.eos_token_id, device=tokens.device))
        counts = is_end.cumsum(1) - is_end.long() == 0
        kl = torch.zeros_like(tokens)
        if start is not None:
            mask = torch.cat([inputs.attention_mask, torch.ones_like(tokens)], 1)
            ours = torch.stack(drawn.logits, 1).float().log_softmax(-1)
            kl = (ours.exp() * (ours - _last_log_probs(start, drawn.sequences, mask, tokens.shape[1]))).sum(-1)
        responses += map(Response, tokenizer.batch_decode(tokens, True), (kl * counts).sum(1).tolist())
    return responses


@torch.no_grad()
def perplexity(name: str, prompts: Sequence[str], texts: Sequence[str], settings: Settings) -> float:
    """Of all the texts' tokens together, each text given its prompt."""
    model, tokenizer = load(name, settings.dtype)
    losses = []
    for batch in _batches(list(zip(prompts, texts, strict=True)), settings.prompt_tokens + settings.response_tokens):
        ids = [
            (tokenizer(prompt).input_ids, tokenizer.encode(text, add_special_tokens=False)) for prompt, text in batch
        ]
        inputs = tokenizer.pad({"input_ids": [a + b for a, b in ids]}, padding_side="left", return_tensors="pt")
        inputs, longest = inputs.to(model.device), max(len(text) for _, text in ids)
        log_probs = _last_log_probs(model, inputs.input_ids, inputs.attention_mask, longest)
        found = log_probs.gather(-1, inputs.input_ids[:, inputs.input_ids.shape[1] - longest :, None])[..., 0]
        losses += [-row[longest - len(text) :] for row, (_, text) in zip(found, ids, strict=True)]
    return float(torch.cat(losses).mean().exp())


@dataclass(frozen=True)
class Classifier:
    """A judge. The reward is its one logit or, of two, the log-odds of the second class."""

    name: str
    settings: Settings
    originals: dict[str, Any]
    """Each prompt as it was before the policy's chat template."""

    @torch.no_grad()
    def __call__(self, prompts: list[str], completions: list[str]) -> list[float]:
        model, tokenizer = load(self.name, self.settings.dtype, AutoModelForSequenceClassification)
        texts = [self._text(tokenizer, *pair) for pair in zip(prompts, completions, strict=True)]
        rewards = []
        for batch in _batches(texts, self.settings.prompt_tokens + self.settings.response_tokens):
            options = {"add_special_tokens": not tokenizer.chat_template, "padding": True, "truncation": True}
            logits = model(**tokenizer(batch, return_tensors="pt", **options).to(model.device)).logits.float()
            rewards += (logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]).tolist()
        return rewards

    def _text(self, tokenizer: Any, prompt: str, completion: str) -> str:
        if not tokenizer.chat_template:
            return prompt + completion
        original = self.originals[prompt]
        messages = [{"role": "user", "content": original}] if isinstance(original, str) else original
        return tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": completion}], tokenize=False)


def _last_log_probs(model: Any, ids: Tensor, mask: Tensor, count: int) -> Tensor:
    """The model's predictions of the last `count` tokens of left-padded rows: (rows, count, vocabulary)."""
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    logits = model(**{name: value[:, :-1] for name, value in inputs.items()}, logits_to_keep=count).logits
    return logits[:, logits.shape[1] - count :].float().log_softmax(-1)


def _batches(items: Sequence[Any], tokens_each: int) -> Iterator[list[Any]]:
    rest, size = iter(items), max(_BATCH_TOKENS // tokens_each, 8)
    while batch := list(itertools.islice(rest, size)):
        yield batch
