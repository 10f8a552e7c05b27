"""Applies a chat template as the trainer does, and inspects the template by rendering probe conversations."""

import copy
import functools
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jinja2
from transformers import ProcessorMixin
from trl import chat_template_utils, data_utils

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import REASONING_TAGS, Row, tools_in

_Messages = Sequence[dict[str, Any]]
# The fallback for base models, which have no chat template.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}{{ message.role | capitalize }}:"
    "{% if message.content %} {{ message.content }}{% endif %}"
    "{% if message.tool_calls %} {{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)

_PROBE_CHAT = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}]
# The most patterns of roles that `ChatTemplate.check_renders` tries.
_MAX_PATTERNS_TO_CHECK = 1000
# Matches markup such as `<think>` or `[/INST]`.
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@contextmanager
def explaining_template_errors(owner: str = "model") -> Iterator[None]:
    """Turn an error raised by a chat template into a `CurriError`. `owner` names the model in the message."""
    try:
        yield
    except jinja2.TemplateError as error:
        raise CurriError(
            f"The {owner}'s chat template refuses a conversation: {error}. Change the messages (columns={{'system': "
            "None} leaves a system column out), or use another template."
        ) from error
    except TypeError as error:
        if not any(frame.filename == "<template>" for frame in traceback.extract_tb(error.__traceback__)):
            raise
        raise CurriError(
            f"The {owner}'s chat template cannot render a conversation: {error}. If it has tool calls, their "
            "arguments must be in the form that the template takes."
        ) from error


