"""Turns groups into a batch. The trainer's own collator pads the sequences, and `Targets` says what they teach."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from curri_plugins.base.text import Row
from curri_plugins.sampling.groups import Group, Response

# The key of `Targets` in a batch that has our loss. They hold no tensor, since DeepSpeed would cast it to 16 bits.
TARGETS = "curri_targets"

# The trainer's row, and the group that stands in for it.
Example = tuple[Row, Group]


@dataclass(frozen=True)
class Target:
    """One group of a batch.

    Attributes:
        sequences: The index of each response in the batch.
        rewards: The reward of each response.
        comparisons: The pairs of sequences that TRL's metrics take for chosen and rejected.
        weight: The weight of the group's loss.
        has_scores: False if the rewards only give the order.
    """

    sequences: Sequence[int]
    rewards: Sequence[float]
    comparisons: Sequence[tuple[int, int]]
    weight: float = 1.0
    has_scores: bool = True

    @property
    def best(self) -> set[int]:
        """The sequences that an SFT term trains on."""
        return {better for better, _ in self.comparisons} - {worse for _, worse in self.comparisons}

    @property
    def winners(self) -> set[int]:
        """The sequences with the highest reward, unless all tie. With a label below 0.5, that is the rejected one."""
        highest = max(self.rewards)
        winners = {each for each, reward in zip(self.sequences, self.rewards, strict=True) if reward == highest}
        return winners if len(winners) < len(self.sequences) else set()


@dataclass(frozen=True)
class Targets:
    """The groups of a batch.

    Attributes:
        groups: The groups.
        lengths: The tokens of each sequence, after truncation.
        completion_lengths: The tokens of each sequence's completion.
        is_paired: Whether the batch is laid out as TRL's are: all the chosen sequences, then all the rejected ones.
    """

    groups: Sequence[Target]
    lengths: Sequence[int]
    completion_lengths: Sequence[int]
    is_paired: bool

    @classmethod
    def of_hard_pairs(cls, batch: Mapping[str, Tensor]) -> Self:
        """Return the targets of a batch that TRL has collated."""
        count = len(batch["input_ids"]) // 2
        pairs = [Target([row, row + count], [math.inf, 0.0], [(row, row + count)]) for row in range(count)]
        return cls(pairs, *_lengths(batch), is_paired=True)


@dataclass(frozen=True)
class GroupCollator:
    """Collates groups with the trainer's collator. Pairs use TRL's own loss unless `labels_pairs` is set."""

    collate: Callable[..., Any]
    labels_pairs: bool

    def __call__(self, examples: Sequence[Example]) -> Any:
        groups = [group for _, group in examples]
        is_paired = groups[0].is_pair
        if is_paired:
            batch = self.collate([_as_pair(row, group, *group.responses) for row, group in examples])
            if not self.labels_pairs:
                return batch
            targets = [_pair_target(group, number, number + len(groups)) for number, group in enumerate(groups)]
        else:
            # The collator knows only pairs. Each response is given to it as both sides, and one side is kept.
            rows = [_as_pair(row, group, each, each) for row, group in examples for each in group.responses]
            batch = {name: _first_half(value, len(rows)) for name, value in self.collate(rows).items()}
            starts = itertools.accumulate((len(group.responses) for group in groups), initial=0)
            targets = [_group_target(group, start) for group, start in zip(groups, starts, strict=False)]
        return {**batch, TARGETS: Targets(targets, *_lengths(batch), is_paired)}


def _as_pair(row: Row, group: Group, chosen: Response, rejected: Response) -> dict[str, Any]:
    tokens = {"prompt_ids": group.prompt_ids, "chosen_ids": chosen.token_ids, "rejected_ids": rejected.token_ids}
    return {**row, **{name: list(ids) for name, ids in tokens.items()}}


def _group_target(group: Group, start: int) -> Target:
    rewards = dict(enumerate(group.rewards, start))
    comparisons = [(i, j) for i, j in itertools.permutations(rewards, 2) if rewards[i] > rewards[j]]
    return Target(list(rewards), group.rewards, comparisons, group.weight, group.has_scores)


def _pair_target(pair: Group, chosen: int, rejected: int) -> Target:
    """Return a pair with the label p as a group of two, whose rewards differ by log(p / (1 − p))."""
    assert pair.label is not None
    lead = math.log(pair.label / (1 - pair.label)) if 0 < pair.label < 1 else math.copysign(math.inf, pair.label - 0.5)
    return Target([chosen, rejected], [lead, 0.0], [(chosen, rejected)], pair.weight)


def _lengths(batch: Mapping[str, Tensor]) -> tuple[list[int], list[int]]:
    return batch["attention_mask"].sum(1).tolist(), batch["completion_mask"][:, 1:].sum(1).tolist()


def _first_half(value: Any, pairs: int) -> Any:
    return value[:pairs].clone() if isinstance(value, Tensor) and value.dim() else value
