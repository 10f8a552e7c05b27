"""Picking a pair from a prompt's scored responses, by the weights of the tabular theory (see `theory`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from curri_plugins.base.checks import checked
from curri_plugins.base.errors import warn
from curri_plugins.plugins.protocols import Candidate, Choice, PairPicker, SamplingContext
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


class MixR(_Mix):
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


class MixP(_Mix):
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
