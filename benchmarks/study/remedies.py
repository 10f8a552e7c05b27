"""Plugins that try to mend what the papers' methods fall short in. Only one that helps would join the built-ins."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from curri_plugins import Candidate, Choice, SamplingContext, ScoringContext, Source

Rows = Sequence[dict[str, Any]]


@dataclass(frozen=True)
class LogSpread:
    """A prompt scorer: the spread of log-perplexities, in which one unlikely response weighs less.

    The logarithm of the paper's score would change nothing, since the grid is cut at quantiles.
    """

    samples: int
    max_new_tokens: int
    columns = ("prompt",)

    def cache_key(self) -> list[int]:
        return [self.samples, self.max_new_tokens]

    def __call__(self, rows: Rows, context: ScoringContext) -> list[float]:
        groups = context.generate(rows, samples=self.samples, max_new_tokens=self.max_new_tokens)
        return [stdev(fmean(sample.log_probs) for sample in group) for group in groups]


@dataclass(frozen=True)
class Replay:
    """A pair scorer that understates a `share` of the gaps, so that later stages also get some clear pairs."""

    share: float = 1 / 3
    columns = ("prompt", "score_chosen", "score_rejected")
    cheap = True
    uses_model = False

    def __call__(self, rows: Rows, context: ScoringContext) -> list[float]:
        draws = [random.Random(str([context.seed, *(row[name] for name in self.columns)])).random() for row in rows]
        gaps = [abs(row["score_chosen"] - row["score_rejected"]) for row in rows]
        return [gap * min(draw / self.share, 1) for gap, draw in zip(gaps, draws, strict=True)]


@dataclass(frozen=True)
class MixedBestWorst:
    """A pair sampler: the best and the worst of several responses from Mix-P's two sources."""

    candidates: int
    sources = (Source(1.5, -0.5), Source(0.5, 0.5))

    def __call__(self, context: SamplingContext) -> list[Source]:
        return [*self.sources] * (self.candidates // 2)

    def pick(self, candidates: Sequence[Candidate], context: SamplingContext) -> Choice:
        worst, *_, best = sorted(range(len(candidates)), key=lambda place: candidates[place].reward)
        return Choice(best, worst)


_PLUGINS = {"log_spread": LogSpread, "replay": Replay, "mixed_best_worst": MixedBestWorst}


def plugin(name: str, **options: Any) -> Any:
    """One of these, or else a registered one, in the form that a callback takes."""
    return _PLUGINS[name](**options) if name in _PLUGINS else {"name": name, **options}
