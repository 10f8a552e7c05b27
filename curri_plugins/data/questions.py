"""Recognises a file of questions, and completes each question's prompt with its facts and its options."""

import re
from collections.abc import Mapping
from typing import Any, Self

from datasets import Dataset, Value

from curri_plugins.base.errors import warn
from curri_plugins.base.scores import DecimalCommaText
from curri_plugins.base.text import Row, Text, squashed
from curri_plugins.data import names
from curri_plugins.data.choices import AnswerLetters, find_option_columns, options_of, with_options
from curri_plugins.data.prompt_parts import with_context
from curri_plugins.data.readers.scored import advice_on_lists
from curri_plugins.data.reading import Reading
from curri_plugins.judges.answers.choice import MultipleChoiceJudge
from curri_plugins.judges.answers.choosing import choose_judge
from curri_plugins.judges.answers.references import (
    ANSWER_COLUMNS,
    CHOICE_COLUMNS,
    LETTER_COLUMN,
    OPTIONS_COLUMN,
    find_column,
    reference_texts,
    value_at,
)

# Matches the name of a column that explains an answer or describes a question, and so does not belong in the prompt.
_NOT_FOR_THE_PROMPT = re.compile(
    r"answer|solution|rationale|explanation|reasoning|thought|equation|formula|response|completion|generation|output"
    r"|truth|subject|topic|categor|domain|difficulty"
    r"|(?<![a-z])(ability|author|cot|date|dataset|grade|id|level|license|source|split|step|tag|target|type|skill|url)s?$"
)
# Matches a number such as 1,250, whose separator may mark decimals or thousands.
_AMBIGUOUS_NUMBER = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


class QuestionLayout:
    """The columns of a file of questions, as its first record shows them.

    Args:
        reading: The pass over the file.

    Attributes:
        answer_column: The column with the answers. It is None for multiple-choice questions without answers.
        option_columns: The columns with the options. It is empty unless the questions are multiple choice.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        first = reading.records.first
        answer_column = find_column(first, (*ANSWER_COLUMNS, *CHOICE_COLUMNS))
        self.option_columns = find_option_columns(first, answer_column and value_at(first, answer_column))
        self.answer_column = answer_column if self.option_columns else find_column(first, ANSWER_COLUMNS)
        mapped = filter(None, (reading.options.columns or {}).values())
        used = (*mapped, *self.option_columns, self.answer_column, OPTIONS_COLUMN)
        self._used = {*map(squashed, used)}
        self._letters = AnswerLetters(reading.options.count_from)
        self._has_answers: list[bool] = []
        self._has_warned = False

    @classmethod
    def of(cls, reading: Reading) -> Self | None:
        """Return the layout of a source, or None if it holds preference data or only prompts."""
        first = reading.records.first
        with reading.records.locating_errors():
            if not names.column(first, names.ANY_PROMPT):
                return None
            layout = cls(reading)
        if not (layout.answer_column or layout.option_columns):
            return None
        is_named = any((reading.options.columns or {}).get(name) for name in ("answer", "choices"))
        return layout if is_named or not _holds_preferences(reading) else None

    def choose_judge(self) -> str:
        """Return the name of the built-in judge that fits the answers. This reads the rest of the source."""
        if self.option_columns:
            return MultipleChoiceJudge.name
        return choose_judge(map(self._answer_of, self._reading.rows()))

    def with_facts(self, record: Row) -> Row:
        """Return `record` with SVAMP's `Body` as the context of its question."""
        if names.column(record, names.PROMPT) != "question" or names.first_filled(record, ("context",)):
            return record
        body = names.cell(record, ("body",))
        return with_context({**record, "context": body}) if isinstance(body, str) else record

    def with_options(self, prompt: Text, record: Row) -> Text:
        """Return the prompt with the record's options, if it has any."""
        options = options_of(record, self.option_columns)
        return with_options(prompt, options.texts) if options else prompt

    def see(self, record: Row) -> dict[str, Any]:
        """Record the answer of the dataset's next row, and return the columns to add to that row."""
        answer = self._answer_of(record)
        self._warn_if_ambiguous(answer)
        self._has_answers.append(isinstance(answer, list | Mapping) or bool(reference_texts(answer)))
        added: dict[str, Any] = {}
        if self.option_columns:
            options = options_of(record, self.option_columns)
            self._letters.see(answer, options, self._reading.records.place or "", record.get(LETTER_COLUMN))
            added[OPTIONS_COLUMN] = options.texts if options else None
        # verl nests the answer, where a reward function could not take it by name.
        if isinstance(nested := record.get("reward_model"), Mapping) and not names.column(record, ("ground_truth",)):
            added["ground_truth"] = nested.get("ground_truth")
        return added

    def with_letters(self, dataset: Dataset) -> Dataset:
        """Add the letter of each answer to the dataset of the rows that `see` was given."""
        letters = self._letters.letters()
        if not (self.option_columns and self.answer_column):
            return dataset
        if LETTER_COLUMN in dataset.column_names:
            dataset = dataset.remove_columns(LETTER_COLUMN)
        return dataset.add_column(LETTER_COLUMN, letters, feature=Value("string"))

    def unanswered(self) -> list[int]:
        """Return the numbers of the rows whose answer is blank, or names none of their options."""
        if not self.answer_column:
            return []
        answers = self._letters.letters() if self.option_columns else self._has_answers
        return [number for number, answer in enumerate(answers) if not answer]

    def other_texts(self, record: Row) -> dict[str, Any]:
        """Return the record's other columns with text that the question may depend on."""
        return {
            key: value
            for key, value in record.items()
            if squashed(key) not in self._used
            and not _NOT_FOR_THE_PROMPT.search(key)
            and (_is_prose(value) or (key in names.OPTIONS and isinstance(value, str)))
        }

    def _answer_of(self, record: Row) -> Any:
        return value_at(record, self.answer_column) if self.answer_column else None

    def _warn_if_ambiguous(self, answer: Any) -> None:
        if isinstance(answer, DecimalCommaText) and _AMBIGUOUS_NUMBER.fullmatch(answer) and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._reading.records.place}: the answer {answer} is ambiguous in a file with semicolons. Judges "
                "read 1,250 as 1250 and 1.250 as 1.25. If your file means the opposite, write 1.25 and 1250."
            )


def _holds_preferences(reading: Reading) -> bool:
    """Return whether a source that has answers or options is preference data all the same."""
    first = reading.records.first
    reader = reading.find_reader()
    if reader is None:
        return advice_on_lists(first) is not None
    if reader.name != "scored_responses":
        return True
    # That reader takes any list of options or answers for responses, even if nothing scores them.
    listed = reading.records.cells.parsed(first).get(names.first_filled(first, names.RESPONSES))
    has_objects = not isinstance(listed, list) or any(isinstance(item, Mapping) for item in listed)
    is_labelled_options = has_objects and find_option_columns(first, None)
    return bool(names.column(first, (*names.SCORES, *names.RANKS))) or (has_objects and not is_labelled_options)


def _is_prose(value: Any) -> bool:
    """Return whether a cell holds several words, in any script, unlike an id or a label."""
    if isinstance(value, list):
        return any(map(_is_prose, value))
    return isinstance(value, str) and (len(value.split(maxsplit=1)) > 1 or not value.isascii())
