"""Soft labels for a subclass that has its own version of TRL's loss, which we must not replace."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from curri_plugins.base.errors import CurriError
from curri_plugins.training import compat

_ROUNDING = 0.02
"""TRL may round log-probabilities to 16 bits, where we do not."""


@contextmanager
def without_sigmoid_term(trainer: Any) -> Iterator[Tensor]:
    """Its entry in `loss_weights` is a tensor of 0 meanwhile, so the loss's gradient by that tensor is the term."""
    weights = list(trainer.loss_weights)
    weights[trainer.loss_types.index("sigmoid")] = weight = torch.zeros((), requires_grad=True)
    with compat.replaced(trainer, loss_weights=weights):
        yield weight


def factor_of_sigmoid_term(trainer: Any, loss: Tensor, weight: Tensor, expected: Tensor, outputs: Tensor) -> float:
    """What `loss` multiplies the term by. Ours may take its place only if it is TRL's, which is `expected`.

    Its value gives the factor, and its gradient by the model's `outputs` must then agree.
    """
    (term,) = torch.autograd.grad(loss, weight, create_graph=True, allow_unused=True)
    if term is not None and term.requires_grad and (factor := (term / expected).item()):
        theirs, curvature = torch.autograd.grad(term, (outputs, weight), retain_graph=True, materialize_grads=True)
        (ours,) = torch.autograd.grad(factor * expected, outputs, retain_graph=True)
        difference = (theirs - ours)[ours != 0]  # TRL also sums the unlabelled positions, which hold 0.
        if not curvature and difference.float().norm() <= _ROUNDING * ours.float().norm():
            return 1.0 if math.isclose(factor, 1, rel_tol=_ROUNDING) else factor
    raise out_of_reach(type(trainer).__name__, "labels='sampled'")


def hard_pair(implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
    return -logsigmoid(implicit_rewards[0] - implicit_rewards[1])


def out_of_reach(owner: str, remedy: str) -> CurriError:
    return CurriError(f"{owner} computes a loss of its own, out of reach of soft labels and groups. Use {remedy}.")
