"""The reader for responses in side-by-side columns, with a label that names the winner or a score for each."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import Any, NamedTuple

from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row, Text, plain_text, squashed
from curri_plugins.data import literals, names
from curri_plugins.data.messages import as_text, as_turns, is_messages
from curri_plugins.data.readers.pairs import split_prompt
from curri_plugins.data.readers.scored import build_ranking, listed_responses, text_of
from curri_plugins.plugins.protocols import Pair, Ranking, ReadingContext

# The common numberings, as the labels of (first response, second response, tie). An error suggests a numbering if the
# file has the label that it is listed under, and no label outside the numbering.
_NUMBERINGS = {
    "-1": (("-1", "1", "0"), ("1", "-1", "0"), ("0", "1", "-1"), ("1", "2", "-1")),
    "3": (("1", "2", "3"), ("1", "3", "2")),
    "2": (("1", "2", "0"), ("0", "1", "2")),
    "0": (("1", "2", "0"), ("0", "1", "2"), ("1", "0")),
    "1": (("1", "2"), ("0", "1")),
}
# The number of characters of a text that an error shows, which is enough to recognise it.
_EXCERPT_LENGTH = 60

# Labels that mean a tie, after `_normalise_label`.
_TIE = re.compile(r"tie.*|draw|equal.*|(about)?(the)?same|both.*|neither.*|none|nopreference|unsure|skip.*|a=b|=")
# The parts of a label that do not identify the winner, so that "Model A is better" becomes "a".
_FILLER = re.compile(
    r"[\[\]()*'\".:]|model|response|answer|output|completion|generation|conversation|candidate|option|assistant|reply"
    r"|summary|text|winner|wins|preferred|prefer|is|much|slightly|significantly|better|vote|the|>+\w+$"
)
_POSITIONS = {"a": 0, "left": 0, "first": 0, "b": 1, "right": 1, "second": 1}

# The words that name response columns, such as "response" in `response_a`.
_NOUNS = (
    *(*names.RESPONSE, "conversation", "messages", "candidate", "generations", "humanref", "modelresponse"),
    *("modeloutput", "assistant", "summary", "option", "text", ""),
)
# The columns that may hold a prompt together with its response. A "response" or "answer" column does not.
_WHOLE_TEXTS = ("conversation", "messages", "text")
# The sequences of tags that tell response columns apart.
_SERIES = ("abcdefgh", "0123456789", "123456789", ("left", "right"), ("first", "second"))
# Matches the name of a column with one voter's label, such as `annotator_1`.
_VOTER = re.compile(
    r"(annotator|rater|voter|judge|labell?er|worker|human|reviewer|expert|vote|label|winner|preference|choice)"
    r"(\d+|[a-h])(vote|label|choice|preference)?"
)
# HelpSteer's label columns, where a negative number means that the first response is better.
_SIGNED_COLUMNS = ("overall_preference", "preference_strength")


class Winner:
    """Reads `response_a`, `response_b` and `winner`, under their many names.

    Args:
        values: The labels that mean the first response, the second response and, optionally, a tie. Needed when the
            labels are numbers whose meaning is ambiguous.
        voters: Columns that each hold one voter's label. The label with the most votes wins.

    Examples:
        >>> load_preferences("votes.csv", reader={"name": "winner", "values": [1, 2, 0]})
    """

    parses_cells = True

    def __init__(self, values: Sequence[Any] | None = None, voters: Sequence[str] = ()) -> None:
        is_list = isinstance(values, list | tuple)
        if values is not None and not (is_list and len(values) == len({*map(str, values)}) in (2, 3)):
            raise CurriError(
                f"values={values!r} must be two or three labels: the first response's, the second's, and a tie's."
            )
        if not isinstance(voters, list | tuple):
            raise CurriError(f"voters={voters!r} must be a list of columns.")
        self._values = values
        self._voters = tuple(voters)

    def matches(self, record: Row) -> bool:
        record = _flattened(record)
        if layout := _find_layout(tuple(record)):
            has_verdict = names.column(record, (*names.WINNER, *_SIGNED_COLUMNS, "winner_model_a", "winner_a"))
            return bool(has_verdict or _score_keys(record, layout) or self._voters_in(record))
        if not isinstance(record.get(names.first_filled(record, names.RESPONSES)), list):
            return False
        is_scored = any(names.first_filled(item, (*names.SCORE, "rank")) for item in listed_responses(record))
        return not is_scored and names.column(record, names.WINNER) is not None

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair | Ranking]:
        label_parser = _LabelParser(self._values)
        for record in map(_flattened, records):
            layout, texts = _responses(record)
            scores = [as_score(record[key], key) for key in _score_keys(record, layout)]
            row = _LabelledRow(context.place(), names.cell(record, names.PROMPT), texts)
            verdicts = _verdicts(record, layout, label_parser, row, self._voters_in(record))
            if len(texts) < 2 or None in texts[:2]:
                context.drop("pairs without both responses")
                continue
            record, present = _as_conversations({**record, **dict.fromkeys(layout.keys)}, texts)
            if verdicts is None:
                scored = zip(present, scores, strict=False)
                yield build_ranking(record, [(text, score) for text, score in scored if None not in (text, score)])  # type: ignore[misc]
                continue
            if not verdicts:
                context.drop("pairs without a label")
            for winner in verdicts:
                if winner is None or present[winner] is None:
                    context.drop("ties" if winner is None else "pairs without both responses")
                    continue
                for loser in (index for index, text in enumerate(present) if index != winner and text is not None):
                    both = (scores[winner], scores[loser]) if scores else (None, None)
                    parts = split_prompt(record, present[winner], present[loser], layout.noun in _WHOLE_TEXTS)
                    yield Pair(*parts, *both, record)
        label_parser.finish()

    def _voters_in(self, record: Row) -> Sequence[str]:
        """Return the voter columns: those in `voters`, or those found by name if there is no winner or score."""
        if not self._voters:
            layout = _find_layout(tuple(record))
            is_decided = names.column(record, names.WINNER) or (layout and _score_keys(record, layout))
            return () if is_decided else _voter_columns(tuple(record))
        if absent := [name for name in self._voters if not names.column(record, (name,))]:
            raise CurriError(f"voters names {absent[0]!r}, which is not among the columns {list(record)}.")
        return names.columns(record, self._voters)


class _LabelledRow(NamedTuple):
    """A row that an error message can show as an example of a label."""

    place: str
    prompt: Any
    responses: Sequence[Any]


def _advice_on_values(rows: Mapping[str, _LabelledRow]) -> str:
    """Return advice on how to pass `values`. `rows` maps each label that was seen to its first row."""
    usual = next((numberings for label, numberings in _NUMBERINGS.items() if label in rows), ())
    possible = [numbering for numbering in usual if rows.keys() <= set(numbering)]
    label = "1" if "1" in rows else next(iter(rows))  # The numberings disagree most about 1.
    row = rows[label]
    if not possible or len(row.responses) != 2:
        return (
            "List the labels that mean the first response, the second and, if there is one, a tie: "
            "reader={'name': 'winner', 'values': [FIRST, SECOND, TIE]}."
        )
    first, second = map(_excerpt, row.responses)
    outcomes = (f"{first} beats {second}", f"{second} beats {first}", f"{first} ties with {second}")
    readings = [
        f"If {outcomes[numbering.index(label)]}, pass reader={{'name': 'winner', 'values': [{', '.join(numbering)}]}}."
        for numbering in possible
    ]
    prompt = f" for the prompt {_excerpt(row.prompt)}" if row.prompt else ""
    return (
        "The option values lists the labels of the first response, the second and a tie. To choose them, look at "
        f"{row.place}, which has the label {label}{prompt}. {' '.join(readings)}"
    )


def _excerpt(value: Any) -> str:
    text = plain_text(as_text(value, "a response")[-1:]) if is_messages(value) else str(value)
    return repr(text if len(text) <= _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}…")


def _each_label(value: Any) -> Iterator[Any]:
    """Yield the labels in a cell. Labelling tools wrap a label in an object, and list those of several people."""
    if isinstance(value, list):
        for item in value:
            yield from _each_label(item)
    elif isinstance(value, Mapping):
        yield from _each_label(names.cell(value, ("selected", "choices", "value")) or str(value))
    elif value is not None and names.normal(value) not in ("", "n/a", "na", "-"):
        yield value


def _as_flag(value: Any, column: str) -> bool:
    flag = {"1": True, "true": True, "0": False, "false": False}.get(_normalise_label(value or 0))
    if flag is None:
        raise CurriError(f"{column} must be 1 or 0, not {value!r:.80}.")
    return flag


class _LabelParser:
    """Interprets the winner labels of one source."""

    def __init__(self, values: Sequence[Any] | None) -> None:
        self._values = None if values is None else [*map(_normalise_label, values)]
        # The numeric labels that were used for responses whose columns are not numbered.
        self._numbers: set[str] = set()
        # The first row with each numeric label, to show in an error.
        self._first_rows: dict[str, _LabelledRow] = {}

    def winner(
        self, label: Any, column: str, noun: str, tags: Sequence[str], models: Sequence[Any], row: _LabelledRow
    ) -> int | None:
        """Return the winner's index among `tags`, or None for a tie.

        A label may also be the text of a response, or the name of the model that wrote it.
        """
        normalised = _normalise_label(label)
        if self._values and normalised in self._values:
            return (0, 1, None)[self._values.index(normalised)]
        if _TIE.fullmatch(normalised):
            return None
        word = (
            normalised if normalised in tags or re.fullmatch(r"-?[\d.]+", normalised) else _FILLER.sub("", normalised)
        )
        is_bare_number = word == normalised and not word.isalpha()
        if re.fullmatch(r"-?\d", word):
            self._first_rows.setdefault(word, row)
        if not (self._values and is_bare_number):
            if word in tags:
                return tags.index(word)
            if word in _POSITIONS:
                return _POSITIONS[word]
            if noun == "humanref" and word in ("0", "1"):  # SHP.
                return 1 - int(word)
            if (noun, column) == ("output", "preference") and re.fullmatch(r"0|1\.\d+", word):  # AlpacaFarm.
                return None if word in ("0", "1.5") else int(float(word) > 1.5)
            if word in ("1", "2") and not tags[0].isdecimal():
                if is_bare_number:
                    self._numbers.add(word)
                return int(word) - 1
        for known in (row.responses, models):
            if known.count(label) == 1:
                return known.index(label)
        fault = f"{column} is {label!r:.80}, which does not say whether {' or '.join(tags)} won."
        if self._values:
            raise CurriError(
                f"{fault} It is not among the values {', '.join(self._values)}. Correct the label, or add it to values."
            )
        raise CurriError(f"{fault} {_advice_on_values({word: row} | self._first_rows)}")

    def finish(self) -> None:
        """Raise an error if every numeric label was 1, since the numbering could then start at 0 or at 1."""
        if self._numbers == {"1"}:
            raise CurriError(f"Every label is 1, which may mean either response. {_advice_on_values(self._first_rows)}")


def _normalise_label(label: Any) -> str:
    text = names.normal(label)
    return text.removesuffix(".0") if re.fullmatch(r"-?[\d.]+", text) else squashed(text)


@dataclass(frozen=True)
class _Layout:
    """The response columns of a source, such as `response_a` and `response_b`."""

    noun: str
    # The parts of the names that tell the columns apart, such as a and b.
    tags: tuple[str, ...]
    keys: tuple[str, ...]


@functools.lru_cache(256)
def _voter_columns(keys: tuple[str, ...]) -> list[str]:
    found = [key for key in keys if _VOTER.fullmatch(squashed(key))]
    return found if found[1:] else []


def _flattened(record: Row) -> Row:
    """Convert a record from Label Studio, Prodigy or OpenAI's summaries to a flat one."""
    info = record.get("info")
    if isinstance(info, Mapping) and "summaries" in record:  # OpenAI's summaries.
        return {
            "prompt": "\n\n".join(filter(None, map(info.get, ("title", "post", "article")))),
            **record,
            "info": None,
        }
    if "accept" in record and "options" in record:  # Prodigy.
        accepted = record["accept"] if record.get("answer", "accept") == "accept" else None
        return {"prompt": record.get("text"), **record, "accept": accepted}
    # Label Studio's full export has the task under `data`, and each person's choice under `annotations`.
    if not isinstance(record.get("data"), Mapping) or not isinstance(record.get("annotations"), list):
        return record
    results = [r for each in record["annotations"] if not each.get("was_cancelled") for r in each.get("result") or ()]
    kind = "pairwise" if any(result.get("type") == "pairwise" for result in results) else "choices"
    chosen = [result["value"] for result in results if result.get("type", kind) == kind]
    return {names.normal(key): value for key, value in record["data"].items()} | {"winner": chosen}


