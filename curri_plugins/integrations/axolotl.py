"""The plugin for Axolotl. Its settings go under the key `curri:`, and are spelt as the flags of `curri train`."""

import argparse
from pathlib import Path
from typing import Any

import yaml
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, model_validator
from transformers import set_seed

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.integrations.axolotl_rows import prepare_rows
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.training.attach import attach
from curri_plugins.training.recipes import config, defaults, methods
from curri_plugins.training.recipes.settings import DATA, TRAINING, wants_groups
from curri_plugins.training.recipes.yaml_text import load_yaml
from curri_plugins.training.state import checkpoint

__all__ = ["CurriPlugin"]

_SCORERS = ("prompt_scorer", "pair_scorer")


class CurriArgs(BaseModel):
    """Axolotl mixes this into the model of its own config."""

    curri: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def check_curri(cls, data: Any) -> Any:
        try:
            if getattr(data.get("rl"), "value", data.get("rl")) not in ("dpo", "ipo"):
                raise CurriError("CurriPlugin needs rl: dpo, or rl: ipo.")
            options = _without_models(_options(data.get("curri")))
            methods.build_callbacks(options)
            methods.health_callbacks(options)
        except CurriError as error:
            raise ValueError(f"curri: {str(error).replace('--', '')}") from None
        return data


class CurriPlugin(BasePlugin):
    """Attaches what `curri train` would to Axolotl's DPO trainer."""

    def get_input_args(self) -> str:
        return f"{__name__}.{CurriArgs.__name__}"

    def pre_lora_load(self, cfg: Any, model: Any) -> None:
        """Axolotl seeds only after the adapter has been drawn, so no two of its runs would be the same."""
        set_seed(42 if cfg.seed is None else cfg.seed)

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        options = _options(cfg.to_dict().get("curri"))
        is_judged = "judge" in options or any("judge" in _scorer_options(options, name) for name in _SCORERS)
        prepare_rows(trainer, getattr(options, "columns", {}), is_judged)
        if cfg.auto_resume_from_checkpoints and not cfg.resume_from_checkpoint:
            _choose_checkpoint(cfg, trainer.args)
        if cfg.resume_from_checkpoint:
            defaults.inherit(options, Path(cfg.resume_from_checkpoint))
        defaults.give_way_to_settings(options, trainer.args)
        defaults.give_way_to_data(options, trainer.train_dataset)
        attach(trainer, *methods.build_callbacks(options, trainer.args), *methods.health_callbacks(options))
        if wants_groups(options) and not cfg.max_steps:
            _count_steps_by_groups(cfg, trainer.args)


def _count_steps_by_groups(cfg: Any, args: Any) -> None:
    """Axolotl has turned its epochs, and its share of warm-up, into steps over the pairs."""
    if cfg.warmup_steps is None and 1 <= args.warmup_steps < args.max_steps:
        args.warmup_steps /= args.max_steps
    args.max_steps = -1


def _choose_checkpoint(cfg: Any, args: Any) -> None:
    """Axolotl would take the newest, even one that a kill has cut short."""
    if any(ranks.gather(any(Path(cfg.output_dir).glob("checkpoint-*")))):
        whole = checkpoint.choose(True, args)
        cfg.resume_from_checkpoint, cfg.auto_resume_from_checkpoints = whole and str(whole), False


def _options(block: Any) -> argparse.Namespace:
    block = block.to_dict() if hasattr(block, "to_dict") else block or {}
    if not isinstance(block, dict):
        raise CurriError("it must map settings to their values.")
    for name in sorted(block.keys() - set(TRAINING), key=str):
        raise CurriError(f"there is no setting {name!r}. {suggest(str(name), TRAINING)}")
    settings = config.load_config(load_yaml(yaml.safe_dump(block), "curri"))  # Axolotl reads 1e-3 as text.
    options = argparse.Namespace(argv=[f"--{name}" for name in settings])
    config.fill_in(options, settings)
    if "test_size" in options:
        raise CurriError("Axolotl splits the data. Use its val_set_size in place of test_size.")
    columns = getattr(options, "columns", {})
    if not isinstance(columns, dict) or (columns and columns.keys() != set(SCORE_COLUMNS)):
        raise CurriError(f"Axolotl reads the data, so columns names only {' and '.join(SCORE_COLUMNS)}, both.")
    for name in (name for name in DATA if name in options and name != "columns"):
        raise CurriError(
            f"Axolotl reads the data, so {name} has no effect. Give it to curri audit, and train on its output."
        )
    return options


def _scorer_options(options: argparse.Namespace, name: str) -> dict[str, Any]:
    return spec if isinstance(spec := getattr(options, name, None), dict) else {}


def _without_models(options: argparse.Namespace) -> argparse.Namespace:
    """To check the settings, no judge or scoring model is loaded."""
    for name in _SCORERS:
        if _scorer_options(options, name).keys() & {"judge", "scoring_model", "scoring_models"}:
            setattr(options, name, "length" if name == "prompt_scorer" else "score_gap")
    if "judge" in options:
        options.judge = lambda prompts, completions: []
    return options
