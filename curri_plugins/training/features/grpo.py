"""GRPO and RLOO sample their own completions. We give them the prompts, and read the rewards."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor
from transformers import TrainerControl
from trl.trainer.utils import RepeatSampler

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed
from curri_plugins.base.text import plain_text
from curri_plugins.curriculum.signal import finite, gives_gradient, is_tied
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.plugins.resolve import distinct_names
from curri_plugins.training import compat
from curri_plugins.training.compat import Method
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.features.rewards import UNKNOWN_ROW
from curri_plugins.training.features.source import Source
from curri_plugins.training.timeline import GenerationTimeline

_BUFFER_FILE = "generation-{}.safetensors"
# What GRPO adds to a standard deviation before it divides by it.
_GRPO_EPSILON = 1e-4
# A checkpoint stores the prompts that an environment made, so their number is bounded.
_MAX_SEEN_PROMPTS = 64
_SCORER_SEES_OTHER_PROMPTS = (
    "The environment's reset() supplies the prompt or a part of it, so the curriculum's prompt_scorer would score "
    "other prompts than the trainer trains on. Use the default scorer or a score column, or put the whole prompt in "
    "the dataset and return None from reset()."
)


class RewardSource(Source):
    """Reads the rewards into `step.sampled`, and leaves the prompts to the trainer.

    The trainer samples for one batch, and trains on the completions for several. This saves those that later steps are
    still to train on, which TRL's own checkpoints lack.
    """

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._trainer = run.trainer
        self._names = distinct_names(run.trainer.reward_func_names)
        self._has_warned_of_infinity = False
        self._selection.check_followed_reward(self._names)
        assert isinstance(run.timeline, GenerationTimeline)
        self._timeline = run.timeline
        self._buffer: list[dict[str, Any]] | None = None
        """This process's completions at the end of the latest step, if later steps are still to train on them."""
        self._packed_buffers: list[bytes] = []
        """The buffers of all processes, once they have been gathered for a checkpoint."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.adapter.samples and not GenerationSource.is_used(run)

    def start(self) -> None:
        run = self.run
        run.cleanup.enter_context(compat.wrapped(self._trainer, "_save_checkpoint", self._save_checkpoint))
        if self._packed_buffers:
            self._buffer = _unpack(self._packed_buffers[ranks.index()], run.args.device)
            self._trainer._step = self._timeline.batches(run.state.global_step).start
        self._trainer._buffered_inputs = self._buffer

    def before_step(self, step: Step) -> None:
        calculate = functools.partial(self._calculate_rewards, step, itertools.repeat(UNKNOWN_ROW))
        step.passes.enter_context(compat.wrapped(self._trainer, "_calculate_rewards", calculate))

    def after_optimizer_step(self, step: Step) -> None:
        is_used_up = self._timeline.batches(step.index).stop % self._timeline.generate_every == 0
        buffer = None if is_used_up else self._trainer._buffered_inputs
        if buffer is not self._buffer:
            self._buffer = buffer
            self._packed_buffers = []
        # SIGTERM reaches each process at its own moment, so they could not all meet during that save.
        if getattr(self.run.args, "enable_jit_checkpoint", False):
            self._gather_buffers()

    def state_dict(self) -> files.Record:
        return {"unfinished_generations": len(self._packed_buffers)}

    def checkpoint_files(self) -> CheckpointFiles:
        return {_BUFFER_FILE.format(rank): packed for rank, packed in enumerate(self._packed_buffers)}

    def restore(self, state: files.Record, folder: Path) -> None:
        count = state["unfinished_generations"]
        if count not in (0, ranks.count()):
            raise CurriError(
                f"The checkpoint holds responses that each of {count} processes is still to train on. Resume with the "
                "same number of processes, or from a step at which the trainer generates new completions."
            )
        self._packed_buffers = [(folder / _BUFFER_FILE.format(rank)).read_bytes() for rank in range(count)]

    def _save_checkpoint(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        """Gather the buffers first. Every process calls this, but only those that write files ask for our state."""
        self._gather_buffers()
        return stock(*args, **kwargs)

    def _gather_buffers(self) -> None:
        if self._buffer and not self._packed_buffers:
            self._packed_buffers = ranks.gather(_pack(self._buffer))

    def _calculate_rewards(
        self,
        step: Step,
        rows: Iterable[int],
        stock: Method,
        inputs: Any,
        prompts: Any,
        completions: Any,
        completion_ids_list: Sequence[Sequence[int]],
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Wrap the trainer's method, and add a result for each of `rows` to the step.

        The method returns the unweighted rewards of all processes, of shape (completions, reward functions), with NaN
        for None.
        """
        trainer = self._trainer
        returned = stock(inputs, prompts, completions, completion_ids_list, *args, **kwargs)
        by_function = returned.detach().float().cpu()
        self._warn_of_infinity(by_function)
        is_trained = self._find_trained(completion_ids_list) or [True] * len(by_function)
        totals = total_rewards(trainer, by_function)
        size = trainer.num_generations
        for row, start in zip(rows, range(0, len(by_function), size), strict=False):
            group = slice(start, start + size)
            step.sampled.append(self._result(row, totals[group].tolist(), by_function[group], is_trained[group]))
        return returned

    def _result(self, row: int, rewards: list[float], by_function: Tensor, is_trained: list[bool]) -> RowResult:
        """Follow TRL from one group's total `rewards`, and those of each function, to whether it has advantages."""
        trainer = self._trainer
        if _normalizes_each_function(trainer):
            normalized = torch.stack([_normalize(column) for column in by_function.T], dim=1)
            combined = _weighted_sum(normalized, trainer.reward_weights.cpu()).tolist()
        else:
            combined = rewards
        return RowResult(
            row,
            loss=None,
            margin=None,
            rewards=[] if by_function.isnan().all() else finite(rewards),
            rewards_by_function=dict(zip(self._names, map(finite, by_function.T.tolist()), strict=False)),
            has_signal=gives_gradient(combined, is_trained),
            is_masked=not any(is_trained),
        )

    def _find_trained(self, completion_ids: Sequence[Sequence[int]]) -> list[bool] | None:
        """Return whether each completion of all processes reaches the loss, or None if the trainer masks none."""
        trainer = self._trainer
        if not getattr(trainer, "mask_truncated_completions", False):
            return None
        tokenizer = compat.tokenizer_of(trainer)
        end_tokens = {*getattr(trainer, "eos_token_ids", [tokenizer.eos_token_id]), tokenizer.pad_token_id}
        own = [int(ids[-1]) in end_tokens for ids in completion_ids]
        return list(itertools.chain.from_iterable(ranks.gather(own)))

    def _warn_of_infinity(self, by_function: Tensor) -> None:
        names = list(itertools.compress(self._names, by_function.isinf().any(0).tolist()))
        if names and not self._has_warned_of_infinity and not getattr(self._trainer, "reward_clip_range", None):
            self._has_warned_of_infinity = True
            ranks.warn(
                f"The reward function {names[0]!r} returned an infinite reward. Our callbacks count it as no reward, "
                "but it spoils TRL's advantages for the whole group. Return a finite number, or None."
            )


