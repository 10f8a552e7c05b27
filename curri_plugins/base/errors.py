"""Errors, warnings and notices."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from typing import TextIO

# The start of every warning that training left the model unchanged. Other code recognises those warnings by it.
MODEL_UNCHANGED = "The model did not change"


class CurriError(ValueError):
    """Raised when a setting, a dataset, a plugin or a stored file cannot work. The message names the fix.

    Args:
        *args: The error message, as for `ValueError`.

    Examples:
        >>> try:
        ...     dataset = load_preferences("pairs.jsonl")
        ... except CurriError as error:
        ...     print(error)
    """


class CurriWarning(UserWarning):
    """Warns that the run continues, but perhaps not as you expect.

    Args:
        *args: The warning message, as for `UserWarning`.

    Examples:
        >>> warnings.simplefilter("error", CurriWarning)  # Stop at the first warning.
    """


class HealthWarning(CurriWarning):
    """Warns about how training is going, rather than about how it was set up."""


def warn(message: str, category: type[CurriWarning] = CurriWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def notify(message: str) -> None:
    """Print a message to standard output, like the trainer's own logs."""
    write_line(f"[curri] {message}", sys.stdout)


def write_line(text: str, file: TextIO) -> None:
    """Print a line without breaking a progress bar."""
    from tqdm.auto import tqdm

    tqdm.write(text, file)


def suggest(name: object, known: Iterable[str]) -> str:
    """Return the end of an error message about an unknown `name`: the close matches, then all known names."""
    known = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), known)
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    return f"{hint}Choose from: {', '.join(known)}." if known else "There are none to choose from."
