"""Writes the HTML report of one or several runs, and of a comparison."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter

from curri_plugins.base import files, rendering, reward_text
from curri_plugins.base.errors import CurriError
from curri_plugins.evaluation.report import charts
from curri_plugins.evaluation.report.figures import (
    METRICS,
    RATE_METRICS,
    RATES,
    arm_table,
    describe_cell,
    describe_learning_rate,
    describe_parameters,
    describe_rate,
    describe_reward_change,
    describe_value,
    difference_rows,
    evaluation_rows,
    paired_difference,
)
from curri_plugins.evaluation.report.runs import RunFiles, facts_of, read_run
from curri_plugins.evaluation.report.verdict import Verdict, judge_run, warnings_of

# Number of answers to one prompt that the report shows over the course of a run.
_ANSWERS_SHOWN = 6

# Number of gained prompts, and of lost ones, that the report shows.
_CHANGES_SHOWN = 4


def write_report(output_dirs: Sequence[Path], path: Path | None = None) -> Path:
    """Write the page, by default in the first run's folder, and return its path."""
    return write_report_with_verdicts(output_dirs, path)[0]


def write_report_with_verdicts(output_dirs: Sequence[Path], path: Path | None) -> tuple[Path, list[Verdict]]:
    """Write the page, and return its path and the verdict that it gives each run."""
    folders = [
        folder.parent if folder.name == files.RUN_FOLDER else folder for folder in map(Path.resolve, output_dirs)
    ]
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    try:
        runs = [read_run(folder, str(folder.relative_to(shared))) for folder in folders]
        path = path or folders[0] / files.RUN_FOLDER / "report.html"
        sections = [*map(_run_section, runs)]
        path = rendering.write(
            "curri_plugins.evaluation.report", "run.html", path, runs=sections, **_runs_compared(runs)
        )
    except (KeyError, TypeError) as error:
        raise CurriError(f"A file of the run is damaged: {error!r}. Restore it, or move it away.") from error
    return path, [section["verdict"] for section in sections]


def write_comparison_page(result: Mapping[str, Any], path: Path) -> Path:
    """Write the page for a result of `compare`, and return its path."""
    drawings: rendering.Drawings = {
        "Each seed on the test prompts, and the 95% interval": functools.partial(_draw_seeds, result=result),
        "The search, on the validation prompts": functools.partial(_draw_search, result=result),
    }
    trials = [("arm", "settings", "validation")] + [
        (name, describe_parameters(trial["parameters"]), _describe_trial(trial, result["metric"]))
        for name, arm in result["arms"].items()
        for trial in arm["trials"]
    ]
    tables = {"arms": arm_table(result), "differences": difference_rows(result), "trials": trials}
    return rendering.write(
        "curri_plugins.evaluation.report",
        "comparison.html",
        path,
        result=result,
        facts=_comparison_facts(result),
        charts=rendering.draw(drawings),
        **tables,
    )


