"""What we may assume of the trainer's own loss.

TRL's code is known. A subclass's may do anything at any step, so nothing is assumed of it. A rewritten copy of
`DPOTrainer`, such as Unsloth's, claims to compute the same as TRL, and is tried on a made-up batch.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.training import compat
from curri_plugins.training.batches.collating import Targets

Inputs = dict[str, Any]

_METHODS = ("compute_loss", compat.LOSS_METHOD, "compute_ref_log_probs")
_PROMPT, _LENGTHS = 2, (7, 4, 5, 6)
_LEADS = (-2.0, 3.0, 1.0, -1.0)
"""The implicit rewards of the made-up responses. At the start of a run all would be 0, which hides most differences."""


class TheirLoss:
    def __init__(self, trainer: Any) -> None:
        """Call it before the trainer's methods are wrapped."""
        self._trainer = trainer
        is_dpo = all(hasattr(trainer, method) for method in _METHODS)
        self.is_extended = not is_dpo or any(compat.overrides(trainer, m) or m in vars(trainer) for m in _METHODS)
        self._is_untried = is_dpo and not all(compat.is_trls(trainer, method) for method in _METHODS)
        self.takes_shortcuts = not (self.is_extended or self._is_untried)
        """Whether it reads only the logits of labelled positions, and of the reference only what can be cached."""
        self._is_plain: bool | None = None if self._is_untried else True

    def try_shortcuts(self, model: Any) -> None:
        if self._is_untried and not self.is_extended:
            with self._unnoticed():
                self.takes_shortcuts = all(ranks.gather(self._shortcuts_change_nothing(model)))
        self._is_untried = False

    def is_plain(self, model: Any, ours: Callable[[Inputs, Targets], Tensor]) -> bool:
        """Whether `DPOTrainer`'s loss, beneath any subclass, is what `ours` gives for hard labels."""
        if self._is_plain is None:
            with self._unnoticed():
                self._is_plain = all(ranks.gather(self._equals(model, ours)))
        return self._is_plain

    def _shortcuts_change_nothing(self, model: Any) -> bool:
        trainer, inputs = self._trainer, _made_up_pairs(self._trainer.args.device)
        with compat.replaced(trainer, precompute_ref_logps=False):
            expected = _seeded(type(trainer).compute_loss, trainer, model, inputs)
            cached = _with_reference(inputs, compat.reference_log_probs(trainer, inputs))
        unlabelled = ~torch.nn.functional.pad(inputs["completion_mask"][:, 1:], (0, 1)).bool()

        def spoil(module: Any, args: Any, logits: Tensor) -> Tensor:
            if logits.shape[:2] != unlabelled.shape:
                return logits
            return logits.where(~unlabelled[..., None].to(logits.device), 10 * torch.randn_like(logits))

        head = compat.unwrap(trainer.model).get_output_embeddings()
        with compat.replaced(trainer, precompute_ref_logps=True), head.register_forward_hook(spoil):
            return self._are_close(_seeded(type(trainer).compute_loss, trainer, model, cached), expected)

    def _equals(self, model: Any, ours: Callable[[Inputs, Targets], Tensor]) -> bool:
        trainer, inputs = self._trainer, _made_up_pairs(self._trainer.args.device)
        values = compat.reference_log_probs(trainer, inputs)
        inputs = _with_reference(inputs, values - values.new_tensor(_LEADS) / trainer.args.beta)
        targets = Targets.of_hard_pairs(inputs)
        theirs = getattr(compat.dpo_class(trainer), compat.LOSS_METHOD)
        with compat.replaced(trainer, precompute_ref_logps=True):
            return self._are_close(_seeded(theirs, trainer, model, inputs, False), _seeded(ours, inputs, targets))

    def _are_close(self, found: Tensor, expected: Tensor) -> bool:
        args, dtype = self._trainer.args, compat.unwrap(self._trainer.model).dtype
        # TRL may round log-probabilities to 16 bits, where we do not.
        nats = 0.1 if args.bf16 or args.fp16 or dtype.itemsize < 4 else 1e-4
        return math.isclose(found.item(), expected.item(), rel_tol=1e-4, abs_tol=nats * args.beta)

    @contextmanager
    def _unnoticed(self) -> Iterator[None]:
        with torch.no_grad(), global_generators_seeded(0), compat.metrics_set_aside(self._trainer):
            yield


def _made_up_pairs(device: torch.device) -> Inputs:
    columns, lengths = torch.arange(max(_LENGTHS)), torch.tensor(_LENGTHS)[:, None]
    rows = torch.arange(len(_LENGTHS))[:, None]
    is_real, is_answer = columns < lengths, columns >= _PROMPT
    tokens = 7 + (columns + torch.where(is_answer, 2 * rows, rows % 2)) % 8
    inputs = {"input_ids": tokens, "attention_mask": is_real, "completion_mask": is_real & is_answer}
    return {name: value.long().to(device) for name, value in inputs.items()}


def _with_reference(inputs: Inputs, log_probs: Tensor) -> Inputs:
    return inputs | dict(zip(compat.REFERENCE_COLUMNS, log_probs.chunk(2), strict=True))


def _seeded(loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """So that dropout is the same each time."""
    with global_generators_seeded(0):
        return loss(*arguments)
