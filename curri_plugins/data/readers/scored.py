"""Readers for scored responses: a list of responses for each prompt, or one response in each row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row, Text
from curri_plugins.data import literals, names
from curri_plugins.data.messages import after_last_question, as_text, as_turns
from curri_plugins.data.names import is_true_or_false, score_of
from curri_plugins.data.prompt_parts import prompt_of, tools_of
from curri_plugins.data.table import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext

# The keys under which a response object may have its text.
_TEXT_KEYS = ("response", "text", "answer", "completion", "content", "output", "generation", "solution", "messages")


class ScoredResponses:
    """Reads a list of scored responses from each row.

    `responses` holds either objects with a text and a `score` or `rank`, or texts whose scores are in a parallel list
    `scores` or `ranks`. Each object may also be under its own key, such as the name of its model.
    """

    parses_cells = True

    def matches(self, record: Row) -> bool:
        has_list = isinstance(record.get(names.first_filled(record, names.RESPONSES)), list)
        return (has_list or len(_keyed_responses(record)) > 1) and names.column(record, names.ANY_PROMPT) is not None

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        for record in records:
            responses = []
            for item in listed_responses(record):
                text = text_of(item)
                score = score_of(item)
                if text is None or score is None:
                    context.drop("responses without a text or a score")
                else:
                    responses.append((text, score))
            yield build_ranking(record, responses)


def build_ranking(record: Row, responses: list[tuple[Text, float]]) -> Ranking:
    """Build a `Ranking`. If the responses are whole conversations, their common turns move into the prompt."""
    texts = [text for text, _ in responses]
    shared = 0
    while texts and all(isinstance(t, list) and len(t) > shared + 1 and t[shared] == texts[0][shared] for t in texts):
        shared += 1
    repeated: Any = texts[0][:shared] if shared else ()
    return Ranking(prompt_of(record, repeated), [(text[shared:], score) for text, score in responses], record)


def advice_on_lists(record: Row) -> str | None:
    """Return advice on `columns=` for a row that has a list of scores but no known list of responses, or None."""
    values = {key: literals.parse(value) or value for key, value in record.items()}
    lists = {key: value for key, value in values.items() if isinstance(value, list) and value}
    scores = names.column(lists, (*names.SCORES, *names.RANKS, *names.SCORE, *names.IS_GOOD))
    if scores is None:
        return None
    candidates = [
        key
        for key, items in lists.items()
        if key != scores and len(items) == len(lists[scores]) and isinstance(items[0], str | list | Mapping)
    ]
    is_known = names.column({scores: None}, (*names.SCORES, *names.RANKS))
    mappings = [{"responses": key} | ({} if is_known else {"scores": scores}) for key in candidates]
    options = " or ".join(f"columns={mapping}" for mapping in mappings) or "columns={'responses': ...}"
    return f"The column {scores!r} holds a list. Name the list of responses that it scores: {options}."


def text_of(item: Row) -> Text | None:
    text = names.cell(item, _TEXT_KEYS)
    return None if text is None else as_text(text, "a response")


def listed_responses(record: Row) -> list[dict[str, Any]]:
    """Return a record's responses as objects, each with its score or rank from any parallel list."""
    listed = record.get(names.first_filled(record, names.RESPONSES))
    if not isinstance(listed, list):
        listed = _keyed_responses(record) or listed or []
    if not isinstance(listed, list):
        raise CurriError(f"the responses must be a list, not {listed!r:.80}.")
    items = [
        {names.normal(key): value for key, value in item.items()} if isinstance(item, Mapping) else {"response": item}
        for item in listed
    ]
    for field, column_names in (("score", names.SCORES), ("rank", names.RANKS)):
        key = names.first_filled(record, column_names)
        if key is not None and (key.endswith("s") or isinstance(record[key], list)):
            values = record[key]
            if not isinstance(values, list) or len(values) != len(items):
                raise CurriError(f"{key} must hold one number for each of the {len(items)} responses.")
            return [{**item, field: value} for item, value in zip(items, values, strict=True)]
    return items


class ResponseRows:
    """Reads one response from each row: `prompt`, `response`, and a `score`, a `rank` or a boolean `label`.

    The rows of a prompt may be anywhere in the source. A conversation that ends with the response, such as `messages`,
    may replace `prompt` and `response`.
    """

    parses_cells = True

    def matches(self, record: Row) -> bool:
        has_score = names.column(record, (*names.SCORE, "rank")) or is_true_or_false(names.cell(record, names.IS_GOOD))
        if not has_score:
            return False
        if names.column(record, names.RESPONSE):
            whole = names.cell(record, names.RESPONSE)
            return bool(names.column(record, names.ANY_PROMPT)) or _is_answered(whole)
        return _is_answered(names.cell(record, names.CONVERSATION))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        offsets: defaultdict[str, list[int]] = defaultdict(list)
        with spooling() as spool:
            for record in records:
                if isinstance(names.cell(record, names.SCORE), list) and (advice := advice_on_lists(record)):
                    raise CurriError(f"a response needs one score. {advice}")
                prompt, text = _prompt_and_response(record)
                score = score_of(record)
                if not prompt:
                    context.drop("rows without a prompt")
                    continue
                if text is None or score is None:
                    context.drop("rows without a response" if text is None else "rows without a score")
                    continue
                group = offsets[digest(prompt, tools_of(record))]
                # Only a prompt's first row stores the prompt and the record.
                shared = [] if group else [prompt, dict(record)]
                group.append(spool.add([text, score, context.place(), *shared]))
                limits.check_response_count(len(group))
            for group in offsets.values():
                rows = [spool.get(offset) for offset in group]
                prompt, record = rows[0][3:]
                yield Ranking(prompt, [(text, score) for text, score, *_ in rows], record, [row[2] for row in rows])


def _keyed_responses(record: Row) -> list[Row]:
    """Return the objects that have a text and a score, among the values of the record or of its `responses`."""
    inner = record.get(names.first_filled(record, names.RESPONSES))
    holder = literals.parse(inner) or inner
    values = (literals.parse(value) or value for value in (holder if isinstance(holder, Mapping) else record).values())
    score_keys = (*names.SCORE, *names.IS_GOOD, "rank")
    return [
        each
        for each in values
        if isinstance(each, Mapping) and all(names.column(each, n) for n in (_TEXT_KEYS, score_keys))
    ]


def _is_answered(value: Any) -> bool:
    """Return whether `value` is a conversation with a turn after the user's last one."""
    turns = as_turns(value) or []
    return 0 < after_last_question(turns) < len(turns)


def _prompt_and_response(record: Row) -> tuple[Text, Text | None]:
    """Return a row's prompt and response. A whole conversation is split after the user's last turn."""
    has_column = names.column(record, names.RESPONSE)
    value = names.cell(record, names.RESPONSE) if has_column else as_turns(names.cell(record, names.CONVERSATION))
    if value is None or value == []:
        return prompt_of(record), None
    response = as_text(value, "response")
    if isinstance(response, str) or (has_column and response[0]["role"] == "assistant"):
        return prompt_of(record), response
    key = names.column(record, names.PROMPT)
    if as_turns(record.get(key)) == response:  # `columns=` maps the same conversation to the prompt too.
        record = {**record, key: None}
    cut = after_last_question(response)
    return prompt_of(record, response[:cut]), response[cut:] or None
