"""Turns a `judge=` argument into one judge, combines several judges, and collects what reward functions log."""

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
    """Return the judge for a `judge=` argument: a plugin, a reward model, a reward function, or a list of them."""
    if judge is None:
        raise CurriError(
            "Online sampling needs a judge: pass judge=, with a reward model's name or folder, or a function "
            "f(prompts, completions, **columns) that returns one number for each completion."
        )
    if isinstance(judge, list | tuple):
        return resolve("judge", "weighted", judges=judge)
    if is_reward_model(judge):
        return resolve("judge", "reward_model", model=os.fspath(judge) if isinstance(judge, os.PathLike) else judge)
    return resolve("judge", judge)


def is_reward_model(judge: Any) -> bool:
    """Return whether a `judge=` argument is a reward model, given as a Hub id, a folder or an instance."""
    if not isinstance(judge, str):
        return isinstance(judge, os.PathLike) or (hasattr(judge, "config") and hasattr(judge, "parameters"))
    names = catalogue().names("judge")
    if judge in names or IMPORT_PATH.fullmatch(judge):
        return False
    if "/" in judge or Path(judge).is_dir():
        return True
    # A single word may be a legacy Hub id, but is more likely a typo, or the name of a plugin that failed to load.
    return not (difflib.get_close_matches(judge.lower(), names) or catalogue().broken)


class Weighted:
    """A judge whose reward is the weighted sum of other judges' rewards.

    Args:
        judges: The judges, each in any form that `judge=` accepts.
        weights: One weight per judge. By default all are 1.
        missing: What to do when a judge gives no reward for a completion. With `"abstain"`, the completion gets no
            reward. With `"skip"`, it gets the sum of the other rewards, as in TRL.

    Example:
        ```python
        judge = {"name": "weighted", "judges": [is_correct, "path/to/reward-model"], "weights": [1.0, 0.2]}
        ```
    """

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
        self.judges = [*map(resolve_judge, judges)]
        self._skips_missing = missing == "skip"
        self._entered = ExitStack()
        self.part_names = distinct_names([judge.name for judge in self.judges])
        self._latest_parts: dict[str, list[float | None]] = {}
        self.compares = any(judge.traits.compares for judge in self.judges)
        if any(judge.traits.state_dict for judge in self.judges):
            self.state_dict = self._state_dict
            self.load_state_dict = self._load_state_dict

    def cache_key(self) -> Any:
        keys = [judge.cache_key() for judge in self.judges]
        return None if None in keys else [keys, self._weights, self._skips_missing]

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
        required = 1 if self._skips_missing else len(rewards)
        return math.fsum(terms) if len(terms) >= required else None

    def _state_dict(self) -> dict[str, Any]:
        return {"judges": [calls.export_state(judge) for judge in self.judges]}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        for judge, own in zip(self.judges, state["judges"], strict=True):
            if own is not None:
                judge.instance.load_state_dict(own)


class JudgeLog:
    """Provides the `trainer_state`, `log_metric` and `log_extra` arguments of TRL's reward functions.

    Without a `trainer_state`, as outside training, judges see the state of a finished run.
    """

    def __init__(self, trainer_state: Any = None) -> None:
        self._state = trainer_state or TrainerState(epoch=1, global_step=1, max_steps=1, num_train_epochs=1)
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self._columns: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"trainer_state": self._state, "log_metric": self._log_metric, "log_extra": self._log_extra}

    def take_metrics(self) -> dict[str, float]:
        """Return each metric's mean over all processes since the last call. All processes must call this."""
        gathered = ranks.gather(dict(self._metrics))
        self._metrics = defaultdict(list)
        names = sorted({name for metrics in gathered for name in metrics})
        return {name: fmean(value for metrics in gathered for value in metrics.get(name, ())) for name in names}

    def take_extras(self, count: int) -> list[dict[str, Any]]:
        """Return and clear the extra columns, as one dict for each of the `count` completions just judged."""
        columns = self._columns
        self._columns = defaultdict(list)
        for name, values in columns.items():
            if len(values) != count:
                raise CurriError(f"log_extra got {len(values)} values of {name!r} for {count} completions.")
        return [{name: values[index] for name, values in columns.items()} for index in range(count)]

    def _log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        self._columns[column] += [each if isinstance(each, str | int | float | None) else str(each) for each in values]
