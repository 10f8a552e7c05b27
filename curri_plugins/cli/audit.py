"""`curri audit`."""

import argparse
import inspect
import textwrap
from pathlib import Path
from typing import Any

from curri_plugins.base.text import as_table
from curri_plugins.data.auditing.audit import audit
from curri_plugins.data.auditing.page import audit_rows
from curri_plugins.training.recipes import inputs, launch
from curri_plugins.training.recipes.settings import given

_EXAMPLES_SHOWN = 2


def run(options: argparse.Namespace) -> tuple[Any, str]:
    launch.join()
    settings = given(options, *inspect.signature(audit).parameters)
    if "model_name_or_path" in options:
        folder = Path(options.model_name_or_path)
        is_tokenizer = (folder / "tokenizer_config.json").exists() and not any(folder.glob("*.safetensors"))
        is_tokenizer &= not any(folder.glob("*model*.bin"))
        settings["tokenizer" if is_tokenizer else "model"] = options.model_name_or_path
    settings.setdefault("page", Path(settings.get("output", "")).parent / f"{inputs.stem(options.data)}.audit.html")
    result = audit(options.data, **settings)
    return result, _as_text(result)


def _as_text(result: dict[str, Any]) -> str:
    lines = []
    for name, found in result["findings"].items():
        if found["count"]:
            rows = "row" if found["count"] == 1 else "rows"
            lines.append(f"{found['count']:,} {rows}: {found['title']} ({name}, {found['severity']})")
            lines += textwrap.wrap(f"{found['why']} {found['fix']}", 110, initial_indent="  ", subsequent_indent="  ")
            lines += [*map(_example, found["examples"][:_EXAMPLES_SHOWN]), ""]
    end = [as_table(audit_rows(result)), "", f"More examples, and plots: {result['page']}"]
    return "\n".join([*(lines or ["No fault was found.", ""]), *end])


def _example(example: dict[str, Any]) -> str:
    """`repr` keeps control characters in the data from reaching the terminal."""
    texts = [example["prompt"], *(each["text"] for each in example["responses"][:2])] if example["prompt"] else []
    shown = [repr(text if len(text) <= 40 else f"{text[:40]}…") for text in texts]
    return f"    {example['place']}: {'  '.join([*shown, *filter(None, [example['note']])])}"
