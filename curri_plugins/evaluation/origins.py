"""Finds where an evaluated model came from: its run, its initial model and its dtype.

Also interpolates between the initial model and the trained one.
"""

import copy
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from accelerate import PartialState
from pydantic import Field

from curri_plugins.base import files, identity
from curri_plugins.base.checks import Moderate
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text
from curri_plugins.data import prompt_index
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.models.generation.models import Models
from curri_plugins.models.loading import base_of_adapter, stored_dtype
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters

Strengths = Annotated[list[Moderate] | tuple[Moderate, ...], Field(max_length=100)]


class UnknownInitialModel(CurriError):
    """The run's files do not identify the model that it started from."""


def run_settings(model: Path) -> files.Record:
    folder = identity.run_folder(model)
    return files.read_json(folder / "plan.json")["settings"] if folder else {}


def run_of(model: Any) -> RunFiles | None:
    """Return the run that made `model`, if that is a folder which a run with our callbacks saved."""
    if isinstance(model, str | os.PathLike) and identity.run_folder(Path(model)):
        return read_run(Path(model), "")
    return None


def saved_step(model: Path) -> int | None:
    """Return the training step of the weights in a folder, if that is known. 0 is the initial weights."""
    for step in (identity.checkpoint_step(model), (identity.model_record(model) or {}).get("step")):
        if step is not None:
            return step
    run = run_of(model)
    return run.kept_step if run else None


def count_selection_prompts(model: Path, run: RunFiles, prompts: Sequence[Text]) -> int | None:
    """Count the `prompts` that `run` used to select the weights in `model` as its best.

    Return None if the weights were not selected on held-out prompts.
    """
    chosen = run.step_chosen_on_held_out
    folder = identity.run_folder(model)
    if chosen is None or folder is None or identity.checkpoint_step(model) not in (None, chosen):
        return None
    path = folder / files.HELD_OUT
    if not path.exists():
        return None
    held_out = {prompt_index.question_key(row["prompt"]) for row in files.iter_lines(path)}
    return sum(prompt_index.question_key(prompt) in held_out for prompt in prompts)


def starting_model(model: Any) -> str | None:
    """Return the name of the model that `model` was trained from, or None if no file names it.

    The name comes from our run's files, or else from those that TRL and PEFT write.
    """
    if not isinstance(model, str | os.PathLike):
        return None
    folder = Path(model)
    settings = run_settings(folder)
    if settings.get("revision") not in (None, "main"):
        raise UnknownInitialModel(f"{model} began from revision {settings['revision']} of {settings['model']}.")
    # TRL saves the initial adapter in `ref`, beside the trained one.
    if (folder / "ref" / "adapter_config.json").is_file():
        base = base_of_adapter(model)
        if base == settings.get("model", base):
            return str(folder / "ref")
    if settings.get("began_from_adapter") and not base_of_adapter(settings["model"] or ""):
        raise UnknownInitialModel(f"{model} began from an adapter on {settings['model']}, whose name was not recorded.")
    if not settings.get("model"):
        return base_of_adapter(model) or _base_in_card(identity.output_dir_of(folder) / "README.md")
    start = identity.locate_model(settings["model"], settings.get("model_weights"))
    if start is None:
        raise UnknownInitialModel(f"{model} began from {settings['model']}, whose weights have since been replaced.")
    return start


def check_base_is_unchanged(model: Any) -> None:
    """Raise an error if `model` is an adapter whose base model has been overwritten since training.

    An adapter names its base model only by a path.
    """
    if isinstance(model, str | os.PathLike) and (base := base_of_adapter(model)):
        settings = run_settings(Path(model))
        if settings.get("model") == base and identity.locate_model(base, settings.get("model_weights")) != base:
            raise CurriError(f"{model} is an adapter on {base}, whose weights have since been replaced. Restore them.")


def is_same_model(first: Any, second: Any) -> bool:
    are_names = all(isinstance(model, str | os.PathLike) for model in (first, second))
    return Path(first).resolve() == Path(second).resolve() if are_names else first is second


def choose_dtype(baseline: Any, *others: Any) -> str:
    """Return the dtype in which to load the models: the one that they share, or float32 if they differ.

    On an accelerator, use the dtype of a model that was passed as an instance, or else the baseline's. A run keeps
    float32 weights there only for the optimizer, and computes in 16 bits.
    """
    given = [model for model in (*others, baseline) if isinstance(model, str | os.PathLike | torch.nn.Module)]
    if PartialState().device.type != "cpu":
        instance = next((model for model in given if isinstance(model, torch.nn.Module)), None)
        return stored_dtype(baseline) if instance is None and baseline in given else _dtype_of(instance)
    dtypes = set(map(_dtype_of, given))
    return dtypes.pop() if len(dtypes) == 1 else "float32"


def check_can_interpolate(model: Any, baseline: Any, reference: Any) -> None:
    """Raise an error unless `model` is given by name and, as far as is known, `baseline` is its initial model."""
    if not isinstance(model, str | os.PathLike):
        raise CurriError("strengths would change the weights of your model. Save it, and pass its folder.")
    try:
        start = starting_model(model) if reference is None else reference
    except UnknownInitialModel:
        start = None
    if start is not None and not is_same_model(start, baseline):
        raise CurriError(
            f"strengths interpolate between the model and its initial model, so the baseline must be {start}."
        )


def interpolate(trained: Models, initial: Models, strengths: Collection[float]) -> Iterator[tuple[float, Models]]:
    """Yield each strength with the model at that fraction of the way from `initial` to `trained`.

    The weights of `trained` are changed in place, so each yielded model replaces the previous one.
    """
    model = adapters.merge_adapter(trained.policy.module)
    initial_model = initial.policy.module
    current_strength = 1.0
    if adapters.is_peft(initial_model):
        initial_model = adapters.merge_adapter(copy.deepcopy(initial_model))
    for strength in sorted(strengths, reverse=True):  # Scaling down never magnifies a rounding error.
        adapters.scale_update(model, initial_model, strength / current_strength)
        current_strength = strength
        yield strength, Models(Network(model), None, trained.chat_tokenizer)


def _base_in_card(card: Path) -> str | None:
    """Return the `base_model` in the model card that TRL writes with each checkpoint.

    A card with no checkpoint beside it came with a download, and is ignored.
    """
    if not card.is_file() or not any(card.parent.glob("checkpoint-*")):
        return None
    match = re.search(r"^base_model: (\S+)$", card.read_text(encoding="utf-8", errors="replace"), re.MULTILINE)
    return match[1] if match else None


def _dtype_of(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        return str(getattr(model, "dtype", "float32")).removeprefix("torch.")
    if base_of_adapter(model):  # An adapter was trained in TRL's default dtype, unless its run says otherwise.
        return run_settings(Path(model)).get("dtype") or "float32"
    return stored_dtype(model)
