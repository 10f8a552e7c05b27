"""The audit's figures: how lengths, scores and labels go together, and what `max_length` cuts."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from curri_plugins.base.text import plain_text
from curri_plugins.data.auditing.findings import Finding
from curri_plugins.data.examples import without
from curri_plugins.data.filters.truncation import Tokenized
from curri_plugins.data.pairing import PAIRINGS
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins.protocols import Example

_BIASED = 0.6
_BINS = 30


class Comparisons:
    """The pairs that `pairing` makes of a prompt's responses. Lengths are in characters."""

    def __init__(self, pairing: str) -> None:
        self._pairing = pairing
        self._findings = {"longer_wins": Finding(), "shorter_wins": Finding()}
        self._longer = self._shorter = self._equal = self._examples = 0
        self._best, self._worst, self._gaps = array("d"), array("d"), array("d")

    def see(self, example: Example) -> None:
        if len(lengths := [len(plain_text(text)) for text in example.responses]) < 2:
            return
        if example.scores:
            self._gaps.append(abs(example.scores[0] - example.scores[-1]))
        if not (pairs := _pairs(example, self._pairing)):
            return
        leads = [lengths[better] - lengths[worse] for better, worse in pairs]
        longer, shorter = sum(lead > 0 for lead in leads), sum(lead < 0 for lead in leads)
        self._longer, self._shorter = self._longer + longer, self._shorter + shorter
        self._equal, self._examples = self._equal + len(leads) - longer - shorter, self._examples + 1
        # All responses that are tied for best or for worst count, since their order in the row means nothing.
        labels = _labels(example)
        paired = sorted({index for pair in pairs for index in pair})
        self._best.extend(lengths[index] for index in paired if labels[index] == labels[0])
        self._worst.extend(lengths[index] for index in paired if labels[index] == labels[-1])
        if longer != shorter:
            self._findings["longer_wins" if longer > shorter else "shorter_wins"].add(example)

    def findings(self) -> dict[str, Finding]:
        """Only a bias that is large, and more than three standard errors over the prompts."""
        share = self._longer / max(self._longer + self._shorter, 1)
        is_clear = self._longer + self._shorter > 0 and abs(share - 0.5) > 1.5 / math.sqrt(max(self._examples, 1))
        found = {"longer_wins": share >= _BIASED, "shorter_wins": 1 - share >= _BIASED}
        return {name: self._findings[name] if is_clear and is_so else Finding() for name, is_so in found.items()}

    def statistics(self) -> dict[str, Any]:
        unequal, edges = self._longer + self._shorter, _edges([*self._best[:100_000], *self._worst[:100_000]])
        return {
            "comparisons": unequal + self._equal,
            "longer_wins": self._longer / unequal if unequal else None,
            "length": {"chosen": _spread(self._best, edges), "rejected": _spread(self._worst, edges)},
            "score_gap": _spread(self._gaps),
        }


class Truncation:
    def __init__(self, chat_tokenizer: ChatTokenizer, max_length: int, pairing: str) -> None:
        self._chat_tokenizer, self._max_length, self._pairing = chat_tokenizer, max_length, pairing
        self._findings = {"truncated": Finding(), "identical_when_truncated": Finding()}
        self._lengths = array("d")
        self._filled = Finding()

    def see(self, example: Example) -> None:
        if not (example.prompt and example.responses):
            return
        if used := {index for pair in _pairs(example, self._pairing) for index in pair}:
            example = without(example, set(range(len(example.responses))) - used)
        tokens, limit = Tokenized(example, self._chat_tokenizer), self._max_length
        by_row: dict[str, int] = {}
        for place, length in zip(example.places, tokens.lengths, strict=True):
            by_row[place] = max(length, by_row.get(place, 0))
        self._lengths.extend(by_row.values())
        note = f"{len(tokens.prompt):,} tokens of prompt, and up to {max(tokens.lengths):,} in all"
        self._findings["truncated"].add(example, tokens.truncated(limit), note)
        self._findings["identical_when_truncated"].add(example, tokens.identical_when_truncated(limit), note)
        if len(tokens.prompt) >= limit:
            self._filled.add(example)

    def findings(self) -> dict[str, Finding]:
        return self._findings

    def statistics(self) -> dict[str, Any]:
        spread = _spread(self._lengths)
        about = {"max_length": self._max_length, "prompts_that_fill_it": self._filled.count}
        return {"tokens": spread and spread | about}


def _labels(example: Example) -> Sequence[float]:
    """A number for each response, the highest first. In a pair the label decides, whatever the scores are."""
    return (1, 0) if example.is_pair else example.scores or ()


def _pairs(example: Example, pairing: str) -> list[tuple[int, int]]:
    """The indices of each one's better and worse response."""
    labels = _labels(example)
    return [(i, j) for i, j in PAIRINGS[pairing](labels) if labels[i] > labels[j]] if labels[1:] else []


def _spread(values: Sequence[float], edges: np.ndarray | None = None) -> dict[str, Any] | None:
    """A percentile is the least value that so many do not pass. The last bin of the histogram takes the tail too."""
    if not len(values):
        return None
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    found = np.quantile(values, list(shares.values()), method="inverted_cdf").tolist()
    edges = _edges(values) if edges is None else edges
    histogram = {"edges": edges.tolist(), "counts": np.histogram(np.clip(values, 0, edges[-1]), edges)[0].tolist()}
    figures = {name: int(value) if value.is_integer() else value for name, value in zip(shares, found, strict=True)}
    return figures | {"mean": float(np.mean(values)), "histogram": histogram}


def _edges(values: Sequence[float]) -> np.ndarray:
    """Whole numbers get bins of a whole width, or the bars would be combed."""
    top = (float(np.quantile(values, 0.99)) if len(values) else 0) or 1.0
    if top < _BINS or np.any(np.mod(values, 1)):
        return np.linspace(0, top, _BINS + 1)
    return np.arange(_BINS + 1) * math.ceil(top / _BINS)