@dataclass
class _Generation:
    """Stands in for a batch for which the trainer will sample.

    Attributes:
        number: The batch's number within the run.
        examples: This process's share of the prompts. Each comes `num_generations` times.
        rows: The rows of all processes, each once.
    """

    number: int
    examples: list[Any]
    rows: list[int]

    def __contains__(self, column: object) -> bool:
        return False  # The trainer looks for labels in each batch.


class GenerationSource(RewardSource):
    """Also chooses the prompts of each batch for which the trainer samples.

    TRL's own shuffle does not resume exactly after the first epoch, so even a run without a curriculum takes ours.
    """

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        if not (run.adapter.samples and run.config.has_plan):
            return False
        sampler = compat.prompt_sampler(run.data.loader)
        return type(sampler) is RepeatSampler and sampler.shuffle

    def start(self) -> None:
        run = self.run
        if self._curriculum:
            self._curriculum.traverse_run(self._planned_steps)
        else:
            self._selection.shuffle(np.arange(len(run.data.rows)), self._planned_steps, run.order_seed)
        super().start()

    def before_epoch(self, control: TrainerControl) -> None:
        self._check_epoch_is_whole()

    def before_step(self, step: Step) -> None:
        data = self.run.data
        rows = self._selection.select(step.index)
        assert rows is not None
        numbers = self._timeline.batches(step.index)
        generating = [number for number in numbers if number % self._timeline.generate_every == 0]
        for number, of_generation in zip(generating, rows.reshape(-1, self._timeline.prompts), strict=True):
            repeated = of_generation.repeat(self._trainer.num_generations)
            share = repeated.reshape(ranks.count(), -1)[ranks.index()].tolist()
            examples = data.collate([data.loader.dataset[row] for row in share])
            step.batches[number - numbers.start] = _Generation(number, examples, of_generation.tolist())
        prepare = functools.partial(self._prepare_inputs, step)
        step.passes.enter_context(compat.wrapped(self._trainer, "_prepare_inputs", prepare))

    def _prepare_inputs(self, step: Step, stock: Method, batch: Any) -> Any:
        """Wrap the trainer's method, so that it samples for our prompts."""
        if not isinstance(batch, _Generation):
            return stock(batch)
        trainer = self._trainer
        # With no buffer, TRL would work its count out from the step, which is wrong after an epoch's short last step.
        trainer._step = batch.number
        trainer._buffered_inputs = []
        # A save after SIGTERM has the random state of the middle of a step, from which other completions would follow.
        seed = derive_seed(self.run.args.seed, "generation", batch.number, model_copy(self.run.args))
        calculate = functools.partial(self._calculate_rewards, step, batch.rows)
        with global_generators_seeded(seed), compat.wrapped(trainer, "_calculate_rewards", calculate):
            return stock(batch.examples)


