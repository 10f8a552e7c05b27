"""Reads the rewards that GRPO and RLOO compute for their own completions."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from curri_plugins.base.arrays import Rows
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.training import compat
from curri_plugins.training.batches.source import GroupSource, Supplied
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.rewards import UNKNOWN_ROW
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup


class RewardSource(GroupSource):
    """It leaves the batches to the trainer, and only reads the rewards."""

    def __init__(self, trainer: Any, setup: Setup, selection: Selection, curriculum: Curriculum | None = None) -> None:
        super().__init__(setup, selection, curriculum, None)
        self._trainer, self._wrapped = trainer, ExitStack()
        self._rows: Iterable[int] = itertools.repeat(UNKNOWN_ROW)
        """Those that the next rewards are of."""
        self._results: list[RowResult] = []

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

    def _calculate_rewards(self, stock: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """It returns those of all processes, unweighted: (responses, reward functions). NaN is no verdict."""
        trainer, by_function = self._trainer, stock(*args, **kwargs)
        if trainer.model.training:
            found = by_function.float().cpu()
            rewards = (found * trainer.reward_weights.cpu()).nansum(1).masked_fill(found.isnan().all(1), torch.nan)
            if limits := getattr(trainer, "reward_clip_range", None):
                rewards = rewards.clamp(*limits)
            for row, own in zip(self._rows, rewards.view(-1, trainer.num_generations), strict=False):
                self._results.append(RowResult(row, None, None, own[~own.isnan()].tolist()))
        return by_function
