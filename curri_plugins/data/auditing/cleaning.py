"""The cleaned data, and beside it all that was left out."""

import os
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.data.auditing.findings import locate
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.data.preferences import read_preferences
from curri_plugins.data.table import OUTPUT_FORMATS, write_dataset
from curri_plugins.plugins.protocols import Example


def dropped_path(output: Path) -> Path:
    return output.with_suffix(".dropped.jsonl")


def check_outputs(output: Path | None, page: Path | None, sources: Iterable[Any]) -> None:
    if output and output.suffix.lower() not in OUTPUT_FORMATS:
        raise CurriError(f"The output {output} must be a {' or '.join(OUTPUT_FORMATS)} file.")
    if page and page.suffix.lower() != ".html":
        raise CurriError(f"The page {page} must be an .html file.")
    inputs = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    for path in (output, dropped_path(output)) if output else ():
        for given in filter(Path.exists, inputs):
            if path.exists() and path.samefile(given):
                raise CurriError(f"{path} is the data itself, which is never overwritten. Name another.")
            if given.resolve() in path.resolve().parents:
                raise CurriError(f"{path} would become a part of the data in {given}. Name a file outside that folder.")


def write_cleaned(source: Any, reading: ReadingOptions, wanted: PairOptions, output: Path) -> dict[str, Any]:
    reasons = Counter[str]()
    with files.replacing(dropped_path(output)) as scratch, scratch.open("w", encoding="utf-8") as dropped:

        def note(reason: str, place: str | None, example: Example | None) -> None:
            reasons[reason] += 1
            what = {name: getattr(example, name) for name in ("places", "prompt", "responses", "scores") if example}
            dropped.write(files.as_line({"reason": reason, **locate(place), **what}))

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Read .* Left out")  # It is all in the result.
            dataset = read_preferences(source, reading, wanted, note)
        write_dataset(dataset, output)
    return {
        "path": str(output),
        "pairs": len(dataset),
        "dropped_path": str(dropped_path(output)),
        "dropped": dict(reasons.most_common()),
    }
