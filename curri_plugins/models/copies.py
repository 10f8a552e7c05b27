"""Makes a deep copy of a model that TRL has patched run its own weights.

TRL's fused head replaces `forward` with a closure over the model's first `forward`. `copy.deepcopy` does not copy a
closure, so every pass of the copy that does not use that head, such as sampling, would run the original model.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from curri_plugins.models.weights import adapters

# Set on the repaired function. `functools.wraps` passes it on to any later wrapper, such as Accelerate's autocast.
_IS_REPAIRED = "_curri_uses_own_weights"


def use_own_weights(model: Any) -> None:
    """Repair `model` if it is such a copy. Any other model is left alone."""
    model = model.get_base_model() if adapters.is_peft(model) else model
    patched = vars(model).get("forward")
    if not isinstance(patched, MethodType) or getattr(patched, _IS_REPAIRED, False):
        return
    fused = patched.__func__
    first = _first_forward(inspect.unwrap(fused, stop=lambda function: _first_forward(function) is not None))
    if first is None or first.__self__ is model:
        return
    plain = first.__func__

    @functools.wraps(fused)
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        return fused(self, *args, fused_lm_head=True, **kwargs) if fused_lm_head else plain(self, *args, **kwargs)

    setattr(forward, _IS_REPAIRED, True)
    model.forward = MethodType(forward, model)


def _first_forward(function: Callable[..., Any]) -> MethodType | None:
    """Return the method that `function` falls back to, if `function` is the forward of TRL's fused head."""
    if not (inspect.isfunction(function) and function.__code__.co_name == "_fused_forward"):
        return None
    first = inspect.getclosurevars(function).nonlocals.get("original_forward")
    return first if isinstance(first, MethodType) else None
