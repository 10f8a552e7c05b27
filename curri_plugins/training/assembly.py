"""From the callbacks and their trainer to a `Run`, refusing what cannot work."""

import itertools
import os
import weakref
from collections.abc import Sequence
from typing import Any

from datasets import Dataset
from torch import nn

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters, workarounds
from curri_plugins.references.moving import MovingReference
from curri_plugins.sampling.scale import RewardScale
from curri_plugins.training import compat
from curri_plugins.training.adapters import Adapter
from curri_plugins.training.config import RunConfig
from curri_plugins.training.data_checks import check_data
from curri_plugins.training.health.probe import Probe, why_no_samples
from curri_plugins.training.learning_rate import check_has_no_absolute_rate, why_not_steered
from curri_plugins.training.reference import finding
from curri_plugins.training.rewards import RewardRecord
from curri_plugins.training.run import Run
from curri_plugins.training.setup import Setup
from curri_plugins.training.state.log import RunLog
from curri_plugins.training.state.timeline import Timeline

_STREAM_ROWS_SEEN = 256


class Participant:
    """What a run needs of each of our callbacks. It keeps no trainer or model alive."""

    needs = "loss"
    """One of `Adapter.features`."""
    configures_last = False
    moves_reference = False
    _attachment: "weakref.ref[Any] | None" = None
    _ref_model: "weakref.ref[Any] | None" = None

    def __init__(self, ref_model: Any = None) -> None:
        if isinstance(ref_model, nn.Module):
            self._ref_model = weakref.ref(compat.unwrap(ref_model))
        elif ref_model is not None:
            raise CurriError(f"ref_model must be the trainer's reference model, not {ref_model!r}. Remove it.")

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, and belongs to no trainer."""
        return vars(self) | {"_attachment": None, "_ref_model": None}

    @property
    def attachment(self) -> Any:
        """The `Attachment` of the trainer that used this callback last, or None once that trainer is freed."""
        return self._attachment and self._attachment()

    @attachment.setter
    def attachment(self, attachment: Any) -> None:
        self._attachment = weakref.ref(attachment)

    def prepare(self, args: Any, model: Any) -> None:
        """Refuse a configuration or a model that cannot work. May be called again."""

    def check_trainer(self, trainer: Any) -> None:
        """Refuse a trainer that cannot work. It may be only half built. May be called again."""

    def check_reference(self, reference: Any) -> None:
        """Refuse a `ref_model` argument that is not the trainer's `reference`."""
        if self._ref_model and (reference is None or self._ref_model() is not reference):
            raise CurriError(
                "The ref_model that a callback was given is not the trainer's. Remove it from the callback."
            )

    def configure(self, config: RunConfig) -> None:
        """Add its own settings. May be called again."""


def collect_config(callbacks: Sequence[Participant]) -> RunConfig:
    config, kinds = RunConfig(), [type(callback) for callback in callbacks]
    for callback in sorted(callbacks, key=lambda callback: callback.configures_last):
        if kinds.count(type(callback)) > 1:
            raise CurriError(f"{type(callback).__name__} is in the trainer's callbacks twice. Keep one.")
        callback.configure(config)
    sampler = config.online and config.online.sampler
    if sampler and sampler.traits.candidates > 2 and not (config.groups or sampler.traits.pick):
        raise CurriError(f"The {sampler} has more than two candidates, and a pair takes two. Add a GroupCallback.")
    if isinstance(config.target_kl, float | int) and config.target_kl > config.max_kl:
        raise CurriError(f"target_kl={config.target_kl:g} is past the budget, max_kl={config.max_kl:g}. Lower it.")
    return config


def build_run(
    adapter: Adapter,
    callbacks: Sequence[Participant],
    config: RunConfig,
    loader: Any,
    log: RunLog,
    stored: files.Record | None,
    dates: dict[str, str],
) -> Run:
    """At `on_train_begin`. `stored` is our state in the checkpoint that is resumed."""
    trainer, args = adapter.trainer, adapter.trainer.args
    model, reference = compat.unwrap(trainer.model), adapter.reference_model
    check_launch(args, model)
    workarounds.check_is_trainable(model)
    for callback in callbacks:
        callback.check_reference(reference)
    finding.check_was_loaded(model, reference)
    if getattr(args, "sync_ref_model", False) and args.save_strategy != "no":
        ranks.warn("TRL does not save the reference that sync_ref_model moves, so this run cannot resume exactly.")
    if config.target_kl:
        check_has_no_absolute_rate(args)
        config.drop_target(why_not_steered(trainer.lr_scheduler, trainer.state.max_steps))
    timeline, given = _measure_rows(adapter, config, loader)
    has_scale = stored and stored["settings"] is not None
    setup = Setup(
        args=args,
        state=trainer.state,
        model=model,
        processing_class=trainer.processing_class,
        optimizer=trainer.optimizer,
        loader=loader,
        collate=loader.collate_fn,
        dataset=adapter.grouped.dataset if adapter.grouped else adapter.with_prompts(given, config),
        given_dataset=given,
        timeline=timeline,
        log=log,
        scale=RewardScale(**stored["reward_scale"]) if stored and has_scale else RewardScale(config.reward_scale),
        dates=dates,
        is_stream=not isinstance(loader.dataset, Dataset),
        trainer_samples=adapter.samples,
        rewards=RewardRecord(log, timeline.max_steps) if config.samples else None,
        seen_prompts=[] if compat.environments(trainer) else None,
    )
    check_data(config, setup)
    moving = _use_reference(adapter, config, setup) if config.reference_users else None
    adapter.begin(config, setup.scale)
    probe = _probe(config, setup, reference, moving)
    return Run(config, setup, adapter, moving, probe)


