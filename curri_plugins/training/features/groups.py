"""`GroupCallback` and `SoftLabelCallback`, and the source that serves offline data as pairs or as groups."""

import heapq
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from torch.utils.data import BatchSampler
from transformers import TrainerControl

from curri_plugins.base import ranks
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.models.attention.route import text_config
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins.resolve import Plugin, load_factory, resolve
from curri_plugins.sampling import stored
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.scale import AUTO
from curri_plugins.settings import GroupSettings, SoftLabelSettings
from curri_plugins.training import checks, compat
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import RunContext
from curri_plugins.training.config import GroupConfig, RunConfig
from curri_plugins.training.dataset import GroupedRows, list_lengths
from curri_plugins.training.features import streams
from curri_plugins.training.features.source import Feed, Source
from curri_plugins.training.loss.collating import GroupCollator
from curri_plugins.training.loss.forward import check_loss_settings
from curri_plugins.training.loss.trainer_loss import out_of_reach

# The responses of earlier rounds that are kept for each prompt, by default.
_REPLAY_SIZE = 32


class GroupCallback(CurriCallback):
    """Train on all of a prompt's judged responses at once.

    The batch size counts groups, one for each prompt. A group is a list from `load_preferences(pairs="list")`, the
    pairs that share the prompt or, with `OnlineSamplingCallback`, all the completions that were judged for the prompt.

    Example:
        ```python
        dataset = load_preferences("ranked.csv", pairs="list")
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[GroupCallback(size=16)])
        ```
    """

    needs = Capability.REPLACE_LOSS
    configures_last = True  # Its settings depend on whether there is an `OnlineSamplingCallback`.

    @takes(GroupSettings, options='of the loss, as in `GroupCallback(labels="hard")`')
    def __init__(self, settings: GroupSettings, **options: Any) -> None:
        super().__init__()
        if settings.replay_size and not settings.replay:
            raise CurriError("replay_size has no effect with replay=False. Remove one of them.")
        self.settings = settings
        self.loss = resolve("loss", settings.loss, **options)
        self._online_loss = self.loss

    def check_trainer(self, trainer: Any) -> None:
        checks.check_nothing_precomputed("GroupCallback", trainer.args)
        check_loss_settings(trainer.args, "GroupCallback", "remove the callback", allows_variants=False)
        if compat.overrides(trainer, compat.LOSS_METHOD):
            raise out_of_reach(trainer, "DPOTrainer, or override only compute_loss")
        if compat.overrides(trainer, "compute_loss"):
            ranks.warn(
                f"{type(trainer).__name__} has its own compute_loss. Under GroupCallback a batch holds each group's "
                "responses in turn, not the chosen half and then the rejected half, so check that your loss does not "
                "assume that layout."
            )

    def configure(self, config: RunConfig) -> None:
        settings = self.settings
        if config.online is None:
            config.claim_labels(self)
            if settings.replay_size:
                raise CurriError("replay_size has no effect without OnlineSamplingCallback. Remove it.")
            config.groups = GroupConfig(self.loss, settings.size, 0, settings.max_tokens)
            return
        self._check_works_with(config.online)
        loss = self._loss_with_labels(config.online, config.label_options)
        replay_size = (settings.replay_size or max(_REPLAY_SIZE, settings.size)) if settings.replay else 0
        config.groups = GroupConfig(loss, settings.size, replay_size, settings.max_tokens)

    def _check_works_with(self, online: OnlineConfig) -> None:
        if self.settings.replay and online.judge.traits.compares:
            raise CurriError(
                f"The rewards of the {online.judge} are comparable only among the responses that it judged together, "
                "so those of two rounds cannot share a group. Use GroupCallback(replay=False)."
            )
        if online.weighs_loss:
            raise CurriError("weigh_loss weighs a picked pair, but GroupCallback trains on all responses. Remove it.")
        candidates = online.sampler.traits.candidates
        if candidates > self.settings.size:
            ranks.warn(
                f"{candidates} responses to a prompt are judged, but a step takes only size={self.settings.size}. "
                "Raise the group size to train on all of them."
            )

    def _loss_with_labels(self, online: OnlineConfig, label_options: dict[str, Any]) -> Plugin:
        """Return the loss, with the `labels` and `reward_scale` that `OnlineSamplingCallback` was given."""
        loss = self.loss
        accepted = inspect.signature(load_factory(loss.entry)).parameters if loss.entry else {}
        for name, value in label_options.items():
            if name not in accepted or loss.options.get(name, value) != value:
                raise CurriError(
                    f"OnlineSamplingCallback has {name}={value!r}, but the {loss} does not take that option or has "
                    "another value for it. Beside GroupCallback the loss sets the labels, so remove it there."
                )
        options = {**label_options, **loss.options}
        if online.reward_scale != AUTO and "reward_scale" in accepted and options.get("labels") != "hard":
            options.setdefault("reward_scale", online.reward_scale)  # It comes from the sampler's reward_margin.
        if options != self._online_loss.options:  # The loss is built only once, since it may have state.
            self._online_loss = resolve("loss", loss.name, **options)
        return self._online_loss