class EnvironmentPrompts(Component):
    """Notes the prompts of the first step when an environment supplies or extends them.

    Only `reset()` tells what a prompt is, and calling it for every row would start as many sandboxes. So KL is measured
    on these prompts, and a scorer that reads the dataset's prompts raises an error.
    """

    name = "seen_prompts"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        if not self._scorer_reads_prompts():
            return
        prompt = run.data.rows.with_format(None)[0].get("prompt")
        if not (prompt and plain_text(prompt)):
            raise CurriError(_SCORER_SEES_OTHER_PROMPTS)
        for environment in compat.environments(run.trainer):
            run.cleanup.enter_context(compat.wrapped(environment, "reset", _reset_without_observation))

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.data.seen_prompts is not None

    def before_step(self, step: Step) -> None:
        if self.run.data.waits_for_prompts:
            self.run.adapter.when_tokenized(step, self._note_prompts)

    def state_dict(self) -> list[list[int]] | None:
        return self.run.data.seen_prompts

    def restore(self, state: list[list[int]], folder: Path) -> None:
        self.run.data.seen_prompts = state

    def _note_prompts(self, batches: list[Any]) -> None:
        own = {
            tuple(ids[mask.bool()].tolist())
            for batch in batches
            for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        }
        distinct = sorted(set().union(*ranks.gather(own)))
        self.run.data.seen_prompts = [list(ids) for ids in distinct[:_MAX_SEEN_PROMPTS]]

    def _scorer_reads_prompts(self) -> bool:
        curriculum = self.run.config.curriculum
        if curriculum is None or curriculum.settings.grid[0] == 1:
            return False
        traits = curriculum.prompt_scorer.traits
        if curriculum.follows_rewards and traits.cheap:
            return False  # The scores only put the rows into bins, and the rewards choose among those.
        return traits.columns is None or "prompt" in traits.columns


