"""A file, a folder, a hub name or a `Dataset`, as a stream of records that each know where they came from."""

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

from curri_plugins.data.sheets import read_sheet
from curri_plugins.errors import CurriError

MOST_CHARACTERS = 10_000_000
"""In one line of a file, or one cell."""
MOST_IN_ONE_DOCUMENT = 250_000_000
"""Characters in a file that is one JSON list, which must be held whole."""
MOST_DEPTH = 500

Located = Iterator[tuple[str, Any]]

_JSON = (".jsonl", ".json", ".ndjson")
_SHEETS = (".csv", ".tsv")
_FORMATS = (*_JSON, *_SHEETS, ".parquet", ".txt")


def read_source(source: Any, split: str | None = None, columns: Any = None) -> Located:
    """The names in the user's `columns` help to find a sheet's header."""
    named = [*map(str, columns.values())] if isinstance(columns, Mapping) else []
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return _read_file(path, split, named)
        source = _open_folder(path) if path.is_dir() else _open_hub(str(source))
    if isinstance(source, Mapping) and all(isinstance(part, datasets.Dataset | list) for part in source.values()):
        source = source[_choose_split(list(source), split)]
    elif split not in (None, "train"):
        raise CurriError(f"split={split!r} was given, but the source has no splits. Remove it.")
    if isinstance(source, list) and source and all(isinstance(item, Path) for item in source):
        return itertools.chain.from_iterable(_read_file(path, None, named) for path in source)
    if isinstance(source, datasets.Dataset):
        source = source.with_format(None)
    if not isinstance(source, Iterable) or isinstance(source, Mapping) or hasattr(source, "iloc"):
        raise CurriError(f"A {type(source).__name__} cannot be read. Pass a file, a folder, a hub name or a Dataset.")
    return ((f"row {number} (from 0)", record) for number, record in enumerate(source))


def _choose_split(splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    if (split or "train") not in splits:
        raise CurriError(f"The data has the splits {splits}, but not {split or 'train'!r}. Choose one with split=.")
    return split or "train"


def _open_folder(folder: Path) -> Any:
    """A saved data set, or data files; those named after a split, like `test-0001.parquet`, belong to it."""
    if (folder / "state.json").exists() or (folder / "dataset_dict.json").exists():
        return datasets.load_from_disk(str(folder))
    splits: dict[str, list[Path]] = {}
    for path in sorted([*folder.iterdir(), *folder.glob("data/*")]):
        if path.is_file() and _format(path) in _FORMATS and _format(path) != ".txt" and path.name[0] not in "._":
            named = re.search(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])", path.name.lower())
            splits.setdefault(named[1] if named else "train", []).append(path)
    if not splits:
        raise CurriError(f"The folder {folder} holds no saved data set and no {', '.join(_FORMATS[:-1])} file.")
    return splits


def looks_like_hub_name(name: str) -> bool:
    return _format(Path(name)) not in _FORMATS and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


def _open_hub(name: str) -> Any:
    if not looks_like_hub_name(name):
        raise CurriError(f"There is no file or folder {name!r}. Check the path.")
    try:
        return datasets.load_dataset(name)
    except Exception as error:  # The hub's client has many kinds, and no common base.
        raise CurriError(f"{name!r} is no file or folder, and could not be loaded from the hub: {error}") from error


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_file(path: Path, split: str | None, named: list[str]) -> Located:
    kind = _format(path)
    if kind not in _FORMATS:
        raise CurriError(f"{path} is in no format that we read. Save it as one of {', '.join(_FORMATS)}.")
    if split not in (None, "train"):
        raise CurriError(f"split={split!r} was given, but {path} is one file and has no splits. Remove it.")
    try:
        if kind == ".parquet":
            batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
            records = (record for batch in batches for record in batch.to_pylist())
            yield from ((f"{path}, row {number}", record) for number, record in enumerate(records, 1))
            return
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if kind == ".txt":
                yield from ((place, line.strip()) for place, line in _lines(file, path) if line.strip())
            elif kind in _SHEETS:
                yield from read_sheet((line for _, line in _lines(file, path)), path, named, MOST_CHARACTERS)
            else:
                yield from _read_json(file, path)
    except UnicodeError as error:
        raise CurriError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, pyarrow.ArrowException) as error:
        raise CurriError(f"{path} cannot be read: {error}") from error


def _lines(file: IO[str], path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
        if len(line) > MOST_CHARACTERS:
            raise CurriError(f"{path}, line {number} has more than {MOST_CHARACTERS:,} characters. Put one row a line.")
        yield f"{path}, line {number}", line


def _read_json(file: IO[str], path: Path) -> Located:
    """One record a line, or one list of records: both go by both endings."""
    start = file.read(4096).lstrip()
    file.seek(0)
    if not (start.startswith("[") or re.match(r"\{[ \t]*\n", start)):
        yield from ((place, _parse(line, place)) for place, line in _lines(file, path) if line.strip())
        return
    if len(text := file.read(MOST_IN_ONE_DOCUMENT + 1)) > MOST_IN_ONE_DOCUMENT:
        raise CurriError(
            f"{path} is one JSON document of over {MOST_IN_ONE_DOCUMENT:,} characters. Put one row a line."
        )
    document = _parse(text, str(path))
    records = document if isinstance(document, list) else [document]
    yield from ((f"{path}, record {number}", record) for number, record in enumerate(records, 1))


def _parse(text: str, place: str) -> Any:
    try:
        value = json.loads(text)
        is_too_deep = text.count("[") + text.count("{") > MOST_DEPTH and _depth(value) > MOST_DEPTH
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        raise CurriError(f"{place} is not valid JSON: {error}. Correct or remove it.") from None
    if is_too_deep:
        raise CurriError(f"{place} is nested too deeply: the limit is {MOST_DEPTH} levels. Flatten it.")
    return value


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, list | dict)]:
        depth, level = depth + 1, [v for item in level for v in (item.values() if isinstance(item, dict) else item)]
    return depth
