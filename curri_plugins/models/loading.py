"""Loads models other than the one in training, such as a judge, a scoring model or a model to evaluate."""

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

# A model id on the Hub, or a local folder.
Name = str | os.PathLike[str]

# After this many uses, two training steps have run, so the peak memory shows whether a model can stay on the device.
_USES_BEFORE_STAYING = 3


class OffloadedModel:
    """A model and its tokenizer. The model is on `device` only between `load` and `offload`.

    `model` and `tokenizer` are each a Hub id, a folder or an instance. `role` names the model in error messages.
    """

    def __init__(
        self, role: str, auto_class: Any, model: Any, tokenizer: Any = None, device: Any = None, dtype: Any = None
    ) -> None:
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
        if tokenizer is None:
            tokenizer = model.name_or_path
            if not tokenizer:
                raise CurriError(f"The {role} was not loaded by name, so its tokenizer is unknown. Pass that too.")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(role, tokenizer)
        self.model = model
        self.chat_tokenizer = ChatTokenizer(tokenizer, model, role)
        self._device = None if device is None else torch.device(device)
        self._home = model.device
        # The number of calls of `offload` within `in_steady_use`, and None outside it.
        self._uses: int | None = None
        self._stays_on_device = False
        # A quantized model, or one that is split across devices, stays where the user put it.
        self._can_move = not (getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))
        if device is not None and not self._can_move:
            raise CurriError(f"The {role} is quantised or has a device_map, so it cannot be moved. Remove device=.")

    def load(self) -> None:
        if self._can_move:
            self.model.to(self._device or PartialState().device)

    @contextmanager
    def in_steady_use(self) -> Iterator[None]:
        """Keep the model on the device between uses, once two training steps have shown that there is room."""
        self._uses = 0
        try:
            yield
        finally:
            self._uses = None
            self.offload()

    def offload(self) -> None:
        if self._uses is not None:
            self._uses += 1
            if self._uses == _USES_BEFORE_STAYING:
                self._stays_on_device = budget.fits_beside_peak(self.model.device, sharding.whole_size(self.model))
            if self._uses >= _USES_BEFORE_STAYING and self._stays_on_device:
                return
        self._move_home()

    def _move_home(self) -> None:
        if self.model.device != self._home:
            self.model.to(self._home)
            clear_device_cache()


def load_models(role: str, model: Any, tokenizer: Any = None, dtype: str = "float32") -> Models:
    """Load a language model to sample from.

    A model that is given by name goes to the device in `dtype`, whose default is TRL's. An instance is used as it is.
    """
    is_name = isinstance(model, str | os.PathLike)
    loaded = OffloadedModel(role, AutoModelForCausalLM, model, tokenizer, dtype=dtype if is_name else None)
    if is_name:
        loaded.load()
    return Models(Network(loaded.model), None, loaded.chat_tokenizer)


def stored_dtype(name: Name) -> str:
    """Return the dtype in which a model's weights are stored. For an adapter, return that of its base model."""
    with _explaining_load_errors("model", name):
        config = AutoConfig.from_pretrained(base_of_adapter(name) or name, trust_remote_code=False)
    return str(config.dtype or "float32").removeprefix("torch.")


def load_without_weights(name: Name) -> Any:
    """Build a language model on the meta device, to inspect its shapes."""
    with _explaining_load_errors("model", name), torch.device("meta"):
        config = AutoConfig.from_pretrained(base_of_adapter(name) or name, trust_remote_code=False)
        return AutoModelForCausalLM.from_config(config.get_text_config(), trust_remote_code=False)


