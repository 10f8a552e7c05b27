"""Refuses to score the dataset's prompts when a GRPO environment supplies or extends them.

Only `reset()` tells what the prompt is, and calling it for every row would start as many sandboxes.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datasets import Dataset

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import plain_text
from curri_plugins.training import compat
from curri_plugins.training.config import RunConfig

_REFUSAL = (
    "The environment's reset() supplies the prompt or a part of it, so the curriculum's prompt_scorer would score "
    "other prompts than the trainer trains on. Use the default scorer or a score column, or put the whole prompt in "
    "the dataset and return None from reset()."
)


def check_has_prompts(trainer: Any, dataset: Dataset, config: RunConfig) -> None:
    """Raise at once if the rows have no prompt of their own, so that it must come from the environment."""
    if compat.environments(trainer) and _scores_prompts(config):
        prompt = dataset.with_format(None)[0].get("prompt")
        if not (prompt and plain_text(prompt)):
            raise CurriError(_REFUSAL)


@contextmanager
def refusing_observations(trainer: Any, config: RunConfig) -> Iterator[None]:
    """Raise as soon as the trainer's own call of `reset()` returns something to add to a prompt."""

    def reset(stock: Callable[..., Any], /, **row: Any) -> Any:
        if observation := stock(**row):
            raise CurriError(_REFUSAL)
        return observation

    with ExitStack() as stack:
        for environment in compat.environments(trainer) if _scores_prompts(config) else ():
            stack.enter_context(compat.replaced(environment, reset=functools.partial(reset, environment.reset)))
        yield


def _scores_prompts(config: RunConfig) -> bool:
    curriculum = config.curriculum
    if curriculum is None or curriculum.settings.grid[0] == 1:
        return False
    traits = curriculum.prompt_scorer.traits
    if curriculum.follows_rewards and traits.cheap:  # The scores only group the rows. The rewards choose among them.
        return False
    return traits.columns is None or "prompt" in traits.columns
