"""Pools the preference pairs that share a prompt into one group of responses."""

import graphlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from datasets import Dataset

from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import PROMPT_COLUMNS
from curri_plugins.sampling.groups import SIDES

SCORE_COLUMNS = ("score_chosen", "score_rejected")
_ROWS_PER_READ = 4096
# The reasons why a prompt's pairs cannot form one group. Each completes a warning that begins "12 prompts".
_INCONSISTENT_SCORES = (
    "have scores that disagree with each other or with the labels, so their pairs stay apart, each with its own scores"
)
_NO_SINGLE_RANKING = (
    "have preferences that make no single ranking (a cycle, or responses that were never compared), so each chosen "
    "response has its own group, with those that it beat"
)


class Pool(NamedTuple):
    """The responses of one group, as references to the rows of a dataset of pairs."""

    members: Sequence[int]
    """The responses, each encoded as 2 · its row's index, plus 1 if it is that row's rejected response."""
    rewards: Sequence[float]
    has_scores: bool


@dataclass(frozen=True)
class Pools:
    """A list of pools, stored compactly in flat arrays."""

    offsets: Rows
    members: Rows
    rewards: Scores
    has_scores: Sequence[bool]

    @classmethod
    def from_pools(cls, pools: Iterable[Pool]) -> "Pools":
        offsets = [0]
        members: list[int] = []
        rewards: list[float] = []
        has_scores: list[bool] = []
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
    """A dataset of pairs, reduced to what pooling needs: the scores, and hashes of the prompts and responses."""

    def __init__(self, dataset: Dataset) -> None:
        dataset = dataset.with_format(None)
        suffix = "" if "prompt" in dataset.column_names else "_ids"
        prompt_columns = [name for name in (f"prompt{suffix}", *PROMPT_COLUMNS[1:]) if name in dataset.column_names]
        self._prompts = _hash_rows(dataset, prompt_columns)
        self._responses = np.stack([_hash_rows(dataset, [f"{side}{suffix}"]) for side in SIDES], 1).ravel()
        self.scores = _read_scores(dataset)
        """The chosen and the rejected score of each row, with shape (rows, 2). A missing score is NaN."""
        # The label says which response is the better one, and the scores only by how much.
        contrary = self.scores[:, 0] < self.scores[:, 1]
        self.scores[contrary] = self.scores[contrary, ::-1]

    def pool_by_scores(self) -> tuple[Pools, Rows]:
        """Return one pool for each prompt, and each row's pool index. A repeated response keeps its first score."""
        pools: list[Pool] = []
        pool_of_row = np.zeros(len(self.scores), np.int64)
        for number, rows in enumerate(self._rows_by_prompt()):
            members = list(self._first_members(rows).values())
            pools.append(Pool(members, self.scores.ravel()[members].tolist(), True))
            pool_of_row[rows] = number
        return Pools.from_pools(pools), pool_of_row

    def pool(self, needs_scores: bool, split_reasons: Counter[str]) -> Pools:
        """Return one pool for each prompt, or several if a single pool would lose or invent a preference.

        The prompts that are split are counted in `split_reasons`.
        """
        return Pools.from_pools(
            pool for rows in self._rows_by_prompt() for pool in self._pool_prompt(rows, needs_scores, split_reasons)
        )

    def widest(self, pool: Pool) -> int:
        """Return the row that represents `pool`: the one with the largest reward gap between its two responses."""
        rewards = dict(zip(self._responses[list(pool.members)].tolist(), pool.rewards, strict=True))

        def gap(row: int) -> float:
            chosen, rejected = self._responses[2 * row : 2 * row + 2].tolist()
            return rewards.get(chosen, -math.inf) - rewards.get(rejected, math.inf)

        return max(sorted({member // 2 for member in pool.members}), key=gap)

    def _rows_by_prompt(self) -> Iterator[list[int]]:
        """Yield the rows of each prompt, in the order of the dataset."""
        _, firsts, inverse = np.unique(self._prompts, return_index=True, return_inverse=True)
        order = np.argsort(firsts[inverse], kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(inverse[order])) + 1):
            yield rows.tolist()

    def _first_members(self, rows: list[int]) -> dict[int, int]:
        """Map the hash of each distinct response to its first occurrence, encoded as in `Pool.members`."""
        firsts: dict[int, int] = {}
        for member in (2 * row + side for row in rows for side in (0, 1)):
            firsts.setdefault(int(self._responses[member]), member)
        if len(firsts) > MAX_RESPONSES:
            raise CurriError(f"The prompt of row {rows[0]} (from 0) has more than {MAX_RESPONSES} responses.")
        return firsts

    def _pool_prompt(self, rows: list[int], needs_scores: bool, split_reasons: Counter[str]) -> list[Pool]:
        firsts = self._first_members(rows)
        scores = self.scores[rows].tolist()
        pairs = [(int(self._responses[2 * row]), int(self._responses[2 * row + 1])) for row in rows]
        if np.isfinite(scores).all():
            reward = {response: float(self.scores.ravel()[member]) for response, member in firsts.items()}
            is_one_scale = [[reward[chosen], reward[rejected]] for chosen, rejected in pairs] == scores
            keeps_labels = all(high > low or (high == low and needs_scores) for high, low in scores)
            if is_one_scale and keeps_labels and len(firsts) > 1:
                return [Pool(list(firsts.values()), list(reward.values()), True)]
            if needs_scores:
                split_reasons[_INCONSISTENT_SCORES] += 1
                return [Pool([2 * row, 2 * row + 1], both, True) for row, both in zip(rows, scores, strict=True)]
        rank = _infer_ranks(pairs)
        if rank is not None:
            return [Pool(list(firsts.values()), [rank[response] for response in firsts], False)]
        split_reasons[_NO_SINGLE_RANKING] += 1
        beaten: dict[int, list[int]] = {}
        for row, (chosen, _) in zip(rows, pairs, strict=True):
            beaten.setdefault(chosen, [2 * row]).append(2 * row + 1)
        return [Pool(members, [1.0] + [0.0] * (len(members) - 1), False) for members in beaten.values()]


def _infer_ranks(pairs: Sequence[tuple[int, int]]) -> dict[int, float] | None:
    """Return each response's rank, from 0 for the worst, or None if no ranking matches the preferences exactly."""
    sorter = graphlib.TopologicalSorter[int]()
    stated = set(pairs)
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


def _hash_rows(dataset: Dataset, columns: list[str]) -> np.ndarray:
    batches = dataset.select_columns(columns).iter(_ROWS_PER_READ)
    rows = (row for batch in batches for row in zip(*batch.values(), strict=True))
    return np.fromiter((xxhash.xxh3_64_intdigest(repr(row).encode()) for row in rows), np.uint64, len(dataset))


def _read_scores(dataset: Dataset) -> Scores:
    if not set(SCORE_COLUMNS) <= set(dataset.column_names):
        return np.full((len(dataset), 2), np.nan)
    rows = zip(*dataset.select_columns(list(SCORE_COLUMNS))[:].values(), strict=True)
    scores = [[as_score(value, f"In row {n} (from 0), a score") for value in both] for n, both in enumerate(rows)]
    return np.array(scores, float)
