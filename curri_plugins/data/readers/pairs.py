"""Readers for one pair a row: TRL's formats in their many spellings, OpenAI's files, and PKU-SafeRLHF."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.scores import as_score
from curri_plugins.base.text import Row, Text
from curri_plugins.data import messages, names
from curri_plugins.data.messages import after_last_question, as_text, as_turns
from curri_plugins.data.prompt_parts import has_prompt, in_context, prompt_of
from curri_plugins.data.readers.scored import ranking
from curri_plugins.plugins.protocols import Pair, Ranking, ReadingContext

_SCORES = {
    side: tuple(name for noun in ("score", "rating", "reward") for name in (f"{noun}_{side}", f"{side}_{noun}"))
    for side in ("chosen", "rejected")
}
_TRANSCRIPT_TURN = "\n\nAssistant:"


class Pairs:
    """`chosen` and `rejected`, with `prompt` or repeating it, and perhaps their scores. Each may list several."""

    parses_cells = True

    def matches(self, record: Row) -> bool:
        if names.column(record, names.REJECTED):
            if isinstance(record.get("input"), Mapping) and names.column(record, ("preferred_output",)):
                return False  # OpenAI's, which has a reader of its own.
            return bool(names.column(record, (*names.CHOSEN, *names.RESPONSE, *names.CONVERSATION)))
        return _output_pair(record) is not None

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair | Ranking]:
        for record in records:
            chosen, rejected = _responses(record)
            if chosen is None or rejected is None:
                context.drop("pairs without both responses")
                continue
            if _are_several(chosen) or _are_several(rejected):
                yield ranking(record, _ranked(record, chosen, rejected))
                continue
            texts = split_prompt(record, as_text(chosen, "chosen"), as_text(rejected, "rejected"))
            yield Pair(*texts, score_of(record, "chosen"), score_of(record, "rejected"), record)


def is_in_trls_format(row: Row) -> bool:
    """Whether `DPOTrainer` takes it as it is, and would find the prompt and the scores."""
    others: tuple[str, ...] = () if "prompt" in row else ("instruction", "question", "conversations", "input", "system")
    others += (
        () if "score_chosen" in row else ("chosen_score", "chosen_rating", "chosen-rating", "metadata.score_chosen")
    )
    texts = [row[name] for name in ("prompt", "chosen", "rejected") if name in row]
    is_plain = (
        any(all(isinstance(text, form) for text in texts) for form in (str, list))
        and not _are_several(row.get("chosen"))
        and all(names.at(row, name) is None for name in others)
    )
    return {"chosen", "rejected"} <= row.keys() and is_plain


def split_prompt(record: Row, chosen: Text, rejected: Text, may_repeat_prompt: bool = True) -> tuple[Text, Text, Text]:
    """Returns the prompt and the two responses. What these repeat of the conversation is moved into the prompt.

    Without `may_repeat_prompt`, two plain texts begin with the same words only by chance, except in transcripts.
    """
    if isinstance(chosen, list) and isinstance(rejected, list):
        cut = _common_length(chosen[:-1], rejected[:-1])
        return prompt_of(record, chosen[:cut]), chosen[cut:], rejected[cut:]
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        whole = chosen if isinstance(chosen, list) else rejected
        cut = after_last_question(whole)
        chosen, rejected = (text[cut:] if text is whole else text for text in (chosen, rejected))
        return prompt_of(record, [*whole][:cut]), chosen, rejected
    if (prompt := prompt_of(record)) or has_prompt(record):
        return prompt, chosen, rejected
    shared = chosen[: _common_length(chosen, rejected)]
    if _TRANSCRIPT_TURN in shared:
        cut = shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)
    elif may_repeat_prompt and not names.column(record, names.PROMPT):
        cut = _end_of_whole_words(shared, chosen[len(shared) :][:1] + rejected[len(shared) :][:1])
    else:
        cut = 0
    return in_context(chosen[:cut], record), chosen[cut:], rejected[cut:]


def _end_of_whole_words(shared: str, next_characters: str) -> int:
    """Returns where the prompt ends in the text that two responses share. That is never inside a word."""
    if gap := re.match(r"\S*\s+", shared[::-1]):
        return len(shared) - gap.end()  # Before the gap, since a token takes in the space before it.
    end = len(shared)
    if any(map(_is_in_word, next_characters)):
        while end and _is_in_word(shared[end - 1]):
            end -= 1
    return end if any(map(str.isalnum, shared[:end])) else 0


def _is_in_word(character: str) -> bool:
    """Scripts without case, such as Chinese and Thai, may have no spaces, so a word may end at any character."""
    return character.islower() or character.isupper() or character.isdigit()


def _are_several(value: Any) -> bool:
    """A list of responses, rather than of one response's messages."""
    return isinstance(value, list) and all(isinstance(item, str | list) for item in value)


