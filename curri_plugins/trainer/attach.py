"""How our callbacks get hold of their trainer, and the few of its methods that they wrap."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer

from curri_plugins import files, identity, ranks
from curri_plugins.errors import CurriError
from curri_plugins.generation import dates, outputs
from curri_plugins.rollouts.scale import RewardScale
from curri_plugins.trainer import compat, evaluation
from curri_plugins.trainer.batches.loader import check_sampling_strategy
from curri_plugins.trainer.batches.stored import GroupedRows, group_rows
from curri_plugins.trainer.config import RunConfig
from curri_plugins.trainer.objective.objective import Objective
from curri_plugins.trainer.session import Participant, Session, collect_config
from curri_plugins.trainer.state import checkpoint
from curri_plugins.weights import initial_adapter, quantized
from curri_plugins.weights.moving import MovingReference

AnyTrainer = TypeVar("AnyTrainer")
Method = Callable[..., Any]

_WRAPPED = (
    *("train", "evaluate", "predict", "log", "save_model"),
    *("get_train_dataloader", "get_eval_dataloader", "get_batch_samples"),
)
_attachments: "weakref.WeakKeyDictionary[Any, weakref.ref[Attachment]]" = weakref.WeakKeyDictionary()


def attach(trainer: AnyTrainer, *callbacks: Any) -> AnyTrainer:
    """Add `callbacks` to a trainer that is already built, and return it. Harmless twice.

    It does what passing them as `callbacks=[...]` would have done. Only this one trainer is touched.
    """
    _attach(trainer, callbacks)
    return trainer


def _attach(trainer: Any, callbacks: tuple[Any, ...]) -> None:
    if not isinstance(trainer, Trainer):
        raise CurriError(f"attach takes the trainer first, then callbacks, but was given a {type(trainer).__name__}.")
    for callback in callbacks:
        if isinstance(callback, list | tuple):
            raise CurriError("attach takes callbacks one by one: attach(trainer, *callbacks).")
        if callback not in trainer.callback_handler.callbacks:
            trainer.add_callback(callback)
    Attachment.of(trainer).prepare()


def find_trainer(callback: Any) -> Any:
    """The trainer whose `__init__` is calling `callback`. transformers does not pass it, so the stack is searched."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in getattr(vars(owner).get("callback_handler"), "callbacks", ()):
            return owner
        frame = frame.f_back
    raise CurriError(f"{type(callback).__name__} works only in a transformers.Trainer, or a subclass of it.")


