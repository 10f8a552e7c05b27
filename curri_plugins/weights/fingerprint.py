"""A hash of what a model computes."""

from typing import Any

import torch
import xxhash

from curri_plugins.seeds import digest
from curri_plugins.weights import adapters, sharding

# What changes the logits of given weights. The whole configuration would not do: the trainer rewrites parts of it,
# and each release of transformers adds others.
_SETTINGS = (
    *("model_type", "num_attention_heads", "hidden_act", "activation_function", "rms_norm_eps", "layer_norm_epsilon"),
    *("rope_parameters", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_experts_per_tok"),
)


def fingerprint(model: Any) -> str:
    """Covers the weights and the configuration. A LoRA adapter that is still all zeros does not count."""
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    weights = xxhash.xxh3_128()
    for name, parameter in parameters.items():
        if name not in idle:
            weights.update(sharding.whole(parameter).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    config = {name: getattr(model.config.get_text_config(), name, None) for name in _SETTINGS}
    return digest(weights.hexdigest(), config, adapters.scalings(model, idle))
