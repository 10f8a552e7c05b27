"""One score a row."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Scores
from curri_plugins.base.cache import Cache
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.base.text import PROMPT_COLUMNS, Row, is_chat
from curri_plugins.curriculum.scoring.context import Services
from curri_plugins.curriculum.scoring.probe import Probe, Training
from curri_plugins.models.generation import backend
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import Plugin

_ROWS_PER_READ = 4096
_ROWS_PER_CHUNK = 64  # For each rank, between two writes to the cache.


@dataclass
class Scoring:
    services: Services
    tokenizer: Any
    cache_dir: str | os.PathLike[str] | None = None
    training: Training = dataclasses.field(default_factory=Training)

    def score(self, scorer: Plugin | None, dataset: Dataset) -> Scores:
        """Every rank calls this with the same rows, and gets the same scores. With no scorer, all are 0."""
        if scorer is None:
            return np.zeros(len(dataset))
        inputs = select_inputs(scorer, dataset)
        if (scores := _at_once(scorer, inputs)) is not None:
            return scores
        if scorer.traits.needs_all_rows:
            scores = self._score_together(scorer, inputs)
        elif scorer.traits.cheap:
            context = self.services.context(self.tokenizer)
            scores = np.concatenate([calls.score(scorer, rows, context, numbers) for numbers, rows in _read(inputs)])
        else:
            firsts, keys, distinct_of_row = self._distinct(scorer, inputs)
            scores = self._score_distinct(scorer, inputs, firsts, keys)[distinct_of_row]
        return _fill_abstentions(scorer, scores)

    def _uses_model(self, scorer: Plugin) -> bool:
        """With no model at hand, one that does not say is tried: it is refused if it asks for one."""
        return self.tokenizer is not None if scorer.traits.uses_model is None else scorer.traits.uses_model

    def _score_together(self, scorer: Plugin, inputs: Dataset) -> Scores:
        models = self.services.models()
        probe = Probe(models, self.training, self.services.seed, Cache("scores", self.cache_dir))
        context = dataclasses.replace(self.services.context(self.tokenizer), held_out_margins=probe)
        with scorer.entered(), models.phase(), global_generators_seeded(derive_seed(self.services.seed, scorer.kind)):
            return np.array(calls.score(scorer, inputs, context, range(len(inputs))))

    def _distinct(self, scorer: Plugin, inputs: Dataset) -> tuple[list[int], list[str] | None, list[int]]:
        """The first row with each distinct input, its key in the cache, and each row's index among those."""
        by_prompt = scorer.kind == "prompt_scorer" and scorer.traits.columns is None and "prompt" in inputs.features
        own_key = scorer.cache_key()
        if own_key is not None and self._uses_model(scorer):
            models = self.services.models()
            model = fingerprint(models.policy.module), models.chat_tokenizer.fingerprint(is_chat(inputs[0]))
            own_key = digest(own_key, self.services.seed, *model)
        elif own_key is not None:
            own_key = digest(own_key, self.services.seed)
        indices: dict[str, int] = {}
        firsts, keys, distinct_of_row = list[int](), list[str](), list[int]()
        for numbers, rows in _read(inputs):
            for number, row in zip(numbers, rows, strict=True):
                key = digest(own_key, row)
                identity = digest([row.get(column) for column in PROMPT_COLUMNS]) if by_prompt else key
                distinct_of_row.append(indices.setdefault(identity, len(indices)))
                if len(indices) > len(firsts):
                    firsts.append(number)
                    keys.append(key)
        return firsts, None if own_key is None else keys, distinct_of_row

    def _score_distinct(self, scorer: Plugin, inputs: Dataset, firsts: list[int], keys: list[str] | None) -> Scores:
        things = "prompts" if scorer.kind == "prompt_scorer" else "pairs"
        cache = Cache("scores", self.cache_dir)
        scores = np.full(len(firsts), np.nan)
        if keys is not None:
            found = ranks.on_main(lambda: cache.get(keys))
            scores[:] = [found.get(key, np.nan) for key in keys]
            if found:
                ranks.notify(
                    f"The scores of {len(found):,} of the {len(keys):,} {things} are in the cache, {cache.path}."
                )
        missing = np.flatnonzero(np.isnan(scores)).tolist()
        if not missing:
            return scores
        context = self.services.context(self.tokenizer)

        def work(indices: Sequence[int]) -> list[float]:
            numbers = [firsts[index] for index in indices]
            with global_generators_seeded(derive_seed(self.services.seed, scorer.kind, numbers)):
                return calls.score(scorer, list(inputs.select(numbers)), context, numbers) if numbers else []

        models = self.services.models() if self._uses_model(scorer) else None
        bar = tqdm(
            desc=f"Scoring {things}", total=len(firsts), initial=len(firsts) - len(missing), disable=ranks.index()
        )
        with bar, scorer.entered(), models.phase(backend.of(scorer)) if models else nullcontext():
            for indices, values in (models.in_chunks if models else ranks.in_chunks)(work, missing, _ROWS_PER_CHUNK):
                scores[list(indices)] = values
                if keys is not None:
                    new = {keys[index]: scores[index].item() for index in indices if not np.isnan(scores[index])}
                    ranks.on_main(lambda new=new: cache.put(new))  # type: ignore[misc]
                bar.update(len(indices))
        warning_counts = sum(ranks.gather(self.services.warning_counts), Counter[str]())
        self.services.warning_counts.clear()
        if warning_counts:
            ranks.warn(
                f"While scoring {things}: "
                + "; ".join(f"{count} {what}" for what, count in warning_counts.items())
                + "."
            )
        return scores


