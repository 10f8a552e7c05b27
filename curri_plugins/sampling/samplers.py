"""The samplers and pickers of "The Crucial Role of Samplers in Online Direct Preference Optimization"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from curri_plugins.base.checks import MAX_RESPONSES, GroupSize, Share, check, checked
from curri_plugins.base.errors import CurriError, warn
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


@checked
@dataclass(frozen=True)
class _Mix:
    reward_margin: Annotated[float, Field(gt=0, le=50)] | None = None
    weigh_loss: bool = True

    def _draw(self, values: Sequence[float], margin: float, rng: np.random.Generator) -> Choice:
        """A pair with probability w / Σw. Weighed by mean(w) / 4, its gradient is then the theory's in expectation."""
        firsts, seconds = np.triu_indices(len(values), 1)
        gaps = np.take(values, firsts) - np.take(values, seconds)
        weights = mixed_weights(gaps.clip(-margin, margin))
        pair = rng.choice(len(weights), p=weights / weights.sum())
        return Choice(firsts[pair], seconds[pair], weights.mean() / 4 if self.weigh_loss else 1.0)


class MixRPicker(_Mix):
    """Favours the pairs whose rewards are far apart."""

    reads_reward_scale = True

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
        rewards = [context.reward_scale * candidate.reward for candidate in candidates]
        margin = self.reward_margin or context.reward_margin
        if len(distinct := np.unique(rewards)) > 2 and np.diff(distinct).min() >= margin:
            warn(
                f"For some prompts every gap in reward reaches reward_margin={margin} and is clipped, so "
                "mix_r cannot tell their pairs apart. Leave reward_scale and reward_margin out."
            )
        return self._draw(rewards, margin, context.rng)


class MixPPicker(_Mix):
    """Favours the pairs that the policy has moved far apart."""

    needs_implicit_rewards = True
    mixes = True

    def __call__(self, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
        return self._draw([each.implicit_reward for each in candidates], self.reward_margin or 1.0, context.rng)


def uniform() -> PairPicker:
    """Every pair alike."""
    return lambda candidates, context: Choice(*context.rng.choice(len(candidates), 2, replace=False))


def best_worst() -> PairPicker:
    """The highest reward and the lowest."""
    return _best_and_worst


def _best_and_worst(candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
    worst, *_, best = sorted(range(len(candidates)), key=lambda index: candidates[index].reward)
    return Choice(best, worst)


BEYOND_POLICY = Source(1.5, -0.5)
HALFWAY = Source(0.5, 0.5)

Anchor = Literal["current", "initial"]
Margin = Annotated[float, Field(gt=0, le=700)]  # cosh overflows just past 700.


@checked
@dataclass(frozen=True)
class _Always:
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
    """All responses from the policy. It is also Mix-P's first component alone."""
    return _Always((POLICY,) * candidates)


def reference(anchor: Anchor = "current") -> PairSampler:
    """Both responses from the reference: the paper's vanilla DPO."""
    return _Always((REFERENCE, REFERENCE), anchor)


def hybrid(anchor: Anchor = "current") -> PairSampler:
    """One response from each: hybrid GSHF."""
    return _Always((POLICY, REFERENCE), anchor)


def mix_p_guided(anchor: Anchor = "current") -> PairSampler:
    """Mix-P's second component alone."""
    return _Always((BEYOND_POLICY, HALFWAY), anchor)


class MixP:
    """With probability `mix_ratio`, one response from beyond the policy and one from halfway to the reference.

    Otherwise both come from the policy. A `reward_margin` r sets the ratio to the theory's cosh r / (cosh r + 1).
    With more than two `candidates`, the two sources take turns.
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
        self.anchor, self.candidates = anchor, candidates

    def __call__(self, context: SamplingContext) -> tuple[Source, ...]:
        sources = (BEYOND_POLICY, HALFWAY) if context.rng.random() < self.mix_ratio else (POLICY, POLICY)
        return tuple(sources[index % 2] for index in range(self.candidates))


class MixPStar(MixP):
    """Mix-P, but a mixed pair is kept only with probability min(1, cosh 1 / cosh g), for its implicit margin g.

    An on-policy pair takes a rejected one's place, before the judge has seen either.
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
    """Mix-P for a generator that cannot mix logits: a mixed pair is drawn from `proposals` responses of the policy.

    Each is weighted by its probability under the mixed source over that under the policy. Only the pair is judged.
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


class _OfSeveral:
    """`candidates` responses from the policy are judged, and two of them picked."""

    sources = (POLICY,)
    needs_reference = False

    @checked
    def __init__(self, candidates: GroupSize, pick: PairPicker) -> None:
        self.candidates, self.pick = candidates, pick

    def __call__(self, context: SamplingContext) -> list[Source]:
        return [POLICY] * self.candidates


class BestWorst(_OfSeveral):
    """Online GSHF."""

    def __init__(self, candidates: int = 4) -> None:
        super().__init__(candidates, best_worst())


class MixR(_OfSeveral):
    """A pair drawn by the reward-guided weights."""

    reads_reward_scale = True

    def __init__(self, candidates: int = 4, reward_margin: float | None = None, weigh_loss: bool = False) -> None:
        super().__init__(candidates, MixRPicker(reward_margin, weigh_loss))
        self.reward_margin, self.weigh_loss = reward_margin, weigh_loss
