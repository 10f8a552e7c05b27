"""Turns the records of a comparison's runs into each arm's results, the differences between arms, and the verdict."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import t

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.intervals import ERROR_RATE, MIN_PROMPTS, PairedTest, paired_test

# The key of the initial model among the arms. No arm can have this name.
_INITIAL_MODEL = "(start)"

Records = Mapping[str, Sequence[files.Record]]


def summarise(trials: Records, finals: Records, is_share: bool) -> dict[str, Any]:
    """Return the winner, the verdict, each arm's results and the differences between arms.

    Args:
        trials: The records of each arm's tuning trials.
        finals: The records of each arm's runs with its best settings, one for each seed.
        is_share: Whether the metric lies between 0 and 1.
    """
    runs = {name: [run["values"] for run in records] for name, records in finals.items()}
    runs[_INITIAL_MODEL] = [run["start"] for run in next(iter(finals.values()), ())]
    values = _judged_by_all(runs)
    start = values.pop(_INITIAL_MODEL, None)
    arms = {name: _describe_arm(trials[name], finals.get(name, []), values.get(name), is_share) for name in trials}
    if start is not None:
        for name in values:
            arms[name]["gain"] = _difference(values[name] - start, len(values))
    pairs = list(itertools.combinations(values, 2))
    differences = [
        {"arm": arm, "against": against, **_difference(values[arm] - values[against], len(pairs))}
        for against, arm in pairs
    ]
    winner, verdict = _verdict(arms, differences, max(map(len, finals.values()), default=0))
    result = {"winner": winner, "verdict": verdict, "arms": arms, "differences": differences}
    return result | {"start": None if start is None else {"mean": float(start.mean())}}


def best_trial(trials: Sequence[files.Record]) -> files.Record | None:
    """Return the completed trial with the highest value. In a tie, return the first."""
    completed = (trial for trial in trials if trial["state"] == "complete")
    return max(completed, key=lambda trial: trial["value"], default=None)


def too_little_data(prompts: int) -> str | None:
    """Return a warning if there are too few test prompts for a verdict, and otherwise None."""
    if prompts >= MIN_PROMPTS:
        return None
    return (
        f"There is too little data: {prompts} test prompts give no verdict. It takes {MIN_PROMPTS} or more: add "
        "prompts, or raise test_size."
    )


def mean_with_interval(values: np.ndarray, comparisons: int = 1) -> tuple[float, list[float]]:
    """Return the mean of `values`, of shape (seeds, prompts), and its confidence interval.

    Both seeds and prompts are treated as random draws. The interval is widened so that `comparisons` such intervals all
    hold together 95% of the time.

    A two-way analysis of variance splits the variance of the mean between seeds and prompts. Each part is widened by
    the t quantile of its own degrees of freedom, since a few seeds say little about their variance. With one seed, the
    interval covers only the choice of prompts.
    """
    prompts = values.shape[1]
    mean = float(values.mean())
    prompts_part = _squared_quantile(prompts, comparisons) * values.mean(0).var(ddof=1) / prompts
    half_width = float(np.sqrt(prompts_part + _seeds_part(values, comparisons)))
    return mean, [mean - half_width, mean + half_width]


def paired_test_over_seeds(differences: np.ndarray, comparisons: int = 1) -> PairedTest:
    """Run the paired test on each prompt's mean difference, and widen its interval by the variation between seeds.

    `differences` has shape (seeds, prompts).
    """
    test = paired_test(differences.mean(0), comparisons=comparisons)
    seeds_half_width = np.sqrt(_seeds_part(differences, comparisons))
    below, above = (float(np.hypot(bound - test.mean, seeds_half_width)) for bound in test.interval)
    return replace(test, interval=(test.mean - below, test.mean + above))


def _seeds_part(values: np.ndarray, comparisons: int) -> float:
    """Return what the seeds add to the squared half-width of the interval."""
    seeds, prompts = values.shape
    if seeds == 1:
        return 0.0
    seed_means = values.mean(1)
    residuals = values - seed_means[:, None] - values.mean(0) + values.mean()
    residual = np.square(residuals).sum() / ((seeds - 1) * (prompts - 1))
    with_residual = _squared_quantile(seeds, comparisons) * seed_means.var(ddof=1) / seeds
    # Both parts include the residual. Subtracting it before widening would give only 87% coverage with two seeds.
    return max(0.0, with_residual - _squared_quantile(prompts, comparisons) * residual / (seeds * prompts))


def _squared_quantile(count: int, comparisons: int) -> float:
    return t.ppf(1 - ERROR_RATE / 2 / comparisons, max(count - 1, 1)) ** 2


def _difference(differences: np.ndarray, comparisons: int) -> dict[str, Any]:
    test = paired_test_over_seeds(differences, comparisons)
    return {"mean": test.mean, "interval": list(test.interval), "test": test.record()}


def _judged_by_all(runs: Mapping[str, list[Any]]) -> dict[str, np.ndarray]:
    """Return a (seeds, prompts) array for each arm whose runs could all be measured.

    A prompt is left out if it lacks a verdict in any run.
    """
    values = {name: np.array(rows, float) for name, rows in runs.items() if rows and None not in rows}
    if not values:
        return {}
    is_judged = ~np.isnan(np.concatenate(list(values.values()))).any(0)
    if is_judged.sum() < 2:
        raise CurriError("The judge gave a verdict in every run on fewer than two test prompts.")
    if not is_judged.all():
        warn(f"{(~is_judged).sum():,} of {len(is_judged):,} test prompts lack a verdict in some run, and are left out.")
    return {name: array[:, is_judged] for name, array in values.items()}


def _describe_arm(
    trials: Sequence[files.Record], runs: Sequence[files.Record], values: np.ndarray | None, is_share: bool
) -> dict[str, Any]:
    best = best_trial(trials)
    checks = [run["health"] for run in runs]
    mean, interval = (None, None) if values is None else mean_with_interval(values)
    if interval and is_share:
        interval = np.clip(interval, 0, 1).tolist()
    states = {run["state"] for run in (runs if best else trials)}
    kls = [check["kl"] for check in checks if check.get("kl") is not None]
    return {
        "parameters": best["parameters"] if best else None,
        "validation": best["value"] if best else None,
        "mean": mean,
        "interval": interval,
        "by_seed": [] if values is None else values.mean(1).tolist(),
        "kl": fmean(kls) if kls else None,
        "seconds": fmean(run["seconds"] for run in runs) if runs else None,
        "degenerate": "degenerate" in states,
        "past_budget": "past max_kl" in states,
        "health": sorted({name for check in checks for name in (*check["troubles"], *check["warned"])}),
        "samples": checks[0].get("samples", []) if checks else [],
        "runs": [run["folder"] for run in runs],
        "trials": [{name: trial[name] for name in ("parameters", "state", "value", "looks")} for trial in trials],
    }


def _verdict(arms: Mapping[str, Any], differences: Sequence[Any], seeds: int) -> tuple[str | None, str]:
    """Return the winner, if there is one, and the verdict as text.

    An arm is eligible unless it degenerated or exceeded `max_kl`. The winner is an eligible arm that beats the initial
    model and every other eligible arm by more than the confidence interval.
    """
    ranked_by = "mean" if seeds else "validation"
    counted = (name for name, arm in arms.items() if not (arm["degenerate"] or arm["past_budget"]))
    eligible = sorted(counted, key=lambda name: -arms[name][ranked_by])
    note = ""
    for key, why in (("degenerate", "Degenerate"), ("past_budget", "Past max_kl")):
        if names := ", ".join(name for name, arm in arms.items() if arm[key]):
            note += f" {why}, and therefore ruled out: {names}."
    if not eligible:
        return None, f"Every arm is ruled out. Search lower learning rates, or higher values of beta.{note}"
    best = eligible[0]
    if not seeds:
        return None, f"With --seeds 0, the test prompts were not used. {best} has the best trial on validation.{note}"
    if seeds < 2:
        return None, f"One seed cannot show a difference: use two or more. {best} has the highest mean.{note}"
    gain = arms[best]["gain"]["test"]
    if data_warning := too_little_data(gain["prompts"]):
        return None, f"{data_warning} {best} has the highest mean.{note}"
    beaten = {each["against"] for each in differences if each["arm"] == best and each["test"]["outcome"] == "better"}
    beaten |= {each["arm"] for each in differences if each["against"] == best and each["test"]["outcome"] == "worse"}
    tied = [name for name in eligible if name not in beaten]
    if gain["outcome"] == "worse":
        return None, f"No arm beats the initial model: the best, {best}, is worse than it.{note}"
    if gain["outcome"] == "better" and len(tied) <= 1:
        others = " and ".join(eligible[1:])
        rivals = f"{others}, and than " if others else ""
        return best, f"{best} is better than {rivals}the initial model.{note}"
    worse = " and ".join(name for name in eligible if name in beaten)
    if worse:
        note = f" {best} is better than {worse}.{note}"
    if len(tied) <= 1:
        return None, f"{best} is not detectably better than the initial model.{note}"
    relation = "is better than" if gain["outcome"] == "better" else "is not detectably better than"
    return (
        None,
        f"There is no detectable difference between {' and '.join(tied)}. {best} {relation} the initial model.{note}",
    )