def open_chat_tokenizer(tokenizer: Any) -> ChatTokenizer:
    """Return a `ChatTokenizer` for a Hub id, a folder or a tokenizer instance."""
    return ChatTokenizer(load_tokenizer("model", tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer)


def load_tokenizer(role: str, name: Name) -> Any:
    """Load a model's tokenizer or, as TRL does, its processor if it takes images.

    An adapter that was saved without a tokenizer gets that of its base model.
    """
    with _explaining_load_errors(f"{role}'s tokenizer", name):
        base = base_of_adapter(name)
        source = name if base is None or stored_file(name, "tokenizer_config.json") else base
        has_processor = any(stored_file(source, f"{kind}_config.json") for kind in ("processor", "preprocessor"))
        auto_class: Any = AutoProcessor if has_processor else AutoTokenizer
        return auto_class.from_pretrained(source, trust_remote_code=False)


def base_of_adapter(name: Name) -> str | None:
    """Return the name of the base model of the adapter `name`, or None if `name` is not an adapter."""
    if stored_file(name, "adapter_config.json") is None:
        return None
    base = peft.PeftConfig.from_pretrained(os.fspath(name)).base_model_name_or_path
    if not base:
        raise CurriError(f"The adapter {name} does not name its base model. Load it yourself, and pass the instance.")
    return base


def stored_file(name: Name, file: str) -> Path | None:
    """Return the path of a file in a model's folder or Hub repository, or None if it cannot be found."""
    try:
        path = cached_file(os.fspath(name), file)
        return Path(path) if path else None
    except (OSError, ValueError):
        return None


def load_model(role: str, auto_class: Any, name: Name, dtype: Any, base_revision: str | None = None) -> Any:
    """Load a model, or an adapter on its base model. Raise an error if any weight would be left random."""
    with _explaining_load_errors(role, name), sharding.loading_whole():
        base = base_of_adapter(name)
        adapter = {} if base is None else peft.load_peft_weights(os.fspath(name), device="cpu")
        if auto_class is AutoModelForCausalLM:
            config = AutoConfig.from_pretrained(base or name, revision=base_revision, trust_remote_code=False)
            if type(config) in AutoModelForImageTextToText._model_mapping and "vision_config" in config:
                auto_class = AutoModelForImageTextToText
        model, missing = _load_weights(auto_class, base or name, dtype, adapter, base_revision)
        missing = [key for key in missing if not any(stored.endswith(f".{key}") for stored in adapter)]
        if missing:
            raise CurriError(
                f"{name} cannot be the {role}: it has no weights for {', '.join(missing[:3])}, which would be "
                f"random. Name a model that was trained as a {type(model).__name__}."
            )
        return model if base is None else add_adapter(model, name).eval()


def add_adapter(model: Any, name: Name, **options: Any) -> Any:
    """Load the adapter `name` onto its base `model`, after resizing the embeddings to their size in training."""
    stored = peft.load_peft_weights(os.fspath(name), device="cpu", revision=options.get("revision"))
    embeddings = model.get_input_embeddings()
    prefix = next(module_name for module_name, module in model.named_modules() if module is embeddings)
    embedding_keys = [key for key in stored if key.endswith((f"{prefix}.weight", f"{prefix}.base_layer.weight"))]
    record_path = stored_file(name, identity.MODEL_RECORD)
    record = files.read_json(record_path)["outputs"] if record_path else None
    if embedding_keys:
        size = len(stored[embedding_keys[0]])
    elif record:
        size = record["vocabulary_size"]
    else:
        size = max(len(ChatTokenizer(load_tokenizer("model", name)).tokenizer), len(embeddings.weight))
    if size != len(embeddings.weight):
        model.resize_token_embeddings(size, mean_resizing=False)  # The adapter holds any new tokens' rows.
    return adapters.load_adapter(model, os.fspath(name), stored_file(name, adapters.INITIAL_ADAPTER_FILE), **options)


def _load_weights(
    auto_class: Any, name: Name, dtype: Any, adapter: dict[str, Any], revision: str | None
) -> tuple[Any, list[str]]:
    """Return the model and the names of the weights that the checkpoint lacks.

    A classifier gets as many labels as its stored head has.
    """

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

    model, missing, shapes = load()
    if auto_class is AutoModelForSequenceClassification:
        shapes |= {key: tensor.shape for key in missing for held, tensor in adapter.items() if held.endswith(f".{key}")}
        label_counts = {shape[0] for key, shape in shapes.items() if shape != model.get_parameter(key).shape}
        if label_counts:
            del model
            model, missing, _ = load(num_labels=min(label_counts))
    return model, missing


@contextmanager
def _explaining_load_errors(role: str, name: Name) -> Iterator[None]:
    """Turn loading errors into a `CurriError`, and silence the report of missing weights, which we check ourselves."""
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
