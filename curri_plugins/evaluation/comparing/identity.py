"""Hashes everything that an arm's results depend on, so that a finished run is reused only if none of it changed."""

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

from curri_plugins.base import files, redaction
from curri_plugins.base.errors import warn
from curri_plugins.base.seeds import digest
from curri_plugins.evaluation.comparing import arms
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.comparing.measuring import Metric
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins.resolve import IMPORT_PATH, Plugin


def identify(arm: Arm, training: Dataset, metric: Metric, *shared: Any) -> str:
    """Return the hash of an arm. `shared` holds other values that the results of every arm depend on."""
    settings = {name: value for name, value in arm.settings.items() if name != "output_dir"}
    judges = [metric.judge, resolve_judge(settings["judge"]) if "judge" in settings else None]
    weights = [(file.name, file.stat().st_mtime_ns) for file in _weight_files(settings["model_name_or_path"])]
    return digest(
        files.FORMAT_VERSION,  # Earlier formats had different defaults for the same settings.
        _describe([settings, arm.is_stock, metric.judge_argument, metric.max_new_tokens, metric.function]),
        [judge.cache_key() or _describe_judge(judge) for judge in judges if judge],
        weights,
        arms.digest_rows(training),
        *shared,
    )


def name_of(value: Any) -> str:
    """Return a path as a string, and a function as `module:function`, which is the form that the commands take."""
    named = value if hasattr(value, "__qualname__") else type(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else f"{named.__module__}:{named.__qualname__}"


def _describe(value: Any) -> Any:
    """Return `value` as JSON, without secrets and without the options that may change on resume.

    A callable is identified by its source code and by the values that it holds.
    """
    if isinstance(value, Mapping):
        return {str(name): _describe(each) for name, each in redaction.redacted(value).items()}
    if isinstance(value, list | tuple):
        return [*map(_describe, value)]
    if isinstance(value, str) and IMPORT_PATH.fullmatch(value):
        with suppress(ImportError, AttributeError, ValueError):
            value = pkgutil.resolve_name(value)
    if isinstance(value, functools.partial):
        return _describe([value.func, value.args, value.keywords])
    if not callable(value):
        return value
    module = inspect.getmodule(value)
    source_files: set[Path] = set()
    _collect_user_sources(module, source_files)
    # Code in the main script is hashed by pickling. The script's source is left out, since it also sets the seeds.
    if getattr(module, "__name__", None) == "__main__":
        source_files.discard(Path(getattr(module, "__file__", "")))
    sources = sorted(path.read_text(encoding="utf-8") for path in source_files)
    try:
        return [name_of(value), digest(sources), Hasher.hash(_by_value(value))]
    except Exception:  # A callable that cannot be pickled is never known to be unchanged.
        return uuid.uuid4().hex


def _describe_judge(judge: Plugin) -> Any:
    """Describe a judge that has no cache key. A server's weights cannot be inspected, so its runs are never reused."""
    if judge.name == "weighted":
        return [each.cache_key() or _describe_judge(each) for each in judge.instance.judges]
    if judge.entry is None:
        return _describe(judge.instance)
    warn(f"The {judge} may have changed, so no earlier run is reused. For a server, name its weights with `revision`.")
    return uuid.uuid4().hex


def _by_value(function: Any) -> Any:
    """Return a copy of `function` that cannot be imported by name, so that its code and its globals are pickled."""
    if not inspect.isfunction(function):
        return function
    copy = types.FunctionType(function.__code__, function.__globals__, "", function.__defaults__, function.__closure__)
    copy.__qualname__ = "<copy>"
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _collect_user_sources(module: Any, paths: set[Path]) -> None:
    """Add to `paths` the source file of a user's module, and those of the user's modules that it imports from."""
    path = Path(getattr(module, "__file__", None) or "")
    is_installed = any(path.is_relative_to(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))
    is_user_code = path.suffix == ".py" and not (is_installed or module.__name__.startswith("curri_plugins"))
    if is_user_code and path not in paths and path.is_file():
        paths.add(path)
        for value in [*vars(module).values()]:
            if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value):
                _collect_user_sources(inspect.getmodule(value), paths)


def _weight_files(model: str) -> list[Path]:
    """Return the weight files of a local folder. The folder's name alone does not show whether they have changed."""
    return sorted(file for pattern in ("*.safetensors", "*model*.bin") for file in Path(model).glob(pattern))
