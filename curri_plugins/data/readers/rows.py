"""One response a row, as in a spreadsheet or HelpSteer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from curri_plugins.base import limits
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row, Text
from curri_plugins.data import names
from curri_plugins.data.messages import after_last_question, as_text, as_turns
from curri_plugins.data.prompt_parts import prompt_of, tools_of
from curri_plugins.data.readers.scored import advice_on_lists
from curri_plugins.data.scores import is_true_or_false, score_of
from curri_plugins.data.spool import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext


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
                limits.check_response_count(len(group))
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
