"""PEFT adapters: using a model as its own reference, reloading an adapter, and merging it into the weights.

Some LoRA initializations change the base weights. PEFT repeats the initialization on loading, which gives other weights
if the method is random. For those methods we save the initial adapter, and use it to restore the change.
"""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import sharding

# The name of the adapter that TRL uses as the reference model, if it exists.
REFERENCE = "ref"

INITIAL_ADAPTER_FILE = "curri_initial_adapter.safetensors"
# Prefixes of the values of `init_lora_weights` whose change to the base weights cannot be reproduced.
_RANDOM_INITIALIZATIONS = ("pissa_niter", "corda", "lora_ga")

# The LoRA factors that each model had before training.
_initial_adapters: "weakref.WeakKeyDictionary[Any, dict[str, Tensor]]" = weakref.WeakKeyDictionary()


def is_peft(model: nn.Module) -> bool:
    return isinstance(model, PeftModel)


def has_reference(model: Any) -> bool:
    return is_peft(model) and REFERENCE in model.peft_config


def reference_differs_from_base(model: Any) -> bool:
    """Return whether training began from an adapter that was already trained."""
    pairs = paired_parameters(model) if has_reference(model) else {}
    return any(".lora_B." in name and bool(sharding.whole(own).any()) for name, (_, own) in pairs.items())


def hide_reference_from_base(model: Any) -> None:
    """Remove the reference adapter from the base model's `peft_config`, where a new trainer would find it."""
    base = model.get_base_model()
    base.peft_config = {name: config for name, config in model.peft_config.items() if name != REFERENCE}


def as_reference(model: Any) -> Callable[[], AbstractContextManager[None]]:
    """Return a factory of context managers in which `model` acts as the reference model that TRL would use.

    The context may be entered for every generated token, so it switches a stored list of layers instead of walking the
    whole model.
    """
    layers = _adapter_layers(model).values()
    policy = model.active_adapter

    def select(reference: bool) -> None:
        for layer in layers:
            if has_reference(model):
                layer.set_adapter(REFERENCE if reference else policy)
            else:
                layer.enable_adapters(not reference)

    @contextmanager
    def selected() -> Iterator[None]:
        select(True)
        try:
            yield
        finally:
            select(False)

    return selected


