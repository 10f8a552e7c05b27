"""Reading a score, however it was typed."""

import math
import re
from typing import Any

from curri_plugins.base.errors import CurriError

_NO_SCORE = ("", "-", "na", "n/a", "#n/a", "none", "null")
_SIGNS = str.maketrans("−－．，", "--.,")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?P<mark>[.,'’\s])\d{3}(?:(?P=mark)\d{3})*(?:(?!(?P=mark))[.,]\d+)?")


class DecimalCommaText(str):
    """A cell of a file that is separated by semicolons, in which a comma in a number is the decimal mark."""


def as_score(value: Any, what: str) -> float | None:
    """None where there is none. A number typed as text counts as the number."""
    if value is None or (isinstance(value, str) and value.strip().lower() in _NO_SCORE):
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
    """Watches scores that are typed as text. 1.250 is 1.25 or 1250, and only the others can tell which."""

    def __init__(self) -> None:
        self._decimal: dict[str, str] = {}
        """For each mark, a number in which it can only mark decimals."""
        self._doubtful: dict[str, str] = {}
        self._has_whole_number = self._expects_commas = False

    def see(self, typed: str) -> None:
        text = _bare(typed)
        if not (number := re.fullmatch(r"[+-]?[\d.,'’\s]*?(?:([.,])\d+)?", text)) or not text.strip("+-"):
            return
        self._expects_commas |= isinstance(typed, DecimalCommaText)
        if (mark := number[1]) is None:
            self._has_whole_number = True
        elif _MAY_BE_THOUSANDS.fullmatch(text):
            self._doubtful.setdefault(mark, text)
        else:  # A mark that comes twice groups thousands, which leaves the other for decimals.
            self._decimal.setdefault(mark if text.count(mark) == 1 else ".,".replace(mark, ""), text)
        for mark, other in (".,", ",."):
            if mark in self._doubtful and (beside := self._decimal.get(other) or self._doubtful.get(other)):
                self._refuse(mark, f"beside {beside}")

    def finish(self) -> None:
        if self._expects_commas and self._has_whole_number and "." in self._doubtful and "." not in self._decimal:
            self._refuse(".", "in a file with semicolons")

    def _refuse(self, mark: str, where: str) -> None:
        raise CurriError(
            f"the score {self._doubtful[mark]} is ambiguous: {where}, its {'point' if mark == '.' else 'comma'} may "
            "mark decimals or thousands. Write all scores with one decimal mark, and no thousands separator."
        )


def _bare(typed: str) -> str:
    """A leading apostrophe is how a spreadsheet marks a number as text."""
    return typed.strip().removeprefix("'").translate(_SIGNS)


def _with_decimal_point(typed: str, what: str) -> str:
    text = _bare(typed)
    if _MAY_BE_THOUSANDS.fullmatch(text):
        if "," in text and not isinstance(typed, DecimalCommaText):
            raise CurriError(
                f"{what} is {typed!r}, and its comma may mark decimals or thousands. Write it with a point."
            )
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    return text.replace(",", ".")
