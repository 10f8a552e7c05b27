"""`AutoCallback`, which defines the recommended methods for each trainer."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset
from trl.trainer.utils import RepeatSampler

from curri_plugins.base import files, ranks
from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.base.limits import MAX_RESPONSES
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.settings import Interval, SamplingDefaults
from curri_plugins.training import compat
from curri_plugins.training.adapter import Adapter, Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import Component, RunContext
from curri_plugins.training.config import RunConfig
from curri_plugins.training.features.curriculum import CurriculumCallback
from curri_plugins.training.features.dpop import DPOPPenalty
from curri_plugins.training.features.groups import GroupCallback, SoftLabelCallback
from curri_plugins.training.features.health import HealthCallback
from curri_plugins.training.features.packing import PackingCallback
from curri_plugins.training.features.sampling import OfflineSamplingCallback, OnlineSamplingCallback, describe_sampling
from curri_plugins.training.features.target_kl import TargetKLCallback
from curri_plugins.training.loss.forward import PAIRS_ONLY

# The methods that did best in our study, for each trainer. See docs/evidence.md.
RECOMMENDED = {
    "DPOTrainer": ("groups", "packing", "target_kl", "health"),
    "GRPOTrainer": ("curriculum", "packing", "target_kl", "health"),
    "RLOOTrainer": ("curriculum", "packing", "target_kl", "health"),
    "KTOTrainer": ("target_kl", "health"),
    "SFTTrainer": ("health",),
}
# The settings of online sampling that did best in our study. DPO then also gets the curriculum.
_RECOMMENDED_SAMPLING = SamplingDefaults(
    "on_policy", candidates=4, resample_every="step", max_new_tokens="auto", temperature=1.0
)
# The values that groups need of settings in `DPOConfig`.
_GROUPS_NEED = PAIRS_ONLY | {"precompute_ref_log_probs": False, "train_sampling_strategy": "random"}


class AutoCallback(CurriCallback):
    """Use the recommended methods for the trainer that this callback is in, and print them in one line.

    | trainer       | methods                                                |
    |---------------|--------------------------------------------------------|
    | DPO           | groups, packing, a KL target and health checks         |
    | online DPO    | those of DPO, and the curriculum                       |
    | GRPO and RLOO | the curriculum, packing, a KL target and health checks |
    | KTO           | a KL target and health checks                          |
    | SFT           | health checks                                          |

    If you also pass the callback of one of these methods, yours is used instead. A KL target is added only if
    `learning_rate` has its default value. A method that the setup does not support is skipped, and the printed line
    gives the reason.

    Offline DPO with a KL target also gets the DPOP penalty if the chosen responses are already likely, because
    plain DPO can make a model worse on such data.

    DPO is online if you also pass an `OnlineSamplingCallback`. Unless you set them there, it then samples four
    responses per prompt at every step, from the policy at temperature 1, with a length limit that fits the model.

    Args:
        exclude: Methods to leave out, of `"groups"`, `"packing"`, `"curriculum"`, `"target_kl"`, `"dpop"` and
            `"health"`.

    Example:
        ```python
        trainer = DPOTrainer(model, args=args, train_dataset=dataset, callbacks=[AutoCallback()])
        trainer = GRPOTrainer(model, reward, args, prompts, callbacks=[AutoCallback(), TargetKLCallback(0.1)])
        ```
    """

    needs = Capability.SAMPLE_FROM_POLICY

    def __init__(self, exclude: str | Collection[str] = ()) -> None:
        super().__init__()
        self._excluded = [exclude] if isinstance(exclude, str) else list(exclude)
        for name in self._excluded:
            check_choice("exclude", name, (*_METHODS, "dpop"))

    def expand(
        self, adapter: Adapter, callbacks: list[CurriCallback], stored_settings: files.Record | None
    ) -> list[CurriCallback]:
        others = [callback for callback in callbacks if callback is not self]
        if any(isinstance(other, AutoCallback) for other in others):
            raise CurriError("AutoCallback is in the trainer's callbacks twice. Keep one.")
        chosen = []
        left_out = {}
        for name in _recommended_methods(adapter, others, stored_settings):
            method = _METHODS[name]
            if name in self._excluded or any(isinstance(other, method.replaced_by) for other in others):
                continue
            if obstacle := method.find_obstacle(adapter, others):
                left_out[method.title] = obstacle
            else:
                chosen.append(method.build(others))
        chose_target = any(isinstance(each, TargetKLCallback) for each in chosen)
        choices = _Choices(left_out, chose_target, allows_dpop="dpop" not in self._excluded)
        if sampling := _online_sampling(others):
            defaults = _sampling_defaults([*others, *chosen], stored_settings)
            others = [sampling.with_defaults(defaults) if each is sampling else each for each in others]
        return [*others, *chosen, choices]


def recommended_groups(sampling: OnlineSamplingCallback | None, **arguments: Any) -> GroupCallback:
    """Return a `GroupCallback` with the recommended settings wherever `arguments` give none."""
    if sampling is None:
        # In a single epoch, a draw from an offline group would leave some judged responses out.
        arguments.setdefault("size", MAX_RESPONSES)
    elif sampling.judge.traits.compares and "replay_size" not in arguments:
        arguments["replay"] = False  # The rewards of such a judge cannot be compared between rounds.
    return GroupCallback(**arguments)


def setting_against_groups(args: Any) -> str | None:
    """Return the name of a setting in `DPOConfig` that works only with pairs, or None."""
    for name, needed in _GROUPS_NEED.items():
        if getattr(args, name, needed) != needed:
            return name
    if not compat.has_sigmoid_loss(args.loss_type):
        return "loss_type"
    if compat.uses_liger_loss(args):
        return "use_liger_kernel"
    return "dispatch_batches" if getattr(args.accelerator_config, "dispatch_batches", None) else None


def column_against_groups(dataset: Any) -> str | None:
    """Name a column of `dataset` that works only with pairs, or return None."""
    columns = getattr(dataset, "column_names", None) if isinstance(dataset, Dataset) else None
    for name in [*(columns or ()), *next(iter(dataset), {})]:
        if name in IMAGE_COLUMNS or name in compat.REFERENCE_COLUMNS:
            return f"the column {name}"
    return None


class MethodsNotice(Component):
    """Prints the methods that a run with `AutoCallback` uses. It starts last, when a KL target is known to work."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.left_out is not None

    def start(self) -> None:
        config = self.run.config
        dpop = self.run.find(DPOPPenalty)
        is_active = {
            "online sampling": config.online,
            "offline sampling": config.sampling and not config.online,
            "soft labels": config.soft_labels,
            "groups": config.groups,
            "DPOP penalty": dpop and dpop.is_on,
            "curriculum": config.curriculum,
            "reference updates": config.moves_reference,
            "packing": config.packing,
            "KL target": config.target_kl,
            "health checks": config.health,
        }
        line = f"Methods: {', '.join(title for title, value in is_active.items() if value) or 'none'}."
        if config.left_out:
            reasons = (f"{title}, because of {reason}" for title, reason in config.left_out.items())
            line += f" Left out: {'; '.join(reasons)}."
        ranks.notify(line)
        if config.online:
            ranks.notify(describe_sampling(config.online, config.resample_every))


