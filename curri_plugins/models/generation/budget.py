"""How many tokens the engine may hold at once, by the user's setting or by the device's free memory."""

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

_MEASURED = ("cuda", "xpu")


def free_memory(device: torch.device) -> int:
    """In bytes. What PyTorch has reserved but does not use is free to us."""
    if device.type not in _MEASURED:
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


def fits_beside_peak(device: torch.device, size: int) -> bool:
    """Whether `size` bytes could have stayed on `device` through all that it has done so far."""
    if device.type not in _MEASURED:
        return False
    backend = torch.get_device_module(device)
    return backend.max_memory_allocated(device) + size < 0.8 * (free_memory(device) + backend.memory_allocated(device))


MEMORY, ROWS = "CURRI_SAMPLING_GB", "CURRI_SAMPLING_ROWS"
_CACHE_SHARE, _LOGITS_SHARE = 0.5, 0.1
"""Of the free memory. The rest is for activations and cast weights."""
_BYTES_PER_LOGIT = 24  # Six vectors of float32 for each row.


class Budget(NamedTuple):
    tokens: int
    """In both models' caches together."""
    rows: int

    def within(self, *others: "Budget") -> "Budget":
        return Budget(*(min(limits) for limits in zip(self, *others, strict=True)))


def resumed(stored: Sequence[int]) -> Budget:
    """A checkpoint's limits, but for those that are set now."""
    return Budget(
        *(sys.maxsize if _setting(name) else limit for name, limit in zip((MEMORY, ROWS), stored, strict=True))
    )


def find(networks: Sequence[Network]) -> Budget:
    """Powers of two, since other batches round otherwise, and so should not follow every change in the free memory."""
    device = networks[0].device
    free, per_token = free_memory(device), max(map(_bytes_per_token, networks))
    gigabytes, rows = _setting(MEMORY), _setting(ROWS)
    tokens = gigabytes * 2**30 / per_token if gigabytes else _power_of_two(_CACHE_SHARE * free / per_token)
    fitting = _power_of_two(_LOGITS_SHARE * free / (_BYTES_PER_LOGIT * networks[0].vocabulary_size))
    return Budget(math.ceil(tokens), math.ceil(rows or min(fitting, 256 if device.type == "cpu" else 1024)))


def _bytes_per_token(network: Network) -> int:
    config = text_config(network.base)
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = size * (getattr(config, "num_key_value_heads", None) or heads)
    return 2 * config.num_hidden_layers * width * network.base.get_input_embeddings().weight.element_size()


def _power_of_two(value: float) -> int:
    return 1 << max(int(value).bit_length() - 1, 0)


def _setting(name: str) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        if 0 < (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise CurriError(f"{name}={text!r} must be a number above 0. Unset it to go by the free memory.")
