"""Adapters that hide the differences between trainer classes. The adapter for `DPOTrainer` is in `dpo_adapter.py`."""

import enum
import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import send_to_device
from datasets import Dataset
from torch.utils.data import BatchSampler, RandomSampler
from transformers.utils import get_json_schema
from trl.trainer.utils import RepeatSampler

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.scoring import with_prompts
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import adapters
from curri_plugins.references.moving import MovingReference
from curri_plugins.sampling.groups import Group
from curri_plugins.training import compat
from curri_plugins.training.compat import Method
from curri_plugins.training.config import RunConfig
from curri_plugins.training.dataset import GroupedRows, TrainingData, apply_transform
from curri_plugins.training.timeline import GenerationTimeline, Timeline

if TYPE_CHECKING:
    from curri_plugins.training.component import RunContext, Step
    from curri_plugins.training.features.packing import ReferenceCache

LossAndMargin = tuple[float, float | None]

# So many of a stream's first rows stand for it in the checks before the first step.
_STREAM_ROWS_SEEN = 256


class Capability(enum.Enum):
    """An operation that a trainer may support. Each callback declares the one that it requires."""

    ORDER_ROWS = enum.auto()
    SAMPLE_FROM_POLICY = enum.auto()
    MOVE_REFERENCE = enum.auto()
    PACK_PASSES = enum.auto()
    REPLACE_LOSS = enum.auto()


@dataclass(frozen=True)
class SampledEvaluation:
    """The responses that an evaluation of online DPO sampled and judged, for `dataset` with the weights of `step`."""

    dataset: Dataset
    step: int
    groups: Sequence[Group]


