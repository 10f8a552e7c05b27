"""Reads the configuration of `curri train`, `curri plan` and `curri compare`, and launches distributed runs."""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
import trl
from accelerate import PartialState
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.recipes import defaults
from curri_plugins.recipes.settings import GROUPS, MAX_BYTES, SWITCHES, TRAINING, load_yaml


class TrlParser(trl.TrlParser):
    """The argument parser of `trl dpo`, which raises a `CurriError` instead of exiting."""

    def __init__(self) -> None:
        arguments = (trl.ScriptArguments, trl.DPOConfig, trl.ModelConfig, trl.DatasetMixtureConfig)
        super().__init__(arguments, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise CurriError(f"{message}. See trl dpo --help.")


@dataclass
class Recipe:
    """The parsed settings of a run: our own `options`, and the four argument dataclasses of `trl dpo`."""

    options: argparse.Namespace
    script: Any
    args: Any
    model: Any
    mixture: Any

    @classmethod
    def parse(cls, parser: TrlParser, options: argparse.Namespace) -> Self:
        *parts, _ = parser.parse_args_into_dataclasses(
            options.others, return_remaining_strings=True, look_for_args_file=False
        )
        script, args, model, mixture = parts
        if not model.model_name_or_path:
            raise CurriError("Name the model with --model_name_or_path.")
        return cls(defaults.fit_to_settings(options, args), script, args, model, mixture)

    @functools.cached_property
    def mixed_splits(self) -> Any:
        """The splits of the dataset mixture, which is loaded only once."""
        return trl.get_dataset(self.mixture)


def read_config(options: argparse.Namespace) -> dict[str, Any]:
    """Merge the settings of `--recipe` and `--config`. Those in `--config` take precedence."""
    recipe = load_config(shipped_recipe(options.recipe)) if "recipe" in options else {}
    config = load_config(options.config) if "config" in options else {}
    # These methods do not train on fixed pairs, so the recipe's `pairs` does not apply.
    if any((config | vars(options)).get(name) for name in ("listwise", "judge", *GROUPS)):
        recipe.pop("pairs", None)
    return recipe | config


def shipped_recipe(name: str) -> Path:
    """Return the path of the built-in recipe `name`."""
    paths = {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.yaml"))}
    check_choice("recipe", name, tuple(paths))
    return paths[name]


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Read settings from a YAML file or a dict, and set the environment variables listed under `env`."""
    if isinstance(source, Mapping):
        config = dict(source)
        source = "the configuration"
    else:
        with Path(source).open("rb") as file:
            config = load_yaml(file.read(MAX_BYTES + 1), str(source))
    if not isinstance(config, dict):
        raise CurriError(f"{source} must map flags to their values, one on each line.")
    for name in (name for name in SWITCHES if not isinstance(config.get(name), bool | None)):
        raise CurriError(f"{name} in {source} must be true or false, without quotes.")
    environment = config.pop("env", {})
    if not isinstance(environment, dict):
        raise CurriError("env in the configuration must map names to values.")
    os.environ.update({str(name): str(value) for name, value in environment.items()})
    return config


def without_unset(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop our own settings whose value is null. TRL's are kept, since null can be meaningful, as in `max_length`."""
    return {name: value for name, value in config.items() if value is not None or name not in TRAINING}


def fill_in(options: argparse.Namespace, values: dict[str, Any]) -> None:
    """Add `values` to `options`, except those that the command line has set."""
    vars(options).update({name: value for name, value in values.items() if name not in options and value is not None})


def take_ours(options: argparse.Namespace, config: Mapping[str, Any]) -> None:
    """Copy our own settings from `config` to `options`. Flags on the command line take precedence."""
    fill_in(options, {name: config.get(name) for name in TRAINING})
    if getattr(options, "listwise", False):
        fill_in(options, {"pairs": "list"})


def parser_for(config: Mapping[str, Any], others: Iterable[str] = ()) -> tuple[TrlParser, list[str] | None]:
    """Return TRL's parser with `config` as its defaults, and the launch command from `launcher_for`.

    `others` are the command-line arguments that are not our own flags.
    """
    parser = TrlParser()
    # TRL's default, bf16, is an error on a machine with no accelerator.
    of_machine: dict[str, Any] = {} if torch.accelerator.is_available() else {"use_cpu": True, "bf16": False}
    theirs = {str(name): value for name, value in config.items() if name not in TRAINING}
    unknown = parser.set_defaults_with_config(**of_machine | theirs)
    _, leftover = parser.parse_known_args([*others])
    known = [*TRAINING, *(action.dest for action in parser._actions)]
    return parser, launcher_for([*unknown, *leftover], known)


def launcher_for(flags: list[str], known: Iterable[str]) -> list[str] | None:
    """Return the command that launches the training processes, or None to train in this process.

    Args:
        flags: The arguments that TRL's parser did not recognise. As in `trl dpo`, they are passed to the launcher,
            which is `torchrun` or `accelerate launch`.
        known: The names of TRL's settings and ours, to suggest one if a flag is misspelt.
    """
    flags = list(flags)
    if "--accelerate_config" in flags[:-1]:
        place = flags.index("--accelerate_config")
        shipped = resources.files("trl") / "accelerate_configs" / f"{flags[place + 1]}.yaml"
        flags[place : place + 2] = [
            "--config_file",
            flags[place + 1] if Path(flags[place + 1]).is_file() else str(shipped),
        ]
    names = [flag.partition("=")[0] for flag in flags if flag.startswith("--")]
    torchrun, accelerate = (parser()._option_string_actions for parser in (get_args_parser, launch_command_parser))
    if stray := [name for name in names if name not in torchrun and name not in accelerate] or flags[: not names]:
        hint = suggest(stray[0].lstrip("-"), known).partition("Choose from")[0]
        raise CurriError(f"There is no flag {stray[0]}. {hint}See curri train --help, and trl dpo --help.")
    devices = torch.accelerator.device_count()
    has_default = not flags and Path(default_config_file).is_file()
    if "LOCAL_RANK" in os.environ or os.environ.get("CURRI_LAUNCHED") or not (flags or devices > 1 or has_default):
        return None
    if has_default or not all(name in torchrun for name in names):
        return [sys.executable, "-m", "accelerate.commands.launch", *flags]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", str(max(devices, 1)), *flags]


def join() -> None:
    """Initialize the process group, if this process is part of a distributed launch."""
    if os.environ.keys() & {"LOCAL_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"}:
        PartialState(cpu=not torch.accelerator.is_available())


def launch(launcher: list[str], argv: list[str]) -> None:
    """Run `curri` with the arguments `argv` under `launcher`, and wait for it to finish."""
    command = [*launcher, "-m", "curri_plugins", *argv]
    if code := subprocess.run(command, env=os.environ | {"CURRI_LAUNCHED": "1"}, check=False).returncode:
        raise CurriError(f"The launched processes ended with status {code}. Their error is above.")
