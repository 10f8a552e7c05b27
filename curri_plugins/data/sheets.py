"""CSV and TSV, as spreadsheets save them. Every cell stays text; only a reader knows which ones are numbers."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from curri_plugins.data.fields import DecimalCommaText, normal
from curri_plugins.errors import CurriError

_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 30
_KNOWN = {
    *("prompt", "instruction", "question", "system", "response", "answer", "completion", "chosen", "rejected"),
    *("score", "rank", "rating", "reward", "response_0", "response_1", "message_id", "text", "label", "category"),
}


def read_sheet(lines: Iterator[str], path: Path, named: Collection[str], limit: int) -> Iterator[tuple[str, Any]]:
    """`named` are column names that the user has given. `limit` is on the characters of a cell."""
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    start = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not "".join(start).strip():
        return
    above, separator = _find_header(start, _KNOWN | {*map(normal, named)})
    is_spaced = f"{separator} " in start[above]
    rows = csv.reader(
        itertools.chain(start[above:], lines), delimiter=separator, strict=True, skipinitialspace=is_spaced
    )
    header: list[str] = []
    while True:
        place = f"{path}, line {above + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise CurriError(f"{place} cannot be read ({error}). Close its quotes, and double those inside.") from None
        if cells is None:
            return
        if not header:
            header = _check_header(cells, place)
        elif "".join(cells).strip():
            if "".join(cells[len(header) :]).strip():
                raise CurriError(
                    f"{place} has {len(cells)} cells under {len(header)} columns. Quote any that holds a {separator!r}."
                )
            texts = [DecimalCommaText(cell) if separator == ";" else cell for cell in cells]
            yield place, {name: text or None for name, text in itertools.zip_longest(header, texts) if name}


def _find_header(lines: Iterable[str], known: set[str]) -> tuple[int, str]:
    """The line, from 0, and the separator that show the most column names. Among equals, the first and the widest."""
    found = [
        (len(known.intersection(map(normal, cells))), -number, len(cells), separator)
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if "".join(cells).strip()
    ]
    _, number, _, separator = max(found, key=lambda candidate: candidate[:3])
    return -number, separator


def _check_header(cells: list[str], place: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    used = sorted(normal(name) for name in names if name)
    if twice := [first for first, second in itertools.pairwise(used) if first == second]:
        raise CurriError(f"{place} names the column {twice[0]!r} twice. Rename one.")
    return names
