"""A PEFT model is its own reference: with another adapter active, or with none."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

from curri_plugins.models.weights import sharding

REFERENCE = "ref"
"""TRL uses the adapter of this name as the reference, if there is one."""


def is_peft(model: nn.Module) -> bool:
    return isinstance(model, PeftModel)


def has_reference(model: Any) -> bool:
    return is_peft(model) and REFERENCE in model.peft_config


def reference_differs_from_base(model: Any) -> bool:
    """Whether training began from an adapter that had been trained before."""
    pairs = paired_parameters(model) if has_reference(model) else {}
    return any(".lora_B." in name and bool(sharding.whole(own).any()) for name, (_, own) in pairs.items())


def hide_reference_from_base(model: Any) -> None:
    """PEFT leaves the adapters' list on the base model too, where a new trainer would find our reference in it."""
    base = model.get_base_model()
    base.peft_config = {name: config for name, config in model.peft_config.items() if name != REFERENCE}


def as_reference(model: Any) -> Callable[[], AbstractContextManager[None]]:
    """A context in which `model` computes what TRL takes for the reference.

    It may be entered for every generated token, so it goes straight to the layers, not through the whole model.
    """
    layers, policy = _layers(model).values(), model.active_adapter

    def select(reference: bool) -> None:
        for layer in layers:
            if has_reference(model):
                layer.set_adapter(REFERENCE if reference else policy)
            else:
                layer.enable_adapters(not reference)

    @contextmanager
    def selected() -> Iterator[None]:
        select(True)
        try:
            yield
        finally:
            select(False)

    return selected


def plain_lora_layers(model: Any) -> list[nn.Module]:
    """All of the adapter's layers, if each only adds B · A · x to every row of a batch; otherwise none."""

    def is_plain(name: str, layer: Any) -> bool:
        is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit", "Linear8bitLt")
        return (
            is_linear
            and not (layer.lora_variant or layer.merged or layer.disable_adapters or "forward" in vars(layer))
            and layer.active_adapters == [model.active_adapter]
            and ".experts." not in name  # Each sees only some of the rows.
        )

    layers = _layers(model)
    return [*layers.values()] if all(is_plain(*item) for item in layers.items()) else []


def _layers(model: Any) -> dict[str, Any]:
    kinds = BaseTunerLayer | AuxiliaryTrainingWrapper
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def add_reference(model: Any) -> None:
    """Add the reference adapter, computing just what the base model does, so that no loss changes."""
    config = copy.deepcopy(model.peft_config[model.active_adapter])
    config.init_lora_weights = True  # PiSSA, LoftQ and the like would rewrite the base weights a second time.
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    with torch.random.fork_rng():
        model.add_adapter(REFERENCE, config)
    for parameter in model.parameters():
        parameter.requires_grad_(trainable.get(parameter, False))
    for policy, reference in paired_parameters(model).values():
        reference.data = reference.data.to(policy.dtype)
    for module in model.modules():  # TRL may have turned dropout off before this adapter was there.
        dropouts = getattr(module, "lora_dropout", None)
        if isinstance(dropouts, nn.ModuleDict) and model.active_adapter in dropouts:
            dropouts[REFERENCE] = copy.deepcopy(dropouts[model.active_adapter])


def paired_parameters(model: Any) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
    """Each parameter of the reference adapter, after its counterpart in the policy's."""
    parameters = sharding.parameters(model)
    return {
        name: (parameters[f"{name}.".replace(f".{REFERENCE}.", f".{model.active_adapter}.")[:-1]], parameter)
        for name, parameter in parameters.items()
        if _belongs_to(name, REFERENCE)
    }


def idle_parameters(model: Any, parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """Those that have no effect on the policy: other adapters', and LoRA pairs whose B is zero."""
    if not is_peft(model):
        return set()
    others = model.peft_config.keys() - set(model.active_adapters)
    idle = {name for name in parameters if any(_belongs_to(name, adapter) for adapter in others)}
    for name, parameter in parameters.items():
        if ".lora_B." in name and name not in idle and not sharding.whole(parameter).any():
            idle |= {name, name.replace(".lora_B.", ".lora_A.")}
    return idle


def scalings(model: Any, idle: set[str]) -> list[float]:
    """The factor on each LoRA pair that has an effect."""
    return [
        module.scaling[adapter]
        for name, module in model.named_modules()
        if isinstance(module, BaseTunerLayer) and hasattr(module, "scaling")
        for adapter in module.active_adapters
        if adapter in module.scaling and f"{name}.lora_B.{adapter}.weight" not in idle
    ]


def _belongs_to(parameter_name: str, adapter: str) -> bool:
    return f".{adapter}." in f"{parameter_name}."
