"""Answers requests with math-verify, one line of JSON each. Usage: `math_process.py`.

This script runs in its own process. math-verify's own time limit uses `SIGALRM`, which works only on the main thread,
and cannot interrupt a long calculation such as 9^{9^{9^9}}. Here a request that takes too long ends the process.
"""

import faulthandler
import json
import sys
from collections.abc import Sequence

# The first line of output, once math-verify is ready. Any other first line is an error message.
READY = "ready"


def main() -> None:
    replies = sys.stdout
    sys.stdout = sys.stderr  # A library's output must not be taken for a reply.
    try:
        _check(["1", r"\frac{x}{2}"])  # The first call builds the parser, which must not count against a time limit.
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return
    print(READY, file=replies, flush=True)
    for line in sys.stdin:
        texts, timeout = json.loads(line)
        faulthandler.dump_traceback_later(timeout, exit=True)  # Its thread needs no GIL, so it always gets to run.
        result = _check(texts)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=replies, flush=True)


def _check(texts: Sequence[str]) -> bool:
    """Return whether a reference answer can be parsed and, if a second text is given, whether that equals it."""
    from math_verify import LatexExtractionConfig, parse, verify

    reference, *answers = (
        parse(f"$${text}$$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=None)
        for text in texts
    )
    return bool(reference) and all(verify(reference, answer, timeout_seconds=None) for answer in answers)


if __name__ == "__main__":
    main()
