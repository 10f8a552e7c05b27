"""The lines with which `curri train` ends."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins.base import files, ranks
from curri_plugins.base.intervals import wilson_interval
from curri_plugins.data.prompt_index import hashes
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
    prompts, groups = f"{_count_prompts(dataset):,} prompts", run.settings["groups"]
    if run.settings["online"]:
        rounds = len(run.of_kind("round"))
        return f"responses that were sampled and judged for {prompts}, in {rounds:,} round{'' if rounds == 1 else 's'}"
    if "scores" in dataset.column_names and (groups or run.settings["offline"] or run.settings["labels"]):
        return f"{prompts} with {sum(map(len, dataset['scores'])):,} scored responses"
    return f"{prompts} with {len(dataset):,} pairs" + (", as groups" if groups else "")


def _describe_held_out(dataset: Any, run: RunFiles) -> str:
    accuracies, rewards = run.series("eval_rewards/accuracies")[1], run.series("eval_curri/reward")
    if dataset is None or not (accuracies or rewards[0]):
        return "Nothing was held out, so there is no result on new prompts. --test_size 0.1 would give one."
    prompts = _count_prompts(dataset) if isinstance(dataset, Dataset) else None
    where = f"On {prompts:,} held-out prompts" if prompts else "On the held-out prompts"
    if rewards[0]:
        start = f", and was {rewards[1][0]:.3g} at the start" if rewards[0][0] == 0 else ""
        return f"{where}, the mean reward is {rewards[1][-1]:.3g}{start}."
    if run.series("eval_rewards/margins")[1][-1:] == [0]:
        return f"{where}, it ranks every pair just as the starting model does."
    interval = " ({:.0%} to {:.0%})".format(*wilson_interval(accuracies[-1], prompts)) if prompts else ""
    return f"{where}, its preference accuracy is {accuracies[-1]:.0%}{interval}, where chance is 50%."


def _next_command(folder: Path, options: argparse.Namespace) -> list[str]:
    if not (folder / files.RUN_FOLDER / files.HELD_OUT).exists() or not any(folder.glob("*config.json")):
        return ["curri", "report", str(folder)]
    judge = getattr(options, "judge", None)
    return ["curri", "evaluate", str(folder), *(["--judge", judge] if isinstance(judge, str) else [])]


def _count_prompts(dataset: Dataset) -> int:
    return len(set(hashes(dataset["prompt"]).tolist())) if "prompt" in dataset.column_names else len(dataset)
