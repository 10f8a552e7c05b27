"""Loads preference data as pairs, and defines the ways to pair a prompt's ranked responses."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset, IterableDataset

from curri_plugins.base import limits
from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError, notify, suggest, warn
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row, Text, is_chat
from curri_plugins.data import examples, names
from curri_plugins.data.names import difficulty_of
from curri_plugins.data.options import Columns, PairOptions, Quoting, ReadingOptions
from curri_plugins.data.reading import OnDrop, Reading
from curri_plugins.data.sources import every_row
from curri_plugins.plugins.protocols import Example, Pair, Ranking
from curri_plugins.plugins.resolve import Plugin, Spec, resolve

# The number of rows of a stream that are read in advance, to check its layout and find its columns.
_STREAM_ROWS_TRIED = 1000
# Readers for layouts in which a prompt's rows may be anywhere, so that a stream must be read in full.
_UNSTREAMABLE_READERS = ("response_rows", "oasst_messages")

# Reasons for dropping a response, as they are reported to the user.
_REPEATS = "repeated responses"
_OTHER_SCORE = "repeats of a response with another score"

# A key in the record of a pair that represents a whole list. It holds the responses with their scores, best first.
_LIST_KEY = "curri list"


def _top(scores: Sequence[float]) -> Iterable[tuple[int, int]]:
    return ((0, other) for other in range(1, len(scores)))


def _balanced(scores: Sequence[float]) -> Iterable[tuple[int, int]]:
    """Return the fewest pairs of unequal scores that include every response, each about equally often."""
    count = len(scores)
    commonest, tied = Counter(scores).most_common(1)[0]
    if tied == count:
        return [(0, count - 1)]
    if 2 * tied <= count:  # Two responses that are half the list apart cannot be tied.
        return [(index, index + count // 2) for index in range(count - count // 2)]
    many = [index for index, score in enumerate(scores) if score == commonest]
    others = [index for index, score in enumerate(scores) if score != commonest]
    return [(min(pair), max(pair)) for pair in zip(many, itertools.cycle(others))]


# Each function maps the scores, highest first, to the indices of each pair's better and worse response.
PAIRINGS: dict[str, Callable[[Sequence[float]], Iterable[tuple[int, int]]]] = {
    "auto": lambda scores: _balanced(scores) if scores[0] == scores[1] else _top(scores),
    "top": _top,
    "best_worst": lambda scores: [(0, len(scores) - 1)],
    "list": lambda scores: [(0, len(scores) - 1)],
    "adjacent": lambda scores: itertools.pairwise(range(len(scores))),
    "all": lambda scores: itertools.combinations(range(len(scores)), 2),
    "balanced": _balanced,
}


class NoUsablePair(CurriError):
    """Raised when no pair is left after unusable and filtered rows are dropped."""


def load_preferences(
    source: Any,
    pairs: str = "auto",
    columns: Columns | None = None,
    *,
    split: str | None = None,
    keep: Sequence[str] = (),
    reader: Spec | None = None,
    chat: bool = False,
    encoding: str = "utf-8",
    chat_template_kwargs: Mapping[str, Any] | None = None,
    filters: Sequence[Spec] = (),
    quoting: Quoting = "auto",
) -> Dataset | IterableDataset:
    """Load preference data in any supported layout as a dataset for `DPOTrainer`.

    Ties and unusable rows are dropped, and a `CurriWarning` counts them by reason.

    Args:
        source: A file, a folder, the name of a dataset on the Hub, a `Dataset` or an `IterableDataset`.
        pairs: How to pair a prompt's ranked responses: `"top"` (the best with each other one), `"best_worst"`,
            `"adjacent"`, `"all"`, or `"balanced"` (the fewest pairs that include every response). `"list"` is
            `"best_worst"` with the whole list in `responses` and `scores`, for `GroupCallback`. `"auto"` uses `"top"`,
            or `"balanced"` for a prompt whose best responses are tied, so that none is left out.
        columns: A mapping from the standard column names to yours, for a layout that is not recognised, such as
            `{"prompt": "question.text"}`. To ignore one of your columns, map its name to None.
        split: The split to read, or the sheet of a workbook. Defaults to `"train"`.
        keep: Other columns to copy to the result.
        reader: A reader plugin. Defaults to the one that recognises the first row.
        chat: Whether to convert plain text to chat messages, so that the model's chat template is applied.
        encoding: The encoding of a text file.
        chat_template_kwargs: Arguments for the chat template of every row, such as `{"enable_thinking": False}`.
        filters: Filter plugins, which are applied in order.
        quoting: How to read quotes in a table: `"csv"` if they enclose cells, or `"none"` if they are part of the text.
            `"auto"` detects which, and raises an error if the file is ambiguous.

    Returns:
        A `Dataset` with the columns `prompt`, `chosen`, `rejected` and, where known, `score_chosen` and
        `score_rejected`. An `IterableDataset` gives an `IterableDataset`, unless its layout has one response or message
        in each row and so must be read in full.

    Examples:
        >>> dataset = load_preferences("ratings.csv", filters=["duplicate", {"name": "score_gap", "least": 1}])
        >>> trainer = DPOTrainer(model, train_dataset=dataset)
    """
    reading = ReadingOptions(split, columns, chat, encoding, chat_template_kwargs, quoting)
    read = stream_preferences if isinstance(source, IterableDataset) else read_preferences
    return read(source, reading, PairOptions(pairs, keep, reader, filters))


def read_preferences(
    source: Any, options: ReadingOptions, wanted: PairOptions, on_drop: OnDrop | None = None
) -> Dataset:
    """Read all of a source's pairs into a `Dataset`, and warn about what was dropped."""
    rows = _Rows(source, options, wanted, on_drop)
    reading = rows.reading
    dataset = rows.build()
    if wanted.prefers_lists and reading.dropped.keys() == {"ties"}:  # Ties are normal among all of a ranking's pairs.
        notify(f"Read {len(dataset):,} pairs. Another {reading.dropped['ties']:,} have equal scores, and are skipped.")
    elif reading.dropped:
        kind = "lists" if "responses" in dataset.column_names else "pairs"
        warn(f"Read {len(dataset):,} {kind}. Left out: {reading.report()}.")
    rows.pairs.pairing.warn_of_unused()
    if 0 < rows.scored < len(dataset) and wanted.pairs != "list":
        warn(
            f"{len(dataset) - rows.scored:,} of the {len(dataset):,} pairs have no scores, which score_gap needs. "
            "Fill them in if you use the curriculum or soft labels."
        )
    if rows.against_scores:
        warn(
            f"In {rows.against_scores:,} pairs the rejected response has the higher score. The label decides which is "
            "better. Run curri audit to see these pairs."
        )
    return dataset


