"""The dataset's own responses: its pairs as they are, with soft labels, or as groups."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from torch.utils.data import BatchSampler

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.attention.route import text_config
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.sampling import stored
from curri_plugins.training import compat
from curri_plugins.training.batches import balancing, streams
from curri_plugins.training.batches.collating import GroupCollator
from curri_plugins.training.batches.dropped_rows import DroppedRows
from curri_plugins.training.batches.loader import Feed
from curri_plugins.training.batches.source import GroupSource
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup


@dataclass(frozen=True)
class GroupedRows:
    dataset: Dataset
    """A row for each group. The trainer counts its steps by these."""
    groups: stored.StoredGroups
    head: Dataset | None = None
    """Of a stream: its first rows, of which those are the groups."""


def group_rows(trainer: Any, dataset: Any, config: RunConfig) -> GroupedRows:
    settings, is_scored = config.groups, bool(config.curriculum and config.curriculum.pair_scorer)
    assert settings is not None
    if isinstance(dataset, IterableDataset):
        return replace(group_rows(trainer, head := streams.head(dataset), config), head=head)
    if not isinstance(dataset, Dataset) or not compat.TOKEN_COLUMNS.issubset(dataset.column_names):
        raise CurriError("Groups need a DPOTrainer on text, and a dataset that it has tokenized.")
    if stored.is_listed(dataset):
        lists = stored.Lists(dataset, ChatTokenizer(trainer.processing_class).follow(dataset))
        return GroupedRows(dataset, stored.Ranked(lists) if settings.is_listwise else lists)
    if settings.is_listwise:
        raise CurriError("ListwiseCallback needs a row for each prompt. Use load_preferences(..., pairs='list').")
    rows, pools = stored.pool(dataset, settings.loss, is_scored)
    return GroupedRows(rows, stored.Pooled(dataset.with_format(None), pools))


def served_as_groups(
    trainer: Any, attribute: str, rows: Any, grouped: GroupedRows, config: RunConfig, key: str | None = None
) -> AbstractContextManager[Any]:
    """While the trainer builds a loader of the `rows` that it has as `attribute`, or under `key` there."""
    settings, served, collator = config.groups, grouped.dataset, trainer.data_collator
    if settings and grouped.head is not None:
        args, chat_tokenizer = trainer.args, ChatTokenizer(trainer.processing_class).follow(grouped.head)
        seed, is_endless = args.seed if args.data_seed is None else args.data_seed, attribute == "train_dataset"
        served = streams.GroupStream(rows, settings, chat_tokenizer, seed, is_endless)
        collator = GroupCollator(collator, True, settings.is_listwise)
    return compat.replaced(trainer, data_collator=collator, **{attribute: {key: served} if key else served})


class StoredSource(GroupSource):
    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        selection: Selection,
        curriculum: Curriculum | None,
        grouped: GroupedRows | None,
    ) -> None:
        self._groups = None if grouped is None else grouped.groups
        if labels := config.soft_labels:
            self._groups = stored.LabelledPairs(setup.dataset, labels.column, setup.scale)
        is_fed = not setup.is_stream and (self._groups is not None or curriculum is not None)
        super().__init__(setup, selection, curriculum, Feed(setup.loader, config.groups, True) if is_fed else None)
        self._costs = _costs(config, setup)
        self._dropped: DroppedRows | None = None

    def start(self, steps: range) -> None:
        if self.setup.is_stream:
            self._dropped = DroppedRows(self.setup.loader)
        if self._groups is not None:
            self.setup.scale.observe(self._groups.scores())
            self._fix_scale()
        if self.curriculum:
            self.curriculum.traverse_run(steps)

    def begin_epoch(self, step: int) -> None:
        if self._feed and self._groups is not None:
            epoch = step // self.setup.timeline.epoch_steps
            self._examples = self._feed.examples(self._groups, self.setup.order_seed, epoch)
        self._serve_epoch(step)
        loader, args = self.setup.loader, self.setup.args
        batches = getattr(loader.batch_sampler, "batch_sampler", None)  # Beneath a process's share of it.
        is_plain = type(batches) is BatchSampler and not isinstance(batches.sampler, balancing.BalancedSampler)
        if self._costs is not None and batches and is_plain:
            count = args.world_size * args.gradient_accumulation_steps
            loader.set_sampler(
                balancing.BalancedSampler(batches.sampler, self._costs, self.setup.timeline.step_rows, count)
            )

    def close(self) -> None:
        if self._dropped:
            self._dropped.report(self.setup.max_length)

    def release(self) -> None:
        if self._dropped:
            self._dropped.release()


def _costs(config: RunConfig, setup: Setup) -> np.ndarray | None:
    """None unless it pays to deal a step's rows anew, and its loss is a plain mean over them."""
    if not (config.packs and ranks.count() > 1 and setup.is_dpo) or setup.is_stream:
        return None
    has_batch_terms = hasattr(text_config(setup.model), "output_router_logits") or setup.args.loss_type != ["sigmoid"]
    columns = compat.TOKEN_COLUMNS | ({"scores", "ranks"} & {*setup.dataset.column_names} if config.groups else set())
    return (
        None if has_batch_terms else balancing.token_counts(setup.dataset.select_columns([*columns]), setup.max_length)
    )
