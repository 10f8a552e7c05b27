"""What the trainer's `max_length` would cut, and what its chat template would drop."""

from collections.abc import Sequence
from typing import Any

from curri_plugins.base.checks import Count, checked
from curri_plugins.base.text import PROMPT_COLUMNS, Row
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.plugins.protocols import Example, Verdict


class Tokenized:
    """An example's sequences, as the trainer makes them."""

    def __init__(self, example: Example, chat_tokenizer: ChatTokenizer) -> None:
        self._example = example
        self.prompt, self.responses = chat_tokenizer.encode_responses(_prompt_row(example), example.responses)
        self.lengths = [len(self.prompt) + len(ids) for ids in self.responses]

    def truncated(self, max_length: int) -> list[int]:
        return [index for index, length in enumerate(self.lengths) if length > max_length]

    def identical_when_truncated(self, max_length: int) -> list[int]:
        """The responses that cannot then be told from another, which has another label."""
        alike: dict[Sequence[int], list[int]] = {}
        for index, ids in enumerate(self.responses):
            alike.setdefault(tuple(ids[: max(0, max_length - len(self.prompt))]), []).append(index)
        labels = [1, 0] if self._example.is_pair else self._example.scores or ()
        return [
            index
            for indices in alike.values()
            for index in indices
            if any(
                labels[index] != labels[other] and self.responses[index] != self.responses[other] for other in indices
            )
        ]


class _ByTokens:
    @checked
    def __init__(self, tokenizer: Any, max_length: Count = 1024) -> None:
        self._chat_tokenizer = tokenizer if isinstance(tokenizer, ChatTokenizer) else open_chat_tokenizer(tokenizer)
        self._max_length = max_length


class Truncated(_ByTokens):
    """A response that passes `max_length`, with its prompt."""

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).truncated(self._max_length)
        return dict.fromkeys(found, f"responses cut at max_length={self._max_length}")


class IdenticalWhenTruncated(_ByTokens):
    """Responses with different labels that differ only past `max_length`."""

    def __call__(self, example: Example) -> Verdict:
        found = Tokenized(example, self._chat_tokenizer).identical_when_truncated(self._max_length)
        return dict.fromkeys(found, f"responses that are identical within max_length={self._max_length}")


class DroppedByTemplate:
    """A response of which the chat template leaves text out, such as its reasoning."""

    def __init__(self, tokenizer: Any) -> None:
        self._template = (
            tokenizer if isinstance(tokenizer, ChatTokenizer) else open_chat_tokenizer(tokenizer)
        ).template

    def __call__(self, example: Example) -> Verdict:
        chats = [(index, text) for index, text in enumerate(example.responses) if isinstance(text, list)]
        found = [
            index for index, text in chats if example.prompt and self._template.dropped_text(_prompt_row(example), text)
        ]
        return dict.fromkeys(found, "responses of which the chat template drops text")


def _prompt_row(example: Example) -> Row:
    options = {name: example.record[name] for name in PROMPT_COLUMNS[1:] if example.record.get(name)}
    return options | {"prompt": example.prompt}
