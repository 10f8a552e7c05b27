"""The judge `math`. It finds the answer in a response, and leaves parsing and comparing to math-verify."""

import atexit
import functools
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from curri_plugins.base.checks import Moderate, checked
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.base.text import Row
from curri_plugins.judges.answers import math_process
from curri_plugins.judges.answers.judge import AnswerJudge
from curri_plugins.judges.answers.numeric import find_numbers
from curri_plugins.judges.answers.responses import Mention, Response, find_boxes

# A response is wrong if its answer has more characters or more parts than this. Parsing time grows quickly with both.
_MAX_ANSWER_LENGTH = 400
_MAX_PARTS = 8
# A reference with more words than this is a worked solution whose answer is not marked.
_MAX_WORDS = 2
# The number of results of math-verify that are remembered.
_CACHE_SIZE = 2**16

_FORMULA = re.compile(
    r"""
    \$\$ (?P<display> [^$]{1,400}+ ) \$\$
    | \\\[ (?P<brackets> (?: (?!\\[\[\]]) [\s\S] ){1,400}+ ) \\\]
    | \\\( (?P<parentheses> (?: (?!\\[()]) . ){1,400}+ ) \\\)
    | (?<![\\\d]) \$ (?P<inline> (?: \\\$ | [^$\n] ){1,400}+ ) (?<![=+*-][ ]) \$ (?!\d)      # Not two prices.
    | (?: ^(?!\d+\.[ ]) | (?<=is[ ]) | (?<=:[ ]) | (?<=\#[ ]) )     # A formula without delimiters must stand alone.
      (?! [\d.]++[ ]\(\d )                                          # Not a number with its calculation in brackets.
      (?P<bare> (?: \\[A-Za-z]++ | sqrt | pi | [A-Za-z](?![A-Za-z]) | \.(?=\d) | [-\d ()\[\]{}+*/^=<>,|_π] ){1,400}+ )
      (?= [.!]?$ | \.[ ] )
    """,
    re.VERBOSE | re.MULTILINE,
)
_DELIMITER = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]")
_LATEX_TEXT = re.compile(r"\\(?:text\w*|mathrm|mbox) ?\{[^{}]*\}")
_WORD = re.compile(r"(?<!\S)[A-Za-z]{2,}[,.:]?(?!\S)")
# Matches another answer in words, which math-verify may drop as a unit.
_ANSWER_IN_WORDS = re.compile(r"\bor\b|\\(?:text\w*|mathrm|mbox) ?\{[^{}]*[ ,]\d")
# Matches a reference that has several parts itself, such as the roots of an equation.
_HAS_PARTS = re.compile(r",|\bor\b|\\pm|\\cup|\\text")


class MathJudge(AnswerJudge):
    r"""Checks with math-verify that a response's answer equals the reference answer. Its plugin name is `math`.

    The answer is found as in `NumericJudge`, and may be any expression, equation, set, interval or matrix. A response
    with several different answers is wrong, unless together they are the reference answer, as the roots of an equation
    are. math-verify runs in a separate process, so the judge can be called from any thread.

    Args:
        column: The column with the answers, as in `NumericJudge`.
        timeout: The time limit for one comparison, in seconds. An answer that takes longer is wrong.

    Examples:
        >>> MathJudge()(completions=[r"So $x = \sqrt{8}$."], solution=[r"We get $\boxed{2\sqrt{2}}$."])
        [1.0]
    """

    name = "math"

    @checked
    def __init__(self, column: str | None = None, timeout: Moderate = 3.0) -> None:
        super().__init__(column)
        self._timeout = timeout

    def are_equal(self, reference: str, answer: str) -> bool:
        if _ANSWER_IN_WORDS.search(answer) and not _HAS_PARTS.search(reference):
            return False
        return reference == answer or (len(answer) <= _MAX_ANSWER_LENGTH and _check((reference, answer), self._timeout))

    def _parse_reference(self, text: str) -> str | None:
        formula = _without_delimiters(text)
        if len(formula) > _MAX_ANSWER_LENGTH or len(_WORD.findall(_LATEX_TEXT.sub("", formula))) > _MAX_WORDS:
            return None
        return formula if formula.isdecimal() or _check((formula,), self._timeout) else None

    def _is_correct(self, text: str, references: Sequence[str], question: str, row: Row) -> bool:
        given = {mention.value for mention in _find_formulas(question)}
        answers = Response(text, _find_formulas(text), given).answers()
        if not 0 < len(answers) <= _MAX_PARTS:
            return False
        return any(self._are_the_reference(answers, reference) for reference in references)

    def _are_the_reference(self, answers: Sequence[str], reference: str) -> bool:
        """Return whether each of the answers equals the reference, or all together do."""
        if all(self.are_equal(reference, answer) for answer in answers):
            return True
        return bool(answers[1:] and _HAS_PARTS.search(reference)) and self.are_equal(reference, ", ".join(answers))


def _find_formulas(text: str) -> list[Mention]:
    """Return the boxes, formulas and numbers in a text. Where they overlap, the earlier of these kinds is kept."""
    formulas = (Mention(found[found.lastgroup or 0], *found.span()) for found in _FORMULA.finditer(text))
    numbers = (number._replace(value=text[number.start : number.end]) for number in find_numbers(text))
    is_taken = bytearray(len(text))
    mentions = []
    for value, start, end in (*find_boxes(text), *formulas, *numbers):
        if re.search(r"\w", value) and not any(is_taken[start:end]):
            is_taken[start:end] = b"\1" * (end - start)
            mentions.append(Mention(_without_delimiters(value).lstrip("= "), start, end))
    return sorted(mentions, key=lambda mention: mention.start)


def _without_delimiters(text: str) -> str:
    return " ".join(_DELIMITER.sub("", text).split()).removesuffix(".")


class _MathProcess:
    """Sends requests to `math_process`, which it starts on first use and again after a timeout."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def check(self, texts: Sequence[str], timeout: float) -> bool | None:
        """Return the result of a request, or None if it took too long."""
        with self._lock:
            reply = ""
            try:
                process = self._running()
                assert process.stdin is not None
                assert process.stdout is not None
                print(json.dumps([texts, timeout]), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:  # After an interrupt too, or the next request would get this one's reply.
                    self._stop()
            return json.loads(reply) if reply else None

    def _running(self) -> subprocess.Popen[str]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            command = [sys.executable, "-P", math_process.__file__]
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            assert self._process.stdout is not None
            if (status := self._process.stdout.readline().strip()) != math_process.READY:
                raise CurriError(f"The judge 'math' could not start math-verify: {status}. Reinstall math-verify.")
        return self._process

    def _stop(self) -> None:
        if self._process is not None:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


@functools.cache
def _process_of(pid: int) -> _MathProcess:
    """Return the math process of this process. A forked child must not share its parent's pipes."""
    return _MathProcess()


@functools.lru_cache(_CACHE_SIZE)
def _check(texts: tuple[str, ...], timeout: float) -> bool:
    """Return whether the first text can be parsed and any second one equals it. A timeout counts as False."""
    result = _process_of(os.getpid()).check(texts, timeout)
    if result is None:
        warn(
            f"math-verify took more than {timeout:g} seconds on {texts[-1]!r:.80}, so that answer is not accepted. The "
            "judge's option `timeout` sets the limit."
        )
    return bool(result)
