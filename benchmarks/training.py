"""DPO on stored responses: ours, TRL with its defaults, and TRL at its best.

At its best, TRL batches by length, precomputes the reference and pads no further than it must. Its output head sees
only the labelled positions, as it does on CUDA.
"""

import random
import tempfile
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from datasets import Dataset
from transformers.trainer_pt_utils import get_length_grouped_indices
from trl import DPOConfig, DPOTrainer

from benchmarks.workload import MAX_LENGTH, ON_GPU, STEPS, Batch, Workload, batches_of, timed, typical, warm_up
from curri_plugins import GroupCallback, PackingCallback, attach, load_preferences

_GROUPS_PER_STEP = 2


def _needed(batch: Batch) -> float:
    return sum(chosen + rejected - prompt for prompt, chosen, rejected in (row["lengths"] for row in batch))


def _padded(batch: Batch) -> float:
    return 2 * len(batch) * max(max(row["lengths"]) for row in batch)


def _answered(batch: Batch) -> float:
    return _needed(batch) - sum(row["lengths"][0] for row in batch)


def pairs(workload: Workload, side: str, epochs: int = 1, checkpoints: bool = True) -> dict[str, Any]:
    """The batches are drawn from those that length grouping makes of the whole file. The other sides shuffle them."""
    rows = workload.rows()
    random.Random(0).shuffle(rows)
    lengths = [max(row["lengths"]) for row in rows]
    rows = [rows[n] for n in get_length_grouped_indices(lengths, workload.batch, generator=torch.manual_seed(0))]
    rows = typical(batches_of(rows, workload.batch), STEPS, _needed, _padded, _answered)
    if side != "tuned":
        random.Random(0).shuffle(rows)
    dataset = Dataset.from_list(rows).remove_columns("lengths")
    settings = {"num_train_epochs": epochs, "gradient_checkpointing": checkpoints}
    return _train(workload, side, dataset, [PackingCallback()], settings) | {"work": len(rows) * epochs}


def groups(workload: Workload, side: str) -> dict[str, Any]:
    """TRL gets every pair of a group whose scores differ, so that both sides make the same comparisons."""
    warnings.simplefilter("ignore")
    tokenizer, size, lists = workload.tokenizer(), _GROUPS_PER_STEP * workload.scale, []

    def length(prompt: Any, *responses: Any) -> int:
        return max(len(tokenizer.apply_chat_template(prompt + each)["input_ids"]) for each in responses)

    for row in load_preferences(workload.data, "list", chat=True).shuffle(0):
        if len(lists) < STEPS * size and length(row["prompt"], *row["responses"]) <= MAX_LENGTH:
            lists.append({name: row[name] for name in ("prompt", "responses", "scores")})
    dataset = load_preferences(lists, "list" if side == "ours" else "all")
    settings = {"per_device_train_batch_size": size}
    if side != "ours":  # About as many steps as we take.
        settings = {"gradient_accumulation_steps": max(1, round(len(dataset) / workload.batch / STEPS))}
        lengths = [length(row["prompt"], row["chosen"], row["rejected"]) for row in dataset]
        dataset = dataset.select(sorted(range(len(dataset)), key=lengths.__getitem__, reverse=True))
    return _train(workload, side, dataset, [GroupCallback(), PackingCallback()], settings) | {"work": len(lists)}


def _train(workload: Workload, side: str, dataset: Any, callbacks: Sequence[Any], given: Any) -> dict[str, Any]:
    """Building the trainer is timed too, since that is where it tokenizes, and precomputes the reference."""
    model, reference, tokenizer = workload.model(), None if side == "tuned" else workload.model(), workload.tokenizer()
    for each in filter(None, (model, reference)):
        warm_up(each)
    tokens: list[int] = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: tokens.append(args[0].numel() * torch.is_grad_enabled())
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("trl.trainer.utils._use_triton", return_value=ON_GPU or side != "defaults"),
        mock.patch("trl.trainer.dpo_trainer.hash_module", return_value=folder),  # Once a run, as our own check is.
    ):
        settings = workload.trainer_settings(folder) | {"num_train_epochs": 1, "train_sampling_strategy": "sequential"}
        if side == "tuned":
            settings |= {"precompute_ref_log_probs": True} | ({} if ON_GPU else {"pad_to_multiple_of": None})
        args = DPOConfig(**settings | given)
        building, trainer = timed(
            lambda: DPOTrainer(model, reference, args, train_dataset=dataset, processing_class=tokenizer)
        )
        if side == "ours":
            attach(trainer, *callbacks)
        _first_batch(trainer)
        tokens.clear()
        seconds, _ = timed(trainer.train)
    return {"seconds": building + seconds, "tokens": sum(tokens), "steps": trainer.state.global_step}


def _first_batch(trainer: Any) -> None:
    """A few tokens through the loss and back: the warm-up, and for us also the one check against the stock path."""
    row = {"prompt_ids": [1] * 8, "chosen_ids": [2] * 8, "rejected_ids": [3] * 4}
    batch = trainer.data_collator([row | {"ref_chosen_logps": 0.0, "ref_rejected_logps": 0.0}])
    names = [name for name in batch if trainer.args.precompute_ref_log_probs or not name.startswith("ref_")]
    trainer.compute_loss(
        trainer.model, {name: batch[name][..., :16].to(trainer.args.device) for name in names}
    ).backward()
    trainer.model.zero_grad()
