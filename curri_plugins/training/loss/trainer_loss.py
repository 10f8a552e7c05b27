"""Inspects the trainer's own loss, and applies soft labels in a subclass that overrides that loss.

TRL's code is known. A subclass's may do anything at any step, so nothing is assumed of it. A rewritten copy of
`DPOTrainer`, such as Unsloth's, claims to compute the same as TRL, and is tried on a made-up batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.training import compat
from curri_plugins.training.loss.collating import Targets

Inputs = dict[str, Any]

_LOSS_METHODS = ("compute_loss", compat.LOSS_METHOD, "compute_ref_log_probs")
# The made-up batch: the tokens of its prompts, and of its four sequences.
_PROMPT_LENGTH = 2
_LENGTHS = (7, 4, 5, 6)
# The implicit rewards of the made-up responses. At the start of a run all would be 0, which hides most differences.
_IMPLICIT_REWARDS = (-2.0, 3.0, 1.0, -1.0)
# The relative error between TRL's term and ours. TRL may round log-probabilities to 16 bits, where we do not.
_ROUNDING = 0.02


class TrainerLoss:
    """Finds out what the trainer's loss computes. Build it before the trainer's methods are wrapped.

    Attributes:
        is_extended: Whether a subclass or a patch has changed any method of the loss.
        can_be_replaced: Whether `_compute_loss` is `DPOTrainer`'s own, so that ours can take its place.
        allows_shortcuts: Whether the loss reads only the logits of labelled positions, and of the reference only
            what can be cached.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        is_dpo = all(hasattr(trainer, method) for method in _LOSS_METHODS)
        changed = [method for method in _LOSS_METHODS if compat.overrides(trainer, method) or method in vars(trainer)]
        self.is_extended = not is_dpo or bool(changed)
        self.can_be_replaced = compat.LOSS_METHOD not in changed
        self._is_untried = is_dpo and not all(compat.is_trls(trainer, method) for method in _LOSS_METHODS)
        self.allows_shortcuts = not (self.is_extended or self._is_untried)
        self._equals_ours: bool | None = None if self._is_untried else True

    def try_shortcuts(self, model: Any) -> None:
        """Find out, once, whether a rewritten copy of `DPOTrainer` allows the shortcuts."""
        if self._is_untried and not self.is_extended:
            with self._unnoticed():
                self.allows_shortcuts = all(ranks.gather(self._shortcuts_change_nothing(model)))
        self._is_untried = False

    def equals_ours(self, model: Any, our_loss: Callable[[Inputs, Targets], Tensor]) -> bool:
        """Return whether the loss of `DPOTrainer`, beneath any subclass, is what `our_loss` gives for hard labels."""
        if self._equals_ours is None:
            with self._unnoticed():
                self._equals_ours = all(ranks.gather(self._compare(model, our_loss)))
        return self._equals_ours

    def _shortcuts_change_nothing(self, model: Any) -> bool:
        trainer = self._trainer
        inputs = _made_up_pairs(trainer.args.device)
        with compat.replaced(trainer, precompute_ref_logps=False):
            expected = _seeded(type(trainer).compute_loss, trainer, model, inputs)
            cached = with_reference_values(inputs, compat.reference_log_probs(trainer, inputs))
        is_unlabelled = ~pad(inputs["completion_mask"][:, 1:], (0, 1)).bool()

        def spoil_unlabelled(module: Any, args: Any, logits: Tensor) -> Tensor:
            if logits.shape[:2] != is_unlabelled.shape:
                return logits
            return logits.where(~is_unlabelled[..., None].to(logits.device), 10 * torch.randn_like(logits))

        head = compat.unwrap(trainer.model).get_output_embeddings()
        with compat.replaced(trainer, precompute_ref_logps=True), head.register_forward_hook(spoil_unlabelled):
            return self._are_close(_seeded(type(trainer).compute_loss, trainer, model, cached), expected)

    def _compare(self, model: Any, our_loss: Callable[[Inputs, Targets], Tensor]) -> bool:
        trainer = self._trainer
        inputs = _made_up_pairs(trainer.args.device)
        values = compat.reference_log_probs(trainer, inputs)
        inputs = with_reference_values(inputs, values - values.new_tensor(_IMPLICIT_REWARDS) / trainer.args.beta)
        stock = getattr(compat.dpo_class(trainer), compat.LOSS_METHOD)
        with compat.replaced(trainer, precompute_ref_logps=True):
            found = _seeded(stock, trainer, model, inputs, False)
            expected = _seeded(our_loss, inputs, Targets.of_hard_pairs(inputs))
        return self._are_close(found, expected)

    def _are_close(self, found: Tensor, expected: Tensor) -> bool:
        args = self._trainer.args
        is_low_precision = args.bf16 or args.fp16 or compat.unwrap(self._trainer.model).dtype.itemsize < 4
        nats = 0.1 if is_low_precision else 1e-4  # TRL may round log-probabilities to 16 bits, where we do not.
        return math.isclose(found.item(), expected.item(), rel_tol=1e-4, abs_tol=nats * args.beta)

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        """Run passes that leave no gradient, no metric and no change in the random state."""
        with torch.no_grad(), global_generators_seeded(0), compat.metrics_set_aside(self._trainer):
            yield


