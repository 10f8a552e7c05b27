"""A client for OpenAI-compatible servers, and a cache for the verdicts of judges that query another model."""

import asyncio
import email.utils
import json
import os
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from curri_plugins.base import event_loop
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, Positive, Share, Whole, checked
from curri_plugins.base.errors import CurriError, notify, warn
from curri_plugins.base.seeds import digest

Item = TypeVar("Item")
Result = TypeVar("Result")

# The values of `finish_reason` for a completion that was cut off.
TRUNCATED_FINISH_REASONS = ("length", "content_filter", "abort", "error")

# HTTP statuses that concern a single request, so that other requests may still succeed.
_BAD_REQUEST_STATUSES = (400, 413, 422)
# HTTP statuses below 500 after which a request is retried.
_TRANSIENT_STATUSES = (408, 409, 429)
_ADVICE_BY_STATUS = {
    401: "Set OPENAI_API_KEY, or api_key.",
    404: "Check model, and whether base_url should end in /v1.",
    429: "Lower concurrency, or raise retries.",
}
_UNSUPPORTED_FIELD = re.compile(
    r"(?:Unsupported (?:parameter|value)|Unknown parameter|Unrecognized request arguments? supplied): \W*(\w+)"
)
# The number of requests that must have been made before `max_failure_rate` applies.
_MIN_REQUESTS_TO_GIVE_UP = 16


class NoAnswer(CurriError):
    """Raised when one request gets no usable answer. Other requests may still succeed."""


Verdict = float | NoAnswer
# A function that stores the verdict on a question and returns it. It may be called from any thread.
Keep = Callable[[Any, float], float]


