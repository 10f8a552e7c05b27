"""A judge that queries a scalar reward model on a vLLM server."""

import functools
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, Literal, Self

from curri_plugins.base import event_loop, ranks
from curri_plugins.base.checks import checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import Text, as_messages, escape_special_tokens, plain_text
from curri_plugins.judges.client import Keep, NoAnswer, Server, Verdict, VerdictCache
from curri_plugins.judges.reward_model import RewardInputs, is_from_reward_trainer
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.plugins.resolve import check_options


class RewardServer:
    """A judge whose reward is the raw logit of a reward model that vLLM serves.

    Args:
        endpoint: `"classify"`, or `"pooling"` for a model that gives a reward at every token.
        cache_dir: The folder in which rewards are cached. They are cached only if `revision` is given.
        max_failure_rate: The fraction of requests that may fail before an error is raised.
        input_format: How the prompt and the completion are combined, as for `RewardModel`.
        tokenizer: The reward model's tokenizer, which determines the format for plain-text prompts. By default it is
            loaded by the name of the served model.
        **connection: The options of `Server`, of which `base_url` is required.

    Example:
        ```python
        judge = {"name": "reward_server", "base_url": "http://localhost:8000/v1"}
        ```
    """

    reads_reasoning = False

    @checked
    def __init__(
        self,
        endpoint: Literal["classify", "pooling"] = "classify",
        cache_dir: str | os.PathLike[str] | None = None,
        max_failure_rate: float = 0.5,
        input_format: Literal["auto", "chat", "text", "text_with_eos"] = "auto",
        tokenizer: Any = None,
        **connection: Any,
    ) -> None:
        check_options("The judge 'reward_server'", Server, connection)
        root = str(connection["base_url"]).rstrip("/").removesuffix("/v1")  # Neither endpoint is under /v1.
        connection["base_url"] = f"{root}/v1"
        self._server = Server(**connection)
        self._path = f"{root}/{endpoint}"
        self._format = input_format
        self._tokenizer = tokenizer or self._server.model
        server_key = self._server.cache_key()
        self._verdicts = VerdictCache([server_key, endpoint] if server_key else None, cache_dir, max_failure_rate)
        if all(event_loop.wait_for(self._reward({"input": text})) == 1 for text in ("a", "b c")):
            raise CurriError(
                f"{self._path} gives 1 for any text: it takes a softmax over one class, and ignores use_activation. "
                "Use a vLLM that knows that field."
            )
        self._has_shown_input = False

    def cache_key(self) -> Any:
        return [self._verdicts.identity, self._format] if self._verdicts.identity else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._verdicts.failures.warn()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[float | None]:
        texts = map(escape_special_tokens, map(plain_text, completions))
        questions = [self._request_body(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
        if questions and not self._has_shown_input:
            self._has_shown_input = True
            ranks.notify(f"The reward server's first input: {questions[0]!s:.600}")
        return self._verdicts.get(questions, self._ask)

    def _request_body(self, prompt: Text, response: str) -> dict[str, Any]:
        kind: str = self._format
        if kind == "auto":
            kind = self._inputs.format_for(prompt) if isinstance(prompt, str) else "chat"
        if kind == "chat":
            answer = response.strip() if isinstance(prompt, str) else response
            return {"messages": [*as_messages(prompt, "user"), *as_messages(answer, "assistant")]}
        if kind == "pair":
            raise CurriError(
                "The served model reads a pair of texts, which this endpoint does not take. Use reward_model."
            )
        text = prompt + response if isinstance(prompt, str) else f"{plain_text(prompt)}\n\n{response}"
        if kind == "text_with_eos":
            text += self._chat_tokenizer.tokenizer.eos_token
        return {"input": text}

    @functools.cached_property
    def _chat_tokenizer(self) -> ChatTokenizer:
        try:
            return open_chat_tokenizer(self._tokenizer)
        except CurriError:
            raise CurriError(
                f"The files of {self._tokenizer!r} are not available, so its input format for a plain-text prompt is "
                "unknown. Give the judge its tokenizer, or input_format='chat', or 'text' if it was trained without "
                "an end token."
            ) from None

    @functools.cached_property
    def _inputs(self) -> RewardInputs:
        name = getattr(self._tokenizer, "name_or_path", self._tokenizer)
        return RewardInputs(
            self._chat_tokenizer, "auto", sys.maxsize, is_scalar=True, from_reward_trainer=is_from_reward_trainer(name)
        )

    def _ask(self, questions: list[Any], keep: Keep) -> list[Verdict]:
        async def ask(question: dict[str, Any]) -> float:
            return keep(question, await self._reward(question))

        return self._server.map(ask, questions)

    async def _reward(self, question: dict[str, Any]) -> float:
        try:
            return await self._server.post(self._path, {**question, "use_activation": False}, _read_reward)
        except NoAnswer as refusal:
            if not re.search("maximum (context|model) length", str(refusal)):
                raise
            raise NoAnswer(
                f"{refusal} To judge the end of a long conversation, add "
                "request: {truncate_prompt_tokens: -1, truncation_side: left}."
            ) from None


def _read_reward(answer: Any) -> float:
    result = answer["data"][0]
    values = result["probs"] if "probs" in result else result["data"]
    if isinstance(values[-1], list):  # There is a reward for every token.
        values = values[-1]
    if not all(map(math.isfinite, values)) or len(values) != 1:
        raise NoAnswer(f"The server gave {values!r:.80}, where a scalar reward model gives one finite number.")
    return float(values[0])
