"""How long GRPO with `AutoCallback()` takes to reach the pass rate of a stock run with a tuned learning rate.

The stock run takes its learning rate from the study's results, so the time of its search is not counted. Our run is
repeated with several numbers of steps, each with a whole schedule, and includes its KL measurements and health checks.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path
from statistics import fmean
from unittest import mock

from benchmarks.study import verifiable
from benchmarks.study.jobs import once
from benchmarks.study.verifiable import Job
from curri_plugins.base import files

# The study's results that hold each task's search.
SEARCHES = {"verifiable": "target_verifiable", "sums": "sums"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_to_pass_rate", description=__doc__)
    parser.add_argument("task", choices=SEARCHES)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.67, 1], help="multiples of the stock steps")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="what it holds is not rerun")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args()

    task, folder = verifiable.TASKS[options.task], options.runs / SEARCHES[options.task]
    if not (folder / "model" / "model.safetensors").exists():
        task.prepare(folder / "model")
    search = files.read_json(options.results / f"{SEARCHES[options.task]}.json")
    rate = search["arms"]["grpo"]["parameters"]["learning_rate"]
    sides = [("grpo", 1.0), *(("grpo+auto", budget) for budget in options.budgets)]
    found: dict[tuple[str, float], list[files.Record]] = {side: [] for side in sides}
    # On every device, TRL's head then runs only on the labelled positions, as it does on CUDA.
    with mock.patch("trl.trainer.utils._use_triton", return_value=True), contextlib.redirect_stdout(sys.stderr):
        for seed in range(1, options.seeds + 1):
            for arm, budget in sides if seed % 2 else reversed(sides):
                train = functools.partial(verifiable.train, task, folder, Job(arm, rate, 0.0, seed, budget))
                found[arm, budget].append(once(folder / "timed" / f"{arm}-{budget}-{seed}.json", train))

    for (arm, budget), runs in found.items():
        rates = [fmean(run["values"]) for run in runs]
        shares = [run["seconds"] / stock["seconds"] for run, stock in zip(runs, found[sides[0]], strict=True)]
        print(
            f"{arm}, {round(task.steps * budget)} steps: pass rate {fmean(rates):.1%} ({min(rates):.1%} to "
            f"{max(rates):.1%}), {fmean(run['tied_share'] for run in runs):.0%} tied, "
            f"{fmean(shares):.2f} of the stock time ({min(shares):.2f} to {max(shares):.2f})"
        )


if __name__ == "__main__":
    main()
