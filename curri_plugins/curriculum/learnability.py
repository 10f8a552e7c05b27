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

# A prompt whose estimated chance of giving a gradient is at least this high is never skipped.
_SURE_ESTIMATE = 0.8
# Lower bound on the probability of keeping a prompt. Every prompt can thus return, and the selection loop ends.
_MIN_CHANCE = 0.005
# The number of recent prompts that a bin's estimate reflects.
_PROMPTS_PER_BIN = 32
# A prior, in prompts that gave a gradient, which is added to each bin so that a neglected bin is tried again.
_BIN_PRIOR = 0.5
# Prompts that the model fails at are not skipped while at least this share of such visits still gives a gradient. A
# sparse task starts from rare successes, so skipping its prompts would keep the model from ever learning it.
_MIN_RECOVERY_SHARE = 0.05
# A prior, in visits that gave a gradient, which is added to that share so that a few failures skip no prompt.
_RECOVERY_PRIOR = 0.25
# A prompt counts as stuck after this many failed visits in a row. One that is solved half the time seldom gets there.
_STUCK_AFTER = 2
# The number of recent visits to stuck prompts that their share of gradients reflects.
_RETRIES_REMEMBERED = 200
# After this many failed visits in a row, a prompt is tried less and less often, regardless of the other prompts.
_PATIENCE = 24
# The value that replaces a prompt's count of failed visits if its last rewards were tied at the best reward.
_MASTERED = -1
# Upper bound on the weight of a prompt's own visits: 1 + 1/2 + 1/4 + ...
_MAX_VISIT_WEIGHT = 2
# Lower bound on the number of rows that are examined at once, to keep NumPy's overhead small.
_MIN_WINDOW = 512

# The number of prompts that a reward function must have scored before its share of ties is trusted.
_MIN_PROMPTS = 32
# To suggest following a reward function, other functions must break its tie on at least this share of its prompts.
# Below that, following it would save few samples.
_MIN_HIDDEN_SHARE = 0.25
# The function's rewards must also differ on at least this share of its prompts. Below that, following it would skip
# nearly every prompt.
_MIN_UNTIED_SHARE = 0.05

# The name that stands for the weighted sum of all reward functions.
_TOTAL = ""


