"""What a run tells the world: its metrics, and the files in `output_dir/_curri`."""

import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from curri_plugins import migrations
from curri_plugins.base import files, identity, ranks
from curri_plugins.base.text import Row
from curri_plugins.plugins.protocols import Cell
from curri_plugins.training.state.lock import RunLock

_SHOWN = ("prompt", "chosen", "rejected", "score_chosen", "score_rejected")
_EVENTS = "events.jsonl"


class RunLog:
    def __init__(self, args: Any, output_dir: Path) -> None:
        self.folder = output_dir / files.RUN_FOLDER
        self.writes: bool = args.should_save
        """Whether this process writes files: the first, or under `save_on_each_node` the first of each node."""
        self.appends = self._is_first_on_its_disk()
        """Whether it also adds to logs. Whole files may have two writers; a log may not."""
        self._lock: RunLock | None = None
        self.write(self._claim)
        self.metrics: dict[str, float] = {}
        """Logged at every logging step."""
        self.pending_metrics: dict[str, float] = {}
        """Logged once, at the next logging step."""
        self._sums: dict[str, list[float]] = {}
        """Of each metric that is a mean since the last logging step, the sum and the count."""
        self.judged: dict[str, float] = {}
        """Logged once, under the names that a judge gave to `log_metric`."""
        self.run_id: str | None = None
        self.journals = {name: bytearray() for name in (_EVENTS, files.TRAVERSALS, files.HEALTH)}
        """The logs that a checkpoint holds. They are kept as text, so that saving does not encode them again."""
        self._settings: files.Record | None = None
        self._latest_traversal: files.Record | None = None

    def identify(self, resumed_from: Path | None, state: files.Record | None) -> None:
        """Make the folder this run's own. `state` is ours in the checkpoint that is resumed."""
        self.run_id = state["run"] if state else ranks.gather(uuid.uuid4().hex)[0]

        def claim() -> None:
            is_another = state is None or identity.run_id(self.folder) != self.run_id
            if is_another and (earlier := identity.set_aside(self.folder.parent, resumed_from)):
                ranks.notify(f"What an earlier run left in {self.folder.parent} is now in {earlier}.")
            identity.write_run_id(self.folder, self.run_id)

        self.write(claim)

    def add_settings(self, **found: Any) -> None:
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
        """Run `action` on the processes that keep logs. If it fails, on a full disk say, all stop."""
        ranks.on_each(lambda: action(*arguments) if self.appends else None)

    def event(self, kind: str, step: int, **details: Any) -> None:
        self._add(_EVENTS, {"event": kind, "step": step, **details})

    def health(self, record: files.Record) -> None:
        self._add(files.HEALTH, record)

    def copy_log(self, entry: files.Record) -> None:
        """The trainer keeps its logs in memory and in checkpoints only, where a report cannot count on them."""
        if self.appends:
            files.append_lines(self.folder / "metrics.jsonl", [_numbers(entry)])

    def examples(self, rows: Mapping[Cell, Row]) -> None:
        if self.appends:
            records = ({"cell": cell} | {name: row.get(name) for name in _SHOWN} for cell, row in rows.items())
            files.write_lines(self.folder / "examples.jsonl", records)

    def dropped(self, rows: Iterable[tuple[int, float, Row]]) -> None:
        """Each one's number in the dataset, its score, and itself."""
        records = [{"row": n, "distinguishability": score} | {k: row.get(k) for k in _SHOWN} for n, score, row in rows]
        if self.appends and records:
            files.write_lines(self.folder / files.DROPPED, records)

    def forget(self, kind: str, step: int) -> None:
        self._replace(_EVENTS, (e for e in self._records(_EVENTS) if (e["event"], e["step"]) != (kind, step)))

    def traversal(self, plan: files.Record) -> None:
        if not self.planned(plan["round"]):
            is_first, self._latest_traversal = self._latest_traversal is None, plan
            self._add(files.TRAVERSALS, plan)
            if is_first:
                self._write_plan()
        elif (
            plan["round"] is None and plan["steps"] != self._records(files.TRAVERSALS)[-1]["steps"]
        ):  # It was made longer.
            self._replace(files.TRAVERSALS, [plan])
            self.write(files.write_lines, self.folder / files.TRAVERSALS, [plan])

    def planned(self, round: int | None) -> files.Record | None:
        latest = self._latest_traversal
        return latest if latest and latest["round"] == round else None

    def add_to_mean(self, name: str, total: float, count: int) -> None:
        """With nothing new by a logging step, the metric keeps its value."""
        if count:
            earlier = self._sums.get(name, (0, 0))
            self._sums[name] = [earlier[0] + total, earlier[1] + count]

    def take_metrics(self) -> dict[str, float]:
        self.metrics |= {name: total / count for name, (total, count) in self._sums.items()}
        self._sums = {}
        metrics, self.pending_metrics = self.metrics | self.pending_metrics, {}
        judged, self.judged = self.judged, {}
        return judged | {f"curri/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> files.Record:
        digest = xxhash.xxh3_64_hexdigest(self.journals[_EVENTS])
        return {
            "metrics": self.metrics,
            "pending_metrics": self.pending_metrics,
            "judged": self.judged,
            "sums": self._sums,
            "digest": digest,
        }

    def restore(self, state: files.Record, folder: Path) -> None:
        self.metrics, self.pending_metrics, self.judged = state["metrics"], state["pending_metrics"], state["judged"]
        self._sums = state["sums"]
        for name in self.journals:
            self._replace(name, migrations.journal(folder / name, state))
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

    def _claim(self) -> None:
        self._lock = RunLock(self.folder)
        for scratch in self.folder.rglob(".*.tmp"):  # Left by a kill, and as large as a model.
            scratch.unlink()

    def _is_first_on_its_disk(self) -> bool:
        marker = self.folder / f".{uuid.uuid4().hex}"

        def leave_marker() -> Path | None:
            if not self.writes:
                return None
            self.folder.mkdir(parents=True, exist_ok=True)
            marker.touch()
            return marker

        markers = ranks.on_each(leave_marker)[: ranks.index()]
        is_first = self.writes and not any(other and (self.folder / other.name).exists() for other in markers)
        ranks.gather(None)  # All have looked.
        marker.unlink(missing_ok=True)
        return is_first


def _numbers(entry: files.Record) -> files.Record:
    return {name: value for name, value in entry.items() if isinstance(value, int | float)}
