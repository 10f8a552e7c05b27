"""Stored files: written whole or not at all, and stamped with the version of their format."""

import itertools
import json
import os
import shutil
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from curri_plugins.base.errors import CurriError

FORMAT_VERSION = 4

RUN_FOLDER = "_curri"
"""In a run's `output_dir`. Hub pushes skip names that begin with an underscore."""

EVALUATIONS = "evaluations"
TRAVERSALS = "traversals.jsonl"
HEALTH = "health.jsonl"
DROPPED = "dropped.jsonl"
NO_SIGNAL = "prompts_without_signal.jsonl"
HELD_OUT = "held_out.jsonl"

Record = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if, and only if, the block succeeds."""
    path = path.resolve()  # A link stays one, and what it points to is replaced.
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def link(source: Path, target: Path) -> None:
    """Hard-link `source` as `target`, or copy it where the file system has no links."""
    with replacing(target) as scratch:
        try:
            scratch.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, scratch)


def check_version(version: Any, path: Path) -> None:
    if not isinstance(version, int):
        raise CurriError(f"{path} has no format version, so curri-plugins did not write it. Move it away.")
    if version > FORMAT_VERSION:
        raise CurriError(
            f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this release reads. "
            "Upgrade with `pip install -U curri-plugins`."
        )


def write_json(path: Path, record: Record) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"version": FORMAT_VERSION, **record}, indent=1) + "\n", encoding="utf-8")


def write_bytes(path: Path, content: bytes | bytearray) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def read_json(path: Path) -> Record:
    return parse(path.read_bytes(), path)


def write_lines(path: Path, records: Iterable[Record]) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(map(as_line, records))


def append_lines(path: Path, records: Iterable[Record]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(map(as_line, records))


def iter_lines(path: Path) -> Iterator[Record]:
    """The records of a log. A last line without its line end was cut short by a kill, and is not a record."""
    with path.open("rb") as file:
        yield from (parse(line, path) for line in file if line.endswith(b"\n"))


def read_lines(path: Path, most: int | None = None) -> list[Record]:
    return list(itertools.islice(iter_lines(path), most))


def read_last_lines(path: Path, most: int) -> list[Record]:
    with path.open("rb") as file:
        return [parse(line, path) for line in deque(file, most) if line.endswith(b"\n")]


def as_line(record: Record) -> str:
    return json.dumps({"version": FORMAT_VERSION, **record} | {"version": FORMAT_VERSION}) + "\n"


def parse(text: bytes, path: Path) -> Record:
    try:
        record = json.loads(text)
    except ValueError as error:
        raise CurriError(f"{path} is damaged or cut short ({error}). Restore it, or move it away.") from error
    check_version(record.pop("version", None) if isinstance(record, dict) else None, path)
    return record
