"""Estimates a run's rows, steps, memory and time without building a trainer."""

import argparse
import math
import time
from dataclasses import dataclass, fields
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from trl import DPOConfig, ModelConfig

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.checks import Count, Positive, check
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row, Text, plain_text
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import load_without_weights
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.recipes import inputs
from curri_plugins.recipes.methods import group_callback
from curri_plugins.recipes.settings import wants_groups
from curri_plugins.sampling import stored
from curri_plugins.settings import MethodSettings
from curri_plugins.training import compat
from curri_plugins.training.timeline import Timeline

# The throughput of training and of sampling, as a fraction of the throughput of a large matrix product.
_TRAINING_EFFICIENCY = 0.5
_SAMPLING_EFFICIENCY = 0.25
# A fixed allowance for the runtime's own memory, in bytes.
_RUNTIME_BYTES = 0.8 * 2**30


@dataclass(frozen=True)
class Lengths:
    """The sizes of a dataset's rows. Responses are counted after truncation.

    Attributes:
        prompts: The number of tokens in each row's prompt.
        responses: For each row, the total number of tokens in the responses that one step trains on.
        longest: The number of tokens in each row's prompt plus its longest response.
        sequences: For each row, the number of responses that one step trains on.
        first_of_prompt: The index of the first row of each distinct prompt.
    """

    prompts: Scores
    responses: Scores
    longest: Scores
    sequences: Scores
    first_of_prompt: Rows


class Estimates:
    """Estimates the number of tokens that a run processes and, if a model is named, its time and memory."""

    def __init__(self, options: argparse.Namespace, lengths: Lengths) -> None:
        self._options = options
        self._lengths = lengths
        self._shape = _Shape(options) if "model_name_or_path" in options else None

    def scoring(self, prompt_scorer: Plugin | None, pair_scorer: Plugin | None) -> dict[str, Any]:
        """Return an upper bound on the cost of scoring. Samples may end early, and scores may already be cached."""
        lengths = self._lengths
        read = 0.0
        sampled = 0.0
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
        """Estimate the cost of training. `slots` holds the row indices in training order."""
        options = self._options
        lengths = self._lengths
        starts = np.arange(0, len(slots), options.per_device_train_batch_size)
        answered = np.add.reduceat(lengths.responses[slots], starts)
        packs = not options.no_packing
        if packs:
            tokens = answered + np.add.reduceat(lengths.prompts[slots], starts)
        else:
            sequences = np.add.reduceat(lengths.sequences[slots], starts)
            answered = tokens = sequences * np.maximum.reduceat(lengths.longest[slots], starts)
        found: dict[str, Any] = {"tokens": round(tokens.sum())}
        if shape := self._shape:
            reference = len(np.unique(slots)) / len(slots) if packs and not moves_reference else 1
            passes = (2 if options.use_peft else 3) + reference
            body = (passes + options.gradient_checkpointing) * tokens.sum()
            head = (passes + 1) * answered.sum()
            found["seconds"] = shape.seconds(body, head) / _TRAINING_EFFICIENCY / options.num_processes
            # Full fine-tuning holds weights, gradients, Adam's two moments and the reference.
            held = shape.parameters * (1 if options.use_peft else 5) + tokens.max() * shape.kept_per_token
            logits = 4 * answered.max() * shape.vocabulary * 4
            found["memory_gb"] = (_RUNTIME_BYTES + held * shape.itemsize + logits) / 2**30
        return found

    def inference_seconds(self, read: float, sampled: float) -> float:
        """Estimate the time for forward passes over `read` tokens, plus the generation of `sampled` tokens."""
        work = read / _TRAINING_EFFICIENCY + sampled / _SAMPLING_EFFICIENCY
        return self._shape.seconds(work, work) if self._shape else 0.0

    def device(self) -> str | None:
        return self._shape.device.type if self._shape else None


class _Shape:
    """The dimensions of a model, and the measured speed of this machine. No weights are loaded."""

    def __init__(self, options: argparse.Namespace) -> None:
        model = load_without_weights(options.model_name_or_path)
        config = model.config.get_text_config()
        dtype = getattr(torch, options.dtype, torch.float32)
        self.parameters = sum(each.numel() for each in model.parameters())
        self.itemsize = dtype.itemsize
        self.vocabulary = config.vocab_size
        width = config.hidden_size
        layers = config.num_hidden_layers
        embeddings = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        self._body = self.parameters - sum(each.numel() for each in embeddings)
        self._head = self.vocabulary * width
        heads = config.num_attention_heads
        self.cache_per_token = 2 * layers * width * (getattr(config, "num_key_value_heads", None) or heads) / heads
        self.kept_per_token = width * (layers + 24 if options.gradient_checkpointing else 24 * layers)
        """The number of activations per token that are kept for the backward pass."""
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        is_mixed = self.device.type != "cpu" and options.bf16
        self._flops = _flops_per_second(width, self.device, torch.bfloat16 if is_mixed else dtype)

    def seconds(self, body_tokens: float, head_tokens: float) -> float:
        """Return the time, at peak throughput, to run these numbers of tokens through the layers and the LM head."""
        return 2 * (self._body * body_tokens + self._head * head_tokens) / self._flops


