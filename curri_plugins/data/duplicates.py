"""The built-in filters for exact duplicates, near duplicates, and prompts that are also in the evaluation data."""

import itertools
import string
from array import array
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field
from rensa import RMinHash

from curri_plugins.base.checks import checked
from curri_plugins.base.text import Text, plain_text
from curri_plugins.data.options import Quoting, ReadingOptions
from curri_plugins.data.prompt_index import question_key
from curri_plugins.data.prompts import located_prompts
from curri_plugins.plugins.protocols import Example, Verdict

# MinHash banding: two rows are compared if all the hashes in one of their bands agree.
_BANDS = 12
_HASHES_PER_BAND = 4
_ROWS_PER_BATCH = 2048
# The maximum number of earlier rows that a row is compared with.
_MAX_CANDIDATES = 3
_PUNCTUATION_TO_SPACE = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


class Duplicate:
    """Drops every copy of a pair, a list or a response after the first.

    Pairs are copies whatever their scores. Two responses in one list are copies only if their scores are equal too.
    """

    finding_within_a_row = "repeated_response"

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def start(self) -> None:
        self._seen = set()

    def __call__(self, example: Example) -> Verdict:
        if example.is_pair:
            return "duplicates" if self._was_seen(hash((example.prompt_key, *example.response_keys))) else None
        # Scores are hashed as text, because Python gives −1 and −2 the same hash.
        scored = list(zip(example.response_keys, map(repr, example.scores or ()), strict=True))
        if self._was_seen(hash((example.prompt_key, *sorted(scored)))):
            return "duplicates"
        firsts: dict[tuple[int, str], int] = {}
        return {index: "duplicates" for index, key in enumerate(scored) if firsts.setdefault(key, index) != index}

    def _was_seen(self, key: int) -> bool:
        """Record `key`, and return whether it had been recorded before."""
        count = len(self._seen)
        self._seen.add(key)
        return len(self._seen) == count


class _Row(NamedTuple):
    """A row of the source: a prompt with all its responses, or with one of them."""

    texts: Sequence[Text]
    exact_key: int
    label: int


class NearDuplicate:
    """Drops a row whose prompt and responses are each similar to those of an earlier row.

    Similarity is the Jaccard index of the words, ignoring case and punctuation. MinHash selects the rows to compare.

    Args:
        similarity: The lowest similarity that counts as a near duplicate, from 0.7 to 1.

    Examples:
        >>> load_preferences("pairs.jsonl", filters=[{"name": "near_duplicate", "similarity": 0.9}])
    """

    @checked
    def __init__(self, similarity: Annotated[float, Field(ge=0.7, le=1)] = 0.8) -> None:
        self._similarity = similarity
        self._found: dict[int, list[int]] = {}

    def scan(self, examples: Sequence[Example]) -> None:
        positions = array("q")
        offsets = array("q")
        exact = array("q")
        bands: list[np.ndarray] = []

        def rows() -> Iterator[_Row]:
            for position, example in enumerate(examples):
                for offset, row in enumerate(_rows(example)):
                    positions.append(position)
                    offsets.append(offset)
                    exact.append(row.exact_key)
                    yield row

        stream = rows()
        while batch := list(itertools.islice(stream, _ROWS_PER_BATCH)):
            bands.append(_band_keys(batch))
        self._found = {}
        if not bands:
            return
        for row, earlier_rows in _candidates(np.concatenate(bands), np.array(exact)):
            example = examples[positions[row]]
            own = [*map(_word_set, _rows(example)[offsets[row]].texts)]
            if any(
                self._is_near(own, _rows(examples[positions[earlier]])[offsets[earlier]]) for earlier in earlier_rows
            ):
                self._found.setdefault(example.number, []).append(offsets[row])

    def __call__(self, example: Example) -> Verdict:
        found = self._found.get(example.number)
        if found and _is_one_row(example):
            return "near duplicates"
        return dict.fromkeys(found or (), "near duplicates")

    def _is_near(self, own: Sequence[set[bytes]], other: _Row) -> bool:
        if len(own) != len(other.texts):
            return False
        pairs = zip(own, map(_word_set, other.texts), strict=True)
        return all(len(first & second) >= self._similarity * len(first | second) for first, second in pairs)


