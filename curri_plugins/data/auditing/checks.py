"""The audit's checks, and the statistics that it collects."""

import math
import statistics
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from curri_plugins.base.errors import warn
from curri_plugins.base.text import PROMPT_COLUMNS, Row, plain_text
from curri_plugins.curriculum.scoring import Scoring
from curri_plugins.data import names
from curri_plugins.data.auditing.findings import Finding
from curri_plugins.data.examples import as_item, pair_as_example, stored, without
from curri_plugins.data.filters import Tokenized
from curri_plugins.data.options import ReadingOptions
from curri_plugins.data.preferences import PAIRINGS, Pairing
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompts import located_prompts
from curri_plugins.data.reading import Reading
from curri_plugins.data.table import build_dataset
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Example, Pair
from curri_plugins.plugins.resolve import Plugin, Spec, resolve
from curri_plugins.sampling.scale import outlier_threshold, standard_deviation

_RESPONSE_COLUMNS = (*names.CHOSEN, *names.REJECTED, *names.RESPONSE)

# A length bias is reported if the longer (or the shorter) response wins at least this fraction of the pairs of unequal
# length.
_LENGTH_BIAS_THRESHOLD = 0.6
# The number of bins in a histogram.
_BINS = 30

# The fraction of the pairs, those with the lowest margins, that may be reported as wrong labels.
_SUSPECT_SHARE = 0.05


class Checks:
    """Runs filters over a source without dropping anything, so a row may be in several findings."""

    def __init__(self, source: Any, options: ReadingOptions, reader: Spec | None, pairs: str) -> None:
        self._reading = Reading(source, options)
        self._reading.on_drop = self._note_drop
        self.reader = self._reading.choose_reader(pairs == "list") if reader is None else resolve("reader", reader)
        self.findings = {name: Finding() for name in ("empty", "tie", "unusable", "repeated_response")}
        self.rows = 0
        self.prompts = 0
        self.examples: Sequence[Example] = ()

    @contextmanager
    def read(self) -> Iterator[None]:
        """Read the source. `examples` is available inside this context."""
        found = self._reading.examples(self.reader, self._records())
        with ExitStack() as stack:
            with self._reading.records.locating_errors():
                self.examples = stack.enter_context(stored(map(_slim, found)))
            yield

    def run(self, filters: Sequence[Plugin], *collectors: Any) -> None:
        """Record what each filter would drop, and pass every example to the `see` method of the `collectors`."""
        for plugin in filters:
            self.findings.setdefault(plugin.name, Finding())
            plugin.traits.start()
            if scan := plugin.traits.scan:
                scan(self.examples)
        prompts = array("Q")
        for example in tqdm(self.examples, desc="Checking", delay=3, leave=False):
            prompts.append(example.prompt_key)
            if not example.prompt or len(example.responses) < 2:
                self.findings["unusable"].add(example, note="one response" if example.prompt else "no prompt")
            for plugin in filters:
                if reasons := calls.reasons_to_drop(plugin, example):
                    self._add(plugin, example, reasons)
            for collector in collectors:
                collector.see(example)
        self.prompts = len(np.unique(prompts))

    def find_leaks(self, eval_data: Any, options: ReadingOptions) -> Finding:
        """Return the rows of `eval_data` whose prompt is also in the source."""
        held_out = [(question_key(prompt), prompt, places) for prompt, places in located_prompts(eval_data, options)]
        wanted = {key for key, _, _ in held_out}
        seen: dict[int, str] = {}
        for example in self.examples:
            if example.prompt and example.places and (key := question_key(example.prompt)) in wanted:
                seen.setdefault(key, example.places[0])
        finding = Finding()
        for key, prompt, places in held_out:
            if key in seen:
                finding.add_rows(places, prompt, f"also at {seen[key]}")
        return finding

    def _add(self, plugin: Plugin, example: Example, reasons: Mapping[int, str]) -> None:
        name = plugin.name
        is_part_of_a_row = len(reasons) < len(example.places) and len({*example.places}) == 1
        if is_part_of_a_row and plugin.traits.finding_within_a_row:
            name = plugin.traits.finding_within_a_row
        self.findings[name].add(example, reasons)

    def _records(self) -> Iterator[Row]:
        """Yield the records, with missing responses replaced by empty ones.

        A table cannot tell an empty response from a missing one, and readers would drop it before it is checked.
        """
        for record in tqdm(self._reading.rows(self.reader), desc="Reading", unit=" rows", delay=3, leave=False):
            self.rows += 1
            if None in record.values():
                blanks = [key for key in names.columns(record, _RESPONSE_COLUMNS) if record[key] is None]
                record = {**record, **dict.fromkeys(blanks, "")}
            yield record

    def _note_drop(self, reason: str, place: str | None, example: Example | None) -> None:
        if reason == "ties":
            name = "tie"
        elif "both responses" in reason:
            name = "empty"
        else:
            name = "unusable"
        self.findings[name].add_rows([place or f"{reason}, number {self._reading.dropped[reason]}"], note=reason)


