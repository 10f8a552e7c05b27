"""The rows and steps that a run will have, worked out without a trainer."""

import argparse
import math
from dataclasses import fields
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from trl import DPOConfig, ModelConfig

from curri_plugins.base.checks import Count, Positive, check
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row, Text, plain_text
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.sampling import stored
from curri_plugins.settings import MethodSettings
from curri_plugins.training import compat
from curri_plugins.training.recipes import estimates, inputs
from curri_plugins.training.recipes.methods import group_callback
from curri_plugins.training.recipes.settings import wants_groups
from curri_plugins.training.state.timeline import Timeline

_CHARACTERS_PER_TOKEN = 4
_OF_TRL = (
    *("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps", "max_length"),
    *("seed", "learning_rate", "beta", "use_peft", "dtype"),
)
DEFAULTS = {
    **{each.name: each.default for kind in (DPOConfig, ModelConfig) for each in fields(kind) if each.name in _OF_TRL},
    **{name: getattr(MethodSettings, name) for name in ("no_packing", "listwise", "reference_policy")},
    **dict.fromkeys(("bf16", "gradient_checkpointing"), True),  # TRL's are None, which means that.
    "num_processes": 1,
}
"""Of all that a run's size depends on."""


def of_prompts(dataset: Any, chat_tokenizer: ChatTokenizer, new_tokens: int) -> tuple[Any, estimates.Lengths]:
    """For online sampling, at two responses of full length."""
    prompts, ones = np.array([len(chat_tokenizer.encode(row)) for row in dataset], float), np.ones(len(dataset))
    return dataset, estimates.Lengths(
        prompts, 2 * new_tokens * ones, prompts + new_tokens, 2 * ones, np.arange(len(ones))
    )


def of_rows(
    dataset: Any, chat_tokenizer: ChatTokenizer | None, options: argparse.Namespace, is_scored: bool = False
) -> tuple[Any, estimates.Lengths]:
    """Without the rows that TRL will drop, and pooled if groups are asked for."""
    limit, groups = options.max_length, group_callback(options) if wants_groups(options) else None
    pairs = np.array([_lengths(row, [row["chosen"], row["rejected"]], chat_tokenizer) for row in dataset])
    if chat_tokenizer and compat.drops_full_prompts():
        if not len(kept := np.flatnonzero(pairs[:, 0] < limit)):
            raise CurriError(f"Every prompt fills --max_length {limit}. Raise it.")
        if len(kept) < len(dataset):
            warn(f"TRL will drop {len(dataset) - len(kept):,} rows whose prompt fills max_length={limit}.")
        dataset, pairs = dataset.select(kept), pairs[kept]
    if chat_tokenizer:
        inputs.warn_of_truncation(pairs[:, 0] + pairs[:, 1:].max(1), limit)
    rows, size = list(pairs), groups.settings.size if groups else math.inf
    if groups and not stored.is_listed(dataset):
        dataset, pools = stored.pool(dataset, groups.loss, is_scored)
        members = (np.array(pools[index].members) for index in range(len(pools)))
        rows = [np.array([pairs[some[0] // 2, 0], *pairs[some // 2, 1 + some % 2]]) for some in members]
    elif groups or (options.listwise and stored.is_listed(dataset)):
        stored.check_lists(dataset)
        rows = [np.array(_lengths(row, row["responses"], chat_tokenizer)) for row in dataset]
    prompts, sequences = np.array([row[0] for row in rows]), np.array([min(size, len(row) - 1) for row in rows])
    responses = [row[1:].clip(0, max(0, limit - row[0])) for row in rows]
    together, longest = (np.array([measure(each) for each in responses]) for measure in (np.mean, np.max))
    firsts = np.unique([digest(prompt) for prompt in dataset["prompt"]], return_index=True)[1]
    return dataset, estimates.Lengths(prompts, together * sequences, prompts + longest, sequences, firsts)


def _lengths(row: Row, responses: list[Text], chat_tokenizer: ChatTokenizer | None) -> list[float]:
    """Of the prompt, and then of each response."""
    if chat_tokenizer is None:
        return [len(plain_text(text)) / _CHARACTERS_PER_TOKEN for text in (row["prompt"], *responses)]
    prompt, ids = chat_tokenizer.encode_responses(row, responses)
    return [float(len(each)) for each in (prompt, *ids)]


def timeline(options: argparse.Namespace, rows: int) -> Timeline:
    for setting in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes"):
        check(setting, getattr(options, setting), Count)
    check("num_train_epochs", options.num_train_epochs, Positive)
    batch = options.per_device_train_batch_size * options.num_processes
    step_rows = batch * options.gradient_accumulation_steps
    rows -= rows % batch if getattr(options, "dataloader_drop_last", False) and rows >= batch else 0
    steps = options.max_steps if options.max_steps > 0 else options.num_train_epochs * math.ceil(rows / step_rows)
    check("the rows over all steps", steps * min(rows, step_rows), Annotated[float, Field(le=1e8)])
    return Timeline(math.ceil(steps), rows, step_rows, 1)
