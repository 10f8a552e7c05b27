"""A dataset's rows as prompts: to be sampled for, or with the responses that are stored for them."""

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

_PLACEHOLDERS = {"chosen", "rejected", "prompt_ids", "chosen_ids", "rejected_ids"}


@dataclass(frozen=True)
class Prompt:
    number: int
    """Its row in the dataset."""
    row: Row
    ids: tuple[int, ...]
    token_budget: int | None
    """How many tokens a response may have."""
    stored: Sequence[Response] = ()
    repeat: int = 0
    """How often it has come before in this round."""


@dataclass(frozen=True)
class Prompts(Sequence[Prompt]):
    """Each is loaded when it is asked for."""

    rows: Rows
    load: Callable[[int], Prompt]
    lengths: Rows | None = None
    """Of each row's prompt, where responses are to be sampled."""
    repeats: Rows | None = None
    """How often each of `rows` has come before."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index], repeats=None if self.repeats is None else self.repeats[index])
        prompt = self.load(int(self.rows[index]))
        return prompt if self.repeats is None else replace(prompt, repeat=int(self.repeats[index]))

    def take(self, rows: Rows) -> "Prompts":
        """The longest first, so that prompts of like length are sampled together."""
        rows = np.sort(rows)
        repeats = np.arange(len(rows)) - np.searchsorted(rows, rows)
        order = np.arange(len(rows)) if self.lengths is None else np.argsort(-self.lengths[rows], kind="stable")
        return replace(self, rows=rows[order], repeats=repeats[order])


def to_sample_for(dataset: Dataset, models: Models, max_new_tokens: int, max_length: int | None) -> Prompts:
    """The rows that leave room for a response, within both `max_length` and the model's context."""
    limit = min(filter(None, (max_length, models.context_length)), default=None)
    prompts, lengths = dict[int, Prompt](), np.zeros(len(dataset), np.int64)
    for number, row in enumerate(dataset.with_format(None)):
        ids = tuple(models.chat_tokenizer.encode(row))
        lengths[number] = len(ids)
        token_budget = max_new_tokens if limit is None else min(max_new_tokens, limit - len(ids))
        if token_budget > 0:
            prompts[number] = Prompt(number, _shown(row), ids, token_budget)
    what = f"max_length={limit}" if limit == max_length else f"the model's context of {limit} tokens"
    if not prompts:
        raise CurriError(f"Every prompt fills {what}, which leaves no room for a response. Shorten the prompts.")
    if left_out := len(dataset) - len(prompts):
        ranks.warn(f"{left_out:,} prompts fill {what} and are left out; others take their places.")
    if cramped := sum(prompt.token_budget != max_new_tokens for prompt in prompts.values()):
        ranks.warn(f"{cramped:,} prompts leave fewer than max_new_tokens={max_new_tokens} within {what}.")
    return Prompts(np.array(list(prompts)), prompts.__getitem__, lengths)


def to_pick_from(dataset: Dataset, stored: Groups, max_length: int | None) -> Prompts:
    """`stored` has a group for each row."""
    rows = dataset.with_format(None).remove_columns(sorted(_PLACEHOLDERS & set(dataset.column_names)))

    def load(number: int) -> Prompt:
        group = stored.get(number)
        token_budget = max_length and max_length - len(group.prompt_ids)
        return Prompt(number, rows[number], tuple(group.prompt_ids), token_budget, group.responses)

    return Prompts(np.arange(len(dataset)), load)


def _shown(row: Row) -> Row:
    return {name: value for name, value in row.items() if name not in _PLACEHOLDERS}
