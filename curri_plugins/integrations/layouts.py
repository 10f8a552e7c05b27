"""Writes pairs in a planned order, for trainers that cannot use our callbacks.

Each trainer has a layout: the format of its rows, and the settings that stop it from shuffling them.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import IMAGE_COLUMNS, Row, as_messages, is_chat, plain_text, tools_in
from curri_plugins.data.table import build_dataset, write_dataset

_SIDES = ("chosen", "rejected")

# The file in which LLaMA-Factory lists the datasets of a folder.
_DATASET_INFO = "dataset_info.json"


@dataclass(frozen=True)
class Layout:
    """The data format of one trainer."""

    convert: Callable[[Row], Row]
    settings: Callable[[Path, Row], str]
    """Returns the trainer settings that keep the order, given the path of the file and the first row."""
    is_chat: bool = False
    """Whether the trainer puts every prompt into a chat template."""


def check_fit(rows: Any, layout: str) -> None:
    """Raise an error if a row cannot be written in `layout`. Call this before spending time on scoring."""
    if IMAGE_COLUMNS & set(rows.column_names):
        raise CurriError("--output cannot write images. With TRL, use CurriculumCallback on them.")
    for row in rows:
        try:
            if LAYOUTS[layout].is_chat and plain_text(row["prompt"]).rstrip().endswith("\n\nAssistant:"):
                raise CurriError(
                    "A transcript would be put into a chat template as one turn. Convert it to a list of messages."
                )
            LAYOUTS[layout].convert(row)
        except CurriError as error:
            raise CurriError(f"{error} Remove the rows like {str(row['prompt'])[:100]}, or use --layout trl.") from None


def write_in_order(rows: Any, order: Sequence[int], layout: str, path: Path) -> dict[str, Any]:
    """Write the rows in `order` to `path`. Return a summary, with the settings that the trainer needs."""
    info = _dataset_info(path) if layout == "llama_factory" else None
    write_dataset(build_dataset(map(LAYOUTS[layout].convert, rows.select(order))), path)
    if info:
        files.write_bytes(path.with_name(_DATASET_INFO), json.dumps(info, indent=2, ensure_ascii=False).encode())
    settings = LAYOUTS[layout].settings(path, rows[0])
    return {"path": str(path), "layout": layout, "pairs": len(order), "settings": settings}


def _dataset_info(path: Path) -> dict[str, Any]:
    """Return LLaMA-Factory's list of the datasets in the folder of `path`, with this dataset added."""
    listing = path.with_name(_DATASET_INFO)
    try:
        known = dict(json.loads(listing.read_bytes())) if listing.exists() else {}
    except (ValueError, TypeError):
        raise CurriError(
            f"{listing} is not a JSON object, so the dataset cannot be added to it. Correct or move it."
        ) from None
    if path.stem in known and known[path.stem].get("file_name") != path.name:
        raise CurriError(f"{listing} has another dataset named {path.stem!r}. Give the output another name.")
    columns = {"messages": "conversations", "chosen": "chosen", "rejected": "rejected", "tools": "tools"}
    return known | {path.stem: {"file_name": path.name, "formatting": "sharegpt", "ranking": True, "columns": columns}}


def _to_openrlhf(row: Row) -> Row:
    _check_lacks_columns(row, "OpenRLHF", "tools", "chat_template_kwargs")
    return {name: row[name] for name in ("prompt", *_SIDES)}


def _to_llama_factory(row: Row) -> Row:
    """Convert a row to LLaMA-Factory's `sharegpt` format.

    Turns that do not alternate raise an error, because LLaMA-Factory would skip such a conversation.
    """
    _check_lacks_columns(row, "LLaMA-Factory", "chat_template_kwargs")
    speakers = {"system": "system", "user": "human", "assistant": "gpt", "tool": "observation"}

    def turn(message: Row) -> Row:
        if calls := [call.get("function", call) for call in message.get("tool_calls") or ()]:
            if message.get("content"):
                raise CurriError("LLaMA-Factory has no turn that holds both text and a tool call.")
            value = calls if len(calls) > 1 else calls[0]
            return {"from": "function_call", "value": json.dumps(value, ensure_ascii=False)}
        if message["role"] not in speakers or not isinstance(message["content"], str):
            raise CurriError(f"LLaMA-Factory takes text from the roles {', '.join(speakers)}.")
        return {"from": speakers[message["role"]], "value": message["content"]}

    prompt = [*map(turn, as_messages(row["prompt"], "user"))]
    chosen, rejected = ([*map(turn, as_messages(row[side], "assistant"))] for side in _SIDES)
    dialogue = prompt[1:] if prompt[0]["from"] == "system" else prompt
    is_input = [each["from"] in ("human", "observation") for each in dialogue]
    alternates = is_input == [True, False] * (len(is_input) // 2) + [True]
    if not alternates or len(chosen) != 1 or len(rejected) != 1:
        raise CurriError("LLaMA-Factory needs turns that alternate, and a response of one turn.")
    tools = [tool.get("function", tool) for tool in tools_in(row) or ()]
    described = json.dumps(tools, ensure_ascii=False) if tools else ""
    return {"conversations": prompt, "chosen": chosen[0], "rejected": rejected[0], "tools": described}


def _to_ms_swift(row: Row) -> Row:
    _check_lacks_columns(row, "ms-swift", "tools", "chat_template_kwargs")
    prompt = as_messages(row["prompt"], "user")
    chosen, rejected = (as_messages(row[side], "assistant") for side in _SIDES)
    if len(chosen) != 1 or len(rejected) != 1 or any(turn.get("tool_calls") for turn in (*prompt, *chosen, *rejected)):
        raise CurriError("The layout for ms-swift holds a response of one turn, and no tool calls.")
    return {"messages": [*prompt, *chosen], "rejected_response": rejected[0]["content"]}


def _check_lacks_columns(row: Row, trainer: str, *columns: str) -> None:
    for column in columns:
        if row.get(column):
            raise CurriError(f"The layout for {trainer} has no place for {column}.")


# The layouts, by the name that `--layout` takes. The table comes last because it refers to the functions above.
LAYOUTS = {
    "trl": Layout(dict, lambda path, row: "Set train_sampling_strategy='sequential' and num_train_epochs=1."),
    "llama_factory": Layout(
        _to_llama_factory,
        lambda path, row: (
            f"Set dataset_dir: {path.parent}, dataset: {path.stem}, disable_shuffling: true and num_train_epochs: 1. "
            "Leave out val_size and streaming, which shuffle too."
        ),
        is_chat=True,
    ),
    "ms_swift": Layout(
        _to_ms_swift,
        lambda path, row: (
            f"Pass --dataset {path} --dataset_shuffle false --train_dataloader_shuffle false --split_dataset_ratio 0 "
            "--num_train_epochs 1."
        ),
        is_chat=True,
    ),
    "openrlhf": Layout(
        _to_openrlhf,
        lambda path, row: (
            f"Pass --data.dataset {path} --data.prompt_key prompt "
            f"{'--data.apply_chat_template ' if is_chat(row) else ''}"
            "--train.max_epochs 1. OpenRLHF has no setting against shuffling: in its cli/train_dpo.py, change the "
            "second True of setup_dataloader(train_dataset, ...), which is shuffle, to False."
        ),
    ),
}
