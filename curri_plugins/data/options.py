"""Options for reading data. The command-line flags derive from them, so this module must not import `datasets`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from curri_plugins.base.checks import checked, setting
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.plugins.resolve import Spec

# The names in `columns=` that may also refer to a field of each item in a list of responses.
RESPONSE_FIELDS = ("response", "score", "rank")
# The standard column names, which are the valid keys of `columns=`.
_STANDARD_COLUMNS = (
    *("prompt", "instruction", "input", "system", "history", "context", "tools", "category"),
    *("chosen", "rejected", "score_chosen", "score_rejected", "response_a", "response_b", "winner"),
    *("responses", "scores", *RESPONSE_FIELDS, "answer", "choices"),
)

Columns = Mapping[str, str | None]
Quoting = Literal["auto", "csv", "none"]


@checked
@dataclass(frozen=True)
class ReadingOptions:
    """How to read a source's rows. `load_preferences` and `online_dataset` describe the options."""

    split: str | None = None
    columns: Columns | None = setting(
        None, "maps standard column names to yours: '{prompt: question.text, score: grade}'"
    )
    chat: bool = setting(False, "convert plain text to chat messages, so that the chat template is applied")
    encoding: str = setting("utf-8", "the encoding of a text file")
    chat_template_kwargs: Mapping[str, Any] | None = setting(
        None, "arguments for the chat template: '{enable_thinking: false}'"
    )
    quoting: Quoting = setting(
        "auto", "how to read quotes in a table: csv if they enclose cells, or none if they are text"
    )
    count_from: int | None = setting(None, "0 or 1: the number of the first option, in a multiple-choice answer")
    # If given, only this many rows of the source are read.
    first_rows: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping | None):
            raise CurriError(
                f"columns={self.columns!r} must be a dict from standard column names to your column names: "
                "{'prompt': 'question'}."
            )
        for target, path in (self.columns or {}).items():
            if path is not None and target not in _STANDARD_COLUMNS:
                hint = suggest(target, _STANDARD_COLUMNS)
                raise CurriError(
                    f"columns= maps standard column names to yours, and {target!r} is not a standard name. {hint}"
                )
        if self.count_from is not None and (type(self.count_from) is not int or self.count_from not in (0, 1)):
            raise CurriError(f"count_from={self.count_from!r} must be 0 or 1.")
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise CurriError("chat_template_kwargs must be a dict, such as {'enable_thinking': False}.")


@dataclass(frozen=True)
class PairOptions:
    """How to turn a source's rows into pairs. `load_preferences` describes the options."""

    pairs: str = setting("auto", "how to pair ranked responses: auto, top, best_worst, adjacent, all, balanced or list")
    keep: Sequence[str] = setting((), "other columns to keep")
    reader: Spec | None = setting(None, "a reader plugin (default: chosen from the column names)")
    filters: Sequence[Spec] = setting((), "filters that drop rows: duplicate, contradiction, empty, rip and others")
    # Columns to carry over like `keep`, but which the user has not named.
    carry: Sequence[str] = ()
    # Whether `pairs="list"` also accepts data that has only pairs.
    pairs_will_do: bool = False
    # Whether to read the list from rows that have both a pair and a list.
    prefers_lists: bool = False
