"""FSDP2 and DeepSpeed ZeRO-3 keep a slice of each parameter on each rank. All ranks must make these calls together."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import deepspeed as hf_deepspeed

from curri_plugins.base import ranks


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def _fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "reshard")]


def is_fsdp(model: nn.Module) -> bool:
    return bool(_fsdp_units(model))


def is_sharded(model: nn.Module) -> bool:
    return is_fsdp(model) or any(map(_is_zero3, model.parameters()))


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that last, by name. After a forward pass, FSDP2 may show gathered copies in their place."""
    for unit in _fsdp_units(model):
        unit.reshard()
    wrappers = ("_orig_mod.", "_checkpoint_wrapped_module.")
    return {
        name.replace(wrappers[0], "").replace(wrappers[1], ""): parameter
        for name, parameter in model.named_parameters()
    }


def whole(parameter: Any) -> Tensor:
    if _is_dtensor(parameter):
        return parameter.detach().full_tensor()
    if _is_zero3(parameter):
        with _zero3_gathered([parameter]):
            return parameter.detach().clone()
    return parameter.detach()


@torch.no_grad()
def assign(parameter: Any, value: Tensor) -> None:
    """Set `parameter` from a whole tensor, which every rank has."""
    if _is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        parameter.copy_(distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements))
    elif _is_zero3(parameter):
        with _zero3_gathered([parameter], modifier_rank=0):
            parameter.copy_(value)
    else:
        parameter.copy_(value)


def local_part(parameter: Any) -> Tensor:
    """This rank's own storage for `parameter`, to read or overwrite without a word to the other ranks."""
    if _is_dtensor(parameter):
        return parameter.detach().to_local()
    if _is_zero3(parameter):
        parameter.partition()  # Lets go of a gathered copy, which would hide what is written to the slice.
        return parameter.ds_tensor.detach()
    return parameter.detach()


def own_values(parameter: Any) -> Tensor:
    """This rank's values of `parameter`, flat, without the padding that ZeRO-3 gives the last slices."""
    values = local_part(parameter).flatten()
    return values[: max(parameter.ds_numel - ranks.index() * len(values), 0)] if _is_zero3(parameter) else values


def whole_size(model: nn.Module) -> int:
    """In bytes."""
    return sum(getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size() for tensor in model.parameters())


@contextmanager
def gathered(models: Sequence[nn.Module]) -> Iterator[None]:
    """Hold the whole of each model on every rank, so that a forward pass needs no other rank."""
    with ExitStack() as stack:
        for model in dict.fromkeys(models):
            if units := _fsdp_units(model):
                stack.enter_context(_fsdp_gathered(model, units))
            elif sharded := [parameter for parameter in model.parameters() if _is_zero3(parameter)]:
                stack.enter_context(_zero3_gathered(sharded))
                stack.enter_context(_without_hooks_of("deepspeed", model))
        yield


@contextmanager
def loading_whole() -> Iterator[None]:
    """Once a launch is set up for ZeRO-3 or FSDP, `from_pretrained` gives a rank only a part of any model."""
    reference = hf_deepspeed._hf_deepspeed_config_weak_ref
    config, frugal = reference and reference(), os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    hf_deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            hf_deepspeed.set_hf_deepspeed_config(config)
        if frugal is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = frugal


def forget_passes(optimizer: Any) -> None:
    """ZeRO-3 prefetches by the order of its last passes. Ours would have it fetch the head under TRL's fused loss."""
    offload = getattr(getattr(optimizer, "optimizer", optimizer), "parameter_offload", None)
    if offload is not None:
        offload.partition_all_parameters()
        if not (coordinator := offload.get_param_coordinator()).is_invalid_trace():
            coordinator._invalidate_trace()


def _zero3_gathered(sharded: list[nn.Parameter], modifier_rank: int | None = None) -> Any:
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=modifier_rank)


@contextmanager
def _fsdp_gathered(model: nn.Module, units: list[Any]) -> Iterator[None]:
    for unit in units:
        unit.unshard()
    try:
        with _without_hooks_of("torch.distributed.fsdp", model):
            yield
    finally:
        for unit in units:
            unit.reshard()


@contextmanager
def _without_hooks_of(package: str, model: nn.Module) -> Iterator[None]:
    """Set aside the forward hooks by which `package` would gather and release weights, and put them back in order."""
    tables = [table for module in model.modules() for table in (module._forward_pre_hooks, module._forward_hooks)]
    saved = [(table, dict(table)) for table in tables if table]
    for table, hooks in saved:
        for key, hook in hooks.items():
            if (getattr(hook, "__module__", None) or "").startswith(package):
                del table[key]
    try:
        yield
    finally:
        for table, hooks in saved:
            table.clear()
            table.update(hooks)
