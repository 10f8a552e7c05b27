"""Whether the quotes in a table enclose its cells, as spreadsheets write them, or are text, as in many TSV files."""

from collections.abc import Callable, Iterator, Sequence

from curri_plugins.errors import CurriError

Rows = Iterator[tuple[str, Sequence[str]]]
"""Each row's place, and its cells."""


class Unreadable(CurriError):
    """With quotes that enclose cells."""


def enclose_cells(rows: Callable[[bool], Rows], separator: str) -> bool:
    """`rows(has_quotes)` gives each of the two readings. Where both are valid and differ, the user must choose."""
    if not _may_be_text(_filled(rows(False))):
        return True
    doubt = None
    try:
        for (place, cells), (_, literal) in zip(_filled(rows(True)), _filled(rows(False)), strict=False):
            is_joined = any("\n" in cell or separator in cell for cell in cells)
            if doubt is None and (is_joined or (separator == "\t" and any(map(_is_needlessly_quoted, literal)))):
                doubt = place
    except Unreadable:
        return separator != "\t"  # Elsewhere, an unclosed quote is more likely a slip.
    if doubt:
        raise CurriError(
            f"{doubt} has a quote that may enclose a cell or be part of its text, and the file can be read either way. "
            "Pass quoting='none' if every quote is text, or quoting='csv' if a spreadsheet wrote them."
        )
    return True


def _may_be_text(rows: Rows) -> bool:
    """Whether some cell begins with a quote, under a header that has none, and each line is a whole row."""
    _, header = next(rows, ("", ()))
    if any(cell.startswith('"') for cell in header):
        return False
    has_quote = False
    for _, cells in rows:
        if len(cells) != len(header):
            return False
        has_quote = has_quote or any(cell.startswith('"') for cell in cells)
    return has_quote


def _is_needlessly_quoted(cell: str) -> bool:
    """Spreadsheets quote a cell that holds a quote. Excel also quotes one with a comma or a semicolon."""
    return cell.startswith('"') and len(cell) > 2 and not set(cell[1:-1]) & set('",;')


def _filled(rows: Rows) -> Rows:
    return (row for row in rows if "".join(row[1]).strip())
