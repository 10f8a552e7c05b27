"""The defaults of online sampling: `curri train` with a judge, against the same command with one setting changed."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.study import protocol, sentiment, solvable, verifiable
from benchmarks.study.jobs import once, workers
from benchmarks.study.protocol import Settings, of_two
from benchmarks.study.scripts import Online, Stored
from curri_plugins.base import files
from curri_plugins.evaluation.comparing.results import mean_with_interval

DEFAULTS = "defaults"
# The settings of the Mix-P paper, in three rounds with replay.
_ROUNDS_OF_MIX_P = {"sampler": of_two("mix_p"), "resample_every": "epoch", "temperature": 0.7, "num_train_epochs": 3}


@dataclass(frozen=True)
class Task:
    """A task, the flags that define it, and the flags that each arm adds. Seed 0 is read on the validation prompts."""

    title: str
    runner: Stored | Online
    flags: Settings
    arms: dict[str, Settings]
    seeds: tuple[int, ...]


def _changes(epochs: float) -> dict[str, Settings]:
    """Return arms that each change one default. They sample as many responses as a default run of `epochs` epochs."""

    def with_responses(count: int) -> Settings:
        sizes = {"per_device_train_batch_size": 32 // count, "num_train_epochs": 4 * epochs / count}
        return {"sampler": {"name": "on_policy", "candidates": count}} | sizes

    return {
        "once an epoch": {"resample_every": "epoch", "num_train_epochs": epochs, "curriculum": True},
        "2 responses": with_responses(2),
        "8 responses": with_responses(8),
        "temperature 0.7": {"temperature": 0.7},
        "replay": {"replay_size": 32},
        "no curriculum": {"no_curriculum": True},
        "Mix-P": {"sampler": "mix_p"},
        "half the epochs": {"num_train_epochs": epochs / 2},
    }


def _few_stems() -> protocol.Task:
    """Return the sentiment task with 200 training prompts, since the judge takes most of a run's time."""
    task = protocol.TASKS["sentiment"]
    prepare = functools.partial(sentiment.prepare, prompts=400)
    return replace(task, prepare=prepare, config=task.config | {"test_size": 0.25})


_SORTING = Online(verifiable.TASKS["verifiable"])
_SOLVABLE = Stored(protocol.TASKS["exact"], "all", solvable.LENGTH)
_SOLVABLE_FLAGS = {"judge": f"{solvable.__name__}:exact_judge", "max_new_tokens": solvable.LENGTH}
_SENTIMENT_FLAGS = {"judge": f"{sentiment.__name__}:judge", "max_new_tokens": sentiment.LENGTH}
_AGAINST_ROUNDS = {"three rounds of Mix-P": _ROUNDS_OF_MIX_P}
TASKS = {
    "defaults_sorting": Task("Sorting: the online defaults", _SORTING, {}, _changes(6) | _AGAINST_ROUNDS, (0,)),
    "defaults_exact": Task(
        "The solvable task: the online defaults", _SOLVABLE, _SOLVABLE_FLAGS, _changes(8) | _AGAINST_ROUNDS, (0,)
    ),
    "dense_exact": Task("Solvable: online, no settings", _SOLVABLE, _SOLVABLE_FLAGS, _AGAINST_ROUNDS, (1, 2, 3)),
    "dense_sentiment": Task(
        "Sentiment: online, no settings",
        Stored(_few_stems(), "all", sentiment.LENGTH),
        _SENTIMENT_FLAGS,
        _AGAINST_ROUNDS,
        (1, 2, 3),
    ),
}


def run(name: str, folder: Path, public_data: Path, processes: int) -> files.Record:
    """Run every arm with every seed. Finished runs in `folder` are not repeated."""
    task = TASKS[name]
    if not (folder / "training.jsonl").exists():
        task.runner.prepare(folder, public_data)
    arms = [DEFAULTS, *task.arms]
    jobs = [(arm, seed) for seed in task.seeds for arm in arms]
    with workers(processes) as pool:
        found = dict(zip(jobs, pool.map(functools.partial(_run_once, name, folder), jobs), strict=True))
    values = {arm: np.array([found[arm, seed]["values"] for seed in task.seeds]) for arm in arms}
    summaries = {}
    for arm in arms:
        runs = [found[arm, seed] for seed in task.seeds]
        summaries[arm] = {
            "mean": values[arm].mean(),
            "by_seed": values[arm].mean(1).tolist(),
            "against_defaults": None if arm == DEFAULTS else mean_with_interval(values[arm] - values[DEFAULTS]),
            **{key: fmean(each[key] for each in runs) for key in ("kl", "responses", "seconds")},
            "health": sorted({check for each in runs for check in each["warned"]}),
        }
    return {"start": fmean(task.runner.at_start(folder, task.seeds[0])), "seeds": len(task.seeds), "arms": summaries}


def _run_once(name: str, folder: Path, job: tuple[str, int]) -> files.Record:
    task = TASKS[name]
    arm, seed = job
    train = functools.partial(task.runner.command, folder, seed, **task.flags | task.arms.get(arm, {}))
    found = once(folder / "runs" / f"{arm}-seed-{seed}.json", train)
    print(f"{arm}, seed {seed}: {fmean(found['values']):.3f}, in {found['seconds']:.0f} seconds", flush=True)
    return found
