"""The rows and steps that a run will have, worked out without a trainer."""

import argparse
import math
from typing import Any

import numpy as np

from curri_plugins.errors import CurriError, check_count, check_number, warn
from curri_plugins.generation.codec import Codec
from curri_plugins.recipe import estimates, inputs
from curri_plugins.recipe.methods import group_callback
from curri_plugins.recipe.settings import wants_groups
from curri_plugins.rollouts import stored
from curri_plugins.seeds import digest
from curri_plugins.text import Row, Text, plain_text
from curri_plugins.trainer import compat
from curri_plugins.trainer.state.timeline import Timeline

_CHARACTERS_PER_TOKEN = 4
# TRL's, and ours.
DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_processes": 1,
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "max_length": 1024,
    "seed": 42,
    "learning_rate": 1e-6,
    "beta": 0.1,
    "use_peft": False,
    "gradient_checkpointing": True,
    "dtype": "float32",
    "bf16": True,
    "no_packing": False,
    "listwise": False,
    "reference_policy": "fixed",
}


def of_prompts(dataset: Any, codec: Codec, new_tokens: int) -> tuple[Any, estimates.Lengths]:
    """For online sampling, at two responses of full length."""
    prompts, ones = np.array([len(codec.encode(row)) for row in dataset], float), np.ones(len(dataset))
    return dataset, estimates.Lengths(
        prompts, 2 * new_tokens * ones, prompts + new_tokens, 2 * ones, np.arange(len(ones))
    )


def of_rows(
    dataset: Any, codec: Codec | None, options: argparse.Namespace, is_scored: bool = False
) -> tuple[Any, estimates.Lengths]:
    """Without the rows that TRL will drop, and pooled if groups are asked for."""
    limit, groups = options.max_length, group_callback(options) if wants_groups(options) else None
    pairs = np.array([_lengths(row, [row["chosen"], row["rejected"]], codec) for row in dataset])
    if codec and compat.drops_full_prompts():
        if not len(kept := np.flatnonzero(pairs[:, 0] < limit)):
            raise CurriError(f"Every prompt fills --max_length {limit}. Raise it.")
        if len(kept) < len(dataset):
            warn(f"TRL will drop {len(dataset) - len(kept):,} rows whose prompt fills max_length={limit}.")
        dataset, pairs = dataset.select(kept), pairs[kept]
    if codec:
        inputs.warn_of_truncation(pairs[:, 0] + pairs[:, 1:].max(1), limit)
    rows, size = list(pairs), groups.size if groups else math.inf
    if groups and not stored.is_listed(dataset):
        dataset, pools = stored.pool(dataset, groups.loss, is_scored)
        members = (np.array(pools[index].members) for index in range(len(pools)))
        rows = [np.array([pairs[some[0] // 2, 0], *pairs[some // 2, 1 + some % 2]]) for some in members]
    elif groups or (options.listwise and stored.is_listed(dataset)):
        stored.check_lists(dataset)
        rows = [np.array(_lengths(row, row["responses"], codec)) for row in dataset]
    prompts, sequences = np.array([row[0] for row in rows]), np.array([min(size, len(row) - 1) for row in rows])
    responses = [row[1:].clip(0, max(0, limit - row[0])) for row in rows]
    together, longest = (np.array([measure(each) for each in responses]) for measure in (np.mean, np.max))
    firsts = np.unique([digest(prompt) for prompt in dataset["prompt"]], return_index=True)[1]
    return dataset, estimates.Lengths(prompts, together * sequences, prompts + longest, sequences, firsts)


def _lengths(row: Row, responses: list[Text], codec: Codec | None) -> list[float]:
    """Of the prompt, and then of each response."""
    if codec is None:
        return [len(plain_text(text)) / _CHARACTERS_PER_TOKEN for text in (row["prompt"], *responses)]
    prompt, ids = codec.encode_responses(row, responses)
    return [float(len(each)) for each in (prompt, *ids)]


def timeline(options: argparse.Namespace, rows: int) -> Timeline:
    for setting in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes"):
        check_count(setting, getattr(options, setting))
    check_number("num_train_epochs", options.num_train_epochs, above=True)
    batch = options.per_device_train_batch_size * options.num_processes
    step_rows = batch * options.gradient_accumulation_steps
    rows -= rows % batch if getattr(options, "dataloader_drop_last", False) and rows >= batch else 0
    steps = options.max_steps if options.max_steps > 0 else options.num_train_epochs * math.ceil(rows / step_rows)
    check_number("the rows over all steps", steps * min(rows, step_rows), 0, 1e8)
    return Timeline(math.ceil(steps), rows, step_rows, 1)
