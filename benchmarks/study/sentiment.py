"""Generated text with a real reward model: a small pretrained model goes on from a sentence's stem, cheerfully.

All stems have one length, so that `max_length` takes off the end token that TRL would append to a cut-off response.
"""

import functools
import json
import random
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from benchmarks.study import people, vocabulary
from benchmarks.study.parts import COLD, WithParts
from curri_plugins import load_preferences
from curri_plugins.base import files
from curri_plugins.base.seeds import stream

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BETA = 0.059
STEM, LENGTH = 9, 10
"""In tokens."""
TRAINING_PROMPTS, HELD_OUT_PROMPTS = 500, 150
RESPONSES = 6

_VOCABULARY, _CLIP, _SAMPLES, _SPREAD = 5000, 4, 3, 0.6
_REWARDS: dict[str, float] = {}


@torch.no_grad()
def judge(prompts: list[str], completions: list[str]) -> list[float]:
    """The classifier's logit for positive less that for negative, clipped, from −1 to 1."""
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    (model, tokenizer), new = _classifier(), sorted({*texts} - _REWARDS.keys(), key=len)
    for start in range(0, len(new), 32):
        logits = model(**tokenizer(some := new[start : start + 32], padding=True, return_tensors="pt")).logits
        _REWARDS.update(zip(some, (logits.diff()[:, 0].clamp(-_CLIP, _CLIP) / _CLIP).tolist(), strict=True))
    return [_REWARDS[text] for text in texts]


def noisy_judge(prompts: list[str], completions: list[str]) -> list[float]:
    """Its noise is as wide as the spread of a prompt's rewards."""
    noise = stream(0, json.dumps([prompts, completions])).normal(0, _SPREAD, len(prompts))
    return (judge(prompts, completions) + noise).tolist()


@functools.cache
def _classifier() -> tuple[Any, Any]:
    return AutoModelForSequenceClassification.from_pretrained(CLASSIFIER), AutoTokenizer.from_pretrained(CLASSIFIER)


def prepare(public: Path, folder: Path, data: Path, prompts: int | None = None) -> None:
    """Write the initial model, and its judged responses: those whose text gives back the tokens that were sampled."""
    whole = AutoTokenizer.from_pretrained(people.MODEL)
    stems = sorted({stem.strip() for stem in load_preferences(public / "cloze_norms.jsonl", "list")["prompt"]})
    stems = [stem for stem in stems if len(whole(stem).input_ids) == STEM]
    stems = random.Random(0).sample(stems, TRAINING_PROMPTS + 2 * HELD_OUT_PROMPTS)
    model, tokenizer = vocabulary.load_trimmed(people.MODEL, [*stems, *map(whole.decode, range(_VOCABULARY))])
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    rows = []
    for stem in stems[:prompts]:
        responses: list[str] = []
        while len(responses) < RESPONSES:
            drawn = _sample(model, torch.tensor(tokenizer([stem] * 2 * RESPONSES).input_ids)).tolist()
            texts = (tokenizer.decode(ids[STEM:], skip_special_tokens=True) for ids in drawn)
            responses += [
                text for text, ids in zip(texts, drawn, strict=True) if tokenizer(stem + text).input_ids == ids
            ]
        del responses[RESPONSES:]
        rows.append({"prompt": stem, "responses": responses, "scores": judge([stem] * RESPONSES, responses)})
    files.write_lines(data, rows)


@torch.no_grad()
def _sample(model: Any, ids: Tensor, temperature: float = 1.0) -> Tensor:
    """Two models that are near each other draw mostly the same from the same random numbers."""
    cache, new = None, ids
    for _ in range(LENGTH):
        output = model(new, past_key_values=cache, use_cache=True, logits_to_keep=1)
        logits, cache = output.logits[:, -1].float() / temperature, output.past_key_values
        new = (logits - torch.rand_like(logits).log().neg().log()).argmax(-1, keepdim=True)
        ids = torch.cat([ids, new], 1)
    return ids


class Objective(WithParts):
    """The metric: reward − β · KL to the start, of sampled responses. `vader` is their score by a lexicon."""

    @torch.no_grad()
    def measure(self, model: Any, tokenizer: Any, prompts: list[str]) -> dict[str, Tensor]:
        ids, completions, rewards = _judged(model, tokenizer, [prompt for prompt in prompts for _ in range(_SAMPLES)])
        kl = torch.cat([_kl(model, _start(self.start), some) for some in ids.split(32)])
        lexicon = SentimentIntensityAnalyzer()
        vader = torch.tensor([lexicon.polarity_scores(text)["compound"] for text in completions])
        parts = {"value": rewards - BETA * kl, "reward": rewards, "kl": kl, "vader": vader}
        return {name: each.view(-1, _SAMPLES).mean(1) for name, each in parts.items()}


class ObjectiveAndCold(Objective):
    @torch.no_grad()
    def measure(self, model: Any, tokenizer: Any, prompts: list[str]) -> dict[str, Tensor]:
        return super().measure(model, tokenizer, prompts) | {"cold_reward": _judged(model, tokenizer, prompts, COLD)[2]}


def _judged(
    model: Any, tokenizer: Any, prompts: list[str], temperature: float = 1.0
) -> tuple[Tensor, list[str], Tensor]:
    ids = _sample(model, torch.tensor(tokenizer(prompts).input_ids), temperature)
    completions = tokenizer.batch_decode(ids[:, STEM:], skip_special_tokens=True)
    return ids, completions, torch.tensor(judge(prompts, completions))


_start = functools.cache(AutoModelForCausalLM.from_pretrained)


def _kl(model: Any, start: Any, ids: Tensor) -> Tensor:
    """Exact at each position, and summed over a response."""
    ours, theirs = (each(ids[:, :-1], logits_to_keep=LENGTH).logits.float().log_softmax(-1) for each in (model, start))
    return (ours.exp() * (ours - theirs)).sum((1, 2))
