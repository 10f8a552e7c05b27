"""When the reference moves to the policy."""

from dataclasses import dataclass
from typing import Literal

from curri_plugins.base.checks import Count, NotNegative, Per, Positive, PositiveShare, checked
from curri_plugins.plugins.protocols import ReferenceContext

Budget = Positive | Literal["auto"] | None
"""Of KL to the start. `"auto"` is the run's, and None lifts the bound."""


@checked
@dataclass(frozen=True)
class KLAdaptive:
    """Move when KL(policy ‖ reference) exceeds `threshold`, as in 2D-Curri-DPO (arXiv 2504.07856)."""

    threshold: NotNegative = 0.05
    every: Count = 50
    batches: Count = 4
    max_new_tokens: Count = 64
    per: Per = "token"
    max_kl: Budget = "auto"

    def __call__(self, context: ReferenceContext) -> bool:
        # Without this, a run of short stages would never be checked.
        ends_short_stage = context.ends_stage and context.stage_steps < self.every
        if context.stage_step % self.every and not ends_short_stage and not context.ends_round:
            return False
        kl = context.estimate_kl(batches=self.batches, max_new_tokens=self.max_new_tokens, per=self.per)
        return kl > self.threshold


@checked
@dataclass(frozen=True)
class PerStage:
    """Move between one stage and the next."""

    max_kl: Budget = "auto"

    def __call__(self, context: ReferenceContext) -> bool:
        return context.ends_stage and context.step < context.max_steps

    def why_idle(self, max_steps: int, has_stages: bool) -> str | None:
        if has_stages:
            return None
        return "The run has one stage, so per_stage will never move the reference. Add a curriculum, selector='grid'."


@checked
@dataclass(frozen=True)
class Interval:
    """Move every so many steps, by the weight `alpha`, as TRL's `sync_ref_model` does."""

    every: Count = 50
    alpha: PositiveShare = 1.0
    max_kl: Budget = "auto"

    def __call__(self, context: ReferenceContext) -> float:
        return 0.0 if context.step % self.every else self.alpha

    def why_idle(self, max_steps: int, has_stages: bool) -> str | None:
        if self.every <= max_steps:
            return None
        return f"The run has {max_steps} steps, so interval will never move the reference. Lower its `every`."


@dataclass(frozen=True)
class Fixed:
    """Never move: standard DPO."""

    moves = False

    def __call__(self, context: ReferenceContext) -> bool:
        return False
