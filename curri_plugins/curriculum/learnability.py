"""The selector `learnability`, which samples the prompts that the loss is likely to learn from."""

import base64
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from curri_plugins import migrations
from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.checks import check
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.signal import finite, is_tied, mean, signal_of
from curri_plugins.curriculum.tie_counts import TieCounts
from curri_plugins.plugins.protocols import RowResult, SelectionContext, Traversal

# A signal of this fraction of the typical one counts in full, so that a dense reward gives a plain shuffle.
FULL_SIGNAL = 0.25
# The least that a visit with any gradient counts for, from 0 to 1. The loss already weighs a small signal less, and
# skipping the prompt in proportion would starve a task whose rewards have a small scale.
MIN_SIGNAL = 0.5
# The typical signal is this quantile, which a few outliers cannot move. It is above the median, so that it reflects
# the task's reward even if most groups differ only by a small penalty.
TYPICAL_QUANTILE = 0.75
# The number of recent prompts that the typical signal is taken over. Each counts once, however often it is chosen.
PROMPTS_FOR_SCALE = 256
# A prompt with at least this estimate, from 0 to 1, is never skipped.
SURE_ESTIMATE = 0.8
# Lower bound on the probability of keeping a prompt. It lets every prompt return, and makes every search end.
MIN_CHANCE = 0.005
# The number of recent prompts that a bin's estimate reflects.
PROMPTS_PER_BIN = 32
# The number of imaginary prompts with a full signal in each bin, so that a neglected bin is tried again.
OPTIMISM = 0.5
# Upper bound on the weight of a prompt's own visits: 1 + 1/2 + 1/4 + ...
MAX_VISIT_WEIGHT = 2
# Lower bound on the number of rows that are examined at once, to keep NumPy's overhead small.
MIN_WINDOW = 512

_TOTAL = ""  # Stands for the weighted sum among the names of reward functions.