def find_tied(trainer: Any, by_function: Tensor) -> Tensor:
    """Return whether each completion is in a group whose rewards are exactly equal, so that none has an advantage.

    Args:
        trainer: A `GRPOTrainer` or an `RLOOTrainer`.
        by_function: The unweighted rewards, of shape (completions, reward functions), with NaN for None.
    """
    by_function = by_function.detach().float().cpu()
    compared = by_function if _normalizes_each_function(trainer) else total_rewards(trainer, by_function)[:, None]
    groups = compared.unflatten(0, (-1, trainer.num_generations))
    highest = groups.masked_fill(groups.isnan(), -torch.inf).amax(1, keepdim=True)
    is_equal = groups.isnan() | ((groups == highest) & groups.isfinite())
    return is_equal.flatten(1).all(1).repeat_interleave(trainer.num_generations)


def model_copy(args: Any) -> int:
    """Return the number of the model copy that samples here. The shards of one vLLM model must draw the same tokens."""
    is_colocated = args.use_vllm and args.vllm_mode == "colocate"
    return ranks.index() // (args.vllm_tensor_parallel_size if is_colocated else 1)


def total_rewards(trainer: Any, by_function: Tensor) -> Tensor:
    """Weight, sum and clip rewards of shape (completions, reward functions), as the trainer does."""
    totals = _weighted_sum(by_function, trainer.reward_weights.cpu())
    limits = getattr(trainer, "reward_clip_range", None)
    return totals.clamp(*limits) if limits else totals


def _normalizes_each_function(trainer: Any) -> bool:
    return getattr(trainer, "multi_objective_aggregation", None) == "normalize_then_sum"


def _reset_without_observation(stock: Method, /, **row: Any) -> Any:
    observation = stock(**row)
    if observation:
        raise CurriError(_SCORER_SEES_OTHER_PROMPTS)
    return observation


def _weighted_sum(by_function: Tensor, weights: Tensor) -> Tensor:
    """Sum (completions, reward functions) over the functions. An unscored completion gets what TRL gives it."""
    unscored = torch.nan if compat.ignores_unscored_completions() else 0
    return (by_function * weights).nansum(1).masked_fill(by_function.isnan().all(1), unscored)


def _normalize(rewards: Tensor) -> Tensor:
    """Standardize one function's rewards within a group. Ties give exactly 0, and values that are not finite NaN."""
    is_scored = rewards.isfinite()
    scored = rewards[is_scored].double()
    if is_tied(scored.tolist()):
        return torch.zeros_like(rewards).masked_fill(~is_scored, torch.nan)
    normalized = (rewards.double() - scored.mean()) / (scored.std() + _GRPO_EPSILON)
    return normalized.float().masked_fill(~is_scored, torch.nan)


def _pack(batches: list[dict[str, Any]]) -> bytes:
    """Serialize batches with safetensors. Other values, such as the count of each row's images, go in as JSON."""
    tensors = {}
    others: list[dict[str, Any]] = [{} for _ in batches]
    for number, batch in enumerate(batches):
        for name, value in batch.items():
            if torch.is_tensor(value):
                tensors[f"{number}/{name}"] = value.to("cpu", copy=True).contiguous()
            else:
                others[number][name] = value
    return save(tensors | {"others": torch.tensor(list(json.dumps(others).encode()), dtype=torch.uint8)})


def _unpack(packed: bytes, device: torch.device) -> list[dict[str, Any]]:
    tensors = load(packed)
    batches = json.loads(bytes(tensors.pop("others").tolist()))
    for key, tensor in tensors.items():
        number, name = key.split("/", 1)
        batches[int(number)][name] = tensor.to(device)
    return batches
