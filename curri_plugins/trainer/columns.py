"""Without the trainer, we see score columns only by turning `remove_unused_columns` off. This undoes the harm."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from curri_plugins.errors import CurriError
from curri_plugins.trainer import feed
from curri_plugins.trainer.reference import ATTACH
from curri_plugins.weights import adapters

_TRL_COLUMNS = (
    *("prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "completion_mask", "assistant_masks"),
    *("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "margin", "seq_lengths"),
)


def minds_extra_columns(collate: Any) -> bool:
    """TRL's collators pick the columns that they need."""
    return not type(collate).__module__.startswith("trl.")


def hide_unused(loader: Any, model: Any, args: Any) -> None:
    """Serve the columns that the trainer would have left."""
    base = model.get_base_model() if adapters.is_peft(model) else model
    used = {*inspect.signature(base.forward).parameters, "label", "label_ids", *(args.label_names or ()), *_TRL_COLUMNS}
    hidden = [column for column in loader.dataset.column_names if column not in used]
    feed.serve(loader, loader.dataset.remove_columns(hidden), _Guarded(loader.collate_fn, hidden))


@dataclass
class _Guarded:
    """A subclass of a trainer may keep more columns than we know of. Its collator must not miss one in silence."""

    collate: Callable[..., Any]
    hidden: list[str]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        return self.collate([_Row(row, self.hidden) for row in rows])


class _Row(dict[str, Any]):
    def __init__(self, values: Any = (), hidden: Any = ()) -> None:
        super().__init__(values)
        self._hidden = hidden

    def __missing__(self, column: str) -> Any:
        if column in self._hidden:
            raise CurriError(f"The collator reads {column!r}, and we cannot tell if the trainer keeps it: {ATTACH}.")
        raise KeyError(column)

    def get(self, column: str, default: Any = None) -> Any:
        return self[column] if column in self or column in self._hidden else default
