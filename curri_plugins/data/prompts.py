"""`online_dataset`."""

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
    """Make prompts into a dataset that `DPOTrainer` accepts, for `OnlineSamplingCallback` to fill with pairs.

    Args:
        prompts: A list, a file or a `Dataset`. Each is a string, a list of messages, or a row with a `prompt`, whose
            other columns are kept for the judge. A `.txt` file has one a line. Of preference data, the distinct
            prompts are taken.
        split: As in `load_preferences`.
        columns: Our names to yours: `{"prompt": "question.text"}`.
        chat: Make plain text into chat messages, so that the model's chat template is applied.
        encoding: Of a text file.
        chat_template_kwargs: For the chat template of every row, such as `{"enable_thinking": False}`.
        quoting: As in `load_preferences`.
    """
    return read_prompts(prompts, ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting))


def read_prompts(source: Any, options: ReadingOptions) -> Dataset:
    reading = Reading(source, options, of_prompts=True)

    def rows() -> Iterator[Row]:
        for prompt, record in _prompts(reading):
            if not prompt:
                reading.dropped["empty prompts"] += 1
                continue
            # The judge gets the other columns as keywords, so they keep the user's spelling.
            spelt = reading.records.spellings
            others = {
                spelt.get(key, key): value for key, value in record.items() if names.squashed(key) not in _REPLACED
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
    """Whether `source` is for `load_preferences`, rather than only prompts."""
    return Reading(source, options, of_prompts=True).find_reader() is not None


def located_prompts(source: Any, options: ReadingOptions) -> Iterator[tuple[Text, Sequence[str]]]:
    """Each prompt of preference data or of a list of prompts, however often it comes, with the places of its rows."""
    reading = Reading(source, options, of_prompts=True)
    with reading.records.locating_errors():
        if reader := reading.find_reader():
            yield from ((example.prompt, example.places) for example in reading.examples(reader))
        else:
            yield from ((prompt, [reading.records.place or ""]) for prompt, _ in _prompts(reading))


def _prompts(reading: Reading) -> Iterator[tuple[Text, Row]]:
    if reader := reading.find_reader():
        seen = set()
        for item in reading.items(reader):
            if (key := digest(item.prompt, tools_of(item.record))) in seen:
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
        is_alone = other and not names.first_filled(record, names.CONVERSATION)
        yield in_context(as_text(other, "prompt"), record) if is_alone else prompt_of(record), record
