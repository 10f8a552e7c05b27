"""Runs scorers over a dataset, inside a run or ahead of it with `score_prompts` and `score_pairs`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Scores
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.base.text import DIFFICULTY_COLUMNS, PROMPT_COLUMNS, Row, Text, as_row, is_chat
from curri_plugins.curriculum.margin import AdapterSettings, HeldOutTrainer
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import likelihood
from curri_plugins.models.generation.draw import Decoding, Request, fit_to_context
from curri_plugins.models.generation.models import Models, backend_of
from curri_plugins.models.loading import load_models, open_chat_tokenizer
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import (
    POLICY,
    GenerationContext,
    GenerationRequest,
    Generator,
    Sample,
    ScoringContext,
)
from curri_plugins.plugins.resolve import Plugin, Spec, resolve
from curri_plugins.settings import CurriculumSettings

# The number of rows that are read from the dataset at once.
_ROWS_PER_READ = 4096
# The number of rows that each process scores between two writes to the cache.
_ROWS_PER_CHUNK = 64


def score_prompts(
    dataset: Dataset,
    model: Any,
    scorer: Spec = CurriculumSettings.prompt_scorer,
    *,
    tokenizer: Any = None,
    seed: int = 42,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Add a `prompt_complexity` column to a dataset, which `CurriculumCallback` then uses instead of scoring.

    Args:
        dataset: A `Dataset` with a `prompt` or a `messages` column.
        model: The model that training will start from: a Hub name, a folder or an instance. It may be `None` if the
            scorer samples through a server.
        scorer: The prompt scorer.
        tokenizer: The model's tokenizer. By default, the one saved with the model.
        seed: The random seed. The default equals the trainer's, so that both share their cached scores.
        cache_dir: The folder of the cache. By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.

    Returns:
        The dataset with the new column, in which higher means harder.

    Example:
        ```python
        dataset = score_prompts(dataset, "Qwen/Qwen2.5-0.5B-Instruct", scorer="perplexity_spread")
        ```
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
    """Add a `distinguishability` column to a dataset, which `CurriculumCallback` then uses instead of scoring.

    Args:
        dataset: A preference `Dataset`, with `chosen` and `rejected` columns.
        model: The model that training will start from: a Hub name, a folder or an instance. It may be `None` if the
            scorer needs no model.
        scorer: The pair scorer.
        tokenizer: The model's tokenizer. By default, the one saved with the model.
        seed: The random seed. The default equals the trainer's, so that both share their cached scores.
        cache_dir: The folder of the cache. By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.

    Returns:
        The dataset with the new column, in which higher means easier.

    Example:
        ```python
        dataset = score_pairs(dataset, "Qwen/Qwen2.5-0.5B-Instruct", scorer="reference_margin")
        ```
    """
    return _add_column(
        dataset, DIFFICULTY_COLUMNS[1], resolve("pair_scorer", scorer), model, tokenizer, seed, cache_dir
    )


class ScoringServices:
    """Implements the functions of a `ScoringContext`.

    `models` and `chat_tokenizer` are called only if a scorer needs them, so that reading a column works with any
    trainer.
    """

    def __init__(self, models: Callable[[], Models], chat_tokenizer: Callable[[], ChatTokenizer], seed: int) -> None:
        self.models = models
        self.chat_tokenizer = chat_tokenizer
        self.seed = seed
        self.warning_counts: Counter[str] = Counter()
        """How often each problem has occurred, for one warning at the end of scoring."""

    def context(self, tokenizer: object) -> ScoringContext:
        return ScoringContext(tokenizer, self.seed, self.encode, self.generate, self.log_probs)

    def encode(self, prompt: Text | Row) -> list[int]:
        return self.chat_tokenizer().encode(prompt)

    @checked
    def generate(
        self,
        prompts: Sequence[Text | Row],
        *,
        samples: Count = 1,
        max_new_tokens: Count = 128,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Generator | None = None,
    ) -> list[list[Sample]]:
        decoding = Decoding(temperature, top_k, top_p)
        requests = []
        for row in map(as_row, prompts):
            # With an external generator, there may be no local tokenizer.
            ids = None if generator else self.encode(row)
            seed = derive_seed(self.seed, ids or [row.get(column) for column in PROMPT_COLUMNS])
            requests += [
                GenerationRequest(row, derive_seed(seed, number), max_new_tokens, POLICY, ids)
                for number in range(samples)
            ]

        def sample_locally(batch: Sequence[GenerationRequest]) -> list[Sample]:
            return self.models().sample([self._engine_request(request) for request in batch], decoding)

        if generator:
            context = GenerationContext(temperature, top_k, top_p, sample_locally)
            drawn = calls.generate(resolve("generator", generator), requests, context)
        else:
            drawn = sample_locally(requests)
        groups = [drawn[start : start + samples] for start in range(0, len(drawn), samples)]
        self.warning_counts["empty responses"] += sum(not sample.text for sample in drawn)
        self.warning_counts["prompts whose samples were all the same"] += sum(
            samples > 1 and len({(sample.text, *sample.token_ids) for sample in group}) == 1 for group in groups
        )
        return groups

    def log_probs(self, prompts: Sequence[Text | Row], responses: Sequence[Text]) -> list[list[float]]:
        prompt_ids = []
        response_ids = []
        for text, answer in zip(prompts, responses, strict=True):
            prompt, (response,) = self.chat_tokenizer().encode_responses(text, [answer])
            kept, token_budget = self._fit(prompt, len(response))
            prompt_ids.append(kept)
            response_ids.append(response[:token_budget])
        return likelihood.log_probs(self.models().policy, prompt_ids, response_ids)

    def _engine_request(self, request: GenerationRequest) -> Request:
        kept, token_budget = self._fit(request.prompt_ids or self.encode(request.row), request.max_new_tokens)
        return Request(tuple(kept), request.seed, token_budget, is_chat=is_chat(request.row))

    def _fit(self, prompt: Sequence[int], new_tokens: int) -> tuple[Sequence[int], int]:
        """Truncate a prompt and its number of new tokens to the model's context, and count the truncation."""
        context = self.models().context_length
        kept, token_budget = fit_to_context(prompt, new_tokens, context)
        is_cut = len(kept) < len(prompt) or token_budget < new_tokens
        self.warning_counts[f"sequences cut to fit the model's context of {context} tokens"] += is_cut
        return kept, token_budget


