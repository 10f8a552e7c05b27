"""Finds the models of an evaluation from a run's folder: the initial model, the precision, and blends."""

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


class UnknownStart(CurriError):
    """The run began from a model that its files do not name."""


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


def count_choosing_prompts(model: Path, run: RunFiles, prompts: Sequence[Text]) -> int | None:
    """Count the `prompts` by which `run` chose the weights in `model`. None if it did not choose them so."""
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
    """The name of the model that `model` was trained from, by our run's files or by those of TRL and PEFT."""
    if not isinstance(model, str | os.PathLike):
        return None
    folder = Path(model)
    settings = run_settings(folder)
    if settings.get("revision") not in (None, "main"):
        raise UnknownStart(f"{model} began from revision {settings['revision']} of {settings['model']}.")
    if (folder / "ref" / "adapter_config.json").is_file() and base_of_adapter(model) == settings.get(
        "model", base_of_adapter(model)
    ):
        return str(folder / "ref")  # TRL saves the adapter that it began from beside the trained one.
    if settings.get("began_from_adapter") and not base_of_adapter(settings["model"] or ""):
        raise UnknownStart(f"{model} began from an adapter on {settings['model']}, whose name it was not told.")
    if not settings.get("model"):
        return base_of_adapter(model) or _base_in_card(identity.output_dir_of(folder) / "README.md")
    if (start := identity.follow(settings["model"], settings.get("model_weights"))) is None:
        raise UnknownStart(f"{model} began from {settings['model']}, whose weights have since been replaced.")
    return start


def check_base_is_unchanged(model: Any) -> None:
    """An adapter names its base by a path, where another model may have been saved since."""
    if isinstance(model, str | os.PathLike) and (base := base_of_adapter(model)):
        settings = run_settings(Path(model))
        if settings.get("model") == base and identity.follow(base, settings.get("model_weights")) != base:
            raise CurriError(f"{model} is an adapter on {base}, whose weights have since been replaced. Restore them.")


def is_same_model(first: Any, second: Any) -> bool:
    are_names = all(isinstance(model, str | os.PathLike) for model in (first, second))
    return Path(first).resolve() == Path(second).resolve() if are_names else first is second


def _base_in_card(card: Path) -> str | None:
    """TRL writes a card with each checkpoint. One that came with a download has no checkpoint beside it."""
    if not card.is_file() or not any(card.parent.glob("checkpoint-*")):
        return None
    found = re.search(r"^base_model: (\S+)$", card.read_text(encoding="utf-8", errors="replace"), re.MULTILINE)
    return found[1] if found else None


def choose(baseline: Any, *others: Any) -> str:
    """Their own, and float32 if they differ.

    On an accelerator the baseline's counts alone, or an instance's: a run keeps float32 weights there only for the
    optimizer, and computes in 16 bits.
    """
    given = [model for model in (*others, baseline) if isinstance(model, str | os.PathLike | torch.nn.Module)]
    if PartialState().device.type != "cpu":
        instance = next((model for model in given if isinstance(model, torch.nn.Module)), None)
        return stored_dtype(baseline) if instance is None and baseline in given else _own(instance)
    found = set(map(_own, given))
    return found.pop() if len(found) == 1 else "float32"


def _own(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        return str(getattr(model, "dtype", "float32")).removeprefix("torch.")
    if base_of_adapter(model):  # Unless a run says otherwise, it had TRL's default.
        return run_settings(Path(model)).get("dtype") or "float32"
    return stored_dtype(model)


Strengths = Annotated[list[Moderate] | tuple[Moderate, ...], Field(max_length=100)]


def check_ends(model: Any, baseline: Any, reference: Any) -> None:
    if not isinstance(model, str | os.PathLike):
        raise CurriError("strengths would change the weights of your model. Save it, and pass its folder.")
    try:
        start = starting_model(model) if reference is None else reference
    except UnknownStart:
        start = None
    if start is not None and not is_same_model(start, baseline):
        raise CurriError(f"strengths lie between the model and its start, so the baseline must be {start}.")


def along_the_way(trained: Models, start: Models, strengths: Collection[float]) -> Iterator[tuple[float, Models]]:
    """Each takes the place of the one before, and the first that of `trained`."""
    model, origin, current = adapters.merged(trained.policy.module), start.policy.module, 1.0
    if adapters.is_peft(origin):
        origin = adapters.merged(copy.deepcopy(origin))
    for strength in sorted(strengths, reverse=True):  # So that no rounding is magnified.
        adapters.scale_update(model, origin, strength / current)
        current = strength
        yield strength, Models(Network(model), None, trained.chat_tokenizer)
