"""`curri report`."""

import argparse
from pathlib import Path
from typing import Any

from curri_plugins.evaluation.report.figures import describe_verdict
from curri_plugins.evaluation.report.page import write_report_with_verdicts


def run(options: argparse.Namespace) -> tuple[Any, str]:
    output = Path(options.output) if "output" in options else None
    path, verdicts = write_report_with_verdicts([*map(Path, options.runs)], output)
    records = [{"run": name, **verdict.record()} for name, verdict in zip(options.runs, verdicts, strict=True)]
    lines = [f"{record['run']}: {describe_verdict(record)}" for record in records]
    result = {"report": str(path), "verdict": records[0], "verdicts": records}
    return result, "\n\n".join([*lines, f"Wrote {path}"])
