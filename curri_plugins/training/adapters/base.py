"""What we need to know of a trainer, as `transformers.Trainer` has it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import send_to_device
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler

from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.scoring import with_prompts
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.references.moving import MovingReference
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat
from curri_plugins.training.adapters.transforms import apply_transform
from curri_plugins.training.batches.source import GroupSource, Supplied
from curri_plugins.training.batches.stored import GroupedRows
from curri_plugins.training.config import RunConfig
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.objective.reference_cache import ReferenceCache
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup
from curri_plugins.training.state.timeline import Timeline

Method = Callable[..., Any]
Measures = tuple[float, float | None]
"""A row's loss and its margin."""


class Adapter:
    """It says how rows make steps, what their prompts are, where the reference is, and which results a row has.

    A method with the argument `stock` wraps the trainer's own.
    """

    features: frozenset[str] = frozenset({"curriculum"})
    """Of `curriculum`, `health`, `reference` and `loss`. Each callback names the one that it needs."""
    samples = False
    """Whether the trainer samples its own responses."""
    timeline: type[Timeline] = Timeline
    sampling_hint = ""

    def __init__(self, trainer: Any, family: str) -> None:
        self.trainer, self.family = trainer, family
        self.grouped: GroupedRows | None = None
        """What the latest training loader serves, if not the trainer's rows."""
        self.moving_reference: MovingReference | None = None

    @property
    def reference_model(self) -> Any:
        """None where there is none, or the policy is its own reference through an adapter."""
        model = getattr(self.trainer, "ref_model", None)
        return None if model is None else compat.unwrap(model)

    @property
    def reference_cache(self) -> ReferenceCache | None:
        return None

    def open_moving_reference(self, policy: Any, model: Any) -> MovingReference:
        """Return the same one for a second `train()`, which goes on from where the reference stands."""
        moving = self.moving_reference
        if moving is None or moving.policy is not policy or moving.model is not model:
            moving = self.moving_reference = MovingReference(policy, model)
        return moving

    def reference_version(self) -> int:
        """Name the weights that the reference has now. 0 is the initial ones."""
        return self.moving_reference.version if self.moving_reference else 0

    def forget_model(self) -> None:
        """Start again from the initial reference, after `model_init` has replaced the model."""
        if self.moving_reference:
            self.moving_reference.show(start=True)
        self.moving_reference = None

    def configure(self, config: RunConfig) -> None:
        """Called before each use of the trainer."""

    def begin(self, config: RunConfig, scale: RewardScale) -> None:
        """Before a run's first step."""

    def close(self) -> None:
        """After any run."""

    def with_prompts(self, dataset: Dataset, config: RunConfig) -> Dataset:
        """For scorers and health checks: with each row's prompt as the trainer reads it, in `PROMPT_COLUMNS`."""
        dataset = apply_transform(dataset, self.trainer.args.seed)
        return with_prompts(dataset)

    def own_source(
        self, config: RunConfig, setup: Setup, selection: Selection, curriculum: Curriculum | None
    ) -> GroupSource | None:
        """For a trainer whose batches are not its rows, collated."""
        return None

    def train_loader(self, stock: Method, config: RunConfig) -> Any:
        return stock()

    def eval_loader(self, stock: Method, asked: Any, config: RunConfig) -> tuple[Any, dict[str, float]]:
        """With metrics to add to that evaluation's."""
        return stock(asked), {}

    def check_sampling_strategy(self) -> None:
        strategy = getattr(self.trainer.args, "train_sampling_strategy", "random")
        if strategy != "random":
            raise CurriError(
                f"train_sampling_strategy={strategy!r} conflicts with our order of the rows. "
                f"Set it to 'random'{self.sampling_hint}."
            )

    def check_can_order(self, loader: Any) -> None:
        """Our order takes the place of a plain shuffle. Any other sampler has a purpose that it would defeat."""
        args = self.trainer.args
        if not getattr(args, "dataloader_in_order", True):
            raise CurriError("dataloader_in_order=False would undo our order of the rows. Set it to True.")
        if args.accelerator_config.dispatch_batches or not args.accelerator_config.even_batches:
            raise CurriError(
                "Our order of the rows needs accelerator_config's dispatch_batches=False and even_batches=True."
            )
        batches: Any = getattr(loader, "batch_sampler", None)
        batches = getattr(batches, "batch_sampler", batches)  # Beneath a process's share of it.
        if not hasattr(loader, "set_sampler") or type(batches) is not BatchSampler:
            raise CurriError(
                "The trainer's data loader makes its own batches, so it cannot take our order of the rows. "
                "Remove the custom batch sampler or get_train_dataloader."
            )
        sampler: Any = batches.sampler
        is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler)
        if not is_shuffle or sampler.replacement or len(sampler) != len(loader.dataset):
            raise CurriError(
                f"The trainer chooses its rows with a {type(sampler).__name__} that is no plain shuffle, and our order "
                "would take its place. Remove CurriculumCallback and any sampling callback, or that sampler."
            )

    @contextmanager
    def showing_batches(self, batches: list[Any], show: Callable[[list[Any]], None]) -> Iterator[None]:
        """Around the passes of a step. Calls `show` once, with the tokenized batches, before any weight changes."""
        show(batches)
        yield

    @contextmanager
    def row_results(self) -> Iterator[list[Measures]]:
        """Collect the loss and the margin of each of this process's rows. Only DPO's passes give those for free."""
        yield []

    @contextmanager
    def measuring(self, supplied: Supplied) -> Iterator[list[Measures]]:
        """Around the passes of a step. By its end, the list has an entry for each of this process's rows."""
        yield [(loss, None) for loss in self._losses_alone(supplied)]

    def _losses_alone(self, supplied: Supplied) -> list[float]:
        """A trainer gives only a batch's mean, so each row takes a forward pass of its own."""
        trainer, alone = self.trainer, supplied.alone
        assert alone is not None
        with torch.no_grad(), global_generators_seeded(0), compat.metrics_set_aside(trainer):
            batches = (send_to_device(alone(index), trainer.args.device) for index in supplied.own)
            return [trainer.compute_loss(trainer.model_wrapped, batch).item() for batch in batches]


class SFTAdapter(Adapter):
    features = frozenset({"curriculum", "health"})


class KTOAdapter(Adapter):
    features = frozenset({"curriculum", "health", "reference"})
    sampling_hint = ", which KTO allows only with loss_type='apo_zero_unpaired': its KL term needs a fixed order"
