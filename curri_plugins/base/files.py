"""Atomic reading and writing of stored files, which carry the version of their format."""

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

# The folder for our files in a run's `output_dir`. Pushes to the Hub skip names that begin with an underscore.
RUN_FOLDER = "_curri"

EVALUATIONS = "evaluations"
TRAVERSALS = "traversals.jsonl"
HEALTH = "health.jsonl"
DROPPED = "dropped.jsonl"
NO_SIGNAL = "prompts_without_signal.jsonl"
HELD_OUT = "held_out.jsonl"
HELD_OUT_REWARD = "held_out_reward.json"

Record = dict[str, Any]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    path = path.resolve()  # Keep a symbolic link, and replace the file that it points to.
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
    """Raise an error if a file has no format version, or a newer one than this release reads."""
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
    """Yield the records of a log. A last line without a newline is skipped: a kill interrupted its write."""
    with path.open("rb") as file:
        yield from (parse(line, path) for line in file if line.endswith(b"\n"))


def read_lines(path: Path, most: int | None = None) -> list[Record]:
    return list(itertools.islice(iter_lines(path), most))


def read_last_lines(path: Path, most: int) -> list[Record]:
    with path.open("rb") as file:
        return [parse(line, path) for line in deque(file, most) if line.endswith(b"\n")]


def as_line(record: Record) -> str:
    """Return a record as a line of JSON. The version comes first, and overrides any in the record."""
    return json.dumps({"version": FORMAT_VERSION, **record} | {"version": FORMAT_VERSION}) + "\n"


def parse(text: bytes, path: Path) -> Record:
    """Parse one stored record, and check and remove its version. `path` is used in error messages."""
    try:
        record = json.loads(text)
    except ValueError as error:
        raise CurriError(f"{path} is damaged or cut short ({error}). Restore it, or move it away.") from error
    check_version(record.pop("version", None) if isinstance(record, dict) else None, path)
    return record
