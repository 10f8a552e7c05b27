"""The file of a round's groups. It grows as `*.partial.jsonl`, so that a stop loses nothing already judged."""

from collections.abc import Sequence
from pathlib import Path

from curri_plugins import migrations
from curri_plugins.base import files
from curri_plugins.sampling.groups import Group


class RoundFile:
    def __init__(self, folder: Path, round: int) -> None:
        self.path = folder / f"round-{round:04d}.jsonl"
        self.partial = self.path.with_suffix(".partial.jsonl")

    def may_have_older_key(self) -> bool:
        return any(migrations.is_keyed_by_all_weights(path) for path in (self.partial, self.path) if path.exists())

    def salvage(self, keys: Sequence[str], also_finished: bool) -> list[Group]:
        """The groups that an earlier attempt, with the same weights, prompts and settings, has left."""
        for path in (self.partial, self.path)[: 1 + also_finished]:
            records = files.read_lines(path) if path.exists() else []
            # Only whole chunks: the rest then fall into the same batches, and so round the same, as without a stop.
            while records and not records[-1]["ends_chunk"]:
                records.pop()
            if records and records[0]["key"] in keys:
                return [Group.from_record(record) for record in records]
        return []

    def begin(self, key: str, salvaged: Sequence[Group]) -> None:
        files.write_lines(self.partial, _records(key, salvaged))

    def add(self, key: str, chunk: Sequence[Group]) -> None:
        files.append_lines(self.partial, _records(key, chunk))

    def finish(self, key: str, groups: Sequence[Group]) -> None:
        files.write_lines(self.path, _records(key, groups))
        self.partial.unlink()


def read_groups(path: Path) -> list[Group]:
    return [Group.from_record(record) for record in files.iter_lines(path)]


def _records(key: str, chunk: Sequence[Group]) -> list[files.Record]:
    return [{**group.to_record(), "key": key, "ends_chunk": group is chunk[-1]} for group in chunk]
