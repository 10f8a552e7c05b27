"""Where a token's position depends on more than its own sequence, and checking that a route has kept positions."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from curri_plugins.models.attention.route import text_config


def rope_switch(model: Any) -> int | None:
    """The length past which LongRoPE takes its other frequencies, for a whole batch if one row is longer."""
    config = text_config(model)
    parameters = getattr(config, "rope_parameters", None) or {}
    for rope in (parameters, *(value for value in parameters.values() if isinstance(value, dict))):
        if rope.get("rope_type") == "longrope":
            return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return None


def split_at(switch: int | None, lengths: Mapping[int, int]) -> list[list[int]]:
    """The rows that may share a batch, each longest first."""
    longest_first = sorted(lengths, key=lambda row: -lengths[row])
    long = sum(switch is not None and length > switch for length in lengths.values())
    return [rows for rows in (longest_first[:long], longest_first[long:]) if rows]


@contextmanager
def first_attention_inputs(model: nn.Module) -> Iterator[list[list[Tensor]]]:
    """For each forward pass, what the first attention layer is given for each token: its state and its position.

    Those depend on nothing but the token and its position. So unlike the logits, they can be compared closely even in
    16 bits, where a wrong position may move the logits by less than rounding does.
    """
    passes: list[list[Tensor]] = []

    def see(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        states: Any = kwargs.get("hidden_states", args[0] if args else None)
        rotation = kwargs.get("position_embeddings", kwargs.get("position_ids"))
        found = [states, *(rotation if isinstance(rotation, tuple) else [rotation])]
        passes.append(
            [
                value.detach().expand(len(states), *value.shape[1:])
                for value in found
                if isinstance(value, Tensor)
                and value.dim() in (2, 3)
                and value.shape[1] == states.shape[1]
                and len(value) in (1, len(states))
            ]
        )

    layers = (
        m for m in model.modules() if type(m).__name__.endswith("Attention") and getattr(m, "layer_idx", None) == 0
    )
    with ExitStack() as stack:
        if layer := next(layers, None):
            stack.enter_context(layer.register_forward_pre_hook(see, with_kwargs=True))
        yield passes


def are_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Within a few roundings of bfloat16."""
    return len(found) == len(expected) and all(
        a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=2**-6 * a.is_floating_point(), atol=2**-7)
        for a, b in zip(found, expected, strict=True)
    )
