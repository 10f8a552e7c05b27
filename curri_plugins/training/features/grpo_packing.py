"""`PackingCallback` in GRPO and RLOO: pack the forward passes, and skip the completions that have no advantage."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curri_plugins.base import files, ranks
from curri_plugins.models.attention.route import rope_switch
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
# The entries that a batch of text can have.
_TEXT_ENTRIES = {
    *("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "sampling_mask"),
    *("old_logps", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
    *("advantages", "importance_sampling_ratio", "num_items_in_batch"),
}
# A prompt's last tokens are compared too when packing is verified, since all completions may be masked.
_PROMPT_TOKENS_CHECKED = 4

# Our entries in a batch, which TRL shuffles and buffers with its own: each row's place in its generation, whether its
# group ties, and the tokens of the batch as TRL would have run it.
_ROW = "curri_row"
_IS_TIED = "curri_is_tied"
_STOCK_TOKENS = "curri_stock_tokens"


class PackedPasses(Component):
    """Runs the passes of the policy, the old policy and the reference without padding, and with each prompt once.

    TRL computes the loss, from log-probabilities of the usual shape. Two things happen around that. The rows of an
    optimizer step are put back into their groups, since a prompt is only shared within a batch. And a row without an
    advantage is kept out of the model. It stays in the batch, so the loss's denominators are unchanged.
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
        # Under LongRoPE, a batch's width decides the frequencies of all its rows.
        self._regroups = not batch_term and self._loss_type in _ROW_WISE_LOSSES and not rope_switch(run.model)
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
        line = f"Packing saved {saved:.0%} of the tokens that TRL would have run through the model"
        if self._skips:
            skipped = counts["skipped_rows"] / counts["rows"]
            line += (
                f", including the {skipped:.0%} of completions that have no gradient, such as those with tied rewards"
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
        if not self._packing.is_verified:
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
            self._packing.verify(trainer.model, _text_inputs(ids, mask, inputs["completion_ids"].shape[1]))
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
        if not generation.keys() <= _TEXT_ENTRIES:
            return generation
        advantages = generation["advantages"]
        generation[_ROW] = torch.arange(len(advantages), device=advantages.device)
        if self._skips:
            # In float32, tied rewards can give advantages of about 0.01, so it is the rewards that are compared.
            is_tied = find_tied(trainer, rewards[-1]).view(ranks.count(), -1)[ranks.index()]
            generation[_IS_TIED] = is_tied.to(advantages.device)
        generations.append(generation)
        return generation

    def _regroup(self, generation: Batch, buffer: list[Batch], left_in_step: int) -> None:
        """Reorder the buffered rows by group, with the skipped ones last. No row moves to another optimizer step."""
        accumulation = self.run.args.gradient_accumulation_steps
        alike: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for number in range(len(buffer)):
            uses = range(number, len(buffer) * self._trainer.num_iterations, len(buffer))
            alike[tuple((use - left_in_step) // accumulation for use in uses)].append(number)
        for numbers in alike.values():
            rows = torch.cat([buffer[number][_ROW] for number in numbers]).sort().values
            if self._skips:
                rows = rows[_find_skipped(generation)[rows].int().argsort(stable=True)]
            for number, own in zip(numbers, rows.chunk(len(numbers)), strict=True):
                buffer[number] |= {name: value[own] if value.dim() else value for name, value in generation.items()}

    def _compute_loss(self, stock: Method, model: Any, inputs: Batch) -> Tensor:
        self._new_counts["stock_tokens"] += int(inputs.get(_STOCK_TOKENS, _count_tokens(inputs)))
        self._new_counts["rows"] += len(inputs["advantages"])
        if not self._skips:
            return stock(model, inputs)
        is_tied = inputs.get(_IS_TIED, torch.zeros_like(inputs["advantages"], dtype=torch.bool))
        is_skipped = _find_skipped(inputs) if _IS_TIED in inputs else is_tied
        self._new_counts["skipped_rows"] += int(is_skipped.sum())
        inputs = inputs | {"advantages": inputs["advantages"].masked_fill(is_tied, 0)}
        if "old_logps" in inputs:  # RLOO has only their sums, so a skipped row gets 0 for both policies.
            inputs["old_logps"] = inputs["old_logps"].masked_fill(is_skipped, 0)
        # vLLM's log-probabilities are compared with this pass's. TRL takes NaN for a token that vLLM did not score.
        compares_with_vllm = "sampling_per_token_logps" in inputs and "old_per_token_logps" not in inputs
        if compares_with_vllm:
            sampled = inputs["sampling_per_token_logps"]
            inputs["sampling_per_token_logps"] = sampled.masked_fill(is_skipped[:, None], torch.nan)
        skip_rows = functools.partial(_skip_rows, is_skipped, inputs.get("old_per_token_logps"))
        with compat.wrapped(self._trainer, _LOG_PROBS_METHOD, skip_rows):
            loss = stock(model, inputs)
        _leave_out_of_metrics(self._trainer, inputs, is_skipped, compares_with_vllm)
        return loss

    def _log_probs(
        self, stock: Method, model: Any, ids: Tensor, mask: Tensor, logits_to_keep: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        """Return what the trainer's method does, from packed passes."""
        if not torch.is_grad_enabled():  # The policy's own pass is counted with its batch.
            self._new_counts["stock_tokens"] += ids.numel()
        with self._packing.applied(self._trainer.model, _text_inputs(ids, mask, logits_to_keep)):
            saved_before = self._packing.saved_tokens
            outputs = stock(model, ids, mask, logits_to_keep, *args, **kwargs)
        self._new_counts["tokens"] += ids.numel() - (self._packing.saved_tokens - saved_before)
        return outputs


def _find_skipped(batch: Batch) -> Tensor:
    """Return which rows have no gradient: (rows,)."""
    return batch[_IS_TIED] | (batch["advantages"] == 0) | ~batch["completion_mask"].bool().any(1)


def _skip_rows(
    is_skipped: Tensor,
    old_log_probs: Tensor | None,
    stock: Method,
    model: Any,
    ids: Tensor,
    mask: Tensor,
    logits_to_keep: int,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Wrap the trainer's pass, and leave the skipped rows out of it.

    They get the old policy's log-probabilities, so that their ratio is 1, and an entropy of 0.
    """
    shape = (len(ids), logits_to_keep)
    is_run = ~is_skipped
    sampling_mask = kwargs.pop("sampling_mask", None)
    if is_run.any():
        if sampling_mask is not None:
            kwargs["sampling_mask"] = sampling_mask[is_run]
        outputs = stock(model, ids[is_run], mask[is_run], logits_to_keep, **kwargs)
        outputs = [None if each is None else each.new_zeros(shape).index_put((is_run,), each) for each in outputs]
    else:
        # Every process must still take part in the collective calls, and the optimizer needs gradients of 0.
        two_tokens = ids[:1, -logits_to_keep - 1 :][:, :2]
        outputs = stock(model, two_tokens, torch.ones_like(two_tokens), 1, **kwargs)
        outputs = [None if each is None else 0 * each.expand(shape) for each in outputs]
    log_probs, *others = outputs
    if old_log_probs is not None:
        log_probs = log_probs + old_log_probs.masked_fill(is_run[:, None], 0)
    return log_probs, *others


def _leave_out_of_metrics(trainer: Any, batch: Batch, is_skipped: Tensor, compares_with_vllm: bool) -> None:
    """Make the means that TRL has just recorded cover only the rows that were run. All processes must call this."""
    lengths = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum(1)
    own = len(is_skipped), int(is_skipped.sum()), int(lengths.sum()), int(lengths[is_skipped].sum())
    rows, skipped_rows, tokens, skipped_tokens = np.array(ranks.gather(own)).T
    # For each metric, the value that it has for a skipped row, and the weight of those rows in it.
    placeholders = {"entropy": (0, skipped_tokens.sum() / tokens.sum() if tokens.any() else 1)}
    if compares_with_vllm and trainer.vllm_importance_sampling_correction:
        is_per_row = trainer.vllm_importance_sampling_mode.startswith("sequence")
        weight = np.mean(skipped_rows / rows if is_per_row else skipped_tokens / tokens.clip(min=1))
        placeholders |= {
            "sampling/sampling_logp_difference/mean": (0, np.mean(skipped_rows == rows)),
            "sampling/importance_sampling_ratio/mean": (1, weight),
            "sampling/raw_importance_sampling_ratio/mean": (1, weight),
            "sampling/frac_modified_importance_sampling_ratio": (0, weight),
        }
    metrics = trainer._metrics["train"]
    for name in placeholders.keys() & metrics.keys():
        placeholder, weight = placeholders[name]
        mean = metrics[name].pop()
        if weight < 1:
            metrics[name].append(float((mean - weight * placeholder) / (1 - weight)))
        elif not metrics[name]:
            del metrics[name]


def _text_inputs(ids: Tensor, mask: Tensor, completion_width: int) -> Batch:
    """Return a batch as `Packing` reads it."""
    completion_mask = mask * (mask.cumsum(1) > 1)
    completion_mask[:, : -completion_width - _PROMPT_TOKENS_CHECKED] = 0
    return {"input_ids": ids, "attention_mask": mask, "completion_mask": completion_mask}


def _count_tokens(batch: Batch) -> int:
    """Return the tokens of a batch, with its padding."""
    return batch["prompt_ids"].numel() + batch["completion_ids"].numel()
