"""Loading a model beside the one in training: a judge, a scoring model, or one to evaluate."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from accelerate import PartialState
from accelerate.utils.memory import clear_device_cache
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
)
from transformers.utils import cached_file, logging

from curri_plugins.base import files, identity
from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import budget
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, sharding

Name = str | os.PathLike[str]


class OffloadedModel:
    """A model with its tokenizer, which is on `device` only between `load` and `offload`."""

    def __init__(
        self, role: str, auto_class: Any, model: Any, tokenizer: Any = None, device: Any = None, dtype: Any = None
    ) -> None:
        """`model` and `tokenizer` are each a hub name, a folder or an instance. `role` names it in messages."""
        if isinstance(dtype, str):
            check_choice("dtype", dtype, ("float32", "bfloat16", "float16"))
            dtype = getattr(torch, dtype)
        if isinstance(model, str | os.PathLike):
            tokenizer = model if tokenizer is None else tokenizer
            model = load_model(role, auto_class, model, dtype or "auto")
        elif not isinstance(model, torch.nn.Module):
            raise CurriError(f"The {role} must be a name, a folder or a model, not {model!r}.")
        elif sharding.is_sharded(model):
            raise CurriError(f"The {role} is sharded, but each process runs it alone. Pass its name or folder instead.")
        elif dtype is not None:
            model = model.to(dtype)
        if tokenizer is None and not (tokenizer := model.name_or_path):
            raise CurriError(f"The {role} was not loaded by name, so its tokenizer is unknown. Pass that too.")
        is_name = isinstance(tokenizer, str | os.PathLike)
        self.model = model
        self.chat_tokenizer = ChatTokenizer(load_tokenizer(role, tokenizer) if is_name else tokenizer, model, role)
        self._device = None if device is None else torch.device(device)
        self._home = model.device
        self._spells: int | None = None
        self._stays = False
        # A quantised model, or one spread over devices, stays where its owner put it.
        self._can_move = not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))
        if device is not None and not self._can_move:
            raise CurriError(f"The {role} is quantised or has a device_map, so it cannot be moved. Remove device=.")

    def load(self) -> None:
        if self._can_move:
            self.model.to(self._device or PartialState().device)

    @contextmanager
    def in_steady_use(self) -> Iterator[None]:
        """It stays on the device between spells, once two steps of training have shown that there is room."""
        self._spells = 0
        try:
            yield
        finally:
            self._spells = None
            self.offload()

    def offload(self) -> None:
        if self._spells is not None:
            self._spells += 1
            if self._spells == 3:
                self._stays = budget.fits_beside_peak(self.model.device, sharding.whole_size(self.model))
            if self._spells >= 3 and self._stays:
                return
        self._move_home()

    def _move_home(self) -> None:
        if self.model.device != self._home:
            self.model.to(self._home)
            clear_device_cache()


def load_models(role: str, model: Any, tokenizer: Any = None, dtype: str = "float32") -> Models:
    """A language model to sample from. One given by name goes to the device in `dtype`, by default TRL's."""
    is_ours = isinstance(model, str | os.PathLike)
    loaded = OffloadedModel(role, AutoModelForCausalLM, model, tokenizer, dtype=dtype if is_ours else None)
    if is_ours:
        loaded.load()
    return Models(Network(loaded.model), None, loaded.chat_tokenizer)


def stored_dtype(name: Name) -> str:
    """Of a model's weights, or of those beneath an adapter."""
    with _explaining("model", name):
        config = AutoConfig.from_pretrained(base_of_adapter(name) or name, trust_remote_code=False)
    return str(config.dtype or "float32").removeprefix("torch.")


def load_without_weights(name: Name) -> Any:
    """A language model on the meta device, for its shape."""
    with _explaining("model", name), torch.device("meta"):
        config = AutoConfig.from_pretrained(base_of_adapter(name) or name, trust_remote_code=False)
        return AutoModelForCausalLM.from_config(config.get_text_config(), trust_remote_code=False)


