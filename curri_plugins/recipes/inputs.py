"""Reads and splits the data of the commands. All read it as `load_preferences` and `online_dataset` do."""

import argparse
import dataclasses
import itertools
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from curri_plugins.base import ranks
from curri_plugins.base.arrays import take
from curri_plugins.base.checks import Share, check
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.seeds import digest, stream
from curri_plugins.base.text import IMAGE_COLUMNS
from curri_plugins.data import names
from curri_plugins.data.auditing.audit import serious_findings
from curri_plugins.data.examples import resolve_filters
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.data.preferences import NoUsablePair, read_preferences, stream_preferences
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompt_parts import UnusedPromptColumns
from curri_plugins.data.prompts import read_prompts
from curri_plugins.data.readers.pairs import is_in_trls_format
from curri_plugins.data.reading import Reading
from curri_plugins.data.sources import is_loaded_by_datasets, is_saved, is_workbook, looks_like_hub_name
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.recipes.settings import DATA, SAMPLING, given, wants_curriculum, wants_groups

_IMAGES = {*IMAGE_COLUMNS, "file_name", "file_names"}
# By default this share of the prompts is held out, if there are at least so many, and at most so many are.
_DEFAULT_SHARE = 0.05
_MIN_TO_SPLIT = 100
_MAX_HELD_OUT = 500
_STREAM_ROWS_AUDITED = 1000
# The columns that our reader turns into others.
_READ = {*map(names.squashed, (*names.ANY_PROMPT, *names.SYSTEM, *names.TOOLS, *names.RESPONSE, *names.RESPONSES))}


def reading_options(options: argparse.Namespace, split: str | None = None) -> ReadingOptions:
    fields = (field.name for field in dataclasses.fields(ReadingOptions))
    reading = ReadingOptions(**given(options, *fields))
    return dataclasses.replace(reading, split=split or reading.split)


def stem(name: str) -> str:
    """Return the data's name without its folder and extension, for the files that are made from it."""
    return Path(Path(name).resolve().name.removesuffix(".gz")).stem


def read_data(
    name: str, split: str | None, options: argparse.Namespace, config: str | None = None, streaming: bool = False
) -> Any:
    """Read pairs, or prompts if there is a judge to sample for. Streaming changes when rows are read, not how."""
    path = Path(name).expanduser()
    reading = reading_options(options, None if split == "train" else split)
    if config and path.is_file():
        raise CurriError(f"{name} is a single file, so --dataset_config {config} has no effect. Remove it.")
    if config or _needs_trls_loader(name, reading, streaming):
        dataset = convert(_load_as_trl_does(name, split or "train", config, streaming), options)
        dataset.info.dataset_name = name
        return dataset
    return _read(name, reading, options, keeps_all=path.is_dir(), streaming=streaming)


def _needs_trls_loader(name: str, reading: ReadingOptions, streaming: bool) -> bool:
    """Return whether `datasets.load_dataset` has to load the data, as for a hub name or a folder of images."""
    path = Path(name).expanduser()
    if not path.exists():
        return streaming or looks_like_hub_name(name)
    if path.is_file() or is_saved(path):
        return False
    if streaming and is_loaded_by_datasets(path):
        return True
    return bool(_IMAGES & Reading(name, reading, of_prompts=True).records.first.keys())


def convert(dataset: Any, options: argparse.Namespace) -> Any:
    """Read a dataset that TRL's loader has loaded. Images, and a stream of pairs, stay if TRL can train on them."""
    first: dict[str, Any] = next(iter(dataset), {})
    reading = dataclasses.replace(reading_options(options), split=None)
    streaming = not isinstance(dataset, datasets.Dataset)
    may_stay = (streaming and not wants_groups(options)) or bool(_IMAGES & first.keys())
    if not may_stay or given(options, "judge", *DATA) or not is_in_trls_format(first):
        return _read(dataset, reading, options, keeps_all=True, streaming=streaming)
    if streaming:  # For a whole dataset, the run itself warns.
        left_out = UnusedPromptColumns(known=_IMAGES)
        left_out.see(
            first, *(first.get(name, "") for name in ("prompt", "chosen", "rejected")), tools=first.get("tools")
        )
        left_out.warn("Only the first row was looked at. Without streaming, system text and history are used.")
    return dataset


