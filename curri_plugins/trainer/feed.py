"""Putting our order, and our rows, into the data loader that the trainer has built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from curri_plugins.curriculum.schedule import Schedule
from curri_plugins.errors import CurriError
from curri_plugins.online.pairs import SampledPair
from curri_plugins.online.picking import PairSettings
from curri_plugins.trainer.timeline import Timeline

LABEL = "curri_label"
WEIGHT = "curri_weight"

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("generator", "prefetch_factor", "persistent_workers"),
)


def check_can_order(loader: Any, args: Any) -> None:
    strategy = getattr(args, "train_sampling_strategy", "random")
    if strategy != "random":
        is_kto = "KTO" in type(args).__name__
        raise CurriError(
            f"train_sampling_strategy={strategy!r} conflicts with our order of the rows. Set it to 'random'"
            + (
                ", which KTO allows only with loss_type='apo_zero_unpaired': its KL term needs a fixed order." * is_kto
                or "."
            )
        )
    if not getattr(args, "dataloader_in_order", True):
        raise CurriError("dataloader_in_order=False would undo our order of the rows. Set it to True.")
    if args.accelerator_config.dispatch_batches or not args.accelerator_config.even_batches:
        raise CurriError(
            "Our order of the rows needs accelerator_config's dispatch_batches=False and even_batches=True."
        )
    batches = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", getattr(loader, "batch_sampler", None))
    if not hasattr(loader, "set_sampler") or type(batches) is not torch.utils.data.BatchSampler:
        raise CurriError(
            "The trainer's data loader makes its own batches, so it cannot take our order of the rows. "
            "Remove the custom batch sampler or get_train_dataloader."
        )


def order_epoch(loader: Any, schedule: Schedule, timeline: Timeline, step: int) -> None:
    """Give the loader the global order of the epoch that holds `step`. Accelerate deals it to the ranks."""
    steps = timeline.span(step)
    filled = -(-timeline.step_sizes(steps) // timeline.multiple_of) * timeline.multiple_of
    # Steps outside the schedule are skipped on resume, or lie past the end, but the loader still counts them.
    parts = [
        schedule.rows_at(number, timeline.multiple_of) if number in schedule.steps else np.zeros(size, dtype=np.int64)
        for number, size in zip(steps, filled, strict=True)
    ]
    loader.set_sampler(np.concatenate(parts).tolist())


def serve(loader: Any, rows: Any, collate: Callable[..., Any]) -> None:
    """Make `loader` yield `rows`. It gets a new inner loader, so that no persistent worker goes on with the old."""
    inner = loader.base_dataloader
    options = {name: getattr(inner, name) for name in _LOADER_OPTIONS}
    loader.base_dataloader = type(inner)(rows, batch_sampler=inner.batch_sampler, collate_fn=collate, **options)


@dataclass
class PairRows(Sequence[dict[str, Any]]):
    """The trainer's rows with a round's tokens in them, numbered as the pairs are."""

    dataset: Dataset
    pairs: Sequence[SampledPair]
    settings: PairSettings | None = None
    """Says whether labels and weights go along."""

    def __len__(self) -> int:
        return len(self.dataset)  # Accelerate works out an epoch's tail from this.

    def __getitem__(self, number: Any) -> Any:
        pair = self.pairs[number]
        tokens = {
            "prompt_ids": pair.prompt_ids,
            "chosen_ids": pair.chosen.token_ids,
            "rejected_ids": pair.rejected.token_ids,
        }
        row = {**self.dataset[pair.row], **tokens}
        if self.settings and self.settings.weighs_loss:
            return row | {LABEL: pair.label, WEIGHT: pair.weight}
        return row | {LABEL: pair.label} if self.settings and self.settings.labels == "soft" else row


@dataclass
class LabelledRows(Sequence[dict[str, Any]]):
    dataset: Dataset
    labels: Sequence[float]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, number: Any) -> Any:
        return {**self.dataset[number], LABEL: self.labels[number]}


@dataclass
class KeepingLabels:
    """The user's collator, with the labels and weights carried past it."""

    collate: Callable[..., Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        carried = {name: [row.pop(name) for row in rows] for name in (LABEL, WEIGHT) if name in rows[0]}
        batch = self.collate(rows)
        batch.update({name: to_bits(values) for name, values in carried.items()})
        return batch


def to_bits(values: Sequence[float]) -> torch.Tensor:
    """In a batch, numbers travel as integers, since DeepSpeed casts every float input to 16 bits."""
    return torch.tensor(values, dtype=torch.float32).view(torch.int32)


def from_bits(bits: torch.Tensor) -> torch.Tensor:
    return bits.view(torch.float32)
