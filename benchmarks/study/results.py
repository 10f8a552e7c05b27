"""A task's finished runs, one JSON line each."""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock

from benchmarks.study.arms import Arm
from benchmarks.study.settings import Settings
from curri_plugins import CurriError, files

Record = dict[str, Any]


class Results:
    """Several processes may add to one file, if each has arms of its own."""

    def __init__(self, folder: Path, task: str) -> None:
        self.task, self.path = task, folder / f"study-{task}.jsonl"
        self.records = self._read()

    def find(self, arm: str, phase: str, **more: Any) -> list[Record]:
        wanted = {"arm": arm, "phase": phase, **more}
        return [record for record in self.records if wanted.items() <= record.items()]

    def best_rate(self, arm: str) -> float:
        """By the mean objective on the validation split; of equals, the lowest."""
        objectives = defaultdict(list)
        for record in self.find(arm, "tuning"):
            objectives[record["learning_rate"]].append(record["validation"]["objective"])
        return max(sorted(objectives), key=lambda rate: fmean(objectives[rate]))

    def check_fits(self, settings: Settings, arms: list[Arm]) -> None:
        for arm in arms:
            wanted = describe(settings, arm)
            for record in self.find(arm.name, "tuning") or self.records[:1]:
                names = wanted.keys() if record["arm"] == arm.name else wanted.keys() - {"method"}
                if name := next((name for name in names if record["settings"].get(name) != wanted[name]), None):
                    raise CurriError(
                        f"{self.path} has a run of {record['arm']} with {name}={record['settings'].get(name)}, not "
                        f"{wanted[name]}. Give --results another folder."
                    )

    def add(self, record: Record) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            self.records = [*self._read(), _rounded({"task": self.task} | record)]
            files.write_lines(self.path, self.records)

    def _read(self) -> list[Record]:
        return files.read_lines(self.path) if self.path.exists() else []


def describe(settings: Settings, arm: Arm) -> Record:
    """The number of seeds is left out, so that more can be added. Of a data file, only the name is kept."""
    described = {name: value for name, value in asdict(settings).items() if name != "seeds"}
    if described.get("data"):
        described["data"] = Path(described["data"]).name
    return json.loads(json.dumps(described | {"method": arm.method}))


def _rounded(record: Record) -> Record:
    kept = {name: record[name] for name in ("settings", "learning_rate")}
    return json.loads(json.dumps(record), parse_float=lambda digits: float(f"{float(digits):.5g}")) | kept
