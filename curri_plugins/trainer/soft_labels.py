"""Soft labels, through TRL's own losses.

With h the DPO logit and L(h) = −log σ(h), the soft loss p · L(h) + (1 − p) · L(−h) equals L(h) + (1 − p) · h.
TRL's `robust` loss with smoothing ε equals L(h) − ε / (1 − 2ε) · h. One `robust` term would need an infinite ε at
p = 1/2, so we take 4 · robust − 3 · sigmoid, with ε = −(1 − p) / (2 + 2p). That is exact for every p from 0 to 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from curri_plugins.errors import CurriError


def check_supported(args: Any, setting: str, remedy: str) -> None:
    if [kind for kind in args.loss_type if kind != "sft"] != ["sigmoid"]:
        raise CurriError(f"{setting} is defined for loss_type='sigmoid', not {args.loss_type}. Use that, or {remedy}.")
    if getattr(args, "use_liger_kernel", False):
        raise CurriError(f"{setting} cannot reach Liger's loss. Set use_liger_kernel=False, or {remedy}.")


class _WatchedList(list[str]):
    was_read = False

    def __iter__(self) -> Iterator[str]:
        self.was_read = True
        return super().__iter__()


@contextmanager
def applied(trainer: Any, labels: Tensor) -> Iterator[None]:
    """While in effect, the trainer's loss is the soft one for this batch."""
    stock = trainer.loss_types, trainer.loss_weights, trainer.label_smoothing
    weight = stock[1][stock[0].index("sigmoid")]
    trainer.loss_types = loss_types = _WatchedList([*stock[0], "robust"])
    trainer.loss_weights = [
        *(-3 * w if kind == "sigmoid" else w for kind, w in zip(*stock[:2], strict=True)),
        4 * weight,
    ]
    trainer.label_smoothing = -(1 - labels) / (2 + 2 * labels)
    try:
        yield
    finally:
        trainer.loss_types, trainer.loss_weights, trainer.label_smoothing = stock
    if not loss_types.was_read:
        raise CurriError(
            f"{type(trainer).__name__} computes a loss of its own, out of soft labels' reach. Use labels='sampled'."
        )
