"""What a run will cost, roughly: from its token counts, the model's shape, and this device's matrix products."""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.models.loading import load_without_weights
from curri_plugins.plugins.resolve import Plugin

# The share of the speed of large matrix products that each kind of work reaches.
_TRAINING_EFFICIENCY = 0.5
_SAMPLING_EFFICIENCY = 0.25
_RUNTIME_BYTES = 0.8 * 2**30


@dataclass(frozen=True)
class Lengths:
    """In tokens, after truncation. Each has a value for each row."""

    prompts: Scores
    responses: Scores
    """Of those that a step takes, together."""
    longest: Scores
    """Of a prompt with one response."""
    sequences: Scores
    first_of_prompt: Rows
    """The rows at which a prompt first comes."""


class Estimates:
    def __init__(self, options: argparse.Namespace, lengths: Lengths) -> None:
        self._options, self._lengths = options, lengths
        self._shape = _Shape(options) if "model_name_or_path" in options else None

    def scoring(self, prompt_scorer: Plugin | None, pair_scorer: Plugin | None) -> dict[str, Any]:
        """An upper bound, since samples may end early and scores may be in the cache."""
        lengths, read, sampled = self._lengths, 0.0, 0.0
        scorers = [
            scorer for scorer in (prompt_scorer, pair_scorer) if scorer and scorer.traits.uses_model is not False
        ]
        for scorer in scorers:
            if per_prompt := scorer.traits.sampled_tokens:
                read += lengths.prompts[lengths.first_of_prompt].sum()
                sampled += per_prompt * len(lengths.first_of_prompt)
            read += scorer.traits.forward_passes * (lengths.prompts + lengths.responses).sum()
        unknown = [each.name for each in scorers if not (each.traits.sampled_tokens or each.traits.forward_passes)]
        found: dict[str, Any] = {"tokens": round(read + sampled), "not_counted": unknown}
        if shape := self._shape:
            held = min(65_536, read + sampled) * shape.cache_per_token
            found["seconds"] = self.inference_seconds(read, sampled) / self._options.num_processes
            found["memory_gb"] = (_RUNTIME_BYTES + (shape.parameters + held) * shape.itemsize) / 2**30
        return found

    def training(self, slots: Rows, moves_reference: bool) -> dict[str, Any]:
        """`slots` are the rows in the order of training."""
        options, lengths = self._options, self._lengths
        starts = np.arange(0, len(slots), options.per_device_train_batch_size)
        answered, packs = np.add.reduceat(lengths.responses[slots], starts), not options.no_packing
        if packs:
            tokens = answered + np.add.reduceat(lengths.prompts[slots], starts)
        else:
            sequences = np.add.reduceat(lengths.sequences[slots], starts)
            answered = tokens = sequences * np.maximum.reduceat(lengths.longest[slots], starts)
        found: dict[str, Any] = {"tokens": round(tokens.sum())}
        if shape := self._shape:
            reference = len(np.unique(slots)) / len(slots) if packs and not moves_reference else 1
            passes = (2 if options.use_peft else 3) + reference
            body, head = (passes + options.gradient_checkpointing) * tokens.sum(), (passes + 1) * answered.sum()
            found["seconds"] = shape.seconds(body, head) / _TRAINING_EFFICIENCY / options.num_processes
            # Full fine-tuning holds weights, gradients, Adam's two moments and the reference.
            held = shape.parameters * (1 if options.use_peft else 5) + tokens.max() * shape.kept_per_token
            logits = 4 * answered.max() * shape.vocabulary * 4
            found["memory_gb"] = (_RUNTIME_BYTES + held * shape.itemsize + logits) / 2**30
        return found

    def inference_seconds(self, read: float, sampled: float) -> float:
        """For so many tokens that are read, and so many that are sampled."""
        work = read / _TRAINING_EFFICIENCY + sampled / _SAMPLING_EFFICIENCY
        return self._shape.seconds(work, work) if self._shape else 0.0

    def device(self) -> str | None:
        return self._shape.device.type if self._shape else None


class _Shape:
    def __init__(self, options: argparse.Namespace) -> None:
        model = load_without_weights(options.model_name_or_path)
        config, dtype = model.config.get_text_config(), getattr(torch, options.dtype, torch.float32)
        self.parameters, self.itemsize = sum(each.numel() for each in model.parameters()), dtype.itemsize
        self.vocabulary, width, layers = config.vocab_size, config.hidden_size, config.num_hidden_layers
        embeddings = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        self._body, self._head = self.parameters - sum(each.numel() for each in embeddings), self.vocabulary * width
        heads = config.num_attention_heads
        self.cache_per_token = 2 * layers * width * (getattr(config, "num_key_value_heads", None) or heads) / heads
        self.kept_per_token = width * (layers + 24 if options.gradient_checkpointing else 24 * layers)
        """The activations that a backward pass needs."""
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        is_mixed = self.device.type != "cpu" and options.bf16
        self._flops = _flops_per_second(width, self.device, torch.bfloat16 if is_mixed else dtype)

    def seconds(self, body_tokens: float, head_tokens: float) -> float:
        """For so many tokens of forward passes, at full speed."""
        return 2 * (self._body * body_tokens + self._head * head_tokens) / self._flops


def _flops_per_second(width: int, device: torch.device, dtype: torch.dtype) -> float:
    rows = 256 if device.type == "cpu" else 4096
    left, right = (torch.ones(shape, dtype=dtype, device=device) for shape in ((rows, width), (width, 4 * width)))
    times = []
    for _ in range(6):
        start = time.perf_counter()
        (left @ right)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 8 * rows * width**2 / min(times)


def duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds > 90 else f"{seconds:.0f} seconds"


def describe(what: str, found: dict[str, Any], is_exact: bool) -> str:
    """`is_exact` is False where tokens are guessed from characters."""
    parts = [f"{'' if is_exact else 'about '}{found['tokens']:,} tokens"]
    if "seconds" in found:
        parts += [f"roughly {duration(found['seconds'])} on this machine", f"{found['memory_gb']:.1f} GB a device"]
    others = "".join(f"; {name} is not counted" for name in found.get("not_counted", ()))
    return f"{what}: {', '.join(parts)}{others}."
