"""Connects a trainer to its run: the methods that we wrap, and the driver that passes on the trainer's events."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models import chat_tokenizer
from curri_plugins.models.weights import adapters, fingerprint, workarounds
from curri_plugins.training import checkpoint, checks, compat
from curri_plugins.training.adapter import Adapter, GRPOAdapter, KTOAdapter, SFTAdapter
from curri_plugins.training.callback import CurriCallback, collect_config
from curri_plugins.training.compat import Method
from curri_plugins.training.component import RunContext
from curri_plugins.training.config import RunConfig
from curri_plugins.training.dpo_adapter import DPOAdapter
from curri_plugins.training.log import RunLog
from curri_plugins.training.run import Run

AnyTrainer = TypeVar("AnyTrainer")

# The trainers that we know. Any other trainer of TRL raises an error.
_ADAPTERS: dict[str, type[Adapter]] = {
    "DPOTrainer": DPOAdapter,
    "GRPOTrainer": GRPOAdapter,
    "RLOOTrainer": GRPOAdapter,
    "KTOTrainer": KTOAdapter,
    "SFTTrainer": SFTAdapter,
    "RewardTrainer": Adapter,
    "Trainer": Adapter,
}
# The trainer's methods that `Attachment` wraps, each with its own method of the same name.
_WRAPPED = (
    "train",
    "evaluate",
    "predict",
    "log",
    "save_model",
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_batch_samples",
    "_hp_search_setup",
    "_inner_training_loop",
)


def attach(trainer: AnyTrainer, *callbacks: Any) -> AnyTrainer:
    """Add callbacks to a trainer that is already built, as if they had been passed in `callbacks=[...]`.

    Only this one trainer is changed. A callback that it already has is not added again.

    Args:
        trainer: A TRL trainer, or a `transformers.Trainer`.
        *callbacks: The callbacks to add.

    Returns:
        The same trainer.

    Example:
        ```python
        trainer = DPOTrainer(model, args=args, train_dataset=dataset)
        attach(trainer, AutoCallback()).train()
        ```
    """
    _add_callbacks(trainer, callbacks)
    Attachment.of(trainer).prepare()
    return trainer


def attach_during_init(trainer: Any, callback: CurriCallback) -> None:
    """Attach to a trainer from its `on_init_end`, when it is only half built."""
    attachment = Attachment.of(trainer)
    if compat.trainer_family(trainer) in _ADAPTERS:  # Any other trainer raises an error when it is used.
        attachment.prepare([callback])


def _add_callbacks(trainer: Any, callbacks: Sequence[Any]) -> None:
    if not isinstance(trainer, Trainer):
        raise CurriError(f"attach takes the trainer first, then callbacks, but was given a {type(trainer).__name__}.")
    for callback in callbacks:
        if isinstance(callback, list | tuple):
            raise CurriError("attach takes callbacks one by one: attach(trainer, *callbacks).")
        if callback not in trainer.callback_handler.callbacks:
            trainer.add_callback(callback)


@dataclass(frozen=True)
class _Origin:
    """The starting point of a call of `train()`: the checkpoint that it resumes from, if any."""

    checkpoint: Path | None = None
    stored: files.Record = field(default_factory=dict)
    """Our state in that checkpoint."""
    dates: dict[str, str] = field(default_factory=dict)
    """The dates that the chat template printed on the run's first day."""


