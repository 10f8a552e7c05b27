"""The built-in reference policies, which decide when the reference model is updated to the policy."""

from dataclasses import dataclass
from typing import Literal

from curri_plugins.base.checks import Count, NotNegative, Per, Positive, PositiveShare, checked
from curri_plugins.plugins.protocols import ReferenceContext

# A limit on the KL to the initial model. "auto" uses the run's budget, and None removes the limit.
_MaxKL = Positive | Literal["auto"] | None


@checked
@dataclass(frozen=True)
class KLAdaptive:
    """Updates the reference when KL(policy ‖ reference) exceeds `threshold`, as in 2D-Curri-DPO (arXiv 2504.07856).

    Args:
        threshold: The KL above which the reference is updated, in nats.
        every: The number of steps between checks, counted within a stage. The KL is also checked at the end of a
            shorter stage, and at the end of a round of online sampling.
        batches: The number of steps' worth of prompts on which the KL is estimated.
        max_new_tokens: The maximum length of the completions that are sampled for the estimate.
        per: `"token"` averages the KL over tokens, and `"sequence"` over completions.
        max_kl: The limit on the KL to the initial model. `"auto"` uses the run's budget, and None removes the limit.

    Example:
        ```python
        ReferenceUpdateCallback("kl_adaptive", threshold=0.05, max_kl=0.5)
        ```
    """

    threshold: NotNegative = 0.05
    every: Count = 50
    batches: Count = 4
    max_new_tokens: Count = 64
    per: Per = "token"
    max_kl: _MaxKL = "auto"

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
    """Updates the reference between the stages of a curriculum, or between rounds of online sampling.

    Args:
        max_kl: The limit on the KL to the initial model. `"auto"` uses the run's budget, and None removes the limit.

    Example:
        ```python
        ReferenceUpdateCallback("per_stage")
        ```
    """

    max_kl: _MaxKL = "auto"

    def __call__(self, context: ReferenceContext) -> bool:
        return context.ends_stage and context.step < context.max_steps

    def why_idle(self, max_steps: int, has_stages: bool) -> str | None:
        if has_stages:
            return None
        return "The run has one stage, so per_stage will never move the reference. Add a curriculum, selector='grid'."


@checked
@dataclass(frozen=True)
class Interval:
    """Updates the reference at a fixed interval, as TRL's `sync_ref_model` does.

    Args:
        every: The number of steps between updates.
        alpha: The weight of the policy in an update: reference ← alpha · policy + (1 − alpha) · reference.
        max_kl: The limit on the KL to the initial model. `"auto"` uses the run's budget, and None removes the limit.

    Example:
        ```python
        ReferenceUpdateCallback("interval", every=100, alpha=0.5)
        ```
    """

    every: Count = 50
    alpha: PositiveShare = 1.0
    max_kl: _MaxKL = "auto"

    def __call__(self, context: ReferenceContext) -> float:
        return 0.0 if context.step % self.every else self.alpha

    def why_idle(self, max_steps: int, has_stages: bool) -> str | None:
        if self.every <= max_steps:
            return None
        return f"The run has {max_steps} steps, so interval will never move the reference. Lower its `every`."


@dataclass(frozen=True)
class Fixed:
    """Never updates the reference, as in standard DPO.

    Example:
        ```python
        ReferenceUpdateCallback("fixed")
        ```
    """

    moves = False

    def __call__(self, context: ReferenceContext) -> bool:
        return False
