"""What a model's folder says of the run that made it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from curri_plugins.base import files, identity
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text
from curri_plugins.data import prompt_index
from curri_plugins.evaluation.report.runs import RunFiles, read_run
from curri_plugins.models.loading import base_of_adapter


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
