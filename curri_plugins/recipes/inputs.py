"""Reads and splits the data for the commands, in the same way as `load_preferences` and `online_dataset`."""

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
from curri_plugins.base.text import IMAGE_COLUMNS, squashed
from curri_plugins.data import names
from curri_plugins.data.auditing.audit import serious_findings
from curri_plugins.data.auditing.questions import ADVICE, UNCHECKABLE, QuestionChecks
from curri_plugins.data.examples import resolve_filters
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.data.preferences import NoUsablePair, read_preferences, stream_preferences
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompt_parts import UnusedPromptColumns
from curri_plugins.data.prompts import read_prompt_rows, read_prompts
from curri_plugins.data.questions import QuestionLayout
from curri_plugins.data.readers.pairs import is_in_trls_format
from curri_plugins.data.reading import Reading
from curri_plugins.data.sources import is_loaded_by_datasets, is_saved, is_workbook, looks_like_hub_name
from curri_plugins.judges.answers.choosing import as_answer_judge
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.models.chat_template import split_off_prompt
from curri_plugins.recipes.settings import DATA, SAMPLING, given, wants_curriculum, wants_groups

_IMAGES = {*IMAGE_COLUMNS, "file_name", "file_names"}
# The fraction of the prompts that is held out if `--test_size` is not given.
_DEFAULT_SHARE = 0.05
# The minimum number of prompts for that default split.
_MIN_TO_SPLIT = 100
# Sampled rewards are noisy, so a run with a judge holds out this many prompts, if that is at most this share of them.
_HELD_OUT_WITH_JUDGE = 100
_MAX_SHARE_WITH_JUDGE = 0.2
# The maximum number of prompts that the default split holds out.
_MAX_HELD_OUT = 500
# The number of rows at the start of a streaming dataset that are audited.
_STREAM_ROWS_AUDITED = 1000
# The columns that our reader converts to other columns, and that are therefore not copied to its output.
_READ = {*map(squashed, (*names.ANY_PROMPT, *names.SYSTEM, *names.TOOLS, *names.RESPONSE, *names.RESPONSES))}


class QuestionsWithoutJudge(CurriError):
    """Raised when the data holds questions with answers, and no judge is set. `judge` is the one that fits them."""

    def __init__(self, judge: str) -> None:
        super().__init__(
            f"The data holds questions with answers, so a run needs a judge. Add `judge: {judge}` to the config."
        )
        self.judge = judge


def reading_options(options: argparse.Namespace, split: str | None = None) -> ReadingOptions:
    fields = (field.name for field in dataclasses.fields(ReadingOptions))
    reading = ReadingOptions(**given(options, *fields))
    return dataclasses.replace(reading, split=split or reading.split)


def stem(name: str) -> str:
    """Return the dataset's name without its folder and extension, for naming output files."""
    return Path(Path(name).resolve().name.removesuffix(".gz")).stem


def read_data(
    name: str, split: str | None, options: argparse.Namespace, config: str | None = None, streaming: bool = False
) -> Any:
    """Read preference pairs, or only prompts if the run has a judge. Streaming changes only when the rows are read."""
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
    """Convert a dataset that TRL's loader has loaded to the format that the run trains on.

    A dataset with images, or a streaming dataset in a run without groups, is returned unchanged if it is already in
    TRL's format and neither a judge nor a data flag is set.
    """
    first: dict[str, Any] = next(iter(dataset), {})
    reading = dataclasses.replace(reading_options(options), split=None)
    streaming = not isinstance(dataset, datasets.Dataset)
    may_stay = (streaming and not wants_groups(options)) or bool(_IMAGES & first.keys())
    if not may_stay or given(options, "judge", *DATA) or not is_in_trls_format(first):
        return _read(dataset, reading, options, keeps_all=True, streaming=streaming)
    if streaming:  # For a dataset that is not streamed, the run gives this warning later.
        left_out = UnusedPromptColumns(known=_IMAGES)
        left_out.see(
            first, *(first.get(name, "") for name in ("prompt", "chosen", "rejected")), tools=first.get("tools")
        )
        left_out.warn(
            "Only the first row was checked. To use system prompts and history, load the data without streaming."
        )
    return dataset


