"""The selector `learnability`, which samples the prompts that the loss is likely to learn from."""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from curri_plugins import migrations
from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.checks import check
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import stream
from curri_plugins.curriculum.signal import finite, has_signal, is_tied, mean
from curri_plugins.plugins.protocols import RowResult, SelectionContext, Traversal

# A prompt with at least this estimate, from 0 to 1, is never skipped.
SURE_ESTIMATE = 0.8
# Lower bound on the probability of keeping a prompt. It lets every prompt return, and makes every search end.
MIN_CHANCE = 0.005
# The number of recent prompts that a bin's estimate reflects.
PROMPTS_PER_BIN = 32
# The number of imaginary prompts with a full signal in each bin, so that a neglected bin is tried again.
OPTIMISM = 0.5
# Prompts that the model fails at stay in full while at least this share of such visits still gives a gradient. A rare
# success is all that a sparse task starts from, so skipping its prompts would keep the model from ever learning it.
HOPEFUL_SHARE = 0.05
# The number of imaginary gradients in that share. It keeps prompts in full for their first few failures.
BENEFIT_OF_DOUBT = 0.25
# A prompt counts as stuck after this many failed visits in a row. One that is solved half the time seldom gets there.
STUCK_AFTER = 2
# The number of recent visits to stuck prompts that their share of gradients reflects.
RETRIES_REMEMBERED = 200
# After this many failed visits in a row, a prompt is tried less and less, whatever becomes of other prompts.
PATIENCE = 24
# In place of a prompt's count of failed visits, if its rewards last tied at the best reward.
MASTERED = -1
# Upper bound on the weight of a prompt's own visits: 1 + 1/2 + 1/4 + ...
MAX_VISIT_WEIGHT = 2
# Lower bound on the number of rows that are examined at once, to keep NumPy's overhead small.
MIN_WINDOW = 512

_TOTAL = ""  # Stands for the weighted sum among the names of reward functions.


