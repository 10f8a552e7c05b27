"""The losses over one group of K responses to a prompt.

Each function takes the implicit rewards h = β · log(policy / reference) and the scaled rewards s, both of shape (K,),
and returns a scalar. The classes wrap these functions as loss plugins.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from curri_plugins.base.checks import Scale, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.sampling.scale import AUTO


def soft_pairs(h: Tensor, s: Tensor) -> Tensor:
    """DPO with soft labels: the mean cross-entropy between σ(sᵢ − sⱼ) and σ(hᵢ − hⱼ), over the pairs i < j."""
    i, j = torch.triu_indices(len(h), len(h), 1, device=h.device)
    return binary_cross_entropy_with_logits(h[i] - h[j], (s[i] - s[j]).sigmoid())


def hard_pairs(h: Tensor, s: Tensor) -> Tensor:
    """DPO with hard labels: the mean of −log σ(hᵢ − hⱼ) over the pairs with sᵢ > sⱼ, or 0 if all rewards are tied."""
    beats = s[:, None] > s
    return (-logsigmoid(h[:, None] - h) * beats).sum() / beats.sum().clamp(min=1)


def regression(h: Tensor, s: Tensor) -> Tensor:
    """REBEL (arXiv 2404.16767) on all pairs: the population variance of s − h."""
    return (s - s.mean() - h).var(correction=0)


def infonca(h: Tensor, s: Tensor) -> Tensor:
    """InfoNCA (arXiv 2402.05369): the cross-entropy of softmax(h), with softmax(s) as the target."""
    return -(s.softmax(0) * h.log_softmax(0)).sum()


def lipo(h: Tensor, s: Tensor) -> Tensor:
    """LiPO-λ (arXiv 2402.01878): a pairwise loss in which each pair is weighted by its effect on the ranking.

    Response i has the label ψᵢ, which is the mean of σ(sᵢ − sⱼ) over all j, and the rank τᵢ by implicit reward.
    Each pair with ψᵢ > ψⱼ adds −Δ · log σ(hᵢ − hⱼ), where Δ = (2^ψᵢ − 2^ψⱼ) · |1 / log(1 + τᵢ) − 1 / log(1 + τⱼ)|.
    """
    # Sorting by reward breaks ties between implicit rewards, which are all 0 at the first step.
    best_first = s.argsort(descending=True, stable=True)
    h = h[best_first]
    s = s[best_first]
    gains = 2 ** (s[:, None] - s).sigmoid().mean(1)
    discounts = 1 / (1 + h.argsort(descending=True, stable=True).argsort()).log1p()
    weights = (gains[:, None] - gains).clamp(min=0) * (discounts[:, None] - discounts).abs()
    return (-weights * logsigmoid(h[:, None] - h)).sum()


@checked
@dataclass
class _Scaled:
    """Base class of the losses that take a `reward_scale`."""

    reward_scale: Scale = AUTO

    def _scaled(self, rewards: Tensor) -> Tensor:
        """Multiply the rewards by a fixed `reward_scale`. With `"auto"`, the run has already scaled them."""
        return self.reward_scale * rewards if isinstance(self.reward_scale, int | float) else rewards


class AllPairs(_Scaled):
    """The loss `all_pairs`: DPO on every pair in a group. By default, labels are soft for scores and hard for ranks."""

    @checked
    def __init__(self, labels: Literal["soft", "hard"] | None = None, reward_scale: Scale = AUTO) -> None:
        if labels == "hard" and reward_scale != AUTO:
            raise CurriError("reward_scale has no effect on labels='hard'. Remove it, or choose soft labels.")
        super().__init__(None if labels == "hard" else reward_scale)
        self.needs_scores = labels != "hard"
        self.on_ranks = hard_pairs if labels is None and reward_scale == AUTO else None

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return (soft_pairs if self.needs_scores else hard_pairs)(implicit_rewards, self._scaled(rewards))


class Regression(_Scaled):
    """The loss `regression`, which fits the gaps in implicit reward to the gaps in reward by least squares."""

    needs_scores = True

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return regression(implicit_rewards, self._scaled(rewards))


class InfoNCA(_Scaled):
    """The loss `infonca`, which fits the softmax of the implicit rewards to the softmax of the rewards."""

    needs_scores = True

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return infonca(implicit_rewards, self._scaled(rewards))


class LiPO(_Scaled):
    """The loss `lipo`, which weights each pair by how much its order matters to the ranking."""

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return lipo(implicit_rewards, self._scaled(rewards))
