"""One look at the rows that the trainer will train on: what identifies them, and what the model will not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS, PROMPT_COLUMNS, is_chat
from curri_plugins.data import prompt_index, prompt_parts
from curri_plugins.data.reading import READ
from curri_plugins.models import chat_tokenizer as dates
from curri_plugins.models.chat_tokenizer import ChatTokenizer

_SIDES = ("chosen", "rejected")
_ROWS_PER_READ = 1024
_NO_TOKENS = xxhash.xxh3_128().hexdigest()
_OTHERWISE = "Resume with the same ones, or load the checkpoint as the model of a new run."


@dataclass(frozen=True)
class DatasetFingerprint:
    tokens: str
    text: str | None
    """None where we are not shown it."""
    tokenizer: str | None
    prompts: prompt_index.Hashes
    prints_date: bool
    """Whether the chat template does, so that the same rows have other tokens on another day."""
    notes: str
    """What our loader made of the source."""
    columns: dict[str, str]
    """A hash of each column that a reward function or a judge can read. Empty in a run that has neither."""

    def state_dict(self) -> files.Record:
        return {"text": self.text, "tokenizer": self.tokenizer, "columns": self.columns}

    def check_is_same(self, tokens: str, stored: files.Record | None) -> None:
        """Raise unless these are the rows of a checkpoint. `stored` is None if that has only a hash of their tokens."""
        self._check_prompts_and_responses(tokens, stored)
        recorded = (stored or {}).get("columns", {})
        if changed := [name for name, content in recorded.items() if self.columns.get(name) != content]:
            raise CurriError(
                f"The checkpoint was made with other data or settings: data was different in the columns {changed}, "
                f"which reward functions and judges can read. {_OTHERWISE}"
            )

    def _check_prompts_and_responses(self, tokens: str, stored: files.Record | None) -> None:
        # Rows with images have no tokens yet.
        has_other_text = self.tokens == _NO_TOKENS and stored is not None and stored["text"] != self.text
        if tokens == self.tokens and not has_other_text:
            return
        has_same_text = self.text is not None and stored is not None and stored["text"] == self.text
        if stored and has_same_text and self.prints_date and stored["tokenizer"] == self.tokenizer:
            ranks.warn(
                "The chat template prints today's date, so the rows now have other tokens than before the checkpoint, "
                "and they cannot be given that day's. The run goes on, but not exactly as an unbroken one."
            )
            return
        causes = ["data was other rows, or the same in another order"]
        if has_same_text:
            causes = ["data was the same text, but the tokenizer or its chat template gave it other tokens"]
        elif self.prints_date:
            causes.append(
                "Or it is the date, which the chat template prints: give the rows the day of that run, as in "
                "chat_template_kwargs={'date_string': '26 Jul 2024'}"
            )
        if stored is None and self.notes:
            causes.append(
                f"Its release may have read the same source otherwise, where now {self.notes}. The checkpoint holds "
                "only a hash of its rows, so they cannot be taken from it. columns={name: None} leaves a column out"
            )
        raise CurriError(f"The checkpoint was made with other data or settings: {'. '.join(causes)}. {_OTHERWISE}")


def take_fingerprint(
    dataset: Dataset,
    chat_tokenizer: ChatTokenizer | None,
    columns_are_read: bool = False,
    reward_columns: Sequence[str] = (),
) -> DatasetFingerprint:
    """Warns of messages that the template drops, and of columns that look like a part of the prompt.

    `columns_are_read` where the trainer hands them all to its reward functions. `reward_columns` are those that
    a reward can depend on, and each gets a hash of its own.
    """
    dataset, description = dataset.with_format(None), dataset.info.description or ""
    notes = description.removeprefix(READ).strip() if description.startswith(READ) else ""
    first = dataset[0]
    hashes = {name: _hash_column(dataset, name) for name in reward_columns}
    if chat_tokenizer is None or not isinstance(first.get("prompt"), str | list):
        return DatasetFingerprint(_hash_tokens(dataset), None, None, prompt_index.hashes([]), False, notes, hashes)
    if not (columns_are_read or description.startswith(READ)):
        _warn_of_unused_columns(dataset)
    text, prompts = xxhash.xxh3_128(), []
    columns = [name for name in (*PROMPT_COLUMNS, *_SIDES) if name in first]
    for batch in dataset.select_columns(columns).iter(_ROWS_PER_READ):
        text.update(digest(batch).encode())
        prompts.append(prompt_index.hashes(batch["prompt"]))
        for values in zip(*batch.values(), strict=True) if is_chat(first) else ():
            row = dict(zip(batch, values, strict=True))
            for side in _SIDES:
                answer = row.get(side)
                chat_tokenizer.template.check_renders(
                    [*row["prompt"], *(answer if isinstance(answer, list) else ())], row
                )
    prints_date = is_chat(first) and dates.prints_date(chat_tokenizer.tokenizer)
    tokenizer = digest(chat_tokenizer.tokenizer.get_vocab(), chat_tokenizer.template.text) if prints_date else None
    return DatasetFingerprint(
        _hash_tokens(dataset), text.hexdigest(), tokenizer, np.concatenate(prompts), prints_date, notes, hashes
    )


def _warn_of_unused_columns(dataset: Dataset) -> None:
    """TRL reads `prompt` alone. The first rows are enough to tell."""
    left_out = prompt_parts.LeftOut(known=IMAGE_COLUMNS)
    for row in dataset.select(range(min(len(dataset), _ROWS_PER_READ))):
        texts: list[Any] = [row[name] for name in ("prompt", *_SIDES, "completion") if row.get(name)]
        left_out.see(row, *texts, tools=is_chat(row) and row.get("tools"))
    if ranks.is_main():
        left_out.warn("load_preferences and online_dataset put system text, history and tools into the prompt.")


def _hash_column(dataset: Dataset, name: str) -> str:
    content = xxhash.xxh3_128()
    for batch in dataset.select_columns(name).with_format("arrow").iter(_ROWS_PER_READ):
        content.update(digest(batch[name].to_pylist()).encode())
    return content.hexdigest()


def _hash_tokens(dataset: Dataset) -> str:
    content = xxhash.xxh3_128()
    for name in sorted(name for name in dataset.column_names if name.endswith("_ids")):
        for batch in dataset.select_columns(name).with_format("arrow").iter(4096):
            if pa.types.is_list(batch[name].type) and pa.types.is_integer(batch[name].type.value_type):
                for values in (pc.list_value_length(batch[name]), pc.list_flatten(batch[name])):
                    content.update(values.to_numpy().astype("int64"))
    return content.hexdigest()
