"""Reads Excel and OpenDocument workbooks. Among several sheets, the one with known column names is chosen."""

import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.data import sheets, workbook_process
from curri_plugins.data.sheets import Lines

_REMEDY = "Clear any stray cell far below or beside the table and save it again, or save it as CSV."


def read_workbook(path: Path, split: str | None, header: sheets.Header) -> sheets.Records:
    with tempfile.TemporaryDirectory() as folder:
        unpacked = _unpack(path, Path(folder))
        headers = {name: _find_header(file, header) for name, (file, _) in unpacked.items()}
        visible = {name: count for name, (count, _) in headers.items() if unpacked[name][1]}
        name = _choose_sheet(path, split, [*unpacked], visible)

        def rows() -> Lines:
            below = itertools.dropwhile(lambda row: row[0] < headers[name][1], _rows(unpacked[name][0]))
            return ((f"{path}, sheet {name!r}, row {number}", cells) for number, cells in below)

        yield from sheets.read_table(rows, header, "Give each column a name.")


def _unpack(path: Path, folder: Path) -> dict[str, tuple[Path, bool]]:
    """Convert a workbook in a subprocess. Return, by sheet name, the file of its rows and whether it is visible."""
    command = [sys.executable, "-P", workbook_process.__file__, str(path), str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode == workbook_process.UNREADABLE:
        raise CurriError(f"{path} cannot be read as a workbook: {done.stdout.strip()}. {_REMEDY}")
    if done.returncode:
        limit = workbook_process.MAX_BYTES // 2**20
        raise CurriError(f"{path} takes more than the limit of {limit} MB to open. {_REMEDY} ({done.stderr[-200:]!r})")
    return {name: (folder / str(n), is_visible) for n, (name, is_visible) in enumerate(json.loads(done.stdout))}


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    with file.open("rb") as lines:
        yield from map(json.loads, lines)


def _find_header(file: Path, header: sheets.Header) -> tuple[int, int]:
    """Return the number of known column names in the header, or −1 for an empty sheet, and its row number.

    The header is the first row with the most known column names.
    """
    found = [(header.count(cells), number) for number, cells in itertools.islice(_rows(file), sheets.ROWS_ABOVE_HEADER)]
    return max(found, key=lambda candidate: candidate[0], default=(-1, 0))


def _choose_sheet(path: Path, split: str | None, sheet_names: list[str], visible: dict[str, int]) -> str:
    """Return the sheet that `split` names or, by default, the only visible sheet with a table.

    `visible` gives the number of known column names in each visible sheet's header.
    """
    if named := [name for name in sheet_names if name.strip().lower() == (split or "train").strip().lower()]:
        return named[0]
    if split not in (None, "train"):
        raise CurriError(f"{path} has no sheet {split!r}. {suggest(split, sheet_names)}")
    best = max(visible.values(), default=-1)
    tables = [name for name, count in visible.items() if count >= min(best, 2)]
    if best >= 0 and tables[1:]:
        raise CurriError(f"{path} has data on the sheets {tables}. Choose one with split=.")
    return (tables or sheet_names)[0]
