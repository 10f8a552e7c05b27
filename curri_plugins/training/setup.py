"""What the parts of a run have in common."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import IMAGE_COLUMNS, is_chat
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.sampling.stored import LIST_COLUMNS
from curri_plugins.training.compat import REFERENCE_COLUMNS, TOKEN_COLUMNS
from curri_plugins.training.rewards import RewardRecord
from curri_plugins.training.state.fingerprint import DatasetFingerprint, take_fingerprint
from curri_plugins.training.state.log import RunLog
from curri_plugins.training.state.timeline import Timeline


@dataclass
class Setup:
    args: Any
    state: Any
    model: Any
    processing_class: Any
    optimizer: Any
    loader: Any
    collate: Callable[..., Any]
    """The trainer's own."""
    dataset: Dataset
    """The rows that the trainer will really train on, with all their columns and after any `with_transform`."""
    given_dataset: Dataset
    """The trainer's own dataset: the same rows, or the pairs that were pooled into them."""
    timeline: Timeline
    log: RunLog
    scale: RewardScale
    dates: dict[str, str]
    """What the chat template's calls of `strftime_now` give."""
    is_stream: bool
    """If so, its first rows stand for it as `dataset` and `given_dataset`."""
    trainer_samples: bool
    rewards: RewardRecord | None
    """Where the responses are sampled."""
    seen_prompts: list[list[int]] | None = None
    """Where an environment makes the prompts, KL and health are measured on those of the first step. Otherwise None."""
    reference: Network | None = None
    _score_hashes: dict[str | None, str] = field(default_factory=dict)

    @property
    def order_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    @property
    def max_length(self) -> int | None:
        return getattr(self.args, "max_length", None)

    @property
    def is_dpo(self) -> bool:
        return TOKEN_COLUMNS.issubset(self.dataset.column_names)

    @property
    def has_images(self) -> bool:
        """TRL then tokenizes the rows only in its collator, or as it samples."""
        columns = set(self.dataset.column_names)
        return bool(columns & IMAGE_COLUMNS) and not columns & {"prompt_ids", "input_ids"}

    @functools.cached_property
    def is_chat(self) -> bool:
        return self.seen_prompts is not None or is_chat(self.dataset.with_format(None)[0])

    @functools.cached_property
    def chat_tokenizer(self) -> ChatTokenizer:
        if self.processing_class is None:
            raise CurriError("This scorer needs a tokenizer. Pass processing_class= to the trainer.")
        return ChatTokenizer(self.processing_class, self.model).follow(self.dataset)

    @functools.cached_property
    def models(self) -> Models:
        return build_models(self.model, self.reference, self.chat_tokenizer, self.args, self.optimizer)

    def stored_scores(self, rows: Sequence[int]) -> list[Sequence[float]]:
        """Of each one's chosen and rejected response, where it has both."""
        if not set(SCORE_COLUMNS) <= set(self.dataset.column_names):
            return [()] * len(rows)
        found = self.dataset.with_format(None).select_columns(list(SCORE_COLUMNS))[rows]
        return [() if None in both else both for both in zip(*found.values(), strict=True)]

    def hash_scores(self, label_column: str | None = None) -> str:
        """Of what is read of stored responses, beside the tokens of the pairs."""
        if label_column not in self._score_hashes:
            read, dataset = {*LIST_COLUMNS, *SCORE_COLUMNS, label_column}, self.given_dataset.with_format(None)
            columns = [name for name in dataset.column_names if name in read]
            batches = dataset.select_columns(columns).iter(4096) if columns else ()
            self._score_hashes[label_column] = digest([digest(batch) for batch in batches])
        return self._score_hashes[label_column]

    @functools.cached_property
    def fingerprint(self) -> DatasetFingerprint:
        has_tokenizer = hasattr(getattr(self.processing_class, "tokenizer", self.processing_class), "eos_token_id")
        chat_tokenizer = self.chat_tokenizer if has_tokenizer else None
        # Images are too large to hash, and the tokens have a hash of their own.
        skipped = {*IMAGE_COLUMNS, *TOKEN_COLUMNS, *REFERENCE_COLUMNS}
        columns = [name for name in self.given_dataset.column_names if name not in skipped] if self.rewards else []
        return take_fingerprint(self.given_dataset, chat_tokenizer, self.trainer_samples, columns)


def build_models(
    model: Any, reference: Network | None, chat_tokenizer: ChatTokenizer, args: Any, optimizer: Any
) -> Models:
    policy = Network(model)
    if reference is not None and reference.vocabulary_size != policy.vocabulary_size:
        raise CurriError(
            f"The reference has a vocabulary of {reference.vocabulary_size} tokens and the policy one of "
            f"{policy.vocabulary_size}, so their logits cannot be mixed or compared. Use a reference with the same one."
        )
    return Models(
        policy, reference, chat_tokenizer, gather=getattr(args, "ds3_gather_for_generation", True), optimizer=optimizer
    )
