"""Filters by the gaps in length and in score. Lengths are in characters."""

import math
from array import array
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from curri_plugins.base.checks import NotNegative, Number, Positive, Share, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import plain_text
from curri_plugins.plugins.protocols import Example, Verdict


class LengthGap:
    """A pair whose longer response is more than `ratio` times the shorter, or more than `most` characters longer."""

    of_pairs = True

    @checked
    def __init__(self, ratio: Annotated[float, Field(ge=1)] | None = None, most: NotNegative | None = None) -> None:
        self._ratio = ratio if ratio is not None else 2.0 if most is None else math.inf
        self._most = math.inf if most is None else most

    def __call__(self, pair: Example) -> Verdict:
        shorter, longer = sorted(len(plain_text(text)) for text in pair.responses)
        is_far = longer > self._ratio * max(shorter, 1) or longer - shorter > self._most
        return "pairs too far apart in length" if is_far else None


class ScoreGap:
    """A pair whose chosen response leads by less than `least`."""

    of_pairs = True

    @checked
    def __init__(self, least: Positive) -> None:
        self._least = least

    def __call__(self, pair: Example) -> Verdict:
        high, low = _scores(pair, "score_gap")
        is_close = high - low < self._least and not math.isclose(high - low, self._least)
        return f"pairs with a gap in score below {self._least:g}" if is_close else None


class RIP:
    """Rejecting Instruction Preferences (arXiv 2501.18578): keep a prompt only if even its worst response is good.

    That response's score and length must reach their `quantile` over the data, and its gap to the best must not pass
    the opposite one. The paper's is the median. A threshold that is given is used as it is.
    """

    @checked
    def __init__(
        self,
        quantile: Share = 0.5,
        least_score: Number | None = None,
        least_length: Number | None = None,
        most_gap: Number | None = None,
    ) -> None:
        self._given = {"least_score": least_score, "least_length": least_length, "most_gap": most_gap}
        self._quantile, self._thresholds = quantile, list[float]()

    def scan(self, examples: Sequence[Example]) -> None:
        measures = array("d", (value for each in examples if each.responses[1:] for value in _measures(each)))
        columns, quantiles = np.reshape(measures, (-1, 3)).T, (self._quantile, self._quantile, 1 - self._quantile)
        self._thresholds = [
            given if given is not None else float(np.quantile(values, quantile)) if measures else 0
            for given, values, quantile in zip(self._given.values(), columns, quantiles, strict=True)
        ]

    def __call__(self, example: Example) -> Verdict:
        if not example.responses[1:]:
            return None
        (score, length, gap), (least_score, least_length, most_gap) = _measures(example), self._thresholds
        if score < least_score:
            return f"prompts whose rejected response scores below {least_score:g} (rip)"
        if length < least_length:
            return f"prompts whose rejected response is shorter than {least_length:g} characters (rip)"
        return f"prompts with a gap in score above {most_gap:g} (rip)" if gap > most_gap else None


def _measures(example: Example) -> tuple[float, int, float]:
    high, low = _scores(example, "rip")
    return low, len(plain_text(example.responses[-1])), round(high - low, 12)


def _scores(example: Example, name: str) -> tuple[float, float]:
    if not example.scores:
        raise CurriError(f"the filter {name!r} needs scores, and {example.places[0]} has none. Remove the filter.")
    return example.scores[0], example.scores[-1]
