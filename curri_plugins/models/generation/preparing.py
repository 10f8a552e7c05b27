"""Does once what a model would otherwise repeat for every token: casting weights and switching LoRA adapters."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curri_plugins.models.generation import budget
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, sharding

# The number of elements from which a weight is reordered for oneDNN.
_MIN_ELEMENTS_TO_REORDER = 2**16


class LoraRows:
    """Runs a LoRA policy and its reference in one pass of the base model, each on its own rows of the batch."""

    def __init__(self, model: Any) -> None:
        self._names = model.active_adapter, adapters.REFERENCE
        self._row_slices: Sequence[slice | None] = (slice(None), None)

    @contextmanager
    def reference_from(self, row: int) -> Iterator[None]:
        """Use the policy's adapter for the rows before `row`, and the reference for the rest."""
        policy_rows = slice(row) if row else None
        self._row_slices = policy_rows, slice(row, None)
        try:
            yield
        finally:
            self._row_slices = slice(None), None

    def forward(self, layer: Any, inputs: Tensor) -> Tensor:
        outputs = layer.base_layer(inputs)
        for name, part in zip(self._names, self._row_slices, strict=True):
            if part is not None and name in layer.lora_A:
                down = layer.lora_A[name]
                up = layer.lora_B[name]
                outputs[part].add_(up(down(inputs[part].to(down.weight.dtype))), alpha=layer.scaling[name])
        return outputs


@contextmanager
def prepared(networks: Sequence[Network], copies_weights: bool, is_long: bool) -> Iterator[LoraRows | None]:
    """Speed up a series of forward passes that need no gradients and between which no weight changes.

    Args:
        networks: The policy, followed by the reference model if there is one.
        copies_weights: Whether cast or reordered copies of the weights may be kept.
        is_long: Whether there will be enough passes to pay for reordering the weights.

    Yields:
        A `LoraRows` if both networks can run in a single pass, and otherwise None.
    """
    if any(network.is_in_lockstep for network in networks):  # Each pass gathers and frees the weights.
        yield None
        return
    models = dict.fromkeys(network.module for network in networks)
    reference = networks[-1]
    size = sum(map(sharding.whole_size, models))
    device = networks[0].device
    reorders = is_long and 4 * size < psutil.virtual_memory().total
    # The cast copies take half of `size`.
    copies_weights &= device.type == "cpu" or size < 0.8 * budget.free_memory(device)
    linears = (layer for model in models for layer in model.modules() if type(layer) in (nn.Linear, Conv1D))
    # A layer with a `forward` of its own may be offloaded.
    forwards: dict[nn.Module, Callable[..., Tensor]] = {
        layer: _CachedLinear(layer, reorders) for layer in linears if copies_weights and "forward" not in vars(layer)
    }
    rows = None
    with ExitStack() as stack:
        layers = adapters.plain_lora_layers(reference.module) if reference.is_reference_adapter else []
        if layers and _calls_all_layers(reference, layers):
            rows = LoraRows(reference.module)
            forwards |= {layer: functools.partial(rows.forward, layer) for layer in layers}
            stack.callback(setattr, reference, "select", reference.select)
            reference.select = functools.partial(rows.reference_from, 0)
        stack.enter_context(_replaced_forwards(forwards))
        yield rows


def _calls_all_layers(network: Network, layers: Sequence[nn.Module]) -> bool:
    """Return whether a pass calls all `layers`. Fused kernels (Unsloth's, Axolotl's) only read their weights."""
    if network.calls_lora_layers is None:
        called = set[nn.Module]()
        tokens = torch.ones(1, 1, dtype=torch.long, device=network.device)
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
            network.module(input_ids=tokens, attention_mask=tokens, use_cache=False)
        network.calls_lora_layers = len(called) == len(layers)
    return network.calls_lora_layers


class _CachedLinear:
    """The `forward` of a linear layer, with its weight prepared only once.

    Without this, autocast casts the weight again in every pass, and on a CPU oneDNN reorders it again.
    """

    def __init__(self, layer: Any, may_reorder: bool) -> None:
        self._layer = layer
        self._may_reorder = may_reorder
        # Keyed by the addresses of the weights, because a `Snapshot` swaps other weights into the same layer.
        self._products: dict[tuple[int, ...], Callable[[Tensor], Tensor]] = {}

    def __call__(self, inputs: Tensor) -> Tensor:
        weight = self._layer.weight
        bias = self._layer.bias
        if type(weight) is not nn.Parameter:  # A quantized weight, or another special kind.
            return type(self._layer).forward(self._layer, inputs)
        address = (weight.data_ptr(), 0 if bias is None else bias.data_ptr())
        if address not in self._products:
            self._products[address] = self._prepare(weight.detach(), bias)
        return self._products[address](inputs)

    def _prepare(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        device = weight.device.type
        is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else weight.dtype
        weight = (weight.T if isinstance(self._layer, Conv1D) else weight).to(dtype)
        bias = None if bias is None else bias.detach().to(dtype)
        if not (self._may_reorder and _gains_by_reordering(weight)):
            return functools.partial(nn.functional.linear, weight=weight, bias=bias)
        # This is what `torch.compile` does with a frozen weight.
        weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(dtype), weight, bias, "none", [], "")


def _gains_by_reordering(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.numel() >= _MIN_ELEMENTS_TO_REORDER and torch.backends.mkldnn.is_available()):
        return False
    is_supported = weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and (is_supported or weight.dtype == torch.float32)


@contextmanager
def _replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]
