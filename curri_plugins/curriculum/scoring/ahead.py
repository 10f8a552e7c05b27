"""Scoring before there is a trainer."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

from datasets import Dataset

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import DIFFICULTY_COLUMNS
from curri_plugins.curriculum.scoring.context import Services
from curri_plugins.curriculum.scoring.probe import Training
from curri_plugins.curriculum.scoring.scores import Scoring, with_prompts
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.models.generation.models import Models
from curri_plugins.models.loading import load_models, open_chat_tokenizer
from curri_plugins.plugins.resolve import Plugin, Spec, resolve
from curri_plugins.settings import CurriculumSettings


def score_prompts(
    dataset: Dataset,
    model: Any,
    scorer: Spec = CurriculumSettings.prompt_scorer,
    *,
    tokenizer: Any = None,
    seed: int = 42,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Return `dataset` with a `prompt_complexity` column, which `CurriculumCallback` then uses.

    Args:
        dataset: Any `Dataset` with a `prompt` column, or `messages`.
        model: The model that training will start from: a hub name, a folder or an instance. None will do for
            a scorer that samples through a server.
        scorer: A prompt scorer.
        tokenizer: By default, the one stored with the model.
        seed: The default is the trainer's, so that both find each other's scores in the cache.
        cache_dir: By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.
    """
    return _add_column(
        dataset, DIFFICULTY_COLUMNS[0], resolve("prompt_scorer", scorer), model, tokenizer, seed, cache_dir
    )


def score_pairs(
    dataset: Dataset,
    model: Any,
    scorer: Spec = "held_out_margin",
    *,
    tokenizer: Any = None,
    seed: int = 42,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Return `dataset` with a `distinguishability` column, which `CurriculumCallback` then uses.

    `scorer` is a pair scorer. The other arguments are those of `score_prompts`.
    """
    return _add_column(
        dataset, DIFFICULTY_COLUMNS[1], resolve("pair_scorer", scorer), model, tokenizer, seed, cache_dir
    )


def _add_column(
    dataset: Any, column: str, scorer: Plugin, model: Any, tokenizer: Any, seed: int, cache_dir: Any
) -> Dataset:
    function = scorer.kind.replace("prompt_scorer", "score_prompts").replace("pair_scorer", "score_pairs")
    if not isinstance(dataset, Dataset):
        raise CurriError(f"{function} takes a datasets.Dataset, not a {type(dataset).__name__}. Pass one split.")
    if not len(dataset):
        raise CurriError(f"{function} was given a dataset with no rows.")
    return with_scores(dataset, column, scorer, open_scoring(model, tokenizer, seed, cache_dir, [scorer]))


def with_scores(dataset: Dataset, column: str, scorer: Plugin, scoring: Scoring) -> Dataset:
    unscored = dataset.remove_columns(column) if column in dataset.column_names else dataset
    is_implicit = "prompt" not in unscored.column_names and {"chosen", "rejected"} <= set(unscored.column_names)
    return unscored.add_column(
        column, scoring.score(scorer, unscored.map(split_off_prompt) if is_implicit else with_prompts(unscored))
    )


def open_scoring(
    model: Any,
    tokenizer: Any,
    seed: int,
    cache_dir: str | os.PathLike[str] | None,
    scorers: Sequence[Plugin | None],
    training: Training | None = None,
) -> Scoring:
    """With no model, only a scorer that needs none will work."""
    if model is None:
        return Scoring(Services(_no_model, _no_model, seed), None, cache_dir)
    needs_weights = any(scorer and scorer.traits.uses_model is not False for scorer in scorers)
    if isinstance(model, str | os.PathLike) and tokenizer is None and not needs_weights:
        chat_tokenizer = open_chat_tokenizer(model)
        return Scoring(Services(_no_model, lambda: chat_tokenizer, seed), chat_tokenizer.tokenizer, cache_dir)
    return scoring_with(load_models("model", model, tokenizer), seed, cache_dir, training)


def scoring_with(
    models: Models, seed: int, cache_dir: str | os.PathLike[str] | None, training: Training | None = None
) -> Scoring:
    return Scoring(
        Services(lambda: models, lambda: models.chat_tokenizer, seed),
        models.chat_tokenizer.tokenizer,
        cache_dir,
        training or Training(),
    )


def _no_model() -> NoReturn:
    raise CurriError("This scorer needs the model that training will start from. Name it, as with --model.")
