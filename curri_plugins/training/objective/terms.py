"""TRL's settings that shape the terms of DPO's loss, as functions of tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from curri_plugins.base.errors import CurriError
from curri_plugins.training import compat

_PAIRS_ONLY = {"f_divergence_type": "reverse_kl", "ld_alpha": None, "use_weighting": False}
_LARGEST_EXPONENT = 80.0


def check_supported(args: Any, setting: str, remedy: str, *, plain: bool) -> None:
    """Our loss takes the place of TRL's `sigmoid` term. With `plain`, that term must have no variant either."""
    if [kind for kind in args.loss_type if kind != "sft"] != ["sigmoid"]:
        raise CurriError(f"{setting} is defined for loss_type='sigmoid', not {args.loss_type}. Use that, or {remedy}.")
    if compat.uses_liger_loss(args):
        raise CurriError(f"{setting} cannot reach Liger's loss. Set use_liger_kernel=False, or {remedy}.")
    for name, value in _PAIRS_ONLY.items() if plain else ():
        if getattr(args, name, value) != value:
            raise CurriError(f"{setting} is not defined for {name}={getattr(args, name)!r}. Unset that, or {remedy}.")


def sum_log_probs(log_probs: Tensor, answered: Tensor, ld_alpha: float | None) -> Tensor:
    """(sequences, tokens) to (sequences,). LD-DPO (arXiv 2409.06411) discounts what outlasts the pair's other side."""
    if ld_alpha is None:
        return log_probs.sum(1)
    shared = answered.sum(1).view(2, -1).amin(0).repeat(2)
    return (log_probs * torch.where(answered.cumsum(1) <= shared[:, None], 1.0, ld_alpha)).sum(1)


def divergence_scores(log_ratios: Tensor, kind: str, alpha: float) -> Tensor:
    """f′(policy / reference) of f-DPO (arXiv 2309.16240), up to a constant."""
    if kind == "reverse_kl" or (kind == "alpha_divergence" and abs(alpha - 1) < 1e-6):
        return log_ratios
    if kind == "forward_kl":
        return -(-log_ratios).expm1()
    if kind == "js_divergence":
        return logsigmoid(log_ratios)
    if kind == "alpha_divergence":
        return ((alpha - 1) * log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / (alpha - 1)
    raise CurriError(f"Soft labels are not defined for f_divergence_type={kind!r}. Use labels='sampled'.")


def on_policy_weights(log_probs: Tensor, log_sum_sq_probs: Tensor, answered: Tensor) -> Tensor:
    """WPO's (arXiv 2406.11827) weight of each pair: (2 · pairs, tokens) to (pairs,)."""
    means = (log_probs.detach() - log_sum_sq_probs).sum(1) / answered.sum(1).clamp(min=1)
    return means.view(2, -1).sum(0).exp()
