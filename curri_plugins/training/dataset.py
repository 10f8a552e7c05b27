"""The rows that a run trains on, and the fingerprint by which a resumed run recognises them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset, concatenate_datasets

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS, PROMPT_COLUMNS, is_chat, plain_text
from curri_plugins.data import prompt_index, prompt_parts
from curri_plugins.data.reading import DESCRIPTION_PREFIX
from curri_plugins.models.chat_tokenizer import ChatTokenizer, prints_date
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.sampling.groups import SIDES
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.sampling.stored import LIST_COLUMNS, StoredGroups
from curri_plugins.training import compat

# The rows that are read at once. Hashes depend on these sizes, so changing one would break old checkpoints.
_TEXT_ROWS_PER_READ = 1024
_NUMBER_ROWS_PER_READ = 4096
# A transform may load an image for each row, so it gets few at once.
_TRANSFORMED_ROWS_PER_READ = 64
_NO_TOKENS = xxhash.xxh3_128().hexdigest()
_RESUME_ADVICE = "Resume with the same ones, or load the checkpoint as the model of a new run."


@dataclass(frozen=True)
class GroupedRows:
    """A dataset that has been converted to groups.

    Attributes:
        dataset: One row for each group. The trainer counts its steps by these.
        groups: The groups.
        head: For a stream, its first rows, from which the other two were made.
    """

    dataset: Dataset
    groups: StoredGroups
    head: Dataset | None = None


class TrainingData:
    """The training dataset with all its columns. A streaming dataset is represented by its first rows.

    Args:
        trainer: The trainer.
        loader: The trainer's training data loader.
        rows: The rows that it really trains on: after any `with_transform`, and after pairs were pooled into groups.
        given: The trainer's own dataset.
        trainer_samples: Whether the trainer samples completions, and so passes every column to reward functions.
        has_rewards: Whether a reward function or a judge can read the columns.
    """

    def __init__(
        self, trainer: Any, loader: Any, rows: Dataset, given: Dataset, trainer_samples: bool, has_rewards: bool
    ) -> None:
        self.loader = loader
        self.collate: Callable[..., Any] = loader.collate_fn
        """The trainer's own collator."""
        self.rows = rows
        self.given = given
        self.is_stream = not isinstance(loader.dataset, Dataset)
        self.max_length: int | None = getattr(trainer.args, "max_length", None)
        self.seen_prompts: list[list[int]] | None = [] if compat.environments(trainer) else None
        """The first step's prompts, if an environment generates them. The KL and health checks use these prompts."""
        self._trainer = trainer
        self._trainer_samples = trainer_samples
        self._has_rewards = has_rewards
        self._score_hashes: dict[str | None, str] = {}

    @property
    def waits_for_prompts(self) -> bool:
        """Whether an environment makes the prompts, and no step has shown any yet."""
        return self.seen_prompts == []

    @property
    def is_dpo(self) -> bool:
        return compat.TOKEN_COLUMNS.issubset(self.rows.column_names)

    @property
    def has_images(self) -> bool:
        """Whether the rows have images. TRL then tokenizes them only in its collator, or as it samples."""
        columns = set(self.rows.column_names)
        return bool(columns & IMAGE_COLUMNS) and not columns & {"prompt_ids", "input_ids"}

    @property
    def is_from_our_reader(self) -> bool:
        return _is_from_our_reader(self.given)

    @functools.cached_property
    def is_chat(self) -> bool:
        return self.seen_prompts is not None or is_chat(self.rows.with_format(None)[0])

    @property
    def tokenizer(self) -> Any:
        return compat.tokenizer_of(self._trainer)

    @functools.cached_property
    def chat_tokenizer(self) -> ChatTokenizer:
        trainer = self._trainer
        if trainer.processing_class is None:
            raise CurriError("This scorer needs a tokenizer. Pass processing_class= to the trainer.")
        return ChatTokenizer(trainer.processing_class, compat.unwrap(trainer.model)).follow(self.rows)

    @functools.cached_property
    def fingerprint(self) -> "DatasetFingerprint":
        chat_tokenizer = self.chat_tokenizer if hasattr(self.tokenizer, "eos_token_id") else None
        # Images are too large to hash, and the tokens have a hash of their own.
        skipped = {*IMAGE_COLUMNS, *compat.TOKEN_COLUMNS, *compat.REFERENCE_COLUMNS}
        columns = [name for name in self.given.column_names if name not in skipped] if self._has_rewards else []
        return _take_fingerprint(self.given, chat_tokenizer, self._trainer_samples, columns)

    def pair_scores(self, rows: Sequence[int]) -> list[Sequence[float]]:
        """Return the scores of each row's chosen and rejected response. A row that lacks one gets none."""
        if not set(SCORE_COLUMNS) <= set(self.rows.column_names):
            return [()] * len(rows)
        found = self.rows.with_format(None).select_columns(list(SCORE_COLUMNS))[rows]
        return [() if None in both else both for both in zip(*found.values(), strict=True)]

    def hash_scores(self, label_column: str | None = None) -> str:
        """Return a hash of the offline responses, scores and labels, which the hash of the tokens does not cover."""
        if label_column not in self._score_hashes:
            dataset = self.given.with_format(None)
            wanted = {*LIST_COLUMNS, *SCORE_COLUMNS, label_column}
            columns = [name for name in dataset.column_names if name in wanted]
            batches = dataset.select_columns(columns).iter(_NUMBER_ROWS_PER_READ) if columns else ()
            self._score_hashes[label_column] = digest([digest(batch) for batch in batches])
        return self._score_hashes[label_column]


