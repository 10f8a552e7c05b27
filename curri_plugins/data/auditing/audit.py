"""Audits preference data or questions with answers, and writes a cleaned copy of it."""

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.base.checks import Count, check, check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.margin import AdapterSettings
from curri_plugins.curriculum.scoring import open_scoring
from curri_plugins.data.auditing import findings, questions
from curri_plugins.data.auditing.checks import Checks, Comparisons, Truncation, find_outlying_scores, find_suspects
from curri_plugins.data.auditing.page import write_audit_page
from curri_plugins.data.examples import resolve_filters
from curri_plugins.data.options import Columns, PairOptions, Quoting, ReadingOptions
from curri_plugins.data.preferences import PAIRINGS, read_preferences
from curri_plugins.data.prompts import located_prompts, read_prompt_rows
from curri_plugins.data.questions import QuestionLayout
from curri_plugins.data.reading import Reading
from curri_plugins.data.table import OUTPUT_FORMATS, write_dataset
from curri_plugins.judges.answers.choosing import ANSWER_JUDGES, as_answer_judge
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.plugins.protocols import Example
from curri_plugins.plugins.resolve import Spec, resolve

# The filters that are always applied to the cleaned copy.
CLEANING_FILTERS = ("empty", "contradiction", "cycle", "duplicate", "identical", "tie")
# The filters whose results every audit reports.
_AUDITED_FILTERS = (*CLEANING_FILTERS, "foreign_turn", "against_scores", "stock_response", "near_duplicate")
# The filters for `serious_findings`, which cost little more than reading the data.
_CHEAP_FILTERS = ("empty", "contradiction", "duplicate")
# The arguments of `audit` that apply only to preference data.
_FOR_PREFERENCES = ("model", "tokenizer", "filters", "pairs", "keep", "reader")

PathLike = str | os.PathLike[str]


