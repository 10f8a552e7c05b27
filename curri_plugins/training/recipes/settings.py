"""The names of our settings, by what they are for. This needs no torch."""

import argparse
from typing import Any

from curri_plugins.base.declarations import flags_of
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.settings import (
    CurriculumSettings,
    GroupSettings,
    HealthSettings,
    MethodSettings,
    OfflineSamplingSettings,
    OnlineSamplingSettings,
    SoftLabelSettings,
    TargetKLSettings,
)

DATA = (*flags_of(ReadingOptions), *flags_of(PairOptions))
CURRICULUM = (*flags_of(CurriculumSettings),)
SAMPLING = tuple(name for name in flags_of(OnlineSamplingSettings) if name in flags_of(OfflineSamplingSettings))
ONLINE = tuple(name for name in flags_of(OnlineSamplingSettings) if name not in SAMPLING)
GROUPS = ("groups", *flags_of(GroupSettings))
HEALTH = (*flags_of(HealthSettings),)
SECTIONS = {
    "methods": (MethodSettings, TargetKLSettings),
    "data": (ReadingOptions, PairOptions),
    "curriculum; a plugin is a name, or '{name: ..., option: ...}'": (CurriculumSettings,),
    "groups, which are the default": (GroupSettings,),
    "health checks": (HealthSettings,),
    "online sampling, which --judge turns on": (OnlineSamplingSettings,),
    "stored scores, where --picker or --label_column is given": (OfflineSamplingSettings, SoftLabelSettings),
}
TRAINING = {flag: field for some in SECTIONS.values() for each in some for flag, field in flags_of(each).items()}
"""All that `curri train` adds to TRL's."""
SWITCHES = tuple(flag for flag, field in TRAINING.items() if field.type is bool)


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if hasattr(options, name)}


def asks_for_groups(options: argparse.Namespace) -> bool:
    return any(given(options, *GROUPS).values())


def wants_groups(options: argparse.Namespace) -> bool:
    """They are the default, unless a setting asks for pairs."""
    if getattr(options, "no_groups", False):
        return False
    of_pairs = any(given(options, "picker", "listwise", "label_column").values())
    of_pairs |= getattr(options, "pairs", "list") != "list" or getattr(options, "labels", None) == "sampled"
    of_pairs |= isinstance(sampler := getattr(options, "sampler", None), dict) and bool(sampler.get("weigh_loss"))
    return asks_for_groups(options) or (getattr(options, "groups", True) and not of_pairs)


def wants_curriculum(options: argparse.Namespace) -> bool:
    is_named = getattr(options, "curriculum", bool(given(options, *CURRICULUM)))
    return is_named and not getattr(options, "no_curriculum", False)