class Server:
    """A connection to an OpenAI-compatible server. Its arguments are options of every plugin that uses a server.

    Args:
        base_url: The address of the API, usually ending in `/v1`.
        model: The name of the served model. It can be left out if the server has only one.
        api_key: The API key. By default it is read from `OPENAI_API_KEY`.
        concurrency: The maximum number of requests at a time.
        retries: How often a request is retried after a transient error.
        timeout: The time limit of each attempt, in seconds.
        request: Extra fields for every request. The value None removes a field that would otherwise be sent.
        revision: Your name for the served weights, which the client cannot see. Results are cached only if it is given.

    Example:
        ```python
        judge = {"name": "llm_score", "base_url": "http://localhost:8000/v1", "concurrency": 32, "revision": "v1"}
        ```
    """

    @checked
    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        api_key: str | None = None,
        concurrency: Count = 8,
        retries: Whole = 4,
        timeout: Positive = 120,
        request: Mapping[str, Any] | None = None,
        revision: str | None = None,
    ) -> None:
        if not isinstance(request, Mapping | None):
            raise CurriError("request must be a dict of fields to add to each request.")
        _check_address(base_url)
        self._given_key = api_key
        self._connect(base_url)
        self.base_url = base_url
        self._extra_fields = dict(request or {})
        self._revision = revision
        self._concurrency = concurrency
        self._tries = retries + 1
        self._timeout = timeout
        self._unsupported_fields: set[str] = set()
        self.model = model or event_loop.wait_for(self._only_model())

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the client and the resolved key. A copy makes its own client and reads the environment again."""
        return {name: value for name, value in vars(self).items() if name not in ("_client", "_key")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect(self.base_url)

    def _connect(self, base_url: str) -> None:
        self._key = str(self._given_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CurriError("The API key contains an invalid character. Copy it again.")
        # The client's timeout applies to each read, so a server that sends bytes slowly never triggers it.
        # `_call` therefore handles timeouts and retries itself.
        self._client = openai.AsyncOpenAI(base_url=base_url, api_key=self._key or "none", max_retries=0, timeout=None)

    def cache_key(self) -> Any:
        return None if self._revision is None else [self.base_url, self.model, self._extra_fields, self._revision]

    async def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        """Send a request and return `read(answer)`. Retry without an unsupported field where that is harmless."""
        while True:
            sent = self._request_body(body)
            try:
                return await self._call(lambda: self._client.post(path, body=sent, cast_to=object), read)  # noqa: B023
            except NoAnswer as refusal:
                self._note_unsupported_field(str(refusal), sent)
                if self._request_body(body) == sent:
                    raise

    def map(self, work: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result | NoAnswer]:
        """Run `work` on each item, at most `concurrency` at a time.

        A `NoAnswer` is returned in place of its result. Any other error, or Ctrl-C, cancels all the work.
        """
        waiting = enumerate(items)
        results: dict[int, Result | NoAnswer] = {}

        async def worker() -> None:
            for number, item in waiting:
                try:
                    results[number] = await work(item)
                except NoAnswer as failure:
                    results[number] = failure

        async def run() -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._concurrency):
                    group.create_task(worker())

        try:
            event_loop.wait_for(run())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[number] for number in range(len(results))]

    def without_key(self, text: str, least: int = 1) -> str:
        """Mask the API key in text from the server before it is shown or stored.

        A key of fewer than `least` characters is not masked.
        """
        return text.replace(self._key, "***") if len(self._key) >= least else text

    def _request_body(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """Return `body` adapted to the fields that this server supports, with the user's extra fields."""
        fields = {"model": self.model, **body}
        if "max_tokens" in self._unsupported_fields:
            fields["max_completion_tokens"] = fields.pop("max_tokens", None)
        if "temperature" in self._unsupported_fields and fields.get("temperature") in (0, 1):
            del fields["temperature"]
        if "tool_choice" in self._unsupported_fields and fields.get("tools"):
            fields["tool_choice"] = "none"
        fields = {
            name: value
            for name, value in fields.items()
            if not (name in self._unsupported_fields and _is_neutral(name, value))
        }
        return {name: value for name, value in (fields | self._extra_fields).items() if value is not None}

    def _note_unsupported_field(self, refusal: str, sent: Mapping[str, Any]) -> None:
        """Record the field that an error message names as unsupported, so that `_request_body` can work around it."""
        if "--enable-auto-tool-choice" in refusal:
            # With tool_choice="none", vLLM keeps the tools in the prompt but parses no tool calls.
            self._unsupported_fields.add("tool_choice")
        elif found := _UNSUPPORTED_FIELD.search(refusal):
            if (
                found[1] == "temperature"
                and sent.get("temperature") == 0
                and "temperature" not in self._unsupported_fields
            ):
                notify(f"{self.model} takes no temperature, so its verdicts are sampled at its default temperature.")
            self._unsupported_fields.add(found[1])

    async def _only_model(self) -> str:
        models = await self._call(
            lambda: self._client.get("/models", cast_to=object),
            lambda answer: [model["id"] for model in answer["data"]],
        )
        if len(models) != 1:
            shown = self.without_key(str(models[:10]))
            raise CurriError(f"The server at {self.base_url} has the models {shown}. Choose one with model=.")
        return models[0]

    async def _call(self, send: Callable[[], Awaitable[Any]], read: Callable[[Any], Result]) -> Result:
        """Send a request, with retries. The client's errors are not chained, because they may contain the API key."""
        for attempt in range(1, self._tries + 1):
            try:
                answer = await asyncio.wait_for(send(), self._timeout)
                break
            except (json.JSONDecodeError, UnicodeDecodeError):
                failure: CurriError = NoAnswer(f"The server at {self.base_url} sent broken JSON.")
            except (TimeoutError, openai.APIConnectionError, openai.APIStatusError) as error:
                if attempt < self._tries and _is_transient(error):
                    await asyncio.sleep(_retry_delay(error, attempt))
                    continue
                failure = self._explain(error)
            raise failure
        try:
            return read(answer)
        except (LookupError, TypeError, AttributeError):
            shown = self.without_key(str(answer))
            raise NoAnswer(f"The server at {self.base_url} sent an unexpected answer: {shown:.300}") from None

    def _explain(self, error: Exception) -> CurriError:
        server = f"The server at {self.base_url}"
        if isinstance(error, TimeoutError):
            return CurriError(
                f"{server} did not answer within timeout={self._timeout} seconds, in {self._tries} tries. "
                "Raise timeout, or lower concurrency."
            )
        if not isinstance(error, openai.APIStatusError):
            cause: BaseException = error
            while inner := cause.__cause__ or cause.__context__:
                cause = inner
            reason = os.strerror(cause.errno) if isinstance(cause, ConnectionError) and cause.errno else str(cause)
            return CurriError(
                f"{server} cannot be reached ({self.without_key(reason)}). Start it, or correct base_url."
            )
        message = f"{server} answered {error.status_code}: {self.without_key(str(error.body)):.400}."
        if error.status_code in _BAD_REQUEST_STATUSES:
            if field := _UNSUPPORTED_FIELD.search(message):
                message += f" To leave that out, add request: {{{field[1]}: null}}."
            return NoAnswer(message)
        if _is_out_of_credit(error):
            advice = "Add credit to the account."
        else:
            advice = _ADVICE_BY_STATUS.get(error.status_code, "See its log.")
        return CurriError(f"{message} {advice}")


