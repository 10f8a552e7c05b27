"""What the rewards of a run's sampled responses show: where the samples went, and which prompts never gave a signal."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import UNCHANGED, HealthWarning
from curri_plugins.curriculum.bins import Bins
from curri_plugins.curriculum.learnability import is_tied, is_top
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.training.state.log import RunLog

UNKNOWN_ROW = -1
"""Where the trainer has chosen the prompts."""

_FILE = "rewards.safetensors"
_WINDOWS = 40
"""The run is cut into so many, for the report."""
_LONG_TIE = 128  # Prompts in a row.
_ROWS_PER_READ = 4096


class RewardRecord:
    """The same on every process. Steps count from 0 here."""

    def __init__(self, log: RunLog, max_steps: int) -> None:
        self._log, self._max_steps = log, max_steps
        self._lowest, self._highest = math.inf, -math.inf
        self._has_signal = False
        self._ties, self._tied_reward = 0, 0.0
        """The prompts since the last whose rewards differed, and the sum of their rewards."""
        self.has_warned = False
        self._bins: Bins | None = None
        self._dataset: Dataset | None = None
        self._arrays: dict[str, np.ndarray] = {}
        """By row: `visits`, `responses`, their `rewards` summed, and `has_signal`. By bin: those of this `window`."""

    @property
    def is_all_tied(self) -> bool:
        return self._ties > 0 and not self._has_signal

    def follow(self, bins: Bins, dataset: Dataset) -> None:
        """Keep count by prompt and by bin too. After `restore`, if the run is resumed."""
        self._bins, self._dataset = bins, dataset
        kinds = {"visits": np.int32, "responses": np.int32, "rewards": np.float32, "has_signal": np.bool_}
        self._arrays = self._arrays or {
            "window": np.zeros((2, len(bins.names))),
            **{name: np.zeros(len(dataset), kind) for name, kind in kinds.items()},
        }
        self._log.add_settings(bins=bins.names)

    def add(self, step: int, results: Sequence[RowResult], is_round: bool = False) -> None:
        scored = [(each.rewards, is_tied(each.rewards)) for each in results if len(each.rewards) > 1]
        self._log.add_to_mean("tied_share", sum(tied for _, tied in scored), len(scored))
        for rewards, tied in scored:
            self._lowest, self._highest = min(self._lowest, *rewards), max(self._highest, *rewards)
            self._has_signal |= not tied
            self._ties, self._tied_reward = (self._ties + 1, self._tied_reward + rewards[0]) if tied else (0, 0.0)
        # Within a round the prompts are sorted, so a stretch of ties says nothing.
        if scored and self._ties >= max(_LONG_TIE, len(scored)) and not self.has_warned:
            self._warn(
                step + 1, "all_tied", f"At step {step + 1}: for the last {self._ties:,} prompts, {self.why_tied()}"
            )
        if self._bins:
            self._count(self._bins, results)
            if is_round or (step + 1) % math.ceil(self._max_steps / _WINDOWS) == 0:
                self._end_window(step + 1)

    def why_tied(self) -> str:
        """The end of a sentence, and advice."""
        reward = self._tied_reward / max(self._ties, 1)
        if self._lowest >= self._highest:
            cause = (
                f"Every reward so far was {reward:g}, so check that the judge or reward function reads the responses. "
                "If it does, the task is too easy or too hard, or the responses are cut off before their answer"
            )
        elif self._is_high(reward):
            cause = (
                f"They get about {reward:.3g}, the best so far. If that is full marks, the prompts are too easy: add "
                "harder ones, or stop. If not, they are too hard"
            )
        else:
            cause = (
                "They get low rewards, so the prompts are too hard, or the responses are cut off before their answer. "
                "Add easier ones, or allow more tokens"
            )
        return (
            f"all the responses to a prompt had the same reward, so there is nothing to learn. {cause}. If the "
            "responses are all alike, raise the temperature."
        )

    def close(self, step: int) -> None:
        if self.is_all_tied:
            self._warn(step, "not_learning", f"{UNCHANGED}. Throughout the run, {self.why_tied()}")
        if self._bins:
            self._end_window(step)
            rows = np.flatnonzero((self._arrays["visits"] > 0) & ~self._arrays["has_signal"])
            self._log.write(files.write_lines, path := self._log.folder / files.NO_SIGNAL, self._describe(rows))
            if len(rows):
                sampled = np.count_nonzero(self._arrays["visits"])
                ranks.notify(
                    f"{len(rows):,} of the {sampled:,} prompts that were sampled for gave no signal: see {path}."
                )

    def state_dict(self) -> files.Record:
        span = [self._lowest, self._highest] if self._lowest <= self._highest else None
        return {
            "span": span,
            "has_signal": self._has_signal,
            "ties": [self._ties, self._tied_reward],
            "warned": self.has_warned,
        }

    def large_files(self) -> dict[str, bytes]:
        return {_FILE: save(self._arrays, {"version": str(files.FORMAT_VERSION)})}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._lowest, self._highest = state["span"] or (self._lowest, self._highest)
        self._ties, self._tied_reward = state["ties"]
        self._has_signal, self.has_warned = state["has_signal"], state["warned"]
        self._arrays = load_file(folder / _FILE)

    def _count(self, bins: Bins, results: Sequence[RowResult]) -> None:
        arrays = self._arrays
        for result in results:
            row, count, total = result.row, len(result.rewards), sum(result.rewards)
            arrays["visits"][row] += 1
            arrays["responses"][row] += count
            arrays["rewards"][row] += total
            arrays["has_signal"][row] |= not is_tied(result.rewards)
            arrays["window"][:, bins.of_row[row]] += count, total

    def _end_window(self, step: int) -> None:
        counts, totals = self._arrays["window"].tolist()
        if any(counts):
            rewards = [total / count if count else None for count, total in zip(counts, totals, strict=True)]
            self._log.event("samples", step, responses=[*map(int, counts)], rewards=rewards)
            self._arrays["window"][:] = 0

    def _describe(self, rows: np.ndarray) -> Iterator[files.Record]:
        assert self._dataset is not None
        prompts = self._dataset.with_format(None).select_columns(sorted({"prompt"} & {*self._dataset.column_names}))
        for start in range(0, len(rows), _ROWS_PER_READ):
            some = rows[start : start + _ROWS_PER_READ].tolist()
            for row, prompt in zip(some, prompts[some].get("prompt") or [None] * len(some), strict=True):
                visits, count, total = (self._arrays[name][row].item() for name in ("visits", "responses", "rewards"))
                reward = total / count if count > visits else None
                verdict = "unscored" if reward is None else "too easy" if self._is_high(reward) else "too hard"
                yield {"row": row, "verdict": verdict, "reward": reward, "responses": count, "prompt": prompt}

    def _is_high(self, reward: float) -> bool:
        """Against 0, if the run has seen only one reward."""
        return is_top(reward, self._lowest, self._highest) if self._lowest < self._highest else reward > 0

    def _warn(self, step: int, check: str, message: str) -> None:
        self.has_warned = True
        self._log.event("health", step, check=check, message=message)
        ranks.warn(message, HealthWarning)
