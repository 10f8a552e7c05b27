"""Builds a recipe's datasets and its trainer, in the same way as TRL's DPO script."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import trl
from datasets import Dataset
from transformers import AutoProcessor, TrainerCallback
from trl.trainer.utils import create_model_from_path

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.chat_template import PLAIN_TEMPLATE
from curri_plugins.models.loading import add_adapter, base_of_adapter, load_tokenizer
from curri_plugins.recipes import inputs
from curri_plugins.recipes.config import Recipe
from curri_plugins.training import compat
from curri_plugins.training.dataset import is_prompts_only, list_lengths


def read_split(recipe: Recipe, split: str) -> Any:
    """Read one split of the recipe's dataset, or of its dataset mixture."""
    script = recipe.script
    options = recipe.options
    if recipe.mixture.datasets:
        if split not in (splits := recipe.mixed_splits):
            raise CurriError(f"The mixture has the splits {list(splits)}, but not {split!r}.")
        return inputs.convert(splits[split], options)
    if not script.dataset_name:
        raise CurriError("Name the data with --dataset_name: a file, a folder or a hub name.")
    loading = {"config": script.dataset_config, "streaming": script.dataset_streaming}
    return inputs.read_data(script.dataset_name, split, options, **loading)


def can_chat(recipe: Recipe) -> bool:
    """Return whether the recipe's model has a chat template."""
    name = recipe.model.model_name_or_path
    processor = load_tokenizer("model", name) if base_of_adapter(name) else _load_processor(recipe)
    return processor.chat_template is not None


def build_trainer(recipe: Recipe, training: Any, evaluated: Any = None, callbacks: Sequence[Any] = ()) -> Any:
    """Load the recipe's model, and return a `DPOTrainer` that trains on `training` and evaluates on `evaluated`."""
    args = recipe.args
    model = recipe.model
    loading = _hub_options(recipe) | {"attn_implementation": model.attn_implementation, "dtype": model.dtype}
    if (quantization := trl.get_quantization_config(model)) is not None:
        loading["quantization_config"] = quantization
    args.model_init_kwargs = loading | (args.model_init_kwargs or {})
    policy = {"model": model.model_name_or_path, "peft_config": trl.get_peft_config(model)}
    if base := base_of_adapter(model.model_name_or_path):
        policy = _load_adapter(model, base, args)
    tokenizer = policy.get("processing_class") or _load_processor(recipe)
    first: dict[str, Any] = next(iter(training), {})
    if not trl.is_conversational(first):
        _note_unused_template(first, tokenizer)
    elif tokenizer.chat_template is None:
        ranks.notify(
            "The data is conversational, but the model has no chat template. A simple template is added, and is "
            "saved with the model."
        )
        tokenizer.chat_template = PLAIN_TEMPLATE
        policy["processing_class"] = tokenizer
    cache_setting = _CacheSetting()
    # TRL creates its reference adapter from this config. PiSSA and similar methods would change the base weights again.
    with compat.replaced(policy["model"].active_peft_config, init_lora_weights=True) if base else nullcontext():
        trainer = trl.DPOTrainer(
            **policy, args=args, train_dataset=training, eval_dataset=evaluated, callbacks=[*callbacks, cache_setting]
        )
    trainer.remove_callback(cache_setting)
    if not args.use_cache:
        cache_setting.restore(trainer.model)
    compat.wrap(trainer, "create_model_card", functools.partial(_create_model_card, trainer))
    _warn_of_truncation(trainer.train_dataset, args.max_length)
    if recipe.script.ignore_bias_buffers:
        buffers = trainer.model.named_buffers()
        trainer.model._ddp_params_and_buffers_to_ignore = [
            name for name, buffer in buffers if buffer.dtype == torch.bool
        ]
    return trainer


def _hub_options(recipe: Recipe) -> dict[str, Any]:
    trusting = next((each for each in (recipe.args, recipe.model) if hasattr(each, "trust_remote_code")), None)
    return {"revision": recipe.model.model_revision, "trust_remote_code": bool(trusting and trusting.trust_remote_code)}


def _load_processor(recipe: Recipe) -> Any:
    return AutoProcessor.from_pretrained(recipe.model.model_name_or_path, **_hub_options(recipe))


class _CacheSetting(TrainerCallback):
    """Records the model's `use_cache` before the trainer turns it off, so that the saved model still generates quickly.

    Training does not read the setting, since TRL passes `use_cache=False` in each forward pass.
    """

    _use_cache: bool | None = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._use_cache = getattr(kwargs["model"].config, "use_cache", None)

    def restore(self, model: Any) -> None:
        if self._use_cache is None:
            vars(model.config).pop("use_cache", None)
        else:
            model.config.use_cache = self._use_cache


def _create_model_card(trainer: Any, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Make the card's example load the model from its folder, if it has no repository on the Hub."""
    with compat.replaced(trainer, hub_model_id=trainer.hub_model_id or Path(trainer.args.output_dir).as_posix()):
        stock(*args, **kwargs)


def _note_unused_template(row: Any, processor: Any) -> None:
    """Print a notice if the chat template is unused. Text with special tokens is assumed to have it applied already."""
    text = str(row.get("prompt") or row.get("chosen"))
    special = getattr(processor, "tokenizer", processor).all_special_tokens
    if processor.chat_template and not any(token in text for token in special):
        ranks.notify("The data is plain text, so the model's chat template is not used. For a chat model, add --chat.")


def _warn_of_truncation(rows: Any, max_length: int | None) -> None:
    is_tokenized = isinstance(rows, Dataset) and len(rows) and compat.TOKEN_COLUMNS.issubset(rows.column_names)
    if is_tokenized and not is_prompts_only(rows):
        prompts, *sides = (list_lengths(rows, f"{part}_ids") for part in ("prompt", "chosen", "rejected"))
        inputs.warn_of_truncation(prompts + np.maximum(*sides), max_length)


def _load_adapter(model: Any, base: str, args: Any) -> dict[str, Any]:
    """Load a PEFT adapter for further training. Its current weights serve as the reference model."""
    name = model.model_name_or_path
    if model.use_peft:
        ranks.warn(
            f"{name} is an adapter, so it is trained further, and the lora_ settings for a new one are not used."
        )
    revision = args.model_init_kwargs["revision"]  # This is the adapter's revision, not the base model's.
    loading = args.model_init_kwargs | {"revision": None}
    args.model_init_kwargs = None
    if args.world_size > 1 or args.deepspeed:  # As in TRL's trainers: each process has the model on its own device.
        loading["device_map"] = None
    adapted = add_adapter(create_model_from_path(base, **loading), name, is_trainable=True, revision=revision)
    adapted.name_or_path = name
    return {"model": adapted, "processing_class": load_tokenizer("model", name)}