class Learnability:
    """Goes through the prompts in shuffled passes, and skips those that are unlikely to give the loss a gradient.

    A visit counts 1 if the loss got a gradient, whatever the scale of the rewards, and otherwise 0. A prompt's estimate
    is a mean of its own visits, each weighing half as much as the next, and of its bin's recent visits, which together
    weigh as one. Copies of a prompt share one estimate. A prompt that the model has not mastered is skipped only once
    such prompts have been shown to be hopeless.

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
        """By row: its `bin`, the `sum` and `count` of its visits, its `failures` in a row, and its `first_copy` if
        there are copies. By bin: `bin_sum`, `bin_unmastered` and `bin_count`. All are saved, because a resumed run
        may report before it selects."""
        self._pass = 0
        self._position = 0
        self._retries = 0.0
        self._recoveries = 0.0
        """The recent visits to stuck prompts, and those of them that gave a gradient."""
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
            prompts = self._prompts_of(window)
            # Unlike `maximum`, `fmax` ignores NaN, so no estimate can keep the loop from ending.
            chances = np.fmax((self._estimate(prompts) / SURE_ESTIMATE) ** 3, np.fmax(self._hope(prompts), MIN_CHANCE))
            is_kept = context.rng.random(len(window)) < chances
            kept = np.flatnonzero(is_kept if may_repeat else is_kept & ~np.isin(window, chosen))[:missing]
            self._position += int(kept[-1]) + 1 if len(kept) == missing else len(window)
            chosen = np.concatenate([chosen, window[kept]])
        return chosen

    def report(self, results: Sequence[RowResult]) -> None:
        arrays = self._arrays
        prompts = self._prompts_of(np.array([result.row for result in results], np.int64))
        signals = np.array([self._counts(result) for result in results], bool)
        failures = self._find_failures(results) & ~signals
        self._count_failures(prompts, signals, failures)
        if self.followed_reward is None:
            self._tie_counts.add(results)
            if suggestion := self._tie_counts.take_suggestion():
                ranks.warn(suggestion)
        decay = math.exp(-len(prompts) / (PROMPTS_PER_BIN * len(arrays["bin_sum"])))
        for name, values in (("bin_sum", signals), ("bin_unmastered", signals | failures), ("bin_count", 1)):
            arrays[name] *= decay
            np.add.at(arrays[name], arrays["bin"][prompts], values)
        # A prompt that the model fails at may come within its reach. One that it has mastered seldom goes back.
        worth = np.maximum(signals, failures * self._estimate(prompts) / 2)
        for name, values in (("sum", worth), ("count", 1)):
            arrays[name][prompts] /= 2
            np.add.at(arrays[name], prompts, values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "arrays": base64.b64encode(save(self._arrays)).decode(),
            "pass": self._pass,
            "position": self._position,
            "retries": self._retries,
            "recoveries": self._recoveries,
            "best_rewards": dict(self._best_rewards),
            "tie_counts": asdict(self._tie_counts),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrations.learnability_state(state)
        self._arrays = load(base64.b64decode(state["arrays"]))
        self._pass = state["pass"]
        self._position = state["position"]
        self._retries = state["retries"]
        self._recoveries = state["recoveries"]
        self._best_rewards = dict(state["best_rewards"])
        self._tie_counts = TieCounts(**state["tie_counts"])
        self._traversal = None

    def _prompts_of(self, rows: Rows) -> Rows:
        """Returns the rows under which the estimates of `rows` are kept."""
        return self._arrays["first_copy"][rows] if "first_copy" in self._arrays else rows

    def _estimate(self, prompts: Rows) -> Scores:
        arrays = self._arrays
        return (arrays["sum"][prompts] + self._share_of_bin("bin_sum", prompts)) / (arrays["count"][prompts] + 1)

    def _share_of_bin(self, name: str, prompts: Rows, prior: float = OPTIMISM) -> Scores:
        arrays = self._arrays
        return ((arrays[name] + prior) / (arrays["bin_count"] + prior))[arrays["bin"][prompts]]

    def _hope(self, prompts: Rows) -> Scores:
        """Returns the least chance of each prompt. It is 1 if the prompt is unmastered, and does not look hopeless."""
        bin_has_signal = np.minimum(self._share_of_bin("bin_sum", prompts, BENEFIT_OF_DOUBT) / HOPEFUL_SHARE, 1)
        if_new = (self._share_of_bin("bin_unmastered", prompts) * bin_has_signal) ** 3
        failures = self._arrays["failures"][prompts]
        recovery_share = (self._recoveries + BENEFIT_OF_DOUBT) / (self._retries + BENEFIT_OF_DOUBT)
        if_visited = np.minimum(recovery_share / HOPEFUL_SHARE, (PATIENCE / np.maximum(failures, PATIENCE)) ** 3)
        return np.where(self._arrays["count"][prompts] == 0, if_new, if_visited * (failures != MASTERED))

    def _count_failures(self, prompts: Rows, signals: Any, failures: Any) -> None:
        earlier = self._arrays["failures"][prompts]
        was_stuck = earlier >= STUCK_AFTER
        decay = math.exp(-was_stuck.sum() / RETRIES_REMEMBERED)
        self._retries = decay * self._retries + int(was_stuck.sum())
        self._recoveries = decay * self._recoveries + int((was_stuck & signals).sum())
        self._arrays["failures"][prompts] = np.select([failures, signals], [np.maximum(earlier, 0) + 1, 0], MASTERED)

    def _followed(self, result: RowResult) -> tuple[str, list[float]]:
        """Returns the name and the rewards of the function that decides for this prompt.

        A prompt that the followed function does not score belongs to another task, so the total reward decides.
        """
        name = self.followed_reward
        if name and (rewards := finite(result.rewards_by_function.get(name, ()))):
            return name, rewards
        return _TOTAL, finite(result.rewards)

    def _counts(self, result: RowResult) -> bool:
        """Returns whether the loss got a gradient from this visit, and from the followed function if there is one."""
        name, rewards = self._followed(result)
        return has_signal(result) and (name == _TOTAL or not is_tied(rewards))

    def _find_failures(self, results: Sequence[RowResult]) -> Any:
        """Returns whether each prompt was masked, or fell short of the best reward that the run has seen."""
        followed = [self._followed(result) for result in results]
        best = self._best_rewards
        for name, rewards in followed:
            if rewards:
                best[name] = max(best.get(name, -math.inf), *rewards)
        # A best reward of 0 is more often a sparse task that has not been solved yet than full marks.
        falls_short = [
            bool(rewards) and not (best[name] and is_tied([mean(rewards), best[name]])) for name, rewards in followed
        ]
        return np.logical_or(falls_short, [result.is_masked for result in results])

    def _open(self, traversal: Traversal) -> None:
        if not any(map(len, traversal.cells.values())):
            raise CurriError("The selector 'learnability' has no prompts to choose from. Give the trainer some.")
        rows = len(traversal.prompt_complexity)
        bins = max(k for k, _ in traversal.cells)
        if len(self._arrays.get("bin", ())) != rows or len(self._arrays["bin_sum"]) != bins:
            kinds = {"bin": np.uint16, "sum": np.float32, "count": np.float32}
            self._arrays = {name: np.zeros(rows, kind) for name, kind in kinds.items()}
            self._arrays["failures"] = np.full(rows, MASTERED, np.int32)
            self._arrays |= {name: np.zeros(bins) for name in ("bin_sum", "bin_unmastered", "bin_count")}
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
        for total, count in (("sum", "count"), ("bin_sum", "bin_count"), ("bin_unmastered", "bin_count")):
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


# Prompts that a function must have scored before its share of ties is trusted.
MIN_PROMPTS = 32
# Share of a function's prompts on which another breaks its tie. Below this, following it would save few samples.
MIN_HIDDEN_SHARE = 0.25
# Share of a function's prompts on which its rewards differ. Below this, following it would skip nearly everything.
MIN_UNTIED_SHARE = 0.05


@dataclass
class TieCounts:
    """Counts prompts for each reward function, by name."""

    scored: dict[str, int] = field(default_factory=dict)
    untied: dict[str, int] = field(default_factory=dict)
    hidden: dict[str, int] = field(default_factory=dict)
    """The prompts on which the function tied, but the other functions still gave the loss a gradient."""
    has_suggested: bool = False

    def add(self, results: Sequence[RowResult]) -> None:
        for result in results:
            if len(result.rewards_by_function) < 2:
                continue
            for name, rewards in result.rewards_by_function.items():
                if len(finite(rewards)) < 2:
                    continue
                tied = is_tied(finite(rewards))
                self.scored[name] = self.scored.get(name, 0) + 1
                self.untied[name] = self.untied.get(name, 0) + (not tied)
                self.hidden[name] = self.hidden.get(name, 0) + (tied and has_signal(result))

    def take_suggestion(self) -> str | None:
        """Returns the advice to set the option `reward`, once in a run, as soon as the counts support it."""
        names = [name for name in self.scored if self._is_worth_following(name)]
        if self.has_suggested or not names:
            return None
        self.has_suggested = True
        # A check of the format is soon mastered, so the function that differs most often is the likeliest task.
        name = max(names, key=self.untied.__getitem__)
        selector = json.dumps({"name": "learnability", "reward": name})
        return (
            f"The reward function {name!r} tied on {self.hidden[name]:,} of {self.scored[name]:,} prompts where "
            "another reward function broke the tie, so the curriculum keeps sampling them. If it measures the task, "
            f"pass selector={selector} to choose prompts by it alone."
        )

    def _is_worth_following(self, name: str) -> bool:
        scored = self.scored[name]
        is_hidden = self.hidden[name] >= MIN_HIDDEN_SHARE * scored
        return scored >= MIN_PROMPTS and is_hidden and self.untied[name] >= MIN_UNTIED_SHARE * scored
