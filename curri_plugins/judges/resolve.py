"""A `judge=` argument takes more than other plugin arguments do: also a reward model, its name or folder, or a list."""

import difflib
import os
from pathlib import Path
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.registry import catalogue
from curri_plugins.plugins.resolve import IMPORT_PATH, Plugin, resolve


def resolve_judge(judge: Any) -> Plugin:
    if judge is None:
        raise CurriError(
            "Online sampling needs a judge: pass judge=, with a reward model's name or folder, "
            "or a function f(prompts, completions, **columns) that returns one number a completion."
        )
    if isinstance(judge, list | tuple):
        return resolve("judge", "weighted", judges=judge)
    if is_reward_model(judge):
        return resolve("judge", "reward_model", model=os.fspath(judge) if isinstance(judge, os.PathLike) else judge)
    return resolve("judge", judge)


def is_reward_model(judge: Any) -> bool:
    if not isinstance(judge, str):
        return isinstance(judge, os.PathLike) or (hasattr(judge, "config") and hasattr(judge, "parameters"))
    names = catalogue().names("judge")
    if judge in names or IMPORT_PATH.fullmatch(judge):
        return False
    if "/" in judge or Path(judge).is_dir():
        return True
    # A bare word may be an old hub name, but more likely it is a slip, or the judge of a plugin that is broken.
    return not (difflib.get_close_matches(judge.lower(), names) or catalogue().broken)
