"""A comparison as a page."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter

from curri_plugins.base import rendering
from curri_plugins.evaluation.report.figures import (
    METRICS,
    SHARES,
    arm_table,
    describe_learning_rate,
    describe_parameters,
    describe_value,
    difference_rows,
)

_JOINED = (("beta", " to "), ("length", ", "))


def write_comparison_page(result: Mapping[str, Any], path: Path) -> Path:
    drawings: rendering.Drawings = {
        "Each seed on the test prompts, and the 95% interval": functools.partial(_seeds, result=result),
        "The search, on the validation prompts": functools.partial(_search, result=result),
    }
    trials = [("arm", "settings", "validation")] + [
        (name, describe_parameters(trial["parameters"]), _outcome(trial, result["metric"]))
        for name, arm in result["arms"].items()
        for trial in arm["trials"]
    ]
    tables = {"arms": arm_table(result), "differences": difference_rows(result), "trials": trials}
    return rendering.write(
        "curri_plugins.evaluation.report",
        "comparison.html",
        path,
        result=result,
        facts=_facts(result),
        charts=rendering.draw(drawings),
        **tables,
    )


def _outcome(trial: Mapping[str, Any], metric: str) -> str:
    return trial["state"] if trial["value"] is None else describe_value(trial["value"], metric)


def _facts(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    search = result["search"]
    rates = " to ".join(map(describe_learning_rate, search["learning_rate"]))
    betas, lengths = (word.join(f"{value:.2g}" for value in search[name]) for name, word in _JOINED)
    return [
        ("model", result["model"]),
        ("dataset", result["dataset"] or "a mixture"),
        ("prompts", ", ".join(f"{count:,} {split}" for split, count in result["prompts"].items())),
        ("decided by", _decider(result)),
        ("search", f"{result['trials']} trials an arm: learning rate {rates}, β {betas}, length × {lengths}"),
        ("seeds", f"{result['seeds']} an arm"),
    ]


def _decider(result: Mapping[str, Any]) -> str:
    if judge := result["judge"]:
        return f"the judge {judge.get('model') or judge['name']}"
    return f"the metric {result['function']}" if result["function"] else "the held-out labels"


def _seeds(axes: Axes, result: Mapping[str, Any]) -> bool:
    arms = {name: arm for name, arm in result["arms"].items() if arm["by_seed"]}
    if len(arms) < 2:
        return False
    for place, arm in enumerate(arms.values()):
        colour = rendering.ORANGE if arm["degenerate"] or arm["past_budget"] else rendering.BLUE
        axes.plot(arm["interval"], [place, place], color=colour, linewidth=6, alpha=0.25)
        axes.plot(arm["by_seed"], [place] * len(arm["by_seed"]), "o", color=colour)
    axes.set_yticks(range(len(arms)), [name[-20:] for name in arms])
    axes.set(xlabel=METRICS[result["metric"]], ylim=(len(arms) - 0.5, -0.5))
    if result["metric"] in SHARES:
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return True


def _search(axes: Axes, result: Mapping[str, Any]) -> bool:
    """A pruned trial is hollow, at its last value. A degenerate one is a cross at the bottom."""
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
    low, high = result["search"]["learning_rate"][0], result["search"]["learning_rate"][-1]
    axes.set(xscale="log", xlim=(low / 1.3, high * 1.3), ylabel=METRICS[result["metric"]])
    axes.set_xlabel("learning rate (hollow: pruned; cross: ruled out)")
    axes.xaxis.set_major_formatter(lambda value, _: describe_learning_rate(value))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return result["trials"] > 1
