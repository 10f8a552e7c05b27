"""Puts the tables and the plot on a page, and leaves the rest of it as it is."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.analysis import Seeds, curve
from benchmarks.study.arms import DPO, HEADLINE
from benchmarks.study.results import Results
from benchmarks.study.settings import TASKS
from benchmarks.study.tables import Tables
from curri_plugins import files


def write(folder: Path, page: Path, split: str = "test") -> None:
    tables = {task: Tables(Results(folder, task), split) for task in TASKS}
    blocks = {name: text for each in tables.values() for name, text in each.build().items()}
    curves = {task: each.seeds for task, each in tables.items() if _has_curves(each.seeds)}
    if curves:
        _plot(curves, page.with_suffix(".png"))
        blocks["plot"] = f"![Held-out reward against KL to the starting model]({page.with_suffix('.png').name})"
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name, block in blocks.items():
        text = _fill(text, name, block)
    with files.replacing(page) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _fill(text: str, name: str, block: str) -> str:
    marked = f"<!-- {name} -->\n{block}\n<!-- /{name} -->"
    text, count = re.subn(f"<!-- {name} -->.*?<!-- /{name} -->", lambda _: marked, text, flags=re.DOTALL)
    return text if count else f"{text}\n## {name.capitalize()}\n\n{marked}\n"


def _has_curves(arms: dict[str, Seeds]) -> bool:
    return any("start_reward" in metrics for seeds in arms.values() for metrics in seeds.values())


def _plot(tasks: dict[str, dict[str, Seeds]], path: Path) -> None:
    """A point is the mean over the seeds at one step."""
    figure, lines = Figure(figsize=(5.2 * len(tasks), 4.6), layout="constrained"), {}
    for axes, (task, arms) in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks.items(), strict=True):
        for number, name in enumerate([*HEADLINE, DPO.name]):
            if runs := list(arms.get(name, {}).values()):
                points, colour = np.mean([curve(run) for run in runs], 0), "black" if name == DPO.name else f"C{number}"
                (lines[name],) = axes.plot(*points.T, marker=".", color=colour, linewidth=1.2)
                axes.plot(*points[-1], "o", color=colour)
        if runs := [run for run in next(iter(arms.values())).values() if "optimum_kl" in run]:
            optimum = np.mean([(run["optimum_kl"], run["optimum_reward"]) for run in runs], 0)
            (lines["the optimum"],) = axes.plot(*optimum, "k*", markersize=11)
        axes.set(title=task, xlabel="KL to the starting model, nats a response", ylabel="held-out reward")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=3 * len(tasks), frameon=False)
    with files.replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110, metadata={"Software": None})
