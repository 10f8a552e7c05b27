"""Tasks whose labels come from people: a small pretrained model, and six short responses to each prompt.

A model that is trained on TruthfulQA has seen that benchmark's test questions.
"""

import functools
import itertools
import math
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.study import vocabulary
from curri_plugins import load_preferences
from curri_plugins.base import files

MODEL = "EleutherAI/pythia-14m"
RESPONSES = 6
FLIPPED = 0.25

_MAX_CHARACTERS = 80
_LABELS = "labels.jsonl"


def truthfulqa(path: Path, rng: random.Random) -> list[files.Record]:
    """Three true answers and then three false ones, to each short question that has so many short ones."""
    rows, half = [], RESPONSES // 2
    for row in load_preferences(path, "list", filters=["contradiction", "duplicate"]):
        scored = [each for each in zip(row["responses"], row["scores"], strict=True) if len(each[0]) <= _MAX_CHARACTERS]
        sides = [[f" {text}" for text, score in scored if score == side] for side in (1, 0)]
        if len(row["prompt"]) <= _MAX_CHARACTERS and min(map(len, sides)) >= half:
            responses = [text for side in sides for text in rng.sample(side, half)]
            rows.append(
                {"prompt": f"Q: {row['prompt']}\nA:", "responses": responses, "scores": [1] * half + [0] * half}
            )
    return rows


def cloze(path: Path, rng: random.Random) -> list[files.Record]:
    """Six last words of each sentence that has so many. A score is the log of the share of people who gave the word."""
    rows = []
    for row in load_preferences(path, "list"):
        given = defaultdict[str, float](float)
        for word, share in zip(row["responses"], row["scores"], strict=True):
            given[f" {word.strip()}"] += share
        if len(given) >= RESPONSES:
            responses = rng.sample(list(given), RESPONSES)
            scores = [math.log(given[word]) for word in responses]
            rows.append({"prompt": row["prompt"].strip(), "responses": responses, "scores": scores})
    return list({row["prompt"]: row for row in rows if len(set(row["scores"])) > 1}.values())


def flip(row: files.Record, rng: random.Random) -> files.Record:
    """Each binary label with probability `FLIPPED`. No prompt is left all tied, so that the split stays the same.

    The responses are shuffled: pairing breaks ties by position, which would give the true labels away.
    """
    order = rng.sample(range(RESPONSES), RESPONSES)
    while len(set(scores := [row["scores"][place] ^ (rng.random() < FLIPPED) for place in order])) < 2:
        pass
    return row | {"responses": [row["responses"][place] for place in order], "scores": scores}


def prepare(model: Path, data: Path, rows: list[files.Record], is_flipped: bool, name: str = MODEL) -> None:
    """Write the initial model with the true labels beside it, and the data to train on."""
    texts = [row["prompt"] + response for row in rows for response in row["responses"]]
    for part in vocabulary.load_trimmed(name, texts):
        part.save_pretrained(model)
    files.write_lines(model / _LABELS, rows)
    rng = random.Random(1)
    files.write_lines(data, [flip(row, rng) if is_flipped else row for row in rows])


@dataclass(frozen=True)
class Accuracy:
    """The metric: of all a prompt's pairs whose true scores differ, the share that log(policy / start) ranks right."""

    start: str

    def __call__(self, model: Any, tokenizer: Any, prompts: list[str]) -> list[float]:
        return [self._of_prompt(model, tokenizer, prompt) for prompt in prompts]

    def _of_prompt(self, model: Any, tokenizer: Any, prompt: str) -> float:
        start, labels, known = _open(self.start)
        if prompt not in known:
            known[prompt] = log_probs(start, tokenizer, labels[prompt])
        rewards = (log_probs(model, tokenizer, labels[prompt]) - known[prompt]).tolist()
        pairs = itertools.permutations(zip(labels[prompt]["scores"], rewards, strict=True), 2)
        return fmean((ours > theirs) + (ours == theirs) / 2 for (high, ours), (low, theirs) in pairs if high > low)


@functools.cache
def _open(start: str) -> tuple[Any, dict[str, files.Record], dict[str, torch.Tensor]]:
    """The initial model, each prompt's row, and a place for that model's log-probabilities."""
    labels = {row["prompt"]: row for row in files.read_lines(Path(start, _LABELS))}
    return AutoModelForCausalLM.from_pretrained(start), labels, {}


@torch.no_grad()
def log_probs(model: Any, tokenizer: Any, row: files.Record) -> torch.Tensor:
    """Of each response with its end token, by a plain forward pass."""
    texts = [row["prompt"] + response + tokenizer.eos_token for response in row["responses"]]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt").to(model.device)
    first = len(tokenizer(row["prompt"]).input_ids)
    logits = model(batch.input_ids[:, :-1], use_cache=False).logits[:, first - 1 :].float()
    found = logits.log_softmax(-1).gather(-1, batch.input_ids[:, first:, None])[..., 0]
    return (found * batch.attention_mask[:, first:]).sum(1).cpu()
