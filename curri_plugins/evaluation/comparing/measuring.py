"""How good a model is on each held-out prompt, by the labels or a judge, as `evaluate` has them, or by a function."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from curri_plugins.base.cache import Cache
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import is_chat
from curri_plugins.evaluation import measures
from curri_plugins.evaluation.evaluated_model import Answer, EvaluatedModel, judge_duels
from curri_plugins.evaluation.questions import MAX_LENGTH, TEMPERATURE, HeldOut
from curri_plugins.evaluation.report.figures import SHARES
from curri_plugins.evaluation.statistics import by_question, outcome
from curri_plugins.judges.resolve import resolve_judge
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.training import compat

MetricFunction = Callable[[Any, Any, list[Any]], Any]


def resolve_metric(metric: Any) -> MetricFunction:
    try:
        function = pkgutil.resolve_name(metric) if isinstance(metric, str) else metric
    except (ImportError, AttributeError, ValueError) as error:
        raise CurriError(f"The metric {metric!r} cannot be imported as module:function: {error}") from error
    if not callable(function):
        raise CurriError(f"The metric {metric!r} is no function. Give f(model, tokenizer, prompts).")
    return function


@dataclass(frozen=True)
class Metric:
    judge_argument: Any
    max_new_tokens: int
    function: MetricFunction | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the judge for itself."""
        return Metric, (self.judge_argument, self.max_new_tokens, self.function)

    @functools.cached_property
    def judge(self) -> Plugin | None:
        return None if self.judge_argument is None else resolve_judge(self.judge_argument)

    @property
    def untrained(self) -> float | None:
        """What the starting model gets, if that is known without measuring."""
        return 0.5 if self.name in SHARES else None

    @property
    def name(self) -> str:
        """A win rate is against the starting model, for a judge whose rewards mean something only among rivals."""
        if self.function is not None:
            return "custom"
        return "accuracy" if self.judge is None else "win_rate" if self.judge.traits.compares else "reward"


class Measure:
    """It is made before training, while the trainer's model is still the starting one."""

    def __init__(self, metric: Metric, trainer: Any, held_out: HeldOut, cache: Cache) -> None:
        self._metric, self._trainer, self._held_out, self._cache = metric, trainer, held_out, cache
        self._margins = measures.margins(self._evaluated_model(), held_out) if metric.name == "accuracy" else []
        self._answers = self._answer() if metric.name == "win_rate" else None

    def at_start(self) -> list[float | None]:
        """Before training."""
        known = self._metric.untrained
        return self() if known is None else [known] * len(self._held_out.questions)

    def __call__(self) -> list[float | None]:
        """None for a prompt on which the judge gave no verdict."""
        if self._metric.function is not None:
            return self._ask(self._metric.function)
        if self._metric.judge is None:
            ours = measures.margins(self._evaluated_model(), self._held_out)
            return [*by_question(measures.outcomes(ours, self._margins, self._held_out)).values()]
        sides = [self._answer(), *filter(None, [self._answers])]
        duels = list(zip(self._held_out.questions, *sides, strict=True))
        verdicts = judge_duels(self._metric.judge, "Judging", duels, self._cache)
        if not any(verdicts):
            raise CurriError(f"The {self._metric.judge} gave no verdict on any held-out answer.")
        return [None if each is None else outcome(each[0] - each[1]) if each[1:] else each[0] for each in verdicts]

    def _ask(self, function: MetricFunction) -> list[float | None]:
        """Whatever random numbers it draws, training goes on as it would have."""
        model, prompts = compat.unwrap(self._trainer.model), [each.row["prompt"] for each in self._held_out.questions]
        with Network(model).evaluating(), global_generators_seeded(self._trainer.args.seed):
            found = function(model, self._trainer.processing_class, prompts)
        try:
            values: list[Any] = [float(value) for value in found]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(prompts) or not np.isfinite(values).all():
            raise CurriError(
                f"The metric must return a finite number for each of the {len(prompts)} prompts, not {found!r:.80}."
            )
        return values

    def _answer(self) -> list[Answer]:
        questions, seed = self._held_out.questions, self._trainer.args.seed
        answers = self._evaluated_model().answer(
            questions, self._metric.max_new_tokens, Decoding(TEMPERATURE), seed, None
        )
        return [turns[0] for turns in answers]

    def _evaluated_model(self) -> EvaluatedModel:
        model = compat.unwrap(self._trainer.model)
        models = Models(Network(model), None, ChatTokenizer(self._trainer.processing_class, model))
        return EvaluatedModel("model", models, MAX_LENGTH, self._cache, is_chat(self._held_out.rows[0]))
