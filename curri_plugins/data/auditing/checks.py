"""The audit's checks and figures."""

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
from curri_plugins.data import examples, names
from curri_plugins.data import examples as forms
from curri_plugins.data.auditing.findings import Finding
from curri_plugins.data.examples import without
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


class Checks:
    """Each filter sees all the examples, so a row may be in several findings."""

    def __init__(self, source: Any, options: ReadingOptions, reader: Spec | None, pairs: str) -> None:
        self._reading = Reading(source, options)
        self._reading.on_drop = self._note_drop
        self.reader = self._reading.choose_reader(pairs == "list") if reader is None else resolve("reader", reader)
        self.findings = {name: Finding() for name in ("empty", "tie", "unusable", "repeated_response")}
        self.rows = self.prompts = 0
        self.examples: Sequence[Example] = ()

    @contextmanager
    def read(self) -> Iterator[None]:
        """`examples` are at hand within this."""
        found = self._reading.examples(self.reader, self._records())
        with ExitStack() as stack:
            with self._reading.records.locating_errors():
                self.examples = stack.enter_context(examples.stored(map(_slim, found)))
            yield

    def run(self, filters: Sequence[Plugin], *watchers: Any) -> None:
        """Each of the `watchers` is shown every example too."""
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
            for watcher in watchers:
                watcher.see(example)
        self.prompts = len(np.unique(prompts))

    def find_leaks(self, eval_data: Any, options: ReadingOptions) -> Finding:
        held_out = [(question_key(prompt), prompt, places) for prompt, places in located_prompts(eval_data, options)]
        wanted, seen = {key for key, _, _ in held_out}, dict[int, str]()
        for example in self.examples:
            if example.prompt and example.places and (key := question_key(example.prompt)) in wanted:
                seen.setdefault(key, example.places[0])
        finding = Finding()
        for key, prompt, places in held_out:
            if key in seen:
                finding.add_rows(places, prompt, f"also at {seen[key]}")
        return finding

    def _add(self, plugin: Plugin, example: Example, reasons: Mapping[int, str]) -> None:
        name, is_part_of_a_row = plugin.name, len(reasons) < len(example.places) and len({*example.places}) == 1
        name = (is_part_of_a_row and plugin.traits.finding_within_a_row) or name
        self.findings[name].add(example, reasons)

    def _records(self) -> Iterator[Row]:
        """A sheet cannot tell an empty response from a missing one. Readers would drop it before it is checked."""
        for record in tqdm(self._reading.rows(self.reader), desc="Reading", unit=" rows", delay=3, leave=False):
            self.rows += 1
            if None in record.values():
                blanks = [key for key in names.columns(record, _RESPONSE_COLUMNS) if record[key] is None]
                record = {**record, **dict.fromkeys(blanks, "")}
            yield record

    def _note_drop(self, reason: str, place: str | None, example: Example | None) -> None:
        name = "tie" if reason == "ties" else "empty" if "both responses" in reason else "unusable"
        self.findings[name].add_rows([place or f"{reason}, number {self._reading.dropped[reason]}"], note=reason)


def _slim(example: Example) -> Example:
    return example._replace(record={name: value for name in PROMPT_COLUMNS[1:] if (value := example.record.get(name))})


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


def find_outlying_scores(examples: Sequence[Example]) -> Finding:
    """Names the score that is furthest from the others, in each prompt whose scores are unusually far apart."""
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


_SHARE = 0.05


def find_suspects(examples: Sequence[Example], scorer: Plugin, scoring: Scoring) -> tuple[Finding, np.ndarray]:
    """Of the pairs with the lowest twentieth of the margins, those below 0, the lowest first; and all margins."""
    origins, prompts, finding = list[tuple[int, int]](), set[int](), Finding()

    def rows() -> Iterator[Row]:
        for position, example in enumerate(examples):
            for number, pair in enumerate(_labelled_pairs(example)):
                origins.append((position, number))
                prompts.add(example.prompt_key)
                row = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
                yield {"prompt": pair.prompt, "chosen": pair.responses[0], "rejected": pair.responses[1], **row}

    dataset = build_dataset(rows())
    if dataset is None or len(prompts) < 2:
        warn("Wrong labels cannot be looked for: that takes pairs for two prompts or more.")
        return finding, np.zeros(0)
    margins, counted = scoring.score(scorer, dataset), set[str]()
    for row in np.argsort(margins, kind="stable")[: math.ceil(_SHARE * len(margins))]:
        position, number = origins[row]
        pair = _labelled_pairs(examples[position])[number]
        if margins[row] < 0 and (new := [n for n, place in enumerate(pair.places) if place not in counted]):
            counted.update(pair.places)
            finding.add(pair, new, f"margin {margins[row]:.3g}")
    return finding, margins


def _labelled_pairs(example: Example) -> list[Example]:
    if not example.prompt or len(example.responses) < 2:
        return []
    item = forms.as_item(example)
    pairs = (
        [example]
        if isinstance(item, Pair)
        else [forms.of_pair(p, example) for p in Pairing("balanced", Counter())(item)]
    )
    return [
        pair for pair in pairs if len({*pair.response_keys}) == 2 and not (pair.scores and len({*pair.scores}) == 1)
    ]
