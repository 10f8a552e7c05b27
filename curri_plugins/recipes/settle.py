"""Prepares a run of `curri train`: reads the data, and chooses every setting that the user did not give."""

import argparse
import os
from collections.abc import Collection, Mapping, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins import migrations
from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.data import prompt_index
from curri_plugins.recipes import answers, builder, defaults, inputs
from curri_plugins.recipes.config import Recipe
from curri_plugins.recipes.methods import build_callbacks, health_callbacks
from curri_plugins.recipes.settings import with_options
from curri_plugins.training import checkpoint
from curri_plugins.training.config import CommandConfig
from curri_plugins.training.features.held_out import CommandCallback

# The number of rows from which TRL tokenizes faster with several processes.
_MANY_ROWS = 5000
# Upper bound on the default `dataset_num_proc`.
_MAX_PROCESSES = 8


@dataclass(frozen=True)
class SettledRun:
    """The datasets, callbacks and settings from which `curri train` builds its trainer.

    Attributes:
        training: The rows to train on.
        evaluation: The rows to evaluate on, if any.
        is_held_out: Whether the evaluation rows were split off from the training data.
        callbacks: Our callbacks.
        trl_settings: The values to change in TRL's config.
    """

    training: Any
    evaluation: Any
    is_held_out: bool
    callbacks: list[Any]
    trl_settings: Mapping[str, Any]


def settle(recipe: Recipe, named: Collection[str], resumed: Path | None) -> SettledRun:
    """Read the data, and choose the callbacks, the number of epochs and the evaluation data of a run.

    Args:
        recipe: The user's settings. They are not changed.
        named: The names of TRL's settings that the user has given.
        resumed: The checkpoint that the run resumes from, if any.
    """
    args = recipe.args
    stored = checkpoint.load(resumed) or {}
    has_rate = "learning_rate" in named
    # The trainer accepts a streaming dataset only if `max_steps` is set.
    options = with_options(recipe.options, has_max_steps=args.max_steps > 0)
    trl_settings: dict[str, Any] = {}
    if resumed:
        options = defaults.inherit(options, stored)
        if has_rate and "target_kl" not in recipe.options:  # A learning rate replaces the checkpoint's KL target.
            vars(options).pop("target_kl", None)
        trl_settings = _inherited_trl_settings(resumed, stored, named)

    completed, dataset = answers.read_training_split(replace(recipe, options=options), resumed)
    options = completed.options
    training, evaluation, split = _split(completed, dataset, resumed, stored)
    inputs.warn_of_leaks(training, evaluation)
    options = defaults.fit_to_data(options, training)

    default_target = not resumed and not has_rate
    has_target = default_target or "target_kl" in options
    if not resumed and "num_train_epochs" not in named:
        epochs = defaults.epochs_with_target(options, training) if has_target else None
        if epochs := epochs or defaults.epochs_of_sampling(options, training):
            trl_settings["num_train_epochs"] = epochs
        elif "judge" in options:  # Also if the judge was chosen after TRL's settings were parsed.
            trl_settings["num_train_epochs"] = type(args).num_train_epochs
    if "judge" in options and evaluation is not None:
        trl_settings["eval_on_start"] = not resumed  # The initial model's reward is the baseline for later ones.
    if args.dataset_num_proc is None and isinstance(training, Sized) and len(training) >= _MANY_ROWS:
        trl_settings["dataset_num_proc"] = min(os.cpu_count() or 1, _MAX_PROCESSES)

    can_choose_weights = bool(stored.get("best_weights")) if resumed else has_target
    chooses_otherwise = getattr(options, "keep_last", False) or args.load_best_model_at_end
    keeps_best = can_choose_weights and isinstance(evaluation, Dataset) and not chooses_otherwise
    held_out = None
    # `curri evaluate` uses these rows by default, and needs to know which prompts were used to select the best weights.
    if split is not None or (keeps_best and not IMAGE_COLUMNS & set(evaluation.column_names)):
        held_out = evaluation.remove_columns(["chosen", "rejected"]) if "judge" in options else evaluation
    command = CommandConfig(held_out, split, getattr(options, "test_size", None), keeps_best, not has_rate)
    methods = build_callbacks(options, args, default_target, keeps_loss="loss_type" in named)
    callbacks = [*methods, *health_callbacks(options), CommandCallback(command)]
    return SettledRun(training, evaluation, split is not None, callbacks, trl_settings)


def _inherited_trl_settings(resumed: Path, stored: files.Record, named: Collection[str]) -> dict[str, Any]:
    """Return the checkpoint's learning rate and number of epochs, except where the user has set them."""
    # The trainer's state has the number of epochs rounded up, so prefer the value that we stored.
    epochs = stored["command"]["num_train_epochs"] if stored else None
    inherited = {
        "learning_rate": stored.get("learning_rate"),
        "num_train_epochs": epochs or checkpoint.trainer_state(resumed)["num_train_epochs"],
    }
    return {name: value for name, value in inherited.items() if value and name not in named}


def _split(
    recipe: Recipe, training: Any, resumed: Path | None, stored: files.Record
) -> tuple[Any, Any, list[str] | None]:
    """Hold out some of the `training` data, or else read the evaluation split.

    Returns:
        The training rows, the evaluation rows or None, and the hashes of the held-out prompts. The hashes are None
        unless the evaluation rows were split off from the training data.
    """
    options = recipe.options
    script = recipe.script
    args = recipe.args
    has_no_test_split = inputs.has_no_test_split(script.dataset_name, args.eval_strategy)
    if getattr(options, "test_size", 0) or has_no_test_split:
        seed = args.seed if args.data_seed is None else args.data_seed
        earlier = _earlier_split(options, resumed, stored) if resumed and stored else ()
        training, held_out, split = inputs.hold_out(training, options, seed, earlier)
        if held_out is not None:
            path = Path(args.output_dir, files.RUN_FOLDER, files.HELD_OUT)
            ranks.notify(f"Holding out {prompt_index.count(held_out):,} prompts for evaluation. They go to {path}.")
            return training, held_out, split
    if args.eval_strategy == "no":
        return training, None, None
    if has_no_test_split:
        raise CurriError("One file has no test split for --eval_strategy. Hold some of it out with --test_size.")
    return training, builder.read_split(recipe, script.dataset_test_split), None


def _earlier_split(options: argparse.Namespace, resumed: Path, stored: files.Record) -> Collection[str]:
    """Return the hashes of the prompts that the checkpoint's run held out. The result is empty if they are unknown."""
    if migrations.predates_current_reader(stored):
        return inputs.opening_digests(migrations.held_out_prompts(resumed))
    command = stored["command"]
    # A different --test_size splits the data again. Resuming then raises an error, because the training rows differ.
    is_same_size = getattr(options, "test_size", None) == command["test_size"]
    return command["split"] if is_same_size and command["split"] else ()