def stream_preferences(source: Any, options: ReadingOptions, wanted: PairOptions) -> Dataset | IterableDataset:
    """Return the rows of `read_preferences` lazily, from an `IterableDataset`, a file or a folder.

    The first rows are read immediately, so that a wrong layout raises its error here and not during training.
    """
    first = _Rows(source, replace(options, first_rows=_STREAM_ROWS_TRIED), wanted)
    if first.reader.name in _UNSTREAMABLE_READERS:
        return read_preferences(source, options, wanted)
    head = first.build()
    options = replace(options, chat=is_chat(head[0]))
    arguments = {"source": source, "options": options, "wanted": wanted, "columns": tuple(head.column_names)}
    dataset = IterableDataset.from_generator(_stream, gen_kwargs=arguments)
    dataset.info.description = head.info.description
    dataset.info.dataset_name = head.info.dataset_name
    return dataset


class Pairing:
    """Turns rankings into pairs by one of the `PAIRINGS`, and counts repeated responses in `dropped`."""

    def __init__(self, name: str, dropped: Counter[str]) -> None:
        self._name = name
        self._dropped = dropped
        self._best = 0
        self._best_used = 0

    def __call__(self, ranking: Ranking) -> Iterator[Pair]:
        """Yield the pairs of a ranking. Ties are included, so that the caller can count them as it drops them."""
        limits.check_response_count(len(ranking.responses))
        name = self._name_for(ranking.responses)
        responses = self._distinct(ranking.responses) if name == "balanced" else ranking.responses
        best_first = sorted(responses, key=lambda response: -response[1])
        scores = [score for _, score in best_first]
        if self._name == "top" and scores[0] > scores[-1]:
            self._best += len({repr(text) for text, score in best_first if score == scores[0]})
            self._best_used += 1
        record = {**ranking.record, _LIST_KEY: best_first} if self._name == "list" else ranking.record
        for better, worse in PAIRINGS[name](scores):
            chosen, score_chosen = best_first[better]
            rejected, score_rejected = best_first[worse]
            yield Pair(ranking.prompt, chosen, rejected, score_chosen, score_rejected, record)

    def warn_of_unused(self) -> None:
        if self._best > 2 * self._best_used:
            warn(
                "pairs='top' takes one best response for each prompt, and many are tied for best, so it uses only "
                f"{self._best_used:,} of the {self._best:,}. To use them all, remove the pairs argument."
            )

    def _name_for(self, responses: Sequence[tuple[Text, float]]) -> str:
        """Resolve `"auto"` for one prompt. `"top"` includes every response unless several are tied for best."""
        if self._name != "auto":
            return self._name
        best = max(score for _, score in responses)
        return "balanced" if len({repr(text) for text, score in responses if score == best}) > 1 else "top"

    def _distinct(self, responses: Sequence[tuple[Text, float]]) -> list[tuple[Text, float]]:
        """Merge repeated responses. Each keeps its most frequent score, or the first of equally frequent ones."""
        copies: dict[str, tuple[Text, Counter[float]]] = {}
        for text, score in responses:
            _, counts = copies.setdefault(repr(text), (text, Counter()))
            counts[score] += 1
        for _, scores in copies.values():
            kept = max(scores.values())
            self._dropped.update(+Counter({_REPEATS: kept - 1, _OTHER_SCORE: scores.total() - kept}))
        return [(text, scores.most_common(1)[0][0]) for text, scores in copies.values()]


