"""From pairs that share a prompt to that prompt's group."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from datasets import Dataset

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.checks import MAX_RESPONSES
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import PROMPT_COLUMNS
from curri_plugins.sampling.groups import SIDES

SCORE_COLUMNS = ("score_chosen", "score_rejected")
_ROWS_PER_READ = 4096
_INCONSISTENT = (
    "have scores that disagree with each other or with the labels, so their pairs stay apart, each with its own scores"
)
_UNORDERED = (
    "have preferences that make no single ranking (a cycle, or responses that were never compared), so each chosen "
    "response has its own group, with those that it beat"
)


class Pool(NamedTuple):
    members: Sequence[int]
    """Each response as 2 · its row, plus 1 if it is the rejected one there."""
    rewards: Sequence[float]
    has_scores: bool


@dataclass(frozen=True)
class Pools:
    """Many pools, in a few arrays."""

    offsets: Rows
    members: Rows
    rewards: Scores
    has_scores: Sequence[bool]

    @classmethod
    def of(cls, pools: Iterator[Pool]) -> "Pools":
        offsets, members, rewards, has_scores = [0], list[int](), list[float](), list[bool]()
        for pool in pools:
            members += pool.members
            rewards += pool.rewards
            offsets.append(len(members))
            has_scores.append(pool.has_scores)
        return cls(np.array(offsets), np.array(members), np.array(rewards, float), has_scores)

    def __len__(self) -> int:
        return len(self.has_scores)

    def scores(self) -> Iterator[Sequence[float]]:
        return (self[index].rewards for index in range(len(self)) if self.has_scores[index])

    def __getitem__(self, index: int) -> Pool:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Pool(self.members[span].tolist(), self.rewards[span].tolist(), self.has_scores[index])


class Pairs:
    """What pooling needs to know of a dataset's rows."""

    def __init__(self, dataset: Dataset) -> None:
        dataset = dataset.with_format(None)
        suffix = "" if "prompt" in dataset.column_names else "_ids"
        prompt_columns = [name for name in (f"prompt{suffix}", *PROMPT_COLUMNS[1:]) if name in dataset.column_names]
        self._prompts = _hashes(dataset, prompt_columns)
        self._responses = np.stack([_hashes(dataset, [f"{side}{suffix}"]) for side in SIDES], 1).ravel()
        self.scores = _scores(dataset)
        """(rows, 2). NaN where one is missing."""
        # The label says which response is the better one, and the scores only by how much.
        contrary = self.scores[:, 0] < self.scores[:, 1]
        self.scores[contrary] = self.scores[contrary, ::-1]

    def pool_by_scores(self) -> tuple[Pools, Rows]:
        """A pool for each prompt, and each row's pool. A response keeps the first score that it has."""
        pools, pool_of_row = list[Pool](), np.zeros(len(self.scores), np.int64)
        for number, rows in enumerate(self._by_prompt()):
            members = list(self._first_members(rows).values())
            pools.append(Pool(members, self.scores.ravel()[members].tolist(), True))
            pool_of_row[rows] = number
        return Pools.of(iter(pools)), pool_of_row

    def pool(self, needs_scores: bool, apart: Counter[str]) -> Pools:
        """A pool for each prompt, where that neither loses a preference nor invents one. `apart` counts the others."""
        return Pools.of(pool for rows in self._by_prompt() for pool in self._pool(rows, needs_scores, apart))

    def widest(self, pool: Pool) -> int:
        """The row that best stands for `pool`: that of its best response, and of its worst too if there is one."""
        rewards = dict(zip(self._responses[list(pool.members)].tolist(), pool.rewards, strict=True))

        def gap(row: int) -> float:
            chosen, rejected = self._responses[2 * row : 2 * row + 2].tolist()
            return rewards.get(chosen, -math.inf) - rewards.get(rejected, math.inf)

        return max(sorted({member // 2 for member in pool.members}), key=gap)

    def _by_prompt(self) -> Iterator[list[int]]:
        """The rows of each prompt, in the order of the dataset."""
        _, firsts, inverse = np.unique(self._prompts, return_index=True, return_inverse=True)
        order = np.argsort(firsts[inverse], kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(inverse[order])) + 1):
            yield rows.tolist()

    def _first_members(self, rows: list[int]) -> dict[int, int]:
        """From each distinct response to where it first comes."""
        firsts: dict[int, int] = {}
        for member in (2 * row + side for row in rows for side in (0, 1)):
            firsts.setdefault(int(self._responses[member]), member)
        if len(firsts) > MAX_RESPONSES:
            raise CurriError(f"The prompt of row {rows[0]} (from 0) has more than {MAX_RESPONSES} responses.")
        return firsts

    def _pool(self, rows: list[int], needs_scores: bool, apart: Counter[str]) -> list[Pool]:
        firsts, scores = self._first_members(rows), self.scores[rows].tolist()
        pairs = [(int(self._responses[2 * row]), int(self._responses[2 * row + 1])) for row in rows]
        if np.isfinite(scores).all():
            reward = {response: float(self.scores.ravel()[member]) for response, member in firsts.items()}
            is_one_scale = [[reward[chosen], reward[rejected]] for chosen, rejected in pairs] == scores
            keeps_labels = all(high > low or (high == low and needs_scores) for high, low in scores)
            if is_one_scale and keeps_labels and len(firsts) > 1:
                return [Pool(list(firsts.values()), list(reward.values()), True)]
            if needs_scores:
                apart[_INCONSISTENT] += 1
                return [Pool([2 * row, 2 * row + 1], both, True) for row, both in zip(rows, scores, strict=True)]
        if (rank := _ranks(pairs)) is not None:
            return [Pool(list(firsts.values()), [rank[response] for response in firsts], False)]
        apart[_UNORDERED] += 1
        beaten: dict[int, list[int]] = {}
        for row, (chosen, _) in zip(rows, pairs, strict=True):
            beaten.setdefault(chosen, [2 * row]).append(2 * row + 1)
        return [Pool(members, [1.0] + [0.0] * (len(members) - 1), False) for members in beaten.values()]


def _ranks(pairs: Sequence[tuple[int, int]]) -> dict[int, float] | None:
    """Each response's rank, from 0 for the worst. None unless the ranks say just what the preferences imply."""
    sorter, stated = graphlib.TopologicalSorter[int](), set(pairs)
    for chosen, rejected in stated:
        sorter.add(chosen, rejected)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return None
    levels: list[Sequence[int]] = []
    while level := sorter.get_ready():
        if levels and not all((better, worse) in stated for better in level for worse in levels[-1]):
            return None
        levels.append(level)
        sorter.done(*level)
    return {response: float(rank) for rank, level in enumerate(levels) for response in level}


def _hashes(dataset: Dataset, columns: list[str]) -> np.ndarray:
    batches = dataset.select_columns(columns).iter(_ROWS_PER_READ)
    rows = (row for batch in batches for row in zip(*batch.values(), strict=True))
    return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64, len(dataset))


def _scores(dataset: Dataset) -> Scores:
    if not set(SCORE_COLUMNS) <= set(dataset.column_names):
        return np.full((len(dataset), 2), np.nan)
    rows = zip(*dataset.select_columns(list(SCORE_COLUMNS))[:].values(), strict=True)
    scores = [[as_score(value, f"In row {n} (from 0), a score") for value in both] for n, both in enumerate(rows)]
    return np.array(scores, float)
