"""Asks an OpenAI-compatible server, and caches and counts the answers of judges that ask another model."""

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

CUT_SHORT = ("length", "content_filter", "abort", "error")
"""The values of `finish_reason` for a text that did not reach its end."""

_ABOUT_ONE_REQUEST = (400, 413, 422)
_PASSING = (408, 409, 429)
_FIXES = {
    401: "Set OPENAI_API_KEY, or api_key.",
    404: "Check model, and whether base_url should end in /v1.",
    429: "Lower concurrency, or raise retries.",
}
_REFUSED_FIELD = re.compile(
    r"(?:Unsupported (?:parameter|value)|Unknown parameter|Unrecognized request arguments? supplied): \W*(\w+)"
)
_MIN_TO_GIVE_UP = 16


class NoAnswer(CurriError):
    """One request got no usable answer. Others still may."""


class Failures:
    """A few requests may fail. When most do, the rest are no sample of the data."""

    @checked
    def __init__(self, what: str, max_failure_rate: Share) -> None:
        self._what, self._limit = what, max_failure_rate
        self._asked = self._failed = self._asked_since = 0
        self._unreported: list[NoAnswer] = []

    def count(self, asked: int, failures: list[NoAnswer]) -> None:
        self._asked, self._asked_since = self._asked + asked, self._asked_since + asked
        self._failed += len(failures)
        self._unreported += failures
        if failures and self._asked >= _MIN_TO_GIVE_UP and self._failed > self._limit * self._asked:
            self._unreported.clear()
            raise CurriError(
                f"{self._what.format(failed=self._failed, asked=self._asked)}, which is more than "
                f"max_failure_rate={self._limit} allows. The first: {failures[0]}"
            )

    def warn(self) -> None:
        failures, asked, self._unreported, self._asked_since = self._unreported, self._asked_since, [], 0
        if failures:
            warn(f"{self._what.format(failed=len(failures), asked=asked)}. The first: {failures[0]}")


class Server:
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
        """`request` adds fields to every request, or with the value None takes one of ours out.

        `revision` is the user's name for the weights that are served, which we cannot see.
        """
        if not isinstance(request, Mapping | None):
            raise CurriError("request must be a dict of fields to add to each request.")
        _check_address(base_url)
        self._given_key = api_key
        self._connect(base_url)
        self.base_url, self._fields, self._revision = base_url, dict(request or {}), revision
        self._concurrency, self._tries, self._timeout = concurrency, retries + 1, timeout
        self._adapted: set[str] = set()
        self.model = model or event_loop.wait_for(self._only_model())

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own client, and reads a key from the environment again."""
        return {name: value for name, value in vars(self).items() if name not in ("_client", "_key")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connect(self.base_url)

    def _connect(self, base_url: str) -> None:
        self._key = str(self._given_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CurriError("The API key holds a character that no key has. Copy it again.")
        # The client's time-out is for each read, which a server that drips bytes never trips. So the tries are ours.
        self._client = openai.AsyncOpenAI(base_url=base_url, api_key=self._key or "none", max_retries=0, timeout=None)

    def cache_key(self) -> Any:
        return None if self._revision is None else [self.base_url, self.model, self._fields, self._revision]

    async def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        """What `read` finds in the answer."""
        while True:
            sent = self._fitted(body)
            try:
                return await self._call(lambda: self._client.post(path, body=sent, cast_to=object), read)  # noqa: B023
            except NoAnswer as refusal:
                self._adapt(str(refusal), sent)
                if self._fitted(body) == sent:
                    raise

    def map(self, work: Callable[[Item], Awaitable[Result]], items: Iterable[Item]) -> list[Result | NoAnswer]:
        """At most `concurrency` at a time. Any other error, or Ctrl-C, cancels all."""
        waiting, results = enumerate(items), dict[int, Result | NoAnswer]()

        async def take_turns() -> None:
            for number, item in waiting:
                try:
                    results[number] = await work(item)
                except NoAnswer as failure:
                    results[number] = failure

        async def run() -> None:
            async with asyncio.TaskGroup() as group:
                for _ in range(self._concurrency):
                    group.create_task(take_turns())

        try:
            event_loop.wait_for(run())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [results[number] for number in range(len(results))]

    def without_key(self, text: str, least: int = 1) -> str:
        """For what a server has said, before it is shown or stored. A key counts from `least` characters."""
        return text.replace(self._key, "***") if len(self._key) >= least else text

    def _fitted(self, body: Mapping[str, Any]) -> dict[str, Any]:
        fields = {"model": self.model, **body}
        if "max_tokens" in self._adapted:
            fields["max_completion_tokens"] = fields.pop("max_tokens", None)
        if "temperature" in self._adapted and fields.get("temperature") in (0, 1):
            del fields["temperature"]
        if "tool_choice" in self._adapted and fields.get("tools"):
            fields["tool_choice"] = "none"
        fields = {name: value for name, value in fields.items() if not (name in self._adapted and _is_off(name, value))}
        return {name: value for name, value in (fields | self._fields).items() if value is not None}

    def _adapt(self, refusal: str, sent: Mapping[str, Any]) -> None:
        """Note a field that this server does not take, where the request means the same without it."""
        if "--enable-auto-tool-choice" in refusal:  # vLLM keeps the tools in the prompt, and parses no call.
            self._adapted.add("tool_choice")
        elif found := _REFUSED_FIELD.search(refusal):
            if found[1] == "temperature" and sent.get("temperature") == 0 and "temperature" not in self._adapted:
                notify(f"{self.model} takes no temperature, so its verdicts are sampled at its own.")
            self._adapted.add(found[1])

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
        """The client's errors are not chained: they may quote the key."""
        for attempt in range(1, self._tries + 1):
            try:
                answer = await asyncio.wait_for(send(), self._timeout)
                break
            except (json.JSONDecodeError, UnicodeDecodeError):
                failure: CurriError = NoAnswer(f"The server at {self.base_url} sent broken JSON.")
            except (TimeoutError, openai.APIConnectionError, openai.APIStatusError) as error:
                if attempt < self._tries and _may_pass(error):
                    await asyncio.sleep(_pause(error, attempt))
                    continue
                failure = self._explain(error)
            raise failure
        try:
            return read(answer)
        except (LookupError, TypeError, AttributeError):
            shown = self.without_key(str(answer))
            raise NoAnswer(f"The server at {self.base_url} sent an answer of another shape: {shown:.300}") from None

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
        said = f"{server} answered {error.status_code}: {self.without_key(str(error.body)):.400}."
        if error.status_code in _ABOUT_ONE_REQUEST:
            field = _REFUSED_FIELD.search(said)
            return NoAnswer(said + (f" To leave that out, add request: {{{field[1]}: null}}." if field else ""))
        fix = (
            "Add credit to the account." if _is_out_of_credit(error) else _FIXES.get(error.status_code, "See its log.")
        )
        return CurriError(f"{said} {fix}")


