"""Parses scores, including numbers that were typed as text in any locale."""

import math
import re
from typing import Any

from curri_plugins.base.errors import CurriError

_BLANK_SCORES = ("", "-", "na", "n/a", "#n/a", "none", "null")
# Maps the Unicode minus and full-width punctuation to ASCII.
_SIGNS = str.maketrans("−－．，", "--.,")
# A number such as 1.250 or 1,250, whose separator may mark decimals or thousands.
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# A number with thousands separators, such as 1,250,000.5.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,'’\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?")


class DecimalCommaText(str):
    """A cell of a semicolon-separated file, where a comma in a number is the decimal mark."""


def as_score(value: Any, what: str) -> float | None:
    """Convert a number or its text to a finite float, or to None if it is blank. `what` names it in errors."""
    if value is None or (isinstance(value, str) and value.strip().lower() in _BLANK_SCORES):
        return None
    number = _with_decimal_point(value, what) if isinstance(value, str) else value
    try:
        score = float(number)
    except (TypeError, ValueError, OverflowError):
        raise CurriError(f"{what} is {value!r:.80}, which is not a number.") from None
    if not math.isfinite(score):
        raise CurriError(f"{what} is {value!r}. A score must be finite: correct it, or remove the row.")
    return score


class DecimalMarks:
    """Raises an error if a source's scores have an ambiguous decimal mark.

    The text 1.250 can mean 1.25 or 1250, and only the source's other scores can tell which.
    """

    def __init__(self) -> None:
        # For each mark, an example of a number in which it must be the decimal mark.
        self._decimal: dict[str, str] = {}
        # For each mark, an example of a number in which it may also separate thousands.
        self._ambiguous: dict[str, str] = {}
        self._has_whole_number = False
        self._expects_commas = False

    def see(self, typed: str) -> None:
        """Record one score that was typed as text, and check it against the earlier ones."""
        text = _clean(typed)
        number = re.fullmatch(r"[+-]?[\d.,'’\s]*?(?:([.,])\d+)?", text)
        if not number or not text.strip("+-"):
            return
        self._expects_commas |= isinstance(typed, DecimalCommaText)
        mark = number[1]
        if mark is None:
            self._has_whole_number = True
        elif _MAY_BE_THOUSANDS.fullmatch(text):
            self._ambiguous.setdefault(mark, text)
        else:  # A mark that occurs twice separates thousands, so the other one is the decimal mark.
            self._decimal.setdefault(mark if text.count(mark) == 1 else ".,".replace(mark, ""), text)
        for mark, other in (".,", ",."):
            if mark in self._ambiguous and (beside := self._decimal.get(other) or self._ambiguous.get(other)):
                self._raise_ambiguous(mark, f"beside {beside}")

    def finish(self) -> None:
        """Run the check that needs all of the source's scores."""
        if self._expects_commas and self._has_whole_number and "." in self._ambiguous and "." not in self._decimal:
            self._raise_ambiguous(".", "in a file with semicolons")

    def _raise_ambiguous(self, mark: str, where: str) -> None:
        raise CurriError(
            f"the score {self._ambiguous[mark]} is ambiguous: {where}, its {'point' if mark == '.' else 'comma'} may "
            "mark decimals or thousands. Write all scores with one decimal mark, and no thousands separator."
        )


def _clean(typed: str) -> str:
    """Remove spaces and the leading apostrophe with which a spreadsheet marks text, and convert signs to ASCII."""
    return typed.strip().removeprefix("'").translate(_SIGNS)


def _with_decimal_point(typed: str, what: str) -> str:
    text = _clean(typed)
    if _MAY_BE_THOUSANDS.fullmatch(text):
        if "," in text and not isinstance(typed, DecimalCommaText):
            raise CurriError(
                f"{what} is {typed!r}, and its comma may mark decimals or thousands. Write it with a point."
            )
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    return text.replace(",", ".")
