"""Records as readers see them: keys in lower case, the user's `columns=` applied, and errors given their place."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from curri_plugins.data.fields import MISSING, lookup, normal
from curri_plugins.data.sources import Located
from curri_plugins.errors import CurriError, suggest
from curri_plugins.plugins.protocols import Row

_OF_A_RESPONSE = ("response", "score", "rank")
_OF_A_PAIR = ("chosen", "rejected", "score_chosen", "score_rejected")
TARGETS = ("prompt", "system", "category", *_OF_A_PAIR, "responses", "scores", *_OF_A_RESPONSE)


class Records:
    def __init__(self, located: Located, columns: Mapping[str, str] | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise CurriError(f"columns={columns!r} must be a dict from our names to yours: {{'prompt': 'question'}}.")
        for target in columns or ():
            if target not in TARGETS:
                raise CurriError(
                    f"columns= maps our names to yours, and {target!r} is not one of ours. {suggest(target, TARGETS)}"
                )
        self._columns = columns or {}
        self._place: str | None = None
        records = self._prepare(located)
        with self.locating_errors():
            first = next(records, None)
        if first is None:
            raise CurriError("The data has no rows.")
        self.first = first
        self._records = itertools.chain([first], records)

    def __iter__(self) -> Iterator[Row]:
        return self._records

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Put the place of the record in hand before the message of any error about it."""
        try:
            yield
        except CurriError as error:
            if self._place is None:
                raise
            raise CurriError(f"{self._place}: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise CurriError(f"{self._place or 'The data'} does not have the first row's layout: {error!r}") from error

    def _prepare(self, located: Located) -> Iterator[Row]:
        for number, (place, raw) in enumerate(located):
            self._place = place
            if not isinstance(raw, Mapping):
                raise CurriError(f"a row must be an object with named fields, not {raw!r:.80}.")
            record = {normal(key): value for key, value in raw.items()}
            yield self._renamed(record, is_first=number == 0) if self._columns else record
            self._place = None

    def _renamed(self, record: dict[str, Any], is_first: bool) -> Row:
        found = {target: lookup(record, path) for target, path in self._columns.items()}
        renamed = record | {target: None if value is MISSING else value for target, value in found.items()}
        if "rank" in found and "score" not in found:  # A score would come first.
            renamed.pop("score", None)
        for target, path in self._columns.items():
            if found[target] is not MISSING:
                continue
            items = renamed.get("responses")
            if target in _OF_A_RESPONSE and isinstance(items, list) and items and lookup(items[0], path) is not MISSING:
                values = [lookup(item, path) for item in items]
                renamed["responses"] = [
                    {**item, target: None if value is MISSING else value}
                    for item, value in zip(items, values, strict=True)
                ]
                del renamed[target]
            elif is_first:
                raise CurriError(f"columns= names {path!r}, which is not there. {suggest(path, record)}")
        return renamed