class Attachment:
    """Each method that is named in `_WRAPPED` wraps the trainer's of that name, and takes it first."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.session: Session | None = None
        self._resumed_from: Path | None = None
        self._grouped: GroupedRows | None = None
        self._stored: files.Record | None = None
        """Our state in that checkpoint."""
        self._dates: dict[str, str] = {}
        self._held_out_metrics: dict[str, float] = {}
        self._wrap({name: getattr(self, name) for name in _WRAPPED})

    @classmethod
    def of(cls, trainer: Any) -> "Attachment":
        if (attachment := _attachments[trainer]() if trainer in _attachments else None) is None:
            _attachments[trainer] = weakref.ref(attachment := cls(trainer))
        return attachment

    @property
    def callbacks(self) -> list[Participant]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, Participant)]

    @functools.cached_property
    def objective(self) -> Objective:
        """Made on first use, since at `on_init_end` the trainer is only half built."""
        trainer = self.trainer
        objective = Objective(trainer, lambda: self._moving.version if self._moving else 0)
        has_own_loss = compat.overrides(trainer, compat.LOSS_METHOD) or compat.LOSS_METHOD in vars(trainer)
        if compat.dpo_class(trainer) and not has_own_loss:
            self._wrap({compat.LOSS_METHOD: objective.dpo_loss})
        self._wrap({"training_step": objective.training_step, "compute_loss": objective.compute_loss})
        return objective

    def prepare(self) -> None:
        """Before each use of the trainer, since a callback may have been added, or used in another trainer."""
        trainer = self.trainer
        quantized.keep_trainable(trainer.model)
        initial_adapter.remember(compat.unwrap(trainer.model))
        self.objective.packs = any(callback.packs for callback in self.callbacks)
        for callback in self.callbacks:
            callback.attachment = self
            callback.prepare(trainer.args, compat.unwrap(trainer.model), trainer.state.global_step == 0)

    def begin(self, loader: Any, optimizer: Any) -> None:
        """At `on_train_begin`. Under `auto_find_batch_size`, one `train()` has several."""
        if self.session:
            self.session.release()
        self.session = Session(self.trainer, self.callbacks, self.objective, loader, optimizer)
        self.session.open(self._configure(), self._grouped, self._resumed_from, self._stored, self._dates)

    def train(self, stock: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.session = None
        try:
            self.prepare()
            path = checkpoint.choose(resume_from_checkpoint, self.trainer.args) if resume_from_checkpoint else None
            self._resumed_from, self._stored = path, ranks.on_each(lambda: checkpoint.load(path))[ranks.index()]
            with self._on_first_day():
                return stock(path and str(path), *args, **kwargs)
        except BaseException:
            if self.session:
                self.session.release(failed=True)
            for callback in self.callbacks:
                callback.release(failed=True)
            compat.close_progress_bars(self.trainer)
            raise
        finally:
            self.objective.close()

    def evaluate(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        self._configure()
        with self._moving.at("initial") if self._moving else nullcontext():
            return stock(*args, **kwargs)

    predict = evaluate

    def get_train_dataloader(self, stock: Method) -> Any:
        """The trainer counts its steps by this loader, so pairs are pooled into groups here."""
        trainer, config = self.trainer, self._configure()
        if config.curriculum or config.sampling:
            check_sampling_strategy(trainer.args)
        if config.groups is None or config.online:
            self._grouped = None
            return stock()
        self._grouped = grouped = group_rows(trainer, trainer.train_dataset, config)
        with compat.replaced(trainer, train_dataset=grouped.dataset):
            return stock()

    def get_eval_dataloader(self, stock: Method, eval_dataset: Any = None) -> Any:
        trainer, config = self.trainer, self._configure()
        if self.session is None and config.groups and not config.online and trainer.train_dataset is not None:
            self.objective.scale = RewardScale(config.reward_scale)  # The one that training will have.
            self.objective.scale.observe(group_rows(trainer, trainer.train_dataset, config).groups.scores())
        loader, self._held_out_metrics = evaluation.open_loader(
            trainer, stock, eval_dataset, config, self.objective.scale
        )
        return loader

    def get_batch_samples(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        batches, *rest = stock(*args, **kwargs)
        return (self.session.replace_batches(batches) if self.session else batches), *rest

    def log(self, stock: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.session:
            self.session.add_metrics(logs)
        prefixes = [name.removesuffix("_runtime") for name in logs if name.endswith("_runtime")]
        if prefixes and "train_loss" not in logs:
            logs.update({f"{prefixes[0]}_{name}": value for name, value in self._held_out_metrics.items()})
            self._held_out_metrics = {}
        return stock(logs, *args, **kwargs)

    def save_model(self, stock: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """The trainer calls it for each checkpoint too."""
        result, trainer = stock(output_dir, *args, **kwargs), self.trainer
        folder, model = Path(output_dir or trainer.args.output_dir), compat.unwrap(trainer.model)
        if trainer.args.should_save and folder.is_dir() and self.session and (run := self.session.run):
            initial_adapter.save(model, folder)
            recorded = outputs.record(model, trainer.processing_class)
            identity.record_model(folder, run.setup.log.run_id, step=run.kept_step, outputs=recorded)
        return result

    @contextmanager
    def _on_first_day(self) -> Iterator[None]:
        trainer = self.trainer
        self._dates = self._stored["dates"] if self._stored else {}
        for name in ("train_dataset", "eval_dataset"):
            setattr(trainer, name, dates.backdated(getattr(trainer, name), trainer.processing_class, self._dates))
        with dates.pinned(trainer.processing_class, self._dates):
            yield

    @property
    def _moving(self) -> MovingReference | None:
        return next((callback.moving for callback in self.callbacks if callback.moving), None)

    def _configure(self) -> RunConfig:
        for callback in self.callbacks:
            callback.attachment = self
        config = collect_config(self.callbacks)
        if self._stored:
            config.inherit(self._stored)
        self.objective.groups, self.objective.packs = config.groups, any(each.packs for each in self.callbacks)
        return config

    def _wrap(self, wrappers: dict[str, Method]) -> None:
        for name, wrapper in wrappers.items():
            stock = getattr(self.trainer, name)
            setattr(self.trainer, name, functools.wraps(stock)(functools.partial(wrapper, stock)))