@functools.lru_cache(256)
def _find_layout(keys: tuple[str, ...]) -> _Layout | None:
    """Find two or more response columns among `keys`, or return None."""
    normalised = {squashed(key): key for key in keys}
    for noun in _NOUNS:
        for series in _SERIES:
            for form in ("{noun}{tag}", "{tag}{noun}", "model{tag}{noun}", "{noun}model{tag}"):
                found = [normalised.get(form.format(noun=noun, tag=tag)) for tag in series]
                count = [*found, None].index(None)
                if count > 1 and (noun or "model" not in form):
                    return _Layout(noun, tuple(series[:count]), tuple(filter(None, found[:count])))
    return None


def _responses(record: Row) -> tuple[_Layout, list[Any]]:
    if layout := _find_layout(tuple(record)):
        return layout, [None if record[key] == [] else record[key] for key in layout.keys]
    items = listed_responses(record)
    tags = tuple(squashed(item.get("id", number)) for number, item in enumerate(items))
    return _Layout("", tags, ()), [*map(text_of, items)]


def _score_keys(record: Row, layout: _Layout) -> list[str]:
    """Return the score column of each response, or an empty list unless every response has one."""
    for word in ("score", "rating", "reward"):
        forms = [(f"{word}{tag}", f"{tag}{word}", f"{layout.noun}{tag}{word}") for tag in layout.tags]
        keys = [names.column(record, spellings) for spellings in forms]
        if all(keys):
            return keys
    return []