class Adapter:
    """Describes a trainer: how it divides its rows into steps, what their prompts are, and where its reference is.

    This class describes `transformers.Trainer`. A method with the argument `stock` wraps the trainer's own method.

    Args:
        trainer: The trainer, which may be only half built.
        family: The name of the TRL class that it is, derives from or copies.
    """

    capabilities = frozenset({Capability.ORDER_ROWS})
    samples = False
    """Whether the trainer samples its own completions."""
    _timeline_class: type[Timeline] = Timeline
    _sampling_hint = ""

    def __init__(self, trainer: Any, family: str) -> None:
        self.trainer = trainer
        self.family = family
        self.grouped: GroupedRows | None = None
        """The groups that the latest training loader serves in place of the trainer's rows."""
        self.moving_reference: MovingReference | None = None
        self.sampled_evaluation: SampledEvaluation | None = None
        """The run's latest evaluation on prompts, in online DPO."""
        was_given_optimizer = trainer.optimizer is not None and not trainer.state.global_step
        self.has_own_optimizer = was_given_optimizer or trainer.optimizer_cls_and_kwargs is not None
        """Whether the user passed an optimizer, whose learning rate need not be that of the config."""

    # The reference model.

    @property
    def reference_model(self) -> Any:
        """The separate reference model. None if there is none, or if a PEFT policy is its own reference."""
        model = getattr(self.trainer, "ref_model", None)
        return None if model is None else compat.unwrap(model)

    @property
    def reference_cache(self) -> "ReferenceCache | None":
        return None

    def reference_network(self) -> Network | None:
        """Return the reference as the sampling engine runs it, or None if the trainer has none."""
        if self.reference_model is not None:
            return Network(self.reference_model)
        policy = compat.unwrap(self.trainer.model)
        return Network.reference_of(policy) if adapters.is_peft(policy) else None

    def open_moving_reference(self, policy: Any, model: Any) -> MovingReference:
        """Return the moving reference. A second `train()` gets the same one, and goes on from where it stands."""
        moving = self.moving_reference
        if moving is None or moving.policy is not policy or moving.model is not model:
            moving = self.moving_reference = MovingReference(policy, model)
        return moving

    def reference_version(self) -> int:
        """Return a number for the weights that the reference has now. 0 is the initial ones."""
        return self.moving_reference.version if self.moving_reference else 0

    def forget_model(self) -> None:
        """Start again from the initial reference, after `model_init` has replaced the model."""
        if self.moving_reference:
            self.moving_reference.show(start=True)
        self.moving_reference = None

    def models(self, chat_tokenizer: ChatTokenizer, reference: Network | None = None) -> Models:
        """Return the trainer's policy, with `reference`, ready for sampling."""
        trainer = self.trainer
        policy = Network(compat.unwrap(trainer.model))
        if reference is not None and reference.vocabulary_size != policy.vocabulary_size:
            raise CurriError(
                f"The reference has a vocabulary of {reference.vocabulary_size} tokens and the policy one of "
                f"{policy.vocabulary_size}, so their logits cannot be mixed or compared. Use a reference with the "
                "same one."
            )
        gather = getattr(trainer.args, "ds3_gather_for_generation", True)
        return Models(policy, reference, chat_tokenizer, gather=gather, optimizer=trainer.optimizer)

    # The trainer's events.

    def configure(self, config: RunConfig) -> None:
        """Take the callbacks' settings, before each use of the trainer."""

    def begin(self, run: "RunContext") -> None:
        """Prepare for a run."""

    @property
    def has_plain_dpo_loss(self) -> bool:
        """Whether the loss is `DPOTrainer`'s default one, with no setting, subclass or patch that changes it."""
        return False

    def dpop_penalty(self) -> AbstractContextManager[None]:
        """Return a context in which the training loss includes the DPOP penalty."""
        raise NotImplementedError

    def after_evaluation(self) -> None:
        """Finish a call of `evaluate` or `predict`."""

    def close(self) -> None:
        """Clean up after a call of `train()`, however it ended."""

    # The rows.

    def train_loader(self, stock: Method, config: RunConfig) -> Any:
        return stock()

    def eval_loader(self, stock: Method, eval_dataset: Any, config: RunConfig) -> Any:
        return stock(eval_dataset)

    def timeline(self, loader: Any, config: RunConfig) -> Timeline:
        """Return the run's steps. Raise if the callbacks want to order the rows, and this loader does not allow it."""
        is_counted = isinstance(loader.dataset, Dataset)
        if is_counted and (config.curriculum or config.sampling):
            self.check_can_order(loader)
        timeline = self._timeline_class.of(loader, self.trainer.args, self.trainer.state)
        if is_counted and not timeline.epoch_rows:
            raise CurriError(
                "dataloader_drop_last=True would drop the only batch of this small dataset. Set it to False."
            )
        return timeline

    def training_data(self, loader: Any, config: RunConfig) -> TrainingData:
        """Return the rows that `loader` serves, with the columns that the trainer has removed from them."""
        given = self._given_rows(loader) if isinstance(loader.dataset, Dataset) else self._stream_head(loader, config)
        rows = self.grouped.dataset if self.grouped else self._with_prompts(given)
        return TrainingData(self.trainer, loader, rows, given, self.samples, has_rewards=config.samples)

    def check_sampling_strategy(self) -> None:
        strategy = getattr(self.trainer.args, "train_sampling_strategy", "random")
        if strategy != "random":
            raise CurriError(
                f"train_sampling_strategy={strategy!r} conflicts with the order of the rows that the callbacks "
                f"choose. Set it to 'random'{self._sampling_hint}."
            )

    def check_can_order(self, loader: Any) -> None:
        """Raise unless the loader only shuffles. Our order would defeat the purpose of any other sampler."""
        args = self.trainer.args
        if not getattr(args, "dataloader_in_order", True):
            raise CurriError(
                "dataloader_in_order=False would undo the order of the rows that the callbacks choose. Set it to True."
            )
        if args.accelerator_config.dispatch_batches or not args.accelerator_config.even_batches:
            raise CurriError(
                "Choosing the order of the rows needs accelerator_config's dispatch_batches=False and "
                "even_batches=True."
            )
        batch_sampler = compat.global_batch_sampler(loader)
        if not hasattr(loader, "set_sampler") or type(batch_sampler) is not BatchSampler:
            raise CurriError(
                "The trainer's data loader makes its own batches, so the callbacks cannot choose the order of the "
                "rows. Remove the custom batch sampler or get_train_dataloader."
            )
        sampler: Any = batch_sampler.sampler
        is_shuffle = type(sampler) in (RandomSampler, SeedableRandomSampler)
        if not is_shuffle or sampler.replacement or len(sampler) != len(loader.dataset):
            raise CurriError(
                f"The trainer chooses its rows with a {type(sampler).__name__} that is not a plain shuffle, and the "
                "callbacks would replace its order. Remove CurriculumCallback and any sampling callback, or that "
                "sampler."
            )

    def _with_prompts(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with each row's prompt as the trainer reads it, for the scorers and the health checks."""
        return with_prompts(apply_transform(dataset, self.trainer.args.seed))

    def _given_rows(self, loader: Any) -> Dataset:
        whole = self.trainer.train_dataset
        is_served = self.grouped or (isinstance(whole, Dataset) and len(whole) == len(loader.dataset))
        return whole if is_served else loader.dataset

    def _stream_head(self, loader: Any, config: RunConfig) -> Dataset:
        if config.curriculum or config.sampling or config.soft_labels:
            raise CurriError(
                f"{'CurriculumCallback' if config.curriculum else config.labelled_by} needs rows that can be counted "
                f"and indexed, not a streaming or other {type(loader.dataset).__name__}. Load a datasets.Dataset, "
                "without streaming=True."
            )
        if self.grouped:
            return self.grouped.head
        stream = compat.global_stream(loader)
        return Dataset.from_list(ranks.on_main(lambda: list(itertools.islice(stream, _STREAM_ROWS_SEEN))))

    # A step's results.

    def when_tokenized(self, step: "Step", action: Callable[[list[Any]], None]) -> None:
        """Call `action` once with the step's tokenized batches, before any weight changes."""
        action(step.batches)

    def collect_row_results(self) -> AbstractContextManager[list[LossAndMargin]]:
        """Return a context that collects the loss and margin of this process's rows. Only DPO has those for free."""
        return nullcontext([])

    def measure_rows(self, step: "Step") -> Callable[[], list[LossAndMargin]]:
        """Start to measure this process's rows, and return a function that gives the results after the step."""
        losses = self._row_losses(step)
        return lambda: [(loss, None) for loss in losses]

    def _row_losses(self, step: "Step") -> list[float]:
        """Run a forward pass for each row, since a trainer gives only the mean loss of a batch."""
        trainer = self.trainer
        assert step.batch_of_row is not None
        with torch.no_grad(), global_generators_seeded(0), compat.metrics_set_aside(trainer):
            batches = (send_to_device(step.batch_of_row(index), trainer.args.device) for index in step.own)
            return [trainer.compute_loss(trainer.model_wrapped, batch).item() for batch in batches]


class SFTAdapter(Adapter):
    capabilities = frozenset({Capability.ORDER_ROWS, Capability.SAMPLE_FROM_POLICY})


class KTOAdapter(Adapter):
    capabilities = SFTAdapter.capabilities | {Capability.MOVE_REFERENCE}
    _sampling_hint = ", which KTO allows only with loss_type='apo_zero_unpaired': its KL term needs a fixed order"


class GRPOAdapter(Adapter):
    """The adapter for `GRPOTrainer` and `RLOOTrainer`, which build their batches in the same way."""

    capabilities = KTOAdapter.capabilities | {Capability.PACK_PASSES}
    samples = True
    _timeline_class = GenerationTimeline

    def check_can_order(self, loader: Any) -> None:
        sampler = compat.prompt_sampler(loader)
        if type(sampler) is not RepeatSampler:
            raise CurriError(
                f"The trainer chooses its prompts with a {type(sampler).__name__} of its own, and the curriculum "
                "would replace its choice. Remove CurriculumCallback, or that sampler."
            )
        if not sampler.shuffle:
            raise CurriError(
                "shuffle_dataset=False asks for the dataset's order, and the curriculum would replace it. Remove it."
            )

    def when_tokenized(self, step: "Step", action: Callable[[list[Any]], None]) -> None:
        """Wait for the step's last batch, since the trainer may sample for any of them."""
        prepared: list[Any] = []

        def prepare_inputs(stock: Method, batch: Any) -> Any:
            prepared.append(stock(batch))
            if len(prepared) == len(step.batches):
                action(prepared)
            return prepared[-1]

        step.passes.enter_context(compat.wrapped(self.trainer, "_prepare_inputs", prepare_inputs))

    def _with_prompts(self, dataset: Dataset) -> Dataset:
        """Add the trainer's tools and template arguments. Columns of those names are only for reward functions."""
        dataset = apply_transform(dataset, self.trainer.args.seed)
        tools = [get_json_schema(tool) for tool in getattr(self.trainer, "tools", None) or ()]
        columns = {
            "tools": json.dumps(tools) if tools else None,
            "chat_template_kwargs": self.trainer.chat_template_kwargs,
        }
        for name, value in columns.items():
            if name in dataset.column_names:
                dataset = dataset.remove_columns(name)
            if value:
                dataset = dataset.add_column(name, [value] * len(dataset))
        return dataset
