"""Accesses parameters that FSDP2 or DeepSpeed ZeRO-3 may have sharded across processes.

All processes must call the functions that gather or assign weights together.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import deepspeed as hf_deepspeed

from curri_plugins.base import ranks


def is_fsdp(model: nn.Module) -> bool:
    return bool(_fsdp_units(model))


def is_sharded(model: nn.Module) -> bool:
    return is_fsdp(model) or any(map(_is_zero3, model.parameters()))


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the model's persistent parameters, by their names without the prefixes that wrappers add.

    The model is resharded first, because FSDP2 may expose gathered copies after a forward pass.
    """
    for unit in _fsdp_units(model):
        unit.reshard()
    return {
        name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", ""): parameter
        for name, parameter in model.named_parameters()
    }


def whole(parameter: Any) -> Tensor:
    """Return the full value of `parameter`, detached, gathering it if it is sharded."""
    if _is_dtensor(parameter):
        return parameter.detach().full_tensor()
    if _is_zero3(parameter):
        with _zero3_gathered([parameter]):
            return parameter.detach().clone()
    return parameter.detach()


@torch.no_grad()
def assign(parameter: Any, value: Tensor) -> None:
    """Set `parameter` from a full tensor, which every process must have."""
    if _is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        parameter.copy_(distribute_tensor(value.to(parameter.device), parameter.device_mesh, parameter.placements))
    elif _is_zero3(parameter):
        with _zero3_gathered([parameter], modifier_rank=0):
            parameter.copy_(value)
    else:
        parameter.copy_(value)


def local_part(parameter: Any) -> Tensor:
    """Return this process's storage for `parameter`, which can be read or written without communication."""
    if _is_dtensor(parameter):
        return parameter.detach().to_local()
    if _is_zero3(parameter):
        parameter.partition()  # Release any gathered copy, which would hide what is written to the shard.
        return parameter.ds_tensor.detach()
    return parameter.detach()


def own_values(parameter: Any) -> Tensor:
    """Return this process's values of `parameter`, flattened, without the padding that ZeRO-3 adds."""
    values = local_part(parameter).flatten()
    return values[: max(parameter.ds_numel - ranks.index() * len(values), 0)] if _is_zero3(parameter) else values


def whole_size(model: nn.Module) -> int:
    """Return the size of the unsharded parameters, in bytes."""
    return sum(getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size() for tensor in model.parameters())


@contextmanager
def gathered(models: Sequence[nn.Module]) -> Iterator[None]:
    """Gather each model on every process, so that forward passes need no communication."""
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
    """Make `from_pretrained` load a full model. Under ZeRO-3 or FSDP, it otherwise gives each process only a part."""
    config_ref = hf_deepspeed._hf_deepspeed_config_weak_ref
    config = config_ref() if config_ref else None
    efficient_loading = os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    hf_deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        if config is not None:
            hf_deepspeed.set_hf_deepspeed_config(config)
        if efficient_loading is not None:
            os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = efficient_loading


def reset_prefetch_trace(optimizer: Any) -> None:
    """Reset ZeRO-3's trace of forward passes, from which it decides what to prefetch.

    A trace of our passes would make it fetch the head under TRL's fused loss.
    """
    offload = getattr(getattr(optimizer, "optimizer", optimizer), "parameter_offload", None)
    if offload is not None:
        offload.partition_all_parameters()
        coordinator = offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()


def _is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def _is_zero3(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def _fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "reshard")]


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
    """Remove the forward hooks with which `package` gathers and releases weights, and restore them in order on exit."""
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
