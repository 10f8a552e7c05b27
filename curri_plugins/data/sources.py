"""A file, a folder, a hub name or a `Dataset`, as a stream of records that each know where they came from."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.data import formats
from curri_plugins.data.formats import Located
from curri_plugins.data.sheets import Header

__all__ = ["Located", "is_loaded_by_datasets", "is_saved", "looks_like_hub_name", "read_source"]

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?:ing|uation)?(?![a-z])")
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")
_ALIASES = {"validation": ("valid", "val", "dev"), "test": ("eval",)}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "config.json")


def read_source(
    source: Any,
    split: str | None = None,
    columns: Any = None,
    encoding: str = "utf-8",
    quoting: str = "auto",
) -> Located:
    """The names in the user's `columns` help to find a sheet's header."""
    header, encoding = Header(columns or {}, quoting), formats.codec_of(encoding)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            return formats.read_file(path, split, header, encoding)
        source = _open_folder(path) if path.is_dir() else _open_hub(str(source))
    if isinstance(source, Mapping) and all(isinstance(part, datasets.Dataset | list) for part in source.values()):
        source = source[_choose_split(list(source), split)]
    elif split not in (None, "train"):
        raise CurriError(f"split={split!r} was given, but the source has no splits. Remove it.")
    if isinstance(source, list) and source and all(isinstance(item, Path) for item in source):
        return itertools.chain.from_iterable(formats.read_file(path, None, header, encoding) for path in source)
    formats.check_needs_no_encoding(encoding, "The source")
    if isinstance(source, datasets.Dataset):
        source = source.with_format(None)
    if not isinstance(source, Iterable) or isinstance(source, Mapping) or hasattr(source, "iloc"):
        raise CurriError(f"A {type(source).__name__} cannot be read. Pass a file, a folder, a hub name or a Dataset.")
    return ((f"row {number} (from 0)", record) for number, record in enumerate(source))


def every_row(stream: datasets.IterableDataset) -> Iterator[Row]:
    """A plain loop would give only some of its shards, in one of a data loader's workers."""
    return (
        dict(zip(batch, row, strict=True)) for batch in stream.iter(64) for row in zip(*batch.values(), strict=True)
    )


def looks_like_hub_name(name: str) -> bool:
    is_file = formats.format_of(Path(name)) in formats.FORMATS
    return not is_file and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) is not None


def is_saved(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def is_loaded_by_datasets(folder: Path) -> bool:
    """Whether only `datasets.load_dataset` can read a folder: its card lists the files, or none has a known format."""
    return _has_configs(folder) or not _data_files(folder)


def _choose_split(splits: list[str], split: str | None) -> str:
    if split is None and len(splits) == 1:
        return splits[0]
    wanted = split or "train"
    if found := [name for name in (wanted, *_ALIASES.get(wanted, ())) if name in splits]:
        return found[0]
    raise CurriError(f"The data has the splits {splits}, but not {wanted!r}. Choose one with split=.")


def _open_folder(folder: Path) -> Any:
    """A saved dataset; the files that its card lists; or data files, each in the split that its path names."""
    if is_saved(folder):
        return datasets.load_from_disk(str(folder))
    if _has_configs(folder):
        return _open_hub(str(folder))
    if splits := _data_files(folder):
        return splits
    if any(folder.rglob("*.arrow")):
        return _open_hub(str(folder))
    raise CurriError(f"The folder {folder} holds no saved dataset and no {', '.join(formats.FORMATS)} file.")


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE) is not None


def _data_files(folder: Path) -> dict[str, list[Path]]:
    """The files of each split."""
    inner = [
        path for path in folder.iterdir() if path.is_dir() and (path.name == "data" or _SPLIT.fullmatch(path.name))
    ]
    paths = sorted([*folder.iterdir(), *(path for each in inner for path in each.rglob("*"))])
    paths = [path for path in paths if path.is_file() and _is_data(path)]
    splits: dict[str, list[Path]] = {}
    # Beside other data, a text file is a note.
    for path in [path for path in paths if formats.format_of(path) != ".txt"] or paths:
        name = path.relative_to(folder).as_posix().lower()
        named = _SHARD.match(name) or _SPLIT.search(name)
        splits.setdefault(named[1] if named else "train", []).append(path)
    return splits


def _is_data(path: Path) -> bool:
    """Excel keeps `~$name.xlsx` beside a workbook that is open."""
    is_aside = path.name.startswith((".", "_", "~$")) or path.name in _NOT_DATA or path.stem.lower() == "readme"
    return formats.format_of(path) in formats.FORMATS and not is_aside


def _open_hub(name: str) -> Any:
    if not (looks_like_hub_name(name) or Path(name).is_dir()):
        raise CurriError(f"There is no file or folder {name!r}. Check the path.")
    try:
        return datasets.load_dataset(name)
    except Exception as error:  # The hub's client has many kinds, and no common base.
        raise CurriError(f"{name!r} is no file, and could not be loaded as a dataset: {error}") from error