def _probe(config: RunConfig, setup: Setup, reference: Any, moving: MovingReference | None) -> Probe | None:
    if not (config.health or config.target_kl):
        return None
    if (why := why_no_samples(setup)) is None:
        return Probe(config, setup, finding.unchanging(setup.model, reference, setup.args), moving)
    config.drop_target(f"cannot sample with {why}, and so cannot measure a KL. Train without that")
    if config.health:
        ranks.warn(f"The health checks cannot sample with {why}. They read only the logs, and so measure no KL.")
    return None


def check_folder(adapter: Adapter, config: RunConfig, is_fresh: bool) -> None:
    """It must hold no model that the run reads, such as a judge."""
    model = compat.unwrap(adapter.trainer.model)
    names = [getattr(each, "name_or_path", None) for each in (model, adapter.reference_model)]
    if adapters.is_peft(model):
        names.append(model.active_peft_config.base_model_name_or_path)
    names += _models_in(config.describe())
    for name in names:
        identity.check_is_not_overwritten(compat.output_dir(adapter.trainer), name, is_fresh)


def _models_in(setting: Any) -> list[str]:
    if isinstance(setting, dict | list | tuple):
        values = setting.values() if isinstance(setting, dict) else setting
        return [name for value in values for name in _models_in(value)]
    return [setting] if isinstance(setting, str) and os.path.isfile(f"{setting}/config.json") else []  # noqa: PTH113


def _measure_rows(adapter: Adapter, config: RunConfig, loader: Any) -> tuple[Timeline, Dataset]:
    """The run's steps, and its rows with all their columns. The first rows of a stream stand for it."""
    trainer, served = adapter.trainer, loader.dataset
    if isinstance(served, Dataset) and (config.curriculum or config.sampling):
        adapter.check_can_order(loader)
    timeline, whole = adapter.timeline.of(loader, trainer.args, trainer.state), trainer.train_dataset
    if not isinstance(served, Dataset):
        if config.curriculum or config.sampling or config.soft_labels:
            raise CurriError(
                f"{'CurriculumCallback' if config.curriculum else config.labelled_by} needs rows that can be counted "
                f"and indexed, not a streaming or other {type(served).__name__}. Load a datasets.Dataset, without "
                "streaming=True."
            )
        if adapter.grouped:
            return timeline, adapter.grouped.head
        stream = getattr(served, "dataset", served)  # Beneath a process's share of it.
        first = ranks.on_main(lambda: list(itertools.islice(stream, _STREAM_ROWS_SEEN)))
        return timeline, Dataset.from_list(first)
    if not timeline.epoch_rows:
        raise CurriError("dataloader_drop_last=True leaves no batch of these few rows. Set it to False.")
    is_what_is_served = adapter.grouped or (isinstance(whole, Dataset) and len(whole) == len(served))
    return timeline, whole if is_what_is_served else served


def _use_reference(adapter: Adapter, config: RunConfig, setup: Setup) -> MovingReference | None:
    """Give `setup` the reference, and return it if it moves."""
    reference = adapter.reference_model
    if reference is None and not adapters.is_peft(setup.model):
        raise CurriError(f"{config.reference_users[0]} needs a reference model, and the trainer has none.")
    setup.reference = finding.as_network(setup.model, reference)
    setup.models  # noqa: B018  # Refuses another vocabulary now, not at the first use.
    if not config.moves_reference:
        return None
    finding.check_can_move(setup.model, reference)
    moving = adapter.open_moving_reference(setup.model, reference)
    moving.check()
    moving.swaps_often = config.anchor == "initial" and config.resample_every == "step"
    moving.show(start=False)
    return moving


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
