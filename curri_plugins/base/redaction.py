"""Keeps API keys out of what is stored or shown."""

from collections.abc import Mapping
from typing import Any

# An option whose name has one of these suffixes is a secret, unless it names a tokenizer's special token.
_SECRET_SUFFIXES = ("key", "token", "secret", "password", "headers", "authorization")
_SPECIAL_TOKEN_OPTIONS = ("pad_token", "eos_token")
# Options that may change when a run is resumed.
_RUNTIME_OPTIONS = ("base_url", "concurrency", "retries", "timeout", "cache_dir", "max_failure_rate")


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
