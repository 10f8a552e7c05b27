"""The one precision of an evaluation's models. With two, rounding would count as a difference between them."""

import os
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from curri_plugins.evaluation import origins
from curri_plugins.models.loading import base_of_adapter, stored_dtype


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
        return origins.run_settings(Path(model)).get("dtype") or "float32"
    return stored_dtype(model)
