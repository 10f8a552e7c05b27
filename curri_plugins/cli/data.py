"""The commands that prepare data: `curri audit` and `curri score`."""

import argparse
import inspect
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.text import DIFFICULTY_COLUMNS, as_table
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.curriculum.scoring import open_scoring, with_scores
from curri_plugins.data.auditing.audit import audit
from curri_plugins.data.auditing.page import audit_rows
from curri_plugins.data.prompts import holds_preferences, read_prompts
from curri_plugins.data.table import OUTPUT_FORMATS, write_dataset
from curri_plugins.recipes import config, inputs
from curri_plugins.recipes.settings import given
from curri_plugins.settings import CurriculumSettings

# Number of examples that are printed for each finding of an audit.
_EXAMPLES_SHOWN = 2


def audit_command(options: argparse.Namespace) -> tuple[Any, str]:
    config.join()
    settings = given(options, *inspect.signature(audit).parameters)
    if "model_name_or_path" in options:
        folder = Path(options.model_name_or_path)
        has_weights = any(folder.glob("*.safetensors")) or any(folder.glob("*model*.bin"))
        is_tokenizer = (folder / "tokenizer_config.json").exists() and not has_weights
        settings["tokenizer" if is_tokenizer else "model"] = options.model_name_or_path
    settings.setdefault("page", Path(settings.get("output", "")).parent / f"{inputs.stem(options.data)}.audit.html")
    result = audit(options.data, **settings)
    return result, _describe_audit(result)


def score_command(options: argparse.Namespace) -> tuple[Any, str]:
    output = Path(getattr(options, "output", f"{inputs.stem(options.data)}.scored.jsonl"))
    if output.suffix.lower() not in OUTPUT_FORMATS or output.resolve() == Path(options.data).resolve():
        raise CurriError(f"--output {output} must be a .jsonl or .parquet file, other than the data.")
    config.join()
    options.groups = False
    curriculum = CurriculumConfig(CurriculumSettings(**given(options, "prompt_scorer", "pair_scorer", "cache_dir")))
    reading = inputs.reading_options(options)
    if "reader" in options or holds_preferences(options.data, reading):
        dataset = inputs.read_pairs(options.data, reading, options)
        pair_scorer = curriculum.choose_pair_scorer(set(dataset.column_names) - set(DIFFICULTY_COLUMNS))
    elif unused := given(options, "pairs", "pair_scorer", "keep", "filters"):
        raise CurriError(f"The data holds only prompts, so --{next(iter(unused))} has no effect. Remove it.")
    else:
        dataset = read_prompts(options.data, reading).remove_columns(["chosen", "rejected"])
        pair_scorer = None
    scorers = dict(zip(DIFFICULTY_COLUMNS, (curriculum.prompt_scorer, pair_scorer), strict=True))
    model = getattr(options, "model_name_or_path", None)
    scoring = open_scoring(model, None, options.seed, curriculum.settings.cache_dir, list(scorers.values()))
    added = {column: scorer for column, scorer in scorers.items() if scorer}
    for column, scorer in added.items():
        dataset = with_scores(dataset, column, scorer, scoring)
    ranks.on_main(lambda: write_dataset(dataset, output))
    quantiles = {column: np.quantile(dataset[column][:], [0, 0.5, 1]).tolist() for column in added}
    lines = [f"  {column}: {low:.4g} to {high:.4g}, median {mid:.4g}" for column, (low, mid, high) in quantiles.items()]
    ranges = {column: dict(zip(("min", "median", "max"), values, strict=True)) for column, values in quantiles.items()}
    result = {"output": str(output), "rows": len(dataset), "columns": ranges}
    return result, "\n".join([f"Wrote {len(dataset):,} rows to {output}", *lines])


def _describe_audit(result: dict[str, Any]) -> str:
    lines = []
    for name, finding in result["findings"].items():
        if finding["count"]:
            rows = "row" if finding["count"] == 1 else "rows"
            lines.append(f"{finding['count']:,} {rows}: {finding['title']} ({name}, {finding['severity']})")
            lines += textwrap.wrap(
                f"{finding['why']} {finding['fix']}", 110, initial_indent="  ", subsequent_indent="  "
            )
            lines += [*map(_describe_example, finding["examples"][:_EXAMPLES_SHOWN]), ""]
    if not lines:
        lines = ["No problems were found.", ""]
    more = "More examples" if result["reader"] == "questions" else "More examples, and plots"
    lines += [as_table(audit_rows(result)), "", f"{more}: {result['page']}"]
    return "\n".join(lines)


def _describe_example(example: dict[str, Any]) -> str:
    """Format an example on one line. `repr` keeps control characters in the data from reaching the terminal."""
    texts = [example["prompt"], *(each["text"] for each in example["responses"][:2])] if example["prompt"] else []
    shown = [repr(text if len(text) <= 40 else f"{text[:40]}…") for text in texts]
    if example["note"]:
        shown.append(example["note"])
    return f"    {example['place']}: {'  '.join(shown)}"