class Comparisons:
    """Collects lengths in characters and gaps in score, over the pairs that `pairing` makes."""

    def __init__(self, pairing: str) -> None:
        self._pairing = pairing
        self._findings = {"longer_wins": Finding(), "shorter_wins": Finding()}
        self._longer = 0
        self._shorter = 0
        self._equal = 0
        self._examples = 0
        self._best = array("d")
        self._worst = array("d")
        self._gaps = array("d")

    def see(self, example: Example) -> None:
        lengths = [len(plain_text(text)) for text in example.responses]
        if len(lengths) < 2:
            return
        if example.scores:
            self._gaps.append(abs(example.scores[0] - example.scores[-1]))
        pairs = _pairs(example, self._pairing)
        if not pairs:
            return
        leads = [lengths[better] - lengths[worse] for better, worse in pairs]
        longer = sum(lead > 0 for lead in leads)
        shorter = sum(lead < 0 for lead in leads)
        self._longer += longer
        self._shorter += shorter
        self._equal += len(leads) - longer - shorter
        self._examples += 1
        # All responses that are tied for best or for worst count, since their order in the row means nothing.
        labels = _labels(example)
        paired = sorted({index for pair in pairs for index in pair})
        self._best.extend(lengths[index] for index in paired if labels[index] == labels[0])
        self._worst.extend(lengths[index] for index in paired if labels[index] == labels[-1])
        if longer != shorter:
            self._findings["longer_wins" if longer > shorter else "shorter_wins"].add(example)

    def findings(self) -> dict[str, Finding]:
        """Report a length bias only if it is large, and exceeds three standard errors over the prompts."""
        share = self._longer / max(self._longer + self._shorter, 1)
        is_significant = self._longer + self._shorter > 0 and abs(share - 0.5) > 1.5 / math.sqrt(max(self._examples, 1))
        found = {"longer_wins": share >= _LENGTH_BIAS_THRESHOLD, "shorter_wins": 1 - share >= _LENGTH_BIAS_THRESHOLD}
        return {
            name: self._findings[name] if is_significant and is_large else Finding() for name, is_large in found.items()
        }

    def statistics(self) -> dict[str, Any]:
        unequal = self._longer + self._shorter
        edges = _edges([*self._best[:100_000], *self._worst[:100_000]])
        return {
            "comparisons": unequal + self._equal,
            "longer_wins": self._longer / unequal if unequal else None,
            "length": {"chosen": _distribution(self._best, edges), "rejected": _distribution(self._worst, edges)},
            "score_gap": _distribution(self._gaps),
        }


class Truncation:
    """Collects the lengths of the rows in tokens, and finds the rows that `max_length` truncates."""

    def __init__(self, chat_tokenizer: ChatTokenizer, max_length: int, pairing: str) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._max_length = max_length
        self._pairing = pairing
        self._findings = {"truncated": Finding(), "identical_when_truncated": Finding()}
        self._lengths = array("d")
        self._prompt_fills_limit = Finding()

    def see(self, example: Example) -> None:
        if not (example.prompt and example.responses):
            return
        if used := {index for pair in _pairs(example, self._pairing) for index in pair}:
            example = without(example, set(range(len(example.responses))) - used)
        tokens = Tokenized(example, self._chat_tokenizer)
        limit = self._max_length
        by_row: dict[str, int] = {}
        for place, length in zip(example.places, tokens.lengths, strict=True):
            by_row[place] = max(length, by_row.get(place, 0))
        self._lengths.extend(by_row.values())
        note = f"{len(tokens.prompt):,} tokens of prompt, and up to {max(tokens.lengths):,} in all"
        self._findings["truncated"].add(example, tokens.truncated(limit), note)
        self._findings["identical_when_truncated"].add(example, tokens.identical_when_truncated(limit), note)
        if len(tokens.prompt) >= limit:
            self._prompt_fills_limit.add(example)

    def findings(self) -> dict[str, Finding]:
        return self._findings

    def statistics(self) -> dict[str, Any]:
        distribution = _distribution(self._lengths)
        about = {"max_length": self._max_length, "prompts_that_fill_it": self._prompt_fills_limit.count}
        return {"tokens": distribution | about if distribution else None}


