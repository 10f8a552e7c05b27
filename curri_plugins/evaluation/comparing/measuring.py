"""Measures a model on each held-out prompt: by the labels or a judge, as `evaluate` does, or by a custom function."""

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
from curri_plugins.evaluation.report.figures import RATE_METRICS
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
        raise CurriError(f"The metric {metric!r} is not a function. Pass f(model, tokenizer, prompts).")
    return function


@dataclass(frozen=True)
class Metric:
    """The metric that decides a comparison: a custom function, a judge, or otherwise the preference accuracy."""

    judge_argument: Any
    max_new_tokens: int
    function: MetricFunction | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached judge, so that each worker process opens its own."""
        return Metric, (self.judge_argument, self.max_new_tokens, self.function)

    @functools.cached_property
    def judge(self) -> Plugin | None:
        return None if self.judge_argument is None else resolve_judge(self.judge_argument)

    @property
    def initial_value(self) -> float | None:
        """The value of the initial model, if it is known without measuring."""
        return 0.5 if self.name in RATE_METRICS else None

    @property
    def name(self) -> str:
        """The kind of metric: `custom`, `accuracy`, `win_rate` or `reward`.

        A judge that compares answers has no absolute rewards, so its metric is the win rate against the initial model.
        """
        if self.function is not None:
            return "custom"
        if self.judge is None:
            return "accuracy"
        return "win_rate" if self.judge.traits.compares else "reward"


class Measure:
    """Measures the trainer's model on each held-out prompt.

    Create it before training, because it takes its reference values from the initial model.
    """

    def __init__(self, metric: Metric, trainer: Any, held_out: HeldOut, cache: Cache) -> None:
        self._metric = metric
        self._trainer = trainer
        self._held_out = held_out
        self._cache = cache
        self._initial_margins = (
            measures.pair_margins(self._evaluated_model(), held_out) if metric.name == "accuracy" else []
        )
        self._initial_answers = self._answer() if metric.name == "win_rate" else None

    def at_start(self) -> list[float | None]:
        """Return the values of the initial model. Call this before training."""
        known = self._metric.initial_value
        return self() if known is None else [known] * len(self._held_out.questions)

    def __call__(self) -> list[float | None]:
        """Return the value for each prompt, or None for a prompt on which the judge gave no verdict."""
        if self._metric.function is not None:
            return self._call_function(self._metric.function)
        if self._metric.judge is None:
            margins = measures.pair_margins(self._evaluated_model(), self._held_out)
            return [*by_question(measures.pair_outcomes(margins, self._initial_margins, self._held_out)).values()]
        sides = [self._answer()]
        if self._initial_answers:
            sides.append(self._initial_answers)
        duels = list(zip(self._held_out.questions, *sides, strict=True))
        verdicts = judge_duels(self._metric.judge, "Judging", duels, self._cache)
        if not any(verdicts):
            raise CurriError(f"The {self._metric.judge} gave no verdict on any held-out answer.")
        return [None if rewards is None else _value_of(rewards) for rewards in verdicts]

    def _call_function(self, function: MetricFunction) -> list[float | None]:
        """Call the user's metric. The random state is restored afterwards, so the metric cannot affect training."""
        model = compat.unwrap(self._trainer.model)
        prompts = [each.row["prompt"] for each in self._held_out.questions]
        with Network(model).evaluating(), global_generators_seeded(self._trainer.args.seed):
            returned = function(model, self._trainer.processing_class, prompts)
        try:
            values: list[Any] = [float(value) for value in returned]
        except (TypeError, ValueError):
            values = []
        if len(values) != len(prompts) or not np.isfinite(values).all():
            raise CurriError(
                f"The metric must return a finite number for each of the {len(prompts)} prompts, not {returned!r:.80}."
            )
        return values

    def _answer(self) -> list[Answer]:
        answers = self._evaluated_model().answer(
            self._held_out.questions, self._metric.max_new_tokens, Decoding(TEMPERATURE), self._trainer.args.seed, None
        )
        return [turns[0] for turns in answers]

    def _evaluated_model(self) -> EvaluatedModel:
        model = compat.unwrap(self._trainer.model)
        models = Models(Network(model), None, ChatTokenizer(self._trainer.processing_class, model))
        return EvaluatedModel("model", models, MAX_LENGTH, self._cache, is_chat(self._held_out.rows[0]))


def _value_of(rewards: tuple[float, ...]) -> float:
    """Return the outcome against the initial model if there are two rewards, and otherwise the only reward."""
    return outcome(rewards[0] - rewards[1]) if len(rewards) > 1 else rewards[0]
