"""Reads prompts for online sampling, from a list of prompts, from questions with answers, or from preference data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from datasets import Dataset

from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import PROMPT_COLUMNS, Row, Text, squashed
from curri_plugins.data import names
from curri_plugins.data.messages import as_templated, as_text
from curri_plugins.data.names import difficulty_of
from curri_plugins.data.options import Columns, Quoting, ReadingOptions
from curri_plugins.data.prompt_parts import in_context, prompt_of, tools_of
from curri_plugins.data.questions import QuestionLayout
from curri_plugins.data.reading import Reading

# The source's columns that are rebuilt or dropped, and so are not passed on to the judge.
_REPLACED = {*map(squashed, (*PROMPT_COLUMNS, "chosen", "rejected", "score_chosen", "score_rejected"))}


class PromptRows(NamedTuple):
    """A dataset of prompts, with the locations of its rows in the source."""

    dataset: Dataset
    places: list[str]
    empty_places: list[str]
    """The locations of the rows that were left out for having no prompt."""


def online_dataset(
    prompts: Any,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    chat: bool = False,
    encoding: str = "utf-8",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    quoting: Quoting = "auto",
    count_from: int | None = None,
) -> Dataset:
    """Convert prompts to a dataset that `DPOTrainer` accepts, for `OnlineSamplingCallback` to fill with pairs.

    The options of a multiple-choice question are lettered into its prompt. A prompt that already has a chat template is
    kept as plain text, so that it does not get the template twice.

    Args:
        prompts: A list, a file or a `Dataset`. Each item is a string, a list of messages, or a row with a `prompt`,
            whose other columns are kept for the judge. A `.txt` file has one prompt on each line. From preference data,
            the distinct prompts are taken.
        split: The split to read, or the sheet of a workbook. Defaults to `"train"`.
        columns: A mapping from the standard column names to yours, such as `{"prompt": "question.text"}`.
        chat: Whether to convert plain text to chat messages, so that the model's chat template is applied.
        encoding: The encoding of a text file.
        chat_template_kwargs: Arguments for the chat template of every row, such as `{"enable_thinking": False}`.
        quoting: How to read quotes in a table, as in `load_preferences`.
        count_from: The number of the first option, 0 or 1, if the answers to multiple-choice questions are numbers. By
            default it is detected, and an error is raised if both would fit.

    Returns:
        A `Dataset` with the column `prompt`, empty `chosen` and `rejected` responses, and the source's other columns.
        Multiple-choice questions also get the columns `option_texts` and `answer_letter`.

    Examples:
        >>> online_dataset(["Name a colour.", "Name a fruit."]).column_names
        ['prompt', 'chosen', 'rejected']
    """
    options = ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting, count_from)
    return read_prompts(prompts, options)


def read_prompts(source: Any, options: ReadingOptions) -> Dataset:
    """Read a source's prompts. Questions without an answer are counted and kept, since a judge may not need one."""
    reading = Reading(source, options, of_prompts=True)
    questions = QuestionLayout.of(reading)
    rows = _read_rows(reading, questions)
    if questions and (unanswered := questions.unanswered()):
        warn(
            f"{len(unanswered):,} of the {len(rows.dataset):,} questions have no usable answer, as at "
            f"{rows.places[unanswered[0]]}. They are kept, but a built-in judge gives their responses no reward."
        )
    return rows.dataset


def read_prompt_rows(source: Any, options: ReadingOptions) -> PromptRows:
    """Read a source's prompts with their locations, for a caller that checks the answers itself."""
    reading = Reading(source, options, of_prompts=True)
    return _read_rows(reading, QuestionLayout.of(reading))


def holds_preferences(source: Any, options: ReadingOptions) -> bool:
    """Return whether `source` holds preference data, rather than only prompts or questions."""
    reading = Reading(source, options, of_prompts=True)
    return QuestionLayout.of(reading) is None and reading.find_reader() is not None


