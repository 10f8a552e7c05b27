"""Chooses the built-in judge that fits a dataset's answers, and recognises those judges in a `judge=` argument."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.judges.answers.choice import USUAL_LETTERS, MultipleChoiceJudge
from curri_plugins.judges.answers.exact import ExactMatchJudge
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.numeric import NumericJudge, parse_number
from curri_plugins.judges.answers.references import reference_texts
from curri_plugins.judges.answers.symbolic import MathJudge
from curri_plugins.plugins.resolve import resolve

ANSWER_JUDGES = tuple(judge.name for judge in (ExactMatchJudge, NumericJudge, MultipleChoiceJudge, MathJudge))

# A judge is chosen if it fits at least this share of the answers. The others are then reported as unparsable.
_MIN_SHARE = 0.75
# `math` replaces `numeric` if more than this share of the answers are formulas. Fewer are probably typing errors.
_MIN_SHARE_OF_FORMULAS = 0.02
# An answer with more words than this is free text, which a response will not match exactly.
_MAX_WORDS = 10

_LETTER = re.compile(rf"\(?[{USUAL_LETTERS}][).]?")
_FORMULA = re.compile(r"\\[A-Za-z]|[\^√π=]|\d[a-z]\b|\w ?[+*] ?\w|^[\[(] ?-?\d.*,.*[\])]$")
_WORD = re.compile(r"(?<!\\)\b[^\W\d]{2,}")
# Matches digits whose leading zeros matter, such as a postal code. AIME pads its numbers to three digits.
_CODE = re.compile(r"0\d{3,}")


def choose_judge(answers: Iterable[Any]) -> str:
    """Return the name of the judge that fits these answer cells, or raise an error if none does."""
    kinds = Counter[str]()
    free_text = ""
    for texts in filter(None, map(reference_texts, answers)):
        kind = _kind_of(texts[0])
        kinds[kind] += 1
        if kind == "free text":
            free_text = free_text or texts[0]
    count = kinds.total()
    if not count:
        raise CurriError("The answer column has no usable answer. Fill it in, or name another with columns=.")
    if kinds["letter"] >= _MIN_SHARE * count:
        return MultipleChoiceJudge.name
    if kinds["number"] + kinds["formula"] >= _MIN_SHARE * count and not kinds["code"]:
        return MathJudge.name if kinds["formula"] > _MIN_SHARE_OF_FORMULAS * count else NumericJudge.name
    if kinds["free text"] > (1 - _MIN_SHARE) * count:
        raise CurriError(
            f"No built-in judge fits the answers, since many are free text, such as {free_text!r:.80}. If another "
            "column has short answers, name it with --columns '{answer: NAME}'. Otherwise pass a --judge: a reward "
            "model to train with, or exact_match if a response must match word for word."
        )
    return ExactMatchJudge.name


def as_answer_judge(judge: Any) -> AnswerJudge | None:
    """Return the built-in answer judge that a `judge=` argument names, or None if it is any other judge."""
    if isinstance(judge, AnswerJudge):
        return judge
    name = judge.get("name") if isinstance(judge, Mapping) else judge
    return resolve("judge", judge).instance if isinstance(name, str) and name in ANSWER_JUDGES else None


def checks_answers(judge: Any) -> bool:
    """Return whether a `judge=` argument is a built-in answer judge, or a sum of judges that includes one."""
    parts = judge.get("judges") if isinstance(judge, Mapping) else judge
    return any(map(checks_answers, parts)) if isinstance(parts, list | tuple) else as_answer_judge(judge) is not None


def _kind_of(answer: str) -> str:
    if _LETTER.fullmatch(answer):
        return "letter"
    if _CODE.fullmatch(answer):
        return "code"
    if parse_number(answer) is not None:
        return "number"
    if len(_WORD.findall(answer)) > _MAX_WORDS:
        return "free text"
    return "formula" if _FORMULA.search(answer) else "text"