def _at_once(scorer: Plugin, inputs: Dataset) -> Scores | None:
    """For a scorer that can take whole columns. Anything but finite numbers is left to be reported row by row."""
    if scorer.traits.of_columns is None:
        return None
    table = inputs.with_format("arrow")[:] if inputs.format["type"] is None else None
    columns = [table[name].to_numpy() for name in scorer.traits.columns or ()] if table is not None else []
    if not columns or not all(column.dtype.kind in "iuf" and np.isfinite(column).all() for column in columns):
        return None
    return scorer.instance.of_columns(*(column.astype(np.float64) for column in columns))


def _fill_abstentions(scorer: Plugin, scores: Scores) -> Scores:
    """A row is never dropped, and the middle of the axis is where a wrong guess does least harm."""
    unscored = np.isnan(scores)
    if unscored.all():
        raise CurriError(f"The {scorer} could score no row. See its warnings for the cause.")
    if unscored.any():
        ranks.warn(f"The {scorer} could not score {unscored.sum():,} of {len(scores):,} rows. They get the median.")
    return np.where(unscored, np.nanmedian(scores), scores)


def with_prompts(dataset: Dataset) -> Dataset:
    """A conversation in `messages` gets a `prompt`: all that comes before its last answer."""
    if "prompt" in dataset.column_names or "messages" not in dataset.column_names:
        return dataset

    def split(messages: list[dict[str, Any]]) -> dict[str, Any]:
        answers = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
        return {"prompt": messages[: answers[-1]] if answers else messages}

    features = dataset.features.copy()
    features["prompt"] = features["messages"]
    return dataset.with_format(None).map(split, input_columns="messages", features=features, desc="Finding the prompts")


def select_inputs(scorer: Plugin, dataset: Dataset) -> Dataset:
    """The columns that `scorer` reads, or an error if one is missing."""
    dataset = dataset.with_format(None) if dataset.format["type"] not in (None, "custom") else dataset
    required = scorer.traits.columns
    if required is None:
        return dataset
    if missing := [column for column in required if column not in dataset.column_names]:
        raise CurriError(
            f"The {scorer} reads the columns {missing}, but the dataset has only {dataset.column_names}. "
            f"Add them, or name another with {scorer.kind}={{'name': 'column', 'column': ...}}."
        )
    wanted = {*required, *scorer.traits.optional_columns}
    return dataset.select_columns([column for column in dataset.column_names if column in wanted])


def _read(dataset: Dataset) -> Iterator[tuple[range, list[Row]]]:
    for start in range(0, len(dataset), _ROWS_PER_READ):
        columns = dataset[start : start + _ROWS_PER_READ]
        rows: list[Row] = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        yield range(start, start + len(rows)), rows
