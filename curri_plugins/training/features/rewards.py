"""Records the rewards of a run's sampled responses: where the samples went, and which prompts gave no gradient."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import MODEL_UNCHANGED, HealthWarning
from curri_plugins.curriculum.bins import ROWS_PER_READ, Bins
from curri_plugins.curriculum.signal import TIED, RewardHistory, has_signal, is_tied
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step

# The row of a result whose prompt the trainer chose.
UNKNOWN_ROW = -1

_FILE = "rewards.safetensors"
# The report shows the run in this many windows.
_WINDOWS = 40
# After this many prompts in a row without a gradient, the run warns.
_LONG_TIE = 128
# What is kept for each row: the type, the initial value, and the function that combines two values.
_BY_ROW: dict[str, tuple[type, float, np.ufunc]] = {
    "visits": (np.int32, 0, np.add),
    "responses": (np.int32, 0, np.add),
    "rewards": (np.float32, 0, np.add),
    "best": (np.float32, -math.inf, np.maximum),
    "has_signal": (np.bool_, False, np.logical_or),
    "was_masked": (np.bool_, False, np.logical_or),
}
# Rewards are summed in float32, so their mean may be off by this fraction.
_SUM_ROUNDING = 1e-4


class RewardRecord(Component):
    """Counts the rewards by row and by bin, and warns of long stretches of ties. Steps count from 0 here.

    Every process keeps the same record.
    """

    name = "rewards"
    depends_on_rows = True

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._log = run.log
        self._history = RewardHistory()
        self.has_warned = False
        self._bins: Bins | None = None
        self._dataset: Dataset | None = None
        self._first_copies: Rows | None = None
        self._arrays: dict[str, np.ndarray] = {}
        """The arrays of `_BY_ROW`, and `window`: each bin's responses and summed rewards in the current window."""
        self._missed_visits = False
        """Whether the run was resumed from a checkpoint that does not say which rows it had sampled."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.samples

    @property
    def why_no_signal(self) -> str | None:
        """Two sentences with the cause and the fix, if prompts were sampled and none gave the loss a gradient."""
        history = self._history
        if history.prompts_with_signal or not history.streak:
            return None
        return f"Throughout the run, {history.explain(history.main_reason)}"

    def why_tied(self) -> str:
        """Return the end of a sentence about the latest ties, and a sentence of advice."""
        return self._history.explain(TIED)

    def count_rows(self, dataset: Dataset, first_copies: Rows | None) -> None:
        """Start to count by row. `first_copies` gives each row the first row that has the same prompt."""
        self._dataset = dataset
        self._first_copies = first_copies
        self._missed_visits |= self.run.state.global_step > 0 and "visits" not in self._arrays
        for name, (kind, initial, _) in _BY_ROW.items():
            if name not in self._arrays:
                self._arrays[name] = np.full(len(dataset), initial, kind)

    def count_bins(self, bins: Bins) -> None:
        """Start to count by bin, and to list the prompts without a signal. `count_rows` must also be called."""
        self._bins = bins
        self._arrays.setdefault("window", np.zeros((2, len(bins.names))))
        self._log.add_settings(bins=bins.names)

    def after_optimizer_step(self, step: Step) -> None:
        self.add(step.index, step.sampled)

    def add(self, step: int, results: Sequence[RowResult], is_round: bool = False) -> None:
        """Record the results of a step, or of the round that begins with it."""
        history = self._history
        scored = [result for result in results if len(result.rewards) > 1]
        ties = sum(is_tied(result.rewards) and not has_signal(result) for result in scored)
        self._log.add_to_mean("tied_share", ties, len(scored))
        for result in results:
            history.add(result)
            self._log_parts(result)
            if self._dataset is not None:
                self._count(result)
        # Within a round the prompts are sorted, so a stretch of ties says nothing.
        if results and history.streak_length >= max(_LONG_TIE, len(results)) and not self.has_warned:
            where = f"At step {step + 1}: for the last {history.streak_length:,} prompts"
            self._warn(step + 1, history.main_reason, f"{where}, {history.explain(history.main_reason)}")
        if self._bins and (is_round or (step + 1) % math.ceil(self.run.timeline.max_steps / _WINDOWS) == 0):
            self._end_window(step + 1)

    def close(self) -> None:
        step = self.run.state.global_step
        if why := self.why_no_signal:
            self._warn(step, "not_learning", f"{MODEL_UNCHANGED}. {why}")
        if self._dataset is None:
            return
        by_prompt = self._by_prompt()
        sampled = int(np.count_nonzero(by_prompt["visits"]))
        if not self._missed_visits:
            self._log.add_settings(sampled_prompts=sampled)
        if self._bins:
            self._end_window(step)
            rows = np.flatnonzero((by_prompt["visits"] > 0) & ~by_prompt["has_signal"])
            path = self._log.folder / files.NO_SIGNAL
            self._log.write(files.write_lines, path, self._describe(rows, by_prompt))
            if len(rows):
                ranks.notify(
                    f"{len(rows):,} of the {sampled:,} sampled prompts gave no signal to learn from, because their "
                    f"responses never got different rewards. They are listed in {path}."
                )

    def state_dict(self) -> files.Record:
        return {"history": asdict(self._history), "warned": self.has_warned, "missed_visits": self._missed_visits}

    def checkpoint_files(self) -> CheckpointFiles:
        return {_FILE: save(self._arrays, {"version": str(files.FORMAT_VERSION)})}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._history = RewardHistory(**state["history"])
        self.has_warned = state["warned"]
        self._missed_visits = state["missed_visits"]
        self._arrays = load_file(folder / _FILE)

    def _log_parts(self, result: RowResult) -> None:
        """Log the mean reward of each part of a weighted judge. GRPO and RLOO log their reward functions themselves."""
        by_function = result.rewards_by_function
        if self.run.config.online and len(by_function) > 1:
            for name, rewards in by_function.items():
                self._log.add_to_mean(f"rewards/{name}/mean", sum(rewards), len(rewards))

    def _count(self, result: RowResult) -> None:
        visit = {
            "visits": 1,
            "responses": len(result.rewards),
            "rewards": sum(result.rewards),
            "best": max(result.rewards, default=-math.inf),
            "has_signal": has_signal(result),
            "was_masked": result.is_masked,
        }
        for name, (_, _, combine) in _BY_ROW.items():
            self._arrays[name][result.row] = combine(self._arrays[name][result.row], visit[name])
        if self._bins:
            self._arrays["window"][:, self._bins.of_row[result.row]] += visit["responses"], visit["rewards"]

    def _by_prompt(self) -> dict[str, np.ndarray]:
        """Return the arrays of `_BY_ROW`, with all the copies of a prompt counted under the first."""
        if self._first_copies is None:
            return self._arrays
        pooled = {}
        for name, (_, initial, combine) in _BY_ROW.items():
            pooled[name] = np.full_like(self._arrays[name], initial)
            combine.at(pooled[name], self._first_copies, self._arrays[name])
        return pooled

    def _end_window(self, step: int) -> None:
        counts, totals = self._arrays["window"].tolist()
        if any(counts):
            rewards = [total / count if count else None for count, total in zip(counts, totals, strict=True)]
            self._log.event("samples", step, responses=[int(count) for count in counts], rewards=rewards)
            self._arrays["window"][:] = 0

    def _describe(self, rows: Rows, by_prompt: dict[str, np.ndarray]) -> Iterator[files.Record]:
        assert self._dataset is not None
        prompts = self._dataset.with_format(None).select_columns(sorted({"prompt"} & {*self._dataset.column_names}))
        ceilings = set(by_prompt["best"][by_prompt["has_signal"]].tolist())
        for start in range(0, len(rows), ROWS_PER_READ):
            some = rows[start : start + ROWS_PER_READ].tolist()
            for row, prompt in zip(some, prompts[some].get("prompt") or [None] * len(some), strict=True):
                found = {name: by_prompt[name][row].item() for name in _BY_ROW}
                count = found["responses"]
                reward = found["rewards"] / count if count > found["visits"] else None
                verdict = "truncated" if found["was_masked"] else self._verdict(reward, found["best"], ceilings)
                yield {"row": row, "verdict": verdict, "reward": reward, "responses": count, "prompt": prompt}

    def _verdict(self, reward: float | None, best: float, ceilings: set[float]) -> str:
        """Judge a prompt by its mean and best reward. `ceilings` are the best rewards of the prompts with a signal."""
        if reward is None:
            return "unscored"
        best = best if math.isfinite(best) else reward
        if not math.isclose(reward, best, rel_tol=_SUM_ROUNDING):
            return "unknown"  # It tied at different rewards on different visits.
        verdict = self._history.verdict(best)
        # A reward that other prompts reach and never pass may be full marks in a task with a smaller scale.
        return "unknown" if verdict == "too hard" and best in ceilings else verdict

    def _warn(self, step: int, check: str, message: str) -> None:
        self.has_warned = True
        self._log.event("health", step, check=check, message=message)
        ranks.warn(message, HealthWarning)
