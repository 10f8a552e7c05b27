"""The defaults of `curri train` that depend on TRL's settings, on the data, or on a checkpoint.

No function here changes the options that it is given.
"""

import argparse
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, ranks
from curri_plugins.base.seeds import digest
from curri_plugins.judges.answers.choosing import as_answer_judge
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.recipes.settings import asks_for_groups, given, wants_groups, with_options
from curri_plugins.training.features.auto import column_against_groups, setting_against_groups

# A small dataset is repeated until the model has seen about this many prompts: offline, and with online sampling.
_PROMPTS_TO_SEE = 1600
_PROMPTS_TO_SAMPLE = 4800
# Upper bound on the default number of epochs.
_MAX_EPOCHS = 8


def trl_defaults(options: argparse.Namespace) -> dict[str, Any]:
    """Return the defaults that we change in TRL's config: one epoch instead of three.

    A run with a judge or a picker keeps TRL's three epochs, since each may be a round of sampling.
    """
    return {} if given(options, "judge", "picker") else {"num_train_epochs": 1.0}


def epochs_with_target(options: argparse.Namespace, dataset: Any) -> float | None:
    """Return the default number of epochs for a run with a KL target, or None unless it trains on offline groups.

    A small dataset gets several epochs, because a few large steps would reach the target in a noisy direction.
    """
    if "judge" in options or not (wants_groups(options) and isinstance(dataset, Dataset)):
        return None
    prompts = set[str]()
    for row in dataset:
        prompts.add(digest(row["prompt"] if "prompt" in row else split_off_prompt(row)["prompt"]))
        if len(prompts) == _PROMPTS_TO_SEE:
            break
    return float(min(round(_PROMPTS_TO_SEE / len(prompts)), _MAX_EPOCHS))


def epochs_of_sampling(options: argparse.Namespace, dataset: Any) -> float | None:
    """Return the default number of epochs for a run that samples at every step, or None for any other run."""
    if "judge" not in options or getattr(options, "resample_every", "step") != "step":
        return None
    return float(min(max(round(_PROMPTS_TO_SAMPLE / len(dataset)), 1), _MAX_EPOCHS))


def fit_to_settings(options: argparse.Namespace, args: Any) -> argparse.Namespace:
    """Fall back from the default groups to pairs if a TRL setting requires it, so that any `trl dpo` config runs."""
    return _without_default_groups(options, setting_against_groups(args))


def fit_to_data(options: argparse.Namespace, dataset: Any) -> argparse.Namespace:
    """Fall back from the default groups to pairs if a column of the dataset requires it."""
    return _without_default_groups(options, column_against_groups(dataset))


def inherit(options: argparse.Namespace, stored: files.Record) -> argparse.Namespace:
    """Return `options` with the checkpoint's value for each method that the user did not set.

    The checkpoint may come from a release that had different defaults.
    """
    settings = stored.get("settings") or {}
    groups: files.Record = settings.get("groups") or {}
    policy = settings.get("reference_policy")
    sampling: files.Record = settings.get("online") or {}
    is_listwise = getattr(options, "listwise", False)  # `--listwise` sets up its own groups.
    inherited = {
        "groups": bool(groups) and not is_listwise,
        "group_size": groups["size"] if groups and getattr(options, "groups", True) and not is_listwise else None,
        "curriculum": True if settings.get("curriculum") else None,
        "reference_policy": policy["name"] if policy else None,
        "target_kl": settings.get("target_kl"),
        "judge": sampling["judge"] if as_answer_judge(sampling.get("judge")) else None,
        "test_size": stored["command"]["test_size"] if stored else 0,
    }
    missing = {name: value for name, value in inherited.items() if name not in options and value is not None}
    return with_options(options, **missing)


def _without_default_groups(options: argparse.Namespace, obstacle: str | None) -> argparse.Namespace:
    """Turn groups off with a warning if there is an `obstacle`, unless the user explicitly asked for groups."""
    if obstacle and wants_groups(options) and not asks_for_groups(options):
        ranks.warn(f"Groups: turned off, because of {obstacle}. The run trains on pairs.")
        return with_options(options, groups=False)
    return options
