"""Keeps the responses of earlier rounds on disk, so that they can be trained on again without a judge call."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from curri_plugins.base import files
from curri_plugins.sampling.groups import Group, Response

# The number of files at which the replay buffer's log is rewritten as one.
_MAX_SEGMENTS = 32


class ReplayBuffer:
    """Keeps the latest `size` responses to each prompt. Every process holds all of them.

    On disk they are an append-only log, split into segment files. A segment that a checkpoint links to never changes
    again. The log is rewritten only when half of its responses have been evicted, or when it has too many segments.
    """

    def __init__(self, size: int, folder: Path, writes: bool) -> None:
        self.size = size
        self._folder = folder
        self._writes = writes
        self._responses: dict[int, deque[Response]] = {}
        self._segments: list[Path] = []
        self._is_sealed = True
        self._segments_created = 0
        self._responses_in_memory = 0
        self._responses_on_disk = 0

    def joined(self, group: Group) -> Group:
        """Return `group` with the earlier responses to its prompt appended."""
        earlier = self._responses.get(group.row)
        return replace(group, responses=[*group.scored, *earlier], replayed=len(earlier)) if earlier else group

    def add(self, groups: Iterable[Group]) -> None:
        self._add([(group.row, group.scored) for group in groups])

    def restore(self, segments: Sequence[Path]) -> None:
        """Load a checkpoint's segments, and delete the files that are in the buffer's folder."""
        if self._writes:
            for stale in self._folder.glob("*.jsonl"):
                stale.unlink()
        for path in segments:
            records = files.read_lines(path)
            self._add([(record["row"], [Response(**each) for each in record["responses"]]) for record in records])

    def seal(self) -> list[Path]:
        """Close the current segment, and return all the segment files in order."""
        self._is_sealed = True
        return list(self._segments)

    def _add(self, entries: Sequence[tuple[int, Sequence[Response]]]) -> None:
        if not entries:
            return
        for row, responses in entries:
            held = self._responses.setdefault(row, deque(maxlen=self.size))
            self._responses_in_memory += min(len(responses), self.size - len(held))
            self._responses_on_disk += len(responses)
            held.extend(responses)
        if self._responses_on_disk > 2 * self._responses_in_memory or len(self._segments) >= _MAX_SEGMENTS:
            old_segments = self._segments
            self._segments = []
            self._is_sealed = True
            self._responses_on_disk = self._responses_in_memory
            self._append(self._responses.items())
            if self._writes:
                for path in old_segments:
                    path.unlink()
        else:
            self._append(entries)

    def _append(self, entries: Iterable[tuple[int, Sequence[Response]]]) -> None:
        if self._is_sealed:
            self._segments_created += 1
            self._is_sealed = False
            self._segments.append(self._folder / f"{self._segments_created:08d}.jsonl")
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            records = ({"row": row, "responses": [each.to_record() for each in held]} for row, held in entries)
            files.append_lines(self._segments[-1], records)