class Learnability:
    """Goes through the prompts in shuffled passes, and skips those that are unlikely to give the loss a gradient.

    A visit counts from 0, if the loss got no gradient, to 1. A prompt's estimate is a mean of its own visits, each
    weighing half as much as the next, and of its bin's recent visits, which together weigh as one. Copies of a prompt
    share one estimate.

    Args:
        reward: The name of the one reward function or judge to follow. By default, the selector follows all of them,
            combined as in the loss.

    Example:
        ```python
        CurriculumCallback(selector={"name": "learnability", "reward": "accuracy"})
        ```
    """

    follows_rewards = True

    def __init__(self, reward: str | None = None) -> None:
        check("reward", reward, str | None)
        self.followed_reward = reward
        self._arrays: dict[str, Any] = {}
        """By row: its `bin`, the `sum` and `count` of its visits, and its `first_copy` if there are copies. By bin:
        `bin_sum` and `bin_count`. All are saved, because a resumed run may report before it selects."""
        self._pass = 0
        self._position = 0
        self._recent_signals: dict[int, float] = {}
        """The latest signal above 0 of each recent prompt, oldest first."""
        self._best_rewards: dict[str, float] = {}
        self._tie_counts = TieCounts()
        self._traversal: Traversal | None = None
        self._order: Rows = np.zeros(0, np.int64)

    def __call__(self, context: SelectionContext) -> Rows:
        """Chooses no row twice, unless more than half of all rows are wanted."""
        if context.traversal is not self._traversal:
            self._open(context.traversal)
        chosen = np.zeros(0, np.int64)
        may_repeat = 2 * context.size > len(self._order)
        while (missing := context.size - len(chosen)) > 0:
            if self._position >= len(self._order):
                self._pass += 1
                self._position = 0
                self._shuffle(context.traversal)
            window = self._order[self._position :][: max(MIN_WINDOW, 4 * missing)]
            # Unlike `maximum`, `fmax` ignores NaN, so no estimate can keep the loop from ending.
            chances = np.fmax((self._estimate(self._prompts_of(window)) / SURE_ESTIMATE) ** 3, MIN_CHANCE)
            is_kept = context.rng.random(len(window)) < chances
            kept = np.flatnonzero(is_kept if may_repeat else is_kept & ~np.isin(window, chosen))[:missing]
            self._position += int(kept[-1]) + 1 if len(kept) == missing else len(window)
            chosen = np.concatenate([chosen, window[kept]])
        return chosen

    def report(self, results: Sequence[RowResult]) -> None:
        arrays = self._arrays
        prompts = self._prompts_of(np.array([result.row for result in results], np.int64))
        signals = self._weigh(prompts, results)
        if self.followed_reward is None:
            self._tie_counts.add(results)
            if suggestion := self._tie_counts.take_suggestion():
                ranks.warn(suggestion)
        decay = math.exp(-len(prompts) / (PROMPTS_PER_BIN * len(arrays["bin_sum"])))
        for name, values in (("bin_sum", signals), ("bin_count", 1)):
            arrays[name] *= decay
            np.add.at(arrays[name], arrays["bin"][prompts], values)
        # A prompt that the model fails at may come within its reach. One that it has mastered seldom goes back.
        signals = np.maximum(signals, self._find_failures(results) * self._estimate(prompts) / 2)
        for name, values in (("sum", signals), ("count", 1)):
            arrays[name][prompts] /= 2
            np.add.at(arrays[name], prompts, values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "arrays": base64.b64encode(save(self._arrays)).decode(),
            "pass": self._pass,
            "position": self._position,
            "recent_signals": list(self._recent_signals.items()),
            "best_rewards": dict(self._best_rewards),
            "tie_counts": asdict(self._tie_counts),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrations.learnability_state(state)
        self._arrays = load(base64.b64decode(state["arrays"]))
        self._pass = state["pass"]
        self._position = state["position"]
        self._recent_signals = dict(state["recent_signals"])
        self._best_rewards = dict(state["best_rewards"])
        self._tie_counts = TieCounts(**state["tie_counts"])
        self._traversal = None

    def _prompts_of(self, rows: Rows) -> Rows:
        """Returns the rows under which the estimates of `rows` are kept."""
        return self._arrays["first_copy"][rows] if "first_copy" in self._arrays else rows

    def _estimate(self, prompts: Rows) -> Scores:
        arrays = self._arrays
        of_bin = (arrays["bin_sum"] + OPTIMISM) / (arrays["bin_count"] + OPTIMISM)
        return (arrays["sum"][prompts] + of_bin[arrays["bin"][prompts]]) / (arrays["count"][prompts] + 1)

    def _followed(self, result: RowResult) -> tuple[str, list[float]]:
        """Returns the name and the rewards of the function that decides for this prompt.

        A prompt that the followed function does not score belongs to another task, so the total reward decides.
        """
        name = self.followed_reward
        if name and (rewards := finite(result.rewards_by_function.get(name, ()))):
            return name, rewards
        return _TOTAL, finite(result.rewards)

    def _weigh(self, prompts: Rows, results: Sequence[RowResult]) -> Scores:
        """Returns what each visit counts for: 0 without a gradient, and otherwise from `MIN_SIGNAL` to 1."""
        signals = [signal_of(result) for result in results]
        for prompt, signal in zip(prompts.tolist(), signals, strict=True):
            if signal:
                self._recent_signals.pop(prompt, None)
                self._recent_signals[prompt] = signal
        self._recent_signals = dict(list(self._recent_signals.items())[-PROMPTS_FOR_SCALE:])
        recent = sorted(self._recent_signals.values())
        weights = np.zeros(len(results))
        for index in np.flatnonzero(signals).tolist():
            name, rewards = self._followed(results[index])
            if name == _TOTAL:
                typical = recent[int(TYPICAL_QUANTILE * (len(recent) - 1))]
                weights[index] = min(max(signals[index] / typical / FULL_SIGNAL, MIN_SIGNAL), 1)
            else:
                weights[index] = not is_tied(rewards)
        return weights

    def _find_failures(self, results: Sequence[RowResult]) -> Any:
        """Returns whether each prompt was masked, or fell short of the best reward that the run has seen."""
        followed = [self._followed(result) for result in results]
        best = self._best_rewards
        for name, rewards in followed:
            if rewards:
                best[name] = max(best.get(name, -math.inf), *rewards)
        falls_short = [bool(rewards) and not is_tied([mean(rewards), best[name]]) for name, rewards in followed]
        return np.logical_or(falls_short, [result.is_masked for result in results])

    def _open(self, traversal: Traversal) -> None:
        if not any(map(len, traversal.cells.values())):
            raise CurriError("The selector 'learnability' has no prompts to choose from. Give the trainer some.")
        rows = len(traversal.prompt_complexity)
        bins = max(k for k, _ in traversal.cells)
        if len(self._arrays.get("bin", ())) != rows or len(self._arrays["bin_sum"]) != bins:
            kinds = {"bin": np.uint16, "sum": np.float32, "count": np.float32}
            self._arrays = {name: np.zeros(rows, kind) for name, kind in kinds.items()}
            self._arrays |= {"bin_sum": np.zeros(bins), "bin_count": np.zeros(bins)}
        self._traversal = traversal
        self._arrays.pop("first_copy", None)
        if traversal.first_copies is not None:
            self._arrays["first_copy"] = traversal.first_copies.astype(np.int32)
        for (k, _), members in traversal.cells.items():
            self._arrays["bin"][self._prompts_of(members)] = k - 1
        self._forget_broken_estimates()
        self._pool_copies()
        self._shuffle(traversal)

    def _forget_broken_estimates(self) -> None:
        """Resets restored estimates that are not finite, since they would never recover."""
        for total, count in (("sum", "count"), ("bin_sum", "bin_count")):
            is_broken = ~np.isfinite(self._arrays[total])
            self._arrays[total][is_broken] = 0
            self._arrays[count][is_broken] = 0

    def _pool_copies(self) -> None:
        """Moves the restored visits of a prompt's later copies to its first."""
        totals, counts = self._arrays["sum"], self._arrays["count"]
        visited = np.flatnonzero(counts)
        copies = visited[self._prompts_of(visited) != visited]
        prompts = self._prompts_of(copies)
        for array in (totals, counts):
            np.add.at(array, prompts, array[copies])
            array[copies] = 0
        excess = np.maximum(counts[prompts] / MAX_VISIT_WEIGHT, 1)
        totals[prompts] /= excess
        counts[prompts] /= excess

    def _shuffle(self, traversal: Traversal) -> None:
        self._order = stream(traversal.seed, "pass", self._pass).permutation(traversal.rows)
