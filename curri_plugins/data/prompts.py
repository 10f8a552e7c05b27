"""Reads prompts for online sampling, from a list of prompts or from preference data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from datasets import Dataset

from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import PROMPT_COLUMNS, Row, Text
from curri_plugins.data import names
from curri_plugins.data.messages import as_text
from curri_plugins.data.names import difficulty_of
from curri_plugins.data.options import Columns, Quoting, ReadingOptions
from curri_plugins.data.prompt_parts import in_context, prompt_of, tools_of
from curri_plugins.data.reading import Reading

# The source's columns that are rebuilt or dropped, and so are not passed on to the judge.
_REPLACED = {*map(names.squashed, (*PROMPT_COLUMNS, "chosen", "rejected", "score_chosen", "score_rejected"))}


def online_dataset(
    prompts: Any,
    *,
    split: str | None = None,
    columns: Columns | None = None,
    chat: bool = False,
    encoding: str = "utf-8",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    quoting: Quoting = "auto",
) -> Dataset:
    """Convert prompts to a dataset that `DPOTrainer` accepts, for `OnlineSamplingCallback` to fill with pairs.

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

    Returns:
        A `Dataset` with the column `prompt`, empty `chosen` and `rejected` responses, and the source's other columns.

    Example:
        >>> online_dataset(["Name a colour.", "Name a fruit."]).column_names
        ['prompt', 'chosen', 'rejected']
    """
    return read_prompts(prompts, ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting))


def read_prompts(source: Any, options: ReadingOptions) -> Dataset:
    reading = Reading(source, options, of_prompts=True)

    def rows() -> Iterator[Row]:
        for prompt, record in _prompts(reading):
            if not prompt:
                reading.dropped["empty prompts"] += 1
                continue
            # The judge receives the other columns as keyword arguments, so they keep the user's spelling.
            spellings = reading.records.spellings
            others = {
                spellings.get(key, key): value for key, value in record.items() if names.squashed(key) not in _REPLACED
            }
            own = reading.prompt_columns(prompt, record)
            yield {"prompt": prompt, "chosen": "", "rejected": "", **others, **own, **difficulty_of(record)}

    dataset = reading.build(rows())
    if dataset is None:
        raise CurriError("There are no prompts, or all are empty.")
    if reading.dropped:
        warn(f"Read {len(dataset):,} prompts. Left out: {reading.report()}.")
    return dataset


def holds_preferences(source: Any, options: ReadingOptions) -> bool:
    """Return whether `source` holds preference data, rather than only prompts."""
    return Reading(source, options, of_prompts=True).find_reader() is not None


def located_prompts(source: Any, options: ReadingOptions) -> Iterator[tuple[Text, Sequence[str]]]:
    """Yield each prompt with the locations of its rows, including repeats, from prompts or preference data."""
    reading = Reading(source, options, of_prompts=True)
    with reading.records.locating_errors():
        if reader := reading.find_reader():
            yield from ((example.prompt, example.places) for example in reading.examples(reader))
        else:
            yield from ((prompt, [reading.records.place or ""]) for prompt, _ in _prompts(reading))


def _prompts(reading: Reading) -> Iterator[tuple[Text, Row]]:
    """Yield each prompt with its record. Repeated prompts are dropped only from preference data."""
    if reader := reading.find_reader():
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
        raise CurriError(f"there is no 'prompt' among the columns {list(first)}. Name the one that is, with columns=.")
    for record in reading.rows():
        other = None if names.first_filled(record, names.PROMPT) else names.at(record, "turns.0") or record.get("text")
        if other and not names.first_filled(record, names.CONVERSATION):
            yield in_context(as_text(other, "prompt"), record), record
        else:
            yield prompt_of(record), record
