"""`PackingCallback` in GRPO and RLOO: pack the forward passes, and skip the completions that have no advantage."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from curri_plugins.base import files, ranks
from curri_plugins.training import compat
from curri_plugins.training.compat import Method
from curri_plugins.training.component import Component, RunContext, Step
from curri_plugins.training.features.grpo import find_tied
from curri_plugins.training.features.packing import Packing

Batch = dict[str, Any]

_LOG_PROBS_METHOD = "_get_per_token_logps_and_entropies"
_SCORING_METHOD = "_generate_and_score_completions"
# The methods that turn rewards into a loss. Only if all are TRL's do we know what a row contributes.
_LOSS_METHODS = (_SCORING_METHOD, "_prepare_inputs", "compute_loss", compat.LOSS_METHOD, _LOG_PROBS_METHOD)
# The losses that are a sum over rows, divided by a number that does not depend on which rows share a batch.
_ROW_WISE_LOSSES = ("grpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
# The entries of a batch that are set to 0 in a skipped row. The rest is then multiplied by one of them.
_ZEROED = (
    "prompt_mask",
    "completion_mask",
    "advantages",
    "old_logps",
    "old_per_token_logps",
    "sampling_per_token_logps",
)
# The other entries that a batch of text can have.
_OTHER_ENTRIES = (
    "prompt_ids",
    "completion_ids",
    "tool_mask",
    "sampling_mask",
    "ref_per_token_logps",
    "importance_sampling_ratio",
    "num_items_in_batch",
)

# Our entries in a batch, which TRL shuffles and buffers with its own: each row's place in its generation, whether it
# can be skipped, and the tokens of the batch as TRL would have run it.
_ROW = "curri_row"
_IS_SKIPPED = "curri_is_skipped"
_STOCK_TOKENS = "curri_stock_tokens"


class PackedPasses(Component):
    """Runs the passes of the policy, the old policy and the reference without padding, and with each prompt once.

    TRL computes the loss, from log-probabilities of the usual shape. Two things happen around that. The rows of an
    optimizer step are put back into their groups, since a prompt is only shared within a batch. And a row without an
    advantage gets an empty mask, which keeps it out of the model and leaves the loss's denominators as they are.
    """

    name = "packed_passes"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        assert run.config.packing is not None
        self._trainer = run.trainer
        self._packing = Packing(run.trainer, pads_left=True)
        self._packing_obstacle = self._find_packing_obstacle()
        batch_term = self._find_batch_term()
        self._skipping_obstacle = batch_term
        if not batch_term and run.trainer.beta:
            self._skipping_obstacle = f"beta={run.trainer.beta:g}"  # The KL term trains on tied groups too.
        self._skips = run.config.packing.skip_ties and not (self._packing_obstacle or self._skipping_obstacle)
        self._regroups = not batch_term and self._loss_type in _ROW_WISE_LOSSES
        self._counts = Counter[str]()
        """Totals over all processes, up to the latest step."""
        self._new_counts = Counter[str]()

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.packing is not None and run.adapter.samples

    def start(self) -> None:
        run = self.run
        assert run.config.packing is not None
        if self._packing_obstacle:
            ranks.warn(
                f"PackingCallback leaves the forward passes to the trainer, because of {self._packing_obstacle}."
            )
            run.remove(self)
            return
        if run.config.packing.skip_ties and self._skipping_obstacle:
            ranks.notify(f"PackingCallback does not skip tied groups, because of {self._skipping_obstacle}.")
        run.cleanup.callback(self._packing.close)
        run.cleanup.enter_context(compat.wrapped(self._trainer, _LOG_PROBS_METHOD, self._log_probs))

    def before_step(self, step: Step) -> None:
        self._new_counts.clear()  # An evaluation does not count.
        batches_left = itertools.count(len(step.batches), -1)
        prepare = functools.partial(self._prepare_inputs, batches_left)
        step.passes.enter_context(compat.wrapped(self._trainer, "_prepare_inputs", prepare))
        step.passes.enter_context(compat.wrapped(self._trainer, compat.LOSS_METHOD, self._compute_loss))

    def after_optimizer_step(self, step: Step) -> None:
        for counts in ranks.gather(self._new_counts):
            self._counts.update(counts)

    def state_dict(self) -> files.Record:
        return dict(self._counts)

    def restore(self, state: files.Record, folder: Path) -> None:
        self._counts.update(state)

    def close(self) -> None:
        counts = self._counts
        if not counts["stock_tokens"]:
            return
        saved = 1 - counts["tokens"] / counts["stock_tokens"]
        line = f"PackingCallback saved {saved:.0%} of the tokens that TRL's forward and backward passes would have run"
        if self._skips:
            line += (
                f", and skipped the {counts['skipped_rows'] / counts['rows']:.0%} of completions without an advantage"
            )
        ranks.notify(f"{line}.")
        self.run.log.add_settings(saved_token_share=round(saved, 4))

    # What the trainer's settings allow.

    @property
    def _loss_type(self) -> str:
        return getattr(self._trainer, "loss_type", "grpo")  # RLOO's loss is a mean over rows, as this one is.

    def _find_packing_obstacle(self) -> str | None:
        if not compat.runs_trls_code(self._trainer, _LOG_PROBS_METHOD):
            return f"the {_LOG_PROBS_METHOD} of {type(self._trainer).__name__}"
        return "images" if self.run.data.has_images else None

    def _find_batch_term(self) -> str | None:
        """Name something by which a row's gradient may depend on the other rows of its batch, or return None."""
        trainer = self._trainer
        for method in _LOSS_METHODS:
            if not compat.runs_trls_code(trainer, method):
                return f"the {method} of {type(trainer).__name__}"
        if self._loss_type not in (*_ROW_WISE_LOSSES, "bnpo"):
            return f"loss_type={self._loss_type!r}"
        if getattr(trainer, "top_entropy_quantile", 1.0) < 1.0:
            return "top_entropy_quantile"
        if getattr(trainer.args, "entropy_coef", 0.0) or getattr(trainer.args, "use_adaptive_entropy", False):
            return "the entropy bonus"
        return "the router's loss" if getattr(trainer, "aux_loss_enabled", False) else None

    # Wrappers of the trainer's methods.

    def _prepare_inputs(self, batches_left: Iterator[int], stock: Method, batch: Any) -> Any:
        """Return the next batch. If the trainer samples for it, first regroup the batches that it has buffered."""
        trainer = self._trainer
        left_in_step = next(batches_left)
        generations: list[Batch] = []
        with compat.wrapped(trainer, _SCORING_METHOD, functools.partial(self._score, generations)):
            inputs = stock(batch)
        if not generations:
            return inputs
        buffer = trainer._buffered_inputs
        for buffered in buffer:
            buffered[_STOCK_TOKENS] = torch.tensor(_count_tokens(buffered))
        # After a resume without our state, the trainer may sample in the middle of its buffer.
        starts_buffer = trainer._step % (len(buffer) * trainer.num_iterations) == 0
        if not (self._regroups and self._packing.is_possible and starts_buffer):
            return inputs
        self._regroup(generations[0], buffer, left_in_step)
        return buffer[0]

    def _score(self, generations: list[Batch], stock: Method, examples: Any) -> Batch:
        """Sample and score as the trainer does. Mark the rows, and add the result to `generations` if it is text."""
        trainer = self._trainer
        if not (self._skips or self._regroups):
            return stock(examples)
        rewards: list[Tensor] = []

        def keep_rewards(calculate: Method, *args: Any, **kwargs: Any) -> Tensor:
            rewards.append(calculate(*args, **kwargs))
            return rewards[-1]

        with compat.wrapped(trainer, "_calculate_rewards", keep_rewards):
            generation = stock(examples)
        if not generation.keys() <= {*_ZEROED, *_OTHER_ENTRIES}:
            return generation
        advantages = generation["advantages"]
        generation[_ROW] = torch.arange(len(advantages), device=advantages.device)
        if self._skips:
            # In float32, tied rewards can give advantages of about 0.01, so it is the rewards that are compared.
            is_tied = find_tied(trainer, rewards[-1]).view(ranks.count(), -1)[ranks.index()]
            has_no_tokens = ~generation["completion_mask"].bool().any(1)
            generation[_IS_SKIPPED] = is_tied.to(advantages.device) | (advantages == 0) | has_no_tokens
        generations.append(generation)
        return generation

    def _regroup(self, generation: Batch, buffer: list[Batch], left_in_step: int) -> None:
        """Deal the rows anew, in their groups and with the skipped ones last. Each keeps its optimizer steps."""
        accumulation = self.run.args.gradient_accumulation_steps
        alike: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for number in range(len(buffer)):
            uses = range(number, len(buffer) * self._trainer.num_iterations, len(buffer))
            alike[tuple((use - left_in_step) // accumulation for use in uses)].append(number)
        for numbers in alike.values():
            rows = torch.cat([buffer[number][_ROW] for number in numbers]).sort().values
            if self._skips:
                rows = rows[generation[_IS_SKIPPED][rows].int().argsort(stable=True)]
            for number, own in zip(numbers, rows.chunk(len(numbers)), strict=True):
                buffer[number] |= {name: value[own] if value.dim() else value for name, value in generation.items()}

    def _compute_loss(self, stock: Method, model: Any, inputs: Batch) -> Tensor:
        self._new_counts["stock_tokens"] += int(inputs.get(_STOCK_TOKENS, _count_tokens(inputs)))
        self._new_counts["rows"] += len(inputs["advantages"])
        if not self._packing.is_verified:  # It needs real rows, and this batch's may all be skipped.
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            self._packing.verify(self._trainer.model, _text_inputs(ids, mask, inputs["completion_ids"].shape[1]))
        if not self._skips:
            return stock(model, inputs)
        is_skipped = inputs.get(_IS_SKIPPED, torch.zeros_like(inputs["advantages"], dtype=torch.bool))
        skipped_rows = int(is_skipped.sum())
        self._new_counts["skipped_rows"] += skipped_rows
        masked = inputs | {name: _zero_rows(inputs[name], is_skipped) for name in _ZEROED if name in inputs}
        is_empty_everywhere = all(ranks.gather(skipped_rows == len(is_skipped)))
        # TRL would log an entropy of 0 for a batch without tokens.
        with compat.metrics_set_aside(self._trainer) if is_empty_everywhere else nullcontext():
            loss = stock(model, masked)
        if self._loss_type == "bnpo":  # It divides by the batch's tokens, of which the skipped ones still count.
            loss = loss * (_count_trained(masked) / _count_trained(inputs))
        return loss

    def _log_probs(
        self,
        stock: Method,
        model: Any,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:
        """Return what the trainer's method does, from packed passes over the rows whose mask is not empty."""
        if not torch.is_grad_enabled():  # The policy's own pass is counted with its batch.
            self._new_counts["stock_tokens"] += input_ids.numel()
        shape = (len(input_ids), logits_to_keep)
        is_run = attention_mask.any(1)
        count = int(is_run.sum())
        if count == len(is_run):
            return self._run_packed(stock, model, input_ids, attention_mask, logits_to_keep, *args, **kwargs)
        sampling_mask = kwargs.pop("sampling_mask", None)
        if count == 0:
            # Every process must still take part in the collective calls, and the optimizer needs gradients of 0.
            ids = input_ids[:1, -logits_to_keep - 1 :][:, :2]
            outputs = self._run_packed(stock, model, ids, torch.ones_like(ids), 1, *args, **kwargs)
            return tuple(None if values is None else 0 * values.expand(shape) for values in outputs)
        if sampling_mask is not None:
            kwargs["sampling_mask"] = sampling_mask[is_run]
        ids, mask = input_ids[is_run], attention_mask[is_run]
        outputs = self._run_packed(stock, model, ids, mask, logits_to_keep, *args, **kwargs)
        return tuple(
            None if values is None else values.new_zeros(shape).index_put((is_run,), values) for values in outputs
        )

    def _run_packed(
        self, stock: Method, model: Any, ids: Tensor, mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        with self._packing.applied(self._trainer.model, _text_inputs(ids, mask, logits_to_keep)):
            saved_before = self._packing.saved_tokens
            outputs = stock(model, ids, mask, logits_to_keep, *args, **kwargs)
        self._new_counts["tokens"] += ids.numel() - (self._packing.saved_tokens - saved_before)
        return outputs


def _text_inputs(ids: Tensor, mask: Tensor, completion_width: int) -> Batch:
    """Return a batch as `Packing` reads it."""
    completion_mask = mask.clone()
    completion_mask[:, :-completion_width] = 0
    return {"input_ids": ids, "attention_mask": mask, "completion_mask": completion_mask}


def _zero_rows(values: Tensor, is_zeroed: Tensor) -> Tensor:
    return values.index_put((is_zeroed,), values.new_zeros(()))


def _count_tokens(batch: Batch) -> int:
    """Return the tokens of a batch, with its padding."""
    return batch["prompt_ids"].numel() + batch["completion_ids"].numel()


def _count_trained(batch: Batch) -> Tensor:
    """Return the tokens that the loss counts, and at least 1, as TRL does."""
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).sum().clamp(min=1)
