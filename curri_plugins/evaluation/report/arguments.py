"""The numbers in a trainer's `training_args.bin`. It is a pickle, so it is only scanned, and never loaded."""

import itertools
import pickletools
import zipfile
from contextlib import suppress
from pathlib import Path

_WANTED = ("learning_rate", "beta", "seed")


def read_arguments(path: Path) -> dict[str, float]:
    """Those that can be found."""
    with suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        values = (
            value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name and code.name != "MEMOIZE"
        )
        found = [(name, value) for name, value in itertools.pairwise(values) if name in _WANTED]
        return {str(name): value for name, value in reversed(found) if isinstance(value, int | float)}
    return {}