class SoftLabelCallback(CurriCallback):
    """Train on offline pairs with the loss −p log σ(h) − (1 − p) log σ(−h), where h is DPO's margin.

    The label p comes from a column, or is σ(reward_scale · |score_chosen − score_rejected|).

    Example:
        ```python
        trainer = DPOTrainer(model, args=args, train_dataset=pairs, callbacks=[SoftLabelCallback("agreement")])
        ```
    """

    needs = Capability.REPLACE_LOSS

    @takes(SoftLabelSettings)
    def __init__(self, settings: SoftLabelSettings) -> None:
        super().__init__()
        if settings.column is not None and settings.reward_scale not in (AUTO, None):
            raise CurriError("reward_scale has no effect on a column of probabilities. Give only one.")
        self._settings = SoftLabelSettings(settings.column, settings.reward_scale or AUTO)

    def check_trainer(self, trainer: Any) -> None:
        check_loss_settings(trainer.args, "SoftLabelCallback", "remove the callback", allows_variants=True)

    def configure(self, config: RunConfig) -> None:
        config.claim_labels(self)
        config.soft_labels = self._settings


class OfflineSource(Source):
    """Serves the dataset's own responses: its rows as they are, its pairs with soft labels, or its groups."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._groups = run.adapter.grouped.groups if run.adapter.grouped else None
        if run.config.soft_labels:
            self._groups = stored.LabelledPairs(run.data.rows, run.config.soft_labels.column, run.scale)
        if not run.data.is_stream and (self._groups is not None or self._curriculum):
            self._feed = Feed(run.data.loader, run.config.groups, labels_pairs=True)
        self._token_counts = _token_counts(run) if _can_balance(run) else None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return not (run.adapter.samples or run.config.sampling)

    def start(self) -> None:
        if self._groups is not None:
            self.run.scale.observe(self._groups.scores())
            self._fix_scale()
        if self._curriculum:
            self._curriculum.traverse_run(self._planned_steps)

    def before_epoch(self, control: TrainerControl) -> None:
        run = self.run
        if self._feed and self._groups is not None:
            epoch = run.state.global_step // run.timeline.epoch_steps
            self._examples = self._feed.examples(self._groups, run.order_seed, epoch)
        self._serve_epoch()
        if self._token_counts is not None:
            self._balance_batches(self._token_counts)

    def _balance_batches(self, token_counts: np.ndarray) -> None:
        run = self.run
        batch_sampler = getattr(run.data.loader.batch_sampler, "batch_sampler", None)  # Beneath a process's share.
        if type(batch_sampler) is BatchSampler and not isinstance(batch_sampler.sampler, BalancedSampler):
            batches = run.args.world_size * run.args.gradient_accumulation_steps
            sampler = BalancedSampler(batch_sampler.sampler, token_counts, run.timeline.step_rows, batches)
            run.data.loader.set_sampler(sampler)


def group_rows(trainer: Any, dataset: Any, config: RunConfig) -> GroupedRows:
    """Return the groups of a dataset that `DPOTrainer` has tokenized. Pairs that share a prompt are pooled."""
    assert config.groups is not None
    if isinstance(dataset, IterableDataset):
        head = streams.first_chunk(dataset)
        return replace(group_rows(trainer, head, config), head=head)
    if not isinstance(dataset, Dataset) or not compat.TOKEN_COLUMNS.issubset(dataset.column_names):
        raise CurriError("Groups need a DPOTrainer on text, and a dataset that it has tokenized.")
    if stored.has_response_lists(dataset):
        return GroupedRows(dataset, stored.ListGroups(dataset, ChatTokenizer(trainer.processing_class).follow(dataset)))
    has_pair_scorer = bool(config.curriculum and config.curriculum.pair_scorer)
    rows, pools = stored.pool(dataset, config.groups.loss, has_pair_scorer)
    return GroupedRows(rows, stored.PooledGroups(dataset.with_format(None), pools))


def served_as_groups(
    trainer: Any, attribute: str, rows: Any, grouped: GroupedRows, config: RunConfig, key: str | None = None
) -> AbstractContextManager[Any]:
    """Return a context in which the trainer builds a loader of groups in place of `rows`.

    The trainer has those rows as `attribute`, or under `key` in a dict there.
    """
    served = grouped.dataset
    collator = trainer.data_collator
    if config.groups and grouped.head is not None:
        seed = trainer.args.seed if trainer.args.data_seed is None else trainer.args.data_seed
        chat_tokenizer = ChatTokenizer(trainer.processing_class).follow(grouped.head)
        served = streams.GroupStream(rows, config.groups, chat_tokenizer, seed, is_endless=attribute == "train_dataset")
        collator = GroupCollator(collator, labels_pairs=True)
    return compat.replaced(trainer, data_collator=collator, **{attribute: {key: served} if key else served})


@dataclass(frozen=True)
class BalancedSampler:
    """Evens out the tokens of a step's batches, since a step waits for its slowest process.

    Each step keeps the rows that `sampler` gives it. An epoch's last step, if it is short, also keeps their order.
    """

    sampler: Any
    costs: np.ndarray
    step_rows: int
    batches: int

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[int]:
        order = iter(self.sampler)
        while rows := list(itertools.islice(order, self.step_rows)):
            costs = self.costs[np.array(rows) % len(self.costs)].tolist()  # A group's index also holds its step.
            yield from balance(rows, costs, self.batches) if len(rows) == self.step_rows else rows

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)


def balance(rows: Sequence[int], costs: Sequence[float], batches: int) -> list[int]:
    """Return `rows` as equally large batches, end to end. The costliest row left goes to the lightest batch."""
    dealt: list[list[int]] = [[] for _ in range(batches)]
    lightest = [(0.0, batch) for batch in range(batches)]
    for cost, row in sorted(zip(costs, rows, strict=True), key=lambda both: -both[0]):
        load, batch = heapq.heappop(lightest)
        dealt[batch].append(row)
        if len(dealt[batch]) < len(rows) // batches:
            heapq.heappush(lightest, (load + cost, batch))
    return [row for batch in dealt for row in batch]


def _can_balance(run: RunContext) -> bool:
    """Return whether it pays to deal a step's rows anew, and leaves the loss unchanged."""
    if not (run.config.packing and ranks.count() > 1 and run.data.is_dpo) or run.data.is_stream:
        return False
    has_router_loss = hasattr(text_config(run.model), "output_router_logits")
    return not has_router_loss and run.args.loss_type == ["sigmoid"]  # Other terms depend on who shares a batch.


def _token_counts(run: RunContext) -> np.ndarray:
    """Return each row's tokens when packed. A group's other responses count as long as the two that TRL tokenized."""
    dataset = run.data.rows
    prompt = list_lengths(dataset, "prompt_ids")
    room = np.maximum((run.data.max_length or np.inf) - prompt, 0)
    pair = sum(np.minimum(list_lengths(dataset, name), room) for name in ("chosen_ids", "rejected_ids"))
    listed = [name for name in ("scores", "ranks") if name in dataset.column_names] if run.config.groups else []
    return prompt + pair * (list_lengths(dataset, listed[0]) / 2 if listed else 1)
