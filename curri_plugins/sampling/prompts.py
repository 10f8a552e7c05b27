"""Turns a dataset's rows into prompts, either to sample completions for or with their offline responses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.models.generation.models import Models
from curri_plugins.sampling.groups import Groups, Response

# The trainer's columns for a pair. They are only placeholders here, so plugins do not see them.
_PAIR_COLUMNS = {"chosen", "rejected", "prompt_ids", "chosen_ids", "rejected_ids"}


@dataclass(frozen=True)
class Prompt:
    """One prompt of a round."""

    number: int
    """The row's index in the dataset."""
    row: Row
    ids: tuple[int, ...]
    token_budget: int | None
    """The maximum number of tokens in a response."""
    stored: Sequence[Response] = ()
    """The prompt's responses in offline data."""
    repeat: int = 0
    """The number of earlier occurrences of this prompt in the round."""


@dataclass(frozen=True)
class Prompts(Sequence[Prompt]):
    """A sequence of prompts, each of which is loaded on access."""

    rows: Rows
    load: Callable[[int], Prompt]
    lengths: Rows | None = None
    """The number of tokens in each dataset row's prompt, if completions will be sampled."""
    repeats: Rows | None = None
    """The number of earlier occurrences of each entry of `rows`."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index], repeats=None if self.repeats is None else self.repeats[index])
        prompt = self.load(int(self.rows[index]))
        return prompt if self.repeats is None else replace(prompt, repeat=int(self.repeats[index]))

    def take(self, rows: Rows) -> "Prompts":
        """Return the prompts of `rows`, longest first, so that prompts of similar length are sampled together."""
        rows = np.sort(rows)
        repeats = np.arange(len(rows)) - np.searchsorted(rows, rows)
        order = np.arange(len(rows)) if self.lengths is None else np.argsort(-self.lengths[rows], kind="stable")
        return replace(self, rows=rows[order], repeats=repeats[order])


def prompts_to_sample(dataset: Dataset, models: Models, max_new_tokens: int, max_length: int | None) -> Prompts:
    """Return the prompts that leave room for a completion within both `max_length` and the model's context."""
    limit = models.length_limit(max_length)
    prompts: dict[int, Prompt] = {}
    lengths = np.zeros(len(dataset), np.int64)
    for number, row in enumerate(dataset.with_format(None)):
        ids = tuple(models.chat_tokenizer.encode(row))
        lengths[number] = len(ids)
        token_budget = max_new_tokens if limit is None else min(max_new_tokens, limit - len(ids))
        if token_budget > 0:
            prompts[number] = Prompt(number, _without_pair_columns(row), ids, token_budget)
    limit_name = f"max_length={limit}" if limit == max_length else f"the model's context of {limit} tokens"
    if not prompts:
        raise CurriError(f"Every prompt fills {limit_name}, which leaves no room for a response. Shorten the prompts.")
    left_out = len(dataset) - len(prompts)
    if left_out:
        ranks.warn(
            f"{left_out:,} prompts fill {limit_name} and are left out; others take their places. Raise max_length to "
            "keep them."
        )
    cramped = sum(prompt.token_budget != max_new_tokens for prompt in prompts.values())
    if cramped:
        ranks.warn(
            f"{cramped:,} prompts leave fewer than max_new_tokens={max_new_tokens} within {limit_name}, so their "
            "responses may be cut off early. Raise max_length to avoid that."
        )
    return Prompts(np.array(list(prompts)), prompts.__getitem__, lengths)


def prompts_with_responses(dataset: Dataset, stored: Groups, max_length: int | None) -> Prompts:
    """Return the prompts with their offline responses. `stored` has one group for each row of `dataset`."""
    rows = dataset.with_format(None).remove_columns(sorted(_PAIR_COLUMNS & set(dataset.column_names)))

    def load(number: int) -> Prompt:
        group = stored.get(number)
        token_budget = max_length - len(group.prompt_ids) if max_length else max_length
        return Prompt(number, rows[number], tuple(group.prompt_ids), token_budget, group.responses)

    return Prompts(np.arange(len(dataset)), load)


def _without_pair_columns(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _PAIR_COLUMNS}