def read_pairs(
    source: Any,
    reading: ReadingOptions,
    options: argparse.Namespace,
    keeps_all: bool = False,
    reports_faults: bool = False,
    streaming: bool = False,
) -> Any:
    """Read preference data as the flags specify.

    Args:
        source: A file, a folder, a Hub name or a dataset.
        reading: The options for reading the source's rows.
        options: Our flags. Any column that a flag names is kept.
        keeps_all: Whether data in TRL's format also keeps its other columns, as it would in `trl dpo`.
        reports_faults: Whether to audit the data, and warn about serious findings.
        streaming: Whether to read the rows lazily, if the layout and the run's methods allow it.
    """
    scorers = [spec for spec in given(options, "prompt_scorer", "pair_scorer").values() if isinstance(spec, dict)]
    named = [*(spec["column"] for spec in scorers if "column" in spec), *given(options, "label_column").values()]
    keep = getattr(options, "keep", [])
    chosen = given(options, "pairs", "reader", "filters")
    chosen["keep"] = [*([keep] if isinstance(keep, str) else keep), *named]
    if wants_groups(options) and "pairs" not in chosen:
        chosen |= {"pairs": "list", "pairs_will_do": True}
    first_pass = Reading(source, reading)
    if "reader" not in options and (questions := QuestionLayout.of(first_pass)) and questions.answer_column:
        raise QuestionsWithoutJudge(questions.choose_judge())
    records = first_pass.records
    is_trls = is_in_trls_format(records.first)
    if keeps_all and is_trls:
        chosen["carry"] = [records.spellings.get(key, key) for key in records.first if squashed(key) not in _READ]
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
        "Every pair is a tie by its scores, so the scores are left out, and the pairs are used as they are labelled."
    )
    return dataset


def _can_stream(options: argparse.Namespace, is_trls: bool) -> bool:
    """Return whether the run can read its rows lazily. If not, a streaming dataset is first written to disk in full."""
    if not getattr(options, "has_max_steps", False):
        return False
    if wants_curriculum(options) or vars(options).get("test_size"):
        return False
    if wants_groups(options) or getattr(options, "listwise", False):
        return True
    # Pairs made from one ranking are adjacent and must be shuffled, but the trainer does not shuffle a stream.
    return is_trls and not given(options, *DATA, *SAMPLING, "picker", "label_column")


def with_prompts(dataset: Any) -> Any:
    """Return `dataset` with a `prompt` column. An implicit prompt is extracted from the responses, as in TRL."""
    if not isinstance(dataset, datasets.Dataset):
        raise CurriError("--test_size cannot split a streaming dataset. Remove one of the two.")
    return dataset if "prompt" in dataset.column_names else dataset.map(split_off_prompt)


def _read(source: Any, reading: ReadingOptions, options: argparse.Namespace, keeps_all: bool, streaming: bool) -> Any:
    if "judge" not in options:
        dataset = read_pairs(source, reading, options, keeps_all, reports_faults=True, streaming=streaming)
    elif unused := sorted(given(options, "pairs", "reader", "keep", "filters")):
        raise CurriError(f"Online sampling uses only the prompts, so --{unused[0]} has no effect. Remove it.")
    elif judge := as_answer_judge(options.judge):
        dataset = _read_questions(source, reading, judge)
    else:
        dataset = read_prompts(source, reading)
    if streaming and isinstance(dataset, datasets.Dataset):
        ranks.notify(
            "The data was read in full and cached on disk. Streaming needs --max_steps, and a layout and methods "
            "that do not need all rows at once."
        )
    return dataset


def _read_questions(source: Any, reading: ReadingOptions, judge: AnswerJudge) -> datasets.Dataset:
    """Read the questions that `judge` can check, and warn about those that it cannot, and about copies."""
    rows = read_prompt_rows(source, reading)
    checks = QuestionChecks(rows, judge)
    for name in (*UNCHECKABLE, "conflicting_answers", "duplicate"):
        if (finding := checks.findings[name]).count:
            example = finding.examples[0]
            note = f" ({example['note']})" if example["note"] else ""
            outcome = "They are left out." if name in UNCHECKABLE else ADVICE[name].why
            ranks.warn(
                f"{finding.count:,} of the {len(rows.dataset):,} rows: {ADVICE[name].title}, as at {example['place']}"
                f"{note}. {outcome} For more, run curri audit."
            )
    if sum(checks.findings[name].count for name in UNCHECKABLE) == len(rows.dataset):
        raise CurriError(
            f"The judge {judge.name!r} cannot parse any answer in the column {checks.column!r}. Pass another --judge, "
            "or name another column with --columns '{answer: NAME}'."
        )
    return checks.without(UNCHECKABLE)


