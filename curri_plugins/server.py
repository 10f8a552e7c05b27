"""An OpenAI-compatible server, through the official client, which does the retries and time-outs."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

import openai

from curri_plugins.errors import CurriError, check_count, check_number

Item = TypeVar("Item")
Result = TypeVar("Result")

_ABOUT_ONE_REQUEST = (400, 413, 422)


CUT_SHORT = ("length", "content_filter", "abort", "error")
"""The values of `finish_reason` for a text that did not reach its end."""


class NoAnswer(CurriError):
    """One request got no usable answer. Others still may."""


class Server:
    def __init__(
        self,
        base_url: str,
        model: str | None = None,
        api_key: str | None = None,
        concurrency: int = 8,
        retries: int = 4,
        timeout: float = 120,
        request: Mapping[str, Any] | None = None,
    ) -> None:
        """`request` adds fields to every request, or with the value None takes one of ours out."""
        check_count("concurrency", concurrency)
        check_count("retries", retries, least=0)
        check_number("timeout", timeout, above=True)
        if not isinstance(request, Mapping | None):
            raise CurriError(f"request={request!r} must be a dict of fields to add to each request.")
        _check_address(base_url)
        self._key = str(api_key or os.environ.get("OPENAI_API_KEY") or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise CurriError("The API key holds a character that no key has. Copy it again.")
        self._client = openai.OpenAI(
            base_url=base_url, api_key=self._key or "none", max_retries=retries, timeout=timeout
        )
        self.base_url, self._concurrency, self._fields = base_url, concurrency, dict(request or {})
        self.model = model or self._only_model()

    def cache_key(self) -> Any:
        return [self.base_url, self.model, self._fields]

    def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        """What `read` finds in the answer."""
        fields = {"model": self.model, **body, **self._fields}
        sent = {name: value for name, value in fields.items() if value is not None}
        return self._call(lambda: self._client.post(path, body=sent, cast_to=object), read)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """At most `concurrency` at a time. The first error cancels those that have not begun."""
        with ThreadPoolExecutor(self._concurrency) as pool:
            return list(pool.map(work, items))

    def _only_model(self) -> str:
        models = self._call(
            lambda: self._client.get("/models", cast_to=object),
            lambda answer: [model["id"] for model in answer["data"]],
        )
        if len(models) != 1:
            raise CurriError(f"The server at {self.base_url} has the models {models[:10]}. Choose one with model=.")
        return models[0]

    def _call(self, send: Callable[[], Any], read: Callable[[Any], Result]) -> Result:
        """The client's errors are not chained: they may quote the key."""
        server, tries = f"The server at {self.base_url}", self._client.max_retries + 1
        try:
            answer = send()
        except openai.APITimeoutError:
            raise CurriError(
                f"{server} did not answer within timeout={self._client.timeout} seconds, in {tries} tries. "
                "Raise timeout, or lower concurrency."
            ) from None
        except openai.APIConnectionError as error:
            cause = self._without_key(str(error.__cause__ or error))
            raise CurriError(f"{server} cannot be reached ({cause}). Start it, or correct base_url.") from None
        except openai.APIStatusError as error:
            said = f"{server} answered {error.status_code}: {self._without_key(str(error.body)):.300}."
            if error.status_code in _ABOUT_ONE_REQUEST:
                raise NoAnswer(said) from None
            fix = {
                401: "Set OPENAI_API_KEY, or api_key.",
                404: "Check model, and whether base_url should end in /v1.",
                429: "Lower concurrency, or raise retries.",
            }
            raise CurriError(f"{said} {fix.get(error.status_code, 'See its log.')}") from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise NoAnswer(f"{server} sent broken JSON.") from None
        try:
            return read(answer)
        except (LookupError, TypeError, AttributeError):
            raise NoAnswer(f"{server} sent an answer of another shape: {self._without_key(str(answer)):.300}") from None

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text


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
