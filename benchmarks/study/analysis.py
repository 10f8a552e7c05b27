"""Paired differences over seeds, at equal steps and at equal KL."""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import Any, NamedTuple

from scipy.stats import t

Seeds = dict[int, dict[str, Any]]
"""An arm's metrics on one split, by seed."""


class Estimate(NamedTuple):
    mean: float
    margin: float
    """Half the width of Student's 95% interval. Infinite with one seed."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        count = len(values)
        return cls(fmean(values), t.ppf(0.975, count - 1) * stdev(values) / count**0.5 if count > 1 else math.inf)

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.margin


def paired(arm: Seeds, control: Seeds, difference: Callable[[Any, Any], float]) -> Estimate | None:
    """Over the seeds that both have."""
    values = [difference(arm[seed], control[seed]) for seed in arm if seed in control]
    return Estimate.of(values) if values else None


def curve(metrics: dict[str, Any]) -> list[tuple[float, float]]:
    """(KL, reward), from the starting model on."""
    later = metrics.get("curve") or [[None, metrics["kl"], metrics["reward"]]]
    return [(0.0, metrics["start_reward"]), *((max(kl, 0.0), reward) for _, kl, reward in later)]


def reward_at(points: Sequence[tuple[float, float]], kl: float) -> float:
    """Where the run last rose through `kl`. Reward begins by growing as √KL, so that is the scale to interpolate in."""
    for (near, before), (far, after) in reversed(list(itertools.pairwise(points))):
        if near < kl <= far:
            return before + (after - before) * (kl**0.5 - near**0.5) / (far**0.5 - near**0.5)
    return points[0][1]


def gain_at_equal_kl(arm: dict[str, Any], control: dict[str, Any]) -> float:
    """The run that ended nearer the starting model, against the other as it passed that distance."""
    curves = curve(arm), curve(control)
    kl = min(points[-1][0] for points in curves)
    ours, theirs = (points[-1][1] if points[-1][0] == kl else reward_at(points, kl) for points in curves)
    return ours - theirs
