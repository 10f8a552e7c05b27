"""From the flags of `curri train` to its callbacks."""

import argparse
from typing import Any

from curri_plugins import ranks
from curri_plugins.cli.flags import CURRICULUM, DRAWING, ONLINE, given
from curri_plugins.errors import CurriError, check_choice
from curri_plugins.trainer.callbacks import CurriculumCallback, PackingCallback, ReferenceUpdateCallback
from curri_plugins.trainer.drawing import OnlineSamplingCallback
from curri_plugins.trainer.offline import ListwiseCallback, OfflineSamplingCallback, SoftLabelCallback


def build_callbacks(options: argparse.Namespace, args: Any, streaming: bool) -> list[Any]:
    """What is on only by default gives way to a setting of TRL's, so that any configuration of `trl dpo` runs."""
    callbacks = []
    curriculum, policy = given(options, *CURRICULUM), given(options, "reference_policy")
    if getattr(options, "no_curriculum", False):
        _refuse_unused({flag: 1 for flag in curriculum if f"--{flag}" in options.argv}, "with --no_curriculum")
    elif curriculum or _is_free("The curriculum", args, streaming, train_sampling_strategy="random"):
        callbacks.append(CurriculumCallback(**curriculum))
    if policy or _is_free("Reference updates", args, streaming, sync_ref_model=False, precompute_ref_log_probs=False):
        callbacks.append(ReferenceUpdateCallback(*policy.values()))
    may_pack = not getattr(options, "no_packing", False)
    if may_pack and _is_free("Packing", args, False, torch_compile=False, use_liger_kernel=False):
        callbacks.append(PackingCallback())
    return [*callbacks, *filter(None, [_pairs_callback(options)])]


def _pairs_callback(options: argparse.Namespace) -> Any:
    settings = given(options, *ONLINE, *DRAWING, "picker", "label_column")
    if getattr(options, "listwise", False):
        _refuse_unused(settings.keys() - {"reward_scale"}, "with --listwise")
        return ListwiseCallback(**settings)
    if "judge" in settings:
        _refuse_unused(settings.keys() - {*ONLINE, *DRAWING}, "with --judge")
        return OnlineSamplingCallback(**settings)
    if "picker" in settings:
        _refuse_unused(settings.keys() - {"picker", *DRAWING}, "with --picker")
        return OfflineSamplingCallback(**settings)
    labels = settings.pop("labels", "soft" if "label_column" in settings else "hard")
    _refuse_unused(settings.keys() - {"label_column", "reward_scale"}, "without --judge")
    check_choice("labels, for stored pairs,", labels, ("soft", "hard"))
    if labels == "hard":
        _refuse_unused(settings, "without --labels soft")
        return None
    return SoftLabelCallback(settings.get("label_column"), settings.get("reward_scale"))


def _is_free(what: str, args: Any, streaming: bool, **needed: Any) -> bool:
    conflicts = [name for name, value in needed.items() if getattr(args, name, value) != value]
    conflicts += ["dataset_streaming"] * streaming
    if conflicts:
        ranks.warn(f"{what}: turned off, because of {conflicts[0]}.")
    return not conflicts


def _refuse_unused(flags: Any, when: str) -> None:
    if flags:
        raise CurriError(f"--{min(flags)} has no effect {when}. Remove it.")
