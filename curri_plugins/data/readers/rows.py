"""One response a row, as in a spreadsheet or HelpSteer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from curri_plugins.data.fields import as_text, first_column
from curri_plugins.data.pairing import check_response_count
from curri_plugins.data.readers.scored import PROMPT, SCORE, prompt_of, score_of
from curri_plugins.data.spool import spooling
from curri_plugins.plugins.protocols import Ranking, ReadingContext, Row
from curri_plugins.seeds import digest

_RESPONSE = ("response", "completion", "answer", "output")


class ResponseRows:
    """`prompt`, `response`, and `score` or `rank`. A prompt's rows need not be next to each other."""

    def matches(self, record: Row) -> bool:
        return all(record.keys() & names for names in (PROMPT, _RESPONSE, (*SCORE, "rank")))

    def __call__(self, records: Iterable[Row], context: ReadingContext) -> Iterator[Ranking]:
        places: defaultdict[str, list[int]] = defaultdict(list)
        with spooling() as spool:
            for record in records:
                prompt, text, score = prompt_of(record), first_column(record, _RESPONSE), score_of(record)
                if not prompt or text is None or score is None:
                    context.drop(
                        f"rows without a {'prompt' if not prompt else 'response' if text is None else 'score'}"
                    )
                    continue
                group = places[digest(prompt)]
                shared = [] if group else [prompt, dict(record)]
                group.append(spool.add([as_text(text, "response"), score, *shared]))
                check_response_count(len(group))
            for group in places.values():
                rows = [spool.get(place) for place in group]
                prompt, record = rows[0][2:]
                yield Ranking(prompt, [(text, score) for text, score, *_ in rows], record)
