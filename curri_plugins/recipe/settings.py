"""The names of our settings, by what they are for. This needs no torch."""

import argparse
from typing import Any

DATA = ("pairs", "columns", "reader", "chat", "keep", "encoding", "quoting", "chat_template_kwargs", "filters")
SWITCHES = (
    *("chat", "listwise", "groups", "no_groups", "no_replay", "curriculum", "no_curriculum"),
    *("no_packing", "no_health", "health_stop"),
)
CURRICULUM = (
    "prompt_scorer",
    "pair_scorer",
    "ordering",
    "selector",
    "grid",
    "pacing",
    "smoothing",
    "ties",
    "cache_dir",
    "drop_hardest",
)
SAMPLING = ("labels", "reward_scale", "resample_every")
ONLINE = ("sampler", "judge", "generator", "max_new_tokens", "temperature", "top_k", "top_p", "missing_eos_penalty")
GROUPS = ("groups", "group_loss", "group_size", "no_replay", "replay_size", "max_group_tokens")
HEALTH = ("health_every", "max_kl", "health_stop", "health_generator")
TRAINING = (
    *(*DATA, *CURRICULUM, *SAMPLING, *ONLINE, *GROUPS),
    *("reference_policy", "picker", "label_column", "listwise", "test_size", "no_curriculum", "no_packing"),
    *("curriculum", "no_groups", "no_health", *HEALTH),
)
"""All that `curri train` adds to TRL's."""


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
