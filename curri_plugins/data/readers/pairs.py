"""One pair a row: TRL's formats, plain or chat, with or without a prompt; and their many relatives."""

import re
from collections.abc import Iterable, Iterator

from curri_plugins.data.fields import as_score, as_text, first_of
from curri_plugins.data.readers.scored import PROMPT, prompt_of
from curri_plugins.plugins.protocols import Pair, ReadingContext, Row, Text

_SCORE_NAMES = ("score_{}", "{}_score", "{}_rating", "{}-rating", "metadata.score_{}")

_TRANSCRIPT_TURN = "\n\nAssistant:"


class Pairs:
    """`chosen` and `rejected`, with `prompt` or repeating it, and perhaps their scores."""

    def matches(self, record: Row) -> bool:
        return "chosen" in record and "rejected" in record

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Pair]:
        for record in records:
            if record.get("chosen") is None or record.get("rejected") is None:
                context.drop("pairs without both responses")
                continue
            prompt = None if first_of(record, PROMPT) is None else prompt_of(record)
            texts = _split(prompt, as_text(record["chosen"], "chosen"), as_text(record["rejected"], "rejected"))
            score_chosen, score_rejected = (
                as_score(first_of(record, [name.format(side) for name in _SCORE_NAMES]), f"score_{side}")
                for side in ("chosen", "rejected")
            )
            yield Pair(*texts, score_chosen, score_rejected, record)


def is_in_trls_format(row: Row) -> bool:
    """Whether `DPOTrainer` and `score_gap` would find in it all that `Pairs` does."""
    others = {*PROMPT, "system"} if "prompt" not in row else set()
    others |= {name.format("chosen") for name in _SCORE_NAMES[1:]} if "score_chosen" not in row else set()
    forms = {type(row[name]) for name in ("prompt", "chosen", "rejected") if name in row}
    return {"chosen", "rejected"} <= row.keys() and forms in ({str}, {list}) and first_of(row, others) is None


def _split(prompt: Text | None, chosen: Text, rejected: Text) -> tuple[Text, Text, Text]:
    """Move what the two responses repeat of the conversation into the prompt."""
    if isinstance(chosen, str) or isinstance(rejected, str):
        if prompt is not None or not (isinstance(chosen, str) and isinstance(rejected, str)):
            return prompt or "", chosen, rejected
        shared = chosen[: _common_length(chosen, rejected)]
        if _TRANSCRIPT_TURN in shared:
            cut = shared.rindex(_TRANSCRIPT_TURN) + len(_TRANSCRIPT_TURN)
        else:  # Before the last gap between words, since a token takes in the space before it.
            gap = re.match(r"\S*\s+", shared[::-1])
            cut = len(shared) - (gap.end() if gap else 0)
        return chosen[:cut], chosen[cut:], rejected[cut:]
    cut = _common_length(chosen[:-1], rejected[:-1])
    if not cut:
        return prompt or "", chosen, rejected
    shared_turns = chosen[:cut]
    if isinstance(prompt, list) and prompt[-cut:] == shared_turns:
        shared_turns = prompt
    elif isinstance(prompt, list) and shared_turns[: len(prompt)] != prompt:
        shared_turns = prompt + shared_turns
    elif isinstance(prompt, str) and prompt and not any(turn["role"] == "user" for turn in shared_turns):
        shared_turns = [{"role": "user", "content": prompt}, *shared_turns]
    return shared_turns, chosen[cut:], rejected[cut:]


def _common_length(first: Text, second: Text) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
