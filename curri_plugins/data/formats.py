"""One file as a stream of records, by its format."""

import codecs
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow.parquet

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.data import sheets, workbooks

Located = Iterator[tuple[str, Any]]

_JSON = (".jsonl", ".json", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FORMATS = (*_JSON, ".csv", ".tsv", ".txt", *_WORKBOOKS, ".parquet")

_UTF_8 = "utf-8-sig"
_OTHER_ENCODING = (
    "Save it as UTF-8, or name its encoding: encoding='utf-16' for Excel's Unicode text, encoding='cp1252' for its "
    "Western CSV. The commands take --encoding."
)
_PARQUET_ROWS = 16  # At a time. One long cell can be stored once, and stand in every row.
_SPACE = re.compile(r"\s*")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_workbook(path: Path) -> bool:
    return format_of(path) in _WORKBOOKS


def codec_of(encoding: str) -> str:
    try:
        return _UTF_8 if (name := codecs.lookup(encoding).name) == "utf-8" else name
    except (LookupError, TypeError):
        raise CurriError(f"encoding={encoding!r} is not known. Name one such as 'cp1252' or 'utf-16'.") from None


def check_needs_no_encoding(encoding: str, what: object) -> None:
    if encoding != _UTF_8:
        raise CurriError(f"{what} is no text file, so encoding={encoding!r} has no effect. Remove it.")


def read_file(path: Path, split: str | None, header: sheets.Header, encoding: str) -> Located:
    kind = format_of(path)
    if kind not in FORMATS:
        raise CurriError(f"{path} is in no format that we read. Save it as one of {', '.join(FORMATS)}.")
    if split not in (None, "train") and kind not in _WORKBOOKS:
        raise CurriError(f"split={split!r} was given, but {path} is one file and has no splits. Remove it.")
    try:
        if kind in (".parquet", *_WORKBOOKS):
            check_needs_no_encoding(encoding, path)
            yield from _read_parquet(path) if kind == ".parquet" else workbooks.read_workbook(path, split, header)
        elif kind in _JSON:
            yield from _read_json(path, encoding)
        elif kind == ".txt":
            yield from _read_text(path, header, encoding)
        else:
            yield from sheets.read_csv(lambda: _lines(path, encoding), path, header)
    except UnicodeError as error:
        name = "UTF-8" if encoding == _UTF_8 else encoding
        raise CurriError(f"{path} is not {name} text ({error}). {_OTHER_ENCODING}") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise CurriError(f"{path} cannot be read: {error}") from error


def _open(path: Path, encoding: str) -> IO[str]:
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else path.open(encoding=encoding)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    empty = limits.EmptyRows(path)
    with _open(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_CHARACTERS + 1), ""), 1):
            if len(line) > limits.MAX_CHARACTERS:
                raise CurriError(f"{path}, line {number} {limits.TOO_LONG}. Put one row a line.")
            if number == 1 and "\0" in line:
                raise UnicodeError("it holds null characters")
            empty.count(not line.strip(' \t\r\n,;|"{}[]'), len(line))
            yield line.removeprefix("\ufeff") if number == 1 else line


def _read_text(path: Path, header: sheets.Header, encoding: str) -> Located:
    """A table, as Excel saves text; or one prompt a line."""
    start = [*itertools.islice(_lines(path, encoding), sheets.ROWS_ABOVE_HEADER)]
    if sheets.is_table(start, header):
        yield from sheets.read_csv(lambda: _lines(path, encoding), path, header)
    elif "".join(start).lstrip().startswith('{"'):
        yield from _read_json(path, encoding)
    else:
        lines = (
            (f"{path}, line {n}", line.strip()) for n, line in enumerate(_lines(path, encoding), 1) if line.strip()
        )
        yield from (located for n, located in enumerate(lines) if n or not header.names_prompt(located[1]))


def _read_json(path: Path, encoding: str) -> Located:
    """One record a line, one list of records, or records that each take several lines."""
    with _open(path, encoding) as file:
        start = file.read(4096).lstrip("\ufeff \t\r\n")
    if start.startswith("[") or re.match(r"\{[ \t]*\n", start):
        with _open(path, encoding) as file:
            yield from _JsonStream(file, path).records()
        return
    for number, line in enumerate(_lines(path, encoding), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                record = json.loads(line)
            except RecursionError:
                raise CurriError(f"{place} {limits.TOO_DEEP}") from None
            except ValueError as error:
                raise CurriError(f"{place} is not valid JSON: {error}. Correct or remove it.") from None
            yield place, record


class _JsonStream:
    """Holds one record of the file at a time. ijson would refuse the NaN that Python writes for a missing value."""

    _CHUNK = 2**20

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path, self._empty = file, path, limits.EmptyRows(path)
        self._text, self._position = file.read(self._CHUNK).removeprefix("\ufeff"), 0
        self._decoder = json.JSONDecoder()

    def records(self) -> Located:
        is_list = self._skip("[")
        for number in itertools.count(1):
            place = f"{self._path}, record {number}"
            if is_list and self._skip("]"):
                if self._peek():
                    raise CurriError(f"{self._path} goes on after its list ends. Save one list, or one object a line.")
                return
            if not is_list and not self._peek():
                return
            if is_list and number > 1 and not self._skip(","):
                raise CurriError(f"{place} is not valid JSON: a comma or the list's end must come before it.")
            record = self._value(place)
            if not self._empty.count(record in ({}, [], None)):
                yield place, record

    def _peek(self) -> str:
        while (space := _SPACE.match(self._text, self._position)) and space.end() == len(self._text):
            self._empty.count(True, space.end() - self._position)
            self._text, self._position = self._file.read(self._CHUNK), 0
            if not self._text:
                return ""
        self._position = space.end() if space else self._position
        return self._text[self._position]

    def _skip(self, character: str) -> bool:
        is_there = self._peek() == character
        self._position += is_there
        return is_there

    def _value(self, place: str) -> Any:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except RecursionError:
                raise CurriError(f"{place} {limits.TOO_DEEP}") from None
            except ValueError as error:
                rest = self._text[self._position :]
                is_cut = getattr(error, "pos", 0) > len(self._text) - 10 or "Unterminated" in str(error)
                if is_cut and len(rest) > limits.MAX_CHARACTERS:
                    raise CurriError(f"{place} {limits.TOO_LONG}. Shorten or remove it.") from None
                if not (is_cut and (more := self._file.read(self._CHUNK))):
                    cause = getattr(error, "msg", error)
                    raise CurriError(f"{place} is not valid JSON: {cause}. Correct or remove it.") from None
                self._text, self._position = rest + more, 0
            else:
                self._position = end
                return value


def _read_parquet(path: Path) -> Located:
    file, number = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False), 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):  # What can be told without unpacking a page.
            too_long = chunk.total_uncompressed_size > 4 * limits.MAX_CHARACTERS * max(group.num_rows, 1)
            if too_long or chunk.num_values > limits.MAX_VALUES * max(group.num_rows, 1):
                raise CurriError(f"{path} holds a cell that {limits.TOO_LONG}, in {chunk.path_in_schema}. Remove it.")
    empty = limits.EmptyRows(path)
    for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False):
        for offset in range(len(batch)) if batch.nbytes > 4 * limits.MAX_CHARACTERS else ():
            if any(column.nbytes > 4 * limits.MAX_CHARACTERS for column in batch.slice(offset, 1).columns):
                raise CurriError(f"{path}, row {number + offset + 1} holds a cell that {limits.TOO_LONG}. Remove it.")
        for record in batch.to_pylist():
            number += 1
            if not empty.count(all(value is None for value in record.values())):
                yield f"{path}, row {number}", record
