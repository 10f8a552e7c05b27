"""Keeping keys out of what is stored or shown."""

from collections.abc import Mapping
from typing import Any

_SECRETS = ("key", "token", "secret", "password", "headers", "authorization")
_OF_TOKENIZERS = ("pad_token", "eos_token")
_LOGISTICS = ("base_url", "concurrency", "retries", "timeout", "cache_dir", "max_failure_rate")


def is_secret(option: Any) -> bool:
    return option not in _OF_TOKENIZERS and str(option).lower().endswith(_SECRETS)


def public(options: Any) -> Any:
    """Without secrets, or what may change on resume."""
    if isinstance(options, Mapping):
        return {name: public(value) for name, value in options.items() if not _is_private(name, value)}
    return [public(item) for item in options] if isinstance(options, list | tuple) else options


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
