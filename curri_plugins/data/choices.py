"""Reads the options of a multiple-choice question, letters them into its prompt, and finds the answer's letter."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row, Text, plain_text
from curri_plugins.data import literals, names
from curri_plugins.data.messages import TemplatedText
from curri_plugins.judges.answers.choice import LETTERS, is_label, letter_of_label, letter_of_text
from curri_plugins.judges.answers.references import cell_text, reference_texts

# The series of columns that may each hold one option, such as `option_a`, `option_b` and so on.
_SERIES = tuple(
    tuple(f"{noun}{tag}" for tag in tags)
    for noun in ("option", "choice", "op")
    for tags in (LETTERS.lower(), range(1, len(LETTERS) + 1))
)
# Columns named a, b and c may be the terms of a sum. From this many on, they are taken for options in any case.
_MIN_LETTER_COLUMNS = 4
# Matches the label with which an option's text may begin, as in "A)4".
_OWN_LABEL = re.compile(r"\(?([A-Za-z]) ?[).:]\s*")
_INDEX = re.compile(r"(\d{1,2})(?:\.0)?")


class Options(NamedTuple):
    """The options of one question."""

    texts: list[str]
    labels: Sequence[str] = ()
    """The source's own label for each option, if it has any. ARC's are letters in some rows and digits in others."""


def find_option_columns(record: Row, answer: Any) -> tuple[str, ...]:
    """Return the columns with the options: one that lists them, or one for each. `answer` is the record's answer."""
    for key in names.columns(record, names.OPTIONS):
        if _listed_options(record[key]):
            return (key,)
    for series in _SERIES:
        if len(keys := _leading_columns(record, series)) > 1:
            return keys
    keys = _leading_columns(record, tuple(LETTERS.lower()))
    needed = 2 if letter_of_label(cell_text(answer)) else _MIN_LETTER_COLUMNS
    return keys if len(keys) >= needed else ()


def options_of(record: Row, columns: Sequence[str]) -> Options | None:
    """Return a record's options, or None if it has fewer than two."""
    values = [record.get(key) for key in columns]
    options = _listed_options(values[0] if len(values) == 1 else values)
    if options and len(options.texts) > len(LETTERS):
        raise CurriError(f"the question has {len(options.texts)} options, but only {len(LETTERS)} can be lettered.")
    return options


def with_options(prompt: Text, options: Sequence[str]) -> Text:
    """Return the prompt with a lettered line for each option, unless it already shows them with these letters."""
    lettered = list(zip(LETTERS, options, strict=False))
    if all(_shows(plain_text(prompt), letter, text) for letter, text in lettered):
        return prompt
    if isinstance(prompt, TemplatedText):
        raise CurriError("the prompt already has a chat template, so its options cannot be added. Remove the template.")
    lines = "\n".join(f"{letter}. {text}".rstrip() for letter, text in lettered)
    if isinstance(prompt, str):
        return f"{prompt.rstrip()}\n\n{lines}"
    last = max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=len(prompt) - 1)
    question = prompt[last] | {"content": f"{plain_text([prompt[last]]).rstrip()}\n\n{lines}"}
    return [*prompt[:last], question, *prompt[last + 1 :]]


class _Readings(NamedTuple):
    """The letter that an answer stands for, under each way of reading a number. None means that it fits no option."""

    from_0: str | None
    from_1: str | None
    as_text: str | None


