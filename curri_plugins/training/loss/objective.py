"""Decides a batch's loss: TRL's own for pairs with hard labels, and ours for a batch that has `Targets`."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.sampling.scale import AUTO, RewardScale
from curri_plugins.training import compat
from curri_plugins.training.adapter import LossAndMargin
from curri_plugins.training.compat import Method
from curri_plugins.training.config import GroupConfig
from curri_plugins.training.features.packing import Packing, ReferenceCache
from curri_plugins.training.loss import trainer_loss
from curri_plugins.training.loss.collating import TARGETS, Targets
from curri_plugins.training.loss.forward import MicroBatchLoss, run_policy, token_outputs
from curri_plugins.training.loss.micro_batches import Batch, MicroBatch, without_targets

# By default, a batch of at most this many tokens is never split.
_MIN_MAX_TOKENS = 2048


class Objective:
    """Wraps `training_step` and `compute_loss` of a `DPOTrainer`. Each wrapper gets the stock method first.

    `training_step` splits a batch of groups into parts. `compute_loss` packs a part's passes, and calls the trainer's
    method with `_our_loss` in the place of `_compute_loss`, so that a subclass's own terms still count.

    Args:
        trainer: The trainer.
        reference_version: Returns a number for the weights that a moving reference has now.
    """

    def __init__(self, trainer: Any, reference_version: Callable[[], int]) -> None:
        self._trainer = trainer
        self._trainer_loss = trainer_loss.TrainerLoss(trainer)
        self.packing = Packing(trainer, self._trainer_loss)
        self.cache = ReferenceCache(trainer, self._trainer_loss, reference_version)
        self.packs = False
        self.has_dpop_penalty = False
        self.groups: GroupConfig | None = None
        self.scale = RewardScale()
        self._pair_loss = resolve("loss", "all_pairs", reward_scale=1)
        self._hard_pair_loss = resolve("loss", trainer_loss.hard_pair)
        self._tokens_that_fit = math.inf
        self._accumulated: list[Any] = []
        """The batches of groups whose gradients the optimizer has yet to use."""
        self._collectors: list[list[LossAndMargin]] = []

    def training_step(self, stock: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Train on a batch of groups part by part. If memory runs out, repeat the step in smaller parts."""
        targets = _targets(inputs)
        if not isinstance(targets, Targets) or targets.is_paired:
            return stock(model, inputs, *args, **kwargs)
        accelerator = self._trainer.accelerator
        ends_step = accelerator.sync_gradients

        def train(batch: Batch, syncs: bool) -> Tensor:
            losses = []
            for part in self._split(model, batch):
                accelerator.sync_gradients = syncs and part.is_last  # DeepSpeed steps when this is True.
                losses.append(stock(model, part.inputs, *args, **kwargs))
            return torch.stack(losses).sum()

        to_repeat: list[Any] = []
        while True:
            try:
                for earlier in to_repeat:
                    batch = Batch.of(earlier, records_metrics=False)
                    train(batch, syncs=False)
                batch = Batch.of(inputs, records_metrics=False)
                loss = train(batch, syncs=ends_step)
                self._record(batch)  # Only now is it certain that the batch is not repeated.
                self._accumulated = [] if ends_step else [*self._accumulated, inputs]
                return loss
            except torch.OutOfMemoryError as error:
                self._lower_max_tokens(batch, error)
            model.zero_grad()  # The backward pass may have got halfway.
            to_repeat = self._accumulated

    def compute_loss(self, stock: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return the loss of a batch, or of the part of one that `training_step` has put into `inputs`."""
        wants_outputs = bool(args[0] if args else kwargs.get("return_outputs"))
        targets = _targets(inputs)
        if isinstance(targets, Targets) and not (targets.is_paired or wants_outputs or torch.is_grad_enabled()):
            parts = self._split(model, Batch.of(inputs))  # An evaluation does not go through `training_step`.
            return sum(self.compute_loss(stock, model, part.inputs, *args, **kwargs) for part in parts)
        part = Batch.of(inputs).whole() if isinstance(targets, Targets) else targets
        # This is asked before anything is packed, since it may try the trainer's loss.
        if part is not None and not (self._equals_trainers_loss(model) or part.batch.targets.is_paired):
            raise trainer_loss.out_of_reach(self._trainer, "TRL's DPOTrainer")
        # `compute_metrics` may look at any logit, even one of the padding, so a call for outputs is not packed.
        with self._prepared(model, inputs, part, packs=not wants_outputs) as inputs:
            call_stock = functools.partial(stock, model, inputs, *args, **kwargs)
            if part is None:
                return self._call_with_trls_loss(call_stock, model, inputs)
            result = self._call_with_our_loss(call_stock, part, model, inputs)
        # Terms other than ours, such as a subclass's, are then the mean over the parts.
        return result if part.batch.part_count == 1 else result / part.batch.part_count

    @contextmanager
    def collect_row_results(self) -> Iterator[list[LossAndMargin]]:
        """Yield a list that gets the loss and the margin of each row that is trained on."""
        results: list[LossAndMargin] = []
        self._collectors.append(results)
        try:
            yield results
        finally:
            self._collectors.pop()

    @property
    def is_extended(self) -> bool:
        """Whether a subclass or a patch has changed the trainer's loss."""
        return self._trainer_loss.is_extended

    def close(self) -> None:
        self.packing.close()
        self._accumulated = []

    def _our_loss(
        self, part: MicroBatch, weights: Sequence[float], model: Any, inputs: Any, return_outputs: bool = False
    ) -> Any:
        """Run the policy and the reference on one part, and return its loss. `weights` are TRL's `loss_weights`."""
        trainer = self._trainer
        batch = part.batch
        outputs = run_policy(trainer, model, inputs)
        terms = MicroBatchLoss(trainer, part, inputs, outputs, self._reference_log_probs(inputs))
        plugin = self._loss_plugin(batch)
        scale = self.scale.value if plugin.traits.reward_scale == AUTO else 1.0
        preference = terms.preference(plugin, reward_scale=scale)
        batch.losses.append(preference.detach())
        loss = batch.part_count * sum(
            weight * (terms.sft() if kind == "sft" else preference)
            for kind, weight in zip(trainer.loss_types, weights, strict=True)
        )
        if self._is_penalised:
            loss = loss + batch.part_count * terms.dpop()
        if getattr(trainer, "aux_loss_enabled", False):
            batch.aux_losses.append(outputs.aux_loss.detach())
            loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss
        if part.is_last and batch.records_metrics:
            self._record(batch)
        if return_outputs and compat.has_fused_head():  # The fused head has made no logits.
            with torch.no_grad():
                outputs = model(**compat.model_arguments(inputs, fused=False))
        return (loss, outputs) if return_outputs else loss

    def _call_with_our_loss(self, call_stock: Callable[[], Any], part: MicroBatch, model: Any, inputs: Any) -> Any:
        """Call the trainer's `compute_loss`, which reaches `_our_loss` unless a subclass has a loss of its own."""
        trainer = self._trainer
        is_paired = part.batch.targets.is_paired
        weights = trainer.loss_weights
        is_same = self._equals_trainers_loss(model)
        may_have_own_loss = is_paired and (self._trainer_loss.is_extended or not is_same)
        was_reached = False

        def replacement(stock: Method, *args: Any, **kwargs: Any) -> Any:
            nonlocal was_reached
            was_reached = True
            return self._our_loss(part, weights, *args, **kwargs)

        with ExitStack() as stack:
            if is_same and self._trainer_loss.can_be_replaced:
                stack.enter_context(compat.wrapped(trainer, compat.LOSS_METHOD, replacement))
            if may_have_own_loss:
                outputs = stack.enter_context(_forward_outputs(model))
                zero_weight = stack.enter_context(trainer_loss.without_sigmoid_term(trainer))
            result = call_stock()
        if was_reached:
            return result
        if not (may_have_own_loss and outputs):
            raise trainer_loss.out_of_reach(trainer, "labels='sampled'" if is_paired else "DPOTrainer")
        # The subclass has computed its loss without the sigmoid term, so the soft one is added here.
        terms = MicroBatchLoss(trainer, part, inputs, outputs[-1], self._reference_log_probs(inputs))
        hard = terms.preference(self._hard_pair_loss, uses_weights=False)
        factor = trainer_loss.factor_of_sigmoid_term(trainer, result, zero_weight, hard, token_outputs(outputs[-1]))
        soft = factor * terms.preference(self._pair_loss)
        self._collect(part.batch)
        return self._with_dpop_penalty(result + weights[trainer.loss_types.index("sigmoid")] * soft, terms)

    def _call_with_trls_loss(self, call_stock: Callable[[], Any], model: Any, inputs: Any) -> Any:
        """Return TRL's own loss. Each pair's value and the DPOP penalty come from the same pass of the policy."""
        if not (self._collectors or self._is_penalised):
            return call_stock()
        with _forward_outputs(model) as outputs:
            result = call_stock()
        batch = Batch(inputs, Targets.of_hard_pairs(inputs))
        with torch.set_grad_enabled(self._is_penalised), global_generators_seeded(0):
            terms = MicroBatchLoss(self._trainer, batch.whole(), inputs, outputs[-1], self._reference_log_probs(inputs))
            terms.preference(self._pair_loss)
        self._collect(batch)
        return self._with_dpop_penalty(result, terms)

    def _with_dpop_penalty(self, result: Any, terms: MicroBatchLoss) -> Any:
        """Add the penalty, if the run has it, to a loss or to a tuple of a loss and outputs."""
        if not self._is_penalised:
            return result
        return (result[0] + terms.dpop(), *result[1:]) if isinstance(result, tuple) else result + terms.dpop()

    def _equals_trainers_loss(self, model: Any) -> bool:
        def our_loss(inputs: Any, targets: Targets) -> Tensor:
            part = Batch(inputs, targets, records_metrics=False).whole()
            return self._our_loss(part, self._trainer.loss_weights, model, inputs)

        return self._trainer_loss.equals_ours(model, our_loss)

    def _loss_plugin(self, batch: Batch) -> Plugin:
        return self._pair_loss if batch.targets.is_paired or self.groups is None else self.groups.loss

    def _reference_log_probs(self, inputs: Any) -> Tensor:
        if self._trainer.precompute_ref_logps:
            return torch.cat([inputs[name] for name in compat.REFERENCE_COLUMNS])
        return compat.reference_log_probs(self._trainer, inputs)

    def _record(self, batch: Batch) -> None:
        batch.record_metrics(self._trainer, self._loss_plugin(batch))
        self._collect(batch)

    def _collect(self, batch: Batch) -> None:
        for results in self._collectors:
            results += batch.group_results()

    @contextmanager
    def _prepared(self, model: Any, inputs: Any, part: MicroBatch | None, packs: bool = True) -> Iterator[Any]:
        """Yield the batch as TRL knows it, with the reference's values if they are cached, while passes are packed."""
        if part is not None:
            inputs = without_targets(inputs)
        with ExitStack() as stack:
            if self.packs and packs:
                self._trainer_loss.try_shortcuts(model)
                packed = functools.partial(self.packing.applied, model)
                if self.cache.applies(inputs):
                    is_paired = part is None or part.batch.targets.is_paired
                    inputs = trainer_loss.with_reference_values(inputs, self.cache.get(inputs, is_paired, packed))
                    stack.enter_context(compat.replaced(self._trainer, precompute_ref_logps=True))
                stack.enter_context(packed(inputs))
            yield inputs

    def _split(self, model: Any, batch: Batch) -> list[MicroBatch]:
        """Return the batch's parts. A group's loss needs all its responses, so those in later parts get a pass now."""
        trainer = self._trainer
        parts = batch.split(self._max_tokens, self._counts_as_packed)
        for part in parts:
            if part.is_needed_early:
                on_device = send_to_device(part.inputs, trainer.args.device)
                with torch.no_grad(), self._prepared(model, on_device, part) as inputs:
                    outputs = run_policy(trainer, model, inputs)
                    MicroBatchLoss(trainer, part, inputs, outputs, self._reference_log_probs(inputs))
        return parts

    @property
    def _is_penalised(self) -> bool:
        """Whether this pass gets the DPOP penalty. An evaluation does not, so that its loss is plain DPO's."""
        return self.has_dpop_penalty and torch.is_grad_enabled()

    @property
    def _counts_as_packed(self) -> bool:
        """Whether padding takes no memory. Without the fused head, even a packed batch gets logits for its padding."""
        return self.packs and self.packing.is_possible and compat.has_fused_head()

    @property
    def _max_tokens(self) -> float:
        """The token limit of a part. It defaults to the largest batch of pairs, which plain TRL must also fit."""
        args = self._trainer.args
        size = args.per_device_train_batch_size if self._trainer.model.training else args.per_device_eval_batch_size
        default = max(2 * size * (args.max_length or math.inf), _MIN_MAX_TOKENS)
        given = self.groups.max_tokens if self.groups else None
        return min(given or default, self._tokens_that_fit)

    def _lower_max_tokens(self, batch: Batch, error: Exception) -> None:
        whole = batch.count_tokens([target.sequences for target in batch.targets.groups], self._counts_as_packed)
        tried = int(min(whole, self._max_tokens))
        if tried <= min(batch.targets.lengths):
            raise CurriError("Out of memory on a single response. Lower max_length, or use a smaller model.") from error
        if ranks.count() > 1 or self._trainer.is_deepspeed_enabled:  # The others are in the middle of a collective.
            raise CurriError(
                f"Out of memory at up to {tried:,} tokens a pass. Resume with GroupCallback(max_tokens={tried // 2}), "
                "which splits the batches further and leaves the gradients as they are."
            ) from error
        self._tokens_that_fit = tried // 2
        warn(
            f"Out of memory at up to {tried:,} tokens a pass, so batches are now split at {tried // 2:,}. The "
            f"gradients stay the same. GroupCallback(max_tokens={tried // 2}) does that from the start."
        )


@contextmanager
def _forward_outputs(model: Any) -> Iterator[list[Any]]:
    """Yield a list that gets the outputs of the model's passes with gradients."""
    outputs: list[Any] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            outputs.append(output)

    with model.register_forward_hook(keep):
        yield outputs


def _targets(inputs: Any) -> Targets | MicroBatch | None:
    return inputs.get(TARGETS) if isinstance(inputs, Mapping) else None
