"""The samplers and pickers of "The Crucial Role of Samplers in Online Direct Preference Optimization"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from curri_plugins.base.checks import GroupSize, Share, check, checked
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.plugins.protocols import (
    POLICY,
    REFERENCE,
    Candidate,
    Choice,
    PairPicker,
    PairSampler,
    SamplingContext,
    Source,
)
from curri_plugins.theory import mixed_weights

# Mix-P's two guided sources: one extrapolates from the reference model past the policy, and one lies between them.
BEYOND_POLICY = Source(1.5, -0.5)
HALFWAY = Source(0.5, 0.5)

# Which reference model a sampler uses: the current one, or the initial one from before any update.
Anchor = Literal["current", "initial"]
# A reward margin. cosh overflows just above 700.
Margin = Annotated[float, Field(gt=0, le=700)]


@checked
@dataclass(frozen=True)
class _WeightedPicker:
    """Base class of the pickers that draw a pair with the paper's weights w."""

    reward_margin: Annotated[float, Field(gt=0, le=50)] | None = None
    weigh_loss: bool = True

    def _draw(self, values: Sequence[float], margin: float, rng: np.random.Generator) -> Choice:
        """Draw a pair with probability w / Σw.

        With its loss weighted by mean(w) / 4, the pair's expected gradient equals the gradient in the paper's theory.
        """
        firsts, seconds = np.triu_indices(len(values), 1)
        gaps = np.take(values, firsts) - np.take(values, seconds)
        weights = mixed_weights(gaps.clip(-margin, margin))
        pair = rng.choice(len(weights), p=weights / weights.sum())
        return Choice(firsts[pair], seconds[pair], weights.mean() / 4 if self.weigh_loss else 1.0)


class MixRPicker(_WeightedPicker):
    """The pair picker `mix_r`, which favours pairs whose rewards are far apart.

    Args:
        reward_margin: The value at which gaps between scaled rewards are clipped. By default, the context's.
        weigh_loss: Whether to weight the pair's loss, so that the expected gradient equals the theory's.

    Example:
        ```python
        OfflineSamplingCallback(picker={"name": "mix_r", "weigh_loss": False})
        ```
    """

    reads_reward_scale = True

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
        rewards = [context.reward_scale * candidate.reward for candidate in candidates]
        margin = self.reward_margin or context.reward_margin
        distinct = np.unique(rewards)
        if len(distinct) > 2 and np.diff(distinct).min() >= margin:
            warn(
                f"For some prompts every gap in reward reaches reward_margin={margin} and is clipped, so mix_r cannot "
                "tell their pairs apart. Use the default reward_scale and reward_margin."
            )
        return self._draw(rewards, margin, context.rng)


class MixPPicker(_WeightedPicker):
    """The pair picker `mix_p`, which favours pairs whose implicit rewards are far apart.

    Args:
        reward_margin: The value at which gaps between implicit rewards are clipped. By default, 1.
        weigh_loss: Whether to weight the pair's loss, so that the expected gradient equals the theory's.

    Example:
        ```python
        OfflineSamplingCallback(picker={"name": "mix_p", "reward_margin": 2})
        ```
    """

    needs_implicit_rewards = True
    mixes = True

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
        return self._draw([each.implicit_reward for each in candidates], self.reward_margin or 1.0, context.rng)


def uniform() -> PairPicker:
    """Build the pair picker that gives every pair the same probability."""
    return lambda candidates, context: Choice(*context.rng.choice(len(candidates), 2, replace=False))


def best_worst() -> PairPicker:
    """Build the pair picker that picks the responses with the highest and the lowest reward."""
    return _best_and_worst


@checked
@dataclass(frozen=True)
class _Always:
    """A sampler that returns the same sources for every prompt."""

    sources: tuple[Source, ...]
    anchor: Anchor = "current"

    @property
    def needs_reference(self) -> bool:
        return any(source.reference for source in self.sources)

    @property
    def mixes(self) -> bool:
        return any(all(source) for source in self.sources)

    @property
    def candidates(self) -> int:
        return len(self.sources)

    def __call__(self, context: SamplingContext) -> tuple[Source, ...]:
        return self.sources


@checked
def on_policy(candidates: GroupSize = 2) -> PairSampler:
    """Build the sampler that takes all completions from the policy. This is also Mix-P's first component alone.

    Args:
        candidates: The number of completions for each prompt. More than two need `GroupCallback`.
    """
    return _Always((POLICY,) * candidates)


def reference(anchor: Anchor = "current") -> PairSampler:
    """Build the sampler that takes both completions from the reference model, which is the paper's vanilla DPO.

    Args:
        anchor: Whether to use the `"current"` reference model, or the `"initial"` one from before any update.
    """
    return _Always((REFERENCE, REFERENCE), anchor)


def hybrid(anchor: Anchor = "current") -> PairSampler:
    """Build the sampler that takes one completion from the policy and one from the reference model (hybrid GSHF).

    Args:
        anchor: Whether to use the `"current"` reference model, or the `"initial"` one from before any update.
    """
    return _Always((POLICY, REFERENCE), anchor)


def mix_p_guided(anchor: Anchor = "current") -> PairSampler:
    """Build the sampler that always uses Mix-P's second component, the two guided sources.

    Args:
        anchor: Whether to use the `"current"` reference model, or the `"initial"` one from before any update.
    """
    return _Always((BEYOND_POLICY, HALFWAY), anchor)


