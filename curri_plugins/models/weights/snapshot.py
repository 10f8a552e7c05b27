"""A copy of a model's trainable weights, with which the model can compute as it once did."""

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
    """It is kept in host memory. The model must not be sharded."""

    def __init__(self, model: Any) -> None:
        self._parameters = {name: each for name, each in sharding.parameters(model).items() if each.requires_grad}
        self._weights = {name: each.detach().to("cpu", copy=True) for name, each in self._parameters.items()}
        self._hidden: dict[str, Tensor] = {}

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """It takes the memory that the gradients have just freed."""
        self._hidden = {name: self._weights[name].to(each.device) for name, each in self._parameters.items()}
        try:
            yield
        finally:
            self._hidden = {}

    @contextmanager
    def selected(self) -> Iterator[None]:
        """Within `on_device`. Only pointers change, so it can be entered for every token."""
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
        if {name: each.shape for name, each in stored.items()} != {n: w.shape for n, w in self._weights.items()}:
            raise CurriError(f"{path} holds the weights of another model or adapter. Resume with the same one.")
        self._weights = {name: tensor.to(self._weights[name].dtype) for name, tensor in stored.items()}

    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data, self._hidden[name] = self._hidden[name], parameter.data
