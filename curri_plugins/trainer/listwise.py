"""A prompt's whole list of responses in one batch, laid out as pairs so that TRL's collator and forward pass serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from curri_plugins import ranks
from curri_plugins.errors import CurriError
from curri_plugins.online.picking import Prompt
from curri_plugins.trainer import feed, own_loss
from curri_plugins.trainer.prompts import LISTED, with_stored_responses
from curri_plugins.trainer.setup import Setup

LIST = "curri_list"
"""In a batch, the list that each sequence belongs to; or −1 if it only fills a place."""


def serve(setup: Setup, reward_scale: float) -> None:
    if not set(LISTED) <= set(setup.dataset.column_names):
        raise CurriError("ListwiseCallback needs a row for each prompt. Use load_preferences(..., pairs='list').")
    feed.check_can_order(setup.loader, setup.args)
    rows = _Lists(setup.loader.dataset, with_stored_responses(setup.dataset, setup.codec, setup.args))
    feed.serve(setup.loader, rows, _Collating(setup.loader.collate_fn, reward_scale))


def split_off(inputs: dict[str, Any]) -> tuple[dict[str, Any], own_loss.Loss]:
    """The batch for TRL, and its loss."""
    pairs = len(inputs[LIST]) // 2
    # TRL gathers a value for each pair from all processes, so all must have equally many.
    filled = [*range(pairs), *[0] * (max(ranks.gather(pairs)) - pairs)]
    inputs = {name: value[[*filled, *(pair + pairs for pair in filled)]] for name, value in inputs.items()}
    lists, labels = inputs.pop(LIST), feed.from_bits(inputs.pop(feed.LABEL))
    lists.view(2, -1)[:, pairs:] = -1

    def loss(implicit: Tensor) -> Tensor:
        members = [(lists == number).nonzero()[:, 0] for number in range(int(lists.max()) + 1)]
        # Best first, since that order breaks ties in rank, as at the first step.
        members = [places[labels[places].argsort(descending=True, stable=True)] for places in members]
        return torch.stack([own_loss.lambda_loss(implicit[places], labels[places]) for places in members]).mean()

    return inputs, loss


@dataclass
class _Lists(Sequence[tuple[dict[str, Any], Prompt]]):
    dataset: Dataset
    prompts: Sequence[Prompt]

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, number: Any) -> Any:
        return self.dataset[number], self.prompts[number]


@dataclass
class _Collating:
    collate: Callable[..., Any]
    reward_scale: float

    def __call__(self, items: list[tuple[dict[str, Any], Prompt]]) -> Any:
        """The best goes with the worst, and so on inwards. A middle one goes with the worst again."""
        rows, lists, labels = [], [], []
        for number, (row, prompt) in enumerate(items):
            scores = self.reward_scale * np.array([response.reward for response in prompt.stored])
            wins = (1 + np.tanh((scores[:, None] - scores) / 2)).mean(1) / 2  # ψ: the mean of σ(its lead over each).
            for better in range((len(scores) + 1) // 2):
                is_middle = 2 * better + 1 == len(scores)
                worse = -1 if is_middle else -1 - better
                tokens = {"chosen_ids": prompt.stored[better].token_ids, "rejected_ids": prompt.stored[worse].token_ids}
                rows.append({**row, "prompt_ids": list(prompt.ids), **tokens})
                lists.append((number, -1 if is_middle else number))
                labels.append((wins[better], wins[worse]))
        batch = self.collate(rows)
        batch[LIST], batch[feed.LABEL] = torch.tensor(lists).T.flatten(), feed.to_bits(np.ravel(labels, "F").tolist())
        return batch
