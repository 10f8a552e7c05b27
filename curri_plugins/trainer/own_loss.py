"""Losses that TRL has no form for, in place of its `sigmoid` term. Its other terms and its metrics stay its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from curri_plugins.errors import CurriError
from curri_plugins.trainer import soft_labels
from curri_plugins.trainer.packing import loss_is_trls

Loss = Callable[[Tensor], Tensor]
"""From the implicit rewards β · log(policy / reference) of a batch, the chosen responses' first, to its loss."""

_MUST_BE = {"f_divergence_type": "reverse_kl", "ld_alpha": None, "use_weighting": False}


def weighted_loss(implicit: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The mean of weight · (−p log σ(h) − (1 − p) log σ(−h)). `implicit` is (2 · pairs,), the others (pairs,)."""
    margins = torch.sub(*implicit.chunk(2))
    return (-weights * (labels * logsigmoid(margins) + (1 - labels) * logsigmoid(-margins))).mean()


def lambda_loss(implicit: Tensor, labels: Tensor) -> Tensor:
    """LiPO-λ (arXiv 2402.01878) of one list. Both are (responses,), and the labels ψ are from 0 to 1.

    Each pair with ψᵢ > ψⱼ adds −Δ · log σ(sᵢ − sⱼ), where Δ = |2^ψᵢ − 2^ψⱼ| · |1 / log(1 + τᵢ) − 1 / log(1 + τⱼ)|, and
    τ is the rank by implicit reward s.
    """
    ranks = 1 + implicit.argsort(descending=True, stable=True).argsort()
    gains, discounts = 2**labels, 1 / ranks.log1p()
    weights = (gains[:, None] - gains).clamp(min=0) * (discounts[:, None] - discounts).abs()
    return (-weights * logsigmoid(implicit[:, None] - implicit)).sum()


def check_supported(args: Any, trainer: Any, setting: str, remedy: str) -> None:
    soft_labels.check_supported(args, setting, remedy)
    for name, value in _MUST_BE.items():
        if getattr(args, name, value) != value:
            raise CurriError(f"{setting} is not defined for {name}={getattr(args, name)!r}. Unset that, or {remedy}.")
    if trainer is not None and not loss_is_trls(trainer):
        raise CurriError(f"{type(trainer).__name__} computes a loss of its own, which {setting} would replace.")


def reference_log_probs(trainer: Any, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if "model" not in inspect.signature(trainer.compute_ref_log_probs).parameters:  # Early releases of TRL 1.
        return trainer.compute_ref_log_probs(inputs)
    return trainer.compute_ref_log_probs(trainer.model if trainer.ref_model is None else trainer.ref_model, inputs)


def compute(trainer: Any, stock: Callable[[dict[str, Any]], Tensor], model: Any, inputs: Any, loss: Loss) -> Tensor:
    """Let TRL run its forward pass with no weight on its `sigmoid` term, and take the outputs for ours."""
    if "ref_chosen_logps" not in inputs:
        chosen, rejected = reference_log_probs(trainer, inputs)
        inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    outputs: list[Any] = []
    weights, precomputed = trainer.loss_weights, trainer.precompute_ref_logps
    trainer.loss_weights = [
        0.0 if kind == "sigmoid" else w for kind, w in zip(trainer.loss_types, weights, strict=True)
    ]
    trainer.precompute_ref_logps = True
    try:
        with model.register_forward_hook(lambda _, args, output: outputs.append(output)):
            others = stock(inputs)
    finally:
        trainer.loss_weights, trainer.precompute_ref_logps = weights, precomputed
    reference = torch.cat([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]])
    implicit = trainer.beta * (_log_probs(outputs[0], inputs) - reference)
    return others + weights[trainer.loss_types.index("sigmoid")] * loss(implicit)


def _log_probs(outputs: Any, inputs: dict[str, Any]) -> Tensor:
    from trl.trainer.utils import selective_log_softmax

    answered = inputs["completion_mask"][:, 1:]
    if (values := getattr(outputs, "log_probs", None)) is None:  # Releases without a fused head.
        values = selective_log_softmax(outputs.logits[:, :-1], inputs["input_ids"][:, 1:])
    return values[:, -answered.shape[1] :].masked_fill(answered == 0, 0).sum(1)
