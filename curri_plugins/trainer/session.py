"""Between the callbacks and a `Run`: gathers what the trainer shows us, and refuses what cannot work."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from datasets import Dataset

from curri_plugins import files, identity, ranks
from curri_plugins.errors import CurriError
from curri_plugins.rollouts.scale import RewardScale
from curri_plugins.trainer import compat, evaluation
from curri_plugins.trainer.batches.loader import check_can_order
from curri_plugins.trainer.batches.stored import GroupedRows
from curri_plugins.trainer.config import RunConfig
from curri_plugins.trainer.data_checks import check_data
from curri_plugins.trainer.monitor.monitor import Monitor
from curri_plugins.trainer.objective.objective import Objective
from curri_plugins.trainer.reference import finding
from curri_plugins.trainer.run import Run
from curri_plugins.trainer.setup import Setup
from curri_plugins.trainer.state.log import RunLog
from curri_plugins.trainer.state.timeline import Timeline
from curri_plugins.weights import adapters, quantized
from curri_plugins.weights.moving import MovingReference

_STREAM_ROWS_SEEN = 256


class Participant:
    """What a session needs of each of our callbacks."""

    attachment: Any = None
    moving: MovingReference | None = None
    packs = False
    configures_last = False

    def __init__(self, ref_model: Any = None) -> None:
        self.ref_model = ref_model

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        """Refuse what is already known to be wrong, and do what must precede `train()`. May be called again."""

    def configure(self, config: RunConfig) -> None:
        """Add its own settings. May be called again."""

    def use_reference(self, model: Any, ref_model: Any) -> None:
        """The reference has been found. A callback that will move it sets `moving`."""

    def release(self, failed: bool) -> None:
        """Undo what was done to the model."""


def collect_config(callbacks: Sequence[Participant]) -> RunConfig:
    config, kinds = RunConfig(), [type(callback) for callback in callbacks]
    for callback in sorted(callbacks, key=lambda callback: callback.configures_last):
        if kinds.count(type(callback)) > 1:
            raise CurriError(f"{type(callback).__name__} is in the trainer's callbacks twice. Keep one.")
        callback.configure(config)
    sampler = config.online and config.online.sampler
    if sampler and sampler.trait("candidates", 2) > 2 and not (config.groups or sampler.trait("pick")):
        raise CurriError(f"The {sampler} has more than two candidates, and a pair takes two. Add a GroupCallback.")
    return config


class Session:
    """From `on_train_begin` to the end of training."""

    def __init__(
        self, trainer: Any, callbacks: Sequence[Participant], objective: Objective, loader: Any, optimizer: Any
    ) -> None:
        self.trainer, self.args, self.state, self.callbacks = trainer, trainer.args, trainer.state, callbacks
        self.run: Run | None = None
        self.moving: MovingReference | None = None
        self.is_open = False
        self._objective, self._loader, self._optimizer = objective, loader, optimizer
        self._model = compat.unwrap(trainer.model)
        self._log: RunLog | None = None

    def open(
        self,
        config: RunConfig,
        grouped: GroupedRows | None,
        resumed_from: Path | None,
        stored: files.Record | None,
        dates: dict[str, str],
    ) -> None:
        """`stored` is our state in the checkpoint that is resumed."""
        scale = RewardScale(config.reward_scale)
        if stored and stored["settings"] is not None:
            scale = RewardScale(**stored["reward_scale"])
        self._objective.scale = scale
        self._check_folder(is_fresh=resumed_from is None)
        self.run = self._build_run(config, grouped, scale, dates)
        self.run.start(resumed_from, stored)
        self.is_open = True

    def begin_epoch(self, control: Any) -> None:
        if self.run and not self.run.begin_epoch():
            control.should_training_stop = True

    def replace_batches(self, loaded: list[Any]) -> list[Any]:
        return self.run.batches(loaded) if self.is_open and self.run and loaded else loaded

    def end_step(self, control: Any) -> None:
        if self.run:
            self.run.end_step()
            self._stop_if_unhealthy(control)

    def end_epoch(self, control: Any) -> None:
        if self.run and self.run.monitor and control.should_training_stop:
            self.run.monitor.check(self.state.global_step)
            # Under save_strategy="best", an evaluation overrules our wish to save.
            if self.run.monitor.wants_stop and not any(ranks.gather(self.run.saved_step == self.state.global_step)):
                self._stop_if_unhealthy(control)

    def after_log(self, control: Any) -> None:
        if self.run:
            self.run.setup.log.copy_log(self.state.log_history[-1])
        if self.run and self.run.monitor and self.is_open and "loss" in self.state.log_history[-1]:
            self.run.monitor.after_log(self.state.log_history[-1])
            self._stop_if_unhealthy(control)

    def add_metrics(self, logs: dict[str, Any]) -> None:
        """To the logs of training, not to those of evaluation."""
        if self.run and self.is_open and logs.keys() & {"loss", "train_loss"}:
            logs.update(self.run.setup.log.take_metrics())

    def save(self) -> None:
        if self.run:
            self.run.save()

    def close(self) -> None:
        if self.run:
            self.run.close()
        self.release()

    def release(self, failed: bool = False) -> None:
        """Leave the model and the folder as we found them. It needs no other process, and is harmless twice."""
        self.is_open, log, self._log = False, self._log, None
        if self.run:
            self.run.release()
        for callback in self.callbacks:
            callback.release(failed)
        if log:
            with suppress(OSError) if failed else nullcontext():  # A full disk must not hide the first error.
                log.close()

    def _stop_if_unhealthy(self, control: Any) -> None:
        if self.run and self.run.monitor and self.run.monitor.wants_stop:
            self.run.prepare_to_stop()
            control.should_save = control.should_training_stop = True

    def _check_folder(self, is_fresh: bool) -> None:
        names = [
            getattr(each, "name_or_path", None) for each in (self._model, getattr(self.trainer, "ref_model", None))
        ]
        if adapters.is_peft(self._model):
            names.append(self._model.active_peft_config.base_model_name_or_path)
        for name in names:
            identity.check_is_not_overwritten(Path(self.args.output_dir), name, is_fresh)

    def _build_run(
        self, config: RunConfig, grouped: GroupedRows | None, scale: RewardScale, dates: dict[str, str]
    ) -> Run:
        trainer, args = self.trainer, self.args
        check_launch(args, self._model)
        quantized.check_is_trainable(self._model)
        for callback in self.callbacks:
            callback.prepare(args, self._model, policy_is_untrained=self.state.global_step == 0)
        reference = finding.find_model(trainer, [callback.ref_model for callback in self.callbacks])
        finding.check_was_loaded(self._model, reference)
        is_streamed = not isinstance(self._loader.dataset, Dataset)
        if is_streamed and config.reads_data:
            raise CurriError(
                f"The callbacks need rows that can be counted and indexed, not a streaming or other "
                f"{type(self._loader.dataset).__name__}. Load a datasets.Dataset, without streaming=True."
            )
        if config.curriculum or config.sampling:
            check_can_order(self._loader, args)
        timeline = Timeline.of_stream(args, self.state) if is_streamed else Timeline.of(self._loader, args, self.state)
        if not timeline.epoch_rows:
            raise CurriError("dataloader_drop_last=True leaves no batch of these few rows. Set it to False.")
        if getattr(args, "sync_ref_model", False) and args.save_strategy != "no":
            ranks.warn("TRL does not save the reference that sync_ref_model moves, so this run cannot resume exactly.")
        given = trainer.train_dataset if grouped else self._first_rows() if is_streamed else self._all_columns()
        self._log = RunLog(args)
        shown = self._model, trainer.processing_class, self._optimizer, self._loader
        setup = Setup(
            args, self.state, *shown, grouped.dataset if grouped else given, given, timeline, self._log, scale, dates
        )
        check_data(config, setup)
        if config.reference_users:
            self._use_reference(reference, config, setup)
        evaluation.check_can_evaluate(trainer, config)
        monitor = None
        if config.health:
            monitor = Monitor(config, setup, finding.unchanging(self._model, reference, args), self.moving)
        cache = self._objective.cache if self._objective.packs else None
        return Run(config, setup, self.moving, cache, grouped, monitor)

    def _first_rows(self) -> Dataset:
        """They stand for a stream."""
        rows = getattr(self._loader.dataset, "dataset", self._loader.dataset)  # Beneath a process's share of it.
        return Dataset.from_list(ranks.on_main(lambda: list(itertools.islice(rows, _STREAM_ROWS_SEEN))))

    def _all_columns(self) -> Dataset:
        served, whole = self._loader.dataset, self.trainer.train_dataset
        return whole if isinstance(whole, Dataset) and len(whole) == len(served) else served

    def _use_reference(self, reference: Any, config: RunConfig, setup: Setup) -> None:
        if reference is None and not adapters.is_peft(self._model):
            raise CurriError(f"{config.reference_users[0]} needs a reference model, and the trainer has none.")
        setup.reference = finding.as_network(self._model, reference)
        setup.models  # noqa: B018  # Refuses another vocabulary now, not at the first use.
        for callback in self.callbacks:
            callback.use_reference(self._model, reference)
            self.moving = self.moving or callback.moving
        if moving := self.moving:
            moving.check()
            moving.swaps_often = config.anchor == "initial" and config.resample_every == "step"
            moving.show(start=False)


def check_launch(args: Any, model: Any) -> None:
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise CurriError("FSDP1 flattens the weights that we must read. Set fsdp_version: 2.")
    sizes = [getattr(getattr(args, "parallelism_config", None), size, 1) for size in ("cp_size", "sp_size", "tp_size")]
    if max(*sizes, getattr(model, "tp_size", None) or 1, getattr(args, "context_parallel_size", None) or 1) > 1:
        raise CurriError(
            "Tensor, context and sequence parallelism give several processes one batch, but we give each its own. "
            "Use DDP, FSDP2 or DeepSpeed ZeRO."
        )
    if ranks.count() != args.world_size:
        raise CurriError(
            f"torch.distributed has {ranks.count()} processes, but the trainer counts {args.world_size}. "
            "On CPUs, set use_cpu=True."
        )
