"""Records as readers see them: keys in lower case, the user's `columns=` applied, and errors given their place."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.scores import DecimalMarks
from curri_plugins.base.text import Row
from curri_plugins.data import literals, names
from curri_plugins.data.formats import Located
from curri_plugins.data.names import MISSING, lookup
from curri_plugins.data.options import OF_A_RESPONSE, Columns


class Records:
    """Can be gone through once: as they are in the source, or `parsed`."""

    def __init__(self, located: Located, columns: Columns | None = None) -> None:
        self._columns = {target: str(path) for target, path in (columns or {}).items() if path is not None}
        self._unwanted = {names.squashed(name) for name, path in (columns or {}).items() if path is None}
        self.cells, self._marks = literals.Cells(), DecimalMarks()
        self.spellings: dict[str, str] = {}
        """From each key to the source's own spelling of it."""
        self.place: str | None = None
        """Of the record in hand."""
        records = self._prepare(located)
        with self.locating_errors():
            first = next(records, None)
            if first is None:
                raise CurriError("The data has no rows.")
        self.first = first
        self._records = itertools.chain([first], records)

    def __iter__(self) -> Iterator[Row]:
        return self._records

    def parsed(self) -> Iterator[Row]:
        """With the messages and lists that cells hold as text made into data."""
        return map(self.cells.parsed, self._records)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the place of the record in hand before the message of any error about it."""
        try:
            yield
        except CurriError as error:
            if self.place is None:
                raise
            raise CurriError(f"{self.place}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise CurriError(f"{self.place or 'The data'} does not have the first row's layout: {error!r}") from error

    def _prepare(self, located: Located) -> Iterator[dict[str, Any]]:
        place = ""
        for number, (place, raw) in enumerate(located):
            limits.check_size(raw, place)
            self.place = place
            if not isinstance(raw, Mapping):
                raise CurriError(f"a row must be an object with named fields, not {raw!r:.80}.")
            keys, of_scores = _keys(tuple(raw))
            self.spellings.update(zip(keys, raw, strict=True))
            # pandas writes NaN for a missing text.
            record: dict[str, Any] = {
                key: None if isinstance(value, float) and math.isnan(value) and key not in of_scores else value
                for key, value in zip(keys, raw.values(), strict=True)
            }
            if self._columns or self._unwanted:
                record = self._renamed(record, is_first=number == 0)
                of_scores = _keys(tuple(record))[1]
            for key in of_scores:
                if isinstance(record[key], str):
                    self._marks.see(record[key])
            yield record
            self.place = None
        self.place = place.rpartition(",")[0] or None
        self._marks.finish()
        self.place = None

    def _renamed(self, record: dict[str, Any], is_first: bool) -> dict[str, Any]:
        found = {target: _find(record, path) for target, path in self._columns.items()}
        replaced = self._unwanted | {*map(names.squashed, found)}
        if "rank" in found and "score" not in found:  # A score would come first.
            replaced |= {"score"}
        renamed = {key: value for key, value in record.items() if names.squashed(key) not in replaced}
        renamed |= {target: None if value is MISSING else value for target, value in found.items()}
        for target, path in self._columns.items():
            if found[target] is not MISSING:
                continue
            items = literals.parse(renamed.get("responses")) or renamed.get("responses")
            if target in OF_A_RESPONSE and isinstance(items, list) and items and lookup(items[0], path) is not MISSING:
                renamed["responses"] = [{**item, target: names.at(item, path)} for item in items]
                del renamed[target]
            elif is_first:
                raise CurriError(f"columns= names {path!r}, which is not there. {suggest(path, record)}")
        return renamed


def _find(record: dict[str, Any], path: str) -> Any:
    """A path may lead into a cell that holds an object as text."""
    head, _, rest = path.partition(".")
    value = lookup(record, path)
    return lookup(literals.parse(lookup(record, head)), rest) if value is MISSING and rest else value


@functools.lru_cache(4096)
def _keys(spelt: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    """The keys in lower case, and those that name a score. Two that differ only in case both stay."""
    counts = Counter(map(names.normal, spelt))
    keys = [names.normal(key) if counts[names.normal(key)] == 1 else str(key) for key in spelt]
    pattern = r"(?<![a-z])(score|rating|reward|rank|helpfulness|distinguishability|complexity)|(score|rating)$"
    return keys, [key for key in keys if re.search(pattern, key)]
