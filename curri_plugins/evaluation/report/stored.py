"""Stored evaluations, with today's paired test applied to those that were written without it."""

from pathlib import Path

from curri_plugins import migrations
from curri_plugins.base import files
from curri_plugins.base.intervals import decide
from curri_plugins.evaluation.repetition import is_repetitive
from curri_plugins.evaluation.report.figures import BREAKDOWNS, RATES
from curri_plugins.evaluation.statistics import EVEN, difference_of_rates, rate_of_prompts


def read_evaluation(path: Path) -> files.Record:
    """Read an evaluation. Each of its main figures has a `test`, whichever format the file has."""
    evaluation = migrations.evaluation(path)
    for figures in (evaluation, *evaluation.get("strengths", ())):
        if "repetition" in figures:
            figures.setdefault("repetitive", is_repetitive(figures["repetition"]["model"]))
        for key, _ in RATES:
            if key in figures and "test" not in figures[key]:
                _test_rate(figures[key], evaluation["prompts"])
        difference = figures.get("preference_accuracy_difference")
        if difference and "test" not in difference:
            _test_difference(figures, evaluation["prompts"])
    return evaluation


def _test_rate(rates: files.Record, prompts: int) -> None:
    unscored = rates.get("unscored", 0)
    counts_are_prompts = "wins" in rates and rates["count"] + unscored == prompts
    if counts_are_prompts:
        parts = [part for name in BREAKDOWNS for part in rates.get(f"by_{name}", {}).values()]
        for each in (rates, *parts):
            each.update(rate_of_prompts([1] * each["wins"] + [EVEN] * each["ties"] + [0] * each["losses"]))
    if "by_prompt" in rates:
        rates.update(rate_of_prompts(rates["by_prompt"].values()))
    elif not counts_are_prompts:
        rates["test"] = _stored_test([bound - EVEN for bound in rates["interval"]], min(prompts, rates["count"]))


def _test_difference(figures: files.Record, prompts: int) -> None:
    difference = figures["preference_accuracy_difference"]
    ours = figures["preference_accuracy"].get("by_prompt")
    theirs = figures["baseline_preference_accuracy"].get("by_prompt")
    if ours and theirs:
        difference.update(difference_of_rates(ours[prompt] - theirs[prompt] for prompt in ours))
    else:
        difference["test"] = _stored_test(difference["interval"], prompts)


def _stored_test(interval: list[float], prompts: int) -> files.Record:
    """Without each prompt's result, the stored interval has to decide."""
    return {"outcome": decide(interval, prompts), "prompts": prompts, "is_stored_interval": True}
