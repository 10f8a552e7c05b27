"""A language model that answers questions greedily, here or on a server."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoModelForCausalLM

from curri_plugins.base import event_loop, markup
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import as_messages, plain_text
from curri_plugins.judges.client import CUT_SHORT, NoAnswer, Server
from curri_plugins.judges.verdicts import Keep, Verdict
from curri_plugins.models.generation.draw import Decoding
from curri_plugins.models.generation.models import Models
from curri_plugins.models.generation.rows import Request
from curri_plugins.models.loading import OffloadedModel
from curri_plugins.models.network import Network
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins.resolve import check_options

Read = Callable[[str], float | None]
"""From the answer in a reply to its verdict."""

_CUT = (
    "The reply was cut off before its end. Raise the judge's max_new_tokens or, if it thinks aloud, turn that off, as "
    "with chat_template_kwargs: {enable_thinking: false}."
)
_OUT_OF_TOKENS = "model output limit was reached"  # OpenAI's reasoning models, as an error.
_OLLAMAS_LEAST = 1000  # Tokens that are left of a question that was cut to half of its smallest default context.
_CHARACTERS_A_TOKEN = 5  # More than usual text has.


def open_chat(
    max_new_tokens: int, template_arguments: Mapping[str, Any] | None, options: dict[str, Any]
) -> "LocalChat | ServerChat":
    if "base_url" in options:
        check_options("A judge on a server", Server, options)
        return ServerChat(Server(**options), max_new_tokens, template_arguments)
    check_options("A judge without a base_url", _load, options)
    return LocalChat(_load(**options), max_new_tokens, template_arguments)


def _load(model: Any, tokenizer: Any = None, device: Any = None, dtype: Any = None) -> OffloadedModel:
    return OffloadedModel("judge", AutoModelForCausalLM, model, tokenizer, device, dtype)


def _no_verdict(answer: str) -> NoAnswer:
    return NoAnswer(f"The reply has no verdict: {answer[-200:]!r}")


class LocalChat:
    def __init__(
        self, loaded: OffloadedModel, max_new_tokens: int, template_arguments: Mapping[str, Any] | None
    ) -> None:
        self._models, chat_tokenizer = Models(Network(loaded.model), None, loaded.chat_tokenizer), loaded.chat_tokenizer
        if template_arguments and not chat_tokenizer.can_chat:
            raise CurriError("chat_template_kwargs has no effect: the judge has no chat template. Remove it.")
        self._max_new_tokens, self._template_arguments = max_new_tokens, template_arguments
        self.load, self.offload = loaded.load, loaded.offload
        self.identity = [fingerprint(loaded.model), chat_tokenizer.fingerprint(), max_new_tokens]
        special = [token.content for token in chat_tokenizer.tokenizer.added_tokens_decoder.values() if token.special]
        self.markers = [*special, *chat_tokenizer.template.turn_markers]

    def ask(self, questions: Sequence[str], keep: Keep, read: Read) -> list[Verdict]:
        chat_tokenizer, context = self._models.chat_tokenizer, self._models.context_length
        requests = {}
        for number, question in enumerate(questions):
            prompt = as_messages(question, "user") if chat_tokenizer.can_chat else question
            ids = chat_tokenizer.encode({"prompt": prompt, "chat_template_kwargs": self._template_arguments})
            token_budget = min(self._max_new_tokens, context - len(ids)) if context else self._max_new_tokens
            if token_budget > 0:  # Cutting it would cut the instructions, or the very text to be judged.
                requests[number] = Request(tuple(ids), 0, token_budget, is_chat=chat_tokenizer.can_chat)
        verdicts: list[Verdict] = [NoAnswer(f"The question fills the judge's context of {context} tokens.")] * len(
            questions
        )
        for number, sample in zip(requests, self._models.sample([*requests.values()], Decoding(top_k=1)), strict=True):
            answer = sample.text if sample.answer is None else sample.answer
            value = None if sample.truncated else read(answer)
            failure = NoAnswer(_CUT) if sample.truncated else _no_verdict(answer)
            verdicts[number] = failure if value is None else keep(questions[number], value)
        return verdicts


@dataclass(frozen=True)
class _Reply:
    answer: str
    is_cut: bool
    prompt_tokens: int = 0
    is_from_ollama: bool = False


class ServerChat:
    markers: Sequence[str] = ()

    def __init__(self, server: Server, max_new_tokens: int, template_arguments: Mapping[str, Any] | None) -> None:
        self._server, self._max_new_tokens, self._template_arguments = server, max_new_tokens, template_arguments
        self.identity = (key := server.cache_key()) and [key, max_new_tokens]
        self._fewest_tokens = event_loop.wait_for(self._reply("a", 1)).prompt_tokens

    def load(self) -> None:
        """It is never on our device."""

    offload = load

    def ask(self, questions: Sequence[str], keep: Keep, read: Read) -> list[Verdict]:
        async def ask(question: str) -> float:
            reply = await self._reply(question, self._max_new_tokens)
            await self._check_was_read_whole(question, reply)
            if reply.is_cut:
                raise NoAnswer(_CUT)
            if (value := read(reply.answer)) is None:
                raise _no_verdict(self._server.without_key(reply.answer))
            return keep(question, value)

        return self._server.map(ask, questions)

    async def _check_was_read_whole(self, question: str, reply: _Reply) -> None:
        """Ollama cuts a long question and says nothing. A longer one then counts just as many tokens."""
        tokens = reply.prompt_tokens
        is_suspect = (reply.is_from_ollama and tokens >= _OLLAMAS_LEAST) or len(question) > _CHARACTERS_A_TOKEN * tokens
        if not is_suspect or tokens <= self._fewest_tokens:
            return
        if (await self._reply(question + " a" * 8, 1)).prompt_tokens == tokens:
            raise NoAnswer(
                f"The server at {self._server.base_url} read only {tokens:,} tokens of a longer question. Raise its "
                "context: for Ollama, start it with OLLAMA_CONTEXT_LENGTH=16384, or set num_ctx in the Modelfile."
            )

    async def _reply(self, question: str, max_tokens: int) -> _Reply:
        def read(found: Any) -> _Reply:
            choice = found["choices"][0]
            return _Reply(
                markup.answer_in_reply(plain_text([{"content": choice["message"].get("content")}])),
                choice.get("finish_reason") in CUT_SHORT,
                (found.get("usage") or {}).get("prompt_tokens") or 0,
                found.get("system_fingerprint") == "fp_ollama",
            )

        body = {"messages": as_messages(question, "user"), "temperature": 0, "max_tokens": max_tokens}
        try:
            return await self._server.post(
                "/chat/completions", body | {"chat_template_kwargs": self._template_arguments}, read
            )
        except NoAnswer as refusal:
            if _OUT_OF_TOKENS not in str(refusal):
                raise
            return _Reply("", is_cut=True)
