"""What a run tells the world: its metrics, and the files in `output_dir/_curri`."""

import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from curri_plugins import files, ranks
from curri_plugins.plugins.protocols import Cell, Row

_SHOWN = ("prompt", "chosen", "rejected", "score_chosen", "score_rejected")


class RunLog:
    def __init__(self, args: Any) -> None:
        self.folder = Path(args.output_dir, files.RUN_FOLDER)
        self.writes: bool = args.should_save
        """Whether this process writes files: the first, or under `save_on_each_node` the first of each node."""
        self.appends = self._is_first_on_its_disk()
        """Whether it also adds to logs. Whole files may have two writers; a log may not."""
        self.metrics: dict[str, float] = {}
        """Logged at every logging step."""
        self.news: dict[str, float] = {}
        """Logged once, at the next logging step."""
        self._settings: files.Record = {}
        self._events: list[files.Record] = []
        self._traversals: list[files.Record] = []

    def open(self, settings: files.Record, history: list[files.Record], is_fresh: bool) -> None:
        """Write the files as they stand at this step: empty, or as in the checkpoint."""
        self._settings = settings
        if self.appends:
            files.write_lines(self.folder / "events.jsonl", self._events)
            files.write_lines(self.folder / "metrics.jsonl", map(_numbers, history))
            (self.folder / "examples.jsonl").unlink(missing_ok=True)
            if is_fresh and (evaluations := self.folder / files.EVALUATIONS).exists():  # Of another model.
                evaluations.rename(evaluations.with_suffix(f".earlier-{uuid.uuid4().hex[:6]}"))
        self._write_plan()

    def write(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run `action` on the processes that keep logs. If it fails, on a full disk say, all stop."""
        ranks.on_each(lambda: action(*arguments) if self.appends else None)

    def event(self, kind: str, step: int, **details: Any) -> None:
        self._events.append({"event": kind, "step": step, **details})
        if self.appends:
            files.append_lines(self.folder / "events.jsonl", self._events[-1:])

    def copy_log(self, entry: files.Record) -> None:
        """The trainer keeps its logs in memory and in checkpoints only, where a report cannot count on them."""
        if self.appends:
            files.append_lines(self.folder / "metrics.jsonl", [_numbers(entry)])

    def examples(self, rows: Mapping[Cell, Row]) -> None:
        if self.appends:
            records = ({"cell": cell} | {name: row.get(name) for name in _SHOWN} for cell, row in rows.items())
            files.write_lines(self.folder / "examples.jsonl", records)

    def forget(self, kind: str, step: int) -> None:
        self._events = [event for event in self._events if (event["event"], event["step"]) != (kind, step)]

    def traversal(self, plan: files.Record) -> None:
        if not self.planned(plan["round"]):
            self._traversals.append(plan)
            self._write_plan()

    def planned(self, round: int | None) -> files.Record | None:
        return next((plan for plan in self._traversals if plan["round"] == round), None)

    def take_metrics(self) -> dict[str, float]:
        metrics, self.news = self.metrics | self.news, {}
        return {f"curri/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> files.Record:
        return {"metrics": self.metrics, "news": self.news, "events": self._events, "traversals": self._traversals}

    def load_state_dict(self, state: files.Record) -> None:
        self.metrics, self.news = state["metrics"], state["news"]
        self._events, self._traversals = state["events"], state["traversals"]

    def _write_plan(self) -> None:
        if self.writes:
            files.write_json(self.folder / "plan.json", {"settings": self._settings, "traversals": self._traversals})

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
        for scratch in self.folder.rglob(".*.tmp") if is_first else ():  # Left by a kill, and as large as a model.
            scratch.unlink()
        ranks.gather(None)  # All have looked.
        marker.unlink(missing_ok=True)
        return is_first


def _numbers(entry: files.Record) -> files.Record:
    return {name: value for name, value in entry.items() if isinstance(value, int | float)}