@dataclass
class Scoring:
    """Runs scorers over datasets, with caching, and divides the work among the processes."""

    services: ScoringServices
    tokenizer: Any
    cache_dir: str | os.PathLike[str] | None = None
    training: AdapterSettings = dataclasses.field(default_factory=AdapterSettings)

    def score(self, scorer: Plugin | None, dataset: Dataset) -> Scores:
        """Return a score for each row, or zeros without a scorer. All processes must call this with the same rows."""
        if scorer is None:
            return np.zeros(len(dataset))
        inputs = select_inputs(scorer, dataset)
        scores = _score_whole_columns(scorer, inputs)
        if scores is not None:
            return scores
        if scorer.traits.needs_all_rows:
            scores = self._score_together(scorer, inputs)
        elif scorer.traits.cheap:
            context = self.services.context(self.tokenizer)
            scores = np.concatenate(
                [calls.score(scorer, rows, context, numbers) for numbers, rows in _read_batches(inputs)]
            )
        else:
            firsts, keys, distinct_of_row = self._find_distinct(scorer, inputs)
            scores = self._score_distinct(scorer, inputs, firsts, keys)[distinct_of_row]
        return _fill_abstentions(scorer, scores)

    def _uses_model(self, scorer: Plugin) -> bool:
        if scorer.traits.uses_model is not None:
            return scorer.traits.uses_model
        # Without a model, a scorer that does not declare this is still tried. It raises an error if it asks for one.
        return self.tokenizer is not None

    def _score_together(self, scorer: Plugin, inputs: Dataset) -> Scores:
        """Score all rows in one call, for a scorer with `needs_all_rows`."""
        models = self.services.models()
        held_out = HeldOutTrainer(models, self.training, self.services.seed, Cache("scores", self.cache_dir))
        context = dataclasses.replace(self.services.context(self.tokenizer), held_out_margins=held_out)
        with scorer.entered(), models.phase(), global_generators_seeded(derive_seed(self.services.seed, scorer.kind)):
            return np.array(calls.score(scorer, inputs, context, range(len(inputs))))

    def _find_distinct(self, scorer: Plugin, inputs: Dataset) -> tuple[list[int], list[str] | None, list[int]]:
        """Find the distinct inputs, so that each is scored only once.

        Returns:
            The first row with each distinct input, the cache key of each (None if the scorer cannot be cached), and
                each row's index among the distinct inputs.
        """
        by_prompt = scorer.kind == "prompt_scorer" and scorer.traits.columns is None and "prompt" in inputs.features
        own_key = scorer.cache_key()
        if own_key is not None and self._uses_model(scorer):
            models = self.services.models()
            model = fingerprint(models.policy.module), models.chat_tokenizer.fingerprint(is_chat(inputs[0]))
            own_key = digest(own_key, self.services.seed, *model)
        elif own_key is not None:
            own_key = digest(own_key, self.services.seed)
        indices: dict[str, int] = {}
        firsts: list[int] = []
        keys: list[str] = []
        distinct_of_row: list[int] = []
        for numbers, rows in _read_batches(inputs):
            for number, row in zip(numbers, rows, strict=True):
                key = digest(own_key, row)
                identity = digest([row.get(column) for column in PROMPT_COLUMNS]) if by_prompt else key
                distinct_of_row.append(indices.setdefault(identity, len(indices)))
                if len(indices) > len(firsts):
                    firsts.append(number)
                    keys.append(key)
        return firsts, None if own_key is None else keys, distinct_of_row

    def _score_distinct(self, scorer: Plugin, inputs: Dataset, firsts: list[int], keys: list[str] | None) -> Scores:
        """Score the rows `firsts`. Scores are read from the cache if possible, and written to it in chunks."""
        noun = "prompts" if scorer.kind == "prompt_scorer" else "pairs"
        cache = Cache("scores", self.cache_dir)
        scores = np.full(len(firsts), np.nan)
        if keys is not None:
            found = ranks.on_main(lambda: cache.get(keys))
            scores[:] = [found.get(key, np.nan) for key in keys]
            if found:
                ranks.notify(
                    f"The scores of {len(found):,} of the {len(keys):,} {noun} are in the cache, {cache.path}."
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
        bar = tqdm(desc=f"Scoring {noun}", total=len(firsts), initial=len(firsts) - len(missing), disable=ranks.index())
        in_chunks = models.in_chunks if models else ranks.in_chunks
        with bar, scorer.entered(), models.phase(backend_of(scorer)) if models else nullcontext():
            for indices, values in in_chunks(work, missing, _ROWS_PER_CHUNK):
                scores[list(indices)] = values
                if keys is not None:
                    new = {keys[index]: scores[index].item() for index in indices if not np.isnan(scores[index])}
                    ranks.on_main(lambda new=new: cache.put(new))  # type: ignore[misc]
                bar.update(len(indices))
        warning_counts = sum(ranks.gather(self.services.warning_counts), Counter[str]())
        self.services.warning_counts.clear()
        if warning_counts:
            problems = "; ".join(f"{count} {problem}" for problem, count in warning_counts.items())
            ranks.warn(f"While scoring {noun}: {problems}.")
        return scores


def open_scoring(
    model: Any,
    tokenizer: Any,
    seed: int,
    cache_dir: str | os.PathLike[str] | None,
    scorers: Sequence[Plugin | None],
    training: AdapterSettings | None = None,
) -> Scoring:
    """Load what `scorers` need: the model, or only its tokenizer. If `model` is None, scorers that need it fail."""
    if model is None:
        return Scoring(ScoringServices(_no_model, _no_model, seed), None, cache_dir)
    needs_weights = any(scorer and scorer.traits.uses_model is not False for scorer in scorers)
    if isinstance(model, str | os.PathLike) and tokenizer is None and not needs_weights:
        chat_tokenizer = open_chat_tokenizer(model)
        return Scoring(ScoringServices(_no_model, lambda: chat_tokenizer, seed), chat_tokenizer.tokenizer, cache_dir)
    return scoring_from_models(load_models("model", model, tokenizer), seed, cache_dir, training)


def scoring_from_models(
    models: Models, seed: int, cache_dir: str | os.PathLike[str] | None, training: AdapterSettings | None = None
) -> Scoring:
    """Return a `Scoring` that uses models that are already loaded."""
    return Scoring(
        ScoringServices(lambda: models, lambda: models.chat_tokenizer, seed),
        models.chat_tokenizer.tokenizer,
        cache_dir,
        training or AdapterSettings(),
    )


def with_scores(dataset: Dataset, column: str, scorer: Plugin, scoring: Scoring) -> Dataset:
    """Return `dataset` with the scorer's scores in `column`, which is replaced if it exists."""
    unscored = dataset.remove_columns(column) if column in dataset.column_names else dataset
    is_implicit = "prompt" not in unscored.column_names and {"chosen", "rejected"} <= set(unscored.column_names)
    inputs = unscored.map(split_off_prompt) if is_implicit else with_prompts(unscored)
    return unscored.add_column(column, scoring.score(scorer, inputs))


def with_prompts(dataset: Dataset) -> Dataset:
    """Add a `prompt` column to a dataset of `messages`: everything before the last assistant message."""
    if "prompt" in dataset.column_names or "messages" not in dataset.column_names:
        return dataset

    def split(messages: list[dict[str, Any]]) -> dict[str, Any]:
        answers = [number for number, message in enumerate(messages) if number and message["role"] == "assistant"]
        return {"prompt": messages[: answers[-1]] if answers else messages}

    features = dataset.features.copy()
    features["prompt"] = features["messages"]
    return dataset.with_format(None).map(split, input_columns="messages", features=features, desc="Finding the prompts")


def select_inputs(scorer: Plugin, dataset: Dataset) -> Dataset:
    """Return the columns that `scorer` reads, and raise an error if a required one is missing."""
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


def _add_column(
    dataset: Any, column: str, scorer: Plugin, model: Any, tokenizer: Any, seed: int, cache_dir: Any
) -> Dataset:
    function = "score_prompts" if scorer.kind == "prompt_scorer" else "score_pairs"
    if not isinstance(dataset, Dataset):
        raise CurriError(f"{function} takes a datasets.Dataset, not a {type(dataset).__name__}. Pass one split.")
    if not len(dataset):
        raise CurriError(f"{function} was given a dataset with no rows.")
    return with_scores(dataset, column, scorer, open_scoring(model, tokenizer, seed, cache_dir, [scorer]))


def _score_whole_columns(scorer: Plugin, inputs: Dataset) -> Scores | None:
    """Score all rows at once with the scorer's `of_columns`, or return None if that is not possible.

    Columns that hold anything but finite numbers are scored row by row instead, so that an error can name the row.
    """
    if scorer.traits.of_columns is None or inputs.format["type"] is not None:
        return None
    table = inputs.with_format("arrow")[:]
    columns = [table[name].to_numpy() for name in scorer.traits.columns or ()]
    if not columns or not all(column.dtype.kind in "iuf" and np.isfinite(column).all() for column in columns):
        return None
    return scorer.instance.of_columns(*(column.astype(np.float64) for column in columns))


def _fill_abstentions(scorer: Plugin, scores: Scores) -> Scores:
    """Give unscored rows the median. No row is dropped, and a wrong guess does least harm in the middle."""
    unscored = np.isnan(scores)
    if unscored.all():
        raise CurriError(f"The {scorer} could score no row. See its warnings for the cause.")
    if unscored.any():
        ranks.warn(
            f"The {scorer} could not score {unscored.sum():,} of {len(scores):,} rows. They get the median score. See "
            "the scorer's warnings for the cause."
        )
    return np.where(unscored, np.nanmedian(scores), scores)


def _read_batches(dataset: Dataset) -> Iterator[tuple[range, list[Row]]]:
    for start in range(0, len(dataset), _ROWS_PER_READ):
        columns = dataset[start : start + _ROWS_PER_READ]
        rows: list[Row] = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        yield range(start, start + len(rows)), rows


def _no_model() -> NoReturn:
    raise CurriError("This scorer needs the model that training will start from. Name it, as with --model.")
