"""The same search for every arm, on seeds of its own and the validation split; then one run a seed, on the test."""

import contextlib
import functools
import importlib
import itertools
import sys
import time

from benchmarks.study import training
from benchmarks.study.arms import Arm
from benchmarks.study.results import Results, describe
from benchmarks.study.settings import Settings

FIRST_TUNING_SEED = 1000


def complete(results: Results, settings: Settings, arms: list[Arm], tune_only: bool = False) -> None:
    """Make the runs that `results` lacks."""
    task = importlib.import_module(f"benchmarks.study.{results.task}")
    build = functools.lru_cache(1)(functools.partial(task.build, settings))

    def ensure(phase: str, arm: Arm, rate: float, seed: int, splits: list[str]) -> None:
        if results.find(arm.name, phase, seed=seed, learning_rate=rate):
            return
        with contextlib.redirect_stdout(sys.stderr):
            problem, began = build(seed), time.monotonic()
            found = training.run(arm, problem, settings, rate, seed, splits)
        seconds = round(time.monotonic() - began, 1)
        run = {"arm": arm.name, "phase": phase, "seed": seed, "learning_rate": rate, "seconds": seconds}
        results.add(run | found | {"settings": describe(settings, arm)})
        print(f"{results.task}, {phase}: {arm.name}, seed {seed}, rate {rate:g}, {seconds} s", flush=True)

    for seed, arm, rate in itertools.product(range(settings.tuning_seeds), arms, settings.learning_rates):
        ensure("tuning", arm, rate, FIRST_TUNING_SEED + seed, ["validation"])
    for seed, arm in itertools.product(range(0 if tune_only else settings.seeds), arms):
        ensure("final", arm, results.best_rate(arm.name), seed, settings.final_splits)
