"""From the flags of `curri train` to its callbacks."""

import argparse
from typing import Any

from datasets import Dataset

from curri_plugins import ranks
from curri_plugins.cli.flags import CURRICULUM, DRAWING, ONLINE, given
from curri_plugins.errors import CurriError, check_choice
from curri_plugins.trainer.callbacks import CurriculumCallback, PackingCallback, ReferenceUpdateCallback
from curri_plugins.trainer.drawing import OnlineSamplingCallback
from curri_plugins.trainer.offline import ListwiseCallback, OfflineSamplingCallback, SoftLabelCallback


def build_callbacks(options: argparse.Namespace, args: Any, dataset: Any) -> list[Any]:
    """What is on only by default gives way to a setting of TRL's, so that any configuration of `trl dpo` runs."""
    callbacks = []
    is_streamed, columns = not isinstance(dataset, Dataset), set(dataset.column_names or ())
    of_data = {"streaming": is_streamed, "the images": bool(columns & {"image", "images"})}
    of_order = {
        "train_sampling_strategy": getattr(args, "train_sampling_strategy", "random") != "random",
        "dataloader_in_order": not getattr(args, "dataloader_in_order", True),
        "accelerator_config": args.accelerator_config.dispatch_batches or not args.accelerator_config.even_batches,
    }
    of_reference = {name: getattr(args, name) for name in ("sync_ref_model", "precompute_ref_log_probs")}
    of_packing = {name: getattr(args, name, False) for name in ("torch_compile", "use_liger_kernel")}
    curriculum, policy = given(options, *CURRICULUM), given(options, "reference_policy")
    if getattr(options, "no_curriculum", False):
        _refuse_unused({flag: 1 for flag in curriculum if f"--{flag}" in options.argv}, "with --no_curriculum")
    elif curriculum or _is_free("The curriculum", of_data | of_order):
        callbacks.append(CurriculumCallback(**curriculum))
    if policy or _is_free("Reference updates", of_data | of_reference):
        callbacks.append(ReferenceUpdateCallback(*policy.values()))
    may_pack = not getattr(options, "no_packing", False)
    if may_pack and _is_free("Packing", of_packing):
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


def _is_free(what: str, obstacles: dict[str, Any]) -> bool:
    conflicts = [name for name, is_there in obstacles.items() if is_there]
    if conflicts:
        ranks.warn(f"{what}: turned off, because of {conflicts[0]}.")
    return not conflicts


def _refuse_unused(flags: Any, when: str) -> None:
    if flags:
        raise CurriError(f"--{min(flags)} has no effect {when}. Remove it.")
