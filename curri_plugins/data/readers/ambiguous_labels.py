"""The error for numeric labels that can be read in several ways. It shows what each reading does to a row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from curri_plugins.base.text import plain_text
from curri_plugins.data.messages import as_text, is_messages

# The usual numberings: the labels of the first response, of the second, and of a tie. Each is offered when the file
# has the label that it is listed under, and no label outside the numbering.
_NUMBERINGS = {
    "-1": (("-1", "1", "0"), ("1", "-1", "0"), ("0", "1", "-1"), ("1", "2", "-1")),
    "3": (("1", "2", "3"), ("1", "3", "2")),
    "2": (("1", "2", "0"), ("0", "1", "2")),
    "0": (("1", "2", "0"), ("0", "1", "2"), ("1", "0")),
    "1": (("1", "2"), ("0", "1")),
}
# In characters: enough of a text to recognise it.
_EXCERPT = 60


class LabelledRow(NamedTuple):
    place: str
    prompt: Any
    responses: Sequence[Any]


def remedy(rows: Mapping[str, LabelledRow]) -> str:
    """Says how to pass `values`. `rows` has the first row with each label that was seen."""
    usual = next((numberings for label, numberings in _NUMBERINGS.items() if label in rows), ())
    possible = [numbering for numbering in usual if rows.keys() <= set(numbering)]
    label = "1" if "1" in rows else next(iter(rows))  # The numberings disagree most about 1.
    row = rows[label]
    if not possible or len(row.responses) != 2:
        return (
            "List the labels that mean the first response, the second and, if there is one, a tie: "
            "reader={'name': 'winner', 'values': [FIRST, SECOND, TIE]}."
        )
    first, second = map(_excerpt, row.responses)
    outcomes = (f"{first} beats {second}", f"{second} beats {first}", f"{first} ties with {second}")
    readings = [
        f"If {outcomes[numbering.index(label)]}, pass reader={{'name': 'winner', 'values': [{', '.join(numbering)}]}}."
        for numbering in possible
    ]
    prompt = f" for the prompt {_excerpt(row.prompt)}" if row.prompt else ""
    return (
        "The option values lists the labels of the first response, the second and a tie. To choose them, look at "
        f"{row.place}, which has the label {label}{prompt}. {' '.join(readings)}"
    )


def _excerpt(value: Any) -> str:
    text = plain_text(as_text(value, "a response")[-1:]) if is_messages(value) else str(value)
    return repr(text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}…")
