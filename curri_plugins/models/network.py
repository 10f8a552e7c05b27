"""Wraps a causal language model for the forward passes that we run ourselves."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch

from curri_plugins.base.errors import CurriError
from curri_plugins.models.attention.route import Route, routed, text_config, without_cudnn
from curri_plugins.models.weights import adapters, workarounds


class Diverged(CurriError):
    """The model produced NaN logits."""

    def __init__(self, message: str = "The model's logits are NaN. If training diverged, lower the learning rate."):
        super().__init__(message)


class Network:
    """A causal language model, or one view of it, such as a PEFT model with its adapter disabled.

    `select` returns a context manager that activates the view. It is entered around each forward pass.
    """

    def __init__(self, module: Any, select: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        if adapters.is_peft(module) and module.active_peft_config.is_prompt_learning:
            raise CurriError("Sampling does not support prompt-learning adapters. Use LoRA or full fine-tuning.")
        self.module = module
        self.base = module.get_base_model() if adapters.is_peft(module) else module
        self.select = select
        self.is_reference_adapter = False
        # Called before each forward pass. It is set only while all processes must run each pass together.
        self.wait_for_turn: Callable[[], None] | None = None
        # Whether the model gives correct results on a `Route`. None until it has been tested.
        self.can_be_routed: bool | None = None
        # Whether the forward pass calls every LoRA layer. None until it has been tested.
        self.calls_lora_layers: bool | None = None
        self._forward_parameters = inspect.signature(type(self.base).forward).parameters

    @classmethod
    def reference_of(cls, policy: Any) -> Self:
        """Return the view of a PEFT model that serves as its own reference model."""
        network = cls(policy, adapters.as_reference(policy))
        network.is_reference_adapter = True
        return network

    @property
    def is_in_lockstep(self) -> bool:
        return self.wait_for_turn is not None

    @property
    def device(self) -> torch.device:
        return self.base.get_input_embeddings().weight.device

    @property
    def vocabulary_size(self) -> int:
        return text_config(self.base).vocab_size

    @property
    def context_length(self) -> int | None:
        return getattr(text_config(self.base), "max_position_embeddings", None)

    def takes(self, argument: str) -> bool:
        """Return whether the model's `forward` has a parameter of this name."""
        return argument in self._forward_parameters

    def __call__(self, route: Route | None = None, **inputs: Any) -> Any:
        if self.wait_for_turn:
            self.wait_for_turn()
        return self.forward(route, **inputs)

    def forward(self, route: Route | None = None, **inputs: Any) -> Any:
        """Run a forward pass without waiting for other processes. With a `route`, attention is sent to it."""
        if hasattr(text_config(self.base), "output_router_logits"):
            inputs["output_router_logits"] = False
        with self.select(), routed(self.base, route) if route else nullcontext():
            return self.module(**inputs)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn off gradients, dropout and checkpointing, and restore the mode of every submodule on exit."""
        modes = {module: module.training for module in self.module.modules()}
        trainable = {parameter: parameter.requires_grad for parameter in self.module.parameters()}
        self.module.eval()
        workarounds.keep_trainable(self.module)
        try:
            with torch.no_grad(), without_cudnn(self.device):
                yield
        finally:
            for module, training in modes.items():
                module.training = training
            for parameter, requires_grad in trainable.items():  # Switching adapters rewrites these.
                parameter.requires_grad = requires_grad


def host_index(positions: torch.Tensor) -> np.ndarray:
    """Convert `positions` to an index for `logits_to_keep` that works on any device.

    Under `device_map`, Accelerate moves every tensor argument to the first GPU, while the hidden states to be indexed
    are on the last. A NumPy array is not moved.
    """
    return positions.cpu().numpy()
