"""What the judges that ask another model share: each question is asked once, and failures are counted."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from curri_plugins.cache import Cache
from curri_plugins.errors import warn
from curri_plugins.seeds import digest
from curri_plugins.server import NoAnswer

Verdict = float | NoAnswer
Report = Callable[[int, Verdict], None]
"""Takes the place of a question, and its verdict. It may be called from any thread."""


class Verdicts:
    def __init__(self, identity: Any, cache_dir: str | os.PathLike[str] | None) -> None:
        """`identity` is all, but for the question, that a verdict depends on."""
        self.identity = digest(identity)
        self._cache = Cache("verdicts", cache_dir)
        self._cache.get([])  # A cache that cannot be used fails now.
        self._asked = 0
        self._failures: list[NoAnswer] = []

    def get(self, questions: Sequence[Any], ask: Callable[[list[Any], Report], None]) -> list[float | None]:
        """Each verdict is stored as it arrives, so that an error loses none. A failure is not stored."""
        keys = [digest(self.identity, question) for question in questions]
        known = self._cache.get(keys)
        new = {key: question for key, question in zip(keys, questions, strict=True) if key not in known}
        new_keys = list(new)

        def report(place: int, verdict: Verdict) -> None:
            if isinstance(verdict, NoAnswer):
                self._failures.append(verdict)
            else:
                self._cache.put({new_keys[place]: verdict})
                known[new_keys[place]] = verdict

        self._asked += len(new)
        if new:
            ask(list(new.values()), report)
        return [known.get(key) for key in keys]

    def warn_of_failures(self) -> None:
        failures, asked, self._failures, self._asked = self._failures, self._asked, [], 0
        if failures:
            warn(f"{len(failures):,} of the judge's {asked:,} verdicts were unreadable. The first: {failures[0]}")
