"""From groups to a batch: the trainer's own collator pads the sequences, and `Targets` says what they are to learn."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from curri_plugins.base.text import Row
from curri_plugins.sampling.groups import Group, Response

TARGETS = "curri_targets"
"""In a batch that has a loss of ours. It holds no tensor, since DeepSpeed would cast a float one to 16 bits."""

Example = tuple[Row, Group]
"""A group, and the trainer's row that it stands in for."""


@dataclass(frozen=True)
class Target:
    """One group of a batch."""

    sequences: Sequence[int]
    """The index of each response in the batch."""
    rewards: Sequence[float]
    comparisons: Sequence[tuple[int, int]]
    """The sequences that TRL's metrics take for chosen and rejected."""
    weight: float = 1.0
    has_scores: bool = True

    @property
    def best(self) -> set[int]:
        """The sequences that an SFT term trains on."""
        return {better for better, _ in self.comparisons} - {worse for _, worse in self.comparisons}


@dataclass(frozen=True)
class Targets:
    groups: Sequence[Target]
    lengths: Sequence[int]
    """Of each sequence, after truncation."""
    completion_lengths: Sequence[int]
    is_paired: bool
    """Whether the batch is laid out as TRL's are: all the chosen sequences, then all the rejected ones."""

    @classmethod
    def of_hard_pairs(cls, batch: Mapping[str, Tensor]) -> Self:
        """For a batch that TRL has laid out."""
        count = len(batch["input_ids"]) // 2
        pairs = [Target([n, n + count], [math.inf, 0.0], [(n, n + count)]) for n in range(count)]
        return cls(pairs, *_lengths(batch), is_paired=True)


@dataclass(frozen=True)
class GroupCollator:
    collate: Callable[..., Any]
    labels_pairs: bool
    """If not, pairs get no `Targets`, and so keep TRL's loss."""
    pairs_inwards: bool = False

    def __call__(self, examples: Sequence[Example]) -> Any:
        groups = [group for _, group in examples]
        if is_paired := groups[0].is_pair:
            batch = self.collate([_as_pair(row, group, *group.responses) for row, group in examples])
            if not self.labels_pairs:
                return batch
            targets = [_of_pair(group, number, number + len(groups)) for number, group in enumerate(groups)]
        else:
            # The collator knows only pairs. Each response is given to it as both sides, and one is kept.
            rows = [_as_pair(row, group, each, each) for row, group in examples for each in group.responses]
            batch = {name: _first_half(value, len(rows)) for name, value in self.collate(rows).items()}
            starts = itertools.accumulate((len(group.responses) for group in groups), initial=0)
            targets = [self._of_group(group, start) for group, start in zip(groups, starts, strict=False)]
        return {**batch, TARGETS: Targets(targets, *_lengths(batch), is_paired)}

    def _of_group(self, group: Group, start: int) -> Target:
        rewards = dict(enumerate(group.rewards, start))
        sequences = list(rewards)
        if self.pairs_inwards:  # The best with the worst, and so on. A middle one goes with the worst again.
            worse = [*sequences[::-1][: len(sequences) // 2], *(sequences[-1:] if len(sequences) % 2 else [])]
            comparisons = list(zip(sequences, worse, strict=False))
        else:
            comparisons = [(i, j) for i, j in itertools.permutations(sequences, 2) if rewards[i] > rewards[j]]
        return Target(sequences, group.rewards, comparisons, group.weight, group.has_scores)


def _as_pair(row: Row, group: Group, chosen: Response, rejected: Response) -> dict[str, Any]:
    tokens = {"prompt_ids": group.prompt_ids, "chosen_ids": chosen.token_ids, "rejected_ids": rejected.token_ids}
    return {**row, **{name: list(ids) for name, ids in tokens.items()}}


def _of_pair(pair: Group, chosen: int, rejected: int) -> Target:
    """A label p is a lead in reward of log(p / (1 − p))."""
    assert pair.label is not None
    lead = math.log(pair.label / (1 - pair.label)) if 0 < pair.label < 1 else math.copysign(math.inf, pair.label - 0.5)
    return Target([chosen, rejected], [lead, 0.0], [(chosen, rejected)], pair.weight)


def _lengths(batch: Mapping[str, Tensor]) -> tuple[list[int], list[int]]:
    return batch["attention_mask"].sum(1).tolist(), batch["completion_mask"][:, 1:].sum(1).tolist()


def _first_half(value: Any, pairs: int) -> Any:
    return value[:pairs].clone() if isinstance(value, Tensor) and value.dim() else value
