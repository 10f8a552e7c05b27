"""A LoRA adapter that lives outside the model, which PEFT's cannot: the model may be wrapped, sharded or in use."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from curri_plugins.base.errors import CurriError


class SideAdapter:
    """Adds scale · x A B to the output of each linear layer but the head. B starts at 0."""

    def __init__(self, model: Any, rank: int, scale: float, seed: int) -> None:
        head = model.get_output_embeddings()
        self._layers = [
            layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and not ("lora_" in name or "modules_to_save" in name)
            if not any(layer is part for part in head.modules())
        ]
        if not self._layers:
            raise CurriError(f"{type(model).__name__} has no linear layer to put an adapter on.")
        generator, matrices = torch.Generator().manual_seed(seed), list[Tensor]()
        for layer in self._layers:
            inputs, outputs = (
                (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
            )
            matrices += [
                (2 * torch.rand(inputs, rank, generator=generator) - 1) / inputs**0.5,
                torch.zeros(rank, outputs),
            ]
        self._shapes, self._scale = [matrix.shape for matrix in matrices], scale
        device = model.get_input_embeddings().weight.device
        self.weights = nn.Parameter(torch.cat([matrix.flatten() for matrix in matrices]).to(device))
        """All of them, in one vector."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass."""
        parts = self.weights.split([shape.numel() for shape in self._shapes])
        matrices = iter(part.view(shape) for part, shape in zip(parts, self._shapes, strict=True))
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = functools.partial(_add, next(matrices), self._scale * next(matrices))
                hooks.enter_context(layer.register_forward_hook(hook))
            yield


def _add(down: Tensor, up: Tensor, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    inputs = args[0]
    return output + (inputs @ down.to(inputs) @ up.to(inputs)).to(output.dtype)