def _flops_per_second(width: int, device: torch.device, dtype: torch.dtype) -> float:
    """Measure the peak throughput of `device`, by timing a matrix product of the model's hidden size."""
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
    """Format an estimate as one line. `is_exact` is False if token counts were estimated from characters."""
    parts = [f"{'' if is_exact else 'about '}{found['tokens']:,} tokens"]
    if "seconds" in found:
        parts += [f"roughly {duration(found['seconds'])} on this machine", f"{found['memory_gb']:.1f} GB a device"]
    others = "".join(f"; {name} is not counted" for name in found.get("not_counted", ()))
    return f"{what}: {', '.join(parts)}{others}."


# A rough average, for estimating lengths without a tokenizer.
_CHARACTERS_PER_TOKEN = 4
_OF_TRL = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps", "max_length"),
    *("seed", "learning_rate", "beta", "use_peft", "dtype"),
)
# The default of every setting that the estimates depend on.
DEFAULTS = {
    **{each.name: each.default for kind in (DPOConfig, ModelConfig) for each in fields(kind) if each.name in _OF_TRL},
    **{name: getattr(MethodSettings, name) for name in ("no_packing", "listwise", "reference_policy")},
    **dict.fromkeys(("bf16", "gradient_checkpointing"), True),  # TRL's default of None means True.
    "num_processes": 1,
}


def of_prompts(dataset: Any, chat_tokenizer: ChatTokenizer, new_tokens: int) -> tuple[Any, Lengths]:
    """Return the dataset and its lengths for online sampling, assuming two completions of `new_tokens` per prompt."""
    prompts = np.array([len(chat_tokenizer.encode(row)) for row in dataset], float)
    ones = np.ones(len(dataset))
    return dataset, Lengths(prompts, 2 * new_tokens * ones, prompts + new_tokens, 2 * ones, np.arange(len(ones)))


def of_rows(
    dataset: Any, chat_tokenizer: ChatTokenizer | None, options: argparse.Namespace, is_scored: bool = False
) -> tuple[Any, Lengths]:
    """Return offline data as the run will train on it, and its lengths.

    The rows that TRL will drop are removed. If the run uses groups, pairs that share a prompt are pooled.
    """
    limit = options.max_length
    groups = group_callback(options) if wants_groups(options) else None
    pairs = np.array([_lengths(row, [row["chosen"], row["rejected"]], chat_tokenizer) for row in dataset])
    if chat_tokenizer and compat.drops_full_prompts():
        if not len(kept := np.flatnonzero(pairs[:, 0] < limit)):
            raise CurriError(f"Every prompt fills --max_length {limit}. Raise it.")
        if len(kept) < len(dataset):
            warn(
                f"TRL will drop {len(dataset) - len(kept):,} rows whose prompt fills max_length={limit}. Raise "
                "max_length to keep them."
            )
        dataset = dataset.select(kept)
        pairs = pairs[kept]
    if chat_tokenizer:
        inputs.warn_of_truncation(pairs[:, 0] + pairs[:, 1:].max(1), limit)
    rows = list(pairs)
    size = groups.settings.size if groups else math.inf
    if groups and not stored.has_response_lists(dataset):
        dataset, pools = stored.pool(dataset, groups.loss, is_scored)
        members = (np.array(pools[index].members) for index in range(len(pools)))
        rows = [np.array([pairs[some[0] // 2, 0], *pairs[some // 2, 1 + some % 2]]) for some in members]
    elif groups or (options.listwise and stored.has_response_lists(dataset)):
        stored.check_lists(dataset)
        rows = [np.array(_lengths(row, row["responses"], chat_tokenizer)) for row in dataset]
    prompts = np.array([row[0] for row in rows])
    sequences = np.array([min(size, len(row) - 1) for row in rows])
    responses = [row[1:].clip(0, max(0, limit - row[0])) for row in rows]
    together, longest = (np.array([measure(each) for each in responses]) for measure in (np.mean, np.max))
    firsts = np.unique([digest(prompt) for prompt in dataset["prompt"]], return_index=True)[1]
    return dataset, Lengths(prompts, together * sequences, prompts + longest, sequences, firsts)


def _lengths(row: Row, responses: list[Text], chat_tokenizer: ChatTokenizer | None) -> list[float]:
    """Return the number of tokens in the prompt, followed by the number in each response."""
    if chat_tokenizer is None:
        return [len(plain_text(text)) / _CHARACTERS_PER_TOKEN for text in (row["prompt"], *responses)]
    prompt, ids = chat_tokenizer.encode_responses(row, responses)
    return [float(len(each)) for each in (prompt, *ids)]


def timeline(options: argparse.Namespace, rows: int) -> Timeline:
    """Validate the batch settings, and return the timeline of a run over `rows` rows."""
    for setting in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes"):
        check(setting, getattr(options, setting), Count)
    check("num_train_epochs", options.num_train_epochs, Positive)
    batch = options.per_device_train_batch_size * options.num_processes
    step_rows = batch * options.gradient_accumulation_steps
    rows -= rows % batch if getattr(options, "dataloader_drop_last", False) and rows >= batch else 0
    steps = options.max_steps if options.max_steps > 0 else options.num_train_epochs * math.ceil(rows / step_rows)
    check("the rows over all steps", steps * min(rows, step_rows), Annotated[float, Field(le=1e8)])
    return Timeline(math.ceil(steps), rows, step_rows, 1)
