"""The trainer's own division of a run into epochs, steps and batches, which we follow and never change."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from curri_plugins.base.arrays import Rows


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
        batch = loader.total_batch_size
        is_shared = getattr(loader.batch_sampler, "num_processes", 1) > 1
        epoch_rows = min(len(loader.dataset), len(loader) * batch)
        return cls(state.max_steps, epoch_rows, batch * args.gradient_accumulation_steps, batch if is_shared else 1)

    @classmethod
    def of_stream(cls, args: Any, state: Any) -> Self:
        """One epoch spans the run."""
        step_rows = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
        return cls(state.max_steps, state.max_steps * step_rows, step_rows, 1)

    @property
    def epoch_steps(self) -> int:
        return -(-self.epoch_rows // self.step_rows)

    def step_sizes(self, steps: range) -> Rows:
        """The rows in each step, before any filling."""
        return np.minimum(self.step_rows, self.epoch_rows - np.array(steps) % self.epoch_steps * self.step_rows)

    def filled_sizes(self, steps: range) -> Rows:
        return -(-self.step_sizes(steps) // self.multiple_of) * self.multiple_of

    def span(self, step: int, epochs: int = 1) -> range:
        """The steps of the epoch, or of the run of so many epochs, that holds `step`. It may end past `max_steps`."""
        length = epochs * self.epoch_steps
        return range(step - step % length, step - step % length + length)
