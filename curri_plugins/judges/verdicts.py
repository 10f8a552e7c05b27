"""What the judges that ask another model share: each question is asked once, and failures are counted."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from curri_plugins.base.cache import Cache
from curri_plugins.base.seeds import digest
from curri_plugins.judges.client import Failures, NoAnswer

Verdict = float | NoAnswer
Keep = Callable[[Any, float], float]
"""Stores a question's verdict, and returns it. It may be called from any thread."""


class Verdicts:
    def __init__(self, identity: Any, cache_dir: str | os.PathLike[str] | None, max_failure_rate: float = 0.5) -> None:
        """`identity` is all, but for the question, that a verdict depends on. If it is None, none is stored."""
        self.identity = identity and digest(identity)
        self.failures = Failures("{failed:,} of the judge's {asked:,} verdicts were unreadable", max_failure_rate)
        self._cache = Cache("verdicts", cache_dir)
        self._cache.get([])  # A cache that cannot be used fails now.

    def get(self, questions: Sequence[Any], ask: Callable[[list[Any], Keep], list[Verdict]]) -> list[float | None]:
        """Each verdict is stored as it arrives, so that an error loses none. A failure is not stored."""
        keys, known, new = self._cache.look_up(self.identity, questions)
        answers = dict(zip(new, ask([*new.values()], self._keep), strict=True)) if new else {}
        self.failures.count(len(known) + len(new), [found for found in answers.values() if isinstance(found, NoAnswer)])
        known |= {key: found for key, found in answers.items() if not isinstance(found, NoAnswer)}
        return [known.get(key) for key in keys]

    def _keep(self, question: Any, verdict: float) -> float:
        if self.identity:
            self._cache.put({digest(self.identity, question): verdict})
        return verdict
