"""Writes each sheet of a workbook as JSON lines. Usage: `workbook_process.py WORKBOOK FOLDER`.

This script runs in its own process, with a memory limit. Calamine holds a sheet as one dense rectangle, so a tiny file
with a cell in the far corner requests hundreds of gigabytes, and the failed allocation aborts the process.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The limit on the process's memory, and on each file that it writes.
MAX_BYTES = 768 * 2**20
# The exit code for a file that is not a valid workbook.
UNREADABLE = 3


def main(workbook: str, folder: str) -> int:
    """Write each sheet to a numbered file in `folder`, and print the sheets' names and visibility as JSON."""
    import python_calamine

    with contextlib.suppress(ImportError, ValueError):  # Windows and macOS do not support these limits.
        import resource

        for limit, size in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, MAX_BYTES)):
            resource.setrlimit(limit, (size, size))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    try:
        with Path(workbook).open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet]
        for number, sheet in enumerate(sheets):
            with Path(folder, str(number)).open("w") as lines:
                lines.writelines(f"{json.dumps(row)}\n" for row in _rows(book.get_sheet_by_name(sheet.name)))
    except python_calamine.CalamineError as error:
        print(error)
        return UNREADABLE
    print(json.dumps([(sheet.name, sheet.visible == python_calamine.SheetVisibleEnum.Visible) for sheet in sheets]))
    return 0


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the non-empty rows, numbered as in the spreadsheet. A merged cell is repeated in each of its rows."""
    if sheet.start is None:
        return
    merged = {(top, left - sheet.start[1]): bottom for (top, left), (bottom, _) in sheet.merged_cell_ranges or ()}
    carried: dict[int, tuple[int, str]] = {}
    for number, values in enumerate(sheet.iter_rows()):
        cells = [*map(_text, values)]
        for column in range(len(cells)) if merged else ():
            if (number, column) in merged:
                carried[column] = merged[number, column], cells[column]
            elif column in carried and number <= carried[column][0]:
                cells[column] = carried[column][1]
        if any(value != "" for value in values):
            yield number + 1, cells


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
