"""A batch of groups in parts that each fit in memory. Their gradients add up to the whole batch's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.training.batches.collating import TARGETS, Targets

MEASURES = ("log_probs", "reference_log_probs", "entropy", "mean_logits", "is_top1")


@dataclass
class Batch:
    inputs: Mapping[str, Any]
    targets: Targets
    part_count: int = 1
    reports: bool = True
    """Whether its metrics are recorded along with its last loss."""
    measured: Tensor = field(init=False)
    """(sequences, `MEASURES`): the sums over each completion, filled in part by part, without gradients."""
    losses: list[Tensor] = field(default_factory=list)
    aux_losses: list[Tensor] = field(default_factory=list)
    group_losses: dict[int, Tensor] = field(default_factory=dict)
    """By the group's place in the batch."""
    implicit_rewards: Tensor | None = None
    """(sequences,), once the last part has been measured."""

    def __post_init__(self) -> None:
        self.measured = torch.zeros(len(self.targets.lengths), len(MEASURES))

    @classmethod
    def of(cls, inputs: Mapping[str, Any], reports: bool = True) -> "Batch":
        return cls({name: value for name, value in inputs.items() if name != TARGETS}, inputs[TARGETS], 1, reports)

    def whole(self) -> "MicroBatch":
        return MicroBatch(self, list(range(len(self.targets.lengths))))


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    sequences: Sequence[int]
    """None at all if it only keeps this process in step with the others."""
    is_last: bool = True
    is_needed_early: bool = False
    """Whether an earlier part, on any process, holds the rest of one of its groups."""

    @property
    def inputs(self) -> dict[str, Any]:
        """With itself as the targets."""
        inputs, count = dict(self.batch.inputs), len(self.batch.targets.lengths)
        if len(self.sequences) < count:
            rows, mask = list(self.sequences) or [0], inputs["attention_mask"]
            width = int(mask[rows].any(0).nonzero().max()) + 1
            for name, value in inputs.items():
                if isinstance(value, Tensor) and value.shape[:1] == (count,):
                    inputs[name] = value[rows][:, :width] if value.shape[:2] == mask.shape else value[rows]
        return inputs | {TARGETS: self}


def count_tokens(targets: Targets, groups: Sequence[Sequence[int]], is_packed: bool) -> int:
    """How many go through the model for these sequences, by group. Packed, a group's prompt counts once."""
    lengths, completions = targets.lengths, targets.completion_lengths
    if not is_packed:
        return sum(map(len, groups)) * max(lengths[each] for group in groups for each in group)
    return sum(max(lengths[n] - completions[n] for n in group) + sum(completions[n] for n in group) for group in groups)


def split(batch: Batch, max_tokens: float, is_packed: bool) -> list[MicroBatch]:
    """Into whole groups where those fit. Every process calls this, and gets equally many parts."""
    targets, parts = batch.targets, list[list[list[int]]]()
    straddles: list[bool] = []
    for target in targets.groups:
        pieces: list[list[int]] = [[]]
        for sequence in target.sequences:
            if pieces[-1] and count_tokens(targets, [[*pieces[-1], sequence]], is_packed) > max_tokens:
                pieces.append([])
            pieces[-1].append(sequence)
        for number, piece in enumerate(pieces):
            if number or not parts or count_tokens(targets, [*parts[-1], piece], is_packed) > max_tokens:
                parts.append([])
                straddles.append(number > 0)
            parts[-1].append(piece)
    everyones = ranks.gather(straddles)
    batch.part_count = count = max(map(len, everyones))
    sequences = [[each for piece in part for each in piece] for part in parts] + [[]] * (count - len(parts))
    return [
        MicroBatch(batch, some, number == count - 1, any(any(flags[number : number + 1]) for flags in everyones))
        for number, some in enumerate(sequences)
    ]