def _run_section(run: RunFiles) -> dict[str, Any]:
    """Return the template variables for one run."""

    def logged(**options: Any) -> Callable[..., bool]:
        return functools.partial(charts.logged, run=run, **options)

    rewards = {"rewards/chosen": "chosen", "rewards/rejected": "rejected"}
    functions = run.reward_functions if len(run.reward_functions) > 1 else {}  # A single one is the total reward.
    drawings: rendering.Drawings = {
        "Chosen and rejected rewards": logged(metrics=rewards, label="β · log(policy / reference)"),
        "Margin": logged(metrics={"rewards/margins": "training"}, label="chosen reward − rejected reward"),
        "Accuracy": logged(metrics={"rewards/accuracies": "training"}, label="share of pairs ranked correctly"),
        "Loss, with a band for each stage" if run.stages else "Loss": functools.partial(charts.loss, run=run),
        "KL to the initial model": functools.partial(charts.kl_to_start, runs=[run]),
        "Reward against KL to the initial model": functools.partial(charts.reward_against_kl, run=run),
        "Repetition and diversity of samples": functools.partial(charts.repetition_and_diversity, run=run),
        "Reward": logged(metrics={"reward": "training"}, label="mean reward of the responses"),
        "Reward by round": functools.partial(charts.reward_by_round, runs=[run]),
        **{
            f"Reward function: {name}": logged(metrics={metric: "training"}, label="mean reward, before weighting")
            for name, metric in functions.items()
        },
        "Where the samples went": functools.partial(charts.samples_by_bin, run=run),
        "Reward in each bin": functools.partial(charts.reward_by_bin, run=run),
        "Tied prompts": functools.partial(charts.tied_share, runs=[run]),
        "Held-out reward": functools.partial(charts.held_out_reward, runs=[run]),
        "Held-out reward against KL": functools.partial(charts.held_out_reward_against_kl, runs=[run]),
        "At each strength": functools.partial(charts.by_strength, runs=[run]),
        "KL checks and reference updates": functools.partial(charts.kl_to_reference, run=run),
        "The curriculum's grid, and the order of its cells": functools.partial(charts.grid, run=run),
    }
    # For each metric, the last evaluation that has it: that evaluation's name, and the value.
    latest = {key: (name, value) for name, evaluation in run.evaluations.items() for key, value in evaluation.items()}
    for key, title in (
        ("win_rate", "Win rate by difficulty"),
        ("preference_accuracy", "Preference accuracy by difficulty"),
    ):
        if key in latest:
            name, rates = latest[key]
            drawings[f"{title}: {name}"] = functools.partial(charts.rates_by_cell, rates=rates["by_cell"])
    return {
        "name": run.name,
        "verdict": judge_run(run),
        "warnings": warnings_of(run),
        "reward": _reward_section(run.held_out_reward),
        "followed": _answers_over_time(run),
        "facts": facts_of(run),
        "charts": rendering.draw(drawings),
        "evaluations": {name: evaluation_rows(evaluation) for name, evaluation in reversed(run.evaluations.items())},
        "answers": latest["samples"][1] if "samples" in latest else [],
        "pairs": [pair if "title" in pair else pair | {"title": describe_cell(pair["cell"])} for pair in run.pairs],
    }


def _reward_section(result: files.Record) -> dict[str, Any] | None:
    """Return the held-out reward before and after training, with the prompts that gained and lost the most."""
    if not result.get("figures"):
        return None
    figure = result["figures"][0]

    def shown(record: files.Record) -> dict[str, Any]:
        values = {when: record[when][figure["name"]] for when in ("before", "after")}
        responses = [
            (when, f"{figure['name']} {reward_text.describe_value(value, figure)}", record["responses"][when])
            for when, value in values.items()
        ]
        return {"prompt": record["prompt"], "responses": responses}

    changed = sorted((each for each in result["by_prompt"] if "change" in each), key=lambda each: -abs(each["change"]))
    gained = [record for record in changed if record["change"] > 0]
    lost = [record for record in changed if record["change"] < 0]
    return {
        "prompts": reward_text.describe_prompts(result),
        "table": reward_text.figure_table(result),
        "remarks": reward_text.remarks(result),
        "changes": [
            {"title": title, "count": len(records), "examples": [*map(shown, records[:_CHANGES_SHOWN])]}
            for title, records in (("Questions gained", gained), ("Questions lost", lost))
            if records
        ],
    }


def _answers_over_time(run: RunFiles) -> dict[str, Any] | None:
    """Return the answers to the first health-check prompt, at evenly spaced checks from the first to the last."""
    checks = [check for check in run.health if "samples" in check]
    if len(checks) < 2:
        return None
    shown = sorted({round(number * (len(checks) - 1) / (_ANSWERS_SHOWN - 1)) for number in range(_ANSWERS_SHOWN)})
    answers = [(f"step {checks[n]['step']:,}" if n else "at the start", checks[n]["samples"][0]) for n in shown]
    return {"prompt": checks[0]["prompts"][0], "answers": answers}


def _runs_compared(runs: Sequence[RunFiles]) -> dict[str, Any]:
    """Return the template variables for the table and the charts that compare several runs."""
    if len(runs) < 2:
        return {"summary": None, "overlays": None}

    def compared(**options: Any) -> Callable[..., bool]:
        return functools.partial(charts.compared, runs=runs, **options)

    drawings: rendering.Drawings = {
        "Validation accuracy": compared(metric="eval_rewards/accuracies", label="share of pairs ranked correctly"),
        "Validation loss": compared(metric="eval_loss", label="loss"),
        "Training accuracy": compared(metric="rewards/accuracies", label="share of pairs ranked correctly"),
        "Training loss": compared(metric="loss", label="loss"),
        "KL to the initial model": functools.partial(charts.kl_to_start, runs=runs),
        "Reward by round": functools.partial(charts.reward_by_round, runs=runs),
        "Tied prompts": functools.partial(charts.tied_share, runs=runs),
        "Held-out reward": functools.partial(charts.held_out_reward, runs=runs),
        "Held-out reward against KL": functools.partial(charts.held_out_reward_against_kl, runs=runs),
        "At each strength": functools.partial(charts.by_strength, runs=runs),
    }
    rows = [_summary_row(run, runs[0]) for run in runs]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    return {
        "summary": [titles, *([row[title] for title in titles] for row in rows)],
        "overlays": rendering.draw(drawings),
    }