class MixP:
    """The sampler `mix_p`, which mixes on-policy pairs with pairs from two guided sources.

    In a guided pair, one completion is sampled from 1.5 · policy − 0.5 · reference logits, and the other from 0.5 ·
    policy + 0.5 · reference logits.

    Args:
        mix_ratio: The probability of a guided pair. By default, 0.7.
        reward_margin: A margin r, which sets `mix_ratio` to the theory's cosh r / (cosh r + 1). Give only one of the
            two.
        anchor: Whether to use the `"current"` reference model, or the `"initial"` one from before any update.
        candidates: The number of completions for each prompt. With more than two, the two sources alternate.

    Example:
        ```python
        OnlineSamplingCallback(judge=my_reward_function, sampler={"name": "mix_p", "mix_ratio": 0.5})
        ```
    """

    sources = (POLICY, BEYOND_POLICY, HALFWAY)
    mixes = True

    @checked
    def __init__(
        self,
        mix_ratio: Share | None = None,
        reward_margin: Margin | None = None,
        anchor: Anchor = "current",
        candidates: GroupSize = 2,
    ) -> None:
        if reward_margin is not None:
            if mix_ratio is not None:
                raise CurriError(
                    "reward_margin sets mix_ratio, so give only one. To scale the labels too, pass reward_scale."
                )
            mix_ratio = math.cosh(reward_margin) / (math.cosh(reward_margin) + 1)
        self.mix_ratio = 0.7 if mix_ratio is None else mix_ratio
        self.reward_margin = reward_margin
        self.anchor = anchor
        self.candidates = candidates

    def __call__(self, context: SamplingContext) -> tuple[Source, ...]:
        sources = (BEYOND_POLICY, HALFWAY) if context.rng.random() < self.mix_ratio else (POLICY, POLICY)
        return tuple(sources[index % 2] for index in range(self.candidates))


class MixPStar(MixP):
    """The sampler `mix_p_star`: Mix-P with rejection sampling of the guided pairs.

    A guided pair with the implicit reward margin g is kept with probability min(1, cosh 1 / cosh g). Otherwise an
    on-policy pair replaces it, before the judge has seen either. The arguments are those of `MixP`, except
    `candidates`.
    """

    needs_implicit_rewards = True

    def __init__(
        self, mix_ratio: float | None = None, reward_margin: float | None = None, anchor: Anchor = "current"
    ) -> None:
        super().__init__(mix_ratio, reward_margin, anchor)

    def redraw(self, candidates: Sequence[Candidate], context: SamplingContext) -> tuple[Source, Source] | None:
        first, second = candidates
        margin = min(abs(first.implicit_reward - second.implicit_reward), 700)
        is_kept = first.source == POLICY or context.rng.random() < math.cosh(1) / math.cosh(margin)
        return None if is_kept else (POLICY, POLICY)


class MixPResampled(MixP):
    """The sampler `mix_p_resampled`: Mix-P for a generator that cannot mix logits.

    A guided pair is drawn from several completions of the policy. Each is weighted by its probability under the guided
    source, divided by its probability under the policy. Only the pair is judged. The other arguments are those of
    `MixP`.

    Args:
        proposals: The number of completions to draw the pair from. It must be greater than `candidates`.

    Example:
        ```python
        sampler = {"name": "mix_p_resampled", "proposals": 16}
        OnlineSamplingCallback(judge=my_reward_function, sampler=sampler, generator="vllm")
        ```
    """

    def __init__(
        self,
        proposals: int = 8,
        mix_ratio: Share | None = None,
        reward_margin: Margin | None = None,
        anchor: Anchor = "current",
        candidates: GroupSize = 2,
    ) -> None:
        super().__init__(mix_ratio, reward_margin, anchor, candidates)
        check("proposals", proposals, Annotated[int, Field(gt=candidates, le=MAX_RESPONSES)])
        self.proposals = proposals


class _PickFromSeveral:
    """Base class of the samplers that judge several completions of the policy, and then pick two."""

    sources = (POLICY,)
    needs_reference = False

    @checked
    def __init__(self, candidates: GroupSize, pick: PairPicker) -> None:
        self.candidates = candidates
        self.pick = pick

    def __call__(self, context: SamplingContext) -> list[Source]:
        return [POLICY] * self.candidates


class BestWorst(_PickFromSeveral):
    """The sampler `best_worst`, which trains on the best and the worst of the policy's completions (online GSHF).

    Args:
        candidates: The number of completions to sample and judge for each prompt.

    Example:
        ```python
        OnlineSamplingCallback(judge=my_reward_function, sampler={"name": "best_worst", "candidates": 8})
        ```
    """

    def __init__(self, candidates: int = 4) -> None:
        super().__init__(candidates, best_worst())


class MixR(_PickFromSeveral):
    """The sampler `mix_r`, which draws a pair from the policy's completions and favours large reward gaps.

    Args:
        candidates: The number of completions to sample and judge for each prompt.
        reward_margin: The value at which gaps between scaled rewards are clipped. By default, the context's.
        weigh_loss: Whether to weight the pair's loss, so that the expected gradient equals the theory's.

    Example:
        ```python
        OnlineSamplingCallback(judge=my_reward_function, sampler={"name": "mix_r", "candidates": 8})
        ```
    """

    reads_reward_scale = True

    def __init__(self, candidates: int = 4, reward_margin: float | None = None, weigh_loss: bool = False) -> None:
        super().__init__(candidates, MixRPicker(reward_margin, weigh_loss))
        self.reward_margin = reward_margin
        self.weigh_loss = weigh_loss


def _best_and_worst(candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
    worst, *_, best = sorted(range(len(candidates)), key=lambda index: candidates[index].reward)
    return Choice(best, worst)
