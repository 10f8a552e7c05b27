"""Reads the rewards that GRPO and RLOO compute for their own completions, and the signal that their loss gets."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.curriculum.signal import finite, gives_gradient, is_tied
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.plugins.resolve import distinct_names
from curri_plugins.training import compat
from curri_plugins.training.batches.source import GroupSource, Supplied
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.rewards import UNKNOWN_ROW
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

# What GRPO adds to a standard deviation before it divides by it.
GRPO_EPSILON = 1e-4


class RewardSource(GroupSource):
    """Leaves the batches to the trainer, and only reads the rewards."""

    def __init__(self, trainer: Any, setup: Setup, selection: Selection, curriculum: Curriculum | None = None) -> None:
        super().__init__(setup, selection, curriculum, None)
        self._trainer, self._wrapped = trainer, ExitStack()
        self._rows: Iterable[int] = itertools.repeat(UNKNOWN_ROW)
        """The rows that the next rewards belong to."""
        self._results: list[RowResult] = []
        self._names = distinct_names(trainer.reward_func_names)
        self._warned_of_infinity = False
        selection.check_followed_reward(self._names)

    def start(self, steps: range) -> None:
        self._wrap("_calculate_rewards", self._calculate_rewards)

    def begin_epoch(self, step: int) -> None:
        pass

    def supply(self, step: int, rows: Rows | None, loaded: list[Any]) -> Supplied:
        self._results = []
        return Supplied(loaded, sampled=self._results)

    def release(self) -> None:
        self._wrapped.close()

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        wrapped = {name: partial(wrapper, getattr(self._trainer, name))}
        self._wrapped.enter_context(compat.replaced(self._trainer, **wrapped))

    def _calculate_rewards(
        self,
        stock: Callable[..., torch.Tensor],
        inputs: Any,
        prompts: Any,
        completions: Any,
        completion_ids_list: Sequence[Sequence[int]],
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Returns TRL's unweighted rewards of all processes, of shape (completions, reward functions). NaN is None."""
        trainer = self._trainer
        by_function = stock(inputs, prompts, completions, completion_ids_list, *args, **kwargs)
        if trainer.model.training:
            found = by_function.detach().float().cpu()
            self._warn_of_infinity(found)
            is_trained = self._find_trained(completion_ids_list) or [True] * len(found)
            totals = _weighted_sum(found, trainer.reward_weights.cpu())
            if limits := getattr(trainer, "reward_clip_range", None):
                totals = totals.clamp(*limits)
            size = trainer.num_generations
            for row, start in zip(self._rows, range(0, len(found), size), strict=False):
                group = slice(start, start + size)
                self._results.append(self._result(row, totals[group].tolist(), found[group], is_trained[group]))
        return by_function

    def _result(self, row: int, rewards: list[float], by_function: torch.Tensor, is_trained: list[bool]) -> RowResult:
        """Follows TRL from one group's total `rewards`, and those of each function, to its advantages."""
        trainer = self._trainer
        if getattr(trainer, "multi_objective_aggregation", None) == "normalize_then_sum":
            normalized = torch.stack([_normalize(own) for own in by_function.T], dim=1)
            combined = _weighted_sum(normalized, trainer.reward_weights.cpu()).tolist()
        else:
            combined = rewards
        return RowResult(
            row,
            loss=None,
            margin=None,
            rewards=[] if by_function.isnan().all() else finite(rewards),
            rewards_by_function=dict(zip(self._names, map(finite, by_function.T.tolist()), strict=False)),
            has_signal=gives_gradient(combined, is_trained),
            is_masked=not any(is_trained),
        )

    def _find_trained(self, completion_ids: Sequence[Sequence[int]]) -> list[bool] | None:
        """Returns whether each completion of all processes reaches the loss, or None if the trainer masks none."""
        trainer = self._trainer
        if not getattr(trainer, "mask_truncated_completions", False):
            return None
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        end_tokens = {*getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id]), tokenizer.pad_token_id}
        own = [int(ids[-1]) in end_tokens for ids in completion_ids]
        return list(itertools.chain.from_iterable(ranks.gather(own)))

    def _warn_of_infinity(self, by_function: torch.Tensor) -> None:
        names = list(itertools.compress(self._names, by_function.isinf().any(0).tolist()))
        if names and not self._warned_of_infinity and not getattr(self._trainer, "reward_clip_range", None):
            self._warned_of_infinity = True
            ranks.warn(
                f"The reward function {names[0]!r} returned an infinite reward. Our callbacks count it as no reward, "
                "but it spoils TRL's advantages for the whole group. Return a finite number, or None."
            )


def _weighted_sum(by_function: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Sums (completions, reward functions) over the functions. An unscored completion gets what TRL gives it."""
    unscored = torch.nan if compat.ignores_unscored_completions() else 0
    return (by_function * weights).nansum(1).masked_fill(by_function.isnan().all(1), unscored)


def _normalize(rewards: torch.Tensor) -> torch.Tensor:
    """Standardizes one function's rewards within a group. Ties give exactly 0, and values that are not finite NaN."""
    is_scored = rewards.isfinite()
    scored = rewards[is_scored].double()
    if is_tied(scored.tolist()):
        return torch.zeros_like(rewards).masked_fill(~is_scored, torch.nan)
    normalized = (rewards.double() - scored.mean()) / (scored.std() + GRPO_EPSILON)
    return normalized.float().masked_fill(~is_scored, torch.nan)
