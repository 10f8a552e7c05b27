"""The responses that earlier rounds had judged, to be trained on again at no judge call."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from curri_plugins.base import files
from curri_plugins.sampling.groups import Group, Response

_MAX_SEGMENTS = 32


class ReplayBuffer:
    """Each prompt's latest `size` responses. Every process holds them all.

    On disk they are a log in segments. A segment that a checkpoint links to never changes again, and the log is
    rewritten only when half of it has been evicted.
    """

    def __init__(self, size: int, folder: Path, writes: bool) -> None:
        self.size, self._folder, self._writes = size, folder, writes
        self._responses: dict[int, deque[Response]] = {}
        self._segments = list[Path]()
        self._is_sealed = True
        self._made = self._held = self._logged = 0

    def joined(self, group: Group) -> Group:
        """`group`, with what was judged for its prompt before."""
        earlier = self._responses.get(group.row)
        return replace(group, responses=[*group.scored, *earlier], replayed=len(earlier)) if earlier else group

    def add(self, groups: Iterable[Group]) -> None:
        self._add([(group.row, group.scored) for group in groups])

    def restore(self, segments: Sequence[Path]) -> None:
        for later in self._folder.glob("*.jsonl") if self._writes else ():
            later.unlink()
        for path in segments:
            records = files.read_lines(path)
            self._add([(record["row"], [Response(**each) for each in record["responses"]]) for record in records])

    def seal(self) -> list[Path]:
        """The files that hold it all, in order."""
        self._is_sealed = True
        return list(self._segments)

    def _add(self, entries: Sequence[tuple[int, Sequence[Response]]]) -> None:
        if not entries:
            return
        for row, responses in entries:
            held = self._responses.setdefault(row, deque(maxlen=self.size))
            self._held += min(len(responses), self.size - len(held))
            self._logged += len(responses)
            held.extend(responses)
        if self._logged > 2 * self._held or len(self._segments) >= _MAX_SEGMENTS:
            earlier, self._segments, self._is_sealed, self._logged = self._segments, [], True, self._held
            self._append(self._responses.items())
            for path in earlier if self._writes else ():
                path.unlink()
        else:
            self._append(entries)

    def _append(self, entries: Iterable[tuple[int, Sequence[Response]]]) -> None:
        if self._is_sealed:
            self._made, self._is_sealed = self._made + 1, False
            self._segments.append(self._folder / f"{self._made:08d}.jsonl")
        if self._writes:
            self._folder.mkdir(parents=True, exist_ok=True)
            records = ({"row": row, "responses": [each.to_record() for each in held]} for row, held in entries)
            files.append_lines(self._segments[-1], records)
