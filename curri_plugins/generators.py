"""Where responses are sampled: in this process, or on a server."""

import json
from collections.abc import Sequence
from typing import Any

from curri_plugins.errors import CurriError, check_choice, warn
from curri_plugins.plugins.protocols import (
    POLICY,
    REFERENCE,
    GenerationContext,
    GenerationRequest,
    Generator,
    Sample,
)
from curri_plugins.plugins.resolve import check_options
from curri_plugins.server import CUT_SHORT, NoAnswer, Server


def local() -> Generator:
    """The built-in engine."""
    return lambda requests, context: context.sample_locally(requests)


class ServerGenerator:
    """An OpenAI-compatible server that holds the starting model and returns log-probabilities.

    In a round, it stands in for the model that it `serves`. The other options are those of the connection.
    """

    frozen = True
    uses_model = False

    def __init__(self, serves: str = "reference", **connection: Any) -> None:
        check_choice("serves", serves, ("reference", "policy"))
        check_options("The generator 'server'", Server, connection)
        self.sources = (REFERENCE if serves == "reference" else POLICY,)
        self._server = Server(**connection)
        try:
            self._sample(GenerationRequest({"prompt": "a"}, 0, 1), GenerationContext(1.0, None, None, lambda _: []))
        except NoAnswer as error:
            raise CurriError(f"{error} Sampling needs a server that returns logprobs.") from None

    def cache_key(self) -> Any:
        return self._server.cache_key()

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        if mixed := [request.source for request in requests if request.source not in (POLICY, REFERENCE)]:
            raise CurriError(f"A server cannot mix logits, so it cannot sample from {mixed[0]}.")
        failures = []

        def sample(request: GenerationRequest) -> Sample:
            try:
                return self._sample(request, context)
            except NoAnswer as failure:
                if request.prompt_ids is not None:  # A round cannot do without it. Scoring can.
                    raise
                failures.append(failure)
                return Sample([], [], "", truncated=True)

        samples = self._server.map(sample, requests)
        if failures:
            warn(f"{len(failures):,} of {len(requests):,} requests to sample failed. The first: {failures[0]}")
        return samples

    def _sample(self, request: GenerationRequest, context: GenerationContext) -> Sample:
        row = request.row
        body: dict[str, Any] = {
            "max_tokens": request.max_new_tokens,
            "seed": request.seed % 2**31,
            "temperature": context.temperature,
            # Left out, these would take the server's defaults, which truncate.
            "top_p": context.top_p or 1.0,
            "top_k": context.top_k or 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
        }
        if request.prompt_ids is not None:
            path, body = "/completions", body | {"prompt": list(request.prompt_ids), "return_token_ids": True}
        elif isinstance(row["prompt"], str):
            path, body = "/completions", body | {"prompt": row["prompt"]}
        else:
            tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
            path, body = "/chat/completions", body | {"messages": row["prompt"], "tools": tools or None}
            body["chat_template_kwargs"] = row.get("chat_template_kwargs") or None
        body |= {"logprobs": 1} if path == "/completions" else {"logprobs": True, "top_logprobs": 1}
        return self._server.post(path, body, _read_sample)


def _read_sample(answer: Any) -> Sample:
    choice = answer["choices"][0]
    text = choice["text"] if "text" in choice else choice["message"]["content"] or ""
    # Some servers say nothing of an end token, and so nothing at all of a response that ends at once.
    logprobs = choice["logprobs"] if text else choice["logprobs"] or {"content": []}
    tokens = logprobs.get("content") or []
    values = logprobs.get("token_logprobs") or [token["logprob"] for token in tokens]
    ids = choice.get("token_ids") or [token["id"] for token in tokens if "id" in token]
    return Sample(ids, [float(value) for value in values], text, choice["finish_reason"] in CUT_SHORT)
