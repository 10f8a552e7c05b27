"""From a task to the figures that are kept of it."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.study.protocol import Task
from curri_plugins import compare
from curri_plugins.base import files
from curri_plugins.evaluation.comparing.statistics import mean_with_interval

_KEPT = ("parameters", "validation", "mean", "interval", "by_seed", "kl", "seconds", "degenerate", "health", "trials")


def run(task: Task, folder: Path, public_data: Path, seeds: int, devices: list[str] | None) -> files.Record:
    """What `compare` returns. It goes on from the last run that finished in `folder`."""
    model, data = folder / "model", folder / "data.jsonl"
    if not data.exists():
        task.prepare(public_data, model, data)
    config = task.config | {"model_name_or_path": str(model), "dataset_name": str(data), "output_dir": str(folder)}
    arms = [*task.baselines, {name: arm.changes for name, arm in task.arms.items()}]
    sizes = {"trials": task.trials, "seeds": seeds, "search": task.search}
    return compare(config, arms, **sizes, metric=task.metric(str(model)), devices=devices, output_dir=folder)


def summarise(task: Task, result: files.Record, folder: Path) -> files.Record:
    """Each arm against the baselines and its control. Unlike those of `compare`, each interval holds by itself."""
    runs = {
        name: [files.read_json(folder / run / "result.json") for run in arm["runs"]]
        for name, arm in result["arms"].items()
        if arm["mean"] is not None
    }
    values = {name: np.array([run["values"] for run in some]) for name, some in runs.items()}
    arms: dict[str, Any] = {}
    for name, arm in result["arms"].items():
        control = task.arms[name].control if name in task.arms else None
        others = [other for other in (*task.baselines, control) if other != name and {name, other} <= values.keys()]
        against = {other: mean_with_interval(values[name] - values[other]) for other in others}
        arms[name] = {key: arm[key] for key in _KEPT} | {"control": control, "against": against}
        arms[name]["kl_by_seed"] = [run["health"]["kl"] for run in runs.get(name, ())]
        if parts := getattr(task.metric(str(folder / "model")), "parts", None):
            arms[name]["parts"] = [parts(run["values"]) for run in runs.get(name, ())]
            arms[name]["parts_at_start"] = [parts(run["start"]) for run in runs.get(name, ())]
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "trl")}
    about = {name: result[name] for name in ("prompts", "search", "trials", "seeds", "start")}
    return about | {"versions": versions | {"python": platform.python_version()}, "arms": arms}
