"""Turns the runs' records into each arm's figures, the differences with their intervals, and the verdict."""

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


def mean_with_interval(values: np.ndarray, comparisons: int = 1) -> tuple[float, list[float]]:
    """Of (seeds, prompts) values, both taken as random draws. So many intervals hold together 95% of the time.

    A two-way analysis of variance gives the part of the mean's variance that is due to each. Each part is widened by
    the t quantile of its own degrees of freedom, since a few seeds say little about their variance. With one seed, the
    interval covers only the prompts.
    """
    prompts = values.shape[1]
    mean = float(values.mean())
    of_prompts = _squared_quantile(prompts, comparisons) * values.mean(0).var(ddof=1) / prompts
    half = float(np.sqrt(of_prompts + _seeds_part(values, comparisons)))
    return mean, [mean - half, mean + half]


def paired_test_over_seeds(differences: np.ndarray, comparisons: int = 1) -> PairedTest:
    """Test (seeds, prompts) differences: each prompt's mean gets the paired test, and the seeds widen its interval."""
    test = paired_test(differences.mean(0), comparisons=comparisons)
    of_seeds = np.sqrt(_seeds_part(differences, comparisons))
    below, above = (float(np.hypot(bound - test.mean, of_seeds)) for bound in test.interval)
    return replace(test, interval=(test.mean - below, test.mean + above))


def _seeds_part(values: np.ndarray, comparisons: int) -> float:
    """Return what the seeds add to the squared half-width of the interval."""
    seeds, prompts = values.shape
    if seeds == 1:
        return 0.0
    of_seed = values.mean(1)
    residuals = values - of_seed[:, None] - values.mean(0) + values.mean()
    residual = np.square(residuals).sum() / ((seeds - 1) * (prompts - 1))
    whole = _squared_quantile(seeds, comparisons) * of_seed.var(ddof=1) / seeds
    # Both parts hold the residual. Taking it out before widening would cover only 87% with two seeds.
    return max(0.0, whole - _squared_quantile(prompts, comparisons) * residual / (seeds * prompts))


def _squared_quantile(count: int, comparisons: int) -> float:
    return t.ppf(1 - ERROR_RATE / 2 / comparisons, max(count - 1, 1)) ** 2


_START = "(start)"  # No arm can have this name.

Records = Mapping[str, Sequence[files.Record]]


def best_trial(trials: Sequence[files.Record]) -> files.Record | None:
    """Of equals, the first."""
    return max((trial for trial in trials if trial["state"] == "complete"), key=lambda t: t["value"], default=None)


def summarise(trials: Records, finals: Records, is_share: bool) -> dict[str, Any]:
    """`is_share` says that the metric runs from 0 to 1."""
    runs = {name: [run["values"] for run in some] for name, some in finals.items()}
    values = _judged_by_all(runs | {_START: [run["start"] for run in next(iter(finals.values()), ())]})
    start = values.pop(_START, None)
    arms = {name: _describe(trials[name], finals.get(name, []), values.get(name), is_share) for name in trials}
    for name in values if start is not None else ():
        arms[name]["gain"] = _difference(values[name] - start, len(values))
    pairs = list(itertools.combinations(values, 2))
    differences = [
        {"arm": arm, "against": against, **_difference(values[arm] - values[against], len(pairs))}
        for against, arm in pairs
    ]
    winner, verdict = _verdict(arms, differences, max(map(len, finals.values()), default=0))
    result = {"winner": winner, "verdict": verdict, "arms": arms, "differences": differences}
    return result | {"start": None if start is None else {"mean": float(start.mean())}}


def too_little_data(prompts: int) -> str | None:
    if prompts >= MIN_PROMPTS:
        return None
    return (
        f"There is too little data: {prompts} test prompts give no verdict. It takes {MIN_PROMPTS} or more: add "
        "prompts, or raise test_size."
    )


def _difference(differences: np.ndarray, comparisons: int) -> dict[str, Any]:
    test = paired_test_over_seeds(differences, comparisons)
    return {"mean": test.mean, "interval": list(test.interval), "test": test.record()}


def _judged_by_all(runs: Mapping[str, list[Any]]) -> dict[str, np.ndarray]:
    """Of the arms whose every run could be measured: (seeds, prompts)."""
    values = {name: np.array(rows, float) for name, rows in runs.items() if rows and None not in rows}
    if not values:
        return {}
    is_judged = ~np.isnan(np.concatenate(list(values.values()))).any(0)
    if is_judged.sum() < 2:
        raise CurriError("The judge gave a verdict in every run on fewer than two test prompts.")
    if not is_judged.all():
        warn(f"{(~is_judged).sum():,} of {len(is_judged):,} test prompts lack a verdict in some run, and are left out.")
    return {name: found[:, is_judged] for name, found in values.items()}


def _describe(
    trials: Sequence[files.Record], runs: Sequence[files.Record], values: np.ndarray | None, is_share: bool
) -> dict[str, Any]:
    best, checks = best_trial(trials), [run["health"] for run in runs]
    mean, interval = (None, None) if values is None else mean_with_interval(values)
    if interval and is_share:
        interval = np.clip(interval, 0, 1).tolist()
    states = {run["state"] for run in (runs if best else trials)}
    kls = [check["kl"] for check in checks if check.get("kl") is not None]
    return {
        "parameters": best and best["parameters"],
        "validation": best and best["value"],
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
    """A winner is sound, and above the starting model and every other sound arm by more than the interval."""
    figure = "mean" if seeds else "validation"
    counted = (name for name, arm in arms.items() if not (arm["degenerate"] or arm["past_budget"]))
    sound, note = sorted(counted, key=lambda name: -arms[name][figure]), ""
    for key, why in (("degenerate", "Degenerate"), ("past_budget", "Past max_kl")):
        if names := ", ".join(name for name, arm in arms.items() if arm[key]):
            note += f" {why}, and so out of the running: {names}."
    if not sound:
        return None, f"Every arm is ruled out. Search lower learning rates, or higher values of beta.{note}"
    best = sound[0]
    if not seeds:
        return None, f"With no seeds, the test prompts are unread. {best} has the best trial on validation.{note}"
    if seeds < 2:
        return None, f"One seed cannot show a difference: use two or more. {best} has the highest mean.{note}"
    gain = arms[best]["gain"]["test"]
    if little := too_little_data(gain["prompts"]):
        return None, f"{little} {best} has the highest mean.{note}"
    beaten = {each["against"] for each in differences if each["arm"] == best and each["test"]["outcome"] == "better"}
    beaten |= {each["arm"] for each in differences if each["against"] == best and each["test"]["outcome"] == "worse"}
    level = [name for name in sound if name not in beaten]
    if gain["outcome"] == "worse":
        return None, f"No arm beats the starting model: the best, {best}, is worse than it.{note}"
    if gain["outcome"] == "better" and not level[1:]:
        others = " and ".join(sound[1:])
        return best, f"{best} is better than {f'{others}, and than ' if others else ''}the starting model.{note}"
    worse = " and ".join(name for name in sound if name in beaten)
    note = f" {best} is better than {worse}.{note}" if worse else note
    if not level[1:]:
        return None, f"{best} is not detectably better than the starting model.{note}"
    relation = "is better than" if gain["outcome"] == "better" else "is not detectably better than"
    return (
        None,
        f"There is no detectable difference between {' and '.join(level)}. {best} {relation} the starting model.{note}",
    )
