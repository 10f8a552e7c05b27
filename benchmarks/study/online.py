"""The defaults of online sampling: `curri train` with a judge, with different settings."""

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

_GRPO = "tuned GRPO"
# The settings of the Mix-P paper, in three rounds with replay.
_ROUNDS_OF_MIX_P = {"sampler": of_two("mix_p"), "resample_every": "epoch", "temperature": 0.7, "num_train_epochs": 3}


@dataclass(frozen=True)
class Task:
    """A task, the flags that define it, and the flags that each arm adds. The first arm is the control.

    Seed 0 is read on the validation prompts, and any other on the test prompts.
    """

    title: str
    runner: Stored | Online
    flags: Settings
    arms: dict[str, Settings]
    seeds: tuple[int, ...]
    grpo_rate: float | None = None
    """The learning rate of a run of GRPO, which is then the control."""


def _choices(epochs: int) -> dict[str, Settings]:
    """Return the arms from which the defaults were chosen. Each changes one thing, and samples about as much."""
    with_replay = {"num_train_epochs": epochs}
    base = with_replay | {"no_replay": True}

    def with_responses(count: int) -> Settings:
        sizes = {"per_device_train_batch_size": 32 // count, "num_train_epochs": 4 * epochs / count}
        return base | sizes | {"sampler": {"name": "on_policy", "candidates": count}}

    return {
        "base": base,
        "replay": with_replay,
        "replay, sampling once an epoch": with_replay | {"resample_every": "epoch", "curriculum": True},
        "2 responses": with_responses(2),
        "8 responses": with_responses(8),
        "temperature 0.7": base | {"temperature": 0.7},
        "no curriculum": base | {"no_curriculum": True},
        "Mix-P": base | {"sampler": "mix_p"},
        "half the epochs": base | {"num_train_epochs": epochs / 2},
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
_AGAINST_ROUNDS = {"three rounds of Mix-P": _ROUNDS_OF_MIX_P, "no settings": {}}
# The adapter of the task, and no more than the 720 samples of its GRPO, whose learning rate comes from that search.
_SUMS_FLAGS = {"use_peft": True, "lora_target_modules": r".*\.(2[4-9])\..*_proj", "max_steps": 22, "test_size": 0}
# The winner of the 12-trial sweep in `whole`.
_SORTING_RATE = 5e-4
TASKS = {
    "budget_sums": Task(
        "Sums: online DPO on GRPO's samples",
        Online(verifiable.TASKS["sums"]),
        _SUMS_FLAGS,
        {"curri train": {}},
        (1, 2),
        grpo_rate=0.0005,
    ),
    "budget_sorting": Task(
        "Sorting: online DPO on two thirds of GRPO's samples",
        _SORTING,
        {"num_train_epochs": 5},
        {"curri train": {}},
        (1, 2, 3),
        grpo_rate=_SORTING_RATE,
    ),
    "defaults_sorting": Task("Sorting: the online defaults", _SORTING, {}, _choices(6), (0,)),
    "defaults_exact": Task("The solvable task: the online defaults", _SOLVABLE, _SOLVABLE_FLAGS, _choices(8), (0,)),
    "dense_exact": Task("Solvable: online, no settings", _SOLVABLE, _SOLVABLE_FLAGS, _AGAINST_ROUNDS, (1, 2, 3)),
    "dense_sentiment": Task(
        "Sentiment: online, no settings",
        Stored(_few_stems(), "all", sentiment.LENGTH),
        _SENTIMENT_FLAGS,
        _AGAINST_ROUNDS,
        (1, 2),
    ),
}


def run(name: str, folder: Path, public_data: Path, processes: int) -> files.Record:
    """Run every arm with every seed. Finished runs in `folder` are not repeated."""
    task = TASKS[name]
    if not (folder / "training.jsonl").exists():
        task.runner.prepare(folder, public_data)
    arms = [_GRPO, *task.arms] if task.grpo_rate else list(task.arms)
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
            "against_first": None if arm == arms[0] else mean_with_interval(values[arm] - values[arms[0]]),
            **{key: fmean(each[key] for each in runs) for key in ("kl", "responses", "seconds")},
            "health": sorted({check for each in runs for check in each["warned"]}),
        }
    return {"start": fmean(task.runner.at_start(folder, task.seeds[0])), "seeds": len(task.seeds), "arms": summaries}


def _run_once(name: str, folder: Path, job: tuple[str, int]) -> files.Record:
    task = TASKS[name]
    arm, seed = job
    if arm == _GRPO:
        train = functools.partial(task.runner.script, folder, {"learning_rate": task.grpo_rate, "length": 1}, seed)
    else:
        train = functools.partial(task.runner.command, folder, seed, **task.flags | task.arms[arm])
    found = once(folder / "runs" / f"{arm}-seed-{seed}.json", train)
    print(f"{arm}, seed {seed}: {fmean(found['values']):.3f}, in {found['seconds']:.0f} seconds", flush=True)
    return found
