"""`curri report`."""

import argparse
from pathlib import Path
from typing import Any

from curri_plugins.evaluation.report.page import write_report


def run(options: argparse.Namespace) -> tuple[Any, str]:
    path = write_report([*map(Path, options.runs)], Path(options.output) if "output" in options else None)
    return {"report": str(path)}, f"Wrote {path}"
