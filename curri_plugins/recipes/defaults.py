"""The recommended recipe, where the user has said nothing: what it gives way to, and what a checkpoint overrules."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.recipes.settings import asks_for_groups, given, wants_groups
from curri_plugins.training import compat
from curri_plugins.training.state import checkpoint

_PROMPTS_SEEN, _MOST_EPOCHS = 1600, 8
_FOR_GROUPS = {
    "ld_alpha": None,
    "use_weighting": False,
    "f_divergence_type": "reverse_kl",
    "precompute_ref_log_probs": False,
    "train_sampling_strategy": "random",
}


def trl_defaults(options: argparse.Namespace) -> dict[str, Any]:
    """One epoch. A run that draws its pairs keeps TRL's three, since they are its rounds."""
    return {} if given(options, "judge", "picker") else {"num_train_epochs": 1.0}


def epochs_with_target(options: argparse.Namespace, dataset: Any) -> float | None:
    """A small file of groups gets several, since a few steps go the distance in a poor direction."""
    if "judge" in options or not (wants_groups(options) and isinstance(dataset, Dataset)):
        return None
    prompts = set[str]()
    for row in dataset:
        prompts.add(digest((row if "prompt" in row else split_off_prompt(row))["prompt"]))
        if len(prompts) == _PROMPTS_SEEN:
            break
    return float(min(round(_PROMPTS_SEEN / len(prompts)), _MOST_EPOCHS))


def give_way_to_settings(options: argparse.Namespace, args: Any) -> None:
    """Groups that nobody asked for yield to a setting that is defined for pairs, so that any `trl dpo` config runs."""
    conflicts = [name for name, value in _FOR_GROUPS.items() if getattr(args, name, value) != value]
    losses = [args.loss_type] if isinstance(args.loss_type, str) else args.loss_type or ["sigmoid"]
    if [kind for kind in losses if kind != "sft"] != ["sigmoid"]:
        conflicts.append("loss_type")
    if compat.uses_liger_loss(args):
        conflicts.append("use_liger_kernel")
    if getattr(args.accelerator_config, "dispatch_batches", None):
        conflicts.append("dispatch_batches")
    _give_way(options, conflicts)


def give_way_to_data(options: argparse.Namespace, dataset: Any) -> None:
    unfit = {*IMAGE_COLUMNS, *compat.REFERENCE_COLUMNS}
    _give_way(options, [f"the column {name}" for name in next(iter(dataset), {}) if name in unfit])


def inherit(options: argparse.Namespace, resumed: Path) -> None:
    """What the user has not named is as in the checkpoint, whose release may have had other defaults."""
    state = checkpoint.load(resumed) or {}
    settings = state.get("settings") or {}
    groups, policy = settings.get("groups"), settings.get("reference_policy")
    found: Mapping[str, Any] = {
        "groups": bool(groups),
        "group_size": groups["size"] if groups and getattr(options, "groups", True) else None,
        "curriculum": True if settings.get("curriculum") else None,
        "reference_policy": policy and policy["name"],
        "target_kl": settings.get("target_kl"),
        "test_size": state.get("test_size", 0),
    }
    vars(options).update({name: value for name, value in found.items() if name not in options and value is not None})


def _give_way(options: argparse.Namespace, conflicts: list[str]) -> None:
    if conflicts and wants_groups(options) and not asks_for_groups(options):
        ranks.warn(f"Groups: turned off, because of {conflicts[0]}. The run trains on pairs.")
        options.groups = False
