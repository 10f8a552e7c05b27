"""How we refuse, warn and inform."""

import difflib
import warnings
from collections.abc import Iterable

UNCHANGED = "The model did not change"
"""How a warning of that begins."""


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
