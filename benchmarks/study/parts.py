"""A metric that also keeps what each of its values was made of."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from curri_plugins.base import files
from curri_plugins.base.seeds import digest

COLD = 0.1
"""The temperature of `cold_reward`, at which the samplers' paper evaluates."""


@dataclass(frozen=True)
class WithParts:
    start: str
    """The folder of the initial model."""

    def measure(self, model: Any, tokenizer: Any, prompts: list[str]) -> dict[str, Tensor]:
        """For each prompt: the `value`, the `reward`, the `kl` of a response, and any others."""
        raise NotImplementedError

    def __call__(self, model: Any, tokenizer: Any, prompts: list[str]) -> list[float]:
        parts = {name: each.tolist() for name, each in self.measure(model, tokenizer, prompts).items()}
        files.write_json(self._path(parts["value"]), parts)
        return parts["value"]

    def parts(self, values: list[float]) -> dict[str, list[float]]:
        """Of the measurement that gave `values`."""
        return files.read_json(self._path(values))

    def _path(self, values: list[float]) -> Path:
        return Path(self.start).with_name("measured") / f"{digest(values)}.json"
