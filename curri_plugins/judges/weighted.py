"""Several judges as one."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

from curri_plugins.base.checks import Finite, check, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.plugins import calls
from curri_plugins.plugins.resolve import distinct_names


class Weighted:
    """The weighted sum of the rewards of `judges`, each given as a `judge=` argument would be.

    Where one gives no verdict, there is none. With `missing="skip"` the others' sum counts, as it does in TRL.
    """

    reads_reasoning = True  # For those of its judges that do.

    @checked
    def __init__(
        self,
        judges: Sequence[Any],
        weights: Sequence[float] | None = None,
        missing: Literal["abstain", "skip"] = "abstain",
    ) -> None:
        if not isinstance(judges, list | tuple) or not judges:
            raise CurriError("judges must be a list of one or more judges.")
        self._weights = [1.0] * len(judges) if weights is None else weights
        if not isinstance(self._weights, list | tuple) or len(self._weights) != len(judges):
            raise CurriError(f"weights={weights!r} must be a list with a number for each of the {len(judges)} judges.")
        check("weights", self._weights, Sequence[Finite])
        self.judges, self._skips, self._entered = [*map(resolve_judge, judges)], missing == "skip", ExitStack()
        self.part_names = distinct_names([judge.name for judge in self.judges])
        self._latest_parts: dict[str, list[float | None]] = {}
        self.compares = any(judge.traits.compares for judge in self.judges)
        if any(judge.traits.state_dict for judge in self.judges):
            self.state_dict, self.load_state_dict = self._state_dict, self._load_state_dict

    def cache_key(self) -> Any:
        keys = [judge.cache_key() for judge in self.judges]
        return None if None in keys else [keys, self._weights, self._skips]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for judge in self.judges:
                stack.enter_context(judge.entered())
            self._entered = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)

    @contextmanager
    def in_steady_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for judge in self.judges:
                stack.enter_context(judge.traits.in_steady_use())
            yield

    def __call__(self, prompts: list[Text], completions: list[Text], **columns: Any) -> list[float | None]:
        by_judge = [calls.judge(judge, prompts, completions, columns) for judge in self.judges]
        self._latest_parts = dict(zip(self.part_names, by_judge, strict=True))
        return [self._sum(rewards) for rewards in zip(*by_judge, strict=True)]

    def latest_parts(self) -> dict[str, list[float | None]]:
        return self._latest_parts

    def _sum(self, rewards: Sequence[float | None]) -> float | None:
        terms = [weight * reward for weight, reward in zip(self._weights, rewards, strict=True) if reward is not None]
        return math.fsum(terms) if len(terms) >= (1 if self._skips else len(rewards)) else None

    def _state_dict(self) -> dict[str, Any]:
        return {"judges": [calls.export_state(judge) for judge in self.judges]}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        for judge, own in zip(self.judges, state["judges"], strict=True):
            if own is not None:
                judge.instance.load_state_dict(own)
