"""The trainer's loss: TRL's own for pairs with hard labels, ours for a batch that has `Targets`."""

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
from curri_plugins.training.batches.collating import TARGETS, Targets
from curri_plugins.training.config import GroupConfig
from curri_plugins.training.objective import metrics, micro_batches, subclasses
from curri_plugins.training.objective.forward import run_policy, token_outputs
from curri_plugins.training.objective.micro_batch_loss import MicroBatchLoss
from curri_plugins.training.objective.micro_batches import Batch, MicroBatch
from curri_plugins.training.objective.packing import Packing
from curri_plugins.training.objective.reference_cache import ReferenceCache
from curri_plugins.training.objective.their_loss import TheirLoss

_SMALLEST_BUDGET = 2048

Method = Callable[..., Any]


class Objective:
    """`training_step`, `compute_loss` and `dpo_loss` each wrap one of the trainer's methods, and take it first."""

    def __init__(self, trainer: Any, reference_version: Callable[[], int]) -> None:
        self._trainer = trainer
        self._theirs = theirs = TheirLoss(trainer)
        self.packing, self.cache = Packing(trainer, theirs), ReferenceCache(trainer, theirs, reference_version)
        self.packs = False
        self.groups: GroupConfig | None = None
        self.scale = RewardScale()
        self._pair_loss = resolve("loss", "all_pairs", reward_scale=1)
        self._hard_pair_loss = resolve("loss", subclasses.hard_pair)
        self._part: MicroBatch | None = None
        """From `compute_loss` to `dpo_loss`, past whatever a subclass does between the two."""
        self._was_reached = False
        self._loss_weights: Sequence[float] = trainer.loss_weights
        self._tokens_that_fit = math.inf
        self._accumulated: list[Any] = []
        """The batches of groups whose gradients the optimizer has yet to use."""
        self.results: list[tuple[float, float | None]] | None = None
        """While it is a list, it gets the loss and the margin of each row that is trained on."""

    def training_step(self, stock: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(targets := _targets(inputs), Targets) or targets.is_paired:
            return stock(model, inputs, *args, **kwargs)
        syncs = self._trainer.accelerator.sync_gradients

        def train(batch: Batch, syncs: bool) -> Tensor:
            losses = []
            for part in self._measured_ahead(model, batch):
                self._trainer.accelerator.sync_gradients = syncs and part.is_last  # DeepSpeed then steps.
                losses.append(stock(model, part.inputs, *args, **kwargs))
            return torch.stack(losses).sum()

        repeated: list[Any] = []
        while True:
            try:
                for current in repeated:
                    train(Batch.of(current, reports=False), False)
                loss = train(batch := Batch.of(current := inputs, reports=False), syncs)
                self._record(batch)  # Only now is it sure not to be repeated.
                self._accumulated = [] if syncs else [*self._accumulated, inputs]
                return loss
            except torch.OutOfMemoryError as error:
                self._lower_budget(current[TARGETS], error)
            model.zero_grad()  # The backward pass may have got halfway.
            repeated = self._accumulated

    def compute_loss(self, stock: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        wants_outputs, targets = bool(args[0] if args else kwargs.get("return_outputs")), _targets(inputs)
        if isinstance(targets, Targets) and not (targets.is_paired or wants_outputs or torch.is_grad_enabled()):
            some = self._measured_ahead(model, Batch.of(inputs))
            return sum(self.compute_loss(stock, model, part.inputs, *args, **kwargs) for part in some)
        part = Batch.of(inputs).whole() if isinstance(targets, Targets) else targets
        # Asked before anything is packed or held, since it may try their loss.
        if part is not None and not (self._replaces_theirs(model) or part.batch.targets.is_paired):
            raise subclasses.out_of_reach(type(self._trainer).__name__, "TRL's DPOTrainer")
        # `compute_metrics` may look at any logit, even one of the padding.
        with self._prepared(model, inputs, part, packs=not wants_outputs) as inputs:
            theirs = functools.partial(stock, model, inputs, *args, **kwargs)
            if part is None:
                return theirs() if self.results is None else self._measuring(theirs, model, inputs)
            result = self._with_our_loss(theirs, part, model, inputs)
        # Terms other than ours, such as a subclass's, are then the mean over the parts.
        return result if part.batch.part_count == 1 else result / part.batch.part_count

    def dpo_loss(self, stock: Method, model: Any, inputs: Any, return_outputs: bool = False) -> Any:
        if (part := self._part) is None or not self._replaces_theirs(model):
            return stock(model, inputs, return_outputs)
        self._was_reached = True
        return self._our_loss(part, model, inputs, return_outputs)

    def close(self) -> None:
        self.packing.close()
        self._accumulated = []

    def _replaces_theirs(self, model: Any) -> bool:
        def ours(inputs: Any, targets: Targets) -> Tensor:
            self._loss_weights = self._trainer.loss_weights
            return self._our_loss(Batch(inputs, targets, reports=False).whole(), model, inputs)

        return self._theirs.is_plain(model, ours)

    def _our_loss(self, part: MicroBatch, model: Any, inputs: Any, return_outputs: bool = False) -> Any:
        trainer, batch = self._trainer, part.batch
        outputs = run_policy(trainer, model, inputs)
        terms = MicroBatchLoss(trainer, part, inputs, outputs, self._reference(inputs))
        plugin = self._loss_of(batch)
        scale = self.scale.value if plugin.traits.reward_scale == AUTO else 1.0
        batch.losses.append((preference := terms.preference(plugin, reward_scale=scale)).detach())
        weighted = zip(trainer.loss_types, self._loss_weights, strict=True)
        loss = batch.part_count * sum(w * (terms.sft() if kind == "sft" else preference) for kind, w in weighted)
        if getattr(trainer, "aux_loss_enabled", False):
            batch.aux_losses.append(outputs.aux_loss.detach())
            loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss
        if part.is_last and batch.reports:
            self._record(batch)
        if return_outputs and compat.has_fused_head():  # Which has made no logits.
            with torch.no_grad():
                outputs = model(**compat.model_arguments(inputs, fused=False))
        return (loss, outputs) if return_outputs else loss

    def _record(self, batch: Batch) -> None:
        metrics.record(self._trainer, batch, self._loss_of(batch))
        if self.results is not None:
            self.results += metrics.of_each_group(batch)

    def _loss_of(self, batch: Batch) -> Plugin:
        return self._pair_loss if batch.targets.is_paired or self.groups is None else self.groups.loss

    def _reference(self, inputs: Any) -> Tensor:
        if self._trainer.precompute_ref_logps:
            return torch.cat([inputs[name] for name in compat.REFERENCE_COLUMNS])
        return compat.reference_log_probs(self._trainer, inputs)

    @contextmanager
    def _prepared(self, model: Any, inputs: Any, part: MicroBatch | None, packs: bool = True) -> Iterator[Any]:
        """Yield the batch as TRL knows it, with the reference's values if they are cached, while passes are packed."""
        if part is not None:
            inputs = {name: value for name, value in inputs.items() if name != TARGETS}
        with ExitStack() as stack:
            if self.packs and packs:
                self._theirs.try_shortcuts(model)
                packed = functools.partial(self.packing.applied, model)
                if self.cache.applies(inputs):
                    values = self.cache.get(inputs, part is None or part.batch.targets.is_paired, packed)
                    inputs = {**inputs, **dict(zip(compat.REFERENCE_COLUMNS, values.tensor_split(2), strict=True))}
                    stack.enter_context(compat.replaced(self._trainer, precompute_ref_logps=True))
                stack.enter_context(packed(inputs))
            yield inputs

    def _measuring(self, theirs: Callable[[], Any], model: Any, inputs: Any) -> Any:
        """TRL's own loss. It has no value for each pair, so those are read off the same forward pass."""
        assert self.results is not None
        with _forward_outputs(model) as outputs:
            result = theirs()
        batch = Batch(inputs, Targets.of_hard_pairs(inputs))
        with torch.no_grad(), global_generators_seeded(0):
            terms = MicroBatchLoss(self._trainer, batch.whole(), inputs, outputs[-1], self._reference(inputs))
            terms.preference(self._pair_loss)
        self.results += metrics.of_each_group(batch)
        return result

    def _with_our_loss(self, theirs: Callable[[], Any], part: MicroBatch, model: Any, inputs: Any) -> Any:
        """`theirs` is `compute_loss`, which comes back to `dpo_loss` unless a subclass has a loss of its own."""
        trainer, is_paired = self._trainer, part.batch.targets.is_paired
        may_be_their_own = is_paired and (self._theirs.is_extended or not self._replaces_theirs(model))
        self._part, self._was_reached, self._loss_weights = part, False, trainer.loss_weights
        with ExitStack() as stack:
            stack.callback(setattr, self, "_part", None)
            if may_be_their_own:
                outputs = stack.enter_context(_forward_outputs(model))
                weight = stack.enter_context(subclasses.without_sigmoid_term(trainer))
            result = theirs()
        if self._was_reached:
            return result
        if not (may_be_their_own and outputs):
            raise subclasses.out_of_reach(type(trainer).__name__, "labels='sampled'" if is_paired else "DPOTrainer")
        terms = MicroBatchLoss(trainer, part, inputs, outputs[-1], self._reference(inputs))
        hard, read = terms.preference(self._hard_pair_loss, weighs=False), token_outputs(outputs[-1])
        ours = subclasses.factor_of_sigmoid_term(trainer, result, weight, hard, read) * terms.preference(
            self._pair_loss
        )
        if self.results is not None:
            self.results += metrics.of_each_group(part.batch)
        return result + self._loss_weights[trainer.loss_types.index("sigmoid")] * ours

    def _measured_ahead(self, model: Any, batch: Batch) -> list[MicroBatch]:
        """The batch's parts. A group's loss needs all of its responses, so those in later parts get a first pass."""
        trainer, found = self._trainer, micro_batches.split(batch, self._max_tokens, self._counts_packed)
        for part in found:
            if part.is_needed_early:
                given = send_to_device(part.inputs, trainer.args.device)
                with torch.no_grad(), self._prepared(model, given, part) as inputs:
                    MicroBatchLoss(trainer, part, inputs, run_policy(trainer, model, inputs), self._reference(inputs))
        return found

    @property
    def _counts_packed(self) -> bool:
        """Without the fused head, even a packed batch gets a row of logits for every padded position."""
        return self.packs and self.packing.is_possible and compat.has_fused_head()

    @property
    def _max_tokens(self) -> float:
        """By default what the longest batch of pairs would hold, which the user's plain run must fit anyway."""
        args = self._trainer.args
        size = args.per_device_train_batch_size if self._trainer.model.training else args.per_device_eval_batch_size
        default = max(2 * size * (args.max_length or math.inf), _SMALLEST_BUDGET)
        return min((self.groups and self.groups.max_tokens) or default, self._tokens_that_fit)

    def _lower_budget(self, targets: Targets, error: Exception) -> None:
        whole = micro_batches.count_tokens(
            targets, [target.sequences for target in targets.groups], self._counts_packed
        )
        tried = int(min(whole, self._max_tokens))
        if tried <= min(targets.lengths):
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
    """Those of the passes that have gradients."""
    outputs: list[Any] = []
    with model.register_forward_hook(
        lambda _, args, output: outputs.append(output) if torch.is_grad_enabled() else None
    ):
        yield outputs


def _targets(inputs: Any) -> Targets | MicroBatch | None:
    return inputs.get(TARGETS) if isinstance(inputs, Mapping) else None
