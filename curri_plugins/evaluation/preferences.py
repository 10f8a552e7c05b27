"""Preference accuracy: how often a model's implicit reward, against its starting model, ranks a pair right."""

from collections.abc import Callable, Sequence
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.base.ranks import notify, warn
from curri_plugins.evaluation import origins
from curri_plugins.evaluation.evaluated_model import EvaluatedModel
from curri_plugins.evaluation.questions import HeldOut
from curri_plugins.evaluation.statistics import Outcome, by_question, difference_of_rates, outcome, rate, rates_by
from curri_plugins.plugins.protocols import Cell

_ROUNDING = 1e-4  # Of a difference between log-probabilities, which must not break a tie.


def choose_references(model: Any, baseline: Any, reference: Any) -> tuple[Any, Any] | None:
    """What each of the two began from. None if the model began from the baseline, as far as can be told."""
    if reference is not None:
        return None if origins.is_same_model(reference, baseline) else (reference, reference)
    try:
        ours = origins.starting_model(model)
    except origins.UnknownStart:
        return None
    if ours is not None and origins.is_same_model(ours, baseline):
        return None
    try:
        theirs = origins.starting_model(baseline)
    except origins.UnknownStart:
        theirs = None
    return (ours or theirs, theirs or ours) if ours or theirs else None


def preference_accuracy(
    both_models: tuple[EvaluatedModel, EvaluatedModel],
    references: tuple[Any, Any] | None,
    load: Callable[[Any], EvaluatedModel],
    held_out: HeldOut,
    cells: Sequence[Cell],
) -> dict[str, Any]:
    ours, theirs = (margins(each, held_out) for each in both_models)

    def figures(found: list[Outcome]) -> dict[str, Any]:
        return rate(found) | {
            "by_cell": rates_by(zip(cells, found, strict=True)),
            "by_prompt": held_out.means(found),
        }

    starts = references and _starting_margins(references, both_models[1], load, held_out)
    if not (references and starts):
        return {"preference_accuracy": figures(outcomes(ours, theirs, held_out))}
    both = outcomes(ours, starts[0], held_out), outcomes(theirs, starts[1], held_out)
    differences = [(question, a - b) for (question, a), (_, b) in zip(*both, strict=True)]
    named = [name if isinstance(name, str) else getattr(name, "name_or_path", str(name)) for name in references]
    notify(f"Preference accuracy is against the model that each began from: {' and '.join(dict.fromkeys(named))}.")
    return {
        "preference_accuracy": figures(both[0]) | {"reference": named[0]},
        "baseline_preference_accuracy": figures(both[1]) | {"reference": named[1]},
        "preference_accuracy_difference": difference_of_rates(by_question(differences).values()),
    }


def _starting_margins(
    references: tuple[Any, Any], baseline: EvaluatedModel, load: Callable[[Any], EvaluatedModel], held_out: HeldOut
) -> list[list[float]] | None:
    """None if the baseline is the starting model after all, under another name. One model is loaded at a time."""
    found: list[list[float]] = []
    for name in references[: 1 if origins.is_same_model(*references) else 2]:
        try:
            start = load(name)
        except CurriError as error:
            warn(f"{error} So preference accuracy is measured against the baseline. Name that model as reference.")
            return None
        if not found and start.identity == baseline.identity:
            return None
        found.append(margins(start, held_out))
        del start
    return [found[0], found[-1]]


def outcomes(found: Sequence[float], starting: Sequence[float], held_out: HeldOut) -> list[Outcome]:
    """Of each pair, from its `margins` under a model and under the one that it began from."""
    gains = (after - before for after, before in zip(found, starting, strict=True))
    values = [outcome(gain if abs(gain) > _ROUNDING else 0) for gain in gains]
    return list(zip(held_out.question_of_row, values, strict=True))


def margins(model: EvaluatedModel, held_out: HeldOut) -> list[float]:
    encoded = (
        model.models.chat_tokenizer.encode_responses(row, [row["chosen"], row["rejected"]]) for row in held_out.rows
    )
    return model.margins("reads the pairs", [(prompt, first, second) for prompt, (first, second) in encoded])
