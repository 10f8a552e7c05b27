"""A hash of what a model computes."""

from typing import Any

import torch
import xxhash

from curri_plugins.base import ranks
from curri_plugins.base.seeds import digest
from curri_plugins.models.weights import adapters, sharding

# What changes the logits of given weights. The whole configuration would not do: the trainer rewrites parts of it,
# and each release of transformers adds others.
_SETTINGS = (
    *("model_type", "num_attention_heads", "hidden_act", "activation_function", "rms_norm_eps", "layer_norm_epsilon"),
    *("rope_parameters", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_experts_per_tok"),
)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(model: Any) -> str:
    """Covers the weights and the configuration. A LoRA adapter that is still all zeros does not count."""
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    weights = xxhash.xxh3_128()
    for name, parameter in parameters.items():
        if name not in idle:
            weights.update(sharding.whole(parameter).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return _with_settings(weights.hexdigest(), model, idle)


def checksum(model: Any) -> str:
    """Tells one step of training from another. Each rank sums its own shards' bits, and no weight leaves its device."""
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    parts = [sharding.own_values(parameter) for name, parameter in parameters.items() if name not in idle]
    sums = torch.stack([part.view(_BITS[part.element_size()]).sum().to(parts[0].device) for part in parts]).tolist()
    shares = ranks.gather(sums) if sharding.is_sharded(model) else [sums]
    return _with_settings([sum(each) for each in zip(*shares, strict=True)], model, idle)


def _with_settings(weights: Any, model: Any, idle: set[str]) -> str:
    config = {name: getattr(model.config.get_text_config(), name, None) for name in _SETTINGS}
    return digest(weights, config, adapters.scalings(model, idle))
