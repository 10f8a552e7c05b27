"""What TRL hands a reward function beside the dataset's columns."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from transformers import TrainerState

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError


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
