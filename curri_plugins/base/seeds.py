"""Digests and random streams, each named by what it is for. None draws on a global generator."""

import json
from typing import Any

import numpy as np
import xxhash


def digest(*parts: Any) -> str:
    """A hash of JSON-like `parts` that is the same in every process and release."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:16], 16)


def stream(*parts: Any) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*parts))
