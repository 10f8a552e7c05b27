"""`curri compare`."""

import argparse
import inspect
from typing import Any

from curri_plugins.base.text import as_table
from curri_plugins.evaluation.comparing.compare import compare
from curri_plugins.evaluation.report.figures import arm_table, difference_rows
from curri_plugins.training.recipes.settings import given


def run(options: argparse.Namespace) -> tuple[Any, str]:
    result = compare(**given(options, *inspect.signature(compare).parameters))
    if "verdict" not in result:
        return result, " ".join(["Nothing was trained.", *result["warnings"]])
    lines = [as_table(arm_table(result))]
    lines += ["", *(f"{title}: {text}" for title, text in difference_rows(result)), "", result["verdict"]]
    lines.append(f"The page is {result['page']}, and each arm's tuned config is beside it.")
    if result["config"]:
        lines.append(f"To train the winner: curri train --config {result['config']}")
    return result, "\n".join(["", *lines])
