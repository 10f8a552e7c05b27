"""A chat template, applied as the trainer applies it; and what can be learnt about it by rendering a probe."""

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
from curri_plugins.base.text import TAGS, Row, tools_in

Messages = Sequence[dict[str, Any]]

_PROBE = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "an answer"}]
_SHAPES_TO_CHECK = 1000
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ '' if loop.first else '\\n\\n' }}{{ message.role | capitalize }}:"
    "{% if message.content %} {{ message.content }}{% endif %}"
    "{% if message.tool_calls %} {{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{{ '\\n\\nAssistant:' if add_generation_prompt else '' }}"
)
"""For a base model, which has none of its own."""
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@contextmanager
def explaining_refusals(owner: str = "model") -> Iterator[None]:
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
    def __init__(self, processing_class: Any, owner: str = "model") -> None:
        """`owner` names the model in messages."""
        self._processing_class, self._owner = processing_class, owner
        self._tokenizer = getattr(processing_class, "tokenizer", processing_class)
        self.text = getattr(processing_class, "chat_template", None)
        self._checked: set[Any] = set()
        self._reported: set[str] = set()

    def encode(self, messages: Messages, row: Row, add_generation_prompt: bool = False) -> list[int]:
        """`row` gives the tools and the template's arguments."""
        self.check_renders(messages, row)
        with explaining_refusals(self._owner):
            options = {"add_generation_prompt": add_generation_prompt, "tokenize": True, "return_dict": True}
            ids = self._apply(messages, row, **options)["input_ids"]
        return [*map(int, ids[0])] if isinstance(self._processing_class, ProcessorMixin) else ids

    def check_renders(self, messages: Messages, row: Row) -> None:
        """Warn of a message, or of tools, that the template turns into nothing. Each pattern of roles is tried once."""
        shape = (*((m.get("role"), bool(m.get("content")), bool(m.get("tool_calls"))) for m in messages),)
        if self.text is None or (key := (shape, bool(row.get("tools")))) in self._checked:
            return
        if len(self._checked) < _SHAPES_TO_CHECK:
            self._checked.add(key)
            with explaining_refusals(self._owner):
                lost = [what for what in self._unrendered(messages, row) if what not in self._reported]
            self._reported.update(lost)
            for what in dict.fromkeys(lost):
                ranks.warn(
                    f"The {self._owner}'s chat template renders nothing for {what}, so the model will not see that."
                )

    def dropped_text(self, row: Row, response: Messages) -> str | None:
        """The first of a response's text that the template leaves out, as many do with reasoning.

        Templates go by tags, fields and turns, so a response of one turn of plain text is not rendered.
        """
        own = [message for message in response if message.get("role") == "assistant"]
        texts = [text for m in own for name in ("content", *_REASONING_FIELDS) if isinstance(text := m.get(name), str)]
        is_plain = len(response) == len(texts) == 1 and not response[0].get("tool_calls") and not _TAG.search(texts[0])
        if self.text is None or is_plain:
            return None
        with explaining_refusals(self._owner):
            before, whole = (self._render(each, row) for each in (row["prompt"], [*row["prompt"], *response]))
        rendered = " ".join(whole[len(os.path.commonprefix([before, whole])) :].split())  # noqa: RUF071
        pieces = (" ".join(piece.split()) for text in texts for piece in _TAG.split(text))
        return next((piece for piece in pieces if piece not in rendered), None)

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The added token with which the template ends the assistant's last turn."""
        with suppress(jinja2.TemplateError):
            if self.text is None:
                return None
            if helper := getattr(chat_template_utils, "get_chat_template_end_of_turn_token_id", None):
                return helper(self._processing_class)
            after = self._render(_PROBE, {}).partition(_PROBE[-1]["content"])[2].rstrip()
            last = self._tokenizer(after, add_special_tokens=False).input_ids[-1:]
            return next((token for token in last if token in self._tokenizer.added_tokens_decoder), None)
        return None

    @functools.cached_property
    def turn_markers(self) -> list[str]:
        """The added tokens with which the template frames a turn, where the tokenizer does not call them special."""
        rendered = ""
        for system in ([], [{"role": "system", "content": "a rule"}]) if self.text else ():
            with suppress(jinja2.TemplateError):
                rendered += self._render([*system, *_PROBE, *_PROBE], {})
        added = [token.content for token in self._tokenizer.added_tokens_decoder.values() if not token.special]
        # A plain word may be an added token too.
        return [t for t in added if t in rendered and t.strip() and not t.strip().isalnum() and t not in TAGS]

    def parse_answer(self, prompt_ids: Sequence[int], token_ids: Sequence[int]) -> str | None:
        """The answer after the reasoning. None if there is no reasoning, or TRL cannot parse this template's."""
        if self._parser is None:
            return None
        try:
            message = chat_template_utils.parse_response(self._parser, [*token_ids], prefix=[*prompt_ids])
        except TypeError:  # Early releases of TRL 1 take no prefix, without which an opened block is missed.
            return None
        has_reasoning = message.get("reasoning_content") or message.get("thinking")
        return message["content"] if has_reasoning and not message.get("tool_calls") else None

    @functools.cached_property
    def _parser(self) -> Any:
        """A copy, since the trainer would save a response template along with the user's tokenizer."""
        parser = copy.copy(self._tokenizer)
        parser.chat_template = self.text
        if getattr(parser, "response_template", None) or getattr(parser, "response_schema", None):
            return parser
        with suppress(ValueError):  # A template that TRL does not know.
            return chat_template_utils.add_response_schema(parser)
        return None

    def _unrendered(self, messages: Messages, row: Row) -> Iterator[str]:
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

    def _render(self, messages: Messages, row: Row) -> str:
        return self._apply(messages, row, tokenize=False)

    def _apply(self, messages: Messages, row: Row, **options: Any) -> Any:
        messages = [*messages]
        if isinstance(self._processing_class, ProcessorMixin):
            messages = data_utils.prepare_multimodal_messages(messages, images=[])
        if self.text is None:
            options["chat_template"] = PLAIN_TEMPLATE
        options = {"tools": tools_in(row), **(row.get("chat_template_kwargs") or {}), **options}
        return self._processing_class.apply_chat_template(messages, **options)


def split_off_prompt(row: dict[str, Any]) -> dict[str, Any]:
    """The prompt that TRL finds in a row whose `chosen` and `rejected` both begin with it."""
    from trl import extract_prompt

    return extract_prompt(row)
