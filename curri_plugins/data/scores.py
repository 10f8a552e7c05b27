"""Finding the scores in a record."""

from typing import Any

from curri_plugins.base.scores import as_score
from curri_plugins.base.text import DIFFICULTY_COLUMNS, Row
from curri_plugins.data import names

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def score_of(response: Row) -> float | None:
    """A rank becomes a score by its sign: the lowest rank is the best. True is 1, and false is 0."""
    if "rank" in response and "score" not in response:
        rank = as_score(response["rank"], "a rank")
        return None if rank is None else 0.0 - rank
    if key := names.column(response, names.SCORE) or names.column(response, names.IS_GOOD):
        return _TRUTH[word] if (word := names.normal(response[key])) in _TRUTH else as_score(response[key], "a score")
    return None


def is_true_or_false(value: Any) -> bool:
    return names.normal(value).removesuffix(".0") in (*_TRUTH, "0", "1")


def difficulty_of(record: Row) -> dict[str, float | None]:
    keys = {name: names.column(record, (name,)) for name in DIFFICULTY_COLUMNS}
    return {name: as_score(record[key], name) for name, key in keys.items() if key}
