"""The study's plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.study import whole
from benchmarks.study.cells import PARTS
from curri_plugins.base import files

_TASK_LABELS = {
    "exact": "Synthetic\nrewards",
    "noisy": "Noisy\nrewards",
    "sentiment": "Sentiment\nof text",
    "truthfulqa": "TruthfulQA",
    "flipped": "TruthfulQA,\n25% flipped",
    "cloze": "Sentence\nendings",
    "verifiable": "Sorting\n(online)",
}


def plot_no_settings(summary: files.Record, path: Path) -> None:
    """Plot the gain of `curri train` and of TRL's defaults on each task, as a fraction of a tuned run's gain."""
    defaults, ours, errors = [], [], []
    for name in _TASK_LABELS:
        task = summary["tasks"][name]
        gains = {arm: result["mean"] - task["start"] for arm, result in task["arms"].items()}
        difference, (_, high) = task["arms"][whole.NAME]["against_tuned"]
        defaults.append(gains["defaults"] / gains["tuned"])
        ours.append(gains[whole.NAME] / gains["tuned"])
        errors.append((high - difference) / gains["tuned"])

    figure = Figure(figsize=(8.5, 3.1), layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(_TASK_LABELS))
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label=f"TRL, best of {summary['trials']} trials")
    axes.bar(positions - 0.19, defaults, 0.36, color="#b8bec6", label="TRL's defaults")
    axes.bar(positions + 0.19, ours, 0.36, yerr=errors, color="#2a78c5", label="curri train, one run (95% interval)")
    axes.set_xticks(positions, _TASK_LABELS.values())
    axes.set_ylabel("held-out gain, relative\nto tuned TRL")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def plot_against_kl(summary: files.Record, path: Path) -> None:
    """Plot the reward that was trained on, and a score that was not, for each run and for the initial model."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    points = {"start": summary["parts_at_start"]} | {name: arm["parts"] for name, arm in summary["arms"].items()}
    for axes, part in zip(figure.subplots(1, 2), ("reward", "vader"), strict=True):
        for name, parts in points.items():
            axes.plot(parts["kl"], parts[part], ".", label=name)
        axes.set(xlabel="KL of a response on the test prompts, in nats", ylabel=PARTS[part].name)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=90)
