"""What the policy's forward pass says of each sequence of a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from curri_plugins.training import compat


@dataclass(frozen=True)
class Tokens:
    """Each is (sequences, length − 1), and 0 outside the completions. Only `log_probs` has a gradient."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor
    log_sum_sq_probs: Tensor | None
    """log Σ p², for `use_weighting`."""


def run_policy(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Any:
    routers = {"output_router_logits": True} if getattr(trainer, "aux_loss_enabled", False) else {}
    return model(**compat.model_arguments(inputs, compat.has_fused_head()), **routers)


def read_tokens(outputs: Any, inputs: Mapping[str, Any], with_squares: bool) -> Tokens:
    answered = inputs["completion_mask"][:, 1:].bool()
    names = ["log_probs", "entropy", "mean_logits", "is_top1", *(["log_sum_sq_probs"] if with_squares else [])]
    if getattr(outputs, "log_probs", None) is None:
        found = _from_logits(outputs.logits[:, -answered.shape[1] - 1 : -1], inputs["input_ids"][:, 1:], answered)
    else:
        found = {name: getattr(outputs, name)[:, -answered.shape[1] :] for name in names}
    values = [found[name].to(answered.device).float().masked_fill(~answered, 0) for name in names]
    log_probs, entropy, mean_logits, is_top1, *squares = values[0], *(value.detach() for value in values[1:])
    return Tokens(log_probs, entropy, mean_logits, is_top1, squares[0] if squares else None)


def _from_logits(logits: Tensor, labels: Tensor, answered: Tensor) -> dict[str, Tensor]:
    """In releases of TRL without a fused head."""
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    answered = answered.to(logits.device)
    logits, labels = logits[answered][None], labels.to(logits.device)[answered][None]
    found = {"log_probs": selective_log_softmax(logits, labels)}
    with torch.no_grad():
        found |= {"entropy": entropy_from_logits(logits), "mean_logits": logits.mean(-1)}
        found["is_top1"] = logits.argmax(-1) == labels
        found["log_sum_sq_probs"] = (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1)
    zeros = logits.new_zeros(answered.shape, dtype=torch.float32)
    return {name: zeros.masked_scatter(answered, values.float()) for name, values in found.items()}


def token_outputs(outputs: Any) -> Tensor:
    """What a loss reads of them."""
    return outputs.logits if getattr(outputs, "log_probs", None) is None else outputs.log_probs
