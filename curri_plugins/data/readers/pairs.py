"""Readers for one pair in each row: TRL's formats under many column names, OpenAI's files, and PKU-SafeRLHF."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row, Text, as_messages
from curri_plugins.data import literals, names
from curri_plugins.data.messages import after_last_question, as_text, as_turns
from curri_plugins.data.prompt_parts import has_prompt, in_context, prompt_of
from curri_plugins.data.readers.scored import build_ranking
from curri_plugins.plugins.protocols import Pair, Ranking, ReadingContext

_SCORE_COLUMNS = {
    side: tuple(name for noun in ("score", "rating", "reward") for name in (f"{noun}_{side}", f"{side}_{noun}"))
    for side in ("chosen", "rejected")
}
_TRANSCRIPT_TURN = "\n\nAssistant:"


class Pairs:
    """Reads `chosen` and `rejected`, and their scores if present.

    The prompt is either in its own column or repeated at the start of both responses. Each side may also be a list of
    several responses.
    """

    parses_cells = True

    def matches(self, record: Row) -> bool:
        if names.column(record, names.REJECTED):
            if isinstance(record.get("input"), Mapping) and names.column(record, ("preferred_output",)):
                return False  # This is OpenAI's layout, which has its own reader.
            return bool(names.column(record, (*names.CHOSEN, *names.RESPONSE, *names.CONVERSATION)))
        return _output_pair(record) is not None

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair | Ranking]:
        for record in records:
            chosen, rejected = _responses(record)
            if chosen is None or rejected is None:
                context.drop("pairs without both responses")
                continue
            if _is_response_list(chosen) or _is_response_list(rejected):
                yield build_ranking(record, _ranked(record, chosen, rejected))
                continue
            texts = split_prompt(record, as_text(chosen, "chosen"), as_text(rejected, "rejected"))
            yield Pair(*texts, score_of(record, "chosen"), score_of(record, "rejected"), record)


def is_in_trls_format(row: Row) -> bool:
    """Return whether `DPOTrainer` accepts a row as it is, and would find its prompt and scores."""
    others: list[str] = []
    if "prompt" not in row:
        others += ["instruction", "question", "conversations", "input", "system"]
    if "score_chosen" not in row:
        others += ["chosen_score", "chosen_rating", "chosen-rating", "metadata.score_chosen"]
    texts = [row[name] for name in ("prompt", "chosen", "rejected") if name in row]
    is_plain = (
        any(all(isinstance(text, form) for text in texts) for form in (str, list))
        and not _is_response_list(row.get("chosen"))
        and all(names.at(row, name) is None for name in others)
    )
    return {"chosen", "rejected"} <= row.keys() and is_plain


def split_prompt(record: Row, chosen: Text, rejected: Text, may_repeat_prompt: bool = True) -> tuple[Text, Text, Text]:
    """Return the prompt and the two responses, moving any conversation that they repeat into the prompt.

    Without `may_repeat_prompt`, a common prefix of two plain texts is taken as chance, unless they are transcripts.
    """
    if isinstance(chosen, list) and isinstance(rejected, list):
        cut = _common_length(chosen[:-1], rejected[:-1])
        return prompt_of(record, chosen[:cut]), chosen[cut:], rejected[cut:]
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        whole = chosen if isinstance(chosen, list) else rejected
        cut = after_last_question(whole)
        chosen, rejected = (text[cut:] if text is whole else text for text in (chosen, rejected))
        return prompt_of(record, [*whole][:cut]), chosen, rejected
    prompt = prompt_of(record)
    if prompt or has_prompt(record):
        return prompt, chosen, rejected
    shared = chosen[: _common_length(chosen, rejected)]
    if _TRANSCRIPT_TURN in shared:
        cut = shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)
    elif may_repeat_prompt and not names.column(record, names.PROMPT):
        cut = _end_of_whole_words(shared, chosen[len(shared) :][:1] + rejected[len(shared) :][:1])
    else:
        cut = 0
    return in_context(chosen[:cut], record), chosen[cut:], rejected[cut:]


def score_of(record: Row, side: str) -> float | None:
    """Return the score of the `"chosen"` or `"rejected"` side, from the record or its `metadata`."""
    for holder in (record, record.get("metadata")):
        if isinstance(holder, Mapping) and (key := names.first_filled(holder, _SCORE_COLUMNS[side])):
            return as_score(holder[key], f"score_{side}")
    return None


class OpenAI:
    """Reads OpenAI's preference files: `input.messages`, `preferred_output` and `non_preferred_output`."""

    parses_cells = True

    def matches(self, record: Row) -> bool:
        has_outputs = all(names.column(record, (name,)) for name in ("preferred_output", "non_preferred_output"))
        return has_outputs and isinstance(record.get("input"), Mapping)

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            parts = {
                path: names.at(record, path) for path in ("input.messages", "preferred_output", "non_preferred_output")
            }
            if not all(parts.values()):
                context.drop("pairs without a prompt or both responses")
                continue
            prompt, chosen, rejected = (as_text(value, path) for path, value in parts.items())
            yield Pair(prompt, chosen, rejected, record={**record, "tools": names.at(record, "input.tools") or None})


