"""Stable hashes, and random streams that are named by their purpose. No global random generator is used."""

import json
from typing import Any

import numpy as np
import xxhash


def digest(*parts: Any) -> str:
    """Return a hash of JSON-like `parts` that is the same in every process and release."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts)[:16], 16)


def stream(*parts: Any) -> np.random.Generator:
    """Return a random generator whose seed depends only on `parts`."""
    return np.random.default_rng(derive_seed(*parts))
