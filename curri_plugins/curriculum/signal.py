"""Tells whether a loss can learn from a prompt's rewards, and explains why when it cannot."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from curri_plugins.plugins.protocols import RowResult

# Two rewards are equal if they differ by less than this fraction of their size, because a weighted sum of rewards is
# rounded to float32.
_RELATIVE_TOLERANCE = 1e-6
# Rewards that differ by more than this are never equal, however large they are. GRPO adds this much to a group's
# standard deviation, so such a gap gives advantages of the usual size.
_MAX_TIED_GAP = 1e-4

# The reasons for which a prompt gives no gradient. Each is also the name of its health warning.
TIED = "all_tied"
UNSCORED = "no_rewards"
MASKED = "all_masked"

# A reward within this fraction of the range from the best may be full marks less a small penalty.
_NEAR_BEST = 0.05
# If at least this share of the earlier prompts gave a gradient, a long streak of ties is unlikely to be chance.
_COMMON_SIGNAL = 0.1
# The number of tied prompts that are added to that share as a prior, so that a lucky start on a sparse reward does not
# count as common.
_PRIOR_TIES = 16


def finite(rewards: Iterable[float]) -> list[float]:
    """Drop NaN and infinite values, which count as no reward."""
    return [reward for reward in rewards if math.isfinite(reward)]


def mean(rewards: Sequence[float]) -> float:
    """Return the mean. Each reward is divided before it is added, so that very large rewards do not overflow."""
    return sum(reward / len(rewards) for reward in rewards)


def is_tied(rewards: Sequence[float]) -> bool:
    """Return whether finite `rewards` are all equal, apart from rounding. Fewer than two count as tied."""
    if len(rewards) < 2:
        return True
    lowest = min(rewards)
    highest = max(rewards)
    return math.isclose(lowest, highest, rel_tol=_RELATIVE_TOLERANCE) and highest - lowest <= _MAX_TIED_GAP


def gives_gradient(rewards: Sequence[float], is_trained: Sequence[bool] | None = None) -> bool:
    """Return whether any of a prompt's responses that reach the loss has an advantage.

    Args:
        rewards: One for each response. A value that is not finite counts as no reward.
        is_trained: Whether each response reaches the loss. A masked response still counts in the group's mean.
    """
    scored = finite(rewards)
    if is_tied(scored):
        return False
    baseline = mean(scored)
    trained = scored
    if is_trained is not None:
        trained = finite(reward for reward, kept in zip(rewards, is_trained, strict=True) if kept)
    largest = max((abs(reward - baseline) for reward in trained), default=0.0)
    rounding = _RELATIVE_TOLERANCE * max(baseline - min(scored), max(scored) - baseline)
    return largest > rounding or largest == math.inf


def has_signal(result: RowResult) -> bool:
    """Return whether the loss got a gradient from a prompt. Where the result does not say, its rewards decide."""
    return gives_gradient(result.rewards) if result.has_signal is None else result.has_signal


@dataclass
class RewardHistory:
    """A summary of a run's rewards. The *streak* is the prompts since the last one that gave a gradient."""

    span: list[float] = field(default_factory=list)
    """The lowest and the highest reward so far. Empty if there has been no reward."""
    function_spans: dict[str, list[float]] = field(default_factory=dict)
    """The lowest and the highest reward of each reward function."""
    prompts_with_signal: int = 0
    earlier_prompts: int = 0
    """The number of prompts with rewards before the streak."""
    earlier_rewards: float = 0.0
    """The sum of those prompts' mean rewards."""
    streak: dict[str, int] = field(default_factory=dict)
    """The number of prompts in the streak, by the reason why they gave no gradient."""
    streak_rewards: float = 0.0
    """The sum of the mean rewards of the streak's tied prompts."""
    streak_span: list[float] = field(default_factory=list)
    """The lowest and the highest reward of the streak's tied prompts."""

    @property
    def streak_length(self) -> int:
        return sum(self.streak.values())

    @property
    def main_reason(self) -> str:
        """The most common reason in the streak."""
        return max(sorted(self.streak), key=self.streak.__getitem__, default=TIED)

    def add(self, result: RowResult) -> None:
        rewards = finite(result.rewards)
        self.span = _widen(self.span, rewards)
        for name, own in result.rewards_by_function.items():
            self.function_spans[name] = _widen(self.function_spans.get(name, []), finite(own))
        if has_signal(result):
            self.prompts_with_signal += 1
            self.earlier_prompts += self.streak.get(TIED, 0) + 1
            self.earlier_rewards += self.streak_rewards + (mean(rewards) if rewards else 0.0)
            self.streak = {}
            self.streak_rewards = 0.0
            self.streak_span = []
            return
        if len(rewards) < 2:
            reason = UNSCORED
        elif result.is_masked:
            reason = MASKED
        else:
            reason = TIED
        self.streak[reason] = self.streak.get(reason, 0) + 1
        if reason == TIED:
            self.streak_rewards += mean(rewards)
            self.streak_span = _widen(self.streak_span, rewards)

    def explain(self, reason: str) -> str:
        """Return the end of a sentence that gives `reason`, and a second sentence with the fix."""
        if reason == MASKED:
            cause = "every completion was truncated, and mask_truncated_completions=True left it out of the loss"
            fix = "Raise max_completion_length, or set mask_truncated_completions=False."
        elif reason == UNSCORED:
            cause = "every reward was None or not finite"
            if self.span:
                cause = "at most one reward of a prompt was a finite number, and the rest were None or not finite"
            fix = "Check that reward_funcs, or the judge, can read the completions and returns a number for each."
        else:
            cause = "all the responses to a prompt had the same reward"
            fix = self._advise_on_ties()
        count = self.streak.get(reason, 0)
        if 0 < count < self.streak_length:
            return f"there was nothing to learn: in {count:,} of {self.streak_length:,} cases, {cause}. {fix}"
        return f"{cause}, so there was nothing to learn. {fix}"

    def verdict(self, reward: float) -> str:
        """Classify a prompt whose completions always get `reward` as "too easy", "too hard" or "unknown"."""
        if is_tied(self.span):
            return "unknown"
        lowest, highest = self.span
        if is_tied([reward, highest]):
            return "unknown" if self._never_rewarded() else "too easy"
        return "too hard" if highest - reward > _NEAR_BEST * (highest - lowest) else "unknown"

    def _never_rewarded(self) -> list[str]:
        """Return the functions, if there are several, that have only ever returned 0."""
        spans = self.function_spans
        return [name for name in sorted(spans) if spans[name] == [0, 0]] if len(spans) > 1 else []

    def _advise_on_ties(self) -> str:
        reward = self.streak_rewards / max(self.streak.get(TIED, 0), 1)
        if self._has_collapsed(reward):
            return (
                f"The mean reward has fallen from {self.earlier_rewards / self.earlier_prompts:.3g} to {reward:.3g}, "
                "so unless the prompts have changed, the model has collapsed: resume from an earlier checkpoint with "
                "a lower learning_rate or target_kl."
            )
        if names := self._never_rewarded():
            return (
                f"{' and '.join(map(repr, names))} never returned anything but 0: unless that is the maximum reward, "
                "check that it reads the responses, allow more tokens, or add easier prompts."
            )
        if self.span and is_tied(self.span):
            return (
                f"Every reward so far was {self.span[0]:g}, so check that the judge or reward function reads the "
                "responses; if it does, change the difficulty of the prompts, allow more tokens, or raise the "
                "temperature."
            )
        if self.streak_span and self.verdict(self.streak_span[0]) == "too easy":
            return (
                f"That reward is {reward:.3g}, the best so far: if it is the maximum reward, add harder prompts or "
                "stop, and if not, raise the temperature or add easier prompts."
            )
        return (
            "Look at some responses: raise the temperature if they are all alike, allow more tokens if they are cut "
            "off, and otherwise add prompts that the model solves only sometimes."
        )

    def _has_collapsed(self, reward: float) -> bool:
        """Return whether gradients used to be common, and the rewards have since fallen to `reward`."""
        if self.prompts_with_signal < _COMMON_SIGNAL * (self.earlier_prompts + _PRIOR_TIES) or not self.streak_span:
            return False
        still_reaches_best = is_tied([self.streak_span[1], self.span[1]])
        return not still_reaches_best and reward < self.earlier_rewards / self.earlier_prompts < math.inf


def _widen(span: list[float], rewards: list[float]) -> list[float]:
    values = [*span, *rewards]
    return [min(values), max(values)] if values else []
