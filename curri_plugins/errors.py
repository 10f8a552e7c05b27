"""How we refuse, warn and inform, and the checks on options that every layer shares."""

import difflib
import math
import numbers
import warnings
from collections.abc import Iterable
from typing import Any


class CurriError(ValueError):
    """A setting, a dataset, a plugin or a stored file that cannot work. The message names the fix."""


class CurriWarning(UserWarning):
    """The run goes on, but perhaps not as its author expects."""


class HealthWarning(CurriWarning):
    """Of how training goes, rather than of how it was set up."""


def warn(message: str, category: type[CurriWarning] = CurriWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def notify(message: str) -> None:
    """Tell the user something, on standard output like the trainer's own logs, without tearing a progress bar."""
    from tqdm.auto import tqdm

    tqdm.write(f"[curri] {message}")


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown `name`: the near ones, then all of them."""
    known = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), known)
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    return f"{hint}Choose from: {', '.join(known)}." if known else "There are none to choose from."


def check_choice(setting: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise CurriError(f"{setting}={value!r} is not known. {suggest(value, choices)}")


def check_count(setting: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise CurriError(f"{setting}={value!r} must be a whole number, {least} or more.")


def check_number(setting: str, value: Any, low: float = 0, high: float = math.inf, *, above: bool = False) -> None:
    """Require `low <= value <= high`, or with `above`, `low < value <= high`."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high) or (above and value == low):
        bounds = f"above {low}" if above else f"of at least {low}"
        raise CurriError(f"{setting}={value!r} must be a number {bounds}{f', at most {high}' * (high < math.inf)}.")
