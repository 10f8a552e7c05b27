"""One response a row, as in a spreadsheet or HelpSteer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from curri_plugins.base import limits
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Row
from curri_plugins.data import names
from curri_plugins.data.messages import as_text
from curri_plugins.data.prompt_parts import prompt_of, tools_of
from curri_plugins.data.scores import is_true_or_false, score_of
from curri_plugins.data.spool import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext


class ResponseRows:
    """`prompt`, `response`, and `score`, `rank` or a true-or-false `label`. A prompt's rows may be anywhere."""

    parses_cells = True

    def matches(self, record: Row) -> bool:
        is_judged = names.column(record, (*names.SCORE, "rank")) or is_true_or_false(names.cell(record, names.IS_GOOD))
        return bool(is_judged and names.column(record, names.ANY_PROMPT) and names.column(record, names.RESPONSE))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        offsets: defaultdict[str, list[int]] = defaultdict(list)
        with spooling() as spool:
            for record in records:
                prompt, text, score = prompt_of(record), names.cell(record, names.RESPONSE), score_of(record)
                if not prompt or text is None or score is None:
                    context.drop(
                        f"rows without a {'prompt' if not prompt else 'response' if text is None else 'score'}"
                    )
                    continue
                group = offsets[digest(prompt, tools_of(record))]
                shared = [] if group else [prompt, dict(record)]
                group.append(spool.add([as_text(text, "response"), score, context.place(), *shared]))
                limits.check_response_count(len(group))
            for group in offsets.values():
                rows = [spool.get(offset) for offset in group]
                prompt, record = rows[0][3:]
                yield Ranking(prompt, [(text, score) for text, score, *_ in rows], record, [row[2] for row in rows])