class AnswerLetters:
    """Converts the answers of a source's questions to letters.

    A number may be an index from 0, an index from 1, or the text of an option. The reading that fits the most rows is
    used for all of them.

    Args:
        count_from: The index of the first option, if the user has given it.
    """

    def __init__(self, count_from: int | None) -> None:
        self._count_from = count_from
        self._letters: list[str | None] = []
        # The readings of each answer that is a number, by its row.
        self._numbers: dict[int, _Readings] = {}
        self._example = ""

    def see(self, answer: Any, options: Options | None, place: str, known: str | None = None) -> None:
        """Record the next row's answer. `known` is its letter from an earlier reading, as in a run's held-out rows."""
        texts = reference_texts(answer)
        if options is None or len(texts) != 1:
            self._letters.append(None)
        elif texts[0] in options.labels:
            self._letters.append(LETTERS[options.labels.index(texts[0])])
        elif index := _INDEX.fullmatch(texts[0]):
            self._see_number(int(index[1]), options.texts, place, known)
        else:
            self._letters.append(_letter_of(texts[0], options.texts))

    def letters(self) -> list[str | None]:
        """Return the letter of each row's answer, or None where it names no option."""
        letters = list(self._letters)
        for row, letter in zip(self._numbers, self._letters_of_numbers(), strict=True):
            letters[row] = letter
        return letters

    def _see_number(self, number: int, options: Sequence[str], place: str, known: str | None) -> None:
        if known is None or self._count_from is not None:
            letters = dict(enumerate(LETTERS[: len(options)]))
            readings = _Readings(letters.get(number), letters.get(number - 1), letter_of_text(str(number), options))
            self._numbers[len(self._letters)] = readings
            if not self._example and readings.from_0 and readings.from_1:
                self._example = (
                    f" At {place}, the answer {number} is {options[number]!r:.60} if they count from 0, and "
                    f"{options[number - 1]!r:.60} if they count from 1."
                )
        self._letters.append(known)

    def _letters_of_numbers(self) -> Sequence[str | None]:
        if not self._numbers:
            if self._count_from is not None:
                raise CurriError("count_from has no effect, since no answer is the number of an option. Remove it.")
            return ()
        by_reading = list(zip(*self._numbers.values(), strict=True))
        if self._count_from is not None:
            return by_reading[self._count_from]
        fewest_misses = min(letters.count(None) for letters in by_reading)
        best = {letters for letters in by_reading if letters.count(None) == fewest_misses}
        if len(best) > 1:
            raise CurriError(
                f"The answers are numbers that may count the options from 0 or from 1.{self._example} Say which with "
                "count_from=0 or count_from=1 (the commands take --count_from), or write the answers as letters."
            )
        return best.pop()


def _letter_of(answer: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that an answer names by its letter or its text, or None."""
    letter = letter_of_label(answer)
    if letter and letter in LETTERS[: len(options)] and is_label(answer, options):
        return letter
    return letter_of_text(answer, options)


def _leading_columns(record: Row, series: tuple[str, ...]) -> tuple[str, ...]:
    """Return the record's keys for the names in `series`, up to the first that it lacks."""
    keys = []
    for name in series:
        if (key := names.column(record, (name,))) is None:
            break
        keys.append(key)
    return tuple(keys)


def _listed_options(value: Any) -> Options | None:
    """Read a list of texts, ARC's `{text, label}`, a list of such objects, or an object with a text for each letter."""
    value = literals.parse(value) or value
    labels: Any = ()
    if isinstance(value, Mapping) and "text" in value:
        labels = value.get("label") or ()
        value = value["text"]
    elif isinstance(value, Mapping) and all(len(key) == 1 for key in value):
        labels = list(value)
        value = list(value.values())
    elif isinstance(value, list) and all(isinstance(item, Mapping) and "label" in item for item in value):
        labels = [item["label"] for item in value]
        value = [item.get("text") for item in value]
    if not isinstance(value, list) or any(isinstance(item, list | Mapping) for item in value):
        return None
    texts = [cell_text(item) for item in value]
    while texts and not texts[-1]:  # A table has as many columns as the longest question has options.
        texts.pop()
    return Options(_without_labels(texts), [cell_text(label) for label in labels][: len(texts)]) if texts[1:] else None


def _without_labels(texts: list[str]) -> list[str]:
    """Remove the letters with which the options begin, if each begins with its own."""
    labels = [_OWN_LABEL.match(text) for text in texts]
    if not all(label and label[1].upper() == letter for label, letter in zip(labels, LETTERS, strict=False)):
        return texts
    return [_OWN_LABEL.sub("", text, count=1) for text in texts]


def _shows(prompt: str, letter: str, option: str) -> bool:
    """Return whether a prompt has an option after its letter, as in "B) Tin"."""
    labels = re.finditer(rf"(?<!\w){letter} ?[).:]\s*" if option else rf"(?<!\w){letter}[).:]", prompt, re.IGNORECASE)
    return any(prompt.startswith(option, label.end()) for label in labels)