def _stream(source: Any, options: ReadingOptions, wanted: PairOptions, columns: Any) -> Iterator[Row]:
    rows = _Rows(every_row(source) if isinstance(source, IterableDataset) else source, options, wanted)
    count = 0
    try:
        for row in rows.reading.streamed(rows, columns):
            count += 1
            yield {**row, **_as_list(row)} if "responses" in columns else row
    finally:
        if rows.reading.dropped and count > 1:  # A trainer reads just the first row several times.
            warn(f"Read {count:,} rows of the stream. Left out: {rows.reading.report()}.")


class _Pairs:
    """Produces the usable pairs from a reader's pairs and rankings."""

    def __init__(self, reading: Reading, wanted: PairOptions, reader: Plugin) -> None:
        self._reading = reading
        self._wanted = wanted
        self._reader = reader
        self.pairing = Pairing(wanted.pairs, reading.dropped)

    def all(self) -> Iterator[Pair]:
        return (pair for item in self._reading.items(self._reader) for pair in self._usable_pairs(item, None))

    def filtered(self, filters: Sequence[Plugin]) -> Iterator[Pair]:
        """Yield the pairs that pass the filters. Filters with the trait `of_pairs` run after pairing."""
        reading = self._reading
        before_pairing, after_pairing = (
            [plugin for plugin in filters if bool(plugin.traits.of_pairs) == of_pairs] for of_pairs in (False, True)
        )
        kept = examples.apply(before_pairing, reading.examples(self._reader), reading.drop)
        pairs = ((pair, example) for example in kept for pair in self._usable_pairs(examples.as_item(example), example))
        if not after_pairing:
            return (pair for pair, _ in pairs)
        paired = (examples.pair_as_example(pair, example)._replace(number=n) for n, (pair, example) in enumerate(pairs))
        return map(examples.as_pair, examples.apply(after_pairing, paired, reading.drop))

    def _usable_pairs(self, item: Pair | Ranking, example: Example | None) -> Iterator[Pair]:
        if isinstance(item, Pair) and self._wanted.pairs == "list" and not self._wanted.pairs_will_do:
            raise CurriError(
                f"pairs='list' needs ranked responses, but the {self._reader} finds pairs. Leave pairs= out."
            )
        if isinstance(item, Ranking) and len(item.responses) < 2:
            self._reading.drop("prompts with fewer than two scored responses", example)
            return
        for pair in [item] if isinstance(item, Pair) else self.pairing(item):
            if reason := _unusable_reason(pair):
                self._reading.drop(reason, examples.pair_as_example(pair, example) if example else None)
            else:
                yield pair


