"""When to sample next, so that the checks stay within their share of the run's time."""

import math
import time

from curri_plugins.base import ranks

_SHARE = 0.04
_MAX_CHECKS = 50
_WARM_UP = 3  # Steps. The first is far slower than the others.


class Pacing:
    def __init__(self, every: float | None, step: int, max_steps: int, cost: float) -> None:
        """`cost` is a guess at a check's seconds."""
        self._every = every and (math.ceil(every * max_steps) if every < 1 else int(every))
        self._first_step, self._max_steps, self._cost = step, max_steps, cost
        self._next = max_steps
        self._began = time.perf_counter()
        self._spent = 0.0

    def is_due(self, step: int) -> bool:
        if step == self._first_step + 1:
            self._began = time.perf_counter()
        elif step == self._first_step + _WARM_UP:
            self._plan(step)
        return step >= self._max_steps or (step % self._every == 0 if self._every else step >= self._next)

    def note_check(self, step: int, seconds: float) -> None:
        self._cost, self._spent = seconds, self._spent + seconds
        if step >= self._first_step + _WARM_UP:
            self._plan(step)

    def _plan(self, step: int) -> None:
        """Spread the checks that the rest of the budget pays for evenly, with one at the last step."""
        if self._every:
            return
        per_step = (time.perf_counter() - self._began - self._spent) / (step - self._first_step - 1)
        budget = _SHARE * per_step * (self._max_steps - self._first_step) - self._spent
        steps = math.ceil((self._max_steps - step) / max(1, budget // max(self._cost, 1e-6)))
        self._next = ranks.gather(step + max(steps, self._max_steps // _MAX_CHECKS))[0]
