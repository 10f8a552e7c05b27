"""From a task to the figures that are kept of it."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.study.parts import WithParts
from benchmarks.study.protocol import Settings, Task
from curri_plugins import compare
from curri_plugins.base import files
from curri_plugins.evaluation.comparing.results import mean_with_interval

_KEPT = ("parameters", "validation", "mean", "interval", "by_seed", "kl", "seconds", "degenerate", "health", "trials")


def prepare(task: Task, folder: Path, public_data: Path) -> Settings:
    """The task's config, once its model and its data are in `folder`."""
    model, data = folder / "model", folder / "data.jsonl"
    if not data.exists():
        task.prepare(public_data, model, data)
    return task.config | {"model_name_or_path": str(model), "dataset_name": str(data), "output_dir": str(folder)}


def run(task: Task, folder: Path, public_data: Path, seeds: int, devices: list[str] | None) -> files.Record:
    """What `compare` returns. It goes on from the last run that finished in `folder`."""
    config, model = prepare(task, folder, public_data), folder / "model"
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
    metric = task.metric(str(folder / "model"))
    parts = {name: _parts(metric, [run["values"] for run in some]) for name, some in runs.items()}
    arms: dict[str, Any] = {}
    for name, arm in result["arms"].items():
        control = task.arms[name].control if name in task.arms else None
        others = [other for other in (*task.baselines, control) if other != name and {name, other} <= values.keys()]
        against = {other: mean_with_interval(values[name] - values[other]) for other in others}
        arms[name] = {key: arm[key] for key in _KEPT} | {"control": control, "against": against}
        arms[name]["kl_by_seed"] = [run["health"]["kl"] for run in runs.get(name, ())]
        if own := parts.get(name):
            arms[name]["parts"] = {part: each.mean(1).tolist() for part, each in own.items()}
            theirs = parts.get(control or "", {})
            arms[name]["parts_against"] = {part: mean_with_interval(own[part] - theirs[part]) for part in theirs}
    at_start = _parts(metric, [run["start"] for run in next(iter(runs.values()))])
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "trl")}
    about = {name: result[name] for name in ("prompts", "search", "trials", "seeds", "start")}
    about["parts_at_start"] = {part: each.mean(1).tolist() for part, each in at_start.items()}
    return about | {"versions": versions | {"python": platform.python_version()}, "arms": arms}


def _parts(metric: Any, measured: list[list[float]]) -> dict[str, Any]:
    """What the runs' values were made of, each as (runs, prompts)."""
    if not isinstance(metric, WithParts):
        return {}
    found = [metric.parts(values) for values in measured]
    return {part: np.array([each[part] for each in found]) for part in found[0] if part != "value"}
