"""A step waits for its slowest process. Packed, a batch costs what its tokens do, so those are evened out."""

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset


def balance(rows: Sequence[int], costs: Sequence[float], batches: int) -> list[int]:
    """The same rows, as equally large batches end to end. The costliest that is left goes to the lightest batch."""
    dealt, lightest = [list[int]() for _ in range(batches)], [(0.0, batch) for batch in range(batches)]
    for cost, row in sorted(zip(costs, rows, strict=True), key=lambda both: -both[0]):
        load, batch = heapq.heappop(lightest)
        dealt[batch].append(row)
        if len(dealt[batch]) < len(rows) // batches:
            heapq.heappush(lightest, (load + cost, batch))
    return [row for batch in dealt for row in batch]


def token_counts(dataset: Dataset, max_length: int | None) -> np.ndarray:
    """Of each row, packed. A group's other responses are taken to be as long as the two that TRL has tokenized."""
    prompt, *sides = (lengths(dataset, f"{part}_ids") for part in ("prompt", "chosen", "rejected"))
    answers = sum(np.minimum(side, np.maximum((max_length or np.inf) - prompt, 0)) for side in sides)
    listed = next((name for name in ("scores", "ranks") if name in dataset.column_names), None)
    return prompt + answers * (lengths(dataset, listed) / 2 if listed else 1)


def lengths(dataset: Dataset, column: str) -> np.ndarray:
    batches = dataset.select_columns(column).with_format("arrow").iter(4096)
    return np.concatenate([pc.list_value_length(batch[column]) for batch in batches])


@dataclass(frozen=True)
class BalancedSampler:
    """Each step keeps the rows that `sampler` gives it. An epoch's last, if it is short, also keeps their order."""

    sampler: Any
    costs: np.ndarray
    step_rows: int
    batches: int

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        order: Iterable[int] = iter(self.sampler)
        while rows := [*itertools.islice(order, self.step_rows)]:
            costs = self.costs[np.array(rows) % len(self.costs)].tolist()  # A group's index also carries its step.
            yield from balance(rows, costs, self.batches) if len(rows) == self.step_rows else rows

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
