"""Turns the flags of `curri train` into callbacks. `AutoCallback` chooses the methods that no flag sets."""

import argparse
from collections.abc import Iterable
from typing import Any

from curri_plugins.base.checks import arguments_for, check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.base.limits import MAX_RESPONSES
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
from curri_plugins.training.features.auto import AutoCallback, recommended_groups
from curri_plugins.training.features.curriculum import CurriculumCallback
from curri_plugins.training.features.groups import GroupCallback, SoftLabelCallback
from curri_plugins.training.features.health import HealthCallback
from curri_plugins.training.features.reference import ReferenceUpdateCallback
from curri_plugins.training.features.sampling import OfflineSamplingCallback, OnlineSamplingCallback
from curri_plugins.training.features.target_kl import TargetKLCallback


def build_callbacks(
    options: argparse.Namespace, args: Any = None, default_target: bool = False, keeps_loss: bool = False
) -> list[Any]:
    """Return the callbacks that the flags ask for, and an `AutoCallback` for the rest.

    Args:
        options: Our flags.
        args: TRL's config, if it is known yet.
        default_target: Whether the run gets a KL target without `--target_kl`.
        keeps_loss: Whether the user has set `loss_type`, so that no penalty may be added.
    """
    callbacks: list[Any] = []
    if wants_curriculum(options):
        callbacks.append(CurriculumCallback(**arguments_for(CurriculumSettings, options)))
    else:
        _refuse_unused(_typed(options, CURRICULUM), "with --no_curriculum")
    if "reference_policy" in options or not getattr(args, "sync_ref_model", False):
        callbacks.append(ReferenceUpdateCallback(_reference_policy(options)))
    elif getattr(options, "no_health", False):
        _refuse_unused(given(options, "max_kl"), "with --no_health and no reference updates")
    if "target_kl" in options:
        callbacks.append(TargetKLCallback(options.target_kl))
    callbacks += _group_callbacks(options) if wants_groups(options) else _pair_callbacks(options)
    is_excluded = {
        "groups": not wants_groups(options),
        "curriculum": getattr(options, "no_curriculum", False) or not getattr(options, "curriculum", True),
        "packing": getattr(options, "no_packing", False),
        "target_kl": not default_target,
        "dpop": keeps_loss,
        "health": getattr(options, "no_health", False),
    }
    return [*callbacks, AutoCallback(exclude=[name for name, value in is_excluded.items() if value])]


def health_callbacks(options: argparse.Namespace) -> list[Any]:
    """Return a list with a `HealthCallback` if any flag configures one. `curri compare` builds its own instead."""
    settings = given(options, *HEALTH)
    if getattr(options, "no_health", False):
        _refuse_unused([name for name, value in settings.items() if value and name != "max_kl"], "with --no_health")
        return []
    return [HealthCallback(**arguments_for(HealthSettings, options))] if settings else []


def group_callback(options: argparse.Namespace, sampling: OnlineSamplingCallback | None = None) -> GroupCallback:
    """Return a `GroupCallback` with the recommended settings, overridden by the flags.

    This is not left to `AutoCallback`, because the data has already been read as groups.
    """
    arguments = arguments_for(GroupSettings, options) | given(options, "labels", "reward_scale")
    return recommended_groups(sampling, **arguments)


def _reference_policy(options: argparse.Namespace) -> Any:
    """Return the reference policy's spec, with `--max_kl` added unless the policy gets it from the health checks."""
    spec = getattr(options, "reference_policy", MethodSettings.reference_policy)
    policy = resolve("reference_policy", spec)
    no_health = getattr(options, "no_health", False)
    takes_budget = policy.entry and getattr(policy.instance, "max_kl", None) == "auto" and policy.traits.per == "token"
    if "max_kl" in options and takes_budget and (no_health or policy.name == "kl_adaptive"):
        return {"name": policy.name, **policy.options, "max_kl": options.max_kl}
    if no_health:
        _refuse_unused(given(options, "max_kl"), f"with --no_health and the {policy}")
    return spec


def _group_callbacks(options: argparse.Namespace) -> list[Any]:
    for_pairs = given(options, "picker", "label_column", "listwise")
    _refuse_unused([flag for flag, value in for_pairs.items() if value], "with groups")
    if "judge" not in options:
        _refuse_unused(given(options, *ONLINE, "resample_every", "replay_size"), "without --judge")
        return [group_callback(options)]
    sampling = OnlineSamplingCallback(**given(options, *ONLINE, "resample_every"))
    return [sampling, group_callback(options, sampling)]


def _pair_callbacks(options: argparse.Namespace) -> list[Any]:
    _refuse_unused([flag for flag in _typed(options, GROUPS) if getattr(options, flag)], "with --no_groups")
    settings = given(options, *ONLINE, *SAMPLING, "picker", "label_column")
    if getattr(options, "listwise", False):
        _refuse_unused(settings.keys() - {"reward_scale"}, "with --listwise")
        return [GroupCallback("lipo", size=MAX_RESPONSES, **settings)]
    if "judge" in settings:
        _refuse_unused(settings.keys() - {*ONLINE, *SAMPLING}, "with --judge")
        return [OnlineSamplingCallback(**settings)]
    if "picker" in settings:
        _refuse_unused(settings.keys() - {"picker", *SAMPLING}, "with --picker")
        return [OfflineSamplingCallback(**settings)]
    labels = settings.pop("labels", "soft" if "label_column" in settings else "hard")
    _refuse_unused(settings.keys() - {"label_column", "reward_scale"}, "without --judge")
    check_choice("labels, for stored pairs,", labels, ("soft", "hard"))
    if labels == "hard":
        _refuse_unused(settings, "without --labels soft")
        return []
    return [SoftLabelCallback(settings.get("label_column"), settings.get("reward_scale", "auto"))]


def _typed(options: argparse.Namespace, flags: Iterable[str]) -> list[str]:
    """Return the `flags` that are on the command line. Unlike these, settings from a file may be overridden."""
    return [flag for flag in flags if f"--{flag}" in options.argv]


def _refuse_unused(flags: Iterable[str], when: str) -> None:
    """Raise an error if there are any `flags`, saying that the first has no effect `when`."""
    if unused := sorted(flags):
        raise CurriError(f"--{unused[0]} has no effect {when}. Remove it.")
