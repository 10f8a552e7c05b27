"""What a set of responses looks like. It is measured on tokens, so it works in any language."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

_MORE_REPETITION = 0.25
_MIN_SHARE_KEPT = 0.5
_SHORT_ANSWER = 8  # Tokens.


@dataclass(frozen=True)
class SampleStatistics:
    repetition: float
    """The share of a response's bigrams that it has had before, as a mean over responses."""
    diversity: float
    """The share of all the responses' bigrams that are distinct. A first token counts as one."""
    length: float
    ended_share: float

    @classmethod
    def of(cls, responses: Sequence[Sequence[int]], ended: Sequence[bool]) -> Self:
        bigrams = [list(itertools.pairwise([None, *ids])) or [(None, None)] for ids in responses]
        return cls(
            repetition=fmean(1 - len(set(own)) / len(own) for own in bigrams),
            diversity=len(set(itertools.chain(*bigrams))) / sum(map(len, bigrams)),
            length=fmean(map(len, responses)),
            ended_share=fmean(ended),
        )


def has_collapsed(found: SampleStatistics, start: SampleStatistics, data: SampleStatistics | None) -> bool:
    """Whether the responses loop, or are all alike, far beyond both the starting model's and the chosen ones.

    Right answers of a few tokens may well be alike, and without `data` nothing says that they should not be.
    """
    sound = start, data or start
    repetition, diversity = max(each.repetition for each in sound), min(each.diversity for each in sound)
    most_repetition = min(repetition + _MORE_REPETITION, 1 - _MIN_SHARE_KEPT * (1 - repetition))
    may_be_alike = data is None and found.length < _SHORT_ANSWER
    return found.repetition > most_repetition or (found.diversity < _MIN_SHARE_KEPT * diversity and not may_be_alike)
