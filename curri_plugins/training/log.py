"""A run's metrics and its files in `output_dir/_curri`, with the lock that keeps a second run out."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import filelock
import xxhash

from curri_plugins import migrations
from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.text import Row
from curri_plugins.plugins.protocols import Cell

# The columns that the logs show of a row.
_SHOWN = ("prompt", "chosen", "rejected", "score_chosen", "score_rejected")
_EVENTS = "events.jsonl"


class RunLock:
    """Keeps a second run out of a folder. The operating system releases it when the process ends, however it ends."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder.resolve() / ".lock", timeout=0, thread_local=False)
        try:
            self._lock.acquire()
        except (filelock.Timeout, RuntimeError) as error:
            if isinstance(error, NotImplementedError):
                warn(
                    f"The file system of {folder.parent} has no locks, so a second run could overwrite this one. Give "
                    "each run its own output_dir."
                )
                return
            owner = folder.parent if folder.name == files.RUN_FOLDER else folder
            raise CurriError(
                f"Another run is using {owner}, and the two would overwrite each other's files. Give this one "
                "another output_dir, or stop that one's process."
            ) from None

    def release(self) -> None:
        self._lock.release(force=True)


class RunLog:
    """Collects the metrics that we add to the trainer's logs, and writes the files that a report reads."""

    def __init__(self, args: Any, output_dir: Path) -> None:
        self.folder = output_dir / files.RUN_FOLDER
        self.writes: bool = args.should_save
        """Whether this process writes files: the first, or under `save_on_each_node` the first of each node."""
        self.appends = self._is_first_on_its_disk()
        """Whether this process also appends to the logs. A whole file may have two writers, but a log may not."""
        self._lock: RunLock | None = None
        self.write(self._lock_folder)
        self.metrics: dict[str, float] = {}
        """Metrics that are logged at every logging step, with the prefix `curri/`."""
        self.pending_metrics: dict[str, float] = {}
        """Metrics that are logged once, at the next logging step."""
        self._sums: dict[str, list[float]] = {}
        """The sum and the count of each metric that is a mean since the last logging step."""
        self.judged: dict[str, float] = {}
        """Metrics that are logged once, under the names that a judge gave to `log_metric`."""
        self.run_id: str | None = None
        self.journals = {name: bytearray() for name in (_EVENTS, files.TRAVERSALS, files.HEALTH)}
        """The logs that a checkpoint holds. They are kept as text, so that saving does not encode them again."""
        self._settings: files.Record | None = None
        self._latest_traversal: files.Record | None = None

    def claim_folder(self, resumed_from: Path | None, stored: files.Record) -> None:
        """Give the run its id, and set aside what another run left in the folder."""
        self.run_id = stored["run"] if stored else ranks.gather(uuid.uuid4().hex)[0]

        def claim() -> None:
            is_another = not stored or identity.run_id(self.folder) != self.run_id
            if is_another and (earlier := identity.set_aside(self.folder.parent, resumed_from)):
                ranks.notify(f"The files of an earlier run in {self.folder.parent} were moved to {earlier}.")
            identity.write_run_id(self.folder, self.run_id)

        self.write(claim)

    def add_settings(self, **found: Any) -> None:
        """Add values that were determined during the run to the settings in `plan.json`."""
        if self._settings is not None and not found.items() <= self._settings.items():
            self._settings |= found
            self._write_plan()

    def open(self, settings: files.Record, history: list[files.Record]) -> None:
        """Write the files as they stand at this step: empty, or as in the checkpoint."""
        self._settings = settings
        if self.appends:
            for name, text in self.journals.items():
                files.write_bytes(self.folder / name, text)
            files.write_lines(self.folder / "metrics.jsonl", map(_numbers, history))
        self._write_plan()

    def close(self) -> None:
        try:
            self._write_plan()
        finally:
            self._settings = None
            if self._lock:
                self._lock.release()

    def write(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run `action` on the processes that keep logs. If it fails, as on a full disk, every process raises."""
        ranks.on_each(lambda: action(*arguments) if self.appends else None)

    def event(self, kind: str, step: int, **details: Any) -> None:
        self._add(_EVENTS, {"event": kind, "step": step, **details})

    def health(self, record: files.Record) -> None:
        self._add(files.HEALTH, record)

    def copy_metrics(self, entry: files.Record) -> None:
        """Append the trainer's log entry to `metrics.jsonl`. The trainer keeps it only in memory and in checkpoints."""
        if self.appends:
            files.append_lines(self.folder / "metrics.jsonl", [_numbers(entry)])

    def examples(self, rows: Mapping[Cell, Row]) -> None:
        """Write one example row for each cell of the grid."""
        if self.appends:
            records = ({"cell": cell} | _shown(row) for cell, row in rows.items())
            files.write_lines(self.folder / "examples.jsonl", records)

    def dropped(self, rows: Iterable[tuple[int, float, Row]]) -> None:
        """Write the rows that the curriculum drops, given each with its index in the dataset and its score."""
        records = [{"row": index, "distinguishability": score} | _shown(row) for index, score, row in rows]
        if self.appends and records:
            files.write_lines(self.folder / files.DROPPED, records)

    def forget(self, kind: str, step: int) -> None:
        """Remove an event that a resumed run is going to log again."""
        kept = (event for event in self._records(_EVENTS) if (event["event"], event["step"]) != (kind, step))
        self._replace(_EVENTS, kept)

    def traversal(self, plan: files.Record) -> None:
        """Record the curriculum's plan, unless a checkpoint already has it."""
        if not self.planned(plan["round"]):
            is_first = self._latest_traversal is None
            self._latest_traversal = plan
            self._add(files.TRAVERSALS, plan)
            if is_first:
                self._write_plan()
        elif plan["round"] is None and plan["steps"] != self._records(files.TRAVERSALS)[-1]["steps"]:
            # The resumed run has more steps.
            self._replace(files.TRAVERSALS, [plan])
            self.write(files.write_lines, self.folder / files.TRAVERSALS, [plan])

    def planned(self, round: int | None) -> files.Record | None:
        """Return the recorded plan of this round, if there is one. None stands for a run without rounds."""
        latest = self._latest_traversal
        return latest if latest and latest["round"] == round else None

    def add_to_mean(self, name: str, total: float, count: int) -> None:
        """Add to a metric that is a mean. If nothing is added between two logging steps, it keeps its value."""
        if count:
            earlier = self._sums.get(name, (0, 0))
            self._sums[name] = [earlier[0] + total, earlier[1] + count]

    def take_metrics(self) -> dict[str, float]:
        """Return the metrics for a logging step, and clear those that are logged once."""
        self.metrics |= {name: total / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        ours = self.metrics | self.pending_metrics
        metrics = self.judged | {f"curri/{name}": value for name, value in ours.items()}
        self.pending_metrics = {}
        self.judged = {}
        return metrics

    def state_dict(self) -> files.Record:
        digest = xxhash.xxh3_64_hexdigest(self.journals[_EVENTS])
        return {
            "metrics": self.metrics,
            "pending_metrics": self.pending_metrics,
            "judged": self.judged,
            "sums": self._sums,
            "digest": digest,
        }

    def restore(self, state: files.Record, folder: Path, keeps_plan: bool) -> None:
        self.metrics = state["metrics"]
        self.pending_metrics = state["pending_metrics"]
        self.judged = state["judged"]
        self._sums = state["sums"]
        for name in self.journals:
            self._replace(name, migrations.journal(folder / name, state))
        if keeps_plan:
            self._latest_traversal = next(reversed(self._records(files.TRAVERSALS)), None)

    def _add(self, name: str, record: files.Record) -> None:
        self.journals[name] += files.as_line(record).encode()
        if self.appends:
            files.append_lines(self.folder / name, [record])

    def _records(self, name: str) -> list[files.Record]:
        return [files.parse(bytes(line), self.folder / name) for line in self.journals[name].splitlines()]

    def _replace(self, name: str, records: Iterable[files.Record]) -> None:
        self.journals[name] = bytearray("".join(map(files.as_line, records)).encode())

    def _write_plan(self) -> None:
        if self.writes and self._settings is not None:
            plan = {"settings": dict(sorted(self._settings.items())), "traversals": self._records(files.TRAVERSALS)}
            files.write_json(self.folder / "plan.json", plan)

    def _lock_folder(self) -> None:
        self._lock = RunLock(self.folder)
        for scratch in self.folder.rglob(".*.tmp"):  # Left by a kill, and as large as a model.
            scratch.unlink()

    def _is_first_on_its_disk(self) -> bool:
        """Return whether this process writes files, and no earlier process that does shares its file system."""
        marker = self.folder / f".{uuid.uuid4().hex}"

        def leave_marker() -> Path | None:
            if not self.writes:
                return None
            self.folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
            return marker

        markers = ranks.on_each(leave_marker)[: ranks.index()]
        is_first = self.writes and not any(other and (self.folder / other.name).exists() for other in markers)
        ranks.gather(None)  # Wait until every process has looked.
        marker.unlink(missing_ok=True)
        return is_first


def _shown(row: Row) -> files.Record:
    return {name: row.get(name) for name in _SHOWN}


def _numbers(entry: files.Record) -> files.Record:
    return {name: value for name, value in entry.items() if isinstance(value, int | float)}