def located_prompts(source: Any, options: ReadingOptions) -> Iterator[tuple[Text, Sequence[str]]]:
    """Yield each prompt with the locations of its rows, including repeats, from any source of prompts."""
    reading = Reading(source, options, of_prompts=True)
    questions = QuestionLayout.of(reading)
    with reading.records.locating_errors():
        if questions is None and (reader := reading.find_reader()):
            yield from ((example.prompt, example.places) for example in reading.examples(reader))
            return
        for prompt, record in _prompts(reading, questions):
            yield _completed(prompt, record, questions), [reading.records.place or ""]


def _read_rows(reading: Reading, questions: QuestionLayout | None) -> PromptRows:
    places: list[str] = []
    empty_places: list[str] = []
    templated_places: list[str] = []

    def rows() -> Iterator[Row]:
        for prompt, record in _prompts(reading, questions):
            place = reading.records.place or f"prompt {len(places) + len(empty_places) + 1}"
            if not prompt:
                reading.dropped["empty prompts"] += 1
                empty_places.append(place)
                continue
            places.append(place)
            if as_templated(prompt) and (reading.options.chat or isinstance(prompt, list)):
                templated_places.append(place)
            yield _as_row(_completed(prompt, record, questions), record, reading, questions)

    if questions is None:
        reading.check_has_no_count_from()
    dataset = reading.build(rows())
    if dataset is None:
        raise CurriError("There are no prompts, or all are empty.")
    if reading.dropped:
        warn(f"Read {len(dataset):,} prompts. Left out: {reading.report()}.")
    if templated_places:
        warn(
            f"{len(templated_places):,} prompts already have a chat template, as at {templated_places[0]}. They are "
            "used as plain text, so that they do not get it twice. Check that it is this model's template."
        )
    return PromptRows(questions.with_letters(dataset) if questions else dataset, places, empty_places)


def _as_row(prompt: Text, record: Row, reading: Reading, questions: QuestionLayout | None) -> Row:
    # The judge receives the other columns as keyword arguments, so they keep the user's spelling.
    spellings = reading.records.spellings
    others = {spellings.get(key, key): value for key, value in record.items() if squashed(key) not in _REPLACED}
    texts = {}
    if questions:
        others |= questions.see(record)
        texts = {spellings.get(key, key): value for key, value in questions.other_texts(record).items()}
    own = reading.prompt_columns(prompt, record, others=texts)
    return {"prompt": prompt, "chosen": "", "rejected": "", **others, **own, **difficulty_of(record)}


def _completed(prompt: Text, record: Row, questions: QuestionLayout | None) -> Text:
    """Return a prompt as the model will see it: with its options, and as plain text if it has a chat template."""
    prompt = as_templated(prompt) or prompt
    return questions.with_options(prompt, record) if questions and prompt else prompt


def _prompts(reading: Reading, questions: QuestionLayout | None) -> Iterator[tuple[Text, Row]]:
    """Yield each prompt with its record. Repeated prompts are dropped only from preference data."""
    if questions is None and (reader := reading.find_reader()):
        seen = set()
        for item in reading.items(reader):
            key = digest(item.prompt, tools_of(item.record))
            if key in seen:
                reading.dropped["repeated prompts"] += 1
            else:
                seen.add(key)
                yield item.prompt, item.record
        return
    first = reading.records.first
    if not names.column(first, (*names.ANY_PROMPT, "turns", "text")):
        raise CurriError(
            f"there is no 'prompt' among the columns {list(first)}. Name your prompt column with columns={{'prompt': "
            "...}."
        )
    for record in map(questions.with_facts, reading.rows()) if questions else reading.rows():
        other = None if names.first_filled(record, names.PROMPT) else names.at(record, "turns.0") or record.get("text")
        if other and not names.first_filled(record, names.CONVERSATION):
            yield in_context(as_text(other, "prompt"), record), record
        else:
            yield prompt_of(record), record
