"""The one path from the models' outputs to a loss of ours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.training.objective import terms
from curri_plugins.training.objective.forward import read_tokens
from curri_plugins.training.objective.micro_batches import MicroBatch


class MicroBatchLoss:
    """The terms of a batch's loss that one part of it accounts for."""

    def __init__(
        self, trainer: Any, part: MicroBatch, inputs: Mapping[str, Any], outputs: Any, reference: Tensor
    ) -> None:
        self._trainer, self._part, self._targets = trainer, part, part.batch.targets
        batch, answered = part.batch, inputs["completion_mask"][:, 1:]
        tokens = read_tokens(outputs, inputs, trainer.use_weighting)
        log_probs = terms.sum_log_probs(tokens.log_probs, answered, trainer.ld_alpha)
        reference = reference.to(log_probs)
        own = torch.tensor(part.sequences, dtype=torch.long, device=log_probs.device)

        sums = (values.sum(1) for values in (tokens.entropy, tokens.mean_logits, tokens.is_top1))
        batch.measured = batch.measured.to(own.device)
        batch.measured[own] = torch.stack([log_probs.detach(), reference, *sums], 1)[: len(own)]
        # The other parts' sequences are constants here. They get their gradients in their own passes.
        log_ratios = (batch.measured[:, 0] - batch.measured[:, 1]).index_put(
            (own,), (log_probs - reference)[: len(own)]
        )
        scores = terms.divergence_scores(log_ratios, trainer.f_divergence_type, trainer.f_alpha_divergence_coef)
        self.implicit_rewards = trainer.beta * scores
        """(sequences,), of the whole batch."""
        batch.implicit_rewards = self.implicit_rewards.detach()
        self._likelihoods = tokens.log_probs.sum(1)
        self._weights = log_probs.new_ones(len(self._targets.groups))
        if tokens.log_sum_sq_probs is not None:
            self._weights = terms.on_policy_weights(tokens.log_probs, tokens.log_sum_sq_probs, answered)

    def preference(self, loss: Plugin, weighs: bool = True, reward_scale: float = 1.0) -> Tensor:
        """The mean of `loss` over the groups. A group's value counts in the part that holds its first response."""
        own, total = set(self._part.sequences), 0 * self._likelihoods.sum()  # It has a gradient, whatever `loss` does.
        for number, (target, weight) in enumerate(zip(self._targets.groups, self._weights, strict=True)):
            if not own.isdisjoint(target.sequences):
                implicit = self.implicit_rewards[list(target.sequences)]
                rewards = [reward_scale * reward for reward in target.rewards] if target.has_scores else target.rewards
                value = calls.group_loss(loss, implicit, implicit.new_tensor(rewards), target.has_scores)
                self._part.batch.group_losses[number] = value.detach()
                value = value * weight * (target.weight if weighs else 1)
                total = total + (value if target.sequences[0] in own else value - value.detach())
        return total / len(self._targets.groups)

    def sft(self) -> Tensor:
        """The mean negative log-probability of a token of the groups' best responses."""
        best = {sequence for target in self._targets.groups for sequence in target.best}
        tokens = sum(self._targets.completion_lengths[sequence] for sequence in best)
        own = [index for index, sequence in enumerate(self._part.sequences) if sequence in best]
        return -self._likelihoods[own].sum() / max(tokens, 1) * self._weights.mean()
