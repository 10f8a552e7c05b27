"""`curri export`."""

import argparse
from pathlib import Path
from typing import Any

from curri_plugins.evaluation.exporting import export


def run(options: argparse.Namespace) -> tuple[Any, str]:
    result = export(Path(options.model), Path(options.output), getattr(options, "dtype", None), options.strength)
    return result, f"Wrote {result['output']} in {result['dtype']}, with a model card. from_pretrained loads it."
