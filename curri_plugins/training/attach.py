"""How our callbacks get hold of their trainer, and the few of its methods that they wrap."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from transformers import Trainer

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models import dates, outputs
from curri_plugins.models.weights import initial_adapter, quantized
from curri_plugins.references.moving import MovingReference
from curri_plugins.training import assembly, compat
from curri_plugins.training.adapters import Adapter, adapter_for, trainers_with
from curri_plugins.training.assembly import Participant
from curri_plugins.training.config import RunConfig
from curri_plugins.training.pipeline import Pipeline
from curri_plugins.training.state import checkpoint
from curri_plugins.training.state.log import RunLog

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
        self.pipeline: Pipeline | None = None
        """Of the latest `train()`."""
        self._resumed_from: Path | None = None
        self._stored: files.Record | None = None
        """Our state in that checkpoint."""
        self._dates: dict[str, str] = {}
        self._held_out_metrics: dict[str, float] = {}
        self._opened = ExitStack()
        for name in _WRAPPED:
            compat.wrap(trainer, name, getattr(self, name))

    @classmethod
    def of(cls, trainer: Any) -> "Attachment":
        if (attachment := _attachments[trainer]() if trainer in _attachments else None) is None:
            _attachments[trainer] = weakref.ref(attachment := cls(trainer))
        return attachment

    @property
    def callbacks(self) -> list[Participant]:
        return [each for each in self.trainer.callback_handler.callbacks if isinstance(each, Participant)]

    @functools.cached_property
    def adapter(self) -> Adapter:
        return adapter_for(self.trainer)

    def prepare(self, *callbacks: Participant) -> None:
        """All of them by default, since one may have been added, or used in another trainer."""
        trainer, model = self.trainer, compat.unwrap(self.trainer.model)
        quantized.keep_trainable(model)
        for callback in callbacks or self.callbacks:
            if callback.needs not in self.adapter.features:
                known = " or ".join(trainers_with(callback.needs))
                raise CurriError(f"{type(callback).__name__} needs a {known}, not a {type(trainer).__name__}.")
            callback.attachment = self
            callback.prepare(trainer.args, model, trainer.state.global_step == 0)

    def begin(self, loader: Any) -> None:
        """At `on_train_begin`. Under `auto_find_batch_size`, one `train()` has several."""
        if self.pipeline:
            self._release()
        self.prepare()
        assembly.check_folder(self.adapter, config := self._configure(), is_fresh=self._resumed_from is None)
        self._opened.callback((log := RunLog(self.trainer.args)).close)
        run = assembly.build_run(self.adapter, self.callbacks, config, loader, log, self._stored, self._dates)
        self._opened.callback(run.release)
        run.start(self._resumed_from, self._stored)
        self.pipeline = Pipeline(run)
        self._opened.callback(self.pipeline.abandon_step)

    def end(self) -> None:
        """At `on_train_end`."""
        if self.pipeline:
            self.pipeline.run.close()
        self._release()

    def train(self, stock: Method, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self.pipeline, adapter = None, self.adapter
        try:
            self.prepare()
            initial_adapter.remember(compat.unwrap(self.trainer.model))
            path = checkpoint.choose(resume_from_checkpoint, self.trainer.args) if resume_from_checkpoint else None
            self._resumed_from, self._stored = path, ranks.on_each(lambda: checkpoint.load(path))[ranks.index()]
            with self._on_first_day():
                return stock(path and str(path), *args, **kwargs)
        except BaseException:
            with suppress(OSError):  # A full disk must not hide the first error.
                self._release(failed=True)
            compat.close_progress_bars(self.trainer)
            raise
        finally:
            adapter.close()

    def evaluate(self, stock: Method, *args: Any, **kwargs: Any) -> Any:
        self._configure()
        with self._moving.at("initial") if self._moving else nullcontext():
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
        if batches and self.pipeline and self.pipeline.run.is_open:
            batches = self.pipeline.begin_step(batches)
        return stock(iter(batches), num_batches, *args, **kwargs)

    def log(self, stock: Method, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self.pipeline and self.pipeline.run.is_open and logs.keys() & {"loss", "train_loss"}:
            logs.update(self.pipeline.run.setup.log.take_metrics())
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
        config = assembly.collect_config(self.callbacks)
        config.settle(self.adapter.samples, self._stored)
        self.adapter.configure(config, lambda: self._moving.version if self._moving else 0)
        return config

    def _release(self, failed: bool = False) -> None:
        """Leave the model and the folder as we found them. It needs no other process, and is harmless twice."""
        for callback in self.callbacks:
            callback.release(failed)
        self._opened.close()