@contextmanager
def without_sigmoid_term(trainer: Any) -> Iterator[Tensor]:
    """Set the sigmoid term's loss weight to a zero tensor. The loss's gradient with respect to it is that term."""
    weight = torch.zeros((), requires_grad=True)
    weights = list(trainer.loss_weights)
    weights[trainer.loss_types.index("sigmoid")] = weight
    with compat.replaced(trainer, loss_weights=weights):
        yield weight


def factor_of_sigmoid_term(trainer: Any, loss: Tensor, weight: Tensor, expected: Tensor, outputs: Tensor) -> float:
    """Return what a subclass's `loss` multiplies the sigmoid term by. Raise unless that term is TRL's, `expected`.

    The term's value gives the factor, and its gradient by the model's `outputs` must then agree.
    """
    (term,) = torch.autograd.grad(loss, weight, create_graph=True, allow_unused=True)
    if term is not None and term.requires_grad and (factor := (term / expected).item()):
        theirs, curvature = torch.autograd.grad(term, (outputs, weight), retain_graph=True, materialize_grads=True)
        (ours,) = torch.autograd.grad(factor * expected, outputs, retain_graph=True)
        difference = (theirs - ours)[ours != 0]  # TRL also sums the unlabelled positions, which hold 0.
        if not curvature and difference.float().norm() <= _ROUNDING * ours.float().norm():
            return 1.0 if math.isclose(factor, 1, rel_tol=_ROUNDING) else factor
    raise out_of_reach(trainer, "labels='sampled'")


def hard_pair(implicit_rewards: Tensor, rewards: Tensor) -> Tensor:
    """Return TRL's sigmoid loss of one pair."""
    return -logsigmoid(implicit_rewards[0] - implicit_rewards[1])


def out_of_reach(trainer: Any, remedy: str) -> CurriError:
    name = type(trainer).__name__
    return CurriError(f"{name} computes its own loss, which soft labels and groups cannot change. Use {remedy}.")


def with_reference_values(inputs: Inputs, log_probs: Tensor) -> Inputs:
    """Add the reference's values to a batch, as TRL's precomputed columns."""
    return {**inputs, **dict(zip(compat.REFERENCE_COLUMNS, log_probs.tensor_split(2), strict=True))}


def _made_up_pairs(device: torch.device) -> Inputs:
    rows = torch.arange(len(_LENGTHS))[:, None]
    columns = torch.arange(max(_LENGTHS))
    is_token = columns < torch.tensor(_LENGTHS)[:, None]
    is_completion = columns >= _PROMPT_LENGTH
    tokens = 7 + (columns + torch.where(is_completion, 2 * rows, rows % 2)) % 8
    inputs = {"input_ids": tokens, "attention_mask": is_token, "completion_mask": is_token & is_completion}
    return {name: value.long().to(device) for name, value in inputs.items()}


def _seeded(loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call `loss` with the same dropout each time."""
    with global_generators_seeded(0):
        return loss(*arguments)
