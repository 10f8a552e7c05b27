"""Readers for scored responses: a list for each prompt, or one response a row."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from curri_plugins.base import checks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row, Text
from curri_plugins.data import messages, names
from curri_plugins.data.messages import after_last_question, as_text, as_turns
from curri_plugins.data.names import is_true_or_false, score_of
from curri_plugins.data.prompt_parts import prompt_of, tools_of
from curri_plugins.data.table import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext

_TEXT = ("response", "text", "answer", "completion", "content", "output", "generation", "solution", "messages")


class ScoredResponses:
    """`responses`: objects with a text and a `score` or `rank`, or texts with a list `scores` or `ranks` beside.

    Each object may also be under a key of its own, such as its model's name.
    """

    parses_cells = True

    def matches(self, record: Row) -> bool:
        has_list = isinstance(record.get(names.first_filled(record, names.RESPONSES)), list)
        return (has_list or len(_keyed_responses(record)) > 1) and names.column(record, names.ANY_PROMPT) is not None

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        for record in records:
            responses = []
            for item in listed_responses(record):
                text, score = text_of(item), score_of(item)
                if text is None or score is None:
                    context.drop("responses without a text or a score")
                else:
                    responses.append((text, score))
            yield ranking(record, responses)


def ranking(record: Row, responses: list[tuple[Text, float]]) -> Ranking:
    """Responses that are whole conversations give the turns that they share to the prompt."""
    texts = [text for text, _ in responses]
    shared = 0
    while texts and all(isinstance(t, list) and len(t) > shared + 1 and t[shared] == texts[0][shared] for t in texts):
        shared += 1
    repeated: Any = texts[0][:shared] if shared else ()
    return Ranking(prompt_of(record, repeated), [(text[shared:], score) for text, score in responses], record)


def advice_on_lists(record: Row) -> str | None:
    """Says what to map, if a row has a list of scores and a list of as many responses under a name that is unknown."""
    values = {key: messages.parse(value) or value for key, value in record.items()}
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
    return None if (text := names.cell(item, _TEXT)) is None else as_text(text, "a response")


def _keyed_responses(record: Row) -> list[Row]:
    """The objects that hold a text and a score, in the record itself or in its `responses`."""
    inner = record.get(names.first_filled(record, names.RESPONSES))
    holder = messages.parse(inner) or inner
    values = (messages.parse(value) or value for value in (holder if isinstance(holder, Mapping) else record).values())
    judged = (*names.SCORE, *names.IS_GOOD, "rank")
    return [
        each for each in values if isinstance(each, Mapping) and all(names.column(each, n) for n in (_TEXT, judged))
    ]


def listed_responses(record: Row) -> list[dict[str, Any]]:
    listed = record.get(names.first_filled(record, names.RESPONSES))
    if not isinstance(listed, list):
        listed = _keyed_responses(record) or listed or []
    if not isinstance(listed, list):
        raise CurriError(f"the responses must be a list, not {listed!r:.80}.")
    items = [
        {names.normal(key): value for key, value in item.items()} if isinstance(item, Mapping) else {"response": item}
        for item in listed
    ]
    for field, some in (("score", names.SCORES), ("rank", names.RANKS)):
        key = names.first_filled(record, some)
        if key is not None and (key.endswith("s") or isinstance(record[key], list)):
            if not isinstance(values := record[key], list) or len(values) != len(items):
                raise CurriError(f"{key} must hold one number for each of the {len(items)} responses.")
            return [{**item, field: value} for item, value in zip(items, values, strict=True)]
    return items


class ResponseRows:
    """`prompt`, `response`, and `score`, `rank` or a true-or-false `label`. A prompt's rows may be anywhere.

    A conversation that ends in the response, such as `messages`, may take the place of `prompt` and `response`.
    """

    parses_cells = True

    def matches(self, record: Row) -> bool:
        is_judged = names.column(record, (*names.SCORE, "rank")) or is_true_or_false(names.cell(record, names.IS_GOOD))
        if not is_judged:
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
                if not prompt or text is None or score is None:
                    context.drop(
                        f"rows without a {'prompt' if not prompt else 'response' if text is None else 'score'}"
                    )
                    continue
                group = offsets[digest(prompt, tools_of(record))]
                shared = [] if group else [prompt, dict(record)]
                group.append(spool.add([text, score, context.place(), *shared]))
                checks.check_response_count(len(group))
            for group in offsets.values():
                rows = [spool.get(offset) for offset in group]
                prompt, record = rows[0][3:]
                yield Ranking(prompt, [(text, score) for text, score, *_ in rows], record, [row[2] for row in rows])


def _is_answered(value: Any) -> bool:
    """Whether `value` is a conversation with a turn after the user's last."""
    turns = as_turns(value) or []
    return 0 < after_last_question(turns) < len(turns)


def _prompt_and_response(record: Row) -> tuple[Text, Text | None]:
    """A response that is a whole conversation gives the turns before its last answer to the prompt."""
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
