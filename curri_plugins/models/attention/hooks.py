"""Packing a padded batch on its way into a model, and unpacking what comes out, so that the caller sees no change."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from curri_plugins.models.attention import route
from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import rope_switch

_IGNORED = -100
_MAX_COMPILATIONS = 64
_LAYOUT = "curri_layout"
"""The argument that takes the packed layout to the layers of a hybrid model."""
_UNDERSTOOD = {"input_ids", "attention_mask", "use_cache", "labels", "fused_lm_head", "output_router_logits"}


class Packer:
    """For one causal language model. `outer` is what gets called: the model itself, or its PEFT wrapper."""

    def __init__(self, outer: nn.Module, model: Any, is_compiled: bool = False) -> None:
        self.outer, self.model, self._is_compiled = outer, model, is_compiled
        self.mixers = route.find(model)
        self.passed_over: str | None = None
        """Why the latest call could not be packed, if it could not."""
        self.latest: Tensor | None = None
        """(batch, length): each position's index in the row that the latest call was packed into."""
        self.was_routed = False
        """Whether the attention of that call came to us."""
        self._call: _Call | None = None
        self._hooks: ExitStack | None = None

    @contextmanager
    def packing(self, wanted_logits: Tensor | None) -> Iterator[None]:
        """Pack every call of the model. Logits are left at 0 where `wanted_logits`, (batch, length), is false."""
        if self._hooks is None:
            self._install()
        self._call = _Call(self, wanted_logits)
        # The graph breaks at attention, so the wrappers that all layers share in transformers are each compiled often.
        patience = (
            torch._dynamo.config.patch(cache_size_limit=_MAX_COMPILATIONS) if self._is_compiled else nullcontext()
        )
        try:
            with patience:
                yield
        finally:
            self._call = None

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    def _install(self) -> None:
        """The hooks stay, since gradient checkpointing runs each layer again, long after the forward pass."""
        self._hooks = hooks = ExitStack()
        if self._is_compiled:  # Compiled code notices no hook that comes or goes.
            torch.compiler.reset()
            hooks.callback(torch.compiler.reset)

        def surround(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
            if self._is_compiled:
                before, after = torch.compiler.disable(before), torch.compiler.disable(after)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))

        def in_call(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: method(self._call, *args) if self._call else None

        surround(self.outer, in_call(_Call.enter_model), in_call(_Call.leave_model))
        surround(self.model.base_model, in_call(_Call.enter_backbone), in_call(_Call.leave_backbone))
        surround(self.model.get_output_embeddings(), in_call(_Call.enter_head), in_call(_Call.leave_head))
        config, previous = route.text_config(self.model), list[str | None]()
        for layer in self.model.modules():
            # Attention modules are among these: they look up their function in the configuration.
            if hasattr(layer, "config") and not isinstance(layer, PreTrainedModel):
                surround(layer, *(functools.partial(hook, config, previous) for hook in (_enter_layer, _leave_layer)))
        for layer, mixer in self.mixers.items():
            unpacking = _Unpacking()
            surround(layer, _hand_layout_to_mixer, lambda *_: None)
            surround(mixer, unpacking.enter, unpacking.leave)


def _hand_layout_to_mixer(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """In place of the mask, which is the one argument that reaches it, also when the layer is run again."""
    renamed = {"attention_mask": kwargs[_LAYOUT]} if _LAYOUT in kwargs else {}
    return args, {name: value for name, value in kwargs.items() if name != _LAYOUT} | renamed


class _Unpacking:
    """A convolution or a recurrence gets whole sequences. All else in its layer stays packed."""

    _packed: Packed | None = None

    def enter(self, mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        self._packed = mask if isinstance(mask := kwargs.get("attention_mask"), Packed) else None
        if self._packed is None:
            return None
        kwargs = kwargs | {"attention_mask": None}  # No token sees the padding after it.
        if args:
            return (self._packed.to_batch(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._packed.to_batch(kwargs["hidden_states"])}

    def leave(self, mixer: nn.Module, args: Any, output: Tensor | None) -> Tensor | None:
        return None if self._packed is None or output is None else self._packed.from_batch(output)


def _enter_layer(config: Any, previous: list[str | None], layer: nn.Module, args: Any, kwargs: Any) -> None:
    is_routed = any(isinstance(value, route.MaskRule) for value in (*args, *kwargs.values()))
    previous.append(route.switch(config) if is_routed else None)


def _leave_layer(config: Any, previous: list[str | None], layer: nn.Module, args: Any, output: Any) -> None:
    if previous and (implementation := previous.pop()) is not None:
        route.restore(config, implementation)


class _Call:
    def __init__(self, packer: Packer, wanted_logits: Tensor | None) -> None:
        self.packer, self.wanted_logits = packer, wanted_logits
        self.packed: Packed | None = None
        self.indices = torch.empty(0)
        """(batch, length): each position's index in the packed row."""
        self.labelled: Tensor | None = None
        """(batch, length − 1): the positions whose next token TRL's fused head is to score."""
        self.routing = ExitStack()

    def enter_model(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        self.packed = self.labelled = None
        self.packer.latest = None
        if (reason := _why_not(args, kwargs)) is None:
            ids, mask = torch.stack([kwargs["input_ids"], kwargs["attention_mask"]]).cpu().numpy()
            reason = _why_not_these(mask != 0, self.packer.model)
        if reason is not None:
            self.packer.passed_over = reason
            return None
        tokens = kwargs["input_ids"]
        self.packed = Packed([row[real != 0] for row, real in zip(ids, mask, strict=True)], tokens.device)
        self.packer.latest = self.indices = pad(
            self.packed.indices, (0, tokens.shape[1] - self.packed.indices.shape[1])
        )
        if not kwargs.get("fused_lm_head") or not (labelled := kwargs["labels"][:, 1:] != _IGNORED).any():
            return None
        # The head is shown one sequence that holds the labelled positions alone. It shifts by one, hence the extra.
        self.labelled = labelled
        return args, {**kwargs, "labels": pad(kwargs["labels"][:, 1:][labelled], (1, 0), value=_IGNORED)[None]}

    def enter_backbone(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if self.packed is None:
            return None
        self.routing.enter_context(route.routed(self.packer.model, self.packed))
        return (), kwargs | self.packed.model_inputs() | ({_LAYOUT: self.packed} if self.packer.mixers else {})

    def leave_backbone(self, module: nn.Module, args: Any, outputs: Any) -> None:
        self.routing.close()
        if self.packed is None or outputs is None:
            return
        self.packer.was_routed = self.packed.was_used
        indices = self.indices if self.labelled is None else pad(self.indices[:, :-1][self.labelled], (0, 1))[None]
        outputs.last_hidden_state = _take(outputs.last_hidden_state[0], indices)
        # The load-balancing loss counts a shared prompt once for each sequence, so it is given the padded layout.
        if routers := getattr(outputs, "router_logits", None):
            outputs.router_logits = tuple(_take(logits, self.indices.flatten()) for logits in routers)

    def enter_head(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        return ((args[0][self._wanted_on(args[0])],), kwargs) if self._skips_logits else None

    def leave_head(self, module: nn.Module, args: Any, logits: Tensor | None) -> Tensor | None:
        return _spread(logits, self.wanted_logits) if self._skips_logits and logits is not None else None

    def leave_model(self, module: nn.Module, args: Any, outputs: Any) -> None:
        if self.labelled is not None and outputs is not None:
            for name, value in list(outputs.items()):
                if isinstance(value, Tensor) and value.dim() >= 2:
                    outputs[name] = _spread(value[0], self.labelled)
        self.packed = self.labelled = None

    def _wanted_on(self, states: Tensor) -> Tensor:
        """Under `device_map`, the head may be on another device than the batch."""
        assert self.wanted_logits is not None
        return self.wanted_logits.to(states.device)

    @property
    def _skips_logits(self) -> bool:
        return (
            self.packed is not None
            and self.wanted_logits is not None
            and self.wanted_logits.shape == self.indices.shape
        )


def _why_not(args: Any, kwargs: dict[str, Any]) -> str | None:
    if args or not {"input_ids", "attention_mask"} <= kwargs.keys():
        return "the model is not called with input_ids= and attention_mask="
    if others := sorted(name for name in kwargs.keys() - _UNDERSTOOD if kwargs[name] is not None):
        return f"the model is also given {', '.join(others)}"
    return None if kwargs["attention_mask"].shape == kwargs["input_ids"].shape else "the mask has another shape"


def _why_not_these(mask: np.ndarray, model: Any) -> str | None:
    if (mask[:, 1:] > mask[:, :-1]).any() or not mask[:, 0].all():
        return "the batch is not padded on the right"
    if (switch := rope_switch(model)) and mask.shape[1] > switch >= mask.sum(1).max():
        return "padding alone takes the batch past LongRoPE's original context"
    return None


def _take(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices.flatten().to(rows.device)).unflatten(0, indices.shape)


def _spread(values: Tensor, where: Any) -> Tensor:
    """(count, ...) to (*where.shape, ...), with zeros where `where` is false."""
    return values.new_zeros(*where.shape, *values.shape[1:]).index_put_((where.to(values.device),), values)
