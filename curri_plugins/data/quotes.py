"""Whether the quotes in a table enclose its cells, as spreadsheets write them, or are text, as in many TSV files."""

from collections.abc import Callable, Iterator, Sequence

from curri_plugins.base.errors import CurriError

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
