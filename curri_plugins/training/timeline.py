"""The trainer's own division of a run into epochs, steps and batches, which we follow and never change."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from datasets import Dataset

from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError


@dataclass(frozen=True)
class Timeline:
    """Says how many rows each optimizer step has. Steps count from 0 here.

    Attributes:
        max_steps: The steps of the run.
        epoch_rows: The rows of an epoch. Under `drop_last` they are fewer than the dataset has.
        step_rows: The global batch size, over all processes and gradient accumulation.
        multiple_of: A short step is filled up to a multiple of this, so that every process gets a batch.
    """

    max_steps: int
    epoch_rows: int
    step_rows: int
    multiple_of: int

    @classmethod
    def of(cls, loader: Any, args: Any, state: Any) -> Self:
        if not isinstance(loader.dataset, Dataset):  # One epoch spans the run.
            step_rows = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
            return cls(state.max_steps, state.max_steps * step_rows, step_rows, 1)
        batch = loader.total_batch_size
        is_shared = getattr(loader.batch_sampler, "num_processes", 1) > 1
        epoch_rows = min(len(loader.dataset), len(loader) * batch)
        return cls(state.max_steps, epoch_rows, batch * args.gradient_accumulation_steps, batch if is_shared else 1)

    @property
    def epoch_steps(self) -> int:
        return -(-self.epoch_rows // self.step_rows)

    def step_sizes(self, steps: range) -> Rows:
        """Return the number of rows in each step, before any filling."""
        return np.minimum(self.step_rows, self.epoch_rows - np.array(steps) % self.epoch_steps * self.step_rows)

    def filled_sizes(self, steps: range) -> Rows:
        """Return the number of rows in each step, after filling."""
        return -(-self.step_sizes(steps) // self.multiple_of) * self.multiple_of

    def continues_generation(self, step: int) -> bool:
        """Return whether `step` begins with completions that the trainer sampled in an earlier step."""
        return False

    def span(self, step: int, epochs: int = 1) -> range:
        """Return the steps of the block of `epochs` epochs that holds `step`. The block may end past `max_steps`."""
        length = epochs * self.epoch_steps
        start = step - step % length
        return range(start, start + length)


@dataclass(frozen=True)
class GenerationTimeline(Timeline):
    """The timeline of GRPO and RLOO. A step's rows are the prompts that it samples for, so it may have none.

    Attributes:
        prompts: The prompts of one generation, over all processes.
        generate_every: The batches that train on one generation.
        accumulation: The batches of one optimizer step.
    """

    prompts: int
    generate_every: int
    accumulation: int

    @classmethod
    def of(cls, loader: Any, args: Any, state: Any) -> Self:
        prompts = args.generation_batch_size // args.num_generations
        every = args.steps_per_generation * args.num_iterations
        accumulation = args.gradient_accumulation_steps
        is_stream = not isinstance(loader.dataset, Dataset)
        generations = state.max_steps * accumulation if is_stream else len(loader.dataset) // prompts
        if not generations:
            raise CurriError(
                f"The trainer samples for {prompts:,} prompts at a time, and the dataset has {len(loader.dataset):,}. "
                "Add prompts, or lower the batch size."
            )
        step_rows = -(-prompts * accumulation // every)
        return cls(state.max_steps, generations * prompts, step_rows, 1, prompts, every, accumulation)

    @property
    def epoch_steps(self) -> int:
        return -(-self._epoch_batches // self.accumulation)

    def continues_generation(self, step: int) -> bool:
        return bool(self._first_batch(step) % self.generate_every)

    def batches(self, step: int) -> range:
        """Return the numbers, within the run, of the step's batches. An epoch's last step may have fewer."""
        return range(self._first_batch(step), self._first_batch(step + 1))

    def step_sizes(self, steps: range) -> Rows:
        generations_before = -(-self._first_batch(np.arange(steps.start, steps.stop + 1)) // self.generate_every)
        return np.diff(generations_before) * self.prompts

    @property
    def _epoch_batches(self) -> int:
        return self.epoch_rows // self.prompts * self.generate_every

    def _first_batch(self, step: Any) -> Any:
        return step // self.epoch_steps * self._epoch_batches + step % self.epoch_steps * self.accumulation