def _verdicts(
    record: Row, layout: _Layout, label_parser: _LabelParser, row: _LabelledRow, voters: Sequence[str]
) -> list[int | None] | None:
    """Return each judgement in a row, as the winner's index or None for a tie.

    Return None instead of a list if the row has scores and no label.
    """
    if key := names.column(record, _SIGNED_COLUMNS):
        strength = as_score(record[key], key)
        if strength is None:
            return []
        return [None if strength == 0 else int(strength > 0)]
    flags = [names.column(record, (f"winner_model_{side}", f"winner_{side}")) for side in "ab"]
    if all(flags):
        wins = [_as_flag(record[key], key) for key in flags]
        return [wins.index(True) if sum(wins) == 1 else None]
    keys = voters or names.columns(record, names.WINNER)[:1]
    if not keys:
        return None if _score_keys(record, layout) else []
    models = [names.cell(record, (f"model_{tag}",)) for tag in layout.tags]
    votes = [
        label_parser.winner(label, key, layout.noun, layout.tags, models, row)
        for key in keys
        for label in _each_label(record[key])
    ]
    if not (voters and votes):
        return votes
    leaders = multimode(votes)
    return [None] if leaders[1:] else leaders


def _as_conversations(record: Row, texts: list[Any]) -> tuple[Row, list[Any]]:
    """Return the record, and its responses as strings or messages.

    Chatbot Arena's CSV has the turns of the prompt and of each side as parallel lists. MT-Bench's `turn` is the number
    of the turn that was judged, so later turns are removed.
    """
    lists: list[Any] = [literals.parse(value) or value for value in (record.get("prompt"), *texts)]
    if all(
        isinstance(v, list) and len(v) == len(lists[0]) and all(isinstance(t, str | None) for t in v) for v in lists
    ):
        turns = [[[asked, answer or ""] for asked, answer in zip(lists[0], side, strict=True)] for side in lists[1:]]
        return {**record, "prompt": None}, [as_turns(side) for side in turns]
    responses = [None if text is None else as_text(text, "a response") for text in texts]
    if re.fullmatch(r"[1-9]\d*", str(record.get("turn"))):
        responses = [_up_to_answer(text, int(record["turn"])) for text in responses]
    return record, responses


def _up_to_answer(text: Text | None, count: int) -> Text | None:
    """Cut a conversation after the answer to its `count`-th question."""
    questions = [n for n, turn in enumerate(text) if turn["role"] == "user"] if isinstance(text, list) else []
    return text[: questions[count]] if text and len(questions) > count else text
