"""Prompts that have one right answer, and models that know it for some of them."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.study import vocabulary
from curri_plugins.base import files

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TOKENS = ".0123456789>"
_LONGEST_LIST = 10
_TAUGHT = [0.5**size for size in range(_LONGEST_LIST)]
"""The weight of each length in the supervised start."""
_START_PASS_RATE = 0.48


def lists(count: int, rng: random.Random, weights: list[float] | None = None) -> list[files.Record]:
    """Of one to ten digits, to be sorted."""
    sizes = rng.choices(range(1, _LONGEST_LIST + 1), weights, k=count)
    drawn = ["".join(rng.choices("0123456789", k=size)) for size in sizes]
    return [{"prompt": f"{digits}>", "answer": "".join(sorted(digits))} for digits in drawn]


def prepare_sorter(folder: Path) -> None:
    """Write a model that sorts nearly all of the shortest lists, and few of the longest."""
    rng = random.Random(0)
    watched = lists(200, rng)
    prepare_tiny_model(folder, _TOKENS, (lists(32, rng, _TAUGHT) for _ in itertools.count()), watched)


def prepare_tiny_model(
    folder: Path, characters: str, batches: Iterator[list[files.Record]], watched: list[files.Record]
) -> None:
    """Train a two-layer model on `batches` until it passes about half of the `watched` prompts, and write it.

    Each of the `characters` is a token, and the first is the end token.
    """
    end = characters[0]
    core = Tokenizer(models.WordLevel({token: number for number, token in enumerate(characters)}, end))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end, pad_token=end)
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(characters), "eos_token_id": 0, "bos_token_id": None, "max_position_embeddings": 32}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**size, **tokens))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    while log_probs(model, tokenizer, watched).exp().mean() < _START_PASS_RATE:
        for batch in itertools.islice(batches, 10):
            optimizer.zero_grad()
            log_probs(model, tokenizer, batch).mean().neg().backward()
            optimizer.step()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def sums(count: int, rng: random.Random) -> list[files.Record]:
    """Of two numbers, both of one to five digits."""
    terms = ([rng.randrange(10 ** (size - 1), 10**size) for _ in "ab"] for size in rng.choices(range(1, 6), k=count))
    return [{"prompt": f"The sum is {a} + {b} = ", "answer": str(a + b)} for a, b in terms]


def prepare_adder(folder: Path) -> None:
    """A pretrained model, whose vocabulary is cut to single characters and the prompts' words. A full stop ends it."""
    model, tokenizer = vocabulary.load_trimmed(PRETRAINED, [row["prompt"] for row in sums(1, random.Random(0))])
    tokenizer.eos_token = "."
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


def is_right(completions: list[str], answer: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The reward. Each character is a token, and the end token must follow."""
    found = zip(completions, answer, completion_ids, strict=True)
    return [float(text == wanted and len(ids) == len(wanted) + 1) for text, wanted, ids in found]


def log_probs(model: Any, tokenizer: Any, rows: list[files.Record]) -> torch.Tensor:
    """Of each one's answer, with its end token. So the chance that a sample is right needs no sampling."""
    texts = [row["prompt"] + row["answer"] + tokenizer.eos_token for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    starts = torch.tensor([*map(len, tokenizer([row["prompt"] for row in rows]).input_ids)])
    found = model(batch.input_ids[:, :-1].to(model.device), use_cache=False).logits.float().log_softmax(-1).cpu()
    is_answer = batch.attention_mask.bool() & (torch.arange(batch.input_ids.shape[1]) >= starts[:, None])
    return (found.gather(-1, batch.input_ids[:, 1:, None])[..., 0] * is_answer[:, 1:]).sum(1)
