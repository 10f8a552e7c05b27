"""Packing the forward passes of DPO's loss, for those models on which that is shown to change nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from curri_plugins.base import ranks
from curri_plugins.base.errors import warn
from curri_plugins.models.attention import route
from curri_plugins.models.attention.hooks import Packer
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import adapters
from curri_plugins.training import compat
from curri_plugins.training.objective.their_loss import TheirLoss

_TOKENS = {"input_ids", "attention_mask", "completion_mask"}
_TOKENS_CHECKED = 16


def has_dropout(trainer: Any, model: Any) -> bool:
    config = route.text_config(model)
    layers = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    settings = any(getattr(config, name, 0) for name in ("attention_dropout", "router_jitter_noise"))
    return layers or settings or trainer.args.neftune_noise_alpha is not None


def _excerpt(inputs: dict[str, Any]) -> dict[str, Any]:
    """Two sequences that share a prompt, in a batch of pairs or of groups, and another; around their prompts' ends."""
    if inputs.keys() - compat.REFERENCE_COLUMNS != _TOKENS:
        return inputs
    count, width = inputs["input_ids"].shape
    rows = sorted({0, min(1, count - 1), count // 2})
    starts = (inputs["completion_mask"][rows].argmax(1, keepdim=True) - _TOKENS_CHECKED // 2).clamp(min=0)
    columns = starts + torch.arange(min(_TOKENS_CHECKED, width), device=starts.device)
    return {name: pad(inputs[name][rows], (0, width)).gather(1, columns) for name in _TOKENS}


class Packing:
    def __init__(self, trainer: Any, their_loss: TheirLoss) -> None:
        self._trainer, self._their_loss = trainer, their_loss
        self._packers: list[Packer] | None = None
        self._reported: set[str] = set()

    @property
    def is_possible(self) -> bool:
        """For the policy, as far as is known yet."""
        model = compat.unwrap(self._trainer.model)
        return self._packers is None or any(packer.outer is model for packer in self._packers)

    @contextmanager
    def applied(self, model: Any, inputs: dict[str, Any]) -> Iterator[None]:
        """Pack the passes over `inputs`. `model` is the policy as the loss is handed it."""
        if self._packers is None:
            callables = [each for each in (model, self._trainer.ref_model) if each is not None]
            found = [self._verified(compat.unwrap(called), called, inputs) for called in callables]
            self._packers = [packer for packer in found if packer]
        with ExitStack() as stack:
            for packer in self._packers:
                stack.enter_context(packer.packing(self._wanted_logits(inputs)))
            yield
        for reason in {packer.passed_over for packer in self._packers if packer.passed_over} - self._reported:
            self._reported.add(reason)
            warn(f"PackingCallback leaves batches to the stock path where {reason}.")

    def close(self) -> None:
        for packer in self._packers or ():
            packer.close()

    def forget_models(self) -> None:
        """Check and pack the trainer's models afresh at the next batch."""
        self.close()
        self._packers = None

    def _wanted_logits(self, inputs: dict[str, Any]) -> Tensor | None:
        if not self._their_loss.takes_shortcuts or "completion_mask" not in inputs:
            return None
        return pad(inputs["completion_mask"][:, 1:], (0, 1)).bool()

    def _verified(self, outer: Any, called: Any, inputs: dict[str, Any]) -> Packer | None:
        packer = Packer(
            outer, outer.get_base_model() if adapters.is_peft(outer) else outer, self._trainer.args.torch_compile
        )
        reason = route.obstacle(packer.model)
        if reason is None and has_dropout(self._trainer, outer):
            reason = "with dropout or other noise, a shared prompt would get one draw where the stock path makes two"
        if reason is None:
            reason = next(filter(None, ranks.gather(self._disagreement(packer, called, inputs))), None)
        if reason is not None:
            packer.close()
            ranks.warn(f"PackingCallback takes the stock path for {type(packer.model).__name__}: {reason}.")
        return None if reason else packer

    def _disagreement(self, packer: Packer, called: Any, inputs: dict[str, Any]) -> str | None:
        """Run a little of the first batch both ways, as the installed TRL would call the model."""
        is_fused, inputs = compat.has_fused_head(), _excerpt(inputs)
        arguments = compat.model_arguments(inputs, is_fused)
        answered = inputs.get("completion_mask", inputs["attention_mask"]).bool()

        def run() -> Tensor:
            outputs = called(**arguments)
            values = outputs.log_probs if is_fused else outputs.logits[:, :-1]
            return values[:, 1 - answered.shape[1] :][answered[:, 1:].to(values.device)]

        with ExitStack() as stack:
            for context in (torch.no_grad(), global_generators_seeded(0), torch.compiler.set_stance("force_eager")):
                stack.enter_context(context)
            passes = stack.enter_context(route.first_attention_inputs(packer.model))
            expected = run()
            try:
                with packer.packing(self._wanted_logits(inputs)):
                    found = run()
            except torch.OutOfMemoryError:
                raise
            except route.FAILURES as error:
                return f"it cannot be run packed ({type(error).__name__}: {error})"
        if packer.latest is not None and not packer.was_routed:
            return "its attention has been replaced, and does not go through the attention interface of transformers"
        if passes and packer.latest is not None:
            real = inputs["attention_mask"].bool()
            indices = packer.latest[real]
            plain, packed = [v[real.to(v.device)] for v in passes[0]], [v[0, indices.to(v.device)] for v in passes[-1]]
            if not route.are_close(packed, plain):
                return "packed, it gave other values on the first batch: its tokens lose their positions"
        is_low_precision = self._trainer.args.bf16 or self._trainer.args.fp16 or packer.model.dtype.itemsize < 4
        return (
            None
            if route.agree(found, expected, is_low_precision)
            else "packed, it gave other values on the first batch"
        )
