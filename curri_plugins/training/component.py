"""The interface that every feature implements, and the context that a run passes to it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from transformers import TrainerControl

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.models.generation.models import Models
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat
from curri_plugins.training.config import RunConfig
from curri_plugins.training.log import RunLog

if TYPE_CHECKING:
    from curri_plugins.training.adapter import Adapter

CheckpointFiles = Mapping[str, Path | bytes | bytearray]
AnyCallback = TypeVar("AnyCallback")
AnyComponent = TypeVar("AnyComponent", bound="Component")


@dataclass
class Step:
    """One optimizer step. The trainer's loader provides `batches`, and a source may replace them and fill in the rest.

    Attributes:
        index: The number of steps before this one.
        batches: The batches that this process trains on.
        rows: The dataset rows of all processes, if a source made the batches.
        rewards: The rewards of each row's responses, where they are known.
        own: The positions in `rows` that this process trains on, in the order of `batches`.
        batch_of_row: Makes a batch of a single row, given its position in `rows`.
        sampled: The rewards of the completions that were sampled for this step. GRPO adds them as the step runs.
        passes: Contexts that stay open during the step's forward and backward passes.
    """

    index: int
    batches: list[Any]
    rows: Sequence[int] = ()
    rewards: Sequence[Sequence[float]] = ()
    own: Sequence[int] = ()
    batch_of_row: Callable[[int], Any] | None = None
    sampled: list[RowResult] = field(default_factory=list)
    passes: ExitStack = field(default_factory=ExitStack)


class Component:
    """Base class of the objects that implement a feature during a call of `trainer.train()`.

    A run builds each class in `run.COMPONENTS` that `is_used`, and calls the methods below in the order of that list.
    Override only those that you need. Every process calls them, except `state_dict` and `checkpoint_files`, which only
    the processes that write a checkpoint call. The constructor raises for settings that cannot work, and must not
    write to the run's folder. To undo something however the run ends, register it with `run.cleanup`.

    Example:
        ```python
        class BatchCounter(Component):
            name = "batches"
            count = 0

            def after_optimizer_step(self, step: Step) -> None:
                self.count += len(step.batches)

            def after_step(self, global_step: int, control: TrainerControl) -> None:
                self.run.log.metrics["batches"] = self.count

            def state_dict(self) -> int:
                return self.count

            def restore(self, state: int, folder: Path) -> None:
                self.count = state
        ```
    """

    name: ClassVar[str | None] = None
    """The key of `state_dict()` in a checkpoint. A component without a name saves nothing."""
    depends_on_rows: ClassVar[bool] = False
    """Whether the saved state is dropped when an earlier release read the data into other rows."""

    def __init__(self, run: "RunContext") -> None:
        self.run = run

    @classmethod
    def is_used(cls, run: "RunContext") -> bool:
        """Return whether this run needs the component."""
        return True

    def restore(self, state: Any, folder: Path) -> None:
        """Load what `state_dict` returned. `folder` holds the `checkpoint_files`. Not called if the state is None."""

    def start(self) -> None:
        """Prepare for the first step, after every component has been restored."""

    def before_epoch(self, control: TrainerControl) -> None:
        """Act before the trainer starts to iterate over its data loader."""

    def before_step(self, step: Step) -> None:
        """Inspect or replace the step's batches. A save after SIGTERM can make the trainer repeat this step."""

    def after_optimizer_step(self, step: Step) -> None:
        """Collect the step's results. The weights have changed, but the trainer has not yet counted the step."""

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        """Act on the new weights. If a save after SIGTERM came just before this, the resumed run makes up for it."""

    def after_epoch(self, control: TrainerControl) -> None:
        """Act at the end of an epoch, which includes the end of training."""

    def after_log(self, logs: Mapping[str, Any], control: TrainerControl) -> None:
        """Read the metrics that the trainer has just logged, for training or for evaluation."""

    def around_sampling(self) -> AbstractContextManager[None]:
        """Return a context that is open while online DPO samples its responses, or picks offline ones."""
        return nullcontext()

    def state_dict(self) -> Any:
        """Return the state to save, as JSON values."""
        return None

    def checkpoint_files(self) -> CheckpointFiles:
        """Return large state by file name: the contents, or a path that is linked into the checkpoint."""
        return {}

    def close(self) -> None:
        """Finish a run that ended without an error. Components are closed in reverse order."""


