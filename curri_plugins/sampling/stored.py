"""Reads the responses in offline data as groups. They are tokenized only when a batch needs them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows, take
from curri_plugins.base.errors import CurriError
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import PROMPT_COLUMNS, plain_text
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.groups import SIDES, Choose, Group, Groups, Response, choose_all, sigmoid
from curri_plugins.sampling.pooling import SCORE_COLUMNS, Pairs, Pools
from curri_plugins.sampling.scale import RewardScale

# The columns that `load_preferences(pairs="list")` adds.
LIST_COLUMNS = ("responses", "scores")

_ROWS_PER_READ = 4096
_USE_LISTS = "Load ranked data with load_preferences(..., pairs='list')"


def has_response_lists(dataset: Dataset) -> bool:
    """Return whether each row has a list of responses with their scores."""
    return set(LIST_COLUMNS) <= set(dataset.column_names)


class StoredGroups(Groups, Protocol):
    """Groups from offline data."""

    def scores(self) -> Iterable[Sequence[float]]:
        """Return the scores of each prompt that has scores."""


class ListGroups:
    """Groups from a dataset in which each row has a list of responses."""

    def __init__(self, dataset: Dataset, chat_tokenizer: ChatTokenizer) -> None:
        columns = [name for name in (*PROMPT_COLUMNS, *LIST_COLUMNS) if name in dataset.column_names]
        self._dataset = dataset.with_format(None).select_columns(columns)
        self._chat_tokenizer = chat_tokenizer
        self.largest = check_lists(dataset)

    def __len__(self) -> int:
        return len(self._dataset)

    def scores(self) -> Iterable[Sequence[float]]:
        batches = self._dataset.select_columns("scores").iter(_ROWS_PER_READ)
        return (scores for batch in batches for scores in batch["scores"])

    def get(self, index: int, choose: Choose = choose_all) -> Group:
        row = self._dataset[index]
        chosen = choose(row["scores"], 0)
        texts = [row["responses"][each] for each in chosen]
        prompt_ids, token_ids = self._chat_tokenizer.encode_responses(row, texts)
        responses = [
            Response(plain_text(text), ids, float(row["scores"][each]))
            for each, text, ids in zip(chosen, texts, token_ids, strict=True)
        ]
        return Group(index, row["prompt"], prompt_ids, responses)


@dataclass(frozen=True)
class PooledGroups:
    """Groups from a dataset of pairs that TRL has tokenized, with one group for each pool."""

    dataset: Dataset
    pools: Pools
    pool_of_row: Rows | None = None
    """Each row's pool, if groups are indexed by dataset row. If None, they are indexed by pool."""

    def __len__(self) -> int:
        return len(self.pools if self.pool_of_row is None else self.pool_of_row)

    def scores(self) -> Iterable[Sequence[float]]:
        return self.pools.scores()

    def get(self, index: int, choose: Choose = choose_all) -> Group:
        pool = self.pools[index if self.pool_of_row is None else int(self.pool_of_row[index])]
        chosen = choose(pool.rewards, 0)
        members = [(self.dataset[pool.members[each] // 2], SIDES[pool.members[each] % 2]) for each in chosen]
        # A token can span the end of the prompt, so the pairs may disagree on where it ends. Use the shortest prompt,
        # and move the remaining prompt tokens of the other pairs into their responses.
        prompt_ids = min((row["prompt_ids"] for row, _ in members), key=len)
        responses = []
        for each, (row, side) in zip(chosen, members, strict=True):
            ids = row["prompt_ids"][len(prompt_ids) :] + row[f"{side}_ids"]
            responses.append(Response(plain_text(row.get(side) or ""), ids, pool.rewards[each]))
        return Group(index, members[0][0].get("prompt", ""), prompt_ids, responses, has_scores=pool.has_scores)


@dataclass(frozen=True)
class RankedGroups:
    """Wraps other groups, to remove duplicate responses and sort the rest from best to worst."""

    groups: StoredGroups

    def __len__(self) -> int:
        return len(self.groups)

    def scores(self) -> Iterable[Sequence[float]]:
        return self.groups.scores()

    def get(self, index: int, choose: Choose = choose_all) -> Group:
        group = self.groups.get(index, choose)
        distinct: dict[tuple[int, ...], Response] = {}
        for response in group.responses:
            distinct.setdefault(tuple(response.token_ids), response)
        ranked = sorted(distinct.values(), key=lambda response: -(response.reward or 0))
        return replace(group, responses=ranked if len(ranked) > 1 else ranked * 2)


class LabelledPairs:
    """One pair for each row, labelled with the probability that its chosen response is better."""

    def __init__(self, dataset: Dataset, column: str | None, scale: RewardScale) -> None:
        columns = list(SCORE_COLUMNS) if column is None else [column]
        if not set(columns) <= set(dataset.column_names):
            raise CurriError(
                f"SoftLabelCallback reads the columns {columns}, but the dataset has only {dataset.column_names}. "
                "Add them, or name a column of probabilities with column=."
            )
        self._dataset = dataset.with_format(None).select_columns([f"{part}_ids" for part in ("prompt", *SIDES)])
        rows = zip(*dataset.select_columns(columns).with_format(None)[:].values(), strict=True)
        self._values = [_label_values(number, values) for number, values in enumerate(rows)]
        self._full_dataset = dataset
        self._has_scores = column is None
        self._scale = scale

    def __len__(self) -> int:
        return len(self._values)

    def scores(self) -> Iterable[Sequence[float]]:
        return Pairs(self._full_dataset).pool_by_scores()[0].scores() if self._has_scores else ()

    def get(self, index: int, choose: Choose = choose_all) -> Group:
        row = self._dataset[index]
        responses = [Response("", row[f"{side}_ids"]) for side in SIDES]
        return Group(index, "", row["prompt_ids"], responses, is_pair=True, label=self._label(*self._values[index]))

    def _label(self, first: float, second: float | None = None) -> float:
        """Return the label, given either a probability or two scores."""
        if second is None:
            return first
        return sigmoid(self._scale.value * abs(first - second))


def groups_by_row(dataset: Dataset, chat_tokenizer: ChatTokenizer) -> StoredGroups:
    """Return one group for each row. A row that is a pair gets all the responses to its prompt."""
    groups: StoredGroups
    if has_response_lists(dataset):
        groups = lists = ListGroups(dataset, chat_tokenizer)
        largest = lists.largest
    elif set(SCORE_COLUMNS) <= set(dataset.column_names):
        pairs = Pairs(dataset)
        missing = np.flatnonzero(~np.isfinite(pairs.scores).all(1))
        if len(missing):
            raise CurriError(f"Row {missing[0]} (from 0) lacks a score. Correct or remove it.")
        groups = pooled = PooledGroups(dataset.with_format(None), *pairs.pool_by_scores())
        largest = int(np.diff(pooled.pools.offsets).max())
    else:
        raise CurriError(
            f"The dataset's responses need scores, but the dataset has only {dataset.column_names}. {_USE_LISTS}."
        )
    if largest < 3:
        raise CurriError(
            f"No prompt has more than two responses, so there is no pair to choose. {_USE_LISTS}; or, for soft labels "
            "alone, use SoftLabelCallback."
        )
    return RankedGroups(groups)


def pool(dataset: Dataset, loss: Plugin, with_responses: bool = False) -> tuple[Dataset, Pools]:
    """Pool the pairs in `dataset` into groups.

    Returns:
        A dataset with one row for each group, and the pools. The dataset has a column `scores`, or `ranks` if any group
            lacks scores.
    """
    pairs = checked_pairs(dataset, loss)
    split_reasons = Counter[str]()
    pools = pairs.pool(loss.traits.needs_scores, split_reasons)
    for reason, count in split_reasons.items():
        ranks.warn(f"{count:,} prompts {reason}.")
    unscored = pools.has_scores.count(False)
    if len(pools) < len(dataset):
        ranks.notify(
            f"Pairs that share a prompt are trained on together: {len(dataset):,} pairs make {len(pools):,} groups. "
            "The batch size counts groups."
        )
    if 0 < unscored < len(pools):
        ranks.notify(f"{unscored:,} groups have no usable scores, so only the order of their responses counts.")
    rows = take(dataset, [pairs.widest(pools[index]) for index in range(len(pools))])
    rows = rows.remove_columns([name for name in (*LIST_COLUMNS, "ranks") if name in rows.column_names])
    rows = rows.add_column("ranks" if unscored else "scores", [pools[index].rewards for index in range(len(pools))])
    if with_responses:
        texts = dataset.with_format(None).select_columns(list(SIDES))
        members = (pools[index].members for index in range(len(pools)))
        rows = rows.add_column("responses", [[texts[each // 2][SIDES[each % 2]] for each in some] for some in members])
    return rows, pools


def checked_pairs(dataset: Dataset, loss: Plugin) -> Pairs:
    """Read the pairs of `dataset`, and raise an error if `loss` needs scores that some pairs lack."""
    pairs = Pairs(dataset)
    unscored = np.flatnonzero(~np.isfinite(pairs.scores).all(1))
    if len(unscored) and loss.traits.needs_scores and loss.traits.on_ranks is None:
        raise CurriError(
            f"The {loss} needs scores, but {len(unscored):,} of the {len(dataset):,} pairs have none, first row "
            f"{unscored[0]} (from 0). Add score_chosen and score_rejected, or use GroupCallback(labels='hard')."
        )
    return pairs


def check_lists(dataset: Dataset) -> int:
    """Validate each row's `responses` and `scores`, and return the size of the largest group."""
    largest = 0
    batches = dataset.with_format(None).select_columns(list(LIST_COLUMNS)).iter(_ROWS_PER_READ)
    rows = (row for batch in batches for row in zip(batch["responses"], batch["scores"], strict=True))
    for number, (responses, scores) in enumerate(rows):
        if not isinstance(scores, list) or len(responses or ()) != len(scores) or len(scores) < 2:
            raise CurriError(f"Row {number} (from 0) needs two or more responses, and a score for each.")
        if len(scores) > MAX_RESPONSES:
            raise CurriError(f"The prompt of row {number} (from 0) has more than {MAX_RESPONSES} responses.")
        for score in scores:
            if not isinstance(score, int | float) or not math.isfinite(score):
                raise CurriError(f"Row {number} (from 0) has the score {score!r}. Correct or remove it.")
        largest = max(largest, len(scores))
    return largest


def _label_values(number: int, values: Sequence[object]) -> list[float]:
    """Parse and validate a row's two scores, or its one probability."""
    numbers = [as_score(value, f"In row {number} (from 0), a score or probability") for value in values]
    found = [value for value in numbers if value is not None]
    if len(found) == len(values) and (len(found) > 1 or 0 <= found[0] <= 1):
        return found
    needed = "two finite scores" if len(values) > 1 else "a probability from 0 to 1"
    raise CurriError(f"Row {number} (from 0) has {list(values)}, where a soft label needs {needed}.")