def warn_of_truncation(longest: Any, max_length: float | None) -> None:
    """Warn about truncated rows. `longest` is the number of tokens in each row's prompt plus its longer response."""
    if max_length and (cut := int((longest > max_length).sum())):
        fits = int(np.quantile(longest, 0.95, method="inverted_cdf"))
        ranks.warn(
            f"{cut:,} of the {len(longest):,} rows are cut at max_length={max_length}, so the model sees only a part "
            f"of what was judged. {fits:,} would fit 95% of them. For more, run curri audit --tokenizer."
        )


def warn_of_leaks(training: Any, test: Any) -> None:
    """Warn if any prompt of the evaluation data is also in the training data."""
    if all(isinstance(each, datasets.Dataset) and "prompt" in each.column_names for each in (training, test)):
        trained = set(map(question_key, training["prompt"]))
        if leaked := sum(question_key(prompt) in trained for prompt in test["prompt"]):
            ranks.warn(
                f"{leaked:,} of the {len(test):,} evaluation rows have a prompt that is also trained on, so the "
                "results will be optimistic. Remove them with curri audit --eval_data --output."
            )


def _load_as_trl_does(name: str, split: str, config: str | None = None, streaming: bool = False) -> Any:
    try:
        splits = datasets.load_dataset(name, name=config, streaming=streaming)
    except Exception as error:  # The Hub client raises many exception types with no common base class.
        raise CurriError(f"{name!r} is not a file, and could not be loaded as a dataset: {error}") from error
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

    A run with a judge holds out at least 100 prompts, or a fifth of them if that is fewer.

    Args:
        dataset: The dataset to split.
        options: Our flags, for `--test_size`.
        seed: The random seed for choosing the held-out prompts.
        earlier: The hashes of the prompts that a resumed run held out before. The same prompts are held out again.

    Returns:
        The training rows, the evaluation rows, and the hashes of the held-out prompts. The last two are None if nothing
        is held out.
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
        chosen = _choose_held_out(families, share, seed, has_judge="judge" in options)
        held = {each for each, family in zip(digests, families, strict=True) if family in chosen}
    if not held:
        return dataset, None, None
    is_trained = [each not in held for each in digests]
    # Earlier releases could train on another spelling of a held-out prompt.
    trained_families = set(itertools.compress(families, is_trained))
    is_unseen = [family not in trained_families for family in families]
    if left_out := len(dataset) - sum(is_trained) - sum(is_unseen):
        ranks.warn(
            f"{left_out:,} held-out rows are not evaluated on: the training data has the same prompts with other case "
            "or spacing."
        )
    return select(dataset, is_trained), select(dataset, is_unseen), sorted(held)


def _choose_held_out(families: list[str], share: float | None, seed: int, has_judge: bool) -> set[str]:
    order = shuffled(families, seed)
    if share is None and len(order) < _MIN_TO_SPLIT:
        return set()
    count = min(round(_DEFAULT_SHARE * len(order)), _MAX_HELD_OUT) if share is None else round(share * len(order))
    if share is None and has_judge:
        count = max(count, min(_HELD_OUT_WITH_JUDGE, round(_MAX_SHARE_WITH_JUDGE * len(order))))
    chosen = set(order[: max(1, count)])
    if len(chosen) == len(order):
        raise CurriError(f"--test_size {share} leaves none of the {len(order)} prompts to train on. Lower it.")
    return chosen


def opening_digests(prompts: Iterable[Any]) -> list[str]:
    """Return a hash of the exact text of each prompt's first user turn."""
    return [digest(opening(prompt)) for prompt in prompts]


def openings(dataset: Any) -> list[str]:
    """Return a hash of each row's first user turn, ignoring case and spacing.

    Rows with the same hash stay on the same side of a split.
    """
    firsts = [opening(prompt) for prompt in dataset["prompt"]]
    spellings: dict[int, str] = {}
    return [spellings.setdefault(opening_key(first), digest(first)) for first in firsts]


def shuffled(openings: Iterable[str], seed: int) -> list[str]:
    """Return the distinct openings in a random order."""
    return stream(seed, "hold out").permutation(sorted(set(openings))).tolist()


def select(dataset: Any, are_kept: Iterable[bool]) -> Any:
    return take(dataset, [row for row, is_kept in enumerate(are_kept) if is_kept])


def opening(prompt: Any) -> Any:
    """Return a prompt's opening: its first user message or, for plain text, the part before the first answer."""
    if isinstance(prompt, str):
        return prompt.partition("\n\nAssistant:")[0]
    return next((message for message in prompt if message["role"] == "user"), prompt)


def opening_key(first: Any) -> int:
    """Return a hash of a prompt's opening that ignores case and spacing."""
    return question_key([first] if isinstance(first, dict) else first)