class SafeRLHF:
    """Reads PKU-SafeRLHF: `response_0`, `response_1`, and the index of the better or the safer response.

    Args:
        prefer: The label that selects the chosen response: `better_response_id` or `safer_response_id`.

    Examples:
        >>> load_preferences("PKU-Alignment/PKU-SafeRLHF", reader={"name": "safe_rlhf", "prefer": "safer"})
    """

    parses_cells = True

    @checked
    def __init__(self, prefer: Literal["better", "safer"] = "better") -> None:
        self._column = f"{prefer}_response_id"

    def matches(self, record: Row) -> bool:
        return all(names.column(record, (name,)) for name in ("response_0", "response_1", self._column))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            winner = as_score(names.at(record, self._column), self._column)
            texts = [names.at(record, f"response_{n}") for n in (0, 1)]
            if winner is None or None in texts:
                context.drop("pairs without a label or both responses")
            elif winner not in (0, 1):
                raise CurriError(f"{self._column} must be 0 or 1, not {winner:g}.")
            else:
                chosen, rejected = (as_text(text, "a response") for text in (texts[::-1] if winner else texts))
                yield Pair(prompt_of(record), chosen, rejected, record=record)


def _end_of_whole_words(shared: str, next_characters: str) -> int:
    """Return where the prompt ends in the common prefix of two responses. It never ends inside a word."""
    if gap := re.match(r"\S*\s+", shared[::-1]):
        return len(shared) - gap.end()  # Cut before the whitespace, since a token includes its leading space.
    end = len(shared)
    if any(map(_is_in_word, next_characters)):
        while end and _is_in_word(shared[end - 1]):
            end -= 1
    return end if any(map(str.isalnum, shared[:end])) else 0


def _is_in_word(character: str) -> bool:
    """Return whether a character is a digit or a letter with case.

    Scripts without case, such as Chinese and Thai, may have no spaces, so their words can end at any character.
    """
    return character.islower() or character.isupper() or character.isdigit()


def _is_response_list(value: Any) -> bool:
    """Return whether `value` is a list of responses, rather than the messages of one response."""
    return isinstance(value, list) and all(isinstance(item, str | list) for item in value)


def _ranked(record: Row, chosen: Any, rejected: Any) -> list[tuple[Text, float]]:
    """Return the responses of both sides with their scores.

    The label takes precedence, so the chosen responses are given the highest of the scores. Unless both sides have
    scores, the chosen responses get 1 and the rejected ones get 0.
    """
    sides = {"chosen": chosen, "rejected": rejected}
    texts = [
        [as_text(t, side) for t in (value if _is_response_list(value) else [value])] for side, value in sides.items()
    ]
    given = [_side_scores(record, side, len(values)) for side, values in zip(sides, texts, strict=True)]
    if not all(given):
        given = [[1.0] * len(texts[0]), [0.0] * len(texts[1])]
    keys = [(side, -score) for side, values in enumerate(given) for score in values]
    best_first = sorted(range(len(keys)), key=keys.__getitem__)
    scores = dict(zip(best_first, sorted(given[0] + given[1], reverse=True), strict=True))
    return [(text, scores[index]) for index, text in enumerate(texts[0] + texts[1])]


def _side_scores(record: Row, side: str, count: int) -> list[float]:
    """Return a score for each of the `count` responses on one side, or an empty list if it has no scores."""
    given = record.get(names.first_filled(record, (*_SCORE_COLUMNS[side], f"{side}_scores", f"scores_{side}")))
    listed = given if isinstance(given, list) else [given] * count
    scores = [score for each in listed if (score := as_score(each, f"score_{side}")) is not None]
    if len(scores) not in (0, count):
        raise CurriError(f"score_{side} must hold one number for each of the {count} {side} responses.")
    return scores


def _responses(record: Row) -> tuple[Any, Any]:
    """Return a record's chosen and rejected values, each None if it is missing."""
    if (key := names.column(record, names.REJECTED)) is None:
        return _output_pair(record) or (None, None)
    rejected = record[key]
    if key := names.column(record, (*names.CHOSEN, *names.RESPONSE)):
        return record[key], rejected
    # In ms-swift's layout the conversation ends in the chosen response.
    chosen = as_turns(names.cell(record, names.CONVERSATION))
    if not chosen:
        return None, None
    cut = after_last_question(chosen)
    if cut == len(chosen):
        return None, None
    if rejected is None:
        return chosen, None
    text = as_text(rejected, "rejected")
    if after_last_question(text):
        return chosen, rejected
    return chosen, [*chosen[:cut], *as_messages(text, "assistant")]


def _output_pair(record: Row) -> tuple[Any, Any] | None:
    """Return the pair in LLaMA-Factory's older layout, where `output` is `[chosen, rejected]`, or None."""
    if names.column(record, (*names.SCORE, *names.SCORES, *names.RANKS, *names.WINNER)):
        return None
    output = literals.parse(record.get("output")) or record.get("output")
    is_pair = isinstance(output, list) and len(output) == 2 and all(isinstance(text, str) for text in output)
    return (output[0], output[1]) if is_pair and output and "instruction" in record else None


def _common_length(first: Text, second: Text) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