class Attachment:
    """Everything that we keep for one trainer.

    A method whose first argument is `stock` wraps the trainer's method of the same name, and is given that method.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.run: Run | None = None
        """The run of the latest `train()`."""
        self._driver = CurriDriver(self)
        self._is_training = False
        self._origin = _Origin()
        self._cleanup = ExitStack()
        for name in _WRAPPED:
            compat.wrap(trainer, name, getattr(self, name))

    def __getstate__(self) -> dict[str, Any]:
        """Give a copy of the trainer no run, since a run owns its folder."""
        return vars(self) | {"run": None, "_is_training": False, "_cleanup": ExitStack()}

    @classmethod
    def of(cls, trainer: Any) -> "Attachment":
        """Return the trainer's attachment, and create it on first use."""
        if compat.ATTACHMENT not in vars(trainer):
            setattr(trainer, compat.ATTACHMENT, cls(trainer))
        return getattr(trainer, compat.ATTACHMENT)

    @functools.cached_property
    def adapter(self) -> Adapter:
        family = compat.trainer_family(self.trainer)
        if family not in _ADAPTERS:
            raise CurriError(
                f"curri-plugins does not know how a {family} makes its batches, and would break them. Remove its "
                f"callbacks, or use one of {', '.join(_ADAPTERS)}."
            )
        return _ADAPTERS[family](self.trainer, family)

    @property
    def callbacks(self) -> list[CurriCallback]:
        """Our callbacks in the trainer's list."""
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, CurriCallback)]

    @property
    def open_run(self) -> Run | None:
        """The run, from the beginning of training to its end."""
        return self.run if self.run and self.run.is_open else None

    def prepare(self, callbacks: Sequence[CurriCallback] | None = None) -> None:
        """Check callbacks against the trainer, and prepare its models. The default is all of our callbacks."""
        trainer = self.trainer
        model = compat.unwrap(trainer.model)
        self._place_driver()
        workarounds.keep_trainable(model)
        workarounds.use_own_weights(model)
        if getattr(trainer, "ref_model", None) is not None:
            workarounds.use_own_weights(compat.unwrap(trainer.ref_model))
        for callback in callbacks or self.callbacks:
            self._check_is_supported(callback)
            callback.attachment = self
            callback.check_model(model)
            callback.check_trainer(trainer)
            if callback.moves_reference and adapters.is_peft(model):
                # The reference adapter has to be added now, before the model is sharded.
                checks.check_reference_can_move(model, getattr(trainer, "ref_model", None))
                is_untrained = trainer.state.global_step == 0 or trainer.model_init is not None
                self.adapter.open_moving_reference(model, None).install(is_untrained)

    def begin(self, loader: Any) -> None:
        """Start a run. Under `auto_find_batch_size`, one call of `train()` can start several."""
        if self.run:
            self._release()
        self.prepare()
        origin = self._origin
        config = self._configure()
        checks.check_output_dir(self.adapter, config, is_fresh=origin.checkpoint is None)
        log = RunLog(self.trainer.args, compat.output_dir(self.trainer))
        self._cleanup.callback(log.close)
        checks.check_models(self.adapter, self.callbacks)
        context = RunContext(self.adapter, config, loader, log, origin.checkpoint, origin.stored)
        checks.check_data(context)
        self.adapter.begin(context)
        run = Run(context, origin.dates)
        self._cleanup.callback(run.release)
        run.start()
        self.run = run

    def end(self) -> None:
        """Finish the run."""
        if run := self.open_run:
            run.close()
        self._release()

    def train(self, stock: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._training():
            if self.trainer.model_init is None:
                self._prepare_initial_model()
            if resume_from_checkpoint is None:
                resume_from_checkpoint = checkpoint.named_in(self.trainer.args)
            path = checkpoint.choose(resume_from_checkpoint, self.trainer.args) if resume_from_checkpoint else None
            with self._resuming(path):
                return stock(str(path) if path else None, *args, **kwargs)

    def _hp_search_setup(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        """Prepare the model. `Trainer.train` always calls this, after `model_init` and before it loads a checkpoint."""
        stock(*args, **kwargs)
        if self.trainer.model_init is not None:
            self.adapter.forget_model()
            self._prepare_initial_model()
        if not self._is_training:
            # Our wrapper of `train` was replaced, as Unsloth's trainers do. This method and the next stand in for it.
            checkpoint.check_trainers_choice(compat.requested_checkpoint(self.trainer), self.trainer.args)
            self._prepare_initial_model()

    def _inner_training_loop(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_training:
            return stock(*args, **kwargs)
        path = kwargs.get("resume_from_checkpoint")
        with self._training(), self._resuming(Path(path) if path else None):
            return stock(*args, **kwargs)

    def evaluate(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        """Evaluate against the initial reference, so that the metrics of different steps can be compared."""
        self._configure()
        moving = self.adapter.moving_reference
        with moving.at("initial") if moving else nullcontext():
            result = stock(*args, **kwargs)
        self.adapter.after_evaluation()
        return result

    predict = evaluate

    def get_train_dataloader(self, stock: Method) -> Any:
        config = self._configure()
        if config.curriculum or config.sampling:
            self.adapter.check_sampling_strategy()
        return self.adapter.train_loader(stock, config)

    def get_eval_dataloader(self, stock: Method, eval_dataset: Any = None) -> Any:
        return self.adapter.eval_loader(stock, eval_dataset, self._configure())

    def get_batch_samples(self, stock: Method, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        """Let the run replace the batches of an optimizer step."""
        batches = list(itertools.islice(epoch_iterator, num_batches))
        if batches and (run := self.open_run):
            batches = run.before_step(batches)
        return stock(iter(batches), num_batches, *args, **kwargs)

    def log(self, stock: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Add our metrics to those of training."""
        if (run := self.open_run) and logs.keys() & {"loss", "train_loss"}:
            logs.update(run.context.log.take_metrics())
        return stock(logs, *args, **kwargs)

    def save_model(self, stock: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Record which run and step a saved model comes from. The trainer calls this for each checkpoint too."""
        result = stock(output_dir, *args, **kwargs)
        trainer = self.trainer
        folder = Path(output_dir or trainer.args.output_dir)
        if self.run and trainer.args.should_save and folder.is_dir():
            context = self.run.context
            model = compat.unwrap(trainer.model)
            step = context.state.global_step if context.best_step is None else context.best_step
            adapters.save_initial_adapter(model, folder)
            outputs = fingerprint.record_outputs(model, trainer.processing_class)
            identity.record_model(folder, context.log.run_id, step=step, outputs=outputs)
        return result

    def _check_is_supported(self, callback: CurriCallback) -> None:
        if callback.needs and callback.needs not in self.adapter.capabilities:
            known = " or ".join(name for name, adapter in _ADAPTERS.items() if callback.needs in adapter.capabilities)
            raise CurriError(f"{type(callback).__name__} needs a {known}, not a {type(self.trainer).__name__}.")

    def _place_driver(self) -> None:
        """Put the driver just before the first of our callbacks, so that later callbacks see what the run has done."""
        handler = self.trainer.callback_handler
        # A list of callbacks that was taken from another trainer also holds that trainer's driver.
        callbacks = [each for each in handler.callbacks if not isinstance(each, CurriDriver)]
        if ours := self.callbacks:
            callbacks.insert(callbacks.index(ours[0]), self._driver)
        handler.callbacks = callbacks  # A new list, since the handler may be looping over the old one.

    def _prepare_initial_model(self) -> None:
        """Run the setup that needs the initial weights, before a checkpoint is loaded into the model."""
        self.prepare()
        adapters.remember_initial_adapter(compat.unwrap(self.trainer.model))

    def _configure(self) -> RunConfig:
        """Read the callbacks' settings afresh, since the user may have changed the list."""
        stored_settings = self._origin.stored.get("settings")
        callbacks = self.callbacks
        for callback in self.callbacks:
            callbacks = callback.expand(self.adapter, callbacks, stored_settings)
        config = collect_config(callbacks)
        config.settle_defaults(self.adapter.samples, stored_settings)
        self.adapter.configure(config)
        return config

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Clean up after a call of `train()`, however it ends."""
        adapter = self.adapter
        self.run = None
        self._is_training = True
        try:
            yield
        except BaseException:
            with suppress(OSError):  # A full disk must not hide the first error.
                self._release(failed=True)
            compat.close_progress_bars(self.trainer)
            raise
        finally:
            self._is_training = False
            adapter.close()

    @contextmanager
    def _resuming(self, path: Path | None) -> Iterator[None]:
        """Load our state from the checkpoint at `path`, if any, and keep the chat template on the run's first day."""
        trainer = self.trainer
        stored = ranks.on_each(lambda: checkpoint.load(path))[ranks.index()] or {}
        dates = stored.get("dates", {})
        self._origin = _Origin(path, stored, dates)
        trainer.train_dataset = chat_tokenizer.retokenize_with_dates(
            trainer.train_dataset, trainer.processing_class, dates
        )
        trainer.eval_dataset = chat_tokenizer.retokenize_with_dates(
            trainer.eval_dataset, trainer.processing_class, dates
        )
        with chat_tokenizer.pinned_dates(trainer.processing_class, dates):
            yield

    def _release(self, failed: bool = False) -> None:
        """Undo our changes to the model and release the run's folder. Safe to call twice, or on one process only."""
        if moving := self.adapter.moving_reference:
            moving.uninstall()
            if failed:
                moving.show(start=True)
        self._cleanup.close()


class CurriDriver(TrainerCallback, ExportableState):
    """The one callback that passes a trainer's events to its run. The user's callbacks only hold settings."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attachment.begin(kwargs["train_dataloader"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._attachment.open_run:
            run.before_epoch(control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._attachment.open_run:
            run.after_optimizer_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._attachment.open_run:
            run.after_step(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._attachment.open_run:
            run.after_epoch(control)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if run := self._attachment.run:
            run.after_log(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attachment.end()

    def state(self) -> Any:
        """Write our part of a checkpoint. No other code writes it.

        No event comes between the trainer's saving of the weights and its upload or rotation of checkpoints, but the
        trainer asks each callback for its state there.
        """
        # On resume, the trainer rebuilds a callback for each entry in this list, which would detach the driver.
        # It replaces a dict with what we return, so the list stays empty.
        self._attachment.trainer.state.stateful_callbacks[type(self).__name__] = {}
        if run := self._attachment.open_run:
            run.save()
        return []