def _ranked(record: Row, chosen: Any, rejected: Any) -> list[tuple[Text, float]]:
    """The label wins: the chosen responses get the highest scores. Unless both sides have scores, those are 1 and 0."""
    sides = {"chosen": chosen, "rejected": rejected}
    texts = [[as_text(t, side) for t in (value if _are_several(value) else [value])] for side, value in sides.items()]
    given = [_scores(record, side, len(some)) for side, some in zip(sides, texts, strict=True)]
    if not all(given):
        given = [[1.0] * len(texts[0]), [0.0] * len(texts[1])]
    keys = [(side, -score) for side, some in enumerate(given) for score in some]
    best_first = sorted(range(len(keys)), key=keys.__getitem__)
    scores = dict(zip(best_first, sorted(given[0] + given[1], reverse=True), strict=True))
    return [(text, scores[index]) for index, text in enumerate(texts[0] + texts[1])]


def _scores(record: Row, side: str, count: int) -> list[float]:
    given = record.get(names.first_filled(record, (*_SCORES[side], f"{side}_scores", f"scores_{side}")))
    listed = given if isinstance(given, list) else [given] * count
    scores = [score for each in listed if (score := as_score(each, f"score_{side}")) is not None]
    if len(scores) not in (0, count):
        raise CurriError(f"score_{side} must hold one number for each of the {count} {side} responses.")
    return scores


def _responses(record: Row) -> tuple[Any, Any]:
    if (key := names.column(record, names.REJECTED)) is None:
        return _output_pair(record) or (None, None)
    rejected = record[key]
    if key := names.column(record, (*names.CHOSEN, *names.RESPONSE)):
        return record[key], rejected
    # In ms-swift's layout the conversation ends in the chosen response.
    chosen = as_turns(names.cell(record, names.CONVERSATION))
    if not chosen or (cut := after_last_question(chosen)) == len(chosen):
        return None, None
    if rejected is None or after_last_question(texts := as_text(rejected, "rejected")):
        return chosen, rejected
    return chosen, [*chosen[:cut], *([{"role": "assistant", "content": texts}] if isinstance(texts, str) else texts)]


def _output_pair(record: Row) -> tuple[Any, Any] | None:
    """LLaMA-Factory's older layout has the chosen and the rejected response as a list in `output`."""
    if names.column(record, (*names.SCORE, *names.SCORES, *names.RANKS, *names.WINNER)):
        return None
    output = messages.parse(record.get("output")) or record.get("output")
    is_pair = isinstance(output, list) and len(output) == 2 and all(isinstance(text, str) for text in output)
    return (output[0], output[1]) if is_pair and output and "instruction" in record else None


def score_of(record: Row, side: str) -> float | None:
    for holder in (record, record.get("metadata")):
        if isinstance(holder, Mapping) and (key := names.first_filled(holder, _SCORES[side])):
            return as_score(holder[key], f"score_{side}")
    return None


def _common_length(first: Text, second: Text) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class OpenAI:
    """`input.messages`, `preferred_output` and `non_preferred_output`."""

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
    """`response_0`, `response_1`, and the number of the one that is `better`, or `safer`."""

    parses_cells = True

    @checked
    def __init__(self, prefer: Literal["better", "safer"] = "better") -> None:
        self._column = f"{prefer}_response_id"

    def matches(self, record: Row) -> bool:
        return all(names.column(record, (name,)) for name in ("response_0", "response_1", self._column))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            winner, texts = (
                as_score(names.at(record, self._column), self._column),
                [names.at(record, f"response_{n}") for n in (0, 1)],
            )
            if winner is None or None in texts:
                context.drop("pairs without a label or both responses")
            elif winner not in (0, 1):
                raise CurriError(f"{self._column} must be 0 or 1, not {winner:g}.")
            else:
                chosen, rejected = (as_text(text, "a response") for text in (texts[::-1] if winner else texts))
                yield Pair(prompt_of(record), chosen, rejected, record=record)
