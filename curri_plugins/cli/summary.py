"""The lines with which `curri train` ends."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, ranks
from curri_plugins.base.intervals import MIN_PROMPTS, wilson_interval
from curri_plugins.data import prompt_index
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.evaluation.report.verdict import describe_health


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