def is_prompts_only(dataset: Any) -> bool:
    """Return whether `dataset` came from `online_dataset`, whose responses are blank."""
    if not isinstance(dataset, Dataset):
        return False
    rows = dataset.with_format(None)[:256]
    if "chosen" in rows and "rejected" in rows:
        chosen = rows["chosen"]
        are_all_alike = chosen == rows["rejected"] and all(text == chosen[0] for text in chosen)
        return are_all_alike and (not plain_text(chosen[0]) or len(rows["chosen_ids"][0]) <= 1)
    return "chosen_ids" in rows and rows["chosen_ids"] == rows.get("rejected_ids")


def list_lengths(dataset: Dataset, column: str) -> np.ndarray:
    """Return the length of each row's list in `column`."""
    batches = dataset.select_columns(column).with_format("arrow").iter(_NUMBER_ROWS_PER_READ)
    return np.concatenate([pc.list_value_length(batch[column]) for batch in batches])


def has_transform(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and dataset.format["type"] == "custom"


def apply_transform(dataset: Dataset, seed: int) -> Dataset:
    """Return `dataset` with the columns that its `with_transform` function makes, if those include the prompt.

    Images and tensors are not stored. A random transform is drawn once, from `seed`.
    """
    if not has_transform(dataset):
        return dataset
    stored = dataset.with_format(None)
    with global_generators_seeded(seed):
        first = dataset[0]
        if not first.keys() & {"prompt", "messages"}:
            return dataset
        skipped = IMAGE_COLUMNS | {name for name in stored.column_names if name.endswith("_ids")}
        made: dict[str, list[Any]] = {name: [] for name in first if name not in skipped and _is_json(first[name])}
        for start in range(0, len(dataset), _TRANSFORMED_ROWS_PER_READ):
            batch = dataset[start : start + _TRANSFORMED_ROWS_PER_READ]
            for name, values in made.items():
                values.extend(batch[name])
    # An empty column still tells the run that the prompts have images.
    for name in (first.keys() & IMAGE_COLUMNS).difference(stored.column_names):
        made[name] = [None] * len(dataset)
    transformed = Dataset.from_dict(made, on_mixed_types="use_json")
    others = [name for name in stored.column_names if name not in made]
    return concatenate_datasets([stored.select_columns(others), transformed], axis=1) if others else transformed


@dataclass(frozen=True)
class DatasetFingerprint:
    """Hashes that identify a dataset.

    Attributes:
        tokens: A hash of the token ids.
        columns: A hash of each column that a reward function or a judge can read.
        prompts: A hash of each row's prompt.
        text: A hash of the prompts and responses as text, if the rows have them.
        prints_date: Whether the chat template prints the date, so that the same text has other tokens on another day.
        tokenizer: A hash of the vocabulary and the chat template, if that prints the date.
    """

    tokens: str
    columns: dict[str, str]
    prompts: prompt_index.Hashes
    text: str | None = None
    prints_date: bool = False
    tokenizer: str | None = None

    def state_dict(self) -> files.Record:
        return {"text": self.text, "tokenizer": self.tokenizer, "columns": self.columns}

    def check_is_same(self, tokens: str, stored: files.Record | None) -> None:
        """Raise unless these are the rows of a checkpoint. `stored` is None if that has only the hash `tokens`."""
        self._check_prompts_and_responses(tokens, stored)
        recorded = stored.get("columns", {}) if stored else {}
        if changed := [name for name, content in recorded.items() if self.columns.get(name) != content]:
            raise CurriError(
                f"The checkpoint was made with other data or settings: data was different in the columns {changed}, "
                f"which reward functions and judges can read. {_RESUME_ADVICE}"
            )

    def _check_prompts_and_responses(self, tokens: str, stored: files.Record | None) -> None:
        # Rows with images have no tokens yet.
        has_other_text = self.tokens == _NO_TOKENS and stored is not None and stored["text"] != self.text
        if tokens == self.tokens and not has_other_text:
            return
        has_same_text = self.text is not None and stored is not None and stored["text"] == self.text
        if stored and has_same_text and self.prints_date and stored["tokenizer"] == self.tokenizer:
            ranks.warn(
                "The chat template prints today's date, so the rows now have other tokens than before the "
                "checkpoint, and they cannot be given that day's. Training continues, but not exactly as an "
                "uninterrupted run would."
            )
            return
        cause = "data was other rows, or the same in another order"
        if has_same_text:
            cause = "data was the same text, but the tokenizer or its chat template gave it other tokens"
        elif self.prints_date:
            cause += (
                ". Or it is the date, which the chat template prints: give the rows the day of that run, as in "
                "chat_template_kwargs={'date_string': '26 Jul 2024'}"
            )
        raise CurriError(f"The checkpoint was made with other data or settings: {cause}. {_RESUME_ADVICE}")


def _take_fingerprint(
    dataset: Dataset, chat_tokenizer: ChatTokenizer | None, trainer_samples: bool, reward_columns: Sequence[str]
) -> DatasetFingerprint:
    """Hash the dataset. The same pass warns of messages that the template drops, and of unused parts of a prompt."""
    dataset = dataset.with_format(None)
    first = dataset[0]
    tokens = _hash_tokens(dataset)
    column_hashes = {name: _hash_column(dataset, name) for name in reward_columns}
    if chat_tokenizer is None or not isinstance(first.get("prompt"), str | list):
        return DatasetFingerprint(tokens, column_hashes, prompt_index.hashes([]))
    if not (trainer_samples or _is_from_our_reader(dataset)):
        _warn_of_unused_columns(dataset)
    text = xxhash.xxh3_128()
    prompts = []
    columns = [name for name in (*PROMPT_COLUMNS, *SIDES) if name in first]
    for batch in dataset.select_columns(columns).iter(_TEXT_ROWS_PER_READ):
        text.update(digest(batch).encode())
        prompts.append(prompt_index.hashes(batch["prompt"]))
        if is_chat(first):
            _check_chats_render(batch, chat_tokenizer)
    has_date = is_chat(first) and prints_date(chat_tokenizer.tokenizer)
    tokenizer = digest(chat_tokenizer.tokenizer.get_vocab(), chat_tokenizer.template.text) if has_date else None
    return DatasetFingerprint(tokens, column_hashes, np.concatenate(prompts), text.hexdigest(), has_date, tokenizer)


def _check_chats_render(batch: dict[str, list[Any]], chat_tokenizer: ChatTokenizer) -> None:
    for values in zip(*batch.values(), strict=True):
        row = dict(zip(batch, values, strict=True))
        for side in SIDES:
            response = row[side] if isinstance(row.get(side), list) else []
            chat_tokenizer.template.check_renders([*row["prompt"], *response], row)


def _warn_of_unused_columns(dataset: Dataset) -> None:
    """Warn of columns that look like a part of the prompt, since TRL reads only `prompt`."""
    left_out = prompt_parts.UnusedPromptColumns(known=IMAGE_COLUMNS)
    for row in dataset.select(range(min(len(dataset), _TEXT_ROWS_PER_READ))):
        texts: list[Any] = [row[name] for name in ("prompt", *SIDES, "completion") if row.get(name)]
        left_out.see(row, *texts, tools=is_chat(row) and row.get("tools"))
    if ranks.is_main():
        left_out.warn("load_preferences and online_dataset put system text, history and tools into the prompt.")


def _hash_column(dataset: Dataset, name: str) -> str:
    content = xxhash.xxh3_128()
    for batch in dataset.select_columns(name).with_format("arrow").iter(_TEXT_ROWS_PER_READ):
        content.update(digest(batch[name].to_pylist()).encode())
    return content.hexdigest()


def _hash_tokens(dataset: Dataset) -> str:
    content = xxhash.xxh3_128()
    for name in sorted(name for name in dataset.column_names if name.endswith("_ids")):
        for batch in dataset.select_columns(name).with_format("arrow").iter(_NUMBER_ROWS_PER_READ):
            column = batch[name]
            if pa.types.is_list(column.type) and pa.types.is_integer(column.type.value_type):
                content.update(pc.list_value_length(column).to_numpy().astype("int64"))
                content.update(pc.list_flatten(column).to_numpy().astype("int64"))
    return content.hexdigest()


def _is_from_our_reader(dataset: Dataset) -> bool:
    return (dataset.info.description or "").startswith(DESCRIPTION_PREFIX)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_json, value.values()))
    if isinstance(value, list):
        return all(map(_is_json, value))
    return value is None or isinstance(value, str | int | float)
