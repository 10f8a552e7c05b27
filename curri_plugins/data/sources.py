"""Reads a file, a folder, a dataset on the Hub or a `Dataset` as a stream of records with their locations."""

import codecs
import gzip
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow.parquet

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.data import sheets, workbooks
from curri_plugins.data.sheets import Header

# The location of each record, for error messages, and the record.
Located = Iterator[tuple[str, Any]]

_JSON = (".jsonl", ".json", ".ndjson")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_FORMATS = (*_JSON, ".csv", ".tsv", ".txt", *_WORKBOOKS, ".parquet")

_UTF_8 = "utf-8-sig"
_ENCODING_REMEDY = (
    "Save it as UTF-8, or name its encoding: encoding='utf-16' for Excel's Unicode text, encoding='cp1252' for its "
    "Western CSV. The commands take --encoding."
)
# The number of rows that are decoded at a time. It is small because Parquet can store one long cell once and repeat it
# in every row.
_PARQUET_ROWS = 16
_SPACE = re.compile(r"\s*")

# The name of a split in a file's path.
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|uation)?(?![a-z])")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_SPLIT_ALIASES = {"validation": ("valid", "val", "dev"), "test": ("eval",)}
# Metadata files that may be in a folder of data files.
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json")


def is_workbook(path: Path) -> bool:
    return _format_of(path) in _WORKBOOKS


def read_source(
    source: Any,
    split: str | None = None,
    columns: Any = None,
    encoding: str = "utf-8",
    quoting: str = "auto",
) -> Located:
    """Return the records of any supported source, with their locations.

    The names in the user's `columns` help to find the header of a table.
    """
    header = Header(columns or {}, quoting)
    encoding = _codec_of(encoding)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return _read_file(path, split, header, encoding)
        source = _open_folder(path) if path.is_dir() else _open_hub(str(source))
    if isinstance(source, Mapping) and all(isinstance(part, datasets.Dataset | list) for part in source.values()):
        source = source[_choose_split(list(source), split)]
    elif split not in (None, "train"):
        raise CurriError(f"split={split!r} was given, but the source has no splits. Remove it.")
    if isinstance(source, list) and source and all(isinstance(item, Path) for item in source):
        return itertools.chain.from_iterable(_read_file(path, None, header, encoding) for path in source)
    _check_needs_no_encoding(encoding, "The source")
    if isinstance(source, datasets.Dataset):
        source = source.with_format(None)
    if not isinstance(source, Iterable) or isinstance(source, Mapping) or hasattr(source, "iloc"):
        raise CurriError(f"A {type(source).__name__} cannot be read. Pass a file, a folder, a hub name or a Dataset.")
    return ((f"row {number} (from 0)", record) for number, record in enumerate(source))


def every_row(stream: datasets.IterableDataset) -> Iterator[Row]:
    """Iterate over all rows of a stream. In a data loader's worker, a plain loop would see only some shards."""
    return (
        dict(zip(batch, row, strict=True)) for batch in stream.iter(64) for row in zip(*batch.values(), strict=True)
    )


def looks_like_hub_name(name: str) -> bool:
    is_file = _format_of(Path(name)) in _FORMATS
    return not is_file and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


def is_saved(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote the folder."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def is_loaded_by_datasets(folder: Path) -> bool:
    """Return whether only `datasets.load_dataset` can read a folder.

    That is the case if its dataset card lists the files, or if no file has a known format.
    """
    return _has_configs(folder) or not _data_files(folder)


def _format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _codec_of(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise CurriError(f"encoding={encoding!r} is not known. Name one such as 'cp1252' or 'utf-16'.") from None
    return _UTF_8 if name == "utf-8" else name


def _check_needs_no_encoding(encoding: str, what: object) -> None:
    if encoding != _UTF_8:
        raise CurriError(f"{what} is not a text file, so encoding={encoding!r} has no effect. Remove it.")


def _read_file(path: Path, split: str | None, header: Header, encoding: str) -> Located:
    kind = _format_of(path)
    if kind not in _FORMATS:
        raise CurriError(f"{path} is not in a supported format. Save it as one of {', '.join(_FORMATS)}.")
    if split not in (None, "train") and kind not in _WORKBOOKS:
        raise CurriError(f"split={split!r} was given, but {path} is one file and has no splits. Remove it.")
    try:
        if kind in (".parquet", *_WORKBOOKS):
            _check_needs_no_encoding(encoding, path)
            yield from _read_parquet(path) if kind == ".parquet" else workbooks.read_workbook(path, split, header)
        elif kind in _JSON:
            yield from _read_json(path, encoding)
        elif kind == ".txt":
            yield from _read_text(path, header, encoding)
        else:
            yield from sheets.read_csv(lambda: _lines(path, encoding), path, header)
    except UnicodeError as error:
        name = "UTF-8" if encoding == _UTF_8 else encoding
        raise CurriError(f"{path} is not {name} text ({error}). {_ENCODING_REMEDY}") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise CurriError(f"{path} cannot be read: {error}") from error


def _open(path: Path, encoding: str) -> IO[str]:
    return gzip.open(path, "rt", encoding=encoding) if path.suffix.lower() == ".gz" else path.open(encoding=encoding)


def _lines(path: Path, encoding: str) -> Iterator[str]:
    empty = limits.EmptyRows(path)
    with _open(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_CHARACTERS + 1), ""), 1):
            if len(line) > limits.MAX_CHARACTERS:
                raise CurriError(f"{path}, line {number} {limits.TOO_LONG}. Put one row on each line.")
            if number == 1 and "\0" in line:
                raise UnicodeError("it holds null characters")
            empty.count(not line.strip(' \t\r\n,;|"{}[]'), len(line))
            yield line.removeprefix("\ufeff") if number == 1 else line


