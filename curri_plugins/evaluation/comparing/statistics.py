"""Intervals that cover both the prompts and the seeds."""

import numpy as np
from scipy.stats import t


def mean_with_interval(values: np.ndarray, comparisons: int = 1) -> tuple[float, list[float]]:
    """Of (seeds, prompts) values, both taken as random draws. So many intervals hold together 95% of the time.

    A two-way analysis of variance gives the part of the mean's variance that is due to each. Each part is widened by
    the t quantile of its own degrees of freedom, since a few seeds say little about their variance. With one seed, the
    interval covers only the prompts.
    """
    (seeds, prompts), mean = values.shape, float(values.mean())
    of_seed, of_prompt = values.mean(1), values.mean(0)
    of_many, of_few = (t.ppf(1 - 0.025 / comparisons, max(count - 1, 1)) ** 2 for count in (prompts, seeds))
    squared = of_many * of_prompt.var(ddof=1) / prompts
    if seeds > 1:
        residual = np.square(values - of_seed[:, None] - of_prompt + mean).sum() / ((seeds - 1) * (prompts - 1))
        # Both parts hold the residual. Taking it out before widening would cover only 87% with two seeds.
        squared += max(0, of_few * of_seed.var(ddof=1) / seeds - of_many * residual / (seeds * prompts))
    half = float(np.sqrt(squared))
    return mean, [mean - half, mean + half]