class _Choices(CurriCallback):
    """Tells the run what `AutoCallback` has decided."""

    def __init__(self, left_out: dict[str, str], chose_target: bool, allows_dpop: bool) -> None:
        super().__init__()
        self._left_out = left_out
        self._chose_target = chose_target
        self._allows_dpop = allows_dpop

    def configure(self, config: RunConfig) -> None:
        config.left_out = self._left_out
        config.target_is_optional = self._chose_target
        config.allows_dpop = self._allows_dpop


@dataclass(frozen=True)
class _Method:
    """One method that `AutoCallback` can choose. The two functions get the user's other callbacks.

    Attributes:
        title: The method's name in the printed line.
        replaced_by: The callbacks that replace the method if the user passes one of them.
        build: Returns the method's callback.
        find_obstacle: Returns the reason why the method cannot work with the trainer, or None.
    """

    title: str
    replaced_by: tuple[type[CurriCallback], ...]
    build: Callable[[Sequence[CurriCallback]], CurriCallback]
    find_obstacle: Callable[[Adapter, Sequence[CurriCallback]], str | None] = lambda adapter, others: None


def _online_sampling(callbacks: Sequence[CurriCallback]) -> OnlineSamplingCallback | None:
    return next((each for each in callbacks if isinstance(each, OnlineSamplingCallback)), None)


def _sampling_interval(callbacks: Sequence[CurriCallback]) -> Interval:
    """Return how often the run samples. The grid orders the pairs of a whole round, so it needs rounds."""
    sampling = _online_sampling(callbacks)
    if sampling and sampling.settings.resample_every:
        return sampling.settings.resample_every
    has_grid = any(isinstance(each, CurriculumCallback) and each.asks_for_grid for each in callbacks)
    return "epoch" if has_grid else _RECOMMENDED_SAMPLING.resample_every


