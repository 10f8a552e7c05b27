"""Forward hooks that pack a padded batch as it enters a model and unpack the outputs, invisibly to the caller."""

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

_IGNORE_INDEX = -100
# Dynamo's limit on compilations of one function. The graph breaks at attention, so the wrappers that all layers share
# in transformers are each compiled many times.
_MAX_COMPILATIONS = 64
# The keyword argument that carries the packed layout to the layers of a hybrid model.
_LAYOUT_ARGUMENT = "curri_layout"
_SUPPORTED_ARGUMENTS = {
    *("input_ids", "attention_mask", "use_cache", "output_router_logits", "logits_to_keep"),
    *("labels", "fused_lm_head", "support_ids"),  # Those of TRL's fused head.
}


class Packer:
    """Packs the batches of a causal language model.

    Args:
        outer: The module that gets called: `model`, or its PEFT wrapper.
        model: The model.
        is_compiled: Whether it runs under `torch.compile`.
        pads_left: Whether to pack batches with left padding. Packed positions start at 0, so the caller must check
            that the model depends only on relative positions.
    """

    def __init__(self, outer: nn.Module, model: Any, is_compiled: bool = False, pads_left: bool = False) -> None:
        self.pads_left = pads_left
        # The tokens of padding and of repeated prefixes that have been left out so far.
        self.saved_tokens = 0
        self.outer = outer
        self.model = model
        self._is_compiled = is_compiled
        self.mixers = route.find_mixers(model)
        # The reason why the latest call that was left unpacked could not be packed.
        self.passed_over: str | None = None
        # The index of each position in the packed row of the latest call: (batch, length).
        self.latest: Tensor | None = None
        # Whether the attention of the latest packed call went through our route.
        self.was_routed = False
        self._call: _PackedCall | None = None
        self._hooks: ExitStack | None = None

    @contextmanager
    def packing(self, wanted_logits: Tensor | None) -> Iterator[None]:
        """Pack every call of the model. Logits are left at 0 where `wanted_logits`, (batch, length), is false."""
        if self._hooks is None:
            self._install()
        self._call = _PackedCall(self, wanted_logits)
        compile_limit = (
            torch._dynamo.config.patch(cache_size_limit=_MAX_COMPILATIONS) if self._is_compiled else nullcontext()
        )
        try:
            with compile_limit:
                yield
        finally:
            self._call = None

    def close(self) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    def _install(self) -> None:
        """Register the hooks. They stay until `close`, because gradient checkpointing runs each layer again later."""
        self._hooks = hooks = ExitStack()
        if self._is_compiled:  # Compiled code does not notice when hooks are added or removed.
            torch.compiler.reset()
            hooks.callback(torch.compiler.reset)

        def surround(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
            if self._is_compiled:
                before = torch.compiler.disable(before)
                after = torch.compiler.disable(after)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(after, always_call=True))

        def in_call(method: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args: method(self._call, *args) if self._call else None

        surround(self.outer, in_call(_PackedCall.enter_model), in_call(_PackedCall.leave_model))
        surround(self.model.base_model, in_call(_PackedCall.enter_backbone), in_call(_PackedCall.leave_backbone))
        surround(self.model.get_output_embeddings(), in_call(_PackedCall.enter_head), in_call(_PackedCall.leave_head))
        config = route.text_config(self.model)
        previous = list[str | None]()
        for layer in self.model.modules():
            # This includes the attention modules, which look up their attention function in the config.
            if hasattr(layer, "config") and not isinstance(layer, PreTrainedModel):
                surround(layer, *(functools.partial(hook, config, previous) for hook in (_enter_layer, _leave_layer)))
        for layer, mixer in self.mixers.items():
            unpacking = _MixerHooks()
            surround(layer, _pass_layout_to_mixer, lambda *_: None)
            surround(mixer, unpacking.enter, unpacking.leave)


class _PackedCall:
    """The state and the hooks of the model's calls within one `Packer.packing` block."""

    def __init__(self, packer: Packer, wanted_logits: Tensor | None) -> None:
        self.packer = packer
        self.wanted_logits = wanted_logits
        self.packed: Packed | None = None
        # The index of each position in the packed row: (batch, length).
        self.indices = torch.empty(0)
        # The positions whose next token TRL's fused head must score: (batch, length − 1).
        self.labelled: Tensor | None = None
        self.routing = ExitStack()

    def enter_model(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        self.packed = self.labelled = None
        self.packer.latest = None
        reason = _obstacle_in_arguments(args, kwargs)
        if reason is None:
            ids, mask = torch.stack([kwargs["input_ids"], kwargs["attention_mask"]]).cpu().numpy()
            reason = _obstacle_in_mask(mask != 0, self.packer.model, self.packer.pads_left)
        if reason is not None:
            self.packer.passed_over = reason
            return None
        tokens = kwargs["input_ids"]
        self.packed = Packed([row[real != 0] for row, real in zip(ids, mask, strict=True)], tokens.device)
        self.indices = pad(self.packed.indices, (0, tokens.shape[1] - self.packed.indices.shape[1]))
        if (padding := mask.argmax(1)).any():  # Shift each row's indices past its left padding.
            columns = (np.arange(mask.shape[1]) - padding[:, None]).clip(0)
            self.indices = self.indices.gather(1, torch.as_tensor(columns, device=tokens.device))
        self.packer.latest = self.indices
        self.packer.saved_tokens += mask.size - self.packed.input_ids.numel()
        if not kwargs.get("fused_lm_head"):
            return None
        labelled = kwargs["labels"][:, 1:] != _IGNORE_INDEX
        if not labelled.any():
            return None
        # The head gets one sequence of only the labelled positions. It shifts the labels by one, so we pad by one.
        self.labelled = labelled
        kwargs = kwargs | {"labels": pad(kwargs["labels"][:, 1:][labelled], (1, 0), value=_IGNORE_INDEX)[None]}
        if kwargs.get("support_ids") is not None:
            kwargs["support_ids"] = pad(kwargs["support_ids"][:, 1:][labelled], (0, 0, 1, 0), value=-1)[None]
        return args, kwargs

    def enter_backbone(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        if self.packed is None:
            return None
        self.routing.enter_context(route.routed(self.packer.model, self.packed))
        kwargs = kwargs | self.packed.model_inputs()
        if self.packer.mixers:
            kwargs[_LAYOUT_ARGUMENT] = self.packed
        return (), kwargs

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
        return ((args[0][self._wanted_logits_on(args[0])],), kwargs) if self._skips_logits else None

    def leave_head(self, module: nn.Module, args: Any, logits: Tensor | None) -> Tensor | None:
        return _scatter(logits, self.wanted_logits) if self._skips_logits and logits is not None else None

    def leave_model(self, module: nn.Module, args: Any, outputs: Any) -> None:
        if self.labelled is not None and outputs is not None:
            for name, value in list(outputs.items()):
                if isinstance(value, Tensor) and value.dim() >= 2:
                    outputs[name] = _scatter(value[0], self.labelled)
        self.packed = self.labelled = None

    def _wanted_logits_on(self, states: Tensor) -> Tensor:
        """Return `wanted_logits` on the device of `states`, which may differ from the batch's under `device_map`."""
        assert self.wanted_logits is not None
        return self.wanted_logits.to(states.device)

    @property
    def _skips_logits(self) -> bool:
        return (
            self.packed is not None
            and self.wanted_logits is not None
            and self.wanted_logits.shape == self.indices.shape
        )


class _MixerHooks:
    """Unpacks the input of a convolution or recurrence, and packs its output. The rest of the layer stays packed."""

    _packed: Packed | None = None

    def enter(self, mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
        mask = kwargs.get("attention_mask")
        self._packed = mask if isinstance(mask, Packed) else None
        if self._packed is None:
            return None
        kwargs = kwargs | {"attention_mask": None}  # Padding is on the right, so no token can see it.
        if args:
            return (self._packed.to_batch(args[0]), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": self._packed.to_batch(kwargs["hidden_states"])}

    def leave(self, mixer: nn.Module, args: Any, output: Tensor | None) -> Tensor | None:
        return None if self._packed is None or output is None else self._packed.from_batch(output)


def _pass_layout_to_mixer(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Pass the layout as the mask, the only argument that reaches the mixer, even when the layer is recomputed."""
    renamed = {"attention_mask": kwargs[_LAYOUT_ARGUMENT]} if _LAYOUT_ARGUMENT in kwargs else {}
    return args, {name: value for name, value in kwargs.items() if name != _LAYOUT_ARGUMENT} | renamed


def _enter_layer(config: Any, previous: list[str | None], layer: nn.Module, args: Any, kwargs: Any) -> None:
    is_routed = any(isinstance(value, route.MaskRule) for value in (*args, *kwargs.values()))
    previous.append(route.switch(config) if is_routed else None)


def _leave_layer(config: Any, previous: list[str | None], layer: nn.Module, args: Any, output: Any) -> None:
    if previous and (implementation := previous.pop()) is not None:
        route.restore(config, implementation)


def _obstacle_in_arguments(args: Any, kwargs: dict[str, Any]) -> str | None:
    """Return why a call with these arguments cannot be packed, or None if it can."""
    if args or not {"input_ids", "attention_mask"} <= kwargs.keys():
        return "the model is not called with input_ids= and attention_mask="
    if others := sorted(name for name in kwargs.keys() - _SUPPORTED_ARGUMENTS if kwargs[name] is not None):
        return f"the model is also given {', '.join(others)}"
    return None if kwargs["attention_mask"].shape == kwargs["input_ids"].shape else "the mask has another shape"


def _obstacle_in_mask(mask: np.ndarray, model: Any, pads_left: bool) -> str | None:
    """Return why a batch with this attention mask cannot be packed, or None if it can."""
    stretches = mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1)
    if (stretches != 1).any() or not (pads_left or mask[:, 0].all()):
        return "a row's mask has gaps" if pads_left else "the batch is not padded on the right"
    switch = rope_switch(model)
    if switch and mask.shape[1] > switch >= mask.sum(1).max():
        return "padding alone takes the batch past LongRoPE's original context"
    return None


def _take(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices.flatten().to(rows.device)).unflatten(0, indices.shape)


def _scatter(values: Tensor, where: Any) -> Tensor:
    """Scatter (count, ...) to (*where.shape, ...), with zeros where `where` is false."""
    return values.new_zeros(*where.shape, *values.shape[1:]).index_put_((where.to(values.device),), values)