def _read_text(path: Path, header: Header, encoding: str) -> Located:
    """Read a `.txt` file: a table as Excel saves it, JSON, or one prompt on each line."""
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
    """Read JSON Lines, one JSON list of records, or records that each span several lines."""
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
    """Parses a JSON file one record at a time. ijson would reject the NaN that Python writes for a missing value."""

    _CHUNK = 2**20

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._empty = limits.EmptyRows(path)
        self._text = file.read(self._CHUNK).removeprefix("\ufeff")
        self._position = 0
        self._decoder = json.JSONDecoder()

    def records(self) -> Located:
        is_list = self._skip("[")
        for number in itertools.count(1):
            place = f"{self._path}, record {number}"
            if is_list and self._skip("]"):
                if self._peek():
                    raise CurriError(
                        f"{self._path} has more text after its JSON list. Save one list, or one object on each line."
                    )
                return
            if not is_list and not self._peek():
                return
            if is_list and number > 1 and not self._skip(","):
                raise CurriError(f"{place} is not valid JSON: a comma or the list's end must come before it.")
            record = self._value(place)
            if not self._empty.count(record in ({}, [], None)):
                yield place, record

    def _peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while (space := _SPACE.match(self._text, self._position)) and space.end() == len(self._text):
            self._empty.count(True, space.end() - self._position)
            self._text = self._file.read(self._CHUNK)
            self._position = 0
            if not self._text:
                return ""
        self._position = space.end() if space else self._position
        return self._text[self._position]

    def _skip(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        is_there = self._peek() == character
        self._position += is_there
        return is_there

    def _value(self, place: str) -> Any:
        """Decode the next value, reading more of the file for as long as the value is incomplete."""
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
                more = self._file.read(self._CHUNK) if is_cut else ""
                if not more:
                    cause = getattr(error, "msg", error)
                    raise CurriError(f"{place} is not valid JSON: {cause}. Correct or remove it.") from None
                self._text = rest + more
                self._position = 0
            else:
                self._position = end
                return value


def _read_parquet(path: Path) -> Located:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    number = 0
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):  # Check sizes before decompressing any page.
            too_long = chunk.total_uncompressed_size > 4 * limits.MAX_CHARACTERS * max(group.num_rows, 1)
            if too_long or chunk.num_values > limits.MAX_VALUES * max(group.num_rows, 1):
                raise CurriError(f"{path} holds a cell that {limits.TOO_LONG}, in {chunk.path_in_schema}. Remove it.")
    empty = limits.EmptyRows(path)
    for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False):
        if batch.nbytes > 4 * limits.MAX_CHARACTERS:
            for offset in range(len(batch)):
                if any(column.nbytes > 4 * limits.MAX_CHARACTERS for column in batch.slice(offset, 1).columns):
                    raise CurriError(
                        f"{path}, row {number + offset + 1} holds a cell that {limits.TOO_LONG}. Remove it."
                    )
        for record in batch.to_pylist():
            number += 1
            if not empty.count(all(value is None for value in record.values())):
                yield f"{path}, row {number}", record


def _choose_split(splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    wanted = split or "train"
    if found := [name for name in (wanted, *_SPLIT_ALIASES.get(wanted, ())) if name in splits]:
        return found[0]
    raise CurriError(f"The data has the splits {splits}, but not {wanted!r}. Choose one with split=.")


def _open_folder(folder: Path) -> Any:
    """Open a saved dataset, the files that a dataset card lists, or data files grouped by the split in their path."""
    if is_saved(folder):
        return datasets.load_from_disk(str(folder))
    if _has_configs(folder):
        return _open_hub(str(folder))
    if splits := _data_files(folder):
        return splits
    if any(folder.rglob("*.arrow")):
        return _open_hub(str(folder))
    raise CurriError(f"The folder {folder} holds no saved dataset and no {', '.join(_FORMATS)} file.")


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE) is not None


def _data_files(folder: Path) -> dict[str, list[Path]]:
    """Return the data files of each split."""
    inner = [
        path for path in folder.iterdir() if path.is_dir() and (path.name == "data" or _SPLIT.fullmatch(path.name))
    ]
    paths = sorted([*folder.iterdir(), *(path for each in inner for path in each.rglob("*"))])
    paths = [path for path in paths if path.is_file() and _is_data(path)]
    splits: dict[str, list[Path]] = {}
    # A text file counts as data only if the folder has no other data files.
    for path in [path for path in paths if _format_of(path) != ".txt"] or paths:
        name = path.relative_to(folder).as_posix().lower()
        named = _SHARD.match(name) or _SPLIT.search(name)
        splits.setdefault(named[1] if named else "train", []).append(path)
    return splits


def _is_data(path: Path) -> bool:
    """Return whether a file holds data. Excel keeps a lock file `~$name.xlsx` beside an open workbook."""
    is_auxiliary = path.name.startswith((".", "_", "~$")) or path.name in _NOT_DATA or path.stem.lower() == "readme"
    return _format_of(path) in _FORMATS and not is_auxiliary


def _open_hub(name: str) -> Any:
    if not (looks_like_hub_name(name) or Path(name).is_dir()):
        raise CurriError(f"There is no file or folder {name!r}. Check the path.")
    try:
        return datasets.load_dataset(name)
    except Exception as error:  # The Hub client raises many types with no common base class.
        raise CurriError(f"{name!r} is not a file, and could not be loaded as a dataset: {error}") from error
