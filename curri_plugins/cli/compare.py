"""`curri compare`."""

import argparse
import inspect
from typing import Any

from curri_plugins.comparing.compare import compare
from curri_plugins.recipe.settings import given
from curri_plugins.report.figures import arm_table, difference_rows


def run(options: argparse.Namespace) -> tuple[Any, str]:
    result = compare(**given(options, *inspect.signature(compare).parameters))
    if "verdict" not in result:
        return result, " ".join(["Nothing was trained.", *result["warnings"]])
    table = arm_table(result)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in table]
    lines += ["", *(f"{title}: {text}" for title, text in difference_rows(result)), "", result["verdict"]]
    lines.append(f"The page is {result['page']}, and each arm's tuned config is beside it.")
    if result["config"]:
        lines.append(f"To train the winner: curri train --config {result['config']}")
    return result, "\n".join(["", *lines])
