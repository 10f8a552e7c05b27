"""Turns a `judge=` argument into one judge: a plugin, a reward model, a reward function, or a weighted list."""

import difflib
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, Self

from transformers import TrainerState

from curri_plugins.base import ranks
from curri_plugins.base.checks import Finite, check, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text
from curri_plugins.plugins import calls
from curri_plugins.plugins.registry import catalogue
from curri_plugins.plugins.resolve import IMPORT_PATH, Plugin, distinct_names, resolve


def resolve_judge(judge: Any) -> Plugin:
    if judge is None:
        raise CurriError(
            "Online sampling needs a judge: pass judge=, with a reward model's name or folder, "
            "or a function f(prompts, completions, **columns) that returns one number a completion."
        )
    if isinstance(judge, list | tuple):
        return resolve("judge", "weighted", judges=judge)
    if is_reward_model(judge):
        return resolve("judge", "reward_model", model=os.fspath(judge) if isinstance(judge, os.PathLike) else judge)
    return resolve("judge", judge)


def is_reward_model(judge: Any) -> bool:
    if not isinstance(judge, str):
        return isinstance(judge, os.PathLike) or (hasattr(judge, "config") and hasattr(judge, "parameters"))
    names = catalogue().names("judge")
    if judge in names or IMPORT_PATH.fullmatch(judge):
        return False
    if "/" in judge or Path(judge).is_dir():
        return True
    # A bare word may be an old hub name, but more likely it is a slip, or the judge of a plugin that is broken.
    return not (difflib.get_close_matches(judge.lower(), names) or catalogue().broken)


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


class JudgeLog:
    def __init__(self, trainer_state: Any = None) -> None:
        """Outside training, a judge sees the state of a finished run."""
        self._state = trainer_state or TrainerState(epoch=1, global_step=1, max_steps=1, num_train_epochs=1)
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._columns: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"trainer_state": self._state, "log_metric": self._log_metric, "log_extra": self._log_extra}

    def take_metrics(self) -> dict[str, float]:
        """The mean of each since the last time, over all processes. All must call this."""
        everyones, self._metrics = ranks.gather(dict(self._metrics)), defaultdict(list)
        names = sorted({name for some in everyones for name in some})
        return {name: fmean(value for some in everyones for value in some.get(name, ())) for name in names}

    def take_extras(self, count: int) -> list[dict[str, Any]]:
        """For each of the `count` completions that were judged last."""
        columns, self._columns = self._columns, defaultdict(list)
        for name, values in columns.items():
            if len(values) != count:
                raise CurriError(f"log_extra got {len(values)} values of {name!r} for {count} completions.")
        return [{name: values[index] for name, values in columns.items()} for index in range(count)]

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns[column] += [each if isinstance(each, str | int | float | None) else str(each) for each in values]
