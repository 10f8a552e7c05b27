"""Intervals that cover both the prompts and the seeds."""

from dataclasses import replace

import numpy as np
from scipy.stats import t

from curri_plugins.base.intervals import ERROR_RATE, PairedTest, paired_test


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