def find_outlying_scores(examples: Sequence[Example]) -> Finding:
    """Find the prompts whose scores are unusually far apart, and report the most extreme score of each."""
    deviations = array("d")
    all_scores = array("d")
    for example in examples:
        deviations.append(standard_deviation(example.scores or ()))
        all_scores.extend(example.scores or ())
    finding = Finding()
    outliers = np.flatnonzero(np.asarray(deviations) > outlier_threshold(deviations)).tolist()
    median = float(np.median(all_scores)) if outliers else 0.0
    for number in outliers:
        example = examples[number]
        scores = example.scores or ()
        # The median of the whole file decides between the two scores of a pair.
        centre = statistics.median([*scores, median])
        index = int(np.abs(np.subtract(scores, centre)).argmax())
        cell = ("score_chosen", "score_rejected")[index] if example.is_pair else "the score"
        finding.add(example, [index], f"{cell} is {scores[index]:g}, and the median score is {median:g}")
    return finding


def find_suspects(examples: Sequence[Example], scorer: Plugin, scoring: Scoring) -> tuple[Finding, np.ndarray]:
    """Return the labels that are most likely to be wrong, lowest margin first, and the margins of all pairs.

    A label is reported if its margin is negative and among the lowest 5%.
    """
    origins: list[tuple[int, int]] = []
    prompts: set[int] = set()
    finding = Finding()

    def rows() -> Iterator[Row]:
        for position, example in enumerate(examples):
            for number, pair in enumerate(_labelled_pairs(example)):
                origins.append((position, number))
                prompts.add(example.prompt_key)
                row = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
                yield {"prompt": pair.prompt, "chosen": pair.responses[0], "rejected": pair.responses[1], **row}

    dataset = build_dataset(rows())
    if dataset is None or len(prompts) < 2:
        warn("The check for wrong labels was skipped, because it needs pairs for two prompts or more.")
        return finding, np.zeros(0)
    margins = scoring.score(scorer, dataset)
    counted: set[str] = set()
    for row in np.argsort(margins, kind="stable")[: math.ceil(_SUSPECT_SHARE * len(margins))]:
        position, number = origins[row]
        pair = _labelled_pairs(examples[position])[number]
        new = [index for index, place in enumerate(pair.places) if place not in counted]
        if margins[row] < 0 and new:
            counted.update(pair.places)
            finding.add(pair, new, f"margin {margins[row]:.3g}")
    return finding, margins


def _slim(example: Example) -> Example:
    """Reduce an example's record to the columns that affect the prompt's tokens."""
    return example._replace(record={name: value for name in PROMPT_COLUMNS[1:] if (value := example.record.get(name))})


def _labels(example: Example) -> Sequence[float]:
    """Return a number for each response, highest first. In a pair the label decides, whatever the scores are."""
    return (1, 0) if example.is_pair else example.scores or ()


def _pairs(example: Example, pairing: str) -> list[tuple[int, int]]:
    """Return the indices of the better and the worse response of each pair that is not a tie."""
    labels = _labels(example)
    return [(i, j) for i, j in PAIRINGS[pairing](labels) if labels[i] > labels[j]] if labels[1:] else []


def _distribution(values: Sequence[float], edges: np.ndarray | None = None) -> dict[str, Any] | None:
    """Return the percentiles, the mean and a histogram of `values`, or None if there are none.

    A percentile is the smallest value that at least that fraction of the values do not exceed. The last bin of the
    histogram includes the tail.
    """
    if not len(values):
        return None
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    found = np.quantile(values, list(shares.values()), method="inverted_cdf").tolist()
    edges = _edges(values) if edges is None else edges
    histogram = {"edges": edges.tolist(), "counts": np.histogram(np.clip(values, 0, edges[-1]), edges)[0].tolist()}
    figures = {name: int(value) if value.is_integer() else value for name, value in zip(shares, found, strict=True)}
    return figures | {"mean": float(np.mean(values)), "histogram": histogram}


def _edges(values: Sequence[float]) -> np.ndarray:
    """Return a histogram's bin edges. Integers get bins of integer width, or the bars would alternate in height."""
    top = (float(np.quantile(values, 0.99)) if len(values) else 0) or 1.0
    if top < _BINS or np.any(np.mod(values, 1)):
        return np.linspace(0, top, _BINS + 1)
    return np.arange(_BINS + 1) * math.ceil(top / _BINS)


def _labelled_pairs(example: Example) -> list[Example]:
    """Return an example's balanced pairs, without ties or pairs of identical responses."""
    if not example.prompt or len(example.responses) < 2:
        return []
    item = as_item(example)
    if isinstance(item, Pair):
        pairs = [example]
    else:
        pairs = [pair_as_example(pair, example) for pair in Pairing("balanced", Counter())(item)]
    return [
        pair for pair in pairs if len({*pair.response_keys}) == 2 and not (pair.scores and len({*pair.scores}) == 1)
    ]
