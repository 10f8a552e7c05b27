"""The judge `exact_match`."""

import re
import unicodedata
from collections.abc import Sequence

from curri_plugins.base.checks import checked
from curri_plugins.base.text import Row
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.responses import HEDGE, MARKER, Mention, Response, find_boxes

# The ways to read one statement of the answer. They differ only in how much of the surrounding text they include, so
# they cannot be two different guesses. A statement that goes on to offer another answer has none.
_Readings = list[str]

# The number of announced answers at the end of a response that are read. It bounds the time that the judge takes.
_MAX_STATEMENTS = 16

_TRUTH_VALUES = {"yes": True, "true": True, "no": False, "false": False}
# Matches one of those words, unless it begins a phrase such as "no doubt".
_TRUTH_WORD = re.compile(r"\b(?:yes|true|no|false)\b(?! (?!or\b|and\b|because\b|yes\b|no\b)\w)", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mathrm)\{([^{}]*)\}")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
# Matches a sentence up to the word or sign that introduces its answer.
_SUBJECT = re.compile(r".*(?:\b(?:is|are|was|were)\b:?|[:=])", re.DOTALL)


class ExactMatchJudge(AnswerJudge):
    r"""Checks that a response's answer is the reference answer, as text. Its plugin name is `exact_match`.

    The answer is the text in `\boxed{}`, or after a phrase such as "the answer is". Otherwise it is the whole response,
    or the end of its last sentence, as in "The capital is Paris". Spacing, quotes, a leading "the" and a final full
    stop are ignored. A response that offers several answers is wrong.

    Args:
        column: The column with the answers, as in `NumericJudge`. A cell may list several accepted answers.
        ignore_case: Whether upper and lower case are the same.

    Examples:
        >>> ExactMatchJudge()(completions=["The capital is Paris.", "Paris or Lyon"], answer=["Paris", "Paris"])
        [1.0, 0.0]
    """

    name = "exact_match"

    @checked
    def __init__(self, column: str | None = None, ignore_case: bool = True) -> None:
        super().__init__(column)
        self._ignores_case = ignore_case

    def _parse_reference(self, text: str) -> str:
        return self._normalised(text)

    def _is_correct(self, text: str, references: Sequence[str], question: str, row: Row) -> bool:
        if self._ignores_case and all(reference in _TRUTH_VALUES for reference in references):
            return _truth_values(text) == [_TRUTH_VALUES[references[0]]]
        statements = _boxed(text) or _announced(text) or [_unmarked(text)]
        return all(any(self._normalised(reading) in references for reading in readings) for readings in statements)

    def _normalised(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFKC", _LATEX_TEXT.sub(r"\1", text)).split())
        text = text.casefold() if self._ignores_case else text
        bare = text.lstrip(" \"'“‘`$").rstrip(" \"'”’`$.!").removeprefix("the ")
        # A table may store the number 5 as 5.0.
        return bare.partition(".")[0] if re.fullmatch(r"-?\d+\.0+", bare) else bare or text


def _truth_values(text: str) -> list[bool]:
    """Return the answers that a response gives to a yes-or-no question."""
    words = [Mention(_TRUTH_VALUES[word[0].casefold()], *word.span()) for word in _TRUTH_WORD.finditer(text)]
    return Response(text, words).answers(unmarked=range(len(words)))


def _boxed(text: str) -> list[_Readings]:
    statements = []
    for box in find_boxes(text):
        word_before = text[: box.start].rpartition("\\")[0].rstrip(" $").rpartition(" ")[2]
        is_hedged = word_before == "or" or _goes_on_with_hedge(text[box.end :])
        statements.append([] if is_hedged else [box.value])
    return statements


def _announced(text: str) -> list[_Readings]:
    statements = []
    for marker in [*MARKER.finditer(text)][-_MAX_STATEMENTS:]:
        rest = text[marker.end() :].lstrip(" ")
        if not (marker["verb"] or marker[0] in ("####", "A:") or rest.startswith(":")):
            continue
        rest = rest.lstrip(": \n")
        line, _, later_lines = rest.partition("\n")
        sentence = _SENTENCE_END.split(line, maxsplit=1)[0]
        is_hedged = _goes_on_with_hedge(line.removeprefix(sentence)) or _goes_on_with_hedge(later_lines)
        statements.append([] if is_hedged else [rest, line, sentence, *_unmarked(sentence)])
    return statements


def _unmarked(text: str) -> _Readings:
    sentence = _SENTENCE_END.split(text)[-1]
    subject = _SUBJECT.match(sentence)
    return [text, sentence[subject.end() :]] if subject and not HEDGE.search(subject[0]) else [text]


def _goes_on_with_hedge(text: str) -> bool:
    return HEDGE.match(text.lstrip(" \n}$,.(")) is not None
