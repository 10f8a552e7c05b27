"""`curri train`: TRL's DPO script with our readers and callbacks, and the summary that it prints."""

import argparse
import os
import shlex
from collections.abc import Sized
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.intervals import MIN_PROMPTS, wilson_interval
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.data import prompt_index
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.evaluation.report.verdict import describe_health
from curri_plugins.models.chat_template import explaining_refusals
from curri_plugins.recipes import builder, config, defaults, inputs
from curri_plugins.recipes.config import launch
from curri_plugins.recipes.methods import build_callbacks, health_callbacks
from curri_plugins.training import compat
from curri_plugins.training.callbacks.command import CommandCallback
from curri_plugins.training.callbacks.target import DefaultTargetKLCallback
from curri_plugins.training.state import checkpoint
from curri_plugins.training.state.lock import RunLock

_MANY_ROWS, _MAX_PROCESSES = 5000, 8
"""From so many rows, TRL tokenizes faster on several processes."""


def train_command(options: argparse.Namespace) -> tuple[Any, str] | None:
    settings = config.read_config(options)
    config.take_ours(options, settings)
    parser, launcher = config.parser_for(defaults.trl_defaults(options) | settings, options.others)
    if launcher:
        launch(launcher, options.argv)
        return None
    if settings.get("fsdp") is True and (reason := _why_not_fsdp(options, settings)):
        ranks.warn(f"fsdp is turned off: {reason}.")
        parser.set_defaults(fsdp=None, fsdp_config=None)
    try:
        recipe = config.Recipe.parse(parser, options)
        script, args = recipe.script, recipe.args
        if resumed := _choose_checkpoint(recipe):
            _inherit(recipe, settings, resumed)
        with explaining_refusals():
            trainer = _build_trainer(recipe, settings, resumed)
    except (ValueError, ImportError) as error:
        raise CurriError(str(error)) from error
    output = trainer.train(resume_from_checkpoint=str(resumed) if resumed else False)
    trainer.save_model(args.output_dir)
    ranks.gather(None)  # One process writes the model, and whatever any of them does next may read it.
    if trainer.eval_dataset is not None and (args.load_best_model_at_end or not _was_just_evaluated(trainer.state)):
        trainer.evaluate()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=script.dataset_name)
    ours = {name: value for log in trainer.state.log_history for name, value in log.items() if "curri/" in name}
    result = {"output_dir": args.output_dir, "steps": output.global_step, "metrics": output.metrics | ours}
    summary = summarise(trainer, options)
    return result | {"summary": summary}, "\n".join(["", *summary])


def _was_just_evaluated(state: Any) -> bool:
    return any("eval_loss" in log and log["step"] == state.global_step for log in state.log_history)


def _why_not_fsdp(options: argparse.Namespace, settings: dict[str, Any]) -> str | None:
    """So that a recipe for eight GPUs also runs in other ways."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return "one process has nothing to shard"
    has_flag = any(flag.partition("=")[0] == "--deepspeed" for flag in options.others)
    uses_deepspeed = has_flag or settings.get("deepspeed") or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    return "DeepSpeed shards this run" if uses_deepspeed else None


def _choose_checkpoint(recipe: config.Recipe) -> Path | None:
    """The one to resume from. Better to be refused the folder now than after loading the model."""
    args = recipe.args
    wanted = checkpoint.named_in(args)
    identity.check_is_not_overwritten(Path(args.output_dir), recipe.model.model_name_or_path, is_fresh=not wanted)
    if (folder := Path(args.output_dir, files.RUN_FOLDER)).exists():
        ranks.on_main(lambda: RunLock(folder).release())
    return checkpoint.choose(wanted, args) if wanted else None


def _inherit(recipe: config.Recipe, settings: dict[str, Any], resumed: Path) -> None:
    wants_rate = "target_kl" not in recipe.options and _is_given("learning_rate", recipe.options, settings)
    defaults.inherit(recipe.options, resumed)
    if wants_rate:  # It takes the place of the checkpoint's KL target, if there was one.
        vars(recipe.options).pop("target_kl", None)
    elif not _is_given("learning_rate", recipe.options, settings):
        recipe.args.learning_rate = (checkpoint.load(resumed) or {}).get("learning_rate") or recipe.args.learning_rate
    if not _is_given("num_train_epochs", recipe.options, settings):
        stored = checkpoint.trainer_state(resumed) | (checkpoint.load(resumed) or {})  # The trainer's is rounded up.
        recipe.args.num_train_epochs = stored["num_train_epochs"]


def _is_given(name: str, options: argparse.Namespace, settings: dict[str, Any]) -> bool:
    """Of TRL's settings."""
    return name in (*settings, *(flag.partition("=")[0].lstrip("-").replace("-", "_") for flag in options.others))


