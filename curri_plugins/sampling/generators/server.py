"""A server that holds the starting model."""

from collections.abc import Sequence
from typing import Any, Literal

from curri_plugins.base import event_loop, markup
from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import tools_in
from curri_plugins.judges.client import CUT_SHORT, Failures, NoAnswer, Server
from curri_plugins.plugins.protocols import POLICY, REFERENCE, GenerationContext, GenerationRequest, Sample
from curri_plugins.plugins.resolve import check_options

_SHORTEST_KEY = 8  # A shorter one, such as "none", is a placeholder, and in a response just a word.


class ServerGenerator:
    """An OpenAI-compatible server that holds the starting model and returns log-probabilities.

    In a round, it stands in for the model that it `serves`. The other options are those of the connection.
    """

    frozen = True
    uses_model = False

    @checked
    def __init__(
        self, serves: Literal["reference", "policy"] = "reference", max_failure_rate: float = 0.5, **connection: Any
    ) -> None:
        check_options("The generator 'server'", Server, connection)
        self.sources = (REFERENCE if serves == "reference" else POLICY,)
        self._server = Server(**connection)
        self._failures = Failures("{failed:,} of {asked:,} requests to sample failed", max_failure_rate)
        probe = GenerationRequest({"prompt": "a"}, 0, 1), GenerationContext(1.0, None, None, lambda _: [])
        event_loop.wait_for(self._sample(*probe))

    def cache_key(self) -> Any:
        return self._server.cache_key()

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        if mixed := [request.source for request in requests if request.source not in (POLICY, REFERENCE)]:
            raise CurriError(f"A server cannot mix logits, so it cannot sample from {mixed[0]}.")
        answers = self._server.map(lambda request: self._sample(request, context), requests)
        failures = [answer for answer in answers if isinstance(answer, NoAnswer)]
        if failures and any(request.prompt_ids is not None for request in requests):
            raise failures[0]  # A round cannot do without a response. Scoring can.
        self._failures.count(len(requests), failures)
        self._failures.warn()
        return [Sample([], [], "", truncated=True) if isinstance(answer, NoAnswer) else answer for answer in answers]

    async def _sample(self, request: GenerationRequest, context: GenerationContext) -> Sample:
        row = request.row
        body: dict[str, Any] = {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed % 2**31,
            "temperature": context.temperature,
            # Left out, these would take the server's defaults, which truncate.
            "top_p": context.top_p or 1.0,
            "top_k": context.top_k or -1,  # SGLang refuses 0.
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        if request.prompt_ids is not None:
            path, body = "/completions", body | {"prompt": list(request.prompt_ids), "return_token_ids": True}
        elif isinstance(row["prompt"], str):
            path, body = "/completions", body | {"prompt": row["prompt"]}
        else:
            path, body = "/chat/completions", body | {"messages": row["prompt"], "tools": tools_in(row)}
            body["chat_template_kwargs"] = row.get("chat_template_kwargs") or None
        body |= {"logprobs": 1} if path == "/completions" else {"logprobs": True, "top_logprobs": 1}
        return await self._server.post(path, body, self._read_sample)

    def _read_sample(self, found: Any) -> Sample:
        choice = found["choices"][0]
        message = choice.get("message") or {}
        text = choice["text"] if "text" in choice else choice["message"]["content"] or ""
        # Some servers say nothing of an end token, and so nothing at all of a response that ends at once.
        if text and not choice.get("logprobs"):
            raise NoAnswer(f"The server at {self._server.base_url} returns no logprobs, which sampling needs.")
        logprobs = choice.get("logprobs") or {}
        tokens = logprobs.get("content") or []
        values = logprobs.get("token_logprobs") or [token["logprob"] for token in tokens]
        ids = choice.get("token_ids") or [token["id"] for token in tokens if "id" in token]
        text = self._server.without_key(text, least=_SHORTEST_KEY)
        is_parsed = message.get("reasoning") or message.get("reasoning_content")
        answer = text if is_parsed else markup.answer_in(text)
        return Sample(ids, [float(value) for value in values], text, choice["finish_reason"] in CUT_SHORT, answer)