class Learnability:
    """The selector `learnability`, which skips prompts that are unlikely to give the loss a gradient.

    It goes through the prompts in shuffled passes. A visit to a prompt counts as 1 if the loss got a gradient, whatever
    the scale of the rewards, and otherwise as 0. A prompt's estimate is a weighted mean of its own visits and its bin's
    recent visits. Each of its own visits weighs half as much as the next, and the bin weighs as much as one visit.
    Copies of a prompt share one estimate. A prompt that the model has not mastered is skipped only after retries of
    such prompts have almost stopped giving gradients.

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
        # For each row: its `bin`, the `sum` and `count` of its visits, its consecutive `failures`, and its `first_copy`
        # if there are copies. For each bin: `bin_sum`, `bin_unmastered` and `bin_count`. All are saved, because a
        # resumed run may call `report` before it selects.
        self._arrays: dict[str, Any] = {}
        self._pass = 0
        self._position = 0
        # The number of recent visits to stuck prompts, and the number of those that gave a gradient.
        self._retries = 0.0
        self._recoveries = 0.0
        self._best_rewards: dict[str, float] = {}
        self._tie_counts = _TieCounts()
        self._traversal: Traversal | None = None
        self._order: Rows = np.zeros(0, np.int64)

    def __call__(self, context: SelectionContext) -> Rows:
        """Choose the next prompts. No row is chosen twice, unless more than half of all rows are requested."""
        if context.traversal is not self._traversal:
            self._start_traversal(context.traversal)
        chosen = np.zeros(0, np.int64)
        may_repeat = 2 * context.size > len(self._order)
        while (missing := context.size - len(chosen)) > 0:
            if self._position >= len(self._order):
                self._pass += 1
                self._position = 0
                self._shuffle(context.traversal)
            window = self._order[self._position :][: max(_MIN_WINDOW, 4 * missing)]
            prompts = self._prompts_of(window)
            # Unlike `maximum`, `fmax` ignores NaN, so no estimate can keep the loop from ending.
            min_chances = np.fmax(self._min_chances(prompts), _MIN_CHANCE)
            chances = np.fmax((self._estimate(prompts) / _SURE_ESTIMATE) ** 3, min_chances)
            is_kept = context.rng.random(len(window)) < chances
            kept = np.flatnonzero(is_kept if may_repeat else is_kept & ~np.isin(window, chosen))[:missing]
            self._position += int(kept[-1]) + 1 if len(kept) == missing else len(window)
            chosen = np.concatenate([chosen, window[kept]])
        return chosen

    def report(self, results: Sequence[RowResult]) -> None:
        arrays = self._arrays
        prompts = self._prompts_of(np.array([result.row for result in results], np.int64))
        signals = np.array([self._gave_gradient(result) for result in results], bool)
        failures = self._find_failures(results) & ~signals
        self._count_failures(prompts, signals, failures)
        if self.followed_reward is None:
            self._tie_counts.add(results)
            if suggestion := self._tie_counts.take_suggestion():
                ranks.warn(suggestion)
        decay = math.exp(-len(prompts) / (_PROMPTS_PER_BIN * len(arrays["bin_sum"])))
        for name, values in (("bin_sum", signals), ("bin_unmastered", signals | failures), ("bin_count", 1)):
            arrays[name] *= decay
            np.add.at(arrays[name], arrays["bin"][prompts], values)
        # A failure gets partial credit, because the model may yet learn that prompt. A mastered prompt gets none,
        # because it seldom becomes hard again.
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
        self._tie_counts = _TieCounts(**state["tie_counts"])
        self._traversal = None

    def _prompts_of(self, rows: Rows) -> Rows:
        """Return the first copy of each row, which is where the row's estimate is stored."""
        return self._arrays["first_copy"][rows] if "first_copy" in self._arrays else rows

    def _estimate(self, prompts: Rows) -> Scores:
        arrays = self._arrays
        return (arrays["sum"][prompts] + self._share_of_bin("bin_sum", prompts)) / (arrays["count"][prompts] + 1)

    def _share_of_bin(self, name: str, prompts: Rows, prior: float = _BIN_PRIOR) -> Scores:
        arrays = self._arrays
        return ((arrays[name] + prior) / (arrays["bin_count"] + prior))[arrays["bin"][prompts]]

    def _min_chances(self, prompts: Rows) -> Scores:
        """Return a lower bound on each prompt's chance of being kept: 1 if it is not mastered and may be learned."""
        bin_has_signal = np.minimum(self._share_of_bin("bin_sum", prompts, _RECOVERY_PRIOR) / _MIN_RECOVERY_SHARE, 1)
        if_new = (self._share_of_bin("bin_unmastered", prompts) * bin_has_signal) ** 3
        failures = self._arrays["failures"][prompts]
        recovery_share = (self._recoveries + _RECOVERY_PRIOR) / (self._retries + _RECOVERY_PRIOR)
        if_visited = np.minimum(
            recovery_share / _MIN_RECOVERY_SHARE, (_PATIENCE / np.maximum(failures, _PATIENCE)) ** 3
        )
        return np.where(self._arrays["count"][prompts] == 0, if_new, if_visited * (failures != _MASTERED))

    def _count_failures(self, prompts: Rows, signals: Any, failures: Any) -> None:
        earlier = self._arrays["failures"][prompts]
        was_stuck = earlier >= _STUCK_AFTER
        decay = math.exp(-was_stuck.sum() / _RETRIES_REMEMBERED)
        self._retries = decay * self._retries + int(was_stuck.sum())
        self._recoveries = decay * self._recoveries + int((was_stuck & signals).sum())
        self._arrays["failures"][prompts] = np.select([failures, signals], [np.maximum(earlier, 0) + 1, 0], _MASTERED)

    def _followed_rewards(self, result: RowResult) -> tuple[str, list[float]]:
        """Return the name and the rewards of the function that decides for this prompt.

        A prompt that the followed function does not score belongs to another task, so the total reward decides.
        """
        name = self.followed_reward
        if name and (rewards := finite(result.rewards_by_function.get(name, ()))):
            return name, rewards
        return _TOTAL, finite(result.rewards)

    def _gave_gradient(self, result: RowResult) -> bool:
        """Return whether the loss got a gradient from this visit, and from the followed function if there is one."""
        name, rewards = self._followed_rewards(result)
        return has_signal(result) and (name == _TOTAL or not is_tied(rewards))

    def _find_failures(self, results: Sequence[RowResult]) -> Any:
        """Return whether each prompt was masked, or fell short of the best reward that the run has seen."""
        followed = [self._followed_rewards(result) for result in results]
        best = self._best_rewards
        for name, rewards in followed:
            if rewards:
                best[name] = max(best.get(name, -math.inf), *rewards)
        # A best reward of 0 is more often a sparse task that has not been solved yet than full marks.
        falls_short = [
            bool(rewards) and not (best[name] and is_tied([mean(rewards), best[name]])) for name, rewards in followed
        ]
        return np.logical_or(falls_short, [result.is_masked for result in results])

    def _start_traversal(self, traversal: Traversal) -> None:
        if not any(map(len, traversal.cells.values())):
            raise CurriError(
                "The selector 'learnability' has no prompts to choose from. Pass a train_dataset that is not empty."
            )
        rows = len(traversal.prompt_complexity)
        bins = max(k for k, _ in traversal.cells)
        if len(self._arrays.get("bin", ())) != rows or len(self._arrays["bin_sum"]) != bins:
            kinds = {"bin": np.uint16, "sum": np.float32, "count": np.float32}
            self._arrays = {name: np.zeros(rows, kind) for name, kind in kinds.items()}
            self._arrays["failures"] = np.full(rows, _MASTERED, np.int32)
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
        """Reset restored estimates that are not finite, since they would never recover."""
        for total, count in (("sum", "count"), ("bin_sum", "bin_count"), ("bin_unmastered", "bin_count")):
            is_broken = ~np.isfinite(self._arrays[total])
            self._arrays[total][is_broken] = 0
            self._arrays[count][is_broken] = 0

    def _pool_copies(self) -> None:
        """Move the restored visits of a prompt's later copies to its first copy."""
        totals = self._arrays["sum"]
        counts = self._arrays["count"]
        visited = np.flatnonzero(counts)
        copies = visited[self._prompts_of(visited) != visited]
        prompts = self._prompts_of(copies)
        for array in (totals, counts):
            np.add.at(array, prompts, array[copies])
            array[copies] = 0
        excess = np.maximum(counts[prompts] / _MAX_VISIT_WEIGHT, 1)
        totals[prompts] /= excess
        counts[prompts] /= excess

    def _shuffle(self, traversal: Traversal) -> None:
        self._order = stream(traversal.seed, "pass", self._pass).permutation(traversal.rows)


@dataclass
class _TieCounts:
    """Counts, for each reward function by name, the prompts that it scored and how often its rewards were tied."""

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
        """Return the advice to set the option `reward`, once in a run, as soon as the counts support it."""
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
        is_hidden = self.hidden[name] >= _MIN_HIDDEN_SHARE * scored
        return scored >= _MIN_PROMPTS and is_hidden and self.untied[name] >= _MIN_UNTIED_SHARE * scored
