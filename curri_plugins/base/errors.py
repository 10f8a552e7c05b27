"""Errors, warnings and notices, and the redaction that keeps API keys out of them."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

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


_SECRETS = ("key", "token", "secret", "password", "headers", "authorization")
_OF_TOKENIZERS = ("pad_token", "eos_token")
_LOGISTICS = ("base_url", "concurrency", "retries", "timeout", "cache_dir", "max_failure_rate")


def is_secret(option: Any) -> bool:
    return option not in _OF_TOKENIZERS and str(option).lower().endswith(_SECRETS)


def redacted(options: Any) -> Any:
    """Without secrets, or what may change on resume."""
    if isinstance(options, Mapping):
        return {name: redacted(value) for name, value in options.items() if not _is_private(name, value)}
    return [redacted(item) for item in options] if isinstance(options, list | tuple) else options


def without_secrets(options: Any) -> Any:
    if isinstance(options, Mapping):
        kept = (name for name, value in options.items() if _is_logistics(name) or not _is_private(name, value))
        return {name: without_secrets(options[name]) for name in kept}
    return [without_secrets(item) for item in options] if isinstance(options, list | tuple) else options


def _is_logistics(option: Any) -> bool:
    return option in _LOGISTICS or str(option).startswith("vllm_")


def _is_private(option: Any, value: Any) -> bool:
    """A switch such as `count_end_token` is no secret."""
    return _is_logistics(option) or (is_secret(option) and not isinstance(value, bool | None))
