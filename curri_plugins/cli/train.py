"""`curri train`: TRL's DPO script with our readers and callbacks, and the summary that it prints."""

import argparse
import os
import shlex
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.intervals import MIN_PROMPTS, wilson_interval
from curri_plugins.base.reward_text import OPTIMISTIC, describe_result
from curri_plugins.base.text import counted
from curri_plugins.cli.progress import use_progress_bar
from curri_plugins.data import prompt_index
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.evaluation.report.verdict import describe_health
from curri_plugins.judges.answers.choosing import ANSWER_JUDGES
from curri_plugins.models.chat_template import explaining_template_errors
from curri_plugins.recipes import builder, config, defaults
from curri_plugins.recipes.settle import settle
from curri_plugins.training import checkpoint, compat
from curri_plugins.training.log import RunLock


def train_command(options: argparse.Namespace) -> tuple[Any, str] | None:
    """Run `curri train`. Return its result and its summary, or None if it launched other processes to train."""
    settings = config.read_config(options)
    config.take_ours(options, settings)
    parser, launcher = config.parser_for(defaults.trl_defaults(options) | settings, options.others)
    if launcher:
        config.launch(launcher, options.argv)
        return None
    if settings.get("fsdp") is True and (reason := _why_not_fsdp(options, settings)):
        ranks.warn(f"fsdp is turned off: {reason}.")
        parser.set_defaults(fsdp=None, fsdp_config=None)
    try:
        recipe = config.Recipe.parse(parser, options)
        resumed = _choose_checkpoint(recipe)
        with explaining_template_errors():
            trainer = _build_trainer(recipe, settings, resumed)
    except (ValueError, ImportError) as error:
        raise CurriError(str(error)) from error
    args = recipe.args
    output = trainer.train(resume_from_checkpoint=str(resumed) if resumed else False)
    trainer.save_model(args.output_dir)
    ranks.gather(None)  # Wait until the model is saved, since any process may read it next.
    if _needs_evaluation(trainer):
        trainer.evaluate()
    if args.push_to_hub:
        trainer.push_to_hub(dataset_name=recipe.script.dataset_name)
    ours = {name: value for log in trainer.state.log_history for name, value in log.items() if "curri/" in name}
    result = {"output_dir": args.output_dir, "steps": output.global_step, "metrics": output.metrics | ours}
    result |= ranks.on_main(lambda: _summarise(trainer, options))
    return result, "\n".join(["", *result["summary"]])


def _needs_evaluation(trainer: Any) -> bool:
    """Return whether the summary lacks an evaluation of the final weights."""
    if trainer.eval_dataset is None:
        return False
    state = trainer.state
    if trainer.args.load_best_model_at_end:  # With a judge, the run has already measured the restored weights.
        return not any("eval_curri/reward" in log for log in state.log_history)
    return not any("eval_loss" in log and log["step"] == state.global_step for log in state.log_history)


def _why_not_fsdp(options: argparse.Namespace, settings: dict[str, Any]) -> str | None:
    """Return why FSDP cannot be used, or None. This lets an FSDP recipe also run on one GPU or with DeepSpeed."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return "one process has nothing to shard"
    has_flag = any(flag.partition("=")[0] == "--deepspeed" for flag in options.others)
    uses_deepspeed = has_flag or settings.get("deepspeed") or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"
    return "DeepSpeed shards this run" if uses_deepspeed else None


def _choose_checkpoint(recipe: config.Recipe) -> Path | None:
    """Return the checkpoint to resume from, if any. An unusable `output_dir` raises an error before the model loads."""
    args = recipe.args
    wanted = checkpoint.named_in(args)
    identity.check_is_not_overwritten(Path(args.output_dir), recipe.model.model_name_or_path, is_fresh=not wanted)
    if (folder := Path(args.output_dir, files.RUN_FOLDER)).exists():
        ranks.on_main(lambda: RunLock(folder).release())
    return checkpoint.choose(wanted, args) if wanted else None


def _build_trainer(recipe: config.Recipe, settings: dict[str, Any], resumed: Path | None) -> Any:
    args = recipe.args
    flags = (flag.partition("=")[0].lstrip("-").replace("-", "_") for flag in recipe.options.others)
    run = settle(recipe, named={*settings, *flags}, resumed=resumed)
    for name, value in run.trl_settings.items():
        setattr(args, name, value)
    trainer = builder.build_trainer(recipe, run.training, run.evaluation, run.callbacks)
    use_progress_bar(trainer)
    if run.is_held_out and not len(trainer.eval_dataset):
        raise CurriError(f"Every held-out prompt fills max_length={args.max_length}. Raise it.")

    def keeping_all_rows(stock: compat.Method, *arguments: Any) -> Any:
        """Build the evaluation loader without `dataloader_drop_last`, so that every row is evaluated."""
        with compat.replaced(args, dataloader_drop_last=False):
            return stock(*arguments)

    compat.wrap(trainer, "get_eval_dataloader", keeping_all_rows)
    return trainer


def _summarise(trainer: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Return the `summary` that is printed after training, and the `held_out_reward` if the run measured it."""
    folder = Path(trainer.args.output_dir)
    run = read_run(folder, "")
    spare = ", and its checkpoints can be deleted" if any(folder.glob("checkpoint-*")) else ""
    summary = [
        f"Trained on {_describe_data(trainer.train_dataset, run)}, for {trainer.state.global_step:,} steps.",
        describe_health(run),
        _describe_held_out_reward(run) if run.held_out_reward else _describe_held_out(trainer.eval_dataset, run),
        f"The model is in {folder}{spare}. Next: {shlex.join(_next_command(folder, run, options))}",
    ]
    figures = {name: value for name, value in run.held_out_reward.items() if name != "by_prompt"}
    return {"held_out_reward": figures or None, "summary": summary}


