"""Limits the tokens and rows that the engine holds at once, from the free memory or the user's settings."""

import math
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch

from curri_plugins.base.errors import CurriError
from curri_plugins.models.attention.route import text_config
from curri_plugins.models.network import Network

# The environment variables that override the size of the caches, in GiB, and the number of rows.
MEMORY_VARIABLE = "CURRI_SAMPLING_GB"
ROWS_VARIABLE = "CURRI_SAMPLING_ROWS"

_DEVICES_WITH_MEMORY_STATS = ("cuda", "xpu")
# Fractions of the free memory. The rest is left for activations and cast weights.
_CACHE_SHARE = 0.5
_LOGITS_SHARE = 0.1
# Each row needs six float32 vectors of the vocabulary's size.
_BYTES_PER_LOGIT = 24


class Budget(NamedTuple):
    """The most tokens, in the caches of both models together, and the most rows that the engine holds at once."""

    tokens: int
    rows: int

    def within(self, *others: "Budget") -> "Budget":
        """Return the smallest of each limit."""
        return Budget(*(min(limits) for limits in zip(self, *others, strict=True)))


def available_budget(networks: Sequence[Network], is_limited_by_memory: bool = True) -> Budget:
    """Return the budget that the environment variables set, or else the one that fits in the free memory.

    Limits from the free memory are rounded down to powers of two. Different batches give different rounding errors, so
    the batches should not follow every small change in the free memory.
    """
    device = networks[0].device
    free = free_memory(device)
    per_token = max(map(_bytes_per_token, networks))
    gigabytes = _read_variable(MEMORY_VARIABLE)
    rows = _read_variable(ROWS_VARIABLE)
    default = Budget(sys.maxsize, sys.maxsize)
    if is_limited_by_memory:
        fitting_rows = _floor_power_of_two(_LOGITS_SHARE * free / (_BYTES_PER_LOGIT * networks[0].vocabulary_size))
        max_rows = 256 if device.type == "cpu" else 1024
        default = Budget(_floor_power_of_two(_CACHE_SHARE * free / per_token), min(fitting_rows, max_rows))
    tokens = gigabytes * 2**30 / per_token if gigabytes else default.tokens
    return Budget(math.ceil(tokens), math.ceil(rows or default.rows))


def resumed_budget(stored: Sequence[int]) -> Budget:
    """Return the budget stored in a checkpoint, without the limits that an environment variable now sets."""
    return Budget(
        *(
            sys.maxsize if _read_variable(name) else limit
            for name, limit in zip((MEMORY_VARIABLE, ROWS_VARIABLE), stored, strict=True)
        )
    )


def free_memory(device: torch.device) -> int:
    """Return the free memory in bytes, including what PyTorch has reserved but not allocated."""
    if device.type not in _DEVICES_WITH_MEMORY_STATS:
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def fits_beside_peak(device: torch.device, size: int) -> bool:
    """Return whether `size` more bytes would have fit on `device` at its peak memory use so far."""
    if device.type not in _DEVICES_WITH_MEMORY_STATS:
        return False
    backend = torch.get_device_module(device)
    return backend.max_memory_allocated(device) + size < 0.8 * (free_memory(device) + backend.memory_allocated(device))


def _bytes_per_token(network: Network) -> int:
    config = text_config(network.base)
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = size * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * config.num_hidden_layers * width * network.base.get_input_embeddings().weight.element_size()


def _floor_power_of_two(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


def _read_variable(name: str) -> float | None:
    text = os.environ.get(name)
    if not text:
        return None
    try:
        value = float(text)
        if 0 < value < math.inf:
            return value
    except ValueError:
        pass
    raise CurriError(f"{name}={text!r} must be a number above 0. Unset it to choose a value from the free memory.")
