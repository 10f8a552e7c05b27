"""Keeps a copy of a model's trainable weights, so that the model can be run as it was earlier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import sharding


class Snapshot:
    """A copy of the trainable weights, kept in host memory. The model must not be sharded."""

    def __init__(self, model: Any) -> None:
        self._parameters = {
            name: parameter for name, parameter in sharding.parameters(model).items() if parameter.requires_grad
        }
        self._weights = {name: parameter.detach().to("cpu", copy=True) for name, parameter in self._parameters.items()}
        self._inactive: dict[str, Tensor] = {}

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """Hold a copy of the snapshot on the device, in the memory that the gradients have just freed."""
        self._inactive = {
            name: self._weights[name].to(parameter.device) for name, parameter in self._parameters.items()
        }
        try:
            yield
        finally:
            self._inactive = {}

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Swap the snapshot into the model. This must be used inside `on_device`.

        Only pointers change, so it is cheap enough to enter for every token.
        """
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def save(self, path: Path) -> None:
        with files.replacing(path) as scratch:
            tensors = {name: tensor.contiguous() for name, tensor in self._weights.items()}
            save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})

    def load(self, path: Path) -> None:
        stored = load_file(path)
        stored_shapes = {name: tensor.shape for name, tensor in stored.items()}
        if stored_shapes != {name: tensor.shape for name, tensor in self._weights.items()}:
            raise CurriError(f"{path} holds the weights of another model or adapter. Resume with the same one.")
        self._weights = {name: tensor.to(self._weights[name].dtype) for name, tensor in stored.items()}

    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data, self._inactive[name] = self._inactive[name], parameter.data
