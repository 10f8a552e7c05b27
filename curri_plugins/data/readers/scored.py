"""A prompt with a list of scored responses, raw UltraFeedback among them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from curri_plugins.data.fields import as_score, as_text, first_column, first_of, normal
from curri_plugins.errors import CurriError
from curri_plugins.plugins.protocols import Ranking, ReadingContext, Row, Text

PROMPT = ("prompt", "instruction", "question", "conversations", "input")
_LIST = ("responses", "completions", "answers")
_TEXT = ("response", "text", "answer", "completion", "content")
SCORE = ("score", "fine-grained_score", "overall_score", "reward", "rating", "helpfulness")
_BESIDE = {"scores": "score", "rewards": "score", "ratings": "score", "ranks": "rank"}


class ScoredResponses:
    """`responses`: objects with a text and a `score` or `rank`, or texts with a list `scores` or `ranks` beside."""

    def matches(self, record: Row) -> bool:
        return isinstance(first_of(record, _LIST), list) and any(key in record for key in PROMPT)

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        for record in records:
            responses = []
            for item in _items(record):
                text, score = first_column(item, _TEXT), score_of(item)
                if text is None or score is None:
                    context.drop("responses without a text or a score")
                else:
                    responses.append((as_text(text, "a response"), score))
            yield Ranking(prompt_of(record), responses, record)


def prompt_of(record: Row) -> Text:
    """Empty if there is none. A `system` column, even a blank one, makes it a chat."""
    value = first_column(record, PROMPT)
    prompt = "" if value is None or value == [] else as_text(value, "prompt")
    # Alpaca's layout has the task in two parts.
    if isinstance(prompt, str) and prompt == record.get("instruction") and isinstance(record.get("input"), str):
        prompt = f"{prompt}\n\n{record['input']}" if record["input"] else prompt
    if not prompt or "system" not in record:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_own = messages[0]["role"] == "system" or not record["system"]
    return messages if has_own else [{"role": "system", "content": as_text(record["system"], "system")}, *messages]


def score_of(response: Row) -> float | None:
    """A rank becomes a score by its sign: the lowest rank is the best."""
    if "score" in response or "rank" not in response:
        return as_score(first_column(response, SCORE), "a score")
    rank = as_score(response["rank"], "a rank")
    return None if rank is None else 0.0 - rank


def _items(record: Row) -> list[dict[str, Any]]:
    listed = first_of(record, _LIST) or []
    if not isinstance(listed, list):
        raise CurriError(f"the responses must be a list, not {listed!r:.80}.")
    items = [
        {normal(key): value for key, value in item.items()} if isinstance(item, Mapping) else {"response": item}
        for item in listed
    ]
    for column, key in _BESIDE.items():
        if (values := record.get(column)) is not None:
            if not isinstance(values, list) or len(values) != len(items):
                raise CurriError(f"{column} must hold one number for each of the {len(items)} responses.")
            return [{**item, key: value} for item, value in zip(items, values, strict=True)]
    return items
