"""Records set aside on disk, for layouts whose related rows may be anywhere in the file."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any


class Spool:
    """Add all records first, then get them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, 0

    def add(self, record: Any) -> int:
        place = self._size
        self._size += self._file.write(f"{json.dumps(record, default=str)}\n".encode())
        return place

    def get(self, place: int) -> Any:
        self._file.seek(place, os.SEEK_SET)
        return json.loads(self._file.readline())


@contextmanager
def spooling() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)
