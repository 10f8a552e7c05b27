"""Errors, warnings and notices, and the redaction that keeps API keys out of them."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

# The start of every warning that training left the model unchanged. Other code recognises those warnings by it.
UNCHANGED = "The model did not change"

# An option whose name has one of these suffixes is a secret, unless it names a tokenizer's special token.
_SECRET_SUFFIXES = ("key", "token", "secret", "password", "headers", "authorization")
_SPECIAL_TOKEN_OPTIONS = ("pad_token", "eos_token")
# Options that may change when a run is resumed.
_RUNTIME_OPTIONS = ("base_url", "concurrency", "retries", "timeout", "cache_dir", "max_failure_rate")


class CurriError(ValueError):
    """Raised when a setting, a dataset, a plugin or a stored file cannot work. The message names the fix.

    Example:
        >>> try:
        ...     dataset = load_preferences("pairs.jsonl")
        ... except CurriError as error:
        ...     print(error)
    """


class CurriWarning(UserWarning):
    """Warns that the run continues, but perhaps not as you expect.

    Example:
        >>> warnings.simplefilter("error", CurriWarning)  # Stop at the first warning.
    """


class HealthWarning(CurriWarning):
    """Warns about how training is going, rather than about how it was set up."""


def warn(message: str, category: type[CurriWarning] = CurriWarning) -> None:
    warnings.warn(message, category, stacklevel=2)


def notify(message: str) -> None:
    """Print a message to standard output, like the trainer's own logs, without breaking a progress bar."""
    from tqdm.auto import tqdm

    tqdm.write(f"[curri] {message}")


def suggest(name: object, known: Iterable[str]) -> str:
    """Return the end of an error message about an unknown `name`: the close matches, then all known names."""
    known = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), known)
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    return f"{hint}Choose from: {', '.join(known)}." if known else "There are none to choose from."


def redacted(options: Any) -> Any:
    """Return `options` without secrets, and without the options that may change when a run is resumed."""
    if isinstance(options, Mapping):
        return {name: redacted(value) for name, value in options.items() if not _is_redacted(name, value)}
    return [redacted(item) for item in options] if isinstance(options, list | tuple) else options


def without_secrets(options: Any) -> Any:
    """Return `options` without secrets. Unlike `redacted`, this keeps options such as `base_url`."""
    if isinstance(options, Mapping):
        kept = (name for name, value in options.items() if _is_runtime_option(name) or not _is_redacted(name, value))
        return {name: without_secrets(options[name]) for name in kept}
    return [without_secrets(item) for item in options] if isinstance(options, list | tuple) else options


def _is_secret(option: Any) -> bool:
    return option not in _SPECIAL_TOKEN_OPTIONS and str(option).lower().endswith(_SECRET_SUFFIXES)


def _is_runtime_option(option: Any) -> bool:
    return option in _RUNTIME_OPTIONS or str(option).startswith("vllm_")


def _is_redacted(option: Any, value: Any) -> bool:
    """Return whether `redacted` removes an option. A switch such as `count_end_token` is not a secret."""
    return _is_runtime_option(option) or (_is_secret(option) and not isinstance(value, bool | None))
