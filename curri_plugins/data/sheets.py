"""Reads tables as spreadsheets save them. Every cell stays text, since only a reader knows which are numbers.

Two things are ambiguous in a table, and are decided from many rows. A quote may enclose a cell or be part of its text.
A cell that looks like a JSON list may be several responses or one. Formats that have real lists do not need the second
decision: text in them is always one response.
"""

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
from curri_plugins.base.text import squashed
from curri_plugins.data import literals, names
from curri_plugins.data.messages import is_messages

# The location and the cells of each row.
Lines = Iterator[tuple[str, Sequence[str]]]

# The number of rows that decide whether a column holds lists. Only the first rows are used, so that streaming a large
# table does not begin with a pass over all of it.
_ROWS_INSPECTED = 1000
_LIST_REMEDY = "Save the data as JSON Lines, where several responses are a list and a single response is a string."

# The number of rows at the top of a table in which the header is searched for.
ROWS_ABOVE_HEADER = 30

_SEPARATORS = ",;\t|"
# The column names by which a header is recognised.
_KNOWN_COLUMNS = (
    *(*names.ANY_PROMPT, *names.SYSTEM, *names.CHOSEN, *names.REJECTED, *names.RESPONSE, *names.RESPONSES),
    *(*names.SCORE, *names.SCORES, *names.RANKS, "winner", "preference", "message_id", "text", "label", "category"),
    *(*names.OPTIONS, "solution", "final_answer", "correct_answer", "ground_truth"),
    *(f"{noun}_{side}" for noun in (*names.RESPONSE, "conversation") for side in "ab012"),
)

# The location of each row, and its cells by column name.
Records = Iterator[tuple[str, dict[str, Any]]]


class Header:
    """Recognises a table's header by the usual column names, and by those in the user's `columns`."""

    def __init__(self, columns: Mapping[str, Any], quoting: str = "auto") -> None:
        self.quoting = quoting
        self._known = {*map(squashed, (*_KNOWN_COLUMNS, *filter(None, columns.values())))}
        own = [columns[target] for target in ("prompt", "instruction", "input", "system") if columns.get(target)]
        self._prompts = {*map(squashed, (*names.PROMPT, *names.SYSTEM, *own))}
        self._chosen = (columns["chosen"],) if columns.get("chosen") else names.CHOSEN
        self._rejected = (columns["rejected"],) if columns.get("rejected") else names.REJECTED

    def count(self, cells: Iterable[str]) -> int:
        """Return the number of known column names among `cells`."""
        return len(self._known.intersection(squashed(cell) for cell in cells if len(cell) < 200))

    def names_prompt(self, name: str) -> bool:
        return squashed(name) in self._prompts

    def sides(self, record: Mapping[str, Any]) -> list[str]:
        """Return the names of the chosen and the rejected column, or an empty list unless the table has both."""
        found = [names.column(record, some) for some in (self._chosen, self._rejected)]
        return found if all(found) else []


def is_table(lines: Sequence[str], header: Header) -> bool:
    """Return whether one of `lines` has at least two known column names."""
    return _find_header(lines, header)[0] > 1


def read_csv(lines: Callable[[], Iterator[str]], path: Path, header: Header) -> Records:
    """Read a delimited text file, detecting its header, separator and quoting. `lines()` reads it from the start."""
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
                raise _QuotingError(
                    f"{place} cannot be read ({error}). Close its quotes, and double those inside; or, if every "
                    "quote is part of the text, pass quoting='none'."
                ) from None
            if row is None:
                return
            yield place, [*map(DecimalCommaText, row)] if separator == ";" else row

    has_quotes = _quotes_enclose_cells(rows, separator) if header.quoting == "auto" else header.quoting == "csv"
    return read_table(lambda: rows(has_quotes), header, f"Quote any that holds a {separator!r}.")


def read_table(rows: Callable[[], Lines], header: Header, if_too_wide: str) -> Records:
    """Yield the records of a table.

    `rows()` reads the table from its header on. `if_too_wide` is the advice for a row with more cells than columns. A
    prompt that is typed both with and without surrounding spaces is treated as one prompt.
    """

    @functools.cache
    def inconsistently_spaced() -> set[str]:
        """Return the digests of the prompts that occur with different surrounding spaces."""
        spellings: dict[str, int] = {}
        texts = (record[name] for _, record in _records(rows(), if_too_wide) for name in prompts if record[name])
        keyed = ((digest(text.strip()), hash(text)) for text in texts)
        return {key for key, spelling in keyed if spellings.setdefault(key, spelling) != spelling}

    @functools.cache
    def list_columns(chosen: str, rejected: str) -> list[str]:
        return _find_list_columns(_records(rows(), if_too_wide), chosen, rejected)

    prompts: list[str] = []
    for place, record in _records(rows(), if_too_wide):
        prompts = prompts or [name for name in record if header.names_prompt(name)]
        for name in prompts:
            text = record[name]
            if text and text != text.strip() and digest(text.strip()) in inconsistently_spaced():
                record[name] = text.strip()
        if sides := header.sides(record):
            for name in filter(record.get, list_columns(*sides)):
                record[name] = _parse_list_cell(record[name], name, place)
        yield place, record