class Leaked:
    """Drops a prompt that is also in the evaluation data, ignoring case, spacing and the system message.

    Args:
        eval_data: Preference data or prompts, in any form that `load_preferences` or `online_dataset` reads.
        split: The split of `eval_data` to read.
        columns: A mapping from the standard column names to those of `eval_data`.
        encoding: The encoding of `eval_data`, if it is a text file.
        quoting: How to read quotes if `eval_data` is a table, as in `load_preferences`.

    Examples:
        >>> load_preferences("train.jsonl", filters=[{"name": "leaked", "eval_data": "test.jsonl"}])
    """

    def __init__(
        self,
        eval_data: Any,
        split: str | None = None,
        columns: Any = None,
        encoding: str = "utf-8",
        quoting: Quoting = "auto",
    ) -> None:
        options = ReadingOptions(split, columns, encoding=encoding, quoting=quoting)
        self._keys = {question_key(prompt) for prompt, _ in located_prompts(eval_data, options)}

    def __call__(self, example: Example) -> Verdict:
        return "prompts of the evaluation data" if question_key(example.prompt) in self._keys else None


def _is_one_row(example: Example) -> bool:
    return example.is_pair or len({*example.places}) == 1


def _rows(example: Example) -> list[_Row]:
    keys = example.response_keys
    if _is_one_row(example):
        return [_Row([example.prompt, *example.responses], hash((example.prompt_key, *keys)), 0)]
    return [
        _Row([example.prompt, text], hash((example.prompt_key, key)), hash(repr(score)))
        for text, key, score in zip(example.responses, keys, example.scores or (), strict=True)
    ]


def _words(text: Text) -> list[bytes]:
    encoded = plain_text(text).lower().encode(errors="replace")
    return encoded.translate(_PUNCTUATION_TO_SPACE).split() or [encoded]


def _word_set(text: Text) -> set[bytes]:
    return set(_words(text))


def _band_keys(rows: Sequence[_Row]) -> np.ndarray:
    """Return each row's key in each band, with shape (rows, bands).

    Two rows have the same key in a band if their labels agree and all their texts have the same hashes in that band.
    """
    counts = np.array([len(row.texts) for row in rows])
    starts = np.cumsum(counts) - counts
    words = (_words(text) for row in rows for text in row.texts)
    digests = RMinHash.digest_matrix_from_token_byte_sets(words, _BANDS * _HASHES_PER_BAND, 0).to_rows()
    weights = np.random.default_rng(0).integers(2**63, size=(counts.max(), 1, _HASHES_PER_BAND), dtype=np.uint64)
    fields = np.arange(counts.sum()) - np.repeat(starts, counts)
    mixed = (np.array(digests, np.uint64).reshape(-1, _BANDS, _HASHES_PER_BAND) * weights[fields]).sum(-1)
    labels = np.array([row.label for row in rows]).astype(np.uint64)
    return np.add.reduceat(mixed, starts) + labels[:, None]


def _candidates(bands: np.ndarray, exact: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    """Yield each row that is not an exact copy, with a few earlier rows to compare it with.

    Each band proposes the first row that has the same key. The rows that most bands propose are chosen.
    """
    rows = np.sort(np.unique(exact, return_index=True)[1]).astype(np.int32)
    firsts = np.empty((len(rows), _BANDS), np.int32)
    for band in range(_BANDS):
        _, first, inverse = np.unique(bands[rows, band], return_index=True, return_inverse=True)
        firsts[:, band] = rows[first[inverse]]
    for index in np.flatnonzero((firsts != rows[:, None]).any(1)):
        row = int(rows[index])
        earlier_rows = [earlier for earlier in firsts[index].tolist() if earlier != row]
        yield row, sorted(dict.fromkeys(earlier_rows), key=earlier_rows.count, reverse=True)[:_MAX_CANDIDATES]