def _is_off(field: str, value: Any) -> bool:
    """We send these only to turn off a server's own truncation, which one that does not know them has not."""
    return (field, value) in (("top_p", 1), ("top_k", -1), ("min_p", 0), ("repetition_penalty", 1))


def _is_out_of_credit(error: openai.APIStatusError) -> bool:
    return "insufficient_quota" in str(error.body)


def _may_pass(error: Exception) -> bool:
    if not isinstance(error, openai.APIStatusError):
        return True
    return (error.status_code in _PASSING or error.status_code >= 500) and not _is_out_of_credit(error)


def _pause(error: Exception, attempt: int) -> float:
    """In seconds: what the server asks for, up to a minute, or else more each time."""
    headers = error.response.headers if isinstance(error, openai.APIStatusError) else {}
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d+(\.\d+)?", value := headers.get(header, "")):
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


Verdict = float | NoAnswer
Keep = Callable[[Any, float], float]
"""Stores a question's verdict, and returns it. It may be called from any thread."""


class Verdicts:
    def __init__(self, identity: Any, cache_dir: str | os.PathLike[str] | None, max_failure_rate: float = 0.5) -> None:
        """`identity` is all, but for the question, that a verdict depends on. If it is None, none is stored."""
        self.identity = identity and digest(identity)
        self.failures = Failures("{failed:,} of the judge's {asked:,} verdicts were unreadable", max_failure_rate)
        self._cache = Cache("verdicts", cache_dir)
        self._cache.get([])  # A cache that cannot be used fails now.

    def get(self, questions: Sequence[Any], ask: Callable[[list[Any], Keep], list[Verdict]]) -> list[float | None]:
        """Each verdict is stored as it arrives, so that an error loses none. A failure is not stored."""
        keys, known, new = self._cache.look_up(self.identity, questions)
        answers = dict(zip(new, ask([*new.values()], self._keep), strict=True)) if new else {}
        self.failures.count(len(known) + len(new), [found for found in answers.values() if isinstance(found, NoAnswer)])
        known |= {key: found for key, found in answers.items() if not isinstance(found, NoAnswer)}
        return [known.get(key) for key in keys]

    def _keep(self, question: Any, verdict: float) -> float:
        if self.identity:
            self._cache.put({digest(self.identity, question): verdict})
        return verdict
