"""The audit without a model, on many pairs with the lengths and the words of real ones."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workload import Workload, timed, write_like
from curri_plugins import audit


def run(workload: Workload, count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        write_like(workload, path := Path(folder, "pairs.jsonl"), count)
        seconds, result = timed(lambda: audit(path, page=Path(folder, "audit.html")))
    return {"seconds": seconds, "work": result["rows"]}