def _build_trainer(recipe: config.Recipe, settings: dict[str, Any], resumed: Path | None) -> Any:
    options, args, is_fresh = recipe.options, recipe.args, resumed is None
    training, test, is_held_out = _read_splits(recipe)
    inputs.warn_of_leaks(training, test)
    defaults.give_way_to_data(options, training)
    callbacks = [*build_callbacks(options, args), *health_callbacks(options)]
    has_rate = _is_given("learning_rate", options, settings)
    if lacks_rate := is_fresh and not ("target_kl" in options or has_rate):
        callbacks.append(DefaultTargetKLCallback())
    has_target = lacks_rate or "target_kl" in options
    if is_fresh and has_target and not _is_given("num_train_epochs", options, settings):
        args.num_train_epochs = defaults.epochs_with_target(options, training) or args.num_train_epochs
    chooses_otherwise = getattr(options, "keep_last", False) or args.load_best_model_at_end
    can_choose = has_target if is_fresh else bool((checkpoint.load(resumed) or {}).get("best_weights"))
    keeps_best = can_choose and isinstance(test, Dataset) and not chooses_otherwise
    own: dict[str, Any] = {"keeps_best": keeps_best, "keeps_stored_rate": not has_rate}
    # `curri evaluate` reads these rows by default, and tells by them which prompts chose the weights.
    if is_held_out or (keeps_best and not IMAGE_COLUMNS & set(test.column_names)):
        own["held_out"] = test.remove_columns(["chosen", "rejected"]) if "judge" in options else test
        own["test_size"] = getattr(options, "test_size", None)
    callbacks.append(CommandCallback(**own))
    if "judge" in options and test is not None:
        args.eval_on_start = is_fresh  # A reward means little without the starting model's.
    if args.dataset_num_proc is None and isinstance(training, Sized) and len(training) >= _MANY_ROWS:
        args.dataset_num_proc = min(os.cpu_count() or 1, _MAX_PROCESSES)
    trainer = builder.build_trainer(recipe, training, test, callbacks)
    if is_held_out and not len(trainer.eval_dataset):
        raise CurriError(f"Every held-out prompt fills max_length={args.max_length}. Raise it.")

    def keeping_all_rows(stock: Any, *arguments: Any) -> Any:
        with compat.replaced(args, dataloader_drop_last=False):
            return stock(*arguments)

    compat.wrap(trainer, "get_eval_dataloader", keeping_all_rows)
    return trainer


def _read_splits(recipe: config.Recipe) -> tuple[Any, Any, bool]:
    """The rows to train on, those to evaluate on, and whether these were taken out of those."""
    options, script, args = recipe.options, recipe.script, recipe.args
    options.has_max_steps = args.max_steps > 0  # Without it, the trainer takes no stream.
    training = builder.read_split(recipe, script.dataset_train_split)
    has_no_test_split = inputs.has_no_test_split(script.dataset_name, args.eval_strategy)
    if getattr(options, "test_size", 0) or has_no_test_split:
        training, test = inputs.hold_out(training, options, args.seed if args.data_seed is None else args.data_seed)
        if test is not None:
            ranks.notify(
                f"Holding out {len(test):,} rows, in {Path(args.output_dir, files.RUN_FOLDER, files.HELD_OUT)}."
            )
            return training, test, True
    if args.eval_strategy == "no":
        return training, None, False
    if has_no_test_split:
        raise CurriError("One file has no test split for --eval_strategy. Hold some of it out with --test_size.")
    return training, builder.read_split(recipe, script.dataset_test_split), False


