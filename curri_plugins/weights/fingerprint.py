"""A hash of what a model computes."""

from typing import Any

import torch
import xxhash

from curri_plugins.seeds import digest
from curri_plugins.weights import adapters, sharding

# The trainer rewrites these, or they say where a model came from, and none changes a logit.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def fingerprint(model: Any) -> str:
    """Covers the weights and the configuration. A LoRA adapter that is still all zeros does not count."""
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    weights = xxhash.xxh3_128()
    for name, parameter in parameters.items():
        if name not in idle:
            weights.update(sharding.whole(parameter).cpu().contiguous().view(-1).view(torch.uint8).numpy())
    config = {
        key: value
        for key, value in model.config.to_dict().items()
        if key not in _INCIDENTAL and not key.endswith("_token_id")
    }
    return digest(weights.hexdigest(), config, adapters.scalings(model, idle))
