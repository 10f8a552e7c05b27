"""What a label says of which response won."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.data import names
from curri_plugins.data.readers.ambiguous_labels import LabelledRow, remedy

_TIE = re.compile(r"tie.*|draw|equal.*|(about)?(the)?same|both.*|neither.*|none|nopreference|unsure|skip.*|a=b|=")
_FILLER = re.compile(
    r"[\[\]()*'\".:]|model|response|answer|output|completion|generation|conversation|candidate|option|assistant|reply"
    r"|summary|text|winner|wins|preferred|prefer|is|much|slightly|significantly|better|vote|the|>+\w+$"
)
_POSITIONS = {"a": 0, "left": 0, "first": 0, "b": 1, "right": 1, "second": 1}


def each(value: Any) -> Iterator[Any]:
    """The labels in a cell. Labelling tools wrap each in an object, and list those of several people."""
    if isinstance(value, list):
        for item in value:
            yield from each(item)
    elif isinstance(value, Mapping):
        yield from each(names.cell(value, ("selected", "choices", "value")) or str(value))
    elif value is not None and names.normal(value) not in ("", "n/a", "na", "-"):
        yield value


def as_flag(value: Any, column: str) -> bool:
    if (flag := {"1": True, "true": True, "0": False, "false": False}.get(_spelt(value or 0))) is None:
        raise CurriError(f"{column} must be 1 or 0, not {value!r:.80}.")
    return flag


class Labels:
    """Reads the labels of one source."""

    def __init__(self, values: Sequence[Any] | None) -> None:
        self._values = None if values is None else [*map(_spelt, values)]
        self._numbers: set[str] = set()
        """Those that stood for responses whose columns have no numbers."""
        self._first_rows: dict[str, LabelledRow] = {}
        """The first row with each label that is a number, for an error to show."""

    def winner(
        self, label: Any, column: str, noun: str, tags: Sequence[str], models: Sequence[Any], row: LabelledRow
    ) -> int | None:
        """Its index among `tags`, or None for a tie. A label may also be a response, or its model's name."""
        spelt = _spelt(label)
        if self._values and spelt in self._values:
            return (0, 1, None)[self._values.index(spelt)]
        if _TIE.fullmatch(spelt):
            return None
        word = spelt if spelt in tags or re.fullmatch(r"-?[\d.]+", spelt) else _FILLER.sub("", spelt)
        is_bare_number = word == spelt and not word.isalpha()
        if re.fullmatch(r"-?\d", word):
            self._first_rows.setdefault(word, row)
        if not (self._values and is_bare_number):
            if word in tags:
                return tags.index(word)
            if word in _POSITIONS:
                return _POSITIONS[word]
            if noun == "humanref" and word in ("0", "1"):  # SHP.
                return 1 - int(word)
            if (noun, column) == ("output", "preference") and re.fullmatch(r"0|1\.\d+", word):  # AlpacaFarm.
                return None if word in ("0", "1.5") else int(float(word) > 1.5)
            if word in ("1", "2") and not tags[0].isdecimal():
                self._numbers |= {word} if is_bare_number else set()
                return int(word) - 1
        for known in (row.responses, models):
            if known.count(label) == 1:
                return known.index(label)
        fault = f"{column} is {label!r:.80}, which does not say whether {' or '.join(tags)} won."
        if self._values:
            raise CurriError(f"{fault} It is not among the values {', '.join(self._values)}. Correct it, or them.")
        raise CurriError(f"{fault} {remedy({word: row} | self._first_rows)}")

    def finish(self) -> None:
        if self._numbers == {"1"}:
            raise CurriError(f"Every label is 1, which may mean either response. {remedy(self._first_rows)}")


def _spelt(label: Any) -> str:
    text = names.normal(label)
    return text.removesuffix(".0") if re.fullmatch(r"-?[\d.]+", text) else names.squashed(text)
