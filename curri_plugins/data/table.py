"""Builds and writes datasets. Rows are kept on disk while they are read, so that memory use stays constant."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash
from datasets import Dataset, Features, Json, List, Value

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row

OUTPUT_FORMATS = (".jsonl", ".parquet")
_MESSAGE = {"role": Value("string"), "content": Value("string")}

_ENCODER = json.JSONEncoder(default=str)


def build_dataset(
    rows: Iterable[Row], correction: Callable[[], Callable[[Row], Row] | None] = lambda: None
) -> Dataset | None:
    """Build a `Dataset` from rows, or return None if there are none. Column types are inferred from all the values.

    `correction()` is called after the last row. It may return a function to apply to every row.
    """
    kinds: defaultdict[str, set[str]] = defaultdict(set)
    content = xxhash.xxh3_128()
    with tempfile.TemporaryDirectory() as folder:
        spool = Path(folder, "rows.jsonl")
        with spool.open("wb") as file:
            for row in rows:
                for column, value in row.items():
                    kinds[column].add(_kind(value))
                try:
                    line = f"{json.dumps(row, ensure_ascii=False, default=str)}\n".encode()
                except UnicodeEncodeError as error:
                    raise CurriError(
                        f"the text holds an unpaired surrogate character, {error.object[error.start]!r}. Remove it."
                    ) from None
                content.update(line)
                file.write(line)
        if not kinds:
            return None
        if correct := correction():
            return build_dataset(map(correct, _unspool(str(spool), ())))
        features = Features({column: _feature(found - {"NoneType"}) for column, found in kinds.items()})
        arguments = {"spool": str(spool), "columns": tuple(features)}
        return Dataset.from_generator(_unspool, features, gen_kwargs=arguments, fingerprint=content.hexdigest())


def write_dataset(dataset: Dataset, path: Path) -> None:
    with files.replacing(path) as scratch:
        if path.suffix.lower() == ".parquet":
            dataset.to_parquet(scratch)
        else:  # `to_json` rounds numbers, which would turn close scores into ties.
            with scratch.open("w", encoding="utf-8") as file:
                file.writelines(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in dataset)


def blank_row(columns: Iterable[str]) -> dict[str, Any]:
    # TRL unpacks `chat_template_kwargs`, so a row without them needs an empty dict.
    return {column: {} if column == "chat_template_kwargs" else None for column in columns}


class Spool:
    """A temporary file of JSON records. Add all the records before getting any."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = 0

    def add(self, record: Any) -> int:
        """Append a record, and return the offset at which `get` finds it."""
        offset = self._size
        self._size += self._file.write(f"{_ENCODER.encode(record)}\n".encode())
        return offset

    def get(self, offset: int) -> Any:
        self._file.seek(offset, os.SEEK_SET)
        return json.loads(self._file.readline().decode())


@contextmanager
def spooling() -> Iterator[Spool]:
    with tempfile.TemporaryFile() as file:
        yield Spool(file)


def _unspool(spool: str, columns: tuple[str, ...]) -> Iterator[Row]:
    blank = blank_row(columns)
    with Path(spool).open("rb") as file:
        yield from (blank | json.loads(line) for line in file)


def _kind(value: Any) -> str:
    """Return a name for the type of a value, for `_feature`."""
    if not isinstance(value, list):
        return "str" if isinstance(value, str) else type(value).__name__
    if all(
        isinstance(item, dict) and item.keys() == _MESSAGE.keys() and type(item["content"]) is str for item in value
    ):
        return "messages"
    kinds = {type(item) for item in value}
    if kinds in ({str}, {float}):
        return f"{kinds.pop().__name__} list"
    return "objects" if all(isinstance(item, dict) for item in value) else "list"


def _feature(kinds: set[str]) -> Any:
    """Return the narrowest feature type that can hold values of all these `kinds`."""
    for possible, feature in (
        ({"str"}, Value("string")),
        ({"bool"}, Value("bool")),
        ({"int"}, Value("int64")),
        ({"int", "float"}, Value("float64")),
        ({"messages"}, List(_MESSAGE)),
        ({"str list"}, List(Value("string"))),
        ({"float list"}, List(Value("float64"))),
        ({"messages", "objects"}, List(Json())),  # A struct would give each tool call the keys of all.
    ):
        if kinds <= possible:
            return feature
    return Json()
