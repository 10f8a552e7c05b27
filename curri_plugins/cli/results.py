"""The commands that publish a run's results: `curri report` and `curri export`."""

import argparse
from pathlib import Path
from typing import Any

from curri_plugins.evaluation.report.figures import describe_verdict
from curri_plugins.evaluation.report.page import write_report_with_verdicts


def report_command(options: argparse.Namespace) -> tuple[Any, str]:
    output = Path(options.output) if "output" in options else None
    path, verdicts = write_report_with_verdicts([*map(Path, options.runs)], output)
    records = [{"run": name, **verdict.record()} for name, verdict in zip(options.runs, verdicts, strict=True)]
    lines = [f"{record['run']}: {describe_verdict(record)}" for record in records]
    result = {"report": str(path), "verdict": records[0], "verdicts": records}
    return result, "\n\n".join([*lines, f"Wrote {path}"])


def export_command(options: argparse.Namespace) -> tuple[Any, str]:
    # Imported here because it imports torch, which `curri report` does not need.
    from curri_plugins.evaluation.exporting import export

    result = export(Path(options.model), Path(options.output), getattr(options, "dtype", None), options.strength)
    return result, f"Wrote {result['output']} in {result['dtype']}, with a model card. Load it with from_pretrained."
