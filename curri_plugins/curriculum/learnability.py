"""The selector `learnability`: sample for the prompts whose rewards are likely to differ."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.seeds import stream
from curri_plugins.plugins.protocols import RowResult, SelectionContext, Traversal

_FULL_SIGNAL = 0.25
"""Of the run's usual spread. Past it all prompts count alike, so that with a dense reward the order is a shuffle."""
_SURE = 0.8
"""A prompt with this estimate is never skipped."""
_MIN_CHANCE = 0.005
_PROMPTS_REMEMBERED = 32  # For each bin.
_OPTIMISM = 0.5
"""Each bin has so many made-up prompts with a full signal. They prevail when its own are forgotten."""
_MIN_WINDOW = 512
_NEAR_TOP = 0.05  # Of the range.


def is_tied(rewards: Sequence[float]) -> bool:
    """But for the rounding of a weighted sum in float32."""
    return len(rewards) < 2 or math.isclose(min(rewards), max(rewards), rel_tol=1e-6)


def is_top(reward: Any, lowest: float, highest: float) -> Any:
    """Whether nothing much better has been seen. The middle of the range would go by outliers and partial credit."""
    return highest - reward <= _NEAR_TOP * (highest - lowest)


class Learnability:
    """It goes through the prompts in shuffled passes, and skips each by how unlikely it is to give a signal.

    A signal is from 0, where a prompt's rewards tie, to 1. A prompt's estimate is the mean of its own signals, each
    weighing half as much as the next, and of its bin's recent ones, which weigh as one.
    """

    follows_rewards = True

    def __init__(self) -> None:
        self._arrays: dict[str, Any] = {}
        """By row: its `bin`, and the `sum` and `count` of its signals. By bin: `bin_sum` and `bin_count`."""
        self._pass, self._position = 0, 0
        self._variances, self._signals = 0.0, 0
        """Summed and counted over the prompts whose rewards differed."""
        self._span: list[float] = []
        self._traversal: Traversal | None = None
        self._order: Rows = np.zeros(0, np.int64)

    def __call__(self, context: SelectionContext) -> Rows:
        """No prompt comes twice, unless more than half as many are wanted as there are."""
        if context.traversal is not self._traversal:
            self._open(context.traversal)
        chosen, may_repeat = np.zeros(0, np.int64), 2 * context.size > len(self._order)
        while missing := context.size - len(chosen):
            if self._position >= len(self._order):
                self._pass, self._position = self._pass + 1, 0
                self._shuffle(context.traversal)
            window = self._order[self._position :][: max(_MIN_WINDOW, 4 * missing)]
            is_kept = context.rng.random(len(window)) < np.maximum((self._estimate(window) / _SURE) ** 3, _MIN_CHANCE)
            kept = np.flatnonzero(is_kept if may_repeat else is_kept & ~np.isin(window, chosen))[:missing]
            self._position += int(kept[-1]) + 1 if len(kept) == missing else len(window)
            chosen = np.concatenate([chosen, window[kept]])
        return chosen

    def report(self, results: Sequence[RowResult]) -> None:
        arrays, rows = self._arrays, np.array([result.row for result in results])
        signals, is_low = self._measure([result.rewards for result in results])
        kept = math.exp(-len(rows) / (_PROMPTS_REMEMBERED * len(arrays["bin_sum"])))
        for name, values in (("bin_sum", signals), ("bin_count", 1)):
            arrays[name] *= kept
            np.add.at(arrays[name], arrays["bin"][rows], values)
        # A prompt that the model fails at may come within its reach. One that it has mastered seldom goes back.
        signals = np.maximum(signals, is_low * self._estimate(rows) / 2)
        for name, values in (("sum", signals), ("count", 1)):
            arrays[name][rows] /= 2
            np.add.at(arrays[name], rows, values)

    def state_dict(self) -> dict[str, Any]:
        numbers = [self._pass, self._position, self._variances, self._signals, self._span]
        return {"arrays": base64.b64encode(save(self._arrays)).decode(), "numbers": numbers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrays, self._traversal = load(base64.b64decode(state["arrays"])), None
        self._pass, self._position, self._variances, self._signals, self._span = state["numbers"]

    def _estimate(self, rows: Rows) -> Scores:
        arrays = self._arrays
        of_bin = (arrays["bin_sum"] + _OPTIMISM) / (arrays["bin_count"] + _OPTIMISM)
        return (arrays["sum"][rows] + of_bin[arrays["bin"][rows]]) / (arrays["count"][rows] + 1)

    def _measure(self, groups: Sequence[Sequence[float]]) -> tuple[Scores, Any]:
        """Each one's signal, and whether the run has seen better rewards. No scale matters."""
        means = np.array([sum(rewards) / len(rewards) if rewards else np.nan for rewards in groups])
        variances = np.array(
            [
                0 if is_tied(rewards) else sum((reward - mean) ** 2 for reward in rewards) / (len(rewards) - 1)
                for rewards, mean in zip(groups, means.tolist(), strict=True)
            ]
        )
        if seen := [*self._span, *(reward for rewards in groups for reward in rewards)]:
            self._span = [min(seen), max(seen)]
        self._variances += float(variances.sum())
        self._signals += int(np.count_nonzero(variances))
        usual = self._variances / self._signals if self._signals else 1
        is_low = ~np.isnan(means) & ~is_top(means, *(self._span or (0, 0)))
        return np.minimum(np.sqrt(variances / usual) / _FULL_SIGNAL, 1), is_low

    def _open(self, traversal: Traversal) -> None:
        rows, bins = len(traversal.prompt_complexity), max(k for k, _ in traversal.cells)
        kinds = {"bin": np.uint16, "sum": np.float32, "count": np.float32}
        if len(self._arrays.get("bin", ())) != rows or len(self._arrays["bin_sum"]) != bins:
            self._arrays = {name: np.zeros(rows, kind) for name, kind in kinds.items()}
            self._arrays |= {"bin_sum": np.zeros(bins), "bin_count": np.zeros(bins)}
        for (k, _), members in traversal.cells.items():
            self._arrays["bin"][members] = k - 1
        self._traversal = traversal
        self._shuffle(traversal)

    def _shuffle(self, traversal: Traversal) -> None:
        self._order = stream(traversal.seed, "pass", self._pass).permutation(traversal.rows)
