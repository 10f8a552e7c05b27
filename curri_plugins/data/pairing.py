"""From a prompt's ranked responses to pairs."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from curri_plugins.base import limits
from curri_plugins.base.errors import warn
from curri_plugins.base.text import Text
from curri_plugins.plugins.protocols import Pair, Ranking

_REPEATS, _OTHER_SCORE = "repeated responses", "repeats of a response with another score"

LIST = "curri list"
"""In the record of a pair that stands for a whole list: its responses with their scores, best first."""


def _top(scores: Sequence[float]) -> Iterable[tuple[int, int]]:
    return ((0, other) for other in range(1, len(scores)))


def _balanced(scores: Sequence[float]) -> Iterable[tuple[int, int]]:
    """The fewest pairs of different scores that hold every response, each about equally often."""
    count, (commonest, tied) = len(scores), Counter(scores).most_common(1)[0]
    if tied == count:
        return [(0, count - 1)]
    if 2 * tied <= count:  # Half the list apart, no two are tied.
        return [(index, index + count // 2) for index in range(count - count // 2)]
    many, others = ([n for n, score in enumerate(scores) if (score == commonest) == side] for side in (True, False))
    return [(min(pair), max(pair)) for pair in zip(many, itertools.cycle(others))]


PAIRINGS: dict[str, Callable[[Sequence[float]], Iterable[tuple[int, int]]]] = {
    "auto": lambda scores: _balanced(scores) if scores[0] == scores[1] else _top(scores),
    "top": _top,
    "best_worst": lambda scores: [(0, len(scores) - 1)],
    "list": lambda scores: [(0, len(scores) - 1)],
    "adjacent": lambda scores: itertools.pairwise(range(len(scores))),
    "all": lambda scores: itertools.combinations(range(len(scores)), 2),
    "balanced": _balanced,
}
"""From the scores, highest first, to the indices of each pair's better and worse response."""


class Pairing:
    def __init__(self, name: str, dropped: Counter[str]) -> None:
        self._name, self._dropped = name, dropped
        self._best = self._best_used = 0

    def __call__(self, ranking: Ranking) -> Iterator[Pair]:
        """Ties are among the pairs: the caller counts them as it drops them."""
        limits.check_response_count(len(ranking.responses))
        name = self._name_for(ranking.responses)
        responses = self._distinct(ranking.responses) if name == "balanced" else ranking.responses
        best_first = sorted(responses, key=lambda response: -response[1])
        scores = [score for _, score in best_first]
        if self._name == "top" and scores[0] > scores[-1]:
            self._best += len({repr(text) for text, score in best_first if score == scores[0]})
            self._best_used += 1
        record = {**ranking.record, LIST: best_first} if self._name == "list" else ranking.record
        for better, worse in PAIRINGS[name](scores):
            (chosen, score_chosen), (rejected, score_rejected) = best_first[better], best_first[worse]
            yield Pair(ranking.prompt, chosen, rejected, score_chosen, score_rejected, record)

    def warn_of_unused(self) -> None:
        if self._best > 2 * self._best_used:
            warn(
                f"pairs='top' takes one best response for each prompt, and many are tied for best, so it uses only "
                f"{self._best_used:,} of the {self._best:,}. Leave pairs out, to use them all."
            )

    def _name_for(self, responses: Sequence[tuple[Text, float]]) -> str:
        """`top` holds every response unless several are tied for best."""
        if self._name != "auto":
            return self._name
        best = max(score for _, score in responses)
        return "balanced" if len({repr(text) for text, score in responses if score == best}) > 1 else "top"

    def _distinct(self, responses: Sequence[tuple[Text, float]]) -> list[tuple[Text, float]]:
        """A response that comes several times keeps the score that it has most often; of equals, the first."""
        copies: dict[str, tuple[Text, Counter[float]]] = {}
        for text, score in responses:
            copies.setdefault(repr(text), (text, Counter()))[1][score] += 1
        for _, scores in copies.values():
            kept = max(scores.values())
            self._dropped.update(+Counter({_REPEATS: kept - 1, _OTHER_SCORE: scores.total() - kept}))
        return [(text, scores.most_common(1)[0][0]) for text, scores in copies.values()]
