"""GRPO with `PackingCallback` against the stock trainer: whole steps, the update alone, and generation alone."""

import contextlib
import functools
import json
import random
import tempfile
from collections import Counter
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.workload import MAX_LENGTH, ON_GPU, Workload, now, timed
from curri_plugins import PackingCallback, load_preferences

GROUP = 8
_PROMPTS_PER_STEP = 4
_TIMED_STEPS = 2
# The tokens that can stand at each place of a completion, so that a group's completions differ from the start.
_VARIANTS = 4
# The first token that is not a special one.
_FIRST_WORD = 5


def step(workload: Workload, side: str, tied_share: float = 0.0) -> dict[str, Any]:
    """Whole steps, with completions as long as the data's responses."""
    _, lengths = _read(workload)
    model = _counting_down(workload.model(), workload.tokenizer(), lengths)
    return _time_steps(workload, side, model, tied_share)


def update(workload: Workload, side: str, tied_share: float = 0.0) -> dict[str, Any]:
    """Steps for which a stand-in for vLLM answers at once. Both sides get the same completions."""
    _, lengths = _read(workload)
    model = workload.model()
    rng = random.Random(0)
    words = range(_FIRST_WORD, model.config.vocab_size)

    def generate(prompts: list[list[int]], **_: Any) -> tuple[Any, ...]:
        # Evenly spaced quantiles, so that a few steps stand for the data, and no single long response decides.
        typical = np.quantile(lengths, (np.arange(len(prompts)) + 0.5) / len(prompts)).astype(int).tolist()
        rng.shuffle(typical)
        completions = [[*rng.choices(words, k=length), model.config.eos_token_id] for length in typical]
        # TRL gives an unscored token an importance ratio of 1, as real scores would. Made-up scores would shrink the
        # gradients to subnormal numbers, on which a CPU is several times slower.
        return prompts, completions, [[[None]] * len(ids) for ids in completions], None, None

    vllm = SimpleNamespace(generate=generate, sync_weights=lambda: None)
    with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", return_value=vllm):
        return _time_steps(workload, side, model, tied_share, use_vllm=True)


def generation(workload: Workload, side: str, tokens: int, rows: int) -> dict[str, Any]:
    """The trainer's sampling alone, with completions that all run to `tokens`. The warm-up samples 16."""
    result = {}

    class Sampler(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            prompts = [prompt for prompt in trainer.train_dataset[: rows // GROUP]["prompt"] for _ in range(GROUP)]
            ids, images, fields = trainer._tokenize_prompts(prompts)
            for limit in (16, tokens):
                trainer.generation_config.max_new_tokens = limit
                result["seconds"], sampled = timed(lambda: trainer._generate_single_turn(ids, images, fields, GROUP))
            result["work"] = sum(map(len, sampled[0]))
            raise StopIteration

    model = workload.model()
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(StopIteration):
        trainer = _build(workload, side, model, lambda **_: [], folder, max_steps=1)
        # No row ends early, since the model lacks this token.
        trainer.generation_config.eos_token_id = trainer.eos_token_ids = [model.config.vocab_size]
        trainer.add_callback(Sampler())
        trainer.train()
    return result


@functools.cache
def _read(workload: Workload) -> tuple[list[Any], list[int]]:
    """Return the distinct prompts as chats, and the length of every response."""
    rows = load_preferences(workload.data, chat=True)
    tokenizer = workload.tokenizer()
    responses = [row[side][0]["content"] for row in rows for side in ("chosen", "rejected")]
    prompts = {json.dumps(prompt): prompt for prompt in rows["prompt"]}
    return list(prompts.values()), [len(ids) for ids in tokenizer(responses)["input_ids"]]


@torch.no_grad()
def _counting_down(model: Any, tokenizer: Any, lengths: list[int]) -> Any:
    """Set the embeddings and the head so that the model samples completions with these lengths, in any decoder.

    Each token stands for the number of tokens that are left. Its embedding is so large that the layers hardly change
    it, and the head maps it to the tokens of the next lower number. The layers still do all their work.
    """
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight = torch.nn.Parameter(torch.zeros_like(embeddings))
    model.config.tie_word_embeddings = False
    vocabulary, width = embeddings.shape
    longest = min(width - 1, (vocabulary - _FIRST_WORD) // _VARIANTS)
    logit = width**-0.5  # After the last norm, a weight of this size adds 1 to a logit.
    start = tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True)["input_ids"][
        -1
    ]
    counts = Counter(min(length, longest) for length in lengths)
    for left in range(1, longest + 1):
        tokens = slice(_FIRST_WORD + (left - 1) * _VARIANTS, _FIRST_WORD + left * _VARIANTS)
        embeddings[tokens] = 0
        embeddings[tokens, left] = 1000
        if left < longest:
            head[tokens, left + 1] = 20 * logit
        if counts[left]:
            head[tokens, 0] = (15 + torch.tensor(counts[left]).log()) * logit
    head[model.config.eos_token_id, 1] = 22 * logit
    embeddings[start] = 0
    embeddings[start, 0] = 1000
    return model


def _build(workload: Workload, side: str, model: Any, reward: Any, folder: str, **given: Any) -> GRPOTrainer:
    """Build a trainer whose batch is one group's size. The side "batching" uses TRL's continuous batching."""
    settings = workload.trainer_settings(folder) | {"per_device_train_batch_size": GROUP, "num_generations": GROUP}
    del settings["max_length"]
    settings |= {"max_completion_length": MAX_LENGTH, "shuffle_dataset": False}
    settings["gradient_accumulation_steps"] = _PROMPTS_PER_STEP * workload.scale
    if side == "batching":
        settings["use_transformers_continuous_batching"] = True
        if not ON_GPU:  # Left to itself, it sizes its cache to most of the machine's memory.
            settings["transformers_continuous_batching_config"] = {"max_memory_percent": 0.1, "max_batch_tokens": 512}
    prompts, _ = _read(workload)
    return GRPOTrainer(
        model,
        reward,
        GRPOConfig(**settings | given),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=workload.tokenizer(),
        callbacks=[PackingCallback()] if side == "ours" else [],
    )


def _time_steps(workload: Workload, side: str, model: Any, tied_share: float, **given: Any) -> dict[str, Any]:
    """Time the steps after the first. The work is their completions' tokens."""
    completion_tokens: list[int] = []
    step_ends: list[float] = []
    model_tokens = Counter[int]()

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        completion_tokens.append(sum(map(len, completion_ids)))
        tied_rows = tied_share * len(completion_ids)
        return [0.0 if row < tied_rows else float(row % 2) for row in range(len(completion_ids))]

    def count_tokens(module: Any, args: Any) -> None:
        model_tokens[len(step_ends)] += args[0].numel() * torch.is_grad_enabled()

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            step_ends.append(now())

    model.get_input_embeddings().register_forward_pre_hook(count_tokens)
    # On every device, TRL's head then runs only on the labelled positions, as it does on CUDA.
    with tempfile.TemporaryDirectory() as folder, mock.patch("trl.trainer.utils._use_triton", return_value=True):
        trainer = _build(workload, side, model, reward, folder, max_steps=1 + _TIMED_STEPS, **given)
        trainer.add_callback(Clock())
        trainer.train()
    return {
        "seconds": step_ends[-1] - step_ends[0],
        "work": sum(completion_tokens[1:]),
        "tokens": model_tokens.total() - model_tokens[0],
    }
