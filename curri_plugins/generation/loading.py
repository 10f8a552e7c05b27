"""A second model beside the one in training: a judge, or a scoring model."""

import os
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils.memory import clear_device_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

from curri_plugins.errors import CurriError, check_choice
from curri_plugins.generation.models import Models
from curri_plugins.generation.network import Network
from curri_plugins.generation.text import Codec
from curri_plugins.weights import sharding


class Guest:
    """A model with its tokenizer, which is on `device` only between `arrive` and `leave`."""

    def __init__(
        self, role: str, auto_class: Any, model: Any, tokenizer: Any = None, device: Any = None, dtype: Any = None
    ) -> None:
        """`model` and `tokenizer` are each a hub name, a folder or an instance. `role` names it in messages."""
        if isinstance(dtype, str):
            check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
            dtype = getattr(torch, dtype)
        if isinstance(model, str | os.PathLike):
            tokenizer = model if tokenizer is None else tokenizer
            name = model
            if Path(name, "adapter_config.json").is_file():  # Early releases of transformers 5 fail to report on these.
                model, missing = _load(role, auto_class, name, dtype=dtype or "auto"), []
            else:
                model, report = _load(role, auto_class, name, dtype=dtype or "auto", output_loading_info=True)
                missing = sorted(report["missing_keys"])
            if missing:
                raise CurriError(
                    f"{name} cannot be the {role}: it has no weights for {', '.join(missing[:3])}, which would be "
                    f"random. Name a model that was trained as a {type(model).__name__}."
                )
        elif not isinstance(model, torch.nn.Module):
            raise CurriError(f"The {role} must be a name, a folder or a model, not {model!r}.")
        elif sharding.is_sharded(model):
            raise CurriError(f"The {role} is sharded, but each process runs it alone. Pass its name or folder instead.")
        elif dtype is not None:
            model = model.to(dtype)
        if tokenizer is None and not (tokenizer := model.name_or_path):
            raise CurriError(f"The {role} was not loaded by name, so its tokenizer is unknown. Pass that too.")
        is_name = isinstance(tokenizer, str | os.PathLike)
        self.model = model
        self.tokenizer = load_tokenizer(role, tokenizer) if is_name else tokenizer
        self._device = None if device is None else torch.device(device)
        self._home = model.device
        # A quantised model, or one spread over devices, stays where its owner put it.
        self._can_move = not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))
        if device is not None and not self._can_move:
            raise CurriError(f"The {role} is quantised or has a device_map, so it cannot be moved. Remove device=.")

    def arrive(self) -> None:
        if self._can_move:
            self.model.to(self._device or PartialState().device)

    def leave(self) -> None:
        if self.model.device != self._home:
            self.model.to(self._home)
            clear_device_cache()


def load_models(role: str, model: Any, tokenizer: Any = None) -> Models:
    """A language model to sample from. One given by name is loaded in float32, as TRL loads it, onto the device."""
    is_ours = isinstance(model, str | os.PathLike)
    guest = Guest(role, AutoModelForCausalLM, model, tokenizer, dtype="float32" if is_ours else None)
    if is_ours:
        guest.arrive()
    return Models(Network(guest.model), None, Codec(guest.tokenizer, guest.model))


def load_tokenizer(role: str, name: Any) -> Any:
    return _load(f"{role}'s tokenizer", AutoTokenizer, name)


def _load(role: str, auto_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        with sharding.loading_whole():
            return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise CurriError(f"The {role} cannot be loaded from {str(name)!r}: {error}") from error
