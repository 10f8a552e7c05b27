"""Identifies a model by a hash of its weights, or by a few of its outputs."""

from typing import Any

import torch
import xxhash
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.base.files import Record
from curri_plugins.base.seeds import digest
from curri_plugins.models.network import Network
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


_TEXT = "Why is the sky blue? Air scatters the short waves of sunlight more than the long ones."
_LIKELIEST = 8


def probe_tokens(tokenizer: Any, vocabulary_size: int) -> list[int]:
    """No text of the user's, since the record may be published with the model."""
    tokens = [*tokenizer(_TEXT).input_ids[:20], *range(3, 15)]
    return [token for token in tokens if token < vocabulary_size]


def record_outputs(model: Any, processing_class: Any) -> Record | None:
    """None for a model that one process cannot run on plain tokens."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    is_prompt_learning = adapters.is_peft(model) and model.active_peft_config.is_prompt_learning
    is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
    if not (is_causal and hasattr(tokenizer, "eos_token_id")) or is_prompt_learning or sharding.is_sharded(model):
        return None
    network = Network(model)
    tokens = probe_tokens(tokenizer, network.vocabulary_size)
    if not (found := log_probs(model, tokens)).isfinite().any():
        return None
    likeliest = found.topk(min(_LIKELIEST, found.shape[1]))
    return {
        "tokens": tokens,
        "likeliest": likeliest.indices.tolist(),
        "log_probs": likeliest.values.tolist(),
        "dtype": str(network.base.dtype).removeprefix("torch."),
        "is_quantized": bool(getattr(network.base, "is_quantized", False)),
        "vocabulary_size": found.shape[1],
    }


def log_probs(model: Any, tokens: list[int]) -> Tensor:
    """(tokens, vocabulary), without the autocast that Accelerate puts around the instance's `forward`."""
    network = Network(model)
    with network.evaluating():
        inputs = torch.tensor([tokens], device=network.device)
        return type(model).forward(model, input_ids=inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def kl_from_recorded(recorded: Record, model: Any) -> float:
    """In nats per token, over each position's likeliest tokens and all the others as one."""
    found = log_probs(model, recorded["tokens"]).gather(1, torch.tensor(recorded["likeliest"]))
    theirs, ours = (
        torch.cat([each, 1 - each.sum(1, keepdim=True)], 1).clamp(min=1e-6)
        for each in (torch.tensor(recorded["log_probs"]).double().exp(), found.double().exp())
    )
    return max(0.0, (theirs * (theirs / ours).log()).sum(1).mean().item())