class _QuotingError(CurriError):
    """Raised when a table cannot be parsed with quotes that enclose cells."""


def _quotes_enclose_cells(rows: Callable[[bool], Lines], separator: str) -> bool:
    """Return whether the quotes in a table enclose cells, rather than being part of the text.

    `rows(has_quotes)` parses the table either way. If both results are valid and differ, an error asks the user to
    choose.
    """
    is_tsv = separator == "\t"
    if not _quotes_may_be_text(_non_empty(rows(False)), is_tsv):
        return True
    # Spreadsheets quote a cell that contains a quote. Excel also quotes every cell that contains a comma.
    unquoted_commas = ("," in cell and not cell.startswith('"') for _, cells in rows(False) for cell in cells)
    quoted_characters = '";' if is_tsv and any(unquoted_commas) else '";,'
    ambiguous_place = None
    try:
        for (place, cells), (_, literal) in zip(_non_empty(rows(True)), _non_empty(rows(False)), strict=False):
            if ambiguous_place:
                continue  # Read on, because a later row may still be invalid.
            is_joined = any("\n" in cell or separator in cell for cell in cells)
            if is_joined or (is_tsv and any(_is_needlessly_quoted(cell, quoted_characters) for cell in literal)):
                ambiguous_place = place
    except _QuotingError:
        return not is_tsv  # Outside TSV, an unclosed quote is more likely a mistake.
    if ambiguous_place:
        raise CurriError(
            f"{ambiguous_place} has a quote that may enclose a cell or be part of its text, and the file can be "
            "read either way. Pass quoting='none' if every quote is text, or quoting='csv' if a spreadsheet wrote "
            "them."
        )
    return True


def _quotes_may_be_text(rows: Lines, is_tsv: bool) -> bool:
    """Return whether the table has quotes that could be part of the text.

    That requires a cell that begins with a quote, a header without one, and a complete row on every line.
    """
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


def _is_needlessly_quoted(cell: str, quoted_characters: str) -> bool:
    """Return whether a cell is quoted although it has none of the characters that need quoting."""
    return cell.startswith('"') and len(cell) > 2 and not set(cell[1:-1]) & set(quoted_characters)


def _non_empty(rows: Lines) -> Lines:
    return (row for row in rows if "".join(row[1]).strip())


def _as_responses(text: str | None) -> list[Any] | None:
    """Return the texts or conversations that a cell lists, or None if it is not such a list."""
    value = literals.parse(text)
    if not isinstance(value, list):
        return None
    are_responses = all(isinstance(item, str) or (isinstance(item, list) and is_messages(item)) for item in value)
    return value if are_responses else None


def _find_list_columns(records: Iterable[tuple[str, Mapping[str, Any]]], chosen: str, rejected: str) -> list[str]:
    """Return which of the two columns hold lists of responses. Neither does, unless most cells of one are lists."""
    first_rows = list(itertools.islice(records, _ROWS_INSPECTED))
    are_lists = {
        column: [_as_responses(record[column]) is not None for _, record in first_rows if record[column]]
        for column in (chosen, rejected)
    }
    if not any(2 * sum(flags) > len(flags) for flags in are_lists.values()):
        return []
    found = [column for column, flags in are_lists.items() if any(flags)]
    if found == [chosen]:
        place, record = next(row for row in first_rows if _as_responses(row[1][chosen]) is not None)
        raise CurriError(
            f"{place}: {chosen} is {record[chosen]!r:.80}, but the cells of {rejected} are not lists. It may be "
            f"several responses, or one response that is written as a list. {_LIST_REMEDY}"
        )
    return found


def _parse_list_cell(text: str, column: str, place: str) -> list[Any]:
    """Parse a cell of a column that `_find_list_columns` returned."""
    responses = _as_responses(text)
    if responses is None:
        raise CurriError(
            f"{place}: other cells of {column} are lists of responses, but this one is {text!r:.80}. Correct it if it "
            f"should be a list. {_LIST_REMEDY}"
        )
    return responses


def _records(rows: Lines, if_too_wide: str) -> Records:
    columns: list[str] = []
    for place, cells in rows:
        if not "".join(cells).strip():
            continue
        if not columns:
            columns = _check_header(cells, place)
        elif "".join(cells[len(columns) :]).strip():
            raise CurriError(f"{place} has {len(cells)} cells under {len(columns)} columns. {if_too_wide}")
        elif [cell.strip() for cell in cells] != columns:  # Concatenated files repeat their header.
            yield place, {name: text or None for name, text in itertools.zip_longest(columns, cells) if name}


def _find_header(lines: Iterable[str], header: Header) -> tuple[int, int, str]:
    """Return the header's number of known column names, its line index from 0, and its separator.

    The header is the line with the most known names. Ties go to the first line, and then to the most cells.
    """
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
