"""Hybrid models, in which a convolution or a recurrence takes the place of attention in some layers."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_MIXING = {"linear_attention", "conv"}


def is_hybrid(model: Any) -> bool:
    return getattr(model, "_is_stateful", False) or bool(set(_layer_types(model)) - _ATTENTION)


def find(model: Any) -> dict[nn.Module, nn.Module]:
    """Each such layer, with the one module in it that looks at earlier tokens. Empty unless all are found."""
    if not _MIXING.intersection(kinds := _layer_types(model)):
        return {}
    layers = [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]
    if set(kinds) - _ATTENTION - _MIXING or len(layers) != len(kinds):
        return {}
    found = {}
    for kind, layer in zip(kinds, layers, strict=True):
        mixers = [part for part in layer.children() if any(isinstance(each, nn.Conv1d) for each in part.modules())]
        if len(mixers) != (kind in _MIXING):
            return {}
        if mixers:
            found[layer] = mixers[0]
    return found


def _layer_types(model: Any) -> list[str]:
    return getattr(model.config.get_text_config(), "layer_types", None) or []
