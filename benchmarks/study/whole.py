"""The whole product against a tuned script: one run of `curri train` with no settings, on every task.

The search steps as that of `compare` does. Its seconds are those of training alone.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.study import protocol, sentiment, solvable, verifiable
from benchmarks.study.jobs import once, workers
from benchmarks.study.scripts import Online, Stored
from curri_plugins.base import files
from curri_plugins.evaluation.comparing import search
from curri_plugins.evaluation.comparing.results import mean_with_interval

NAME, TITLE = "no_settings", "One run with no settings"
TRIALS, SEEDS = 12, 5


def _on_pairs(task: protocol.Task) -> protocol.Task:
    """A step has as many responses as on groups. With hard labels, the best β is not known."""
    config = task.config | {"per_device_train_batch_size": 18, "beta": 0.3}
    return replace(task, config=config, search=task.search | {"beta": (0.03, 3), "length": (0.5, 1, 2)})


TASKS: dict[str, Stored | Online] = {
    "sentiment": Stored(_on_pairs(protocol.TASKS["sentiment"]), "all", sentiment.LENGTH),
    "truthfulqa": Stored(protocol.TASKS["truthfulqa"], "all", 16),
    "flipped": Stored(protocol.TASKS["flipped"], "all", 16),
    "cloze": Stored(protocol.TASKS["cloze"], "best_worst", 4),
    "verifiable": Online(verifiable.TASKS["verifiable"]),
    "exact": Stored(protocol.TASKS["exact"], "all", solvable.LENGTH),
    "noisy": Stored(protocol.TASKS["noisy"], "all", solvable.LENGTH),
}


def run(runs: Path, public_data: Path, tune_only: bool, processes: int, names: Sequence[str]) -> files.Record | None:
    """Return the results of the tasks with these names. Finished runs in `runs` are not repeated."""
    with workers(processes) as pool:
        found = list(pool.map(functools.partial(run_task, runs, public_data, tune_only), names))
    return None if tune_only else dict(zip(names, found, strict=True))


def run_task(runs: Path, public_data: Path, tune_only: bool, name: str) -> files.Record | None:
    task, folder = TASKS[name], runs / name
    if not (folder / "training.jsonl").exists():
        task.prepare(folder, public_data)
    trials = tune(task, folder)
    if tune_only:
        stored(folder, NAME, 0, functools.partial(task.command, folder))
        return None
    best = max(trials, key=lambda trial: trial["value"])["parameters"]
    arms = {
        "defaults": functools.partial(task.script, folder, None),
        "tuned": functools.partial(task.script, folder, best),
        NAME: functools.partial(task.command, folder),
    }
    # TRL's defaults hardly move a model, so they get one seed.
    seeds = {arm: range(1, 2 if arm == "defaults" else SEEDS + 1) for arm in arms}
    finals = {arm: [stored(folder, arm, seed, each) for seed in seeds[arm]] for arm, each in arms.items()}
    kept = [{key: trial[key] for key in ("parameters", "value", "seconds", "responses")} for trial in trials]
    return {"start": fmean(task.at_start(folder)), "parameters": best, "trials": kept, "arms": _summarise(finals)}


def tune(task: Stored | Online, folder: Path) -> list[files.Record]:
    space, trials = search.Space(**task.search), list[files.Record]()
    for number in range(TRIALS):
        parameters = search.choose_parameters(
            space, task.first_trial, trials, [trial["parameters"] for trial in trials], number
        )
        found = stored(folder, f"trial-{number + 1}", 0, functools.partial(task.script, folder, parameters))
        trials.append(
            found | {"parameters": parameters, "value": fmean(found["values"]), "state": "complete", "looks": []}
        )
    return trials


def stored(folder: Path, name: str, seed: int, train: Callable[[int, str], files.Record]) -> files.Record:
    """Seed 0 is read on the validation prompts, and any other on the test prompts."""
    found = once(folder / NAME / f"{name}-seed-{seed}.json", functools.partial(train, seed))
    print(f"{folder.name}, {name}, seed {seed}: {found['seconds']:.0f} seconds", flush=True)
    return found


def _summarise(finals: dict[str, list[files.Record]]) -> files.Record:
    values = {arm: np.array([run["values"] for run in runs]) for arm, runs in finals.items()}
    return {
        arm: {
            "mean": values[arm].mean(),
            "by_seed": values[arm].mean(1).tolist(),
            "against_tuned": mean_with_interval(values[arm] - values["tuned"]) if arm == NAME else None,
            **{key: fmean(run[key] for run in runs) for key in ("kl", "responses", "seconds")},
            "health": sorted({check for run in runs for check in run["warned"]}),
        }
        for arm, runs in finals.items()
    }
