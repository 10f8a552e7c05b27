"""The held-out data: questions to answer and, where the source has them, pairs to rank."""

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

PAIRING, TEMPERATURE, MAX_LENGTH = "all", 0.1, 2048
"""How held-out data is measured: the defaults of `evaluate`, and so what `compare` does."""


@dataclass(frozen=True)
class Question:
    row: Row
    later_turns: list[str]
    category: str | None


@dataclass(frozen=True)
class HeldOut:
    questions: list[Question]
    rows: Dataset
    """One for each pair, or where there are none for each question."""
    question_of_row: list[int]
    has_pairs: bool

    def prompt_numbers(self) -> list[int]:
        """Return, for each question, the first question with the same prompt. A repeated prompt is no new evidence."""
        first: dict[str, int] = {}
        return [first.setdefault(_prompt_key(each.row), number) for number, each in enumerate(self.questions)]

    def means(self, outcomes: Iterable[tuple[int, float]]) -> dict[str, float]:
        """Each question's, by a hash of its prompt, so that two evaluations can be paired."""
        return {digest(self.questions[n].row["prompt"])[:16]: mean for n, mean in by_question(outcomes).items()}


def read_held_out(
    source: Any,
    options: ReadingOptions,
    wanted: PairOptions,
    can_chat: bool,
    limit: int | None,
    seed: int,
) -> HeldOut:
    """Read the data to evaluate on. `wanted.pairs` is empty unless the user chose a pairing.

    Benchmark questions are meant for a chat, so they become one if the model `can_chat`.
    """
    has_pairs = wanted.reader is not None or holds_preferences(source, options)
    if has_pairs:
        try:
            rows = read_preferences(source, options, replace(wanted, pairs=wanted.pairs or PAIRING, prefers_lists=True))
        except NoUsablePair:
            if wanted.filters:
                raise
            has_pairs = False
            notify("The data holds no usable pair, so only its prompts are used.")
    elif unused := [name for name in ("pairs", "keep", "filters") if getattr(wanted, name)]:
        raise CurriError(
            f"The data holds only prompts, so {unused[0]}={getattr(wanted, unused[0])!r} has no effect. Remove it."
        )
    if not has_pairs:
        rows = read_prompts(source, options)
        if can_chat and not options.chat and column(rows.features, ("turns", "skill", "question_id")):
            rows = rows.map(lambda row: {"prompt": as_messages(row["prompt"], "user")}, keep_in_memory=True)
        rows = rows.remove_columns(["chosen", "rejected"])
    indices: dict[Any, int] = {}
    owners = [
        indices.setdefault(_prompt_key(row) if has_pairs else number, len(indices)) for number, row in enumerate(rows)
    ]
    kept = sorted(stream(seed, "held out").permutation(len(indices))[:limit].tolist())
    renumbered = {index: number for number, index in enumerate(kept)}
    rows = rows.select([number for number, owner in enumerate(owners) if owner in renumbered])
    owners = [renumbered[owner] for owner in owners if owner in renumbered]
    questions: dict[int, Question] = {}
    for owner, row in zip(owners, rows, strict=True):
        questions.setdefault(owner, as_question(row))
    return HeldOut(list(questions.values()), rows, owners, has_pairs)


def _prompt_key(row: Row) -> str:
    return digest([row.get(name) for name in PROMPT_COLUMNS])


def as_question(row: Row) -> Question:
    record = {normal(name): value for name, value in row.items()}
    turns, category = record.get("turns") or [], record.get(first_filled(record, ("category", "skill")))
    later = turns[1:] if isinstance(turns, list) else []
    if not all(isinstance(turn, str) for turn in later):
        raise CurriError(f"turns must be a list of the user's messages as text, not {turns!r:.80}.")
    return Question(row, later, None if category is None else str(category))