def _sampling_defaults(callbacks: Sequence[CurriCallback], stored_settings: files.Record | None) -> SamplingDefaults:
    """Return the recommended defaults of online sampling or, in a resumed run, the checkpoint's settings."""
    if stored := (stored_settings or {}).get("online"):
        return SamplingDefaults(
            "mix_p" if stored["sampler"]["name"] == "mix_p" else _RECOMMENDED_SAMPLING.sampler,
            stored["sampler"].get("candidates", 2),
            stored["resample_every"],
            stored["max_new_tokens"],
            stored["decoding"]["temperature"],
        )
    group_size = next((each.settings.size for each in callbacks if isinstance(each, GroupCallback)), 2)
    candidates = min(_RECOMMENDED_SAMPLING.candidates, group_size)
    return replace(_RECOMMENDED_SAMPLING, candidates=candidates, resample_every=_sampling_interval(callbacks))


def _recommended_methods(
    adapter: Adapter, others: Sequence[CurriCallback], stored_settings: files.Record | None
) -> Sequence[str]:
    methods = RECOMMENDED[adapter.family]
    if _online_sampling(others) is None:
        return methods
    began_without_curriculum = stored_settings is not None and not stored_settings["curriculum"]
    has_curriculum = _sampling_interval(others) == "step" and not began_without_curriculum
    return (*methods, "curriculum") if has_curriculum else methods


def _groups_obstacle(adapter: Adapter, others: Sequence[CurriCallback]) -> str | None:
    trainer = adapter.trainer
    sampling = _online_sampling(others)
    if sampling and sampling.pairs_only_setting:
        return sampling.pairs_only_setting
    if trainer.compute_metrics is not None:
        return "compute_metrics"
    if compat.overrides(trainer, "compute_loss") or compat.overrides(trainer, compat.LOSS_METHOD):
        return f"the loss of {type(trainer).__name__}"
    return setting_against_groups(trainer.args) or column_against_groups(trainer.train_dataset or ())


def _packing_obstacle(adapter: Adapter, others: Sequence[CurriCallback]) -> str | None:
    return "use_liger_kernel" if compat.uses_liger_loss(adapter.trainer.args) else None


def _curriculum_obstacle(adapter: Adapter, others: Sequence[CurriCallback]) -> str | None:
    trainer = adapter.trainer
    if not isinstance(trainer.train_dataset, Dataset):
        return "a streaming dataset"
    if getattr(trainer.args, "train_sampling_strategy", "random") != "random":
        return "train_sampling_strategy"
    if not adapter.samples:  # Online sampling already needs our order of the rows.
        return None
    sampler = trainer._get_train_sampler()
    if type(sampler) is not RepeatSampler:
        return f"the trainer's own {type(sampler).__name__}"
    return None if sampler.shuffle else "shuffle_dataset=False"


def _target_obstacle(adapter: Adapter, others: Sequence[CurriCallback]) -> str | None:
    args = adapter.trainer.args
    # Unsloth's configs set their own default in `__init__`, and a subclass may only pass its arguments on.
    signatures = (inspect.signature(kind).parameters for kind in type(args).__mro__)
    default = next(parameters["learning_rate"].default for parameters in signatures if "learning_rate" in parameters)
    if args.learning_rate != default:
        return f"learning_rate={args.learning_rate:g}"
    if adapter.has_own_optimizer:
        return "the optimizer that the trainer was given"
    return "min_lr in lr_scheduler_kwargs" if (args.lr_scheduler_kwargs or {}).get("min_lr") else None


_METHODS = {
    "groups": _Method(
        "groups",
        (GroupCallback, SoftLabelCallback, OfflineSamplingCallback),
        lambda others: recommended_groups(_online_sampling(others)),
        _groups_obstacle,
    ),
    "packing": _Method("packing", (PackingCallback,), lambda others: PackingCallback(), _packing_obstacle),
    "curriculum": _Method(
        "curriculum", (CurriculumCallback,), lambda others: CurriculumCallback(), _curriculum_obstacle
    ),
    "target_kl": _Method("KL target", (TargetKLCallback,), lambda others: TargetKLCallback(), _target_obstacle),
    "health": _Method("health checks", (HealthCallback,), lambda others: HealthCallback()),
}
