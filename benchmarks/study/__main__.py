"""Run what is missing of the study, then build its tables and its plot. Stop it at any time: it loses one run."""

import argparse
import sys
from pathlib import Path

from benchmarks.study import page
from benchmarks.study.arms import ARMS, BY_TASK, Arm
from benchmarks.study.results import Results
from benchmarks.study.settings import TASKS, Judged, Settings, configure
from curri_plugins import CurriError

_ROOT = Path(__file__).resolve().parents[2]
RESULTS, PAGE = _ROOT / "benchmarks" / "results", _ROOT / "docs" / "evidence.md"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, metavar="ARM", help=f"of {', '.join(ARMS)}")
    parser.add_argument("--rankings", help="the ranked responses of the task `preferences`")
    parser.add_argument("--prompts", help="the prompts of the task `generation`")
    parser.add_argument("--model", help="a hub name or a folder")
    parser.add_argument("--judge", help="a sequence classifier")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="see benchmarks/study/settings.py")
    parser.add_argument("--results", type=Path, default=RESULTS, help="a folder; the runs in it are not made again")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--tune-only", action="store_true", help="leave the test split unread")
    only.add_argument("--report-only", action="store_true", help="train nothing")
    return parser


def plan(task: str, options: argparse.Namespace) -> tuple[Results, Settings, list[Arm]]:
    changes = {name: value for name in ("model", "judge") if (value := getattr(options, name))}
    if data := {"generation": options.prompts, "preferences": options.rankings}.get(task):
        changes["data"] = data
    settings = configure(task, changes, options.set)
    arms = [ARMS[name] for name in options.arms or BY_TASK[task]]
    if not isinstance(settings, Judged) and (online := [arm.name for arm in arms if arm.online]):
        raise CurriError(f"The task {task} has stored responses only. Leave out {online[0]}, or the task.")
    results = Results(options.results, task)
    results.check_fits(settings, arms)
    return results, settings, arms


def main(arguments: list[str] | None = None) -> int:
    parser = build_parser()
    options = parser.parse_args(arguments)
    for flag, task in (("prompts", "generation"), ("rankings", "preferences")):
        if getattr(options, flag) and task not in options.tasks:
            parser.error(f"--{flag} is for the task {task}. Add that to --tasks.")
    try:
        for planned in [] if options.report_only else [plan(task, options) for task in options.tasks]:
            from benchmarks.study.protocol import complete  # It imports torch, which a report does not need.

            complete(*planned, options.tune_only)
        if not any(options.results.glob("study-*.jsonl")):
            raise CurriError(f"{options.results} holds no results. Run the study first.")
        target = PAGE if options.results.resolve() == RESULTS else options.results / PAGE.name
        page.write(options.results, target)
    except CurriError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"The tables are in {target}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
