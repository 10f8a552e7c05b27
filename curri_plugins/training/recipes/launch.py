"""As with `trl dpo`, flags that the trainer does not know may be a launcher's."""

import os
import subprocess
import sys
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.commands.config import default_config_file
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser

from curri_plugins.base.errors import CurriError, suggest


def launcher_for(flags: list[str], known: Iterable[str]) -> list[str] | None:
    """The command that starts the processes; or None, if this one should train. `known` are all other flags."""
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
    """Meet the other processes of a launch, if there are any."""
    if os.environ.keys() & {"LOCAL_RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK"}:
        PartialState(cpu=not torch.accelerator.is_available())


def launch(launcher: list[str], argv: list[str]) -> None:
    command = [*launcher, "-m", "curri_plugins", *argv]
    if code := subprocess.run(command, env=os.environ | {"CURRI_LAUNCHED": "1"}, check=False).returncode:
        raise CurriError(f"The launched processes ended with status {code}. Their error is above.")