def plain_lora_layers(model: Any) -> list[nn.Module]:
    """Return the adapter's layers if each of them only adds B · A · x to every row of a batch, or else none."""

    def is_plain(name: str, layer: Any) -> bool:
        is_linear = isinstance(layer, LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit", "Linear8bitLt")
        return (
            is_linear
            and not (layer.lora_variant or layer.merged or layer.disable_adapters or "forward" in vars(layer))
            and layer.active_adapters == [model.active_adapter]
            and ".experts." not in name  # An expert sees only some of the rows.
        )

    layers = _adapter_layers(model)
    return [*layers.values()] if all(is_plain(*item) for item in layers.items()) else []


def add_reference(model: Any) -> None:
    """Add a reference adapter that computes exactly what the base model does, so that the loss is unchanged."""
    config = copy.deepcopy(model.peft_config[model.active_adapter])
    config.init_lora_weights = True  # PiSSA, LoftQ and the like would rewrite the base weights a second time.
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    with torch.random.fork_rng():
        model.add_adapter(REFERENCE, config)
    for parameter in model.parameters():
        parameter.requires_grad_(trainable.get(parameter, False))
    for policy, reference in paired_parameters(model).values():
        reference.data = reference.data.to(policy.dtype)
    for module in model.modules():  # TRL may have turned dropout off before this adapter was there.
        dropouts = getattr(module, "lora_dropout", None)
        if isinstance(dropouts, nn.ModuleDict) and model.active_adapter in dropouts:
            dropouts[REFERENCE] = copy.deepcopy(dropouts[model.active_adapter])


def paired_parameters(model: Any) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
    """Map the name of each parameter of the reference adapter to (policy parameter, reference parameter)."""
    parameters = sharding.parameters(model)
    return {
        name: (parameters[f"{name}.".replace(f".{REFERENCE}.", f".{model.active_adapter}.")[:-1]], parameter)
        for name, parameter in parameters.items()
        if _belongs_to(name, REFERENCE)
    }


def idle_parameters(model: Any, parameters: Mapping[str, nn.Parameter]) -> set[str]:
    """Return the names of the parameters that do not affect the policy: other adapters, and LoRA pairs with B = 0."""
    if not is_peft(model):
        return set()
    others = model.peft_config.keys() - set(model.active_adapters)
    idle = {name for name in parameters if any(_belongs_to(name, adapter) for adapter in others)}
    for name, parameter in parameters.items():
        if ".lora_B." in name and name not in idle and not sharding.whole(parameter).any():
            idle |= {name, name.replace(".lora_B.", ".lora_A.")}
    return idle


def lora_scalings(model: Any, idle: set[str]) -> list[float]:
    """Return the scaling factor of each LoRA pair that is not `idle`."""
    return [
        module.scaling[adapter]
        for name, module in model.named_modules()
        if isinstance(module, BaseTunerLayer) and hasattr(module, "scaling")
        for adapter in module.active_adapters
        if adapter in module.scaling and f"{name}.lora_B.{adapter}.weight" not in idle
    ]


def remember_initial_adapter(model: Any) -> None:
    """Keep a copy of the adapter if PEFT cannot reproduce it. All processes must call this before training."""
    if is_peft(model) and _has_random_initialization(model.active_peft_config) and model not in _initial_adapters:
        suffix = f".{model.active_adapter}.weight"
        _initial_adapters[model] = {
            name.removesuffix(suffix): sharding.whole(parameter).to("cpu", copy=True).contiguous()
            for name, parameter in sharding.parameters(model).items()
            if name.endswith(suffix) and ".lora_" in name
        }


def save_initial_adapter(model: Any, folder: Path) -> None:
    """Write the copy that `remember_initial_adapter` kept, if any, beside each adapter saved in `folder`."""
    if model in _initial_adapters:
        for each in filter(Path.is_dir, (folder, folder / REFERENCE)):
            with files.replacing(each / INITIAL_ADAPTER_FILE) as scratch:
                save_file(_initial_adapters[model], scratch, metadata={"version": str(files.FORMAT_VERSION)})


@torch.no_grad()
def load_adapter(base: Any, name: str, initial: Path | None, **options: Any) -> Any:
    """Load an adapter like `PeftModel.from_pretrained`, and restore the base weights that it was trained on.

    `initial` is the path of the adapter's `INITIAL_ADAPTER_FILE`, if it has one.
    """
    config = peft.PeftConfig.from_pretrained(name, revision=options.get("revision"))
    if not _has_random_initialization(config):
        return peft.PeftModel.from_pretrained(base, name, **options)
    method = config.init_lora_weights
    config.init_lora_weights = True
    if initial is None or getattr(base, "is_quantized", False):
        raise CurriError(
            f"{name} was trained on base weights that init_lora_weights={method!r} had changed, and that cannot be "
            "done again here. Resume its run from the last checkpoint with our callbacks, unquantised, and save it."
        )
    model = peft.PeftModel.from_pretrained(base, name, config=config, **options)
    factors = load_file(initial)
    model.active_peft_config.init_lora_weights = method
    _initial_adapters[model] = factors
    for layer_name in {key.rpartition(".")[0] for key in factors}:
        layer = model.get_submodule(layer_name)
        up, down = (factors[f"{layer_name}.lora_{side}"].float() for side in "BA")
        moved = layer.scaling[model.active_adapter] * up @ down
        weight = layer.get_base_layer().weight
        weight.copy_(weight.float() - (moved.T if layer.fan_in_fan_out else moved).to(weight.device))
    return model


def check_can_merge(model: Any) -> None:
    if getattr(model, "is_quantized", False):
        raise CurriError(
            f"{model.name_or_path} is stored quantised, and merging into it would lose what was learned. Keep the "
            "adapter, or train from unquantised weights."
        )
    if is_peft(model) and model.active_peft_config.is_prompt_learning:
        raise CurriError("A prompt-learning adapter cannot be merged into a model's weights. Keep it as an adapter.")


def merge_adapter(adapted: Any) -> Any:
    """Merge the adapter, if there is one, into the weights. The head stays tied only if it equals the embeddings."""
    if not is_peft(adapted):
        return adapted
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    head = adapted.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    if was_tied:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False  # Otherwise PEFT warns that the merge has untied them.
    model = adapted.merge_and_unload(safe_merge=True)
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    if was_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            head.weight = embeddings.weight
    return model


@torch.no_grad()
def scale_update(model: Any, start: Any, strength: float) -> None:
    """Set model ← start + strength · (model − start), as in WARP (arXiv 2406.16768).

    Neither model may have an adapter. Embeddings of tokens that were added in training have no initial value, and are
    left unchanged.
    """
    starting = start.state_dict()
    for name, parameter in model.named_parameters():
        if name not in starting or starting[name].shape[1:] != parameter.shape[1:]:
            raise CurriError(f"The model did not begin from {start.name_or_path}: they differ in the shape of {name}.")
        shared = slice(min(len(parameter), len(starting[name]))) if parameter.ndim else ...
        parameter[shared] = torch.lerp(starting[name][shared].to(parameter), parameter[shared], strength)


def _adapter_layers(model: Any) -> dict[str, Any]:
    kinds = BaseTunerLayer | AuxiliaryTrainingWrapper
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def _belongs_to(parameter_name: str, adapter: str) -> bool:
    return f".{adapter}." in f"{parameter_name}."


def _has_random_initialization(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", None)).startswith(_RANDOM_INITIALIZATIONS)
