"""Run the study, and write its tables and plots: `python -m benchmarks.study`. See `docs/evidence.md`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.study import online, page, papers, pretrained, protocol, running, verifiable, whole
from curri_plugins.base import files

# For the processes of --devices, with glibc. Page faults would take nearly half of a stock run's time.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def main(arguments: Sequence[str] | None = None) -> None:
    known = [whole.NAME, pretrained.NAME, *protocol.TASKS, *papers.TASKS, *verifiable.TASKS, *online.TASKS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.study", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"{', '.join(known)}. With none, only the tables")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the folder of the files that people labelled")
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="a run that is here is not repeated")
    parser.add_argument("--results", type=Path, default=page.RESULTS)
    parser.add_argument("--devices", nargs="+", help="as for curri compare")
    parser.add_argument("--tune_only", action="store_true", help="leave the test split unread, and keep no results")
    parser.add_argument("--only", nargs="+", choices=whole.TASKS, default=[*whole.TASKS], help="of no_settings' tasks")
    options = parser.parse_args(arguments)
    if unknown := set(options.tasks) - set(known):
        parser.error(f"there is no task {min(unknown)!r}. Choose from: {', '.join(known)}")
    os.environ["CURRI_CACHE"] = str(options.runs / "cache")  # Or another study's scores would shorten these runs.
    os.environ.update(_KEEP_FREED_MEMORY)
    for name in options.tasks:
        if summary := _run(name, options):
            files.write_json(options.results / f"{name}.json", summary)
    if not options.tune_only:
        page.write(options.results)


def _run(name: str, options: argparse.Namespace) -> files.Record | None:
    folder, processes = options.runs / name, len(options.devices or ["cpu"])
    if name == whole.NAME:
        found = whole.run(options.runs, options.data, options.tune_only, processes, options.only)
        path = options.results / f"{name}.json"
        earlier = files.read_json(path)["tasks"] if path.exists() else {}
        return found and {"trials": whole.TRIALS, "seeds": whole.SEEDS, "tasks": earlier | found}
    if name == pretrained.NAME:
        return pretrained.run(folder, processes)
    if name in online.TASKS:
        return online.run(name, folder, options.data, processes)
    if name in verifiable.TASKS:
        return verifiable.run(verifiable.TASKS[name], folder, options.tune_only, processes)
    task = (protocol.TASKS | papers.TASKS)[name]
    result = running.run(task, folder, options.data, 0 if options.tune_only else task.seeds, options.devices)
    return None if options.tune_only else running.summarise(task, result, folder)


if __name__ == "__main__":
    main()
