"""Computes the terms of our loss from the policy's forward pass, following the TRL settings that affect them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

from curri_plugins.base.errors import CurriError
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.training import compat
from curri_plugins.training.loss.micro_batches import MicroBatch

# The settings of `DPOConfig` whose other values are defined only for pairs.
PAIRS_ONLY = {"ld_alpha": None, "use_weighting": False, "f_divergence_type": "reverse_kl"}
# Keeps an exponential finite in float32.
_LARGEST_EXPONENT = 80.0
# The weight of the DPOP penalty, in units of β. Above 1, it outweighs any pull of the preference loss on a response.
_DPOP_WEIGHT = 2.0


class MicroBatchLoss:
    """The loss terms of one micro-batch (a part). The constructor also stores the part's values in the batch.

    Args:
        trainer: The trainer, for its settings.
        part: The part.
        inputs: The part's inputs.
        outputs: The policy's outputs on them.
        reference: The reference's log-probability of each completion, of shape (sequences,).
    """

    def __init__(
        self, trainer: Any, part: MicroBatch, inputs: Mapping[str, Any], outputs: Any, reference: Tensor
    ) -> None:
        self._part = part
        self._targets = part.batch.targets
        batch = part.batch
        is_completion = inputs["completion_mask"][:, 1:]
        tokens = _read_tokens(outputs, inputs, trainer.use_weighting)
        log_probs = _sum_log_probs(tokens.log_probs, is_completion, trainer.ld_alpha)
        reference = reference.to(log_probs)
        own = torch.tensor(part.sequences, dtype=torch.long, device=log_probs.device)

        sums = (values.sum(1) for values in (tokens.entropy, tokens.mean_logits, tokens.is_top1))
        batch.measured = batch.measured.to(own.device)
        batch.measured[own] = torch.stack([log_probs.detach(), reference, *sums], 1)[: len(own)]
        # The other parts' sequences are constants here. They get their gradients in their own passes.
        log_ratios = batch.measured[:, 0] - batch.measured[:, 1]
        log_ratios = log_ratios.index_put((own,), (log_probs - reference)[: len(own)])
        scores = _divergence_scores(log_ratios, trainer.f_divergence_type, trainer.f_alpha_divergence_coef)
        self._implicit_rewards = trainer.beta * scores
        batch.implicit_rewards = self._implicit_rewards.detach()
        self._likelihoods = tokens.log_probs.sum(1)
        self._weights = log_probs.new_ones(len(self._targets.groups))
        if tokens.log_sum_sq_probs is not None:
            self._weights = _on_policy_weights(tokens.log_probs, tokens.log_sum_sq_probs, is_completion)

    def preference(self, loss: Plugin, uses_weights: bool = True, reward_scale: float = 1.0) -> Tensor:
        """Return the mean of `loss` over the groups. A group's value counts in the part with its first response."""
        own = set(self._part.sequences)
        total = 0 * self._likelihoods.sum()  # This gives the total a gradient, whatever `loss` does.
        for number, (target, weight) in enumerate(zip(self._targets.groups, self._weights, strict=True)):
            if own.isdisjoint(target.sequences):
                continue
            implicit = self._implicit_rewards[list(target.sequences)]
            rewards = [reward_scale * reward for reward in target.rewards] if target.has_scores else target.rewards
            value = calls.group_loss(loss, implicit, implicit.new_tensor(rewards), target.has_scores)
            self._part.batch.group_losses[number] = value.detach()
            value = value * weight * (target.weight if uses_weights else 1)
            total = total + (value if target.sequences[0] in own else value - value.detach())
        return total / len(self._targets.groups)

    def sft(self) -> Tensor:
        """Return the mean negative log-probability of a token of the groups' best responses."""
        best = {sequence for target in self._targets.groups for sequence in target.best}
        tokens = sum(self._targets.completion_lengths[sequence] for sequence in best)
        own = [index for index, sequence in enumerate(self._part.sequences) if sequence in best]
        return -self._likelihoods[own].sum() / max(tokens, 1) * self._weights.mean()

    def dpop(self) -> Tensor:
        """Return the DPOP penalty, which grows as the implicit rewards of the groups' best responses fall below 0."""
        shortfalls = (-self._implicit_rewards).relu()
        total = 0 * self._likelihoods.sum()
        for target in self._targets.groups:
            winners = target.winners
            for sequence in winners.intersection(self._part.sequences):
                total = total + target.weight * shortfalls[sequence] / len(winners)
        return _DPOP_WEIGHT * total / len(self._targets.groups)