def _summary_row(run: RunFiles, first: RunFiles) -> dict[str, str]:
    facts = facts_of(run)
    evaluation = run.latest_evaluation
    row = {"run": run.name, "verdict": judge_run(run).title}
    row |= {title: describe_rate(evaluation[key]) if key in evaluation else "" for key, title in RATES[:3]}
    row[f"difference from {first.name}"] = (
        "" if run is first else paired_difference(evaluation, first.latest_evaluation)
    )
    row["held-out reward"] = describe_reward_change(run.reward_change) if run.reward_change else ""
    row["validation accuracy"] = run.validation("rewards/accuracies", ".1%")
    row["KL to the initial model, on training prompts"] = "" if run.kept_kl is None else f"{run.kept_kl:.2g}"
    row["evaluated on"] = Path(evaluation.get("data", "")).name
    return row | {name: facts.get(name, "") for name in ("learning rate", "β", "seed")}


def _describe_trial(trial: Mapping[str, Any], metric: str) -> str:
    return trial["state"] if trial["value"] is None else describe_value(trial["value"], metric)


def _comparison_facts(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    search = result["search"]
    rates = " to ".join(map(describe_learning_rate, search["learning_rate"]))
    betas = " to ".join(f"{value:.2g}" for value in search["beta"])
    lengths = ", ".join(f"{value:.2g}" for value in search["length"])
    return [
        ("model", result["model"]),
        ("dataset", result["dataset"] or "a mixture"),
        ("prompts", ", ".join(f"{count:,} {split}" for split, count in result["prompts"].items())),
        ("decided by", _describe_metric(result)),
        ("search", f"{result['trials']} trials per arm: learning rate {rates}, β {betas}, length × {lengths}"),
        ("seeds", f"{result['seeds']} an arm"),
    ]


def _describe_metric(result: Mapping[str, Any]) -> str:
    if judge := result["judge"]:
        return f"the judge {judge.get('model') or judge['name']}"
    return f"the metric {result['function']}" if result["function"] else "the held-out labels"


def _draw_seeds(axes: Axes, result: Mapping[str, Any]) -> bool:
    arms = {name: arm for name, arm in result["arms"].items() if arm["by_seed"]}
    if len(arms) < 2:
        return False
    for position, arm in enumerate(arms.values()):
        colour = rendering.ORANGE if arm["degenerate"] or arm["past_budget"] else rendering.BLUE
        axes.plot(arm["interval"], [position, position], color=colour, linewidth=6, alpha=0.25)
        axes.plot(arm["by_seed"], [position] * len(arm["by_seed"]), "o", color=colour)
    axes.set_yticks(range(len(arms)), [name[-20:] for name in arms])
    axes.set(xlabel=METRICS[result["metric"]], ylim=(len(arms) - 0.5, -0.5))
    if result["metric"] in RATE_METRICS:
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return True


def _draw_search(axes: Axes, result: Mapping[str, Any]) -> bool:
    """Draw each trial's value.

    A pruned trial is a hollow circle at its last value. A trial that was ruled out is a cross at the bottom.
    """
    for number, (name, arm) in enumerate(result["arms"].items()):
        colour = f"C{number}"
        axes.plot([], [], "o", color=colour, label=f" {name[-20:]}")
        for trial in arm["trials"]:
            rate = trial["parameters"]["learning_rate"]
            if trial["state"] not in ("complete", "pruned"):
                axes.plot(rate, 0.03 + 0.03 * number, "x", color=colour, transform=axes.get_xaxis_transform())
            elif trial["state"] == "pruned":
                axes.plot(rate, trial["looks"][-1], "o", color=colour, markerfacecolor="none")
            else:
                axes.plot(rate, trial["value"], "o", color=colour, alpha=0.8)
    low = result["search"]["learning_rate"][0]
    high = result["search"]["learning_rate"][-1]
    axes.set(xscale="log", xlim=(low / 1.3, high * 1.3), ylabel=METRICS[result["metric"]])
    axes.set_xlabel("learning rate (hollow: pruned; cross: ruled out)")
    axes.xaxis.set_major_formatter(lambda value, _: describe_learning_rate(value))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return result["trials"] > 1