def summarise(trainer: Any, options: argparse.Namespace) -> list[str]:
    """Every process calls this."""
    folder = Path(trainer.args.output_dir)

    def lines() -> list[str]:
        run = read_run(folder, "")
        spare = ", and needs none of the checkpoints there" if any(folder.glob("checkpoint-*")) else ""
        return [
            f"Trained on {_describe_data(trainer.train_dataset, run)}, for {trainer.state.global_step:,} steps.",
            describe_health(run),
            _describe_held_out(trainer.eval_dataset, run),
            f"The model is in {folder}{spare}. Next: {shlex.join(_next_command(folder, options))}",
        ]

    return ranks.on_main(lines)


def _describe_data(dataset: Any, run: RunFiles) -> str:
    if not isinstance(dataset, Dataset):
        return "a stream"
    prompts, groups = f"{prompt_index.count(dataset):,} prompts", run.settings["groups"]
    if run.settings["online"]:
        rounds, sampled = len(run.of_kind("round")), run.settings.get("sampled_prompts")
        prompts = f"some of {prompts}" if sampled is None else f"{sampled:,} prompts"
        return f"responses that were sampled and judged for {prompts}, in {rounds:,} round{'' if rounds == 1 else 's'}"
    if "scores" in dataset.column_names and (groups or run.settings["offline"] or run.settings["labels"]):
        return f"{prompts} with {sum(map(len, dataset['scores'])):,} scored responses"
    return f"{prompts} with {len(dataset):,} pairs" + (", as groups" if groups else "")


def _describe_held_out(dataset: Any, run: RunFiles) -> str:
    if dataset is None or not run.series("eval_loss")[0]:
        return "Nothing was held out, so there is no result on new prompts. --test_size 0.1 would give one."
    prompts = prompt_index.count(dataset) if isinstance(dataset, Dataset) else None
    held_out = f"{prompts:,} held-out prompts" if prompts else "the held-out prompts"
    chosen = run.step_chosen_on_held_out
    if chosen is None:
        return f"On {held_out}, {_describe_result(run, run.step, prompts)}"
    if not chosen:
        return (
            f"On {held_out}, no epoch was detectably better than the initial model. At the last step, "
            f"{_describe_result(run, run.step, prompts)} To keep the last weights anyway, pass --keep_last."
        )
    epoch = next(log["epoch"] for log in run.logs if log["step"] == chosen and "eval_loss" in log)
    return (
        f"Kept the weights of step {chosen:,} (epoch {epoch:.3g}), which did best on {held_out}. On those, "
        f"{_describe_result(run, chosen, prompts)} The figure is optimistic, since these prompts chose the weights."
    )


def _describe_result(run: RunFiles, step: int, prompts: int | None) -> str:
    """Return the end of a sentence about the evaluation at `step`, and what can be concluded from it."""

    def at(metric: str, when: int = step) -> float | None:
        return dict(zip(*run.series(f"eval_{metric}"), strict=True)).get(when)

    if (reward := at("curri/reward")) is not None:
        if (start := at("curri/reward", 0)) is None:
            return f"the mean reward is {reward:.3g}."
        no_gain = " That is no gain." if reward <= start else ""
        return f"the mean reward is {reward:.3g}, and was {start:.3g} at the start.{no_gain}"
    if (accuracy := at("rewards/accuracies")) is None:
        return "every prompt's scores are tied."
    if at("rewards/margins") == 0:
        return "it ranks every pair just as the starting model does."
    found = f"its preference accuracy is {accuracy:.0%}"
    if not prompts or prompts < MIN_PROMPTS:
        return f"{found}, where chance is 50%." + (" That is too few prompts for a verdict." if prompts else "")
    low, high = wilson_interval(accuracy, prompts)
    no_gain = " That is no detectable gain." if low <= 0.5 else ""
    return f"{found} ({low:.0%} to {high:.0%}), where chance is 50%.{no_gain}"


def _next_command(folder: Path, options: argparse.Namespace) -> list[str]:
    if not (folder / files.RUN_FOLDER / files.HELD_OUT).exists() or not any(folder.glob("*config.json")):
        return ["curri", "report", str(folder)]
    judge = getattr(options, "judge", None)
    return ["curri", "evaluate", str(folder), *(["--judge", judge] if isinstance(judge, str) else [])]