def check_loss_settings(args: Any, setting: str, remedy: str, *, allows_variants: bool) -> None:
    """Raise unless our loss can replace TRL's `sigmoid` term, which `setting` needs."""
    if not compat.has_sigmoid_loss(args.loss_type):
        raise CurriError(f"{setting} is defined for loss_type='sigmoid', not {args.loss_type}. Use that, or {remedy}.")
    if compat.uses_liger_loss(args):
        raise CurriError(f"{setting} cannot reach Liger's loss. Set use_liger_kernel=False, or {remedy}.")
    if allows_variants:
        return
    for name, value in PAIRS_ONLY.items():
        if getattr(args, name, value) != value:
            raise CurriError(f"{setting} is not defined for {name}={getattr(args, name)!r}. Unset that, or {remedy}.")


def run_policy(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Any:
    """Call the policy as TRL's loss does."""
    routers = {"output_router_logits": True} if getattr(trainer, "aux_loss_enabled", False) else {}
    return model(**compat.model_arguments(inputs, compat.has_fused_head()), **routers)


def token_outputs(outputs: Any) -> Tensor:
    """Return the tensor that a loss reads from the model's outputs: log-probabilities under the fused head."""
    return outputs.logits if getattr(outputs, "log_probs", None) is None else outputs.log_probs


@dataclass(frozen=True)
class _Tokens:
    """Values of shape (sequences, length − 1), which are 0 outside the completions. Only `log_probs` has a gradient."""

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    is_top1: Tensor
    log_sum_sq_probs: Tensor | None = None
    """log Σ p², which `use_weighting` needs."""


def _read_tokens(outputs: Any, inputs: Mapping[str, Any], with_squares: bool) -> _Tokens:
    is_completion = inputs["completion_mask"][:, 1:].bool()
    width = is_completion.shape[1]
    names = ["log_probs", "entropy", "mean_logits", "is_top1"]
    if with_squares:
        names.append("log_sum_sq_probs")
    if getattr(outputs, "log_probs", None) is None:
        found = _from_logits(outputs.logits[:, -width - 1 : -1], inputs["input_ids"][:, 1:], is_completion)
    else:
        found = {name: getattr(outputs, name)[:, -width:] for name in names}
    masked = {name: found[name].to(is_completion.device).float().masked_fill(~is_completion, 0) for name in names}
    return _Tokens(**{name: values if name == "log_probs" else values.detach() for name, values in masked.items()})


def _from_logits(logits: Tensor, labels: Tensor, is_completion: Tensor) -> dict[str, Tensor]:
    """Compute what the fused head returns, in releases of TRL that lack it."""
    is_completion = is_completion.to(logits.device)
    labels = labels.to(logits.device)[is_completion][None]
    logits = logits[is_completion][None]
    found = {"log_probs": selective_log_softmax(logits, labels)}
    with torch.no_grad():
        found["entropy"] = entropy_from_logits(logits)
        found["mean_logits"] = logits.mean(-1)
        found["is_top1"] = logits.argmax(-1) == labels
        found["log_sum_sq_probs"] = (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1)
    zeros = logits.new_zeros(is_completion.shape, dtype=torch.float32)
    return {name: zeros.masked_scatter(is_completion, values.float()) for name, values in found.items()}


def _sum_log_probs(log_probs: Tensor, is_completion: Tensor, ld_alpha: float | None) -> Tensor:
    """Sum (sequences, tokens) over tokens. LD-DPO (arXiv 2409.06411) discounts those past the pair's shorter side."""
    if ld_alpha is None:
        return log_probs.sum(1)
    shared = is_completion.sum(1).view(2, -1).amin(0).repeat(2)
    return (log_probs * torch.where(is_completion.cumsum(1) <= shared[:, None], 1.0, ld_alpha)).sum(1)


def _divergence_scores(log_ratios: Tensor, kind: str, alpha: float) -> Tensor:
    """Return f′(policy / reference) of f-DPO (arXiv 2309.16240), up to a constant."""
    if kind == "reverse_kl" or (kind == "alpha_divergence" and abs(alpha - 1) < 1e-6):
        return log_ratios
    if kind == "forward_kl":
        return -(-log_ratios).expm1()
    if kind == "js_divergence":
        return logsigmoid(log_ratios)
    if kind == "alpha_divergence":
        return ((alpha - 1) * log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / (alpha - 1)
    raise CurriError(f"Soft labels are not defined for f_divergence_type={kind!r}. Use labels='sampled'.")


def _on_policy_weights(log_probs: Tensor, log_sum_sq_probs: Tensor, is_completion: Tensor) -> Tensor:
    """Return WPO's weight of each pair (arXiv 2406.11827), from shape (2 · pairs, tokens) to (pairs,)."""
    means = (log_probs.detach() - log_sum_sq_probs).sum(1) / is_completion.sum(1).clamp(min=1)
    return means.view(2, -1).sum(0).exp()
