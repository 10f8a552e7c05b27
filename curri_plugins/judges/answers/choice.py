"""The judge `multiple_choice`."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Row
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.references import (
    ANSWER_COLUMNS,
    CHOICE_COLUMNS,
    LETTER_COLUMN,
    OPTIONS_COLUMN,
    cell_text,
    find_column,
    reference_texts,
)
from curri_plugins.judges.answers.responses import Mention, Response

LETTERS = string.ascii_uppercase
# The letters that count as options if the row does not list its options.
USUAL_LETTERS = LETTERS[:10]

# Matches a reference answer such as "B", "(b)" or "B) Tin".
_LABEL = re.compile(r"\(?([A-Za-z])(?:[).:]|[).:]\s.*|\)\S.*)?", re.DOTALL)
_LETTER = r"""
    (?<![\w'’\\]) (?<![A-Za-z]\.) \(?
    (?:
        (?P<upper> (?![AI][ ] (?!(?:is|or|and|because)\b) [a-z]) [A-Z] )    # Not the word "A" or "I".
        (?![\w'’] | \.[A-Za-z])
      | (?: ^ | (?<=[({]) | (?<=is[ ]) | (?<=or[ ]) | (?<=:[ ]) )           # Lower case only where it stands alone.
        (?P<lower> [a-z] ) (?= [)}] | \.?[ ]*$ | [ ]or[ ] )
    )
    \)?
"""
_CALLED_CORRECT = re.compile(r"\.? is (?:the )?(?:correct|right|best|answer)\b")
_LINE_START = re.compile(r"^[ \t*•-]*+", re.MULTILINE)


class MultipleChoiceJudge(AnswerJudge):
    """Checks that a response chooses the correct option. Its plugin name is `multiple_choice`.

    A response may give the option's letter, as in "B" or "The answer is (B)". If `online_dataset` has read the options,
    it may also give the option's text. A response that chooses several options is wrong.

    Args:
        column: The column with the correct letter. By default it is `answer_letter`, which `online_dataset` adds, or
            else a usual name such as `answer`.

    Examples:
        >>> MultipleChoiceJudge()(completions=["The answer is (B).", "A or B"], answer=["B", "B"])
        [1.0, 0.0]
    """

    name = "multiple_choice"
    default_columns = (LETTER_COLUMN, *ANSWER_COLUMNS, *CHOICE_COLUMNS)

    def references(self, row: Row) -> list[Any]:
        options = row.get(OPTIONS_COLUMN) or ()
        letters = [self._letter_in(text, options, row) for text in reference_texts(self.answer_in(row))]
        # Several letters may mean that all must be chosen, which this judge does not check.
        return letters if len(letters) == 1 and letters[0] in [*LETTERS[: len(options) or None]] else []

    def _letter_in(self, text: str, options: Sequence[str], row: Row) -> str | None:
        if not text.isdecimal():
            return self._parse_reference(text) if is_label(text, options) else letter_of_text(text, options)
        # Only the whole file shows what a number means, so `online_dataset` has converted it.
        letter = row.get(LETTER_COLUMN)
        if letter and (int(text) - LETTERS.index(letter) in (0, 1) or letter == letter_of_text(text, options)):
            return letter
        has_options = bool(options) or find_column(row, ("choices", "options")) is not None
        if letter or (has_options and LETTER_COLUMN not in row):
            column = self.column_in(row)
            raise CurriError(
                f"The judge {self.name!r} needs a letter, but the column {column!r} holds the number {text}. Read the "
                f"data with online_dataset and columns={{'answer': {column!r}}}, which converts numbers to letters."
            )
        return None

    def _parse_reference(self, text: str) -> str | None:
        return letter_of_label(text)

    def _is_correct(self, text: str, references: Sequence[str], question: str, row: Row) -> bool:
        options = row.get(OPTIONS_COLUMN) or ()
        letters = LETTERS[: len(options) or max(len(USUAL_LETTERS), LETTERS.index(references[0]) + 1)]
        response = Response(text, [each for each in _find_options(text, options) if each.value in letters])
        return response.answers(_unmarked_choices(response)) == references


def is_label(text: str, options: Sequence[str]) -> bool:
    """Return whether an answer names an option by its letter. The option "E. coli" only looks like one."""
    return letter_of_label(text) is not None and (len(text) == 1 or letter_of_text(text, options) is None)


def letter_of_label(text: str) -> str | None:
    """Return the letter in an answer such as "B", "(b)" or "B) Tin", or None."""
    label = _LABEL.fullmatch(text)
    return label[1].upper() if label else None


def letter_of_text(text: str, options: Sequence[str]) -> str | None:
    """Return the letter of the option that has this text, or None."""
    for fold in (str, str.casefold):
        texts = [fold(option) for option in options]
        if fold(text) in texts:
            return LETTERS[texts.index(fold(text))]
    return None


def _find_options(text: str, options: Sequence[str]) -> list[Mention]:
    """Return the letter of each option that a response names, by its letter or by its text."""
    texts = [cell_text(option).rstrip(".").lower() for option in options]
    counts = Counter(texts)
    # An option that is one letter, such as a blood type, cannot be told from a label.
    letters = {
        option: letter
        for option, letter in zip(texts, LETTERS, strict=False)
        if counts[option] == 1 and (len(option) > 1 or option.isdecimal())
    }
    longest_first = "|".join(map(re.escape, sorted(letters, key=len, reverse=True))) or "(?!)"
    pattern = rf"(?<![\w.,/-]) (?P<text>(?i:{longest_first})) (?!\w | [.,/]\d) | {_LETTER}"
    mentions: list[Mention] = []
    for found in re.finditer(pattern, text, re.VERBOSE | re.MULTILINE):
        letter = letters.get(found["text"].lower()) if found["text"] else (found["upper"] or found["lower"]).upper()
        if not letter:
            continue
        start, end = found.span()
        # "B. Tin" is one mention.
        if mentions and mentions[-1].value == letter and not text[mentions[-1].end : start].strip(" .:"):
            start = mentions.pop().start
        mentions.append(Mention(letter, start, end))
    return mentions


def _unmarked_choices(response: Response) -> Sequence[int]:
    """Return the mentions that count if the response neither boxes nor announces its answer."""
    text = response.text
    mentions = list(enumerate(response.mentions))
    if called_correct := [index for index, mention in mentions if _CALLED_CORRECT.match(text, mention.end)]:
        return called_correct
    line_starts = {start.end() for start in _LINE_START.finditer(text)}
    labels = [
        index
        for index, mention in mentions
        if mention.start in line_starts and letter_of_label(text[mention.start : mention.end])
    ]
    # A response may begin with its choice. If several lines begin with a letter, it repeats the options instead.
    if labels and (response.mentions[labels[0]].start == 0 or labels[-1] in response.last_sentence()):
        return labels
    return response.last_sentence()
