"""PiSSA and its kin move a part of the base weights into the adapter, as B₀A₀. What is saved lacks that part.

PEFT makes it again on loading, and some of its ways to do so are random. So we keep the adapter as it was at first.
"""

import weakref
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters, sharding

FILE = "curri_initial_adapter.safetensors"
_RANDOM = ("pissa_niter", "corda", "lora_ga")

_initial: "weakref.WeakKeyDictionary[Any, dict[str, Tensor]]" = weakref.WeakKeyDictionary()


def remember(model: Any) -> None:
    """Before it is trained. Every rank calls this."""
    if adapters.is_peft(model) and _cannot_be_made_again(model.active_peft_config) and model not in _initial:
        own = f".{model.active_adapter}.weight"
        factors = {name: each for name, each in sharding.parameters(model).items() if name.endswith(own)}
        _initial[model] = {
            name.removesuffix(own): sharding.whole(each).to("cpu", copy=True).contiguous()
            for name, each in factors.items()
            if ".lora_" in name
        }


def save(model: Any, folder: Path) -> None:
    if model in _initial:
        for each in filter(Path.is_dir, (folder, folder / adapters.REFERENCE)):
            with files.replacing(each / FILE) as scratch:
                save_file(_initial[model], scratch, metadata={"version": str(files.FORMAT_VERSION)})


@torch.no_grad()
def load_adapter(base: Any, name: str, initial: Path | None, **options: Any) -> Any:
    """`PeftModel.from_pretrained`, on the base weights that it was trained on. `initial` is its `FILE`."""
    config = peft.PeftConfig.from_pretrained(name, revision=options.get("revision"))
    if not _cannot_be_made_again(config):
        return peft.PeftModel.from_pretrained(base, name, **options)
    method, config.init_lora_weights = config.init_lora_weights, True
    if initial is None or getattr(base, "is_quantized", False):
        raise CurriError(
            f"{name} was trained on base weights that init_lora_weights={method!r} had changed, and that cannot be "
            "done again here. Resume its run from the last checkpoint with our callbacks, unquantised, and save it."
        )
    model = peft.PeftModel.from_pretrained(base, name, config=config, **options)
    model.active_peft_config.init_lora_weights, _initial[model] = method, (factors := load_file(initial))
    for layer_name in {key.rpartition(".")[0] for key in factors}:
        layer = model.get_submodule(layer_name)
        up, down = (factors[f"{layer_name}.lora_{side}"].float() for side in "BA")
        moved = layer.scaling[model.active_adapter] * up @ down
        weight = layer.get_base_layer().weight
        weight.copy_(weight.float() - (moved.T if layer.fan_in_fan_out else moved).to(weight.device))
    return model


def _cannot_be_made_again(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", None)).startswith(_RANDOM)
