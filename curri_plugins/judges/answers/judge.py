"""The base class of the judges that check a response against the reference answer in its row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Sized
from typing import Any, ClassVar

from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.text import Row, Text, plain_text
from curri_plugins.judges.answers.references import ANSWER_COLUMNS, find_column, reference_texts, value_at
from curri_plugins.judges.answers.responses import MAX_CHARACTERS, final_text


class AnswerJudge(ABC):
    """Gives the reward 1 for a correct response, 0 for any other, and None if the row has no usable answer.

    An instance is also a reward function for TRL's trainers.
    """

    name: ClassVar[str]
    default_columns: ClassVar[tuple[str, ...]] = ANSWER_COLUMNS

    version = 1
    never_negative = True
    reads_reasoning = False

    def __init__(self, column: str | None = None) -> None:
        if not isinstance(column, str | None) or column == "":
            raise CurriError(f"column={column!r} must be the name of the column that holds the answers.")
        self.__name__ = self.name  # TRL logs a reward function under this name.
        self._columns = self.default_columns if column is None else (column,)
        self._has_warned = False

    def __call__(
        self, prompts: Sequence[Text] = (), completions: Sequence[Text] = (), **columns: Any
    ) -> list[float | None]:
        count = len(completions)
        columns = {name: values for name, values in columns.items() if _has_one_value_each(values, count)}
        rewards: list[float | None] = []
        unusable = []
        for index, completion in enumerate(completions):
            row = {name: values[index] for name, values in columns.items()}
            rewards.append(self.reward(prompts[index] if len(prompts) else "", completion, row))
            if rewards[-1] is None:
                unusable.append(row)
        if unusable and not self._has_warned:
            self._has_warned = True
            warn(
                f"The judge {self.name!r} gave no reward to {len(unusable):,} of {count:,} completions in a batch, "
                f"because their answer is missing or cannot be parsed: {self.answer_in(unusable[0])!r:.80}. Run "
                "curri audit to find all such rows."
            )
        return rewards

    def reward(self, prompt: Text, completion: Text, row: Row) -> float | None:
        """Return the reward of one completion. `row` holds the dataset's columns."""
        references = self.references(row)
        if not references:
            return None
        question = plain_text(prompt)[-MAX_CHARACTERS:]
        return float(self._is_correct(final_text(completion), references, question, row))

    def can_check(self, row: Row) -> bool:
        """Return whether a row has an answer that this judge can parse, as a function for `Dataset.filter`."""
        return bool(self.references(row))

    def references(self, row: Row) -> list[Any]:
        """Return the row's accepted answers, parsed. Those that cannot be parsed are left out."""
        parsed = map(self._parse_reference, reference_texts(self.answer_in(row)))
        return [reference for reference in parsed if reference is not None]

    def answer_in(self, row: Row) -> Any:
        """Return the row's answer cell."""
        return value_at(row, self.column_in(row))

    def column_in(self, row: Row) -> str:
        """Return the name of the row's answer column, or raise an error if it has none."""
        column = self.find_column(row)
        if column is None:
            raise CurriError(
                f"The judge {self.name!r} needs a column of answers, such as {self._columns[0]!r}, but the data has "
                f"only {list(row)!s:.300}. Name yours with the judge's option `column`."
            )
        return column

    def find_column(self, row: Row) -> str | None:
        """Return the name of the row's answer column, or None."""
        return find_column(row, self._columns)

    def are_equal(self, reference: Any, answer: Any) -> bool:
        """Return whether two parsed answers are the same."""
        return reference == answer

    @abstractmethod
    def _parse_reference(self, text: str) -> Any:
        """Return a reference answer in the form that `are_equal` takes, or None if it cannot be parsed."""

    @abstractmethod
    def _is_correct(self, text: str, references: Sequence[Any], question: str, row: Row) -> bool:
        """Return whether a response gives one of the `references` as its only answer."""


def _has_one_value_each(values: Any, count: int) -> bool:
    """Return whether a keyword argument is a column, unlike `trainer_state`."""
    return isinstance(values, Sized) and not isinstance(values, str | Mapping) and len(values) == count
