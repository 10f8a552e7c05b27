r"""Finds the answer that a response gives.

A judge first lists the *mentions* in a response: its numbers, say. The text between them then decides which one is the
answer: the one in `\boxed{}`, else the one after a phrase such as "the answer is", else the one in the last sentence.
The reference answer plays no part in this, so a response gains nothing by mentioning many values.
"""

import bisect
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from curri_plugins.base.text import Text, answer_in_reply, plain_text

# The number of characters at the end of a response that are searched. It bounds the time that a judge takes.
MAX_CHARACTERS = 10_000
# Two mentions that are further apart than this many characters are unrelated.
_MAX_GAP = 80

# Matches a phrase that announces the answer.
MARKER = re.compile(
    r"####|^A:|\b(?:answer|ans|(?:correct|right|best) (?:option|choice))\b"
    r"(?P<verb>(?: (?:to|for) [^\n]{1,80}?)? (?:is|was|\w+ be)\b)?",
    re.IGNORECASE | re.MULTILINE,
)
# Matches a word that introduces another candidate for the answer.
HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|(?:could|might|may) (?:also )?be)\b", re.IGNORECASE)

_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL)
_BOLD = re.compile(r"(?<!\d)\*\*|\*\*(?!\d)")
_BOX_PART = re.compile(r"\\(?:boxed|fbox) ?\{|\\boxed (?P<bare>[^\s${}]+)|\\.|[{}]")
_MARKUP = re.compile(r"\\(?:boxed|fbox|text\w*|math\w+|q?quad)|\\[ ,;!()\[\]$%]|[{}$€£%°\"'`_]")
# The text between a marker and its answer.
_LEAD_IN = re.compile(
    r"[\s:=*(\[–-]*+(?:(?:option|choice|letter|about|approximately|exactly|[a-z] ?=)[\s:(]*+)?", re.IGNORECASE
)
# The text between the items of a list, the ends of a range, or the terms of a calculation that was not carried out.
_SEPARATOR = re.compile(r"\s*+[,;]?\s*+(?:and|to|x|\\times|\\cdot|[-–+*×÷^/&|•])?\s*+")
# The text between two alternatives, as in "3 apples, or maybe it is 4".
_ALTERNATIVE = re.compile(
    rf"(?:\W*+\w++){{0,3}}?\W*+{HEDGE.pattern}"
    rf"(?:\W*+(?:{HEDGE.pattern}|(?:even|else|it|is|the|answer|option|choice|about|[a-z])\b))*+\W*+",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"[.!?]\s|\n")
_CLAUSE_END = re.compile(r"[.!?,;]\s|[\n(]|\b(?:because|since)\b")


class Mention(NamedTuple):
    """A value that a text mentions, with its position in the text."""

    value: Any
    start: int
    end: int


def final_text(completion: Text) -> str:
    """Return the part of a completion that gives its answer: what follows the reasoning, or is in `<answer>` tags."""
    text = plain_text(completion if isinstance(completion, str) else completion[-1:])
    text = _BOLD.sub("", answer_in_reply(text)[-MAX_CHARACTERS:])
    tagged = dict.fromkeys(content.strip() for content in _ANSWER_TAG.findall(text))
    return " or ".join(filter(None, tagged)) or text.strip()


def find_boxes(text: str) -> list[Mention]:
    r"""Return the content of each `\boxed{}` that is closed and not empty."""
    boxes = []
    start = 0
    depth = 0
    for part in _BOX_PART.finditer(text):
        opens_box = part[0].startswith(("\\boxed", "\\fbox")) and part[0].endswith("{")
        if part["bare"] and not depth:
            boxes.append(Mention(part["bare"].rstrip("."), *part.span("bare")))
        elif opens_box and not depth:
            start = part.end()
            depth = 1
        elif depth and (opens_box or part[0] == "{"):
            depth += 1
        elif depth and part[0] == "}":
            depth -= 1
            if not depth:
                boxes.append(Mention(text[start : part.start()].strip(), start, part.start()))
    return [box for box in boxes if box.value]


