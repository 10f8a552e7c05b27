"""Runs that `compare` does not make: each on one thread, and made only once."""

import contextlib
import io
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from curri_plugins.base import files


def workers(processes: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,))


def once(path: Path, train: Callable[[str], files.Record]) -> files.Record:
    """The result at `path`. If there is none, `train` makes it, in an output folder that is not kept."""
    if not path.exists():
        with tempfile.TemporaryDirectory() as output, contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            files.write_json(path, train(output))
    return files.read_json(path)
