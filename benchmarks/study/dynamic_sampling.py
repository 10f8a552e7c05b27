"""The rival: drop the groups whose rewards tie, and sample more until the batch is full (DAPO, arXiv 2503.14476)."""

from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from trl import GRPOTrainer
from trl.trainer.utils import pad

from curri_plugins.curriculum.schedule import shuffled_passes

_SIDES = {"prompt_ids": "left", "prompt_mask": "left", "completion_ids": "right", "completion_mask": "right"}


class DynamicSamplingTrainer(GRPOTrainer):
    """It stops, and its learning rate reaches 0, when it has sampled as many responses as `max_steps` would.

    It wastes no informative group: those beyond a full batch wait for the next.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        count = self.args.max_steps * self.args.generation_batch_size // self.num_generations
        self._rows = shuffled_passes(np.arange(len(self.train_dataset)), count, np.random.default_rng(self.args.seed))
        self._spent, self._waiting = 0, list[dict[str, torch.Tensor]]()

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        def share(step: int) -> float:
            return min((step + 1) / self.args.warmup_steps, 1 - (self._spent - 1) / len(self._rows))

        self.lr_scheduler = LambdaLR(self.optimizer, share)
        return self.lr_scheduler

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        size, batch = self.num_generations, None
        while len(self._waiting) < len(inputs) and self._spent < len(self._rows):
            rows = self._rows[self._spent :][: len(inputs) // size].repeat(size).tolist()
            self._spent += len(rows) // size
            batch = super()._generate_and_score_completions([self.train_dataset[row] for row in rows])
            for index in batch["advantages"].view(-1, size).any(1).repeat_interleave(size).nonzero()[:, 0]:
                self._waiting.append({name: batch[name][index] for name in (*_SIDES, "advantages")})
        self.control.should_training_stop = self._spent >= len(self._rows)
        kept, self._waiting = self._waiting[: len(inputs)], self._waiting[len(inputs) :]
        if not kept:
            return batch
        found = {name: pad([each[name] for each in kept], 0, side) for name, side in _SIDES.items()}
        advantages = torch.stack([each["advantages"] for each in kept])
        return found | {"advantages": advantages, "num_items_in_batch": found["completion_mask"].sum()}
