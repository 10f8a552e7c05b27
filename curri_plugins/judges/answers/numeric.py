"""The judge `numeric`, and the forms in which a number can be written."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

from curri_plugins.base.text import Row
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.responses import Mention, Response

# Two numbers are equal if they are within both tolerances. So 0.333333 equals 1/3, and 0.33 does not.
_ABSOLUTE_TOLERANCE = Fraction(1, 10**6)
_RELATIVE_TOLERANCE = Fraction(1, 10**5)

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_NUMBER = re.compile(
    r"""
    (?<![A-Za-z\d_^√]) (?<!\d\.) (?<!\^\{) (?<!sqrt[{(])        # Not part of a name, an exponent or a root.
    (?>
        (?P<minus> (?<![)%]) [-−] )? (?: \\?[$€£] )?
        (?:
            (?: (?P<whole>\d++) (?: [ ] | (?=\\) ) )?           # 2 1/2
            (?: \\[dt]?frac\{(?P<top>-?\d++)\}\{(?P<bottom>\d++)\} | (?P<over>\d++)/(?P<under>\d++) (?![.,]\d) )
          | (?P<grouped> [1-9]\d{0,2} (?: (?: ,\\! | , | \{,\} | \\, ) \d{3} )++ (?!\d) (?: \.\d++ )? )
          | (?P<plain> (?: \d++ (?: [.,]\d++ )? | \.\d++ ) (?: [eE][-+]?\d{1,3} (?!\d) )? )
        )
        (?: [ ] (?P<scale> thousand | million | billion ) )?
    )
    (?! \^\{?\d | [ ]?\\(?:pi|sqrt) | [π√] )                    # Not the base of a power, or a coefficient.
    """,
    re.VERBOSE,
)
# What may follow the number in a reference answer: a symbol, or a unit of one word.
_UNIT = re.compile(r"[\s$€£%°\\]*+(?:(?<=\s)(?!pi\b)(?:[A-Za-z]{2,}|[mgslh])(?:/\w+)?)?\.?")
# Matches the number of a step in a numbered list.
_STEP_NUMBER = re.compile(r"^[#* \t]*+(\d{1,2})[.)] +(?=\S)", re.MULTILINE)


class NumericJudge(AnswerJudge):
    r"""Checks that a response's final number equals the reference answer. Its plugin name is `numeric`.

    The final number is the one in `\boxed{}`, or after a phrase such as "the answer is", or in the last sentence.
    `1,000`, `$1000.00` and `2000/2` are equal, and units are ignored. A response that lists several numbers is wrong.

    Args:
        column: The column with the answers, which may be a dotted path. By default it is `answer`, `solution`,
            `reward_model.ground_truth` or another usual name.

    Examples:
        >>> NumericJudge()(completions=["23 + 45 = 68", "67 or 68"], answer=["#### 68", "#### 68"])
        [1.0, 0.0]
    """

    name = "numeric"

    def are_equal(self, reference: Fraction, answer: Fraction) -> bool:
        return abs(reference - answer) <= min(_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE * abs(reference))

    def _parse_reference(self, text: str) -> Fraction | None:
        return parse_number(text)

    def _is_correct(self, text: str, references: Sequence[Fraction], question: str, row: Row) -> bool:
        given = {mention.value for mention in find_numbers(question)}
        answers = Response(text, find_numbers(text), given).answers()
        return bool(answers) and any(all(self.are_equal(each, answer) for answer in answers) for each in references)


def parse_number(text: str) -> Fraction | None:
    """Return the value of a text that is one number, with an optional currency or unit. Otherwise return None."""
    text = text.lstrip("$+'")  # A spreadsheet marks text with a leading apostrophe.
    number = _NUMBER.match(text)
    return _value_of(number) if number and _UNIT.fullmatch(text, number.end()) else None


def find_numbers(text: str) -> list[Mention]:
    """Return the numbers in a text, except those that number its steps."""
    steps = {step.start(1) for step in _STEP_NUMBER.finditer(text)}
    numbers = (number for number in _NUMBER.finditer(text) if len(steps) < 2 or number.start() not in steps)
    return [Mention(value, *number.span()) for number in numbers if (value := _value_of(number)) is not None]


def _value_of(number: re.Match[str]) -> Fraction | None:
    if number["grouped"]:
        value = _exactly(re.sub(r"[^\d.]", "", number["grouped"]))
    elif number["plain"]:
        value = _exactly(number["plain"].replace(",", "."))
    elif denominator := _exactly(number["bottom"] or number["under"]):
        value = _exactly(number["whole"] or "0") + _exactly(number["top"] or number["over"]) / denominator
    else:
        return None
    return (-value if number["minus"] else value) * _SCALES.get(number["scale"], 1)


def _exactly(digits: str) -> Fraction:
    return Fraction(Decimal(digits))  # Unlike `int`, `Decimal` takes any number of digits.
