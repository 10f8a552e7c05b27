"""Splits a batch of groups into parts that fit in memory, and records TRL's metrics once all parts have been run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.training import compat
from curri_plugins.training.loss.collating import TARGETS, Targets

# What is measured of each sequence, as a sum over its completion.
_MEASURES = ("log_probs", "reference_log_probs", "entropy", "mean_logits", "is_top1")


@dataclass
class Batch:
    """A batch of groups, and the results of the forward passes over its parts so far.

    Attributes:
        inputs: The model's inputs.
        targets: The groups.
        records_metrics: Whether the pass over the last part records the metrics.
        part_count: The number of parts.
        measured: The `_MEASURES` of each sequence, of shape (sequences, measures), without gradients.
        losses: The preference loss of each part.
        aux_losses: The router loss of each part.
        group_losses: The loss of each group, by its position in the batch.
        implicit_rewards: β · log(policy / reference) of each sequence, once the last part has been run.
    """

    inputs: Mapping[str, Any]
    targets: Targets
    records_metrics: bool = True
    part_count: int = 1
    measured: Tensor = field(init=False)
    losses: list[Tensor] = field(default_factory=list)
    aux_losses: list[Tensor] = field(default_factory=list)
    group_losses: dict[int, Tensor] = field(default_factory=dict)
    implicit_rewards: Tensor | None = None

    def __post_init__(self) -> None:
        self.measured = torch.zeros(len(self.targets.lengths), len(_MEASURES))

    @classmethod
    def of(cls, inputs: Mapping[str, Any], records_metrics: bool = True) -> "Batch":
        return cls(without_targets(inputs), inputs[TARGETS], records_metrics)

    def whole(self) -> "MicroBatch":
        return MicroBatch(self, list(range(len(self.targets.lengths))))

    def split(self, max_tokens: float, is_packed: bool) -> list["MicroBatch"]:
        """Split into whole groups where those fit. Every process calls this, and gets equally many parts."""
        parts: list[list[list[int]]] = []
        continues_group: list[bool] = []
        for target in self.targets.groups:
            for number, piece in enumerate(self._split_group(target.sequences, max_tokens, is_packed)):
                if number or not parts or self.count_tokens([*parts[-1], piece], is_packed) > max_tokens:
                    parts.append([])
                    continues_group.append(number > 0)
                parts[-1].append(piece)
        of_processes = ranks.gather(continues_group)
        self.part_count = max(map(len, of_processes))
        micro_batches = []
        for number in range(self.part_count):
            sequences = [each for piece in parts[number] for each in piece] if number < len(parts) else []
            is_needed_early = any(flags[number] for flags in of_processes if number < len(flags))
            micro_batches.append(MicroBatch(self, sequences, number == self.part_count - 1, is_needed_early))
        return micro_batches

    def count_tokens(self, groups: Sequence[Sequence[int]], is_packed: bool) -> int:
        """Return the tokens that go through the model for these groups of sequences. Packed, a prompt counts once."""
        lengths = self.targets.lengths
        completions = self.targets.completion_lengths
        if not is_packed:
            return sum(map(len, groups)) * max(lengths[each] for group in groups for each in group)
        prompts = sum(max(lengths[each] - completions[each] for each in group) for group in groups)
        return prompts + sum(completions[each] for group in groups for each in group)

    def record_metrics(self, trainer: Any, loss: Plugin) -> None:
        """Record TRL's metrics, which for pairs equal its own. Every process calls this, after the last part."""
        measured = self.measured.cpu().double().numpy()
        has_finite_inputs = np.isfinite(measured).all()
        is_broken = has_finite_inputs and not math.isfinite(sum(self.losses)) and not self.targets.is_paired
        ratios = self._metric_ratios(measured, trainer.beta)
        own = [*ratios.values(), (sum(self.targets.lengths), is_broken)]
        accelerator = trainer.accelerator
        gathered = accelerator.gather(torch.tensor([own], dtype=torch.float32, device=accelerator.device))
        *totals, (tokens, broken) = gathered.sum(0).tolist()
        if broken:
            raise CurriError(f"The {loss} is NaN or infinite, though its inputs are finite. Try it with check_loss.")
        metrics = {name: total / count for name, (total, count) in zip(ratios, totals, strict=True) if count}
        compat.record_metrics(trainer, metrics, round(tokens))

    def group_results(self) -> list[tuple[float, float | None]]:
        """Return each group's loss and mean margin. A tied group has no margin."""
        assert self.implicit_rewards is not None
        rewards = self.implicit_rewards.tolist()
        results = []
        for number, target in enumerate(self.targets.groups):
            margins = [rewards[better] - rewards[worse] for better, worse in target.comparisons]
            results.append((self.group_losses[number].item(), fmean(margins) if margins else None))
        return results

    def _split_group(self, sequences: Sequence[int], max_tokens: float, is_packed: bool) -> list[list[int]]:
        pieces: list[list[int]] = [[]]
        for sequence in sequences:
            if pieces[-1] and self.count_tokens([[*pieces[-1], sequence]], is_packed) > max_tokens:
                pieces.append([])
            pieces[-1].append(sequence)
        return pieces

    def _metric_ratios(self, measured: np.ndarray, beta: float) -> dict[str, tuple[float, float]]:
        """Return each metric as a sum and a count. A group counts once, and its comparisons share that."""
        lengths = np.array(self.targets.completion_lengths)
        log_probs, reference, entropy, mean_logits, is_top1 = measured.T
        compared = [target.comparisons for target in self.targets.groups if target.comparisons]
        chosen, rejected = np.array([pair for pairs in compared for pair in pairs], int).reshape(-1, 2).T
        shares = np.array([1 / len(pairs) for pairs in compared for _ in pairs])
        rewards = beta * (log_probs - reference)

        def per_group(values: np.ndarray) -> tuple[float, float]:
            return float(shares @ values), len(compared)

        def per_token(values: np.ndarray, sequences: np.ndarray) -> tuple[float, float]:
            return float(shares @ values[sequences]), float(shares @ lengths[sequences])

        ratios: dict[str, tuple[float, float]] = {
            "aux_loss": (float(sum(self.aux_losses)), len(self.aux_losses)),
            "entropy": (float(entropy.sum()), float(lengths.sum())),
            "logits/chosen": per_token(mean_logits, chosen),
            "logits/rejected": per_token(mean_logits, rejected),
            "mean_token_accuracy": per_token(is_top1, chosen),
            "rewards/chosen": per_group(rewards[chosen]),
            "rewards/rejected": per_group(rewards[rejected]),
            "rewards/accuracies": per_group(rewards[chosen] > rewards[rejected]),
            "rewards/margins": per_group(rewards[chosen] - rewards[rejected]),
            "logps/chosen": per_group(log_probs[chosen]),
            "logps/rejected": per_group(log_probs[rejected]),
        }
        if not self.targets.is_paired:
            ratios["curri/group_size"] = (len(lengths), len(self.targets.groups))
        return ratios


@dataclass(frozen=True)
class MicroBatch:
    """One part of a batch. The gradients of the parts add up to those of the whole batch.

    Attributes:
        batch: The whole batch.
        sequences: This part's sequences. It has none if it only keeps this process in step with the others.
        is_last: Whether it is the batch's last part.
        is_needed_early: Whether an earlier part, on any process, holds the rest of one of its groups.
    """

    batch: Batch
    sequences: Sequence[int]
    is_last: bool = True
    is_needed_early: bool = False

    @property
    def inputs(self) -> dict[str, Any]:
        """The model's inputs for this part. They carry the part itself through the trainer, under `TARGETS`."""
        inputs = dict(self.batch.inputs)
        count = len(self.batch.targets.lengths)
        if len(self.sequences) < count:
            rows = list(self.sequences) or [0]
            mask = inputs["attention_mask"]
            width = int(mask[rows].any(0).nonzero().max()) + 1
            for name, value in inputs.items():
                if isinstance(value, Tensor) and value.shape[:1] == (count,):
                    inputs[name] = value[rows][:, :width] if value.shape[:2] == mask.shape else value[rows]
        return inputs | {TARGETS: self}


def without_targets(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != TARGETS}