def open_chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    """From a name, a folder or an instance."""
    return ChatTokenizer(load_tokenizer("model", tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer)


def load_tokenizer(role: str, name: Name) -> Any:
    """The processor of a model that takes images, as in TRL. An adapter with no tokenizer has its base model's."""
    with _explaining(f"{role}'s tokenizer", name):
        base = base_of_adapter(name)
        source = name if base is None or stored_file(name, "tokenizer_config.json") else base
        has_processor = any(stored_file(source, f"{kind}_config.json") for kind in ("processor", "preprocessor"))
        return (AutoProcessor if has_processor else AutoTokenizer).from_pretrained(source, trust_remote_code=False)


def base_of_adapter(name: Name) -> str | None:
    """The model that the adapter at `name` belongs on. None if `name` is no adapter."""
    if stored_file(name, "adapter_config.json") is None:
        return None
    if not (base := peft.PeftConfig.from_pretrained(os.fspath(name)).base_model_name_or_path):
        raise CurriError(f"The adapter {name} does not name its base model. Load it yourself, and pass the instance.")
    return base


def stored_file(name: Name, file: str) -> Path | None:
    """A file of a model's folder, or of its repository on the hub."""
    try:
        return Path(path) if (path := cached_file(os.fspath(name), file)) else None
    except (OSError, ValueError):
        return None


def load_model(role: str, auto_class: Any, name: Name, dtype: Any, base_revision: str | None = None) -> Any:
    with _explaining(role, name), sharding.loading_whole():
        base = base_of_adapter(name)
        adapter = {} if base is None else peft.load_peft_weights(os.fspath(name), device="cpu")
        if auto_class is AutoModelForCausalLM:
            config = AutoConfig.from_pretrained(base or name, revision=base_revision, trust_remote_code=False)
            is_multimodal = type(config) in AutoModelForImageTextToText._model_mapping and "vision_config" in config
            auto_class = AutoModelForImageTextToText if is_multimodal else auto_class
        model, random = _load_weights(auto_class, base or name, dtype, adapter, base_revision)
        if random := [key for key in random if not any(stored.endswith(f".{key}") for stored in adapter)]:
            raise CurriError(
                f"{name} cannot be the {role}: it has no weights for {', '.join(random[:3])}, which would be "
                f"random. Name a model that was trained as a {type(model).__name__}."
            )
        return model if base is None else add_adapter(model, name).eval()


def add_adapter(model: Any, name: Name, **options: Any) -> Any:
    """The adapter at `name` on its base `model`, whose embeddings get as many rows as they had in training."""
    stored = peft.load_peft_weights(os.fspath(name), device="cpu", revision=options.get("revision"))
    embeddings = model.get_input_embeddings()
    own = next(module_name for module_name, module in model.named_modules() if module is embeddings)
    keys = [key for key in stored if key.endswith((f"{own}.weight", f"{own}.base_layer.weight"))]
    record = files.read_json(path)["outputs"] if (path := stored_file(name, identity.MODEL_RECORD)) else None
    if keys or record:
        size = record["vocabulary_size"] if record and not keys else len(stored[keys[0]])
    else:
        size = max(len(ChatTokenizer(load_tokenizer("model", name)).tokenizer), len(embeddings.weight))
    if size != len(embeddings.weight):
        model.resize_token_embeddings(size, mean_resizing=False)  # The adapter holds any new tokens' rows.
    return adapters.load_adapter(model, os.fspath(name), stored_file(name, adapters.FILE), **options)


def _load_weights(
    auto_class: Any, name: Name, dtype: Any, adapter: dict[str, Any], revision: str | None
) -> tuple[Any, list[str]]:
    """The model, and the weights that `name` does not hold. A classifier gets as many labels as its stored head has."""

    def load(**options: Any) -> tuple[Any, list[str], dict[str, Any]]:
        model, report = auto_class.from_pretrained(
            name,
            dtype=dtype,
            revision=revision,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        shapes = {key: stored for key, stored, _ in report["mismatched_keys"]}
        return model, sorted({*report["missing_keys"], *shapes}), shapes

    model, random, shapes = load()
    if auto_class is AutoModelForSequenceClassification:
        shapes |= {key: tensor.shape for key in random for held, tensor in adapter.items() if held.endswith(f".{key}")}
        if other := {shape[0] for key, shape in shapes.items() if shape != model.get_parameter(key).shape}:
            del model
            model, random, _ = load(num_labels=min(other))
    return model, random


@contextmanager
def _explaining(role: str, name: Name) -> Iterator[None]:
    """Also silences the report of missing weights, which we check ourselves."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except CurriError:
        raise
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise CurriError(f"The {role} cannot be loaded from {str(name)!r}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
