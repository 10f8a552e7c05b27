"""Connects a trainer to its run: the trainer's methods that we wrap, and the driver that passes its events on."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer, TrainerCallback
from transformers.trainer_callback import ExportableState

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models import chat_tokenizer
from curri_plugins.models.weights import adapters, fingerprint, workarounds
from curri_plugins.training import assembly, compat
from curri_plugins.training.adapters import Adapter, adapter_for, trainers_with
from curri_plugins.training.assembly import Participant
from curri_plugins.training.config import RunConfig
from curri_plugins.training.pipeline import Pipeline
from curri_plugins.training.reference import finding
from curri_plugins.training.state import checkpoint
from curri_plugins.training.state.log import RunLog

AnyTrainer = TypeVar("AnyTrainer")
Method = Callable[..., Any]

_WRAPPED = (
    *("train", "evaluate", "predict", "log", "save_model"),
    *("get_train_dataloader", "get_eval_dataloader", "get_batch_samples"),
    *("_hp_search_setup", "_inner_training_loop"),
)
# The trainer's attribute that holds its `Attachment`, so that a copy of the trainer gets a copy of that.
_ATTRIBUTE = "_curri_attachment"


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
    """Return the trainer that is calling `callback`. transformers does not pass it, so the stack is searched."""
    for frame in compat.calling_frames():
        owner = frame.f_locals.get("self")
        if isinstance(owner, Trainer) and callback in getattr(vars(owner).get("callback_handler"), "callbacks", ()):
            return owner
    raise CurriError(f"{type(callback).__name__} works only in a transformers.Trainer, or a subclass of it.")


def is_attached(trainer: Any) -> bool:
    return _ATTRIBUTE in vars(trainer)


class Attachment:
    """All that we keep for one trainer.

    Each method that is named in `_WRAPPED` wraps the trainer's method of that name, which is its first argument.
    """

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.pipeline: Pipeline | None = None
        """Of the latest `train()`."""
        self._driver = CurriDriver(self)
        self._is_training = False
        self._resumed_from: Path | None = None
        self._stored: files.Record | None = None
        """Our state in that checkpoint."""
        self._dates: dict[str, str] = {}
        self._held_out_metrics: dict[str, float] = {}
        self._opened = ExitStack()
        for name in _WRAPPED:
            compat.wrap(trainer, name, getattr(self, name))

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the trainer starts with no run, since a run owns its folder."""
        return vars(self) | {"pipeline": None, "_is_training": False, "_opened": ExitStack()}

    @classmethod
    def of(cls, trainer: Any) -> "Attachment":
        if not is_attached(trainer):
            setattr(trainer, _ATTRIBUTE, cls(trainer))
        return getattr(trainer, _ATTRIBUTE)

    @property
    def callbacks(self) -> list[Participant]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, Participant)]

    @property
    def running(self) -> Pipeline | None:
        """The pipeline, from the beginning of training to its end."""
        return self.pipeline if self.pipeline and self.pipeline.run.is_open else None

    @functools.cached_property
    def adapter(self) -> Adapter:
        return adapter_for(self.trainer)

    def prepare(self, *callbacks: Participant) -> None:
        """Check `callbacks` against the trainer. The default is all of them, since one may have been added."""
        trainer, model = self.trainer, compat.unwrap(self.trainer.model)
        self._place_driver()
        workarounds.keep_trainable(model)
        workarounds.use_own_weights(model)
        if (reference := getattr(trainer, "ref_model", None)) is not None:
            workarounds.use_own_weights(compat.unwrap(reference))
        for callback in callbacks or self.callbacks:
            if callback.needs not in self.adapter.features:
                known = " or ".join(trainers_with(callback.needs))
                raise CurriError(f"{type(callback).__name__} needs a {known}, not a {type(trainer).__name__}.")
            callback.attachment = self
            callback.prepare(trainer.args, model)
            callback.check_trainer(trainer)
            if callback.moves_reference and adapters.is_peft(model):  # Now, before the model is sharded.
                finding.check_can_move(model, getattr(trainer, "ref_model", None))
                is_untrained = trainer.state.global_step == 0 or trainer.model_init is not None
                self.adapter.open_moving_reference(model, None).install(is_untrained)

    def begin(self, loader: Any) -> None:
        """At `on_train_begin`. Under `auto_find_batch_size`, one `train()` has several."""
        if self.pipeline:
            self._release()
        self.prepare()
        assembly.check_folder(self.adapter, config := self._configure(), is_fresh=self._resumed_from is None)
        self._opened.callback((log := RunLog(self.trainer.args, compat.output_dir(self.trainer))).close)
        run = assembly.build_run(self.adapter, self.callbacks, config, loader, log, self._stored, self._dates)
        self._opened.callback(run.release)
        run.start(self._resumed_from, self._stored)
        self.pipeline = Pipeline(run)
        self._opened.callback(self.pipeline.abandon_step)

    def end(self) -> None:
        """At `on_train_end`."""
        if pipeline := self.running:
            pipeline.run.close()
        self._release()

    def train(self, stock: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._training():
            if self.trainer.model_init is None:
                self._prepare_model()
            if resume_from_checkpoint is None:
                resume_from_checkpoint = checkpoint.named_in(self.trainer.args)
            path = checkpoint.choose(resume_from_checkpoint, self.trainer.args) if resume_from_checkpoint else None
            with self._resuming(path):
                return stock(path and str(path), *args, **kwargs)

    def _hp_search_setup(self, stock: Method, *args: Any, **kwargs: Any) -> None:
        """`Trainer.train` always calls this, after `model_init` has made a model and before it loads a checkpoint."""
        stock(*args, **kwargs)
        if self.trainer.model_init is not None:
            self.adapter.forget_model()
            self._prepare_model()
        if not self._is_training:
            # Our wrapper of `train` was replaced, as Unsloth's trainers do. This method and the next stand in for it.
            checkpoint.check_trainers_choice(compat.requested_checkpoint(self.trainer), self.trainer.args)
            self._prepare_model()

    def _inner_training_loop(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        if self._is_training:
            return stock(*args, **kwargs)
        path = kwargs.get("resume_from_checkpoint")
        with self._training(), self._resuming(Path(path) if path else None):
            return stock(*args, **kwargs)

    def evaluate(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        self._configure()
        moving = self.adapter.moving_reference
        with moving.at("initial") if moving else nullcontext():
            result = stock(*args, **kwargs)
        if cache := self.adapter.reference_cache:
            cache.share("eval")
        return result

    predict = evaluate

    def get_train_dataloader(self, stock: Method) -> Any:
        if (config := self._configure()).curriculum or config.sampling:
            self.adapter.check_sampling_strategy()
        return self.adapter.train_loader(stock, config)

    def get_eval_dataloader(self, stock: Method, eval_dataset: Any = None) -> Any:
        loader, self._held_out_metrics = self.adapter.eval_loader(stock, eval_dataset, self._configure())
        return loader

    def get_batch_samples(self, stock: Method, epoch_iterator: Any, num_batches: int, *args: Any, **kwargs: Any) -> Any:
        batches = [*itertools.islice(epoch_iterator, num_batches)]
        if batches and (pipeline := self.running):
            batches = pipeline.begin_step(batches)
        return stock(iter(batches), num_batches, *args, **kwargs)

    def log(self, stock: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (pipeline := self.running) and logs.keys() & {"loss", "train_loss"}:
            logs.update(pipeline.run.setup.log.take_metrics())
        prefixes = [name.removesuffix("_runtime") for name in logs if name.endswith("_runtime")]
        if prefixes and "train_loss" not in logs:
            logs.update({f"{prefixes[0]}_{name}": value for name, value in self._held_out_metrics.items()})
            self._held_out_metrics = {}
        return stock(logs, *args, **kwargs)

    def save_model(self, stock: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """The trainer calls it for each checkpoint too."""
        result, trainer = stock(output_dir, *args, **kwargs), self.trainer
        folder, model = Path(output_dir or trainer.args.output_dir), compat.unwrap(trainer.model)
        if trainer.args.should_save and folder.is_dir() and (run := self.pipeline and self.pipeline.run):
            adapters.save_initial_adapter(model, folder)
            recorded = fingerprint.record_outputs(model, trainer.processing_class)
            identity.record_model(folder, run.setup.log.run_id, step=run.kept_step, outputs=recorded)
        return result

    def _place_driver(self) -> None:
        """Put the driver just before the first of our callbacks, so that later callbacks see what the run has done."""
        handler = self.trainer.callback_handler
        # A list of callbacks that was taken from another trainer also holds that trainer's driver.
        callbacks = [each for each in handler.callbacks if not isinstance(each, CurriDriver)]
        if ours := self.callbacks:
            callbacks.insert(callbacks.index(ours[0]), self._driver)
        handler.callbacks = callbacks  # A new list, since the handler may be looping over the old one.

    def _prepare_model(self) -> None:
        """Do what needs the model as it is before a checkpoint is loaded into it."""
        self.prepare()
        adapters.remember_initial_adapter(compat.unwrap(self.trainer.model))

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Clean up after a call of `train()`, however it ends."""
        adapter = self.adapter
        self.pipeline = None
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
        self._resumed_from = path
        self._stored = ranks.on_each(lambda: checkpoint.load(path))[ranks.index()]
        self._dates = self._stored["dates"] if self._stored else {}
        for name in ("train_dataset", "eval_dataset"):
            setattr(
                trainer, name, chat_tokenizer.backdated(getattr(trainer, name), trainer.processing_class, self._dates)
            )
        with chat_tokenizer.pinned_dates(trainer.processing_class, self._dates):
            yield

    def _configure(self) -> RunConfig:
        config = assembly.collect_config(self.callbacks)
        config.settle(self.adapter.samples, self._stored)
        self.adapter.configure(config)
        return config

    def _release(self, failed: bool = False) -> None:
        """Leave the model and the folder as we found them. It needs no other process, and is harmless twice."""
        if moving := self.adapter.moving_reference:
            moving.uninstall()
            if failed:
                moving.show(start=True)
        self._opened.close()


class CurriDriver(TrainerCallback, ExportableState):
    """Drives the run of one trainer. The user's callbacks only hold settings, and take no part in this."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attachment.begin(kwargs["train_dataloader"])

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if pipeline := self._attachment.running:
            pipeline.begin_epoch(control)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if pipeline := self._attachment.running:
            pipeline.after_optimizer_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if pipeline := self._attachment.running:
            pipeline.end_step(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if pipeline := self._attachment.running:
            pipeline.end_epoch(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if pipeline := self._attachment.running:
            pipeline.after_evaluation()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # An evaluation after training belongs in the run's log too.
        if pipeline := self._attachment.pipeline:
            pipeline.after_log(control)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._attachment.end()

    def state(self) -> Any:
        """Write our part of a checkpoint.

        No event comes between the trainer's saving of the weights and its upload or rotation of checkpoints, but the
        trainer asks each callback for its state there.
        """
        # On resume, the trainer rebuilds a callback for each entry in this list, which would detach the driver.
        # It replaces a dict with what we return, so the list stays empty.
        self._attachment.trainer.state.stateful_callbacks[type(self).__name__] = {}
        if pipeline := self._attachment.running:
            pipeline.run.save()
        return []
