"""Reads the held-out data: questions to answer and, if the data has them, preference pairs to rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset

from curri_plugins.base.errors import CurriError, notify
from curri_plugins.base.seeds import digest, stream
from curri_plugins.base.text import PROMPT_COLUMNS, Row, as_messages
from curri_plugins.data.names import column, first_filled, normal
from curri_plugins.data.options import PairOptions, ReadingOptions
from curri_plugins.data.preferences import NoUsablePair, read_preferences
from curri_plugins.data.prompts import holds_preferences, read_prompts
from curri_plugins.evaluation.statistics import by_question

# The defaults of `evaluate` for held-out data. `compare` always uses them. The length is in tokens.
PAIRING = "all"
TEMPERATURE = 0.1
MAX_LENGTH = 2048
# The default length limit of an answer in `evaluate`, in tokens.
MAX_NEW_TOKENS = 256


@dataclass(frozen=True)
class Question:
    """A held-out prompt, with the user's later messages if it is a multi-turn question."""

    row: Row
    later_turns: list[str]
    category: str | None


@dataclass(frozen=True)
class HeldOut:
    """The data that a model is evaluated on."""

    questions: list[Question]
    rows: Dataset
    """One row for each pair or, if the data has no pairs, for each question."""
    question_of_row: list[int]
    has_pairs: bool

    def prompt_numbers(self) -> list[int]:
        """Return, for each question, the number of the first question with the same prompt.

        A repeated prompt is not independent evidence, so the paired test counts it once.
        """
        first: dict[str, int] = {}
        return [first.setdefault(_prompt_key(each.row), number) for number, each in enumerate(self.questions)]

    def means(self, outcomes: Iterable[tuple[int, float]]) -> dict[str, float]:
        """Return each question's mean outcome, keyed by a hash of its prompt so that two evaluations can be paired."""
        return {digest(self.questions[n].row["prompt"])[:16]: mean for n, mean in by_question(outcomes).items()}


def read_held_out(
    source: Any,
    options: ReadingOptions,
    pair_options: PairOptions,
    can_chat: bool,
    limit: int | None,
    seed: int,
) -> HeldOut:
    """Read the data to evaluate on. `pair_options.pairs` is empty unless the user chose a pairing.

    Benchmark questions are written for chat models, so they are converted to messages if the model `can_chat`.
    """
    has_pairs = pair_options.reader is not None or holds_preferences(source, options)
    if has_pairs:
        try:
            with_defaults = replace(pair_options, pairs=pair_options.pairs or PAIRING, prefers_lists=True)
            rows = read_preferences(source, options, with_defaults)
        except NoUsablePair:
            if pair_options.filters:
                raise
            has_pairs = False
            notify("The data holds no usable pair, so only its prompts are used.")
    elif unused := [name for name in ("pairs", "keep", "filters") if getattr(pair_options, name)]:
        raise CurriError(
            f"The data holds only prompts, so {unused[0]}={getattr(pair_options, unused[0])!r} has no effect. "
            "Remove it."
        )
    if not has_pairs:
        rows = read_prompts(source, options)
        if can_chat and not options.chat and column(rows.features, ("turns", "skill", "question_id")):
            rows = rows.map(lambda row: {"prompt": as_messages(row["prompt"], "user")}, keep_in_memory=True)
        rows = rows.remove_columns(["chosen", "rejected"])
    question_of_key: dict[Any, int] = {}
    question_of_row = []
    for row_number, row in enumerate(rows):
        key = _prompt_key(row) if has_pairs else row_number
        question_of_row.append(question_of_key.setdefault(key, len(question_of_key)))

    kept = sorted(stream(seed, "held out").permutation(len(question_of_key))[:limit].tolist())
    renumbered = {old: new for new, old in enumerate(kept)}
    rows = rows.select([row_number for row_number, number in enumerate(question_of_row) if number in renumbered])
    question_of_row = [renumbered[number] for number in question_of_row if number in renumbered]
    questions: dict[int, Question] = {}
    for number, row in zip(question_of_row, rows, strict=True):
        questions.setdefault(number, as_question(row))
    return HeldOut(list(questions.values()), rows, question_of_row, has_pairs)


def as_question(row: Row) -> Question:
    record = {normal(name): value for name, value in row.items()}
    turns = record.get("turns") or []
    category = record.get(first_filled(record, ("category", "skill")))
    later = turns[1:] if isinstance(turns, list) else []
    if not all(isinstance(turn, str) for turn in later):
        raise CurriError(f"turns must be a list of the user's messages as text, not {turns!r:.80}.")
    return Question(row, later, None if category is None else str(category))


def _prompt_key(row: Row) -> str:
    return digest([row.get(name) for name in PROMPT_COLUMNS])