def read_pairs(
    source: Any,
    reading: ReadingOptions,
    options: argparse.Namespace,
    keeps_all: bool = False,
    reports_faults: bool = False,
    streaming: bool = False,
) -> Any:
    """Read preferences. A column that a flag names is kept and, with `keeps_all`, any that `trl dpo` would keep."""
    scorers = [spec for spec in given(options, "prompt_scorer", "pair_scorer").values() if isinstance(spec, dict)]
    named = [*(spec["column"] for spec in scorers if "column" in spec), *given(options, "label_column").values()]
    keep = getattr(options, "keep", [])
    chosen = given(options, "pairs", "reader", "filters")
    chosen["keep"] = [*([keep] if isinstance(keep, str) else keep), *named]
    if wants_groups(options) and "pairs" not in chosen:
        chosen |= {"pairs": "list", "pairs_will_do": True}
    records = Reading(source, reading).records
    is_trls = is_in_trls_format(records.first)
    if keeps_all and is_trls:
        chosen["carry"] = [records.spellings.get(key, key) for key in records.first if names.squashed(key) not in _READ]
    chosen["filters"] = resolve_filters(chosen.get("filters", ()))
    wanted = PairOptions(**chosen)
    read = stream_preferences if streaming and _can_stream(options, is_trls) else read_preferences
    try:
        dataset = read(source, reading, wanted)
        is_whole = isinstance(dataset, datasets.Dataset)
        audited = reading if is_whole else dataclasses.replace(reading, first_rows=_STREAM_ROWS_AUDITED)
        for line in serious_findings(source, audited, wanted) if reports_faults and ranks.is_main() else ():
            warn(f"{line} For more, run curri audit.")
        return dataset
    except NoUsablePair:
        if not (is_trls and "score_chosen" in records.first):
            raise
    unscored = {**(reading.columns or {}), "score_chosen": None, "score_rejected": None}
    dataset = read(source, dataclasses.replace(reading, columns=unscored), wanted)
    ranks.warn(
        "Every pair is a tie by its scores, so the scores are left out, and the pairs used as they are labelled."
    )
    return dataset


def _can_stream(options: argparse.Namespace, is_trls: bool) -> bool:
    """Return whether the run can take its rows as they are needed. Otherwise a stream is read whole, to disk."""
    if not getattr(options, "has_max_steps", False):
        return False
    if wants_curriculum(options) or vars(options).get("test_size"):
        return False
    if wants_groups(options) or getattr(options, "listwise", False):
        return True
    # Pairs that are made from one ranking are adjacent, so they need the shuffling that only a whole dataset gets.
    return is_trls and not given(options, *DATA, *SAMPLING, "picker", "label_column")


def with_prompts(dataset: Any) -> Any:
    """Return `dataset` with the prompt column that TRL would make."""
    if not isinstance(dataset, datasets.Dataset):
        raise CurriError("--test_size cannot split a streaming dataset. Remove one of the two.")
    return dataset if "prompt" in dataset.column_names else dataset.map(split_off_prompt)


def _read(source: Any, reading: ReadingOptions, options: argparse.Namespace, keeps_all: bool, streaming: bool) -> Any:
    if "judge" not in options:
        dataset = read_pairs(source, reading, options, keeps_all, reports_faults=True, streaming=streaming)
    elif unused := sorted(given(options, "pairs", "reader", "keep", "filters")):
        raise CurriError(f"Online sampling uses only the prompts, so --{unused[0]} has no effect. Remove it.")
    else:
        dataset = read_prompts(source, reading)
    if streaming and isinstance(dataset, datasets.Dataset):
        ranks.notify(
            "The data was read whole, to disk. Streaming needs --max_steps, and a layout and methods that do not need "
            "all rows at once."
        )
    return dataset


def warn_of_truncation(longest: Any, max_length: float | None) -> None:
    """Warn of rows that are cut. `longest` has each row's tokens: its prompt with its longer response."""
    if max_length and (cut := int((longest > max_length).sum())):
        fits = int(np.quantile(longest, 0.95, method="inverted_cdf"))
        ranks.warn(
            f"{cut:,} of the {len(longest):,} rows are cut at max_length={max_length}, so the model sees only a part "
            f"of what was judged. {fits:,} would fit 95% of them. For more, run curri audit --tokenizer."
        )


def warn_of_leaks(training: Any, test: Any) -> None:
    if all(isinstance(each, datasets.Dataset) and "prompt" in each.column_names for each in (training, test)):
        trained = set(map(question_key, training["prompt"]))
        if leaked := sum(question_key(prompt) in trained for prompt in test["prompt"]):
            ranks.warn(f"{leaked:,} of the {len(test):,} evaluation rows have a prompt that is also trained on.")