class Response:
    """A response with its mentions, in the order of the text. The methods refer to mentions by their indices.

    Args:
        text: The result of `final_text`.
        mentions: The values in `text` that could be an answer.
        given: The values that the question mentions. A response repeats them, so they are less likely its answer.
    """

    def __init__(self, text: str, mentions: Sequence[Mention], given: Collection[Any] = ()) -> None:
        self.text = text
        self.mentions = mentions
        self._given = given
        self._starts = [mention.start for mention in mentions]

    def answers(self, unmarked: Iterable[int] | None = None) -> list[Any]:
        """Return the distinct values that the response gives as its answer. More than one means that it hedges.

        If no answer is boxed or announced, the mentions in `unmarked` are taken. They default to the conclusion of the
        last sentence.
        """
        boxes = find_boxes(self.text)
        boxed = [self._inside(box) for box in boxes]
        if not all(boxed):
            return []
        stated = self._announced(after=boxes[-1].end if boxes else 0)
        if not boxes and not stated:
            stated = list(self._conclusion() if unmarked is None else unmarked)
        found = {*stated, *(index for indices in boxed for index in indices)}
        # A box is often the end of a calculation or a list of steps, so only an explicit "or" joins it to those.
        self._add_neighbours(found, step=-1, only_alternatives=bool(boxes))
        self._add_neighbours(found, step=1, only_alternatives=False)
        return list(dict.fromkeys(self.mentions[index].value for index in sorted(found)))

    def last_sentence(self) -> range:
        """Return the mentions in the last sentence that has any, from its last equals sign on."""
        first = len(self.mentions) - 1
        while first > 0 and "=" not in (gap := self._gap_before(first)) and not _SENTENCE_END.search(gap):
            first -= 1
        return range(max(first, 0), len(self.mentions))

    def _conclusion(self) -> Sequence[int]:
        """Return the last mention that the question does not have, or else the result of the last calculation."""
        sentence = self.last_sentence()
        new = [index for index in sentence if self.mentions[index].value not in self._given]
        if new or not sentence:
            return new[-1:]
        return sentence[:1] if "=" in self._gap_before(sentence[0]) else sentence[-1:]

    def _inside(self, box: Mention) -> range:
        """Return the mentions in a box. Of a calculation, only the result counts."""
        is_calculation = "=" in box.value and ", " not in box.value
        start = self.text.rindex("=", box.start, box.end) if is_calculation else box.start
        first = bisect.bisect_right(self.mentions, start, key=lambda mention: mention.end)
        return range(first, bisect.bisect_left(self._starts, box.end))

    def _announced(self, after: int) -> list[int]:
        """Return the mentions that directly follow a marker, except those that only begin a calculation."""
        announced = []
        for marker in MARKER.finditer(self.text, after):
            index = bisect.bisect_left(self._starts, marker.end())
            if index == len(self.mentions) or self._starts[index] - marker.end() > _MAX_GAP:
                continue
            lead_in = _MARKUP.sub("", self.text[marker.end() : self._starts[index]])
            if _LEAD_IN.fullmatch(lead_in) and not self._begins_calculation(index):
                announced.append(index)
        return announced

    def _begins_calculation(self, index: int) -> bool:
        for following in range(index + 1, len(self.mentions)):
            gap = self._gap_before(following)
            if _CLAUSE_END.search(gap) or MARKER.search(gap):
                break
            if "=" in gap or self.mentions[index].value in self._given:
                return True
        return False

    def _add_neighbours(self, found: set[int], step: int, only_alternatives: bool) -> None:
        """Add the mentions that are listed together with those in `found`, in the direction of `step`."""
        for index in sorted(found):
            while 0 <= index + step < len(self.mentions) and index + step not in found:
                if not self._continues_list(max(index, index + step), only_alternatives):
                    break
                index += step
                found.add(index)

    def _continues_list(self, index: int, only_alternatives: bool) -> bool:
        """Return whether a mention and the one before it are items of one list."""
        gap = _MARKUP.sub("", self._gap_before(index))
        if len(gap) > _MAX_GAP:
            return False
        if _ALTERNATIVE.fullmatch(gap):
            return True
        if only_alternatives or not _SEPARATOR.fullmatch(gap):
            return False
        return "\n" not in gap or not any("=" in self._line_of(each) for each in (index - 1, index))

    def _gap_before(self, index: int) -> str:
        return self.text[self.mentions[index - 1].end if index else 0 : self._starts[index]]

    def _line_of(self, index: int) -> str:
        start = self._starts[index]
        end = self.text.find("\n", start)
        return self.text[self.text.rfind("\n", 0, start) + 1 : None if end < 0 else end]
