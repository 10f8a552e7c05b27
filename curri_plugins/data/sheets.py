"""Reads tables as spreadsheets save them. Every cell stays text, since only a reader knows which are numbers.

A table stores a list as text, and a response may itself be a JSON list, so one cell cannot tell which is meant. The
whole column decides. Formats that have real lists do not need this: text in them is always one response.
"""

import csv
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from curri_plugins.base import checks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import DecimalCommaText
from curri_plugins.base.seeds import digest
from curri_plugins.data import messages, names
from curri_plugins.data.messages import is_messages

Lines = Iterator[tuple[str, Sequence[str]]]
"""Each row's place, and its cells."""


class Unreadable(CurriError):
    """With quotes that enclose cells."""


def enclose_cells(rows: Callable[[bool], Lines], separator: str) -> bool:
    """`rows(has_quotes)` gives each of the two readings. Where both are valid and differ, the user must choose."""
    is_tsv = separator == "\t"
    if not _may_be_text(_filled(rows(False)), is_tsv):
        return True
    # Spreadsheets quote a cell that holds a quote. Excel also quotes every one with a comma.
    is_bare = ("," in cell and not cell.startswith('"') for _, cells in rows(False) for cell in cells)
    reasons = '";' if is_tsv and any(is_bare) else '";,'
    doubt = None
    try:
        for (place, cells), (_, literal) in zip(_filled(rows(True)), _filled(rows(False)), strict=False):
            is_joined = any("\n" in cell or separator in cell for cell in cells)
            if doubt is None and (is_joined or (is_tsv and any(_is_needlessly_quoted(c, reasons) for c in literal))):
                doubt = place
    except Unreadable:
        return not is_tsv  # Elsewhere, an unclosed quote is more likely a slip.
    if doubt:
        raise CurriError(
            f"{doubt} has a quote that may enclose a cell or be part of its text, and the file can be read either way. "
            "Pass quoting='none' if every quote is text, or quoting='csv' if a spreadsheet wrote them."
        )
    return True


def _may_be_text(rows: Lines, is_tsv: bool) -> bool:
    """Whether some cell begins with a quote, under a header that has none, and each line is a whole row."""
    _, header = next(rows, ("", ()))
    if any(cell.startswith('"') for cell in header):
        return False
    has_quote = False
    for _, cells in rows:
        opens_quote = any(cell.startswith('"') for cell in cells)
        omits_last_cells = is_tsv and 1 < len(cells) < len(header) and cells[0] and not opens_quote
        if len(cells) != len(header) and not omits_last_cells:
            return False
        has_quote = has_quote or opens_quote
    return has_quote


def _is_needlessly_quoted(cell: str, reasons: str) -> bool:
    return cell.startswith('"') and len(cell) > 2 and not set(cell[1:-1]) & set(reasons)


def _filled(rows: Lines) -> Lines:
    return (row for row in rows if "".join(row[1]).strip())


# In rows. The first rows decide, so that streaming a large table does not begin with a pass over all of it.
_ROWS_INSPECTED = 1000
_REMEDY = "Save the data as JSON Lines, where several responses are a list and a single response is a string."


def as_responses(text: str | None) -> list[Any] | None:
    """Returns the texts or conversations that a cell lists, or None if it is not such a list."""
    value = messages.parse(text)
    if not isinstance(value, list):
        return None
    are_responses = all(isinstance(item, str) or (isinstance(item, list) and is_messages(item)) for item in value)
    return value if are_responses else None


def find_list_columns(records: Iterable[tuple[str, Mapping[str, Any]]], chosen: str, rejected: str) -> list[str]:
    """Returns those of the two columns that hold lists of responses: none, unless most cells of one are lists."""
    first_rows = list(itertools.islice(records, _ROWS_INSPECTED))
    are_lists = {
        column: [as_responses(record[column]) is not None for _, record in first_rows if record[column]]
        for column in (chosen, rejected)
    }
    if not any(2 * sum(flags) > len(flags) for flags in are_lists.values()):
        return []
    found = [column for column, flags in are_lists.items() if any(flags)]
    if found == [chosen]:
        place, record = next(row for row in first_rows if as_responses(row[1][chosen]) is not None)
        raise CurriError(
            f"{place}: {chosen} is {record[chosen]!r:.80}, but the cells of {rejected} are not lists. It may be "
            f"several responses, or one response that is written as a list. {_REMEDY}"
        )
    return found


def parse_list_cell(text: str, column: str, place: str) -> list[Any]:
    """Parses a cell of a column that `find_list_columns` returned."""
    responses = as_responses(text)
    if responses is None:
        raise CurriError(
            f"{place}: other cells of {column} are lists of responses, but this one is {text!r:.80}. Correct it if it "
            f"should be a list. {_REMEDY}"
        )
    return responses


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
                    raise CurriError(f"{place} holds a cell that {checks.TOO_LONG}. Close its quotes.") from None
                raise Unreadable(
                    f"{place} cannot be read ({error}). Close its quotes, and double those inside; or, if every "
                    "quote is part of the text, pass quoting='none'."
                ) from None
            if row is None:
                return
            yield place, [*map(DecimalCommaText, row)] if separator == ";" else row

    has_quotes = enclose_cells(rows, separator) if header.quoting == "auto" else header.quoting == "csv"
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
        return find_list_columns(_records(rows(), if_too_wide), chosen, rejected)

    prompts: list[str] = []
    for place, record in _records(rows(), if_too_wide):
        prompts = prompts or [name for name in record if header.names_prompt(name)]
        for name in prompts:
            if (text := record[name]) and text != text.strip() and digest(text.strip()) in varying():
                record[name] = text.strip()
        if sides := header.sides(record):
            for name in filter(record.get, list_columns(*sides)):
                record[name] = parse_list_cell(record[name], name, place)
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
    csv.field_size_limit(max(csv.field_size_limit(), checks.MAX_CHARACTERS))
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
