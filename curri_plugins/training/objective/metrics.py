"""TRL's metrics, for a batch of groups. For pairs they are the same as its own."""

import math
from statistics import fmean
from typing import Any

import numpy as np
import torch

from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.training import compat
from curri_plugins.training.objective.micro_batches import Batch


def record(trainer: Any, batch: Batch, loss: Plugin) -> None:
    """Every process calls this, once all parts of the batch have been measured."""
    measured = batch.measured.cpu().double().numpy()
    is_broken = np.isfinite(measured).all() and not math.isfinite(sum(batch.losses)) and not batch.targets.is_paired
    ratios = _ratios(batch, measured, trainer.beta)
    own = [*ratios.values(), (sum(batch.targets.lengths), is_broken)]
    gathered = trainer.accelerator.gather(torch.tensor([own], dtype=torch.float32, device=trainer.accelerator.device))
    *totals, (tokens, broken) = gathered.sum(0).tolist()
    if broken:
        raise CurriError(f"The {loss} is NaN or infinite, though its inputs are finite. Try it with check_loss.")
    metrics = {name: total / count for name, (total, count) in zip(ratios, totals, strict=True) if count}
    compat.record_metrics(trainer, metrics, round(tokens))


def _ratios(batch: Batch, measured: np.ndarray, beta: float) -> dict[str, tuple[float, float]]:
    """Each metric as a sum and a count. A group counts once, and its comparisons share that."""
    targets, lengths = batch.targets, np.array(batch.targets.completion_lengths)
    log_probs, reference, entropy, mean_logits, is_top1 = measured.T
    compared = [target.comparisons for target in targets.groups if target.comparisons]
    chosen, rejected = np.array([pair for pairs in compared for pair in pairs], int).reshape(-1, 2).T
    shares = np.array([1 / len(pairs) for pairs in compared for _ in pairs])
    rewards = beta * (log_probs - reference)

    def per_group(values: np.ndarray) -> tuple[float, float]:
        return float(shares @ values), len(compared)

    def per_token(values: np.ndarray, sequences: np.ndarray) -> tuple[float, float]:
        return float(shares @ values[sequences]), float(shares @ lengths[sequences])

    ratios: dict[str, tuple[float, float]] = {
        "aux_loss": (float(sum(batch.aux_losses)), len(batch.aux_losses)),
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
    return ratios if targets.is_paired else ratios | {"curri/group_size": (len(lengths), len(targets.groups))}


def of_each_group(batch: Batch) -> list[tuple[float, float | None]]:
    """Its loss and its margin."""
    assert batch.implicit_rewards is not None
    implicit = batch.implicit_rewards.tolist()
    margins = ([implicit[i] - implicit[j] for i, j in target.comparisons] for target in batch.targets.groups)
    return [(batch.group_losses[number].item(), fmean(some) if some else None) for number, some in enumerate(margins)]
