"""What an arm's results depend on, so that a finished run is reused only for the same."""

import functools
import inspect
import os
import pkgutil
import sysconfig
import types
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import Dataset
from datasets.fingerprint import Hasher

from curri_plugins.base import errors, files
from curri_plugins.base.errors import warn
from curri_plugins.base.seeds import digest
from curri_plugins.evaluation.comparing import arms
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.comparing.measuring import Metric
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins.resolve import IMPORT_PATH, Plugin


def identify(arm: Arm, training: Dataset, metric: Metric, *shared: Any) -> str:
    settings = {name: value for name, value in arm.settings.items() if name != "output_dir"}
    judges = [metric.judge, resolve_judge(settings["judge"]) if "judge" in settings else None]
    weights = [(file.name, file.stat().st_mtime_ns) for file in _weight_files(settings["model_name_or_path"])]
    return digest(
        files.FORMAT_VERSION,  # The same settings had other defaults before.
        _describe([settings, arm.is_stock, metric.judge_argument, metric.max_new_tokens, metric.function]),
        [judge.cache_key() or _describe_plugin(judge) for judge in judges if judge],
        weights,
        arms.content(training),
        *shared,
    )


def _describe(value: Any) -> Any:
    """As JSON, without what may change on resume. Code is known by its source, and by the values that it holds."""
    if isinstance(value, Mapping):
        return {str(name): _describe(each) for name, each in errors.redacted(value).items()}
    if isinstance(value, list | tuple):
        return [*map(_describe, value)]
    if isinstance(value, str) and IMPORT_PATH.fullmatch(value):
        with suppress(ImportError, AttributeError, ValueError):
            value = pkgutil.resolve_name(value)
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords])
    if not callable(value):
        return value
    module, files_read = inspect.getmodule(value), set[Path]()
    _own_files(module, files_read)
    if getattr(module, "__name__", None) == "__main__":  # Its code is pickled, and the script also holds the seeds.
        files_read.discard(Path(getattr(module, "__file__", "")))
    sources = sorted(path.read_text(encoding="utf-8") for path in files_read)
    try:
        return [name_of(value), digest(sources), Hasher.hash(_by_value(value))]
    except Exception:  # It holds what cannot be pickled, so it is never known to be the same.
        return uuid.uuid4().hex


def _describe_plugin(judge: Plugin) -> Any:
    """Of a judge with no key of its own. A server's weights cannot be seen."""
    if judge.name == "weighted":
        return [each.cache_key() or _describe_plugin(each) for each in judge.instance.judges]
    if judge.entry is None:
        return _describe(judge.instance)
    warn(f"The {judge} may have changed, so no earlier run is reused. For a server, name its weights with `revision`.")
    return uuid.uuid4().hex


def _by_value(function: Any) -> Any:
    """A function that cannot be imported by its name is pickled whole, with the globals that it uses."""
    if not inspect.isfunction(function):
        return function
    copy = types.FunctionType(function.__code__, function.__globals__, "", function.__defaults__, function.__closure__)
    copy.__qualname__ = "<copy>"
    return copy


def _own_files(module: Any, found: set[Path]) -> set[Path]:
    """The source of a module of the user's, and of those of theirs that it imports from."""
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))
    is_theirs = path.suffix == ".py" and not (is_installed or module.__name__.startswith("curri_plugins"))
    if is_theirs and path not in found and path.is_file():
        found.add(path)
        for value in [*vars(module).values()]:
            if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value):
                _own_files(inspect.getmodule(value), found)
    return found


def _weight_files(model: str) -> list[Path]:
    """Of a local folder, whose name says nothing of what it holds now."""
    return sorted(file for pattern in ("*.safetensors", "*model*.bin") for file in Path(model).glob(pattern))


def name_of(value: Any) -> str:
    """A function becomes module:function, as the commands take it."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else f"{named.__module__}:{named.__qualname__}"
