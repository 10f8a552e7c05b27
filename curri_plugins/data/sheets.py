"""Tables, as spreadsheets save them. Every cell stays text; only a reader knows which ones are numbers."""

import csv
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import DecimalCommaText
from curri_plugins.base.seeds import digest
from curri_plugins.data import list_cells, names, quotes
from curri_plugins.data.quotes import Lines

ROWS_ABOVE_HEADER = 30

_SEPARATORS = ",;\t|"
_KNOWN = (
    *(*names.ANY_PROMPT, *names.SYSTEM, *names.CHOSEN, *names.REJECTED, *names.RESPONSE, *names.RESPONSES),
    *(*names.SCORE, *names.SCORES, *names.RANKS, "winner", "preference", "message_id", "text", "label", "category"),
    *(f"{noun}_{side}" for noun in (*names.RESPONSE, "conversation") for side in "ab012"),
)

Records = Iterator[tuple[str, dict[str, Any]]]


class Header:
    """The column names that mark a table's header: the usual ones, and those in the user's `columns`."""

    def __init__(self, columns: Mapping[str, Any], quoting: str = "auto") -> None:
        self.quoting = quoting
        self._known = {*map(names.squashed, (*_KNOWN, *filter(None, columns.values())))}
        own = [columns[target] for target in ("prompt", "instruction", "input", "system") if columns.get(target)]
        self._prompts = {*map(names.squashed, (*names.PROMPT, *names.SYSTEM, *own))}
        self._chosen = (columns["chosen"],) if columns.get("chosen") else names.CHOSEN
        self._rejected = (columns["rejected"],) if columns.get("rejected") else names.REJECTED

    def count(self, cells: Iterable[str]) -> int:
        return len(self._known.intersection(names.squashed(cell) for cell in cells if len(cell) < 200))

    def names_prompt(self, name: str) -> bool:
        return names.squashed(name) in self._prompts

    def sides(self, record: Mapping[str, Any]) -> list[str]:
        """Returns the names of the chosen and the rejected column, or none unless the table has both."""
        found = [names.column(record, some) for some in (self._chosen, self._rejected)]
        return found if all(found) else []


def is_table(lines: Sequence[str], header: Header) -> bool:
    return _find_header(lines, header)[0] > 1


def read_csv(lines: Callable[[], Iterator[str]], path: Path, header: Header) -> Records:
    _, above, separator = _find_header([*itertools.islice(lines(), ROWS_ABOVE_HEADER)], header)

    def rows(has_quotes: bool) -> Lines:
        rest = itertools.islice(lines(), above, None)
        first = next(rest, "")
        cells = csv.reader(
            itertools.chain([first], rest),
            delimiter=separator,
            strict=True,
            skipinitialspace=f"{separator} " in first,
            quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        )
        while True:
            place = f"{path}, line {above + cells.line_num + 1}"
            try:
                row = next(cells, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise CurriError(f"{place} holds a cell that {limits.TOO_LONG}. Close its quotes.") from None
                raise quotes.Unreadable(
                    f"{place} cannot be read ({error}). Close its quotes, and double those inside; or, if every "
                    "quote is part of the text, pass quoting='none'."
                ) from None
            if row is None:
                return
            yield place, [*map(DecimalCommaText, row)] if separator == ";" else row

    has_quotes = quotes.enclose_cells(rows, separator) if header.quoting == "auto" else header.quoting == "csv"
    return read_table(lambda: rows(has_quotes), header, f"Quote any that holds a {separator!r}.")


def read_table(rows: Callable[[], Lines], header: Header, if_too_wide: str) -> Records:
    """`rows()` begins with the header. A prompt that is typed with and without spaces around it is one prompt."""

    @functools.cache
    def varying() -> set[str]:
        spellings: dict[str, int] = {}
        texts = (record[name] for _, record in _records(rows(), if_too_wide) for name in prompts if record[name])
        keyed = ((digest(text.strip()), hash(text)) for text in texts)
        return {key for key, spelling in keyed if spellings.setdefault(key, spelling) != spelling}

    @functools.cache
    def list_columns(chosen: str, rejected: str) -> list[str]:
        return list_cells.find_list_columns(_records(rows(), if_too_wide), chosen, rejected)

    prompts: list[str] = []
    for place, record in _records(rows(), if_too_wide):
        prompts = prompts or [name for name in record if header.names_prompt(name)]
        for name in prompts:
            if (text := record[name]) and text != text.strip() and digest(text.strip()) in varying():
                record[name] = text.strip()
        if sides := header.sides(record):
            for name in filter(record.get, list_columns(*sides)):
                record[name] = list_cells.parse_list_cell(record[name], name, place)
        yield place, record


def _records(rows: Lines, if_too_wide: str) -> Records:
    columns: list[str] = []
    for place, cells in rows:
        if not "".join(cells).strip():
            continue
        if not columns:
            columns = _check_header(cells, place)
        elif "".join(cells[len(columns) :]).strip():
            raise CurriError(f"{place} has {len(cells)} cells under {len(columns)} columns. {if_too_wide}")
        elif [cell.strip() for cell in cells] != columns:  # Files that were joined repeat their header.
            yield place, {name: text or None for name, text in itertools.zip_longest(columns, cells) if name}


def _find_header(lines: Iterable[str], header: Header) -> tuple[int, int, str]:
    """The most column names that a line shows; that line, from 0; its separator. Of equals, the first and widest."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CHARACTERS))
    found = [
        (header.count(cells), -number, len(cells), separator)
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
        for cells in csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
        if "".join(cells).strip()
    ]
    count, number, _, separator = max(found, key=lambda candidate: candidate[:3], default=(0, 0, 0, ","))
    return count, -number, separator


def _check_header(cells: Sequence[str], place: str) -> list[str]:
    columns = [cell.strip() for cell in cells]
    used = sorted(names.normal(name) for name in columns if name)
    if twice := [first for first, second in itertools.pairwise(used) if first == second]:
        raise CurriError(f"{place} names the column {twice[0]!r} twice. Rename one.")
    return columns