def _load_as_trl_does(name: str, split: str, config: str | None = None, streaming: bool = False) -> Any:
    try:
        splits = datasets.load_dataset(name, name=config, streaming=streaming)
    except Exception as error:  # The hub's client has many kinds, and no common base.
        raise CurriError(f"{name!r} is no file, and could not be loaded as a dataset: {error}") from error
    if split not in splits:
        raise CurriError(f"{name} has the splits {list(splits)}, but not {split!r}. Choose one of them.")
    return splits[split]


def has_no_test_split(name: str | None, eval_strategy: str) -> bool:
    """Return whether the trainer would have no evaluation data."""
    path = Path(name or "").expanduser()
    return eval_strategy == "no" or (path.is_file() and not is_workbook(path))


def hold_out(
    dataset: Any, options: argparse.Namespace, seed: int, earlier: Collection[str] = ()
) -> tuple[Any, Any, list[str] | None]:
    """Split the data by prompt. By default 5% of the prompts are held out, if there are 100 or more, up to 500.

    Args:
        dataset: The rows.
        options: Our flags, for `--test_size`.
        seed: Chooses the prompts.
        earlier: The digests of the prompts that a resumed run has held out so far. They overrule the seed.

    Returns:
        The rows to train on, those to evaluate on, and the digests of the prompts that were held out. The last two are
        None if nothing is held out.
    """
    share = getattr(options, "test_size", None)
    check("test_size", share, Share | None)
    can_be_split = isinstance(dataset, datasets.Dataset) and not _IMAGES & set(dataset.column_names)
    if share == 0 or (share is None and not can_be_split):
        return dataset, None, None
    dataset = with_prompts(dataset)
    digests = opening_digests(dataset["prompt"])
    families = openings(dataset)
    held = set(earlier).intersection(digests)
    if not held:
        chosen = _choose_held_out(families, share, seed)
        held = {each for each, family in zip(digests, families, strict=True) if family in chosen}
    if not held:
        return dataset, None, None
    is_trained = [each not in held for each in digests]
    # Earlier releases could train on another spelling of a held-out prompt.
    trained_families = set(itertools.compress(families, is_trained))
    is_unseen = [family not in trained_families for family in families]
    if left_out := len(dataset) - sum(is_trained) - sum(is_unseen):
        ranks.warn(f"{left_out:,} held-out rows are not evaluated on: the run trains on another spelling of them.")
    return select(dataset, is_trained), select(dataset, is_unseen), sorted(held)


def _choose_held_out(families: list[str], share: float | None, seed: int) -> set[str]:
    order = shuffled(families, seed)
    if share is None and len(order) < _MIN_TO_SPLIT:
        return set()
    count = min(round(_DEFAULT_SHARE * len(order)), _MAX_HELD_OUT) if share is None else round(share * len(order))
    chosen = set(order[: max(1, count)])
    if len(chosen) == len(order):
        raise CurriError(f"--test_size {share} leaves none of the {len(order)} prompts to train on. Lower it.")
    return chosen


def opening_digests(prompts: Iterable[Any]) -> list[str]:
    """Return a digest of how each prompt begins, exactly as it is spelt."""
    return [digest(opening(prompt)) for prompt in prompts]


def openings(dataset: Any) -> list[str]:
    """Return a digest of how each row's prompt begins, ignoring case and spacing. A split keeps such rows together."""
    firsts = [opening(prompt) for prompt in dataset["prompt"]]
    spellings: dict[int, str] = {}
    return [spellings.setdefault(opening_key(first), digest(first)) for first in firsts]


def shuffled(openings: Iterable[str], seed: int) -> list[str]:
    """Return the distinct openings in a random order."""
    return stream(seed, "hold out").permutation(sorted(set(openings))).tolist()


def select(dataset: Any, are_kept: Iterable[bool]) -> Any:
    return take(dataset, [row for row, is_kept in enumerate(are_kept) if is_kept])


def opening(prompt: Any) -> Any:
    """Return the user's first message, or the text up to the first answer."""
    if isinstance(prompt, str):
        return prompt.partition("\n\nAssistant:")[0]
    return next((message for message in prompt if message["role"] == "user"), prompt)


def opening_key(first: Any) -> int:
    return question_key([first] if isinstance(first, dict) else first)