class _Rows:
    """One pass over a source, which yields rows in the trainer's format."""

    def __init__(
        self, source: Any, options: ReadingOptions, wanted: PairOptions, on_drop: OnDrop | None = None
    ) -> None:
        check_choice("pairs", wanted.pairs, PAIRINGS)
        self._wanted = wanted
        self._filters = examples.resolve_filters(wanted.filters)
        self._keep = [wanted.keep] if isinstance(wanted.keep, str) else wanted.keep
        self.reading = Reading(source, options, self._keep)
        self.reading.on_drop = on_drop
        if wanted.reader is None:
            self.reader = self.reading.choose_reader(wanted.prefers_lists or wanted.pairs == "list")
        else:
            self.reader = resolve("reader", wanted.reader)
        self.pairs = _Pairs(self.reading, wanted, self.reader)
        # Counts of the pairs that have scores, whose label contradicts the scores, and that represent a list.
        self.scored = 0
        self.against_scores = 0
        self._listed = 0

    def build(self) -> Dataset:
        dataset = self.reading.build(self)
        if dataset is None:
            left_out = self.reading.report() or "nothing"
            raise NoUsablePair(f"The data holds no usable pair, read as {self.reader.name!r}. Left out: {left_out}.")
        if absent := [name for name in self._keep if name not in dataset.column_names]:
            hint = suggest(absent[0], self.reading.records.first)
            raise CurriError(f"keep= names {absent[0]!r}, which no row has. {hint}")
        if self._wanted.pairs == "list" and 0 < self._listed < len(dataset):
            return dataset.map(_as_list, keep_in_memory=True)
        return dataset

    def __iter__(self) -> Iterator[Row]:
        is_filtered = self._filters or self.reading.on_drop
        pairs = self.pairs.filtered(self._filters) if is_filtered else self.pairs.all()
        for pair in pairs:
            scores = _scores(pair)
            row: dict[str, Any] = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
            if scores[0] is not None and scores[1] is not None:
                row["score_chosen"], row["score_rejected"] = scores
                self.scored += 1
                self.against_scores += scores[0] < scores[1]
            if listed := pair.record.get(_LIST_KEY):
                self._listed += 1
                row["responses"] = [text for text, _ in listed]
                row["scores"] = [float(score) for _, score in listed]
            kept = {name: names.lookup(pair.record, name) for name in (*self._keep, *self._wanted.carry)}
            kept |= self.reading.prompt_columns(pair.prompt, pair.record, pair.chosen, pair.rejected)
            if (category := pair.record.get("category")) is not None:
                kept["category"] = category
            kept |= difficulty_of(pair.record)
            yield row | {name: value for name, value in kept.items() if value is not names.MISSING and name not in row}


def _as_list(row: Row) -> Row:
    """Return `responses` and `scores` for a plain pair in a dataset of lists, as a list of two."""
    if row["responses"]:
        return {}
    scores: list[Any] = [row.get("score_chosen"), row.get("score_rejected")]
    return {
        "responses": [row["chosen"], row["rejected"]],
        "scores": [1.0, 0.0] if None in scores else sorted(scores)[::-1],
    }


def _scores(pair: Pair) -> tuple[float | None, float | None]:
    return as_score(pair.score_chosen, "score_chosen"), as_score(pair.score_rejected, "score_rejected")


def _unusable_reason(pair: Pair) -> str | None:
    score_chosen, score_rejected = _scores(pair)
    if not pair.prompt:
        return "pairs without a prompt"
    if score_chosen is not None and score_chosen == score_rejected:
        return "ties"
    return "pairs of identical responses" if pair.chosen == pair.rejected else None
