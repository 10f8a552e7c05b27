"""The trainer's own division of a run into epochs, steps and batches, which we follow and never change."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from datasets import Dataset

from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError


@dataclass(frozen=True)
class Timeline:
    max_steps: int
    epoch_rows: int
    """Fewer than the dataset has, under `drop_last`."""
    step_rows: int
    """The global batch: over all processes and accumulation."""
    multiple_of: int
    """With several processes, every step's rows are filled up to a multiple of this, so that all get a batch."""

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
        """The rows in each step, before any filling."""
        return np.minimum(self.step_rows, self.epoch_rows - np.array(steps) % self.epoch_steps * self.step_rows)

    def filled_sizes(self, steps: range) -> Rows:
        return -(-self.step_sizes(steps) // self.multiple_of) * self.multiple_of

    def continues_generation(self, step: int) -> bool:
        """Whether `step` begins with completions that the trainer sampled in an earlier step."""
        return False

    def span(self, step: int, epochs: int = 1) -> range:
        """The steps of the epoch, or of the run of so many epochs, that holds `step`. It may end past `max_steps`."""
        length = epochs * self.epoch_steps
        return range(step - step % length, step - step % length + length)


@dataclass(frozen=True)
class GenerationTimeline(Timeline):
    """Of GRPO and RLOO. A step's rows are the prompts that are sampled for in it, so it may have none."""

    prompts: int
    """Of one generation, over all processes."""
    generate_every: int
    accumulation: int
    """Both in batches."""

    @classmethod
    def of(cls, loader: Any, args: Any, state: Any) -> Self:
        prompts, every = (
            args.generation_batch_size // args.num_generations,
            args.steps_per_generation * args.num_iterations,
        )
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
        """Their numbers in the run. An epoch's last step may have fewer."""
        return range(self._first_batch(step), self._first_batch(step + 1))

    def step_sizes(self, steps: range) -> Rows:
        generations_before = -(-self._first_batch(np.arange(steps.start, steps.stop + 1)) // self.generate_every)
        return np.diff(generations_before) * self.prompts

    @property
    def _epoch_batches(self) -> int:
        return self.epoch_rows // self.prompts * self.generate_every

    def _first_batch(self, step: Any) -> Any:
        return step // self.epoch_steps * self._epoch_batches + step % self.epoch_steps * self.accumulation
