"""The losses of one group. h is the implicit rewards, β · log(policy / reference), and s the scaled rewards.

Both have the shape (K,), and each function returns a scalar.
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
    """The mean, over pairs i < j, of the cross-entropy between σ(sᵢ − sⱼ) and σ(hᵢ − hⱼ)."""
    i, j = torch.triu_indices(len(h), len(h), 1, device=h.device)
    return binary_cross_entropy_with_logits(h[i] - h[j], (s[i] - s[j]).sigmoid())


def hard_pairs(h: Tensor, s: Tensor) -> Tensor:
    """The mean, over pairs with sᵢ > sⱼ, of −log σ(hᵢ − hⱼ). It is 0 if all are tied."""
    beats = s[:, None] > s
    return (-logsigmoid(h[:, None] - h) * beats).sum() / beats.sum().clamp(min=1)


def regression(h: Tensor, s: Tensor) -> Tensor:
    """The variance of s − h, over K: REBEL (arXiv 2404.16767) on all pairs."""
    return (s - s.mean() - h).var(correction=0)


def infonca(h: Tensor, s: Tensor) -> Tensor:
    """The cross-entropy from softmax(s) to softmax(h): InfoNCA (arXiv 2402.05369)."""
    return -(s.softmax(0) * h.log_softmax(0)).sum()


def lipo(h: Tensor, s: Tensor) -> Tensor:
    """LiPO-λ (arXiv 2402.01878). A response's label ψ is the mean of σ(its lead in s over each), and τ its rank by h.

    Each pair with ψᵢ > ψⱼ adds −Δ · log σ(hᵢ − hⱼ), where Δ = (2^ψᵢ − 2^ψⱼ) · |1 / log(1 + τᵢ) − 1 / log(1 + τⱼ)|.
    """
    best_first = s.argsort(descending=True, stable=True)  # That order breaks ties in rank, as at the first step.
    h, s = h[best_first], s[best_first]
    gains = 2 ** (s[:, None] - s).sigmoid().mean(1)
    discounts = 1 / (1 + h.argsort(descending=True, stable=True).argsort()).log1p()
    weights = (gains[:, None] - gains).clamp(min=0) * (discounts[:, None] - discounts).abs()
    return (-weights * logsigmoid(h[:, None] - h)).sum()


@checked
@dataclass
class _Scaled:
    reward_scale: Scale = AUTO

    def _scaled(self, rewards: Tensor) -> Tensor:
        """Under `"auto"`, the run has scaled them already."""
        return self.reward_scale * rewards if isinstance(self.reward_scale, int | float) else rewards


class AllPairs(_Scaled):
    """DPO's loss over every pair of the group. By default the labels are soft where there are scores, else hard."""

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
    """Fits the gaps in implicit reward to those in reward, by least squares."""

    needs_scores = True

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return regression(implicit_rewards, self._scaled(rewards))


class InfoNCA(_Scaled):
    """Fits the softmax of the implicit rewards to that of the rewards."""

    needs_scores = True

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return infonca(implicit_rewards, self._scaled(rewards))


class LiPO(_Scaled):
    """Weighs each pair by how much its order matters to the ranking."""

    def __call__(self, implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
        return lipo(implicit_rewards, self._scaled(rewards))