class RunContext:
    """The state that the components of one run share.

    Attributes:
        config: The settings of all callbacks.
        adapter: The adapter for the trainer's class.
        data: The rows that the trainer trains on.
        timeline: How the trainer divides the run into epochs and steps.
        log: The run's metrics, and its files in `output_dir/_curri`.
        scale: The factor from rewards to log-odds.
        resumed_from: The checkpoint that the run resumes from, if any.
        stored: Our state in that checkpoint. It is empty if there is none.
        cleanup: Undoes the components' changes to the trainer when the run ends, with or without an error.
    """

    def __init__(
        self,
        adapter: "Adapter",
        config: RunConfig,
        loader: Any,
        log: RunLog,
        resumed_from: Path | None,
        stored: files.Record,
    ) -> None:
        self.adapter = adapter
        self.trainer = adapter.trainer
        self.args = adapter.trainer.args
        self.state = adapter.trainer.state
        self.model = compat.unwrap(adapter.trainer.model)
        self.config = config
        self.log = log
        self.resumed_from = resumed_from
        self.stored = stored
        self.timeline = adapter.timeline(loader, config)
        self.data = adapter.training_data(loader, config)
        stored_scale = stored.get("reward_scale")
        self.scale = RewardScale(**stored_scale) if stored_scale else RewardScale(config.reward_scale)
        self.components: list[Component] = []
        self.cleanup = ExitStack()
        self.first_step: int = self.state.global_step
        """The step at which the order of the rows was planned. It is 0 unless the callbacks joined a resumed run."""
        self.has_same_rows = True
        """False if the checkpoint comes from an earlier release, which read the data into other rows."""
        self.saved_step: int | None = None
        """The step of the latest checkpoint that this process wrote."""
        self.saved_after_sigterm = False
        """Whether this process wrote a checkpoint because of SIGTERM, after which the run stops."""
        self.best_step: int | None = None
        """The step whose weights were restored at the end of the run, or None if none were."""
        self.failed_checks: list[str] = []
        """The names of the health checks that have warned."""

    @property
    def order_seed(self) -> int:
        return self.args.seed if self.args.data_seed is None else self.args.data_seed

    @property
    def has_same_tokens(self) -> bool:
        """Whether the rows have the same tokens as in the checkpoint. A date in the chat template can change them."""
        settings = self.stored.get("settings")
        return bool(settings) and self.stored["settings"]["data"] == self.data.fingerprint.tokens

    @functools.cached_property
    def models(self) -> Models:
        """The policy, ready for sampling. It comes with the reference if a callback samples from that or moves it."""
        users = self.config.reference_users
        reference = self.adapter.reference_network() if users else None
        if users and reference is None:
            raise CurriError(f"{users[0]} needs a reference model, and the trainer has none.")
        return self.adapter.models(self.data.chat_tokenizer, reference)

    def find(self, kind: type[AnyComponent]) -> AnyComponent | None:
        """Return the run's component of this class, or None. A constructor sees only earlier components."""
        return next((component for component in self.components if isinstance(component, kind)), None)

    def get(self, kind: type[AnyComponent]) -> AnyComponent:
        """Return the run's component of this class, which it must have."""
        component = self.find(kind)
        if component is None:
            raise LookupError(f"The run has no {kind.__name__} yet. List it earlier in COMPONENTS.")
        return component

    def callback(self, kind: type[AnyCallback]) -> AnyCallback | None:
        """Return the run's callback of this class, or None. `AutoCallback`'s choices count too."""
        return next((callback for callback in self.config.callbacks if isinstance(callback, kind)), None)

    def remove(self, component: Component) -> None:
        """Take a component out of the run, so that it gets no more events and saves nothing."""
        self.components = [each for each in self.components if each is not component]

    @contextmanager
    def around_sampling(self) -> Iterator[None]:
        """Enter every component's `around_sampling`."""
        with ExitStack() as stack:
            for component in self.components:
                stack.enter_context(component.around_sampling())
            yield