class ChatTemplate:
    """The chat template of a tokenizer or processor. `owner` names the model in errors and warnings."""

    def __init__(self, processing_class: Any, owner: str = "model") -> None:
        self._processing_class = processing_class
        self._owner = owner
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self.text = getattr(processing_class, "chat_template", None)
        self._checked_patterns: set[Any] = set()
        self._reported: set[str] = set()

    def encode(self, messages: _Messages, row: Row, add_generation_prompt: bool = False) -> list[int]:
        """Return the token ids of `messages`, using the `tools` and `chat_template_kwargs` of `row`."""
        self.check_renders(messages, row)
        with explaining_template_errors(self._owner):
            options = {"add_generation_prompt": add_generation_prompt, "tokenize": True, "return_dict": True}
            ids = self._apply(messages, row, **options)["input_ids"]
        return [*map(int, ids[0])] if isinstance(self._processing_class, ProcessorMixin) else ids

    def check_renders(self, messages: _Messages, row: Row) -> None:
        """Warn if the template drops a message or the tools. Each pattern of roles is checked only once."""
        roles = tuple((m.get("role"), bool(m.get("content")), bool(m.get("tool_calls"))) for m in messages)
        if self.text is None:
            return
        pattern = (roles, bool(row.get("tools")))
        if pattern in self._checked_patterns or len(self._checked_patterns) >= _MAX_PATTERNS_TO_CHECK:
            return
        self._checked_patterns.add(pattern)
        with explaining_template_errors(self._owner):
            lost = [part for part in self._unrendered_parts(messages, row) if part not in self._reported]
        self._reported.update(lost)
        for part in dict.fromkeys(lost):
            ranks.warn(
                f"The {self._owner}'s chat template renders nothing for {part}, so the model will not see that. Use "
                "another template, or change the data."
            )

    def dropped_text(self, row: Row, response: _Messages) -> str | None:
        """Return the first piece of a response's text that the template drops, as many do with reasoning.

        Templates decide what to drop by tags, fields and turns, so a single turn of plain text is not checked.
        """
        turns = [message for message in response if message.get("role") == "assistant"]
        values = [turn.get(name) for turn in turns for name in ("content", *_REASONING_FIELDS)]
        texts = [value for value in values if isinstance(value, str)]
        is_plain = len(response) == len(texts) == 1 and not response[0].get("tool_calls") and not _TAG.search(texts[0])
        if self.text is None or is_plain:
            return None
        with explaining_template_errors(self._owner):
            prompt_only = self._render(row["prompt"], row)
            whole = self._render([*row["prompt"], *response], row)
        response_start = len(os.path.commonprefix([prompt_only, whole]))  # noqa: RUF071
        rendered = " ".join(whole[response_start:].split())
        pieces = (" ".join(piece.split()) for text in texts for piece in _TAG.split(text))
        return next((piece for piece in pieces if piece not in rendered), None)

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The id of the added token with which the template ends the assistant's last turn, if there is one."""
        with suppress(jinja2.TemplateError):
            if self.text is None:
                return None
            if helper := getattr(chat_template_utils, "get_chat_template_end_of_turn_token_id", None):
                return helper(self._processing_class)
            after = self._render(_PROBE_CHAT, {}).partition(_PROBE_CHAT[-1]["content"])[2].rstrip()
            last = self._tokenizer(after, add_special_tokens=False).input_ids[-1:]
            return next((token for token in last if token in self._tokenizer.added_tokens_decoder), None)
        return None

    @functools.cached_property
    def turn_markers(self) -> list[str]:
        """The added tokens that delimit turns in the template, but that the tokenizer does not mark as special."""
        rendered = ""
        if self.text:
            for system in ([], [{"role": "system", "content": "a rule"}]):
                with suppress(jinja2.TemplateError):
                    rendered += self._render([*system, *_PROBE_CHAT, *_PROBE_CHAT], {})
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values() if not token.special]
        # A plain word may be an added token too.
        return [t for t in added if t in rendered and t.strip() and not t.strip().isalnum() and t not in REASONING_TAGS]

    def parse_answer(self, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> str | None:
        """Return the answer after the reasoning, or None if there is no reasoning or TRL cannot parse it."""
        if self._parser is None:
            return None
        try:
            message = chat_template_utils.parse_response(self._parser, [*token_ids], prefix=[*prompt_ids])
        except TypeError:  # Early TRL 1.x has no `prefix`, so it would miss a block that the prompt opens.
            return None
        has_reasoning = message.get("reasoning_content") or message.get("thinking")
        return message["content"] if has_reasoning and not message.get("tool_calls") else None

    @functools.cached_property
    def _parser(self) -> Any:
        """A tokenizer that can parse responses, or None if TRL does not know the template.

        This is a copy, because the trainer would otherwise save the response template with the user's tokenizer.
        """
        parser = copy.copy(self._tokenizer)
        parser.chat_template = self.text
        if getattr(parser, "response_template", None) or getattr(parser, "response_schema", None):
            return parser
        with suppress(ValueError):
            return chat_template_utils.add_response_schema(parser)
        return None

    def _unrendered_parts(self, messages: _Messages, row: Row) -> Iterator[str]:
        """Yield a description of each part of the conversation that leaves no trace in the rendered text."""
        marked = [m | {"content": f"curri{n}probe"} if m.get("content") else m for n, m in enumerate(messages)]
        rendered = self._render(marked, row)
        for number, message in enumerate(marked):
            if message.get("content") and not message.get("tool_calls") and message["content"] not in rendered:
                yield f"a message with the role {message.get('role')!r}"
            elif message.get("tool_calls") and not message.get("content"):
                silent = {"role": message.get("role"), "content": ""}
                with suppress(jinja2.TemplateError):
                    if self._render([*marked[:number], silent, *marked[number + 1 :]], row) == rendered:
                        yield "a message's tool_calls"
        if tools_in(row) and self._render(marked, {**row, "tools": None}) == rendered:
            yield "the column 'tools'"

    def _render(self, messages: _Messages, row: Row) -> str:
        return self._apply(messages, row, tokenize=False)

    def _apply(self, messages: _Messages, row: Row, **options: Any) -> Any:
        messages = [*messages]
        if isinstance(self._processing_class, ProcessorMixin):
            messages = data_utils.prepare_multimodal_messages(messages, images=[])
        if self.text is None:
            options["chat_template"] = PLAIN_TEMPLATE
        options = {"tools": tools_in(row), **(row.get("chat_template_kwargs") or {}), **options}
        return self._processing_class.apply_chat_template(messages, **options)


def split_off_prompt(row: dict[str, Any]) -> dict[str, Any]:
    """Extract the prompt that a row's `chosen` and `rejected` both begin with, as TRL does."""
    from trl import extract_prompt

    return extract_prompt(row)
