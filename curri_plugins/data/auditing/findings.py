"""The audit's findings: what each means, how many rows have it, and a few examples."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from curri_plugins.base.text import Text, plain_text
from curri_plugins.plugins.protocols import Example

SERIOUS = "serious"
WORTH_A_LOOK = "worth a look"

# The number of example rows that a finding shows.
_MAX_EXAMPLES = 5
# The number of characters of each text in those examples.
_MAX_CHARACTERS = 300
_PLACE = re.compile(r"(?:(.*), )?(?:line|row|record) (\d+)")


class Advice(NamedTuple):
    """The explanation of a finding, and advice on how to fix it."""

    severity: str
    # What is wrong with each of the finding's rows.
    title: str
    why: str
    fix: str


# The advice for each finding, in the order in which findings are reported.
ADVICE = {
    "leaked": Advice(
        SERIOUS,
        "evaluation prompt that is also trained on",
        "Results on them measure memorisation, and will look better than the model is.",
        "Drop those prompts from the training data with the filter leaked, as --output does, or split by prompt.",
    ),
    "identical_when_truncated": Advice(
        SERIOUS,
        "responses identical within max_length",
        "The trainer sees the same tokens on both sides, so they teach nothing.",
        "Raise max_length, or drop them with the filter identical_when_truncated, as --output does.",
    ),
    "dropped_by_template": Advice(
        SERIOUS,
        "text that the chat template drops from a response",
        "The model is not trained on it, and two responses that differ only there teach nothing.",
        "Use a chat template that keeps it, take it out of the data, or drop the rows with the filter "
        "dropped_by_template.",
    ),
    "foreign_turn": Advice(
        SERIOUS,
        "a turn that is not the model's inside a response",
        "The trainer trains on every token of a response, so the model learns to write the user's or a tool's turns.",
        "Move those turns into the prompt, or drop the rows with the filter foreign_turn.",
    ),
    "contradiction": Advice(
        SERIOUS,
        "labelled both ways",
        "At least one of the labels is wrong, and the two pull the model in opposite directions.",
        "Correct the labels, or drop both sides with the filter contradiction, as --output does.",
    ),
    "empty": Advice(
        SERIOUS,
        "empty response",
        "If it is preferred, the model learns to say nothing. If not, the row teaches little.",
        "Drop them with the filter empty, as --output does.",
    ),
    "duplicate": Advice(
        SERIOUS,
        "copy of an earlier row",
        "Each copy is trained on again, so the model overfits to these rows.",
        "Drop the copies with the filter duplicate, as --output does.",
    ),
    "truncated": Advice(
        SERIOUS,
        "cut at max_length",
        "The label is about the whole response, but the model sees only its start, and no end token.",
        "Raise max_length, or drop them with the filter truncated.",
    ),
    "stock_response": Advice(
        SERIOUS,
        "won by a stock response",
        "The easiest way to win is then to give that response to every prompt.",
        "Drop them with the filter stock_response, or add rows in which it loses.",
    ),
    "cycle": Advice(
        WORTH_A_LOOK,
        "in a cycle of preferences",
        "No model can prefer a to b, b to c and c to a, so at least one of the labels is wrong.",
        "Correct the labels, or drop them with the filter cycle, as --output does.",
    ),
    "against_scores": Advice(
        WORTH_A_LOOK,
        "rejected response with the higher score",
        "Hard labels follow the label and soft labels the scores, and one of the two is wrong.",
        "Check that the columns are the right way round, or drop them with the filter against_scores.",
    ),
    "outlying_score": Advice(
        WORTH_A_LOOK,
        "score far from all others",
        "It may be a typing error, or a code for a missing score. reward_scale='auto' ignores it, but it still decides "
        "its response's rank, and it dominates the regression loss.",
        "Correct the score, or clear it.",
    ),
    "suspect_label": Advice(
        WORTH_A_LOOK,
        "label most likely to be wrong",
        "A model that was trained on the other prompts clearly prefers the rejected response.",
        "Read them. If most are wrong, train with pair_scorer='held_out_margin' and drop_hardest.",
    ),
    "longer_wins": Advice(
        WORTH_A_LOOK,
        "won by the longer response",
        "Length predicts the label, so the model may learn to write longer responses rather than better ones.",
        "Use the filter length_gap or TRL's ld_alpha, and compare lengths after training.",
    ),
    "shorter_wins": Advice(
        WORTH_A_LOOK,
        "won by the shorter response",
        "Length predicts the label, so the model may learn to write shorter responses rather than better ones.",
        "Use the filter length_gap, and compare lengths after training.",
    ),
    "near_duplicate": Advice(
        WORTH_A_LOOK,
        "near copy of an earlier row",
        "They add weight to that row, and little else.",
        "If the differences do not matter, drop them with the filter near_duplicate.",
    ),
    "repeated_response": Advice(
        WORTH_A_LOOK,
        "response listed twice",
        "It then weighs twice as much in its group.",
        "Drop the copies with the filter duplicate, as --output does.",
    ),
    "identical": Advice(
        WORTH_A_LOOK,
        "the same response on both sides",
        "They teach nothing.",
        "load_preferences and --output leave them out. A dataset that goes straight to the trainer keeps them.",
    ),
    "tie": Advice(
        WORTH_A_LOOK,
        "tie",
        "Equal scores state no preference, so a hard label on them is noise.",
        "load_preferences and --output leave them out. A dataset that goes straight to the trainer keeps them.",
    ),
    "unusable": Advice(
        WORTH_A_LOOK,
        "no pair to train on",
        "They lack a prompt, a label, a score or a second response.",
        "load_preferences and --output leave them out. Fill in what is missing to use them.",
    ),
}


@dataclass
class Finding:
    """The number of rows that have one problem, and a few examples of them."""

    # The number of rows of the source.
    count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    _latest: Iterable[str] = ()

    def add(self, example: Example, indices: Iterable[int] | None = None, note: str | None = None) -> None:
        """Count the rows that hold the responses at `indices`, by default all of the example's rows."""
        indices = sorted(range(len(example.places)) if indices is None else indices)
        for place in self._count(example.places[index] for index in indices):
            # A pair is shown whole, whichever side is at fault.
            shown = (0, 1) if example.is_pair else [index for index in indices if example.places[index] == place][:4]
            scores = example.scores
            responses = [
                {"text": _excerpt(example.responses[index]), "score": scores[index] if scores else None}
                for index in shown
            ]
            self._show(place, example.prompt, note, responses=responses, is_pair=example.is_pair)

    def add_rows(self, places: Iterable[str], prompt: Text = "", note: str | None = None) -> None:
        """Count rows for which there are no responses to show."""
        for place in self._count(places):
            self._show(place, prompt, note, responses=[], is_pair=False)

    def _count(self, places: Iterable[str]) -> list[str]:
        """Count the new rows among `places`, and return those to show as examples.

        One row may give several examples, but they are consecutive, so only the latest rows are remembered.
        """
        distinct = dict.fromkeys(places)
        new = [place for place in distinct if place not in self._latest]
        self.count = self.count + len(new)
        self._latest = distinct or self._latest
        return new[: min(2, _MAX_EXAMPLES - len(self.examples))]

    def _show(self, place: str, prompt: Text, note: str | None, **more: Any) -> None:
        question = prompt if isinstance(prompt, str) else prompt[-1:]
        self.examples.append({**locate(place), "prompt": _excerpt(question), **more, "note": note})


def locate(place: str | None) -> dict[str, Any]:
    """Return a location together with the file and the line number that it names, if any."""
    found = _PLACE.match(place or "")
    if not found:
        return {"place": place, "file": None, "line": None}
    return {"place": place, "file": found[1], "line": int(found[2])}


def describe(findings: dict[str, Finding], advice: Mapping[str, Advice] = ADVICE) -> dict[str, dict[str, Any]]:
    """Return the findings with their advice: the most serious first, and those with no rows last."""
    order = list(advice)

    def rank(name: str) -> tuple[bool, int]:
        return not findings[name].count, order.index(name)

    described = {}
    for name in sorted(findings, key=rank):
        finding = findings[name]
        described[name] = {"count": finding.count, **advice[name]._asdict(), "examples": finding.examples}
    return described


def serious(findings: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the described findings that are serious and have at least one row."""
    return {name: found for name, found in findings.items() if found["count"] and found["severity"] == SERIOUS}


def _excerpt(text: Text) -> str:
    plain = plain_text(text)
    return plain if len(plain) <= _MAX_CHARACTERS else f"{plain[:_MAX_CHARACTERS]} …"