def audit(
    source: Any,
    eval_data: Any = None,
    model: Any = None,
    max_length: int | None = None,
    output: PathLike | None = None,
    *,
    tokenizer: Any = None,
    page: PathLike | None = None,
    filters: Sequence[Spec] = (),
    pairs: str | None = None,
    keep: Sequence[str] = (),
    columns: Columns | None = None,
    split: str | None = None,
    eval_split: str | None = None,
    reader: Spec | None = None,
    chat: bool = False,
    encoding: str = "utf-8",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    quoting: Quoting = "auto",
    count_from: int | None = None,
    judge: Spec | None = None,
    pair_scorer: Spec | None = None,
    seed: int = 42,
    cache_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Find problems in preference data or in questions with answers, and optionally write a cleaned copy.

    Args:
        source: A file, a folder, the name of a dataset on the Hub or a `Dataset`, in any layout that `load_preferences`
            reads, or with questions and answers as `online_dataset` reads them.
        eval_data: Preference data or prompts, which are checked for prompts that are also in `source`.
        model: A model with which to find the labels most likely to be wrong. It is trained briefly for this, and is
            left unchanged.
        max_length: The trainer's `max_length`, for counting truncated rows. Defaults to 1024. Needs `tokenizer` or
            `model`.
        output: A `.jsonl` or `.parquet` file for the cleaned rows. Dropped rows are written to `*.dropped.jsonl`.
        tokenizer: The tokenizer for the checks on tokens. Defaults to the model's.
        page: An `.html` file for the findings, with plots.
        filters: Additional filters to apply to the output.
        pairs: How to pair ranked responses, for both the audit and the output. By default all pairs are audited,
            because groups train on all of them, and the output has `"balanced"` pairs.
        keep: Other columns to copy to the output.
        columns: As in `load_preferences`.
        split: The split of `source` to read.
        eval_split: The split of `eval_data` to read.
        reader: As in `load_preferences`.
        chat: As in `load_preferences`.
        encoding: As in `load_preferences`.
        chat_template_kwargs: As in `load_preferences`.
        quoting: As in `load_preferences`.
        count_from: As in `online_dataset`.
        judge: The built-in judge whose parser checks the answers to questions. Defaults to that of `curri train`.
        pair_scorer: The scorer that finds wrong labels. Defaults to `"held_out_margin"`.
        seed: As in `score_pairs`.
        cache_dir: As in `score_pairs`.

    Returns:
        A dict with the `findings` by name, most serious first, and the `statistics`. It also names the `source` and its
        `reader`, counts its `rows` and `prompts`, and has `output` and `page` if those were written.

    Examples:
        >>> result = audit("pairs.jsonl", output="cleaned.jsonl")
        >>> duplicates = result["findings"]["duplicate"]["count"]
    """
    arguments = dict(locals())
    _check_no_unused_arguments(arguments)
    output_path, page_path = (Path(path).expanduser() if path else None for path in (output, page))
    check_outputs(output_path, page_path, [source, eval_data])
    reading = ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting, count_from)
    eval_reading = _eval_reading(eval_data, dataclasses.replace(reading, split=eval_split, count_from=None))
    source_name = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
    layout = QuestionLayout.of(Reading(source, reading)) if reader is None else None
    if judge is not None or (layout and layout.answer_column):
        _check_suit_questions(arguments)
        if judge is None and layout:
            judge = layout.choose_judge()
        result = _audit_questions(source, reading, judge, eval_data, eval_reading, output_path)
        return _with_page({"source": source_name, **result}, page_path)

    audited = "all" if pairs in (None, "list") else str(pairs)
    pairs = pairs or "balanced"
    check_choice("pairs", pairs, PAIRINGS)
    max_length = 1024 if max_length is None else max_length
    check("max_length", max_length, Count)
    extra_filters = resolve_filters(filters)
    checks = Checks(source, reading, reader, pairs)
    scorer = resolve("pair_scorer", pair_scorer or "held_out_margin")
    scoring = None
    chat_tokenizer = None
    if model is not None:
        scoring = open_scoring(model, tokenizer, seed, cache_dir, [scorer], AdapterSettings(max_length=max_length))
        chat_tokenizer = scoring.services.chat_tokenizer()
    elif tokenizer is not None:
        chat_tokenizer = open_chat_tokenizer(tokenizer)
    collectors: list[Comparisons | Truncation] = [Comparisons(audited)]
    checked = [*resolve_filters(_AUDITED_FILTERS)]
    if chat_tokenizer:
        collectors.append(Truncation(chat_tokenizer, max_length, audited))
        checked.append(resolve("filter", "dropped_by_template", tokenizer=chat_tokenizer))

    with checks.read():
        checks.run(checked, *collectors)
        statistics = {name: value for collector in collectors for name, value in collector.statistics().items()}
        found = checks.findings | {
            name: each for collector in collectors for name, each in collector.findings().items()
        }
        found["outlying_score"] = find_outlying_scores(checks.examples)
        if eval_data is not None:
            found["leaked"] = checks.find_leaks(eval_data, eval_reading)
        if scoring:
            found["suspect_label"], margins = find_suspects(checks.examples, scorer, scoring)
            statistics["held_out_accuracy"] = float((margins > 0).mean()) if len(margins) else None
    result = {"source": source_name, "reader": checks.reader.name, "rows": checks.rows, "prompts": checks.prompts}
    result |= {"findings": findings.describe(found), "statistics": statistics}

    if output_path:
        cleaners: list[Any] = [*CLEANING_FILTERS, *extra_filters]
        if chat_tokenizer:
            cleaners.insert(
                0, resolve("filter", "identical_when_truncated", tokenizer=chat_tokenizer, max_length=max_length)
            )
        if eval_data is not None:
            options = {name: vars(eval_reading)[name] for name in ("split", "columns", "encoding", "quoting")}
            cleaners.insert(0, resolve("filter", "leaked", eval_data=eval_data, **options))
        wanted = PairOptions(pairs, keep, reader, cleaners)
        result["output"] = ranks.on_main(lambda: _write_cleaned(source, reading, wanted, output_path))
    return _with_page(result, page_path)


def serious_findings(source: Any, reading: ReadingOptions, wanted: PairOptions) -> list[str]:
    """Return one line for each serious finding that is cheap to detect, unless a filter in `wanted` drops it."""
    checks = Checks(source, reading, wanted.reader, wanted.pairs)
    handled = [each.name for each in resolve_filters(wanted.filters)]
    with checks.read():
        checks.run(resolve_filters(_CHEAP_FILTERS))
    return [
        f"{found['count']:,} of the {checks.rows:,} rows: {found['title']}, as at {found['examples'][0]['place']}. "
        f"{found['why']} --filters {name} drops them."
        for name, found in findings.serious(findings.describe(checks.findings)).items()
        if name not in handled
    ]


def check_outputs(output: Path | None, page: Path | None, sources: Iterable[Any]) -> None:
    """Raise an error if an output has the wrong suffix, would overwrite a source, or is in a source's folder."""
    if output and output.suffix.lower() not in OUTPUT_FORMATS:
        raise CurriError(f"The output {output} must be a {' or '.join(OUTPUT_FORMATS)} file.")
    if page and page.suffix.lower() != ".html":
        raise CurriError(f"The page {page} must be an .html file.")
    inputs = [Path(source).expanduser() for source in sources if isinstance(source, str | os.PathLike)]
    if not output:
        return
    for path in (output, _dropped_path(output)):
        for given in filter(Path.exists, inputs):
            if path.exists() and path.samefile(given):
                raise CurriError(f"{path} is the data itself, which is never overwritten. Name another.")
            if given.resolve() in path.resolve().parents:
                raise CurriError(f"{path} would become a part of the data in {given}. Name a file outside that folder.")


def _audit_questions(
    source: Any, reading: ReadingOptions, judge: Any, eval_data: Any, eval_reading: ReadingOptions, output: Path | None
) -> dict[str, Any]:
    answer_judge = as_answer_judge(judge)
    if answer_judge is None:
        raise CurriError(f"An audit can check answers only with a built-in judge: {', '.join(ANSWER_JUDGES)}.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Read .* Left out: [0-9,]+ empty prompts.$")  # They are a finding.
        rows = read_prompt_rows(source, reading)
    checks = questions.QuestionChecks(rows, answer_judge)
    if eval_data is not None:
        checks.find_leaks(located_prompts(eval_data, eval_reading))
    result = {
        "reader": "questions",
        "rows": len(rows.places) + len(rows.empty_places),
        "prompts": checks.questions,
        "findings": findings.describe(checks.findings, questions.ADVICE),
        "statistics": {"judge": answer_judge.name, "answer_column": checks.column},
    }
    if output:
        result["output"] = ranks.on_main(lambda: checks.write_cleaned(output, _dropped_path(output)))
    return result


def _with_page(result: dict[str, Any], path: Path | None) -> dict[str, Any]:
    return result | {"page": str(ranks.on_main(lambda: write_audit_page(result, path)))} if path else result


def _check_suit_questions(given: Mapping[str, Any]) -> None:
    for name in _FOR_PREFERENCES:
        if given[name] not in (None, (), []):
            raise CurriError(f"{name} is for preference data, and has no effect on questions with answers. Remove it.")


def _check_no_unused_arguments(given: Mapping[str, Any]) -> None:
    """Raise an error for an argument that has no effect without another one."""
    needs: dict[str, Sequence[str]] = {"max_length": ("tokenizer", "model"), "eval_split": ("eval_data",)}
    needs |= dict.fromkeys(("filters", "keep"), ("output",)) | dict.fromkeys(("pair_scorer", "cache_dir"), ("model",))
    for name, others in needs.items():
        if given[name] not in (None, (), []) and all(given[other] is None for other in others):
            raise CurriError(f"{name} has no effect without {' or '.join(others)}. Pass that too, or remove it.")


def _eval_reading(eval_data: Any, reading: ReadingOptions) -> ReadingOptions:
    """Return the options for reading the evaluation data.

    Options such as `columns` and `encoding` describe the source. They are reused only if the evaluation data can be
    read with them.
    """
    if eval_data is None:
        return reading
    try:
        Reading(eval_data, reading, of_prompts=True)
    except CurriError:
        return ReadingOptions(reading.split)
    return reading


def _dropped_path(output: Path) -> Path:
    return output.with_suffix(".dropped.jsonl")


def _write_cleaned(source: Any, reading: ReadingOptions, wanted: PairOptions, output: Path) -> dict[str, Any]:
    """Write the filtered pairs and a log of the dropped rows, and return a summary of both."""
    reasons = Counter[str]()
    with files.replacing(_dropped_path(output)) as scratch, scratch.open("w", encoding="utf-8") as dropped:

        def note(reason: str, place: str | None, example: Example | None) -> None:
            reasons[reason] += 1
            what = {name: getattr(example, name) for name in ("places", "prompt", "responses", "scores") if example}
            dropped.write(files.as_line({"reason": reason, **findings.locate(place), **what}))

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Read .* Left out")  # The result has the same counts.
            dataset = read_preferences(source, reading, wanted, note)
        write_dataset(dataset, output)
    return {
        "path": str(output),
        "pairs": len(dataset),
        "dropped_path": str(_dropped_path(output)),
        "dropped": dict(reasons.most_common()),
    }
