"""One measurement, in a process of its own, so that its peak memory is its own."""

import contextlib
import pkgutil
import resource
import sys
from typing import Any


def measure(settings: dict[str, Any], function: str, *arguments: Any) -> dict[str, Any]:
    import torch

    from benchmarks.workload import ON_GPU, Workload

    with contextlib.redirect_stdout(sys.stderr):
        result = pkgutil.resolve_name(f"benchmarks.{function}")(Workload(**settings), *arguments)
    peak = torch.cuda.max_memory_allocated() if ON_GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return result | {"peak_gb": peak / 2**30, "device": torch.cuda.get_device_name() if ON_GPU else "cpu"}
