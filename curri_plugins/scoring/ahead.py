"""Scoring prompts before there is a trainer."""

import os
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM

from curri_plugins.errors import CurriError
from curri_plugins.generation.loading import Guest
from curri_plugins.generation.models import Models
from curri_plugins.generation.network import Network
from curri_plugins.generation.text import Codec
from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.scoring.context import Services
from curri_plugins.scoring.scores import Scoring

COLUMN = "prompt_complexity"


def score_prompts(
    dataset: Dataset,
    model: Any,
    scorer: Spec = "perplexity_spread",
    *,
    tokenizer: Any = None,
    seed: int = 42,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Return `dataset` with a `prompt_complexity` column, which `CurriculumCallback` then uses.

    Args:
        dataset: Any `Dataset` with a `prompt` column.
        model: The model that training will start from: a hub name, a folder or an instance.
        scorer: A prompt scorer.
        tokenizer: By default, the one stored with the model.
        seed: The default is the trainer's, so that both find each other's scores in the cache.
        cache_dir: By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.
    """
    if not isinstance(dataset, Dataset):
        raise CurriError(f"score_prompts takes a datasets.Dataset, not a {type(dataset).__name__}. Pass one split.")
    if not len(dataset):
        raise CurriError("score_prompts was given a data set with no rows.")
    plugin = resolve("prompt_scorer", scorer)
    is_ours = isinstance(model, str | os.PathLike)
    guest = Guest("model", AutoModelForCausalLM, model, tokenizer, dtype="float32" if is_ours else None)
    if is_ours:
        guest.arrive()
    models = Models(Network(guest.model), None, Codec(guest.tokenizer, guest.model))
    scoring = Scoring(Services(lambda: models, lambda: models.codec, seed), guest.tokenizer, cache_dir)
    unscored = dataset.remove_columns(COLUMN) if COLUMN in dataset.column_names else dataset
    return unscored.add_column(COLUMN, scoring.score(plugin, unscored))
