"""A language model that answers questions greedily, here or on a server."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import AutoModelForCausalLM

from curri_plugins.generation.draw import Decoding
from curri_plugins.generation.loading import Guest
from curri_plugins.generation.models import Models
from curri_plugins.generation.network import Network
from curri_plugins.generation.rows import Request
from curri_plugins.generation.text import Codec, as_messages
from curri_plugins.plugins.resolve import check_options
from curri_plugins.server import CUT_SHORT, NoAnswer, Server
from curri_plugins.weights.fingerprint import fingerprint

Hear = Callable[[int, str | NoAnswer], None]
"""Takes the place of a question, and the reply."""

_CUT = "The reply was cut off before its end. Raise the judge's max_new_tokens."


def open_chat(max_new_tokens: int, options: dict[str, Any]) -> "LocalChat | ServerChat":
    if "base_url" in options:
        check_options("A judge on a server", Server, options)
        return ServerChat(Server(**options), max_new_tokens)
    check_options("A judge without a base_url", _load, options)
    return LocalChat(_load(**options), max_new_tokens)


def _load(model: Any, tokenizer: Any = None, device: Any = None, dtype: Any = None) -> Guest:
    return Guest("judge", AutoModelForCausalLM, model, tokenizer, device, dtype)


class LocalChat:
    def __init__(self, guest: Guest, max_new_tokens: int) -> None:
        self._models = Models(Network(guest.model), None, Codec(guest.tokenizer, guest.model))
        self._max_new_tokens = max_new_tokens
        self.arrive, self.leave = guest.arrive, guest.leave
        self.identity = [fingerprint(guest.model), self._models.codec.fingerprint(), max_new_tokens]
        self.special_tokens = [
            token.content for token in guest.tokenizer.added_tokens_decoder.values() if token.special
        ]

    def ask(self, questions: Sequence[str], hear: Hear) -> None:
        codec, context = self._models.codec, self._models.context_length
        requests = {}
        for place, question in enumerate(questions):
            ids = codec.encode(as_messages(question, "user") if codec.tokenizer.chat_template else question)
            room = min(self._max_new_tokens, context - len(ids)) if context else self._max_new_tokens
            if room > 0:
                requests[place] = Request(tuple(ids), 0, room)
            else:  # Cutting it would cut the instructions, or the very text to be judged.
                hear(place, NoAnswer(f"The question fills the judge's context of {context} tokens."))
        for place, sample in zip(requests, self._models.sample([*requests.values()], Decoding(top_k=1)), strict=True):
            hear(place, NoAnswer(_CUT) if sample.truncated else sample.text)


class ServerChat:
    special_tokens: Sequence[str] = ()

    def __init__(self, server: Server, max_new_tokens: int) -> None:
        self._server, self._max_new_tokens = server, max_new_tokens
        self.identity = [server.cache_key(), max_new_tokens]
        self._reply("a", 1)

    def arrive(self) -> None:
        """It is never on our device."""

    leave = arrive

    def ask(self, questions: Sequence[str], hear: Hear) -> None:
        def ask(place: int) -> None:
            try:
                text, is_cut = self._reply(questions[place], self._max_new_tokens)
                hear(place, NoAnswer(_CUT) if is_cut else text)
            except NoAnswer as failure:
                hear(place, failure)

        self._server.map(ask, range(len(questions)))

    def _reply(self, question: str, max_tokens: int) -> tuple[str, bool]:
        def read(answer: Any) -> tuple[str, bool]:
            choice = answer["choices"][0]
            return str(choice["message"].get("content") or ""), choice.get("finish_reason") in CUT_SHORT

        body = {"messages": as_messages(question, "user"), "temperature": 0, "max_tokens": max_tokens}
        return self._server.post("/chat/completions", body, read)
