"""What a task hands to the training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Metrics = dict[str, Any]
Judge = Callable[[list[str], list[str]], list[float]]


@dataclass(frozen=True)
class Problem:
    """One seed of a task. All arms get the same one, which is what pairs their results."""

    start: Any
    """The starting model. It is copied, never trained."""
    tokenizer: Any
    steps: int
    max_length: int
    rankings: Callable[[], list[dict[str, Any]]]
    """Stored data: each training prompt with its `responses` and their `scores`."""
    measure: Callable[[Any, str, bool], Metrics]
    """`measure(model, split, in_full)`. The learning rate is chosen by the `objective` in it."""
    complexity_tokens: int
    snapshots: int = 1
    prompts: list[str] | None = None
    judge: Judge | None = None
