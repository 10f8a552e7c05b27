"""A scalar reward model behind a server."""

import math
import os
import re
from collections.abc import Sequence
from typing import Any, Self

from curri_plugins.errors import check_choice
from curri_plugins.generation.text import as_messages, plain_text
from curri_plugins.judges.verdicts import Report, Verdicts
from curri_plugins.plugins.protocols import Text
from curri_plugins.plugins.resolve import check_options
from curri_plugins.server import NoAnswer, Server


class RewardServer:
    """Asks vLLM's `/classify`, or for a model with a reward at every token its `/pooling`, for the raw logit."""

    def __init__(
        self, endpoint: str = "classify", cache_dir: str | os.PathLike[str] | None = None, **connection: Any
    ) -> None:
        check_choice("endpoint", endpoint, ("classify", "pooling"))
        check_options("The judge 'reward_server'", Server, connection)
        root = str(connection["base_url"]).rstrip("/").removesuffix("/v1")  # These two are not under /v1.
        connection["base_url"] = f"{root}/v1"
        self._server, self._path = Server(**connection), f"{root}/{endpoint}"
        self._verdicts = Verdicts([self._server.cache_key(), endpoint], cache_dir)
        self._reward({"input": "a"})

    def cache_key(self) -> Any:
        return self._verdicts.identity

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._verdicts.warn_of_failures()

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text]) -> list[float | None]:
        questions = [
            {"input": prompt + text}
            if isinstance(prompt, str)
            else {"messages": [*prompt, *as_messages(text, "assistant")]}
            for prompt, text in zip(prompts, map(_as_mere_text, completions), strict=True)
        ]
        return self._verdicts.get(questions, self._ask)

    def _ask(self, questions: list[Any], report: Report) -> None:
        def ask(place: int) -> None:
            try:
                report(place, self._reward(questions[place]))
            except NoAnswer as failure:
                report(place, failure)

        self._server.map(ask, range(len(questions)))

    def _reward(self, question: dict[str, Any]) -> float:
        return self._server.post(self._path, {**question, "use_activation": False}, _read_reward)


def _as_mere_text(completion: Text) -> str:
    """We cannot see the server's tokenizer, so whatever looks like a special token is broken by a space."""
    return re.sub(r"<(?=[|｜]|/?(s|bos|eos|\w+_\w+)>)|\[(?=/?(INST|SEP|CLS)\])", r"\g<0> ", plain_text(completion))


def _read_reward(answer: Any) -> float:
    result = answer["data"][0]
    values = result["probs"] if "probs" in result else result["data"]
    values = values[-1] if isinstance(values[-1], list) else values
    if len(values) != 1 or not math.isfinite(values[0]):
        raise NoAnswer(f"The server gave {values!r:.80}, where a scalar reward model gives one finite number.")
    return float(values[0])
