"""From the flags of `curri train` to its callbacks."""

import argparse
from typing import Any

from curri_plugins.base import ranks
from curri_plugins.base.checks import MAX_RESPONSES, arguments_for, check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import resolve
from curri_plugins.recipes.settings import (
    CURRICULUM,
    GROUPS,
    HEALTH,
    ONLINE,
    SAMPLING,
    given,
    wants_curriculum,
    wants_groups,
)
from curri_plugins.settings import CurriculumSettings, GroupSettings, HealthSettings, MethodSettings
from curri_plugins.training import compat
from curri_plugins.training.callbacks.curriculum import CurriculumCallback
from curri_plugins.training.callbacks.groups import GroupCallback
from curri_plugins.training.callbacks.health import HealthCallback
from curri_plugins.training.callbacks.offline import OfflineSamplingCallback
from curri_plugins.training.callbacks.online import OnlineSamplingCallback
from curri_plugins.training.callbacks.packing import PackingCallback
from curri_plugins.training.callbacks.reference import ReferenceUpdateCallback
from curri_plugins.training.callbacks.soft_labels import SoftLabelCallback
from curri_plugins.training.callbacks.target import TargetKLCallback


def build_callbacks(options: argparse.Namespace, args: Any = None) -> list[Any]:
    """All but the health checks. `args` are TRL's, where they are known."""
    callbacks = list[Any]()
    if wants_curriculum(options):
        callbacks.append(CurriculumCallback(**arguments_for(CurriculumSettings, options)))
    else:
        _refuse_unused([flag for flag in CURRICULUM if f"--{flag}" in options.argv], "with --no_curriculum")
    if "reference_policy" in options or not getattr(args, "sync_ref_model", False):
        callbacks.append(ReferenceUpdateCallback(_with_budget(options)))
    elif getattr(options, "no_health", False):
        _refuse_unused(given(options, "max_kl"), "with --no_health and no reference updates")
    if "target_kl" in options:
        callbacks.append(TargetKLCallback(options.target_kl))
    if not getattr(options, "no_packing", False):
        if compat.uses_liger_loss(args):
            ranks.warn("Packing: turned off, because of use_liger_kernel.")
        else:
            callbacks.append(PackingCallback())
    if wants_groups(options):
        return callbacks + _group_callbacks(options)
    _refuse_unused(
        [flag for flag in GROUPS if f"--{flag}" in options.argv and getattr(options, flag)], "with --no_groups"
    )
    return [*callbacks, *filter(None, [_pairs_callback(options)])]


def health_callbacks(options: argparse.Namespace) -> list[Any]:
    settings = given(options, *HEALTH)
    if getattr(options, "no_health", False):
        _refuse_unused([name for name in HEALTH if name != "max_kl" and settings.get(name)], "with --no_health")
        return []
    return [HealthCallback(**arguments_for(HealthSettings, options))]


def _with_budget(options: argparse.Namespace) -> Any:
    """The reference policy. It gets `--max_kl` from the health checks, or else from here."""
    spec = getattr(options, "reference_policy", MethodSettings.reference_policy)
    policy = resolve("reference_policy", spec)
    has_room = policy.entry and getattr(policy.instance, "max_kl", None) == "auto" and policy.traits.per == "token"
    has_room = has_room and (getattr(options, "no_health", False) or policy.name == "kl_adaptive")
    if has_room and "max_kl" in options:
        return {"name": policy.name, **policy.options, "max_kl": options.max_kl}
    if getattr(options, "no_health", False):
        _refuse_unused(given(options, "max_kl"), f"with --no_health and the {policy}")
    return spec


def group_callback(options: argparse.Namespace, can_replay: bool = True) -> GroupCallback:
    """A stored group is whole by default: in one epoch, a draw from it would leave judged responses out."""
    arguments = arguments_for(GroupSettings, options) | given(options, "labels", "reward_scale")
    if "judge" not in options:
        arguments.setdefault("size", MAX_RESPONSES)
    if not (can_replay or "replay_size" in options):
        arguments["replay"] = False
    return GroupCallback(**arguments)


def _group_callbacks(options: argparse.Namespace) -> list[Any]:
    _refuse_unused(
        [flag for flag, on in given(options, "picker", "label_column", "listwise").items() if on], "with groups"
    )
    if "judge" not in options:
        _refuse_unused([*given(options, *ONLINE, "resample_every", "replay_size")], "without --judge")
        return [group_callback(options)]
    sampling = OnlineSamplingCallback(**given(options, *ONLINE, "resample_every"))
    return [sampling, group_callback(options, can_replay=not sampling.judge.traits.compares)]


def _pairs_callback(options: argparse.Namespace) -> Any:
    settings = given(options, *ONLINE, *SAMPLING, "picker", "label_column")
    if getattr(options, "listwise", False):
        _refuse_unused(settings.keys() - {"reward_scale"}, "with --listwise")
        return GroupCallback("lipo", size=MAX_RESPONSES, **settings)
    if "judge" in settings:
        _refuse_unused(settings.keys() - {*ONLINE, *SAMPLING}, "with --judge")
        return OnlineSamplingCallback(**settings)
    if "picker" in settings:
        _refuse_unused(settings.keys() - {"picker", *SAMPLING}, "with --picker")
        return OfflineSamplingCallback(**settings)
    labels = settings.pop("labels", "soft" if "label_column" in settings else "hard")
    _refuse_unused(settings.keys() - {"label_column", "reward_scale"}, "without --judge")
    check_choice("labels, for stored pairs,", labels, ("soft", "hard"))
    if labels == "hard":
        _refuse_unused(settings, "without --labels soft")
        return None
    return SoftLabelCallback(settings.get("label_column"), settings.get("reward_scale", "auto"))


def _refuse_unused(flags: Any, when: str) -> None:
    if flags:
        raise CurriError(f"--{min(flags)} has no effect {when}. Remove it.")
