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

# The config fields that change the logits of given weights. The whole config cannot be hashed, because the trainer
# rewrites some fields and each release of transformers adds others.
_CONFIG_FIELDS = (
    *("model_type", "num_attention_heads", "hidden_act", "activation_function", "rms_norm_eps", "layer_norm_epsilon"),
    *("rope_parameters", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping", "num_experts_per_tok"),
)
_INT_DTYPE_BY_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The text on which outputs are recorded. It is not the user's, since the record may be published with the model.
_PROBE_TEXT = "Why is the sky blue? Air scatters the short waves of sunlight more than the long ones."
# The number of most likely tokens that are recorded at each position.
_RECORDED_TOP_K = 8


def fingerprint(model: Any) -> str:
    """Return a hash of the weights and the config. A LoRA adapter that has no effect yet is ignored."""
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    weights = xxhash.xxh3_128()
    for name, parameter in parameters.items():
        if name not in idle:
            weights.update(_as_bytes(sharding.whole(parameter)))
    return _digest_with_config(weights.hexdigest(), model, idle)


def checksum(model: Any) -> str:
    """Return a cheap hash that tells the weights of one training step from those of another.

    Each process sums the bits of its own shards, so no weight leaves its device.
    """
    parameters = sharding.parameters(model)
    idle = adapters.idle_parameters(model, parameters)
    parts = [sharding.own_values(parameter) for name, parameter in parameters.items() if name not in idle]
    sums = torch.stack(
        [part.view(_INT_DTYPE_BY_SIZE[part.element_size()]).sum().to(parts[0].device) for part in parts]
    ).tolist()
    shares = ranks.gather(sums) if sharding.is_sharded(model) else [sums]
    return _digest_with_config([sum(each) for each in zip(*shares, strict=True)], model, idle)


def probe_tokens(tokenizer: Any, vocabulary_size: int) -> list[int]:
    """Return the fixed tokens on which a model's outputs are recorded."""
    tokens = [*tokenizer(_PROBE_TEXT).input_ids[:20], *range(3, 15)]
    return [token for token in tokens if token < vocabulary_size]


def record_outputs(model: Any, processing_class: Any) -> Record | None:
    """Record the model's top predictions on the probe tokens. Return None if one process cannot run it on them."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    is_prompt_learning = adapters.is_peft(model) and model.active_peft_config.is_prompt_learning
    is_causal = getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder
    if not (is_causal and hasattr(tokenizer, "eos_token_id")) or is_prompt_learning or sharding.is_sharded(model):
        return None
    network = Network(model)
    tokens = probe_tokens(tokenizer, network.vocabulary_size)
    found = log_probs(model, tokens)
    if not found.isfinite().any():
        return None
    likeliest = found.topk(min(_RECORDED_TOP_K, found.shape[1]))
    return {
        "tokens": tokens,
        "likeliest": likeliest.indices.tolist(),
        "log_probs": likeliest.values.tolist(),
        "dtype": str(network.base.dtype).removeprefix("torch."),
        "is_quantized": bool(getattr(network.base, "is_quantized", False)),
        "vocabulary_size": found.shape[1],
    }


def log_probs(model: Any, tokens: list[int]) -> Tensor:
    """Return log-probabilities, (tokens, vocabulary), bypassing the autocast that Accelerate wraps around `forward`."""
    network = Network(model)
    with network.evaluating():
        inputs = torch.tensor([tokens], device=network.device)
        return type(model).forward(model, input_ids=inputs, use_cache=False).logits[0].float().log_softmax(-1).cpu()


def kl_from_recorded(recorded: Record, model: Any) -> float:
    """Return KL(recorded ‖ model) in nats per token. All tokens outside the recorded top ones count as one."""
    found = log_probs(model, recorded["tokens"]).gather(1, torch.tensor(recorded["likeliest"]))
    expected, actual = (
        torch.cat([each, 1 - each.sum(1, keepdim=True)], 1).clamp(min=1e-6)
        for each in (torch.tensor(recorded["log_probs"]).double().exp(), found.double().exp())
    )
    return max(0.0, (expected * (expected / actual).log()).sum(1).mean().item())


def _as_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _digest_with_config(weights: Any, model: Any, idle: set[str]) -> str:
    config = {name: getattr(model.config.get_text_config(), name, None) for name in _CONFIG_FIELDS}
    return digest(weights, config, adapters.lora_scalings(model, idle))