def _describe_data(dataset: Any, run: RunFiles) -> str:
    if not isinstance(dataset, Dataset):
        return "a stream"
    prompts = f"{prompt_index.count(dataset):,} prompts"
    groups = run.settings["groups"]
    if run.settings["online"]:
        rounds = len(run.of_kind("round"))
        sampled = run.settings.get("sampled_prompts")
        prompts = f"some of {prompts}" if sampled is None else f"{sampled:,} prompts"
        in_rounds = f", in {counted(rounds, 'round')}"
        is_every_step = run.settings["online"]["resample_every"] == "step"
        return f"responses that were sampled and judged for {prompts}{'' if is_every_step else in_rounds}"
    if "scores" in dataset.column_names and (groups or run.settings["offline"] or run.settings["labels"]):
        return f"{prompts} with {sum(map(len, dataset['scores'])):,} scored responses"
    return f"{prompts} with {len(dataset):,} pairs" + (", as groups" if groups else "")


def _describe_held_out_reward(run: RunFiles) -> str:
    """Describe the held-out reward before and after training, and which step's weights were kept."""
    result = describe_result(run.held_out_reward)
    chosen = run.step_chosen_on_held_out
    if chosen is None:
        return result
    if not chosen:
        return (
            "No epoch was detectably better than the initial model. At the last step, "
            f"{_describe_result(run, run.step, None)} To keep the last weights anyway, pass --keep_last.\n{result}"
        )
    return f"Kept the weights of {_describe_step(run, chosen)}, the best epoch on the held-out prompts.\n{result}"


def _describe_step(run: RunFiles, step: int) -> str:
    epoch = next(log["epoch"] for log in run.logs if log["step"] == step and "eval_loss" in log)
    return f"step {step:,} (epoch {epoch:.3g})"


def _describe_held_out(dataset: Any, run: RunFiles) -> str:
    """Describe the result on the held-out prompts, and which step's weights were kept."""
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
    return (
        f"Kept the weights of {_describe_step(run, chosen)}, the best epoch on {held_out}. On those, "
        f"{_describe_result(run, chosen, prompts)} The figure is {OPTIMISTIC}."
    )


def _describe_result(run: RunFiles, step: int, prompts: int | None) -> str:
    """Describe the evaluation at `step` and what can be concluded from it. The text continues the caller's sentence."""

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
        return "it ranks every pair just as the initial model does."
    found = f"its preference accuracy is {accuracy:.0%}"
    if not prompts or prompts < MIN_PROMPTS:
        return f"{found}, where chance is 50%." + (" That is too few prompts for a verdict." if prompts else "")
    low, high = wilson_interval(accuracy, prompts)
    no_gain = " That is no detectable gain." if low <= 0.5 else ""
    return f"{found} ({low:.0%} to {high:.0%}), where chance is 50%.{no_gain}"


def _next_command(folder: Path, run: RunFiles, options: argparse.Namespace) -> list[str]:
    """Return the command to suggest next: `curri evaluate` if a model and held-out rows were saved, or the report."""
    if not (folder / files.RUN_FOLDER / files.HELD_OUT).exists() or not any(folder.glob("*config.json")):
        return ["curri", "report", str(folder)]
    command = ["curri", "evaluate", str(folder)]
    online = run.settings["online"]
    if not online or online["judge"]["name"] in ANSWER_JUDGES:
        return command
    judge = getattr(options, "judge", None)
    return [*command, "--judge", judge] if isinstance(judge, str) else command