class FailureCounter:
    """Counts failed requests, and raises an error if so many fail that the rest no longer represent the data.

    `what` is the start of the message, with the placeholders `{failed}` and `{asked}`.
    """

    @checked
    def __init__(self, what: str, max_failure_rate: Share) -> None:
        self._message = what
        self._max_failure_rate = max_failure_rate
        self._asked = self._failed = self._asked_since_warning = 0
        self._unreported: list[NoAnswer] = []

    def count(self, asked: int, failures: list[NoAnswer]) -> None:
        self._asked = self._asked + asked
        self._asked_since_warning = self._asked_since_warning + asked
        self._failed += len(failures)
        self._unreported += failures
        if failures and self._asked >= _MIN_REQUESTS_TO_GIVE_UP and self._failed > self._max_failure_rate * self._asked:
            self._unreported.clear()
            raise CurriError(
                f"{self._message.format(failed=self._failed, asked=self._asked)}, which is more than "
                f"max_failure_rate={self._max_failure_rate} allows. The first: {failures[0]}"
            )

    def warn(self) -> None:
        """Warn about the failures since the last call, if there were any."""
        failures = self._unreported
        asked = self._asked_since_warning
        self._unreported = []
        self._asked_since_warning = 0
        if failures:
            warn(f"{self._message.format(failed=len(failures), asked=asked)}. The first: {failures[0]}")


class VerdictCache:
    """Caches a judge's verdicts, and counts the questions that got none.

    `identity` holds everything that a verdict depends on, apart from the question. If it is None, nothing is cached.
    """

    def __init__(self, identity: Any, cache_dir: str | os.PathLike[str] | None, max_failure_rate: float = 0.5) -> None:
        self.identity = digest(identity) if identity else None
        self.failures = FailureCounter("{failed:,} of the judge's {asked:,} verdicts were unreadable", max_failure_rate)
        self._cache = Cache("verdicts", cache_dir)
        self._cache.get([])  # Fail early if the cache cannot be used.

    def get(self, questions: Sequence[Any], ask: Callable[[list[Any], Keep], list[Verdict]]) -> list[float | None]:
        """Return the verdict on each question, or None where there is none. `ask` gets the uncached questions.

        Each verdict is stored as it arrives, so that a later error loses none. Failures are not stored.
        """
        keys, known, new = self._cache.look_up(self.identity, questions)
        answers = dict(zip(new, ask([*new.values()], self._keep), strict=True)) if new else {}
        self.failures.count(len(known) + len(new), [found for found in answers.values() if isinstance(found, NoAnswer)])
        known |= {key: found for key, found in answers.items() if not isinstance(found, NoAnswer)}
        return [known.get(key) for key in keys]

    def _keep(self, question: Any, verdict: float) -> float:
        if self.identity:
            self._cache.put({digest(self.identity, question): verdict})
        return verdict


def _is_neutral(field: str, value: Any) -> bool:
    """Return whether a sampling field has the value that disables it.

    We send such values only to override a server's defaults. A server that does not know the field has no such default.
    """
    return (field, value) in (("top_p", 1), ("top_k", -1), ("min_p", 0), ("repetition_penalty", 1))


def _is_out_of_credit(error: openai.APIStatusError) -> bool:
    return "insufficient_quota" in str(error.body)


def _is_transient(error: Exception) -> bool:
    if not isinstance(error, openai.APIStatusError):
        return True
    return (error.status_code in _TRANSIENT_STATUSES or error.status_code >= 500) and not _is_out_of_credit(error)


def _retry_delay(error: Exception, attempt: int) -> float:
    """Return the seconds to wait before a retry: what the server asks for, up to 60, or else an exponential backoff."""
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        value = headers.get(header, "")
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return min(unit * float(value), 60)
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        return min(max(email.utils.mktime_tz(date) - time.time(), 0), 60)
    return min(2 ** (attempt - 2), 8) * random.SystemRandom().uniform(0.75, 1)


def _check_address(base_url: Any) -> None:
    try:
        parts = urlsplit(base_url) if isinstance(base_url, str) else None
        is_valid = parts and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (parts and is_valid):
        raise CurriError("base_url must be an address such as 'http://localhost:8000/v1'.")
    if "@" in parts.netloc or parts.query:
        raise CurriError("base_url is shown in messages, so it cannot hold a password or a query. Use api_key.")
