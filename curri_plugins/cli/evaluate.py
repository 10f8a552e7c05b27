"""The commands that measure a model: `curri evaluate` and `curri compare`."""

import argparse
import inspect
import textwrap
from pathlib import Path
from typing import Any

import datasets

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import Text, as_table, plain_text
from curri_plugins.data.reading import Reading
from curri_plugins.evaluation import origins
from curri_plugins.evaluation.comparing.compare import compare
from curri_plugins.evaluation.evaluate import evaluate
from curri_plugins.evaluation.questions import MAX_LENGTH, MAX_NEW_TOKENS
from curri_plugins.evaluation.report.figures import arm_table, describe_verdict, difference_rows, evaluation_rows
from curri_plugins.judges.answers.choosing import as_answer_judge
from curri_plugins.recipes import config, inputs
from curri_plugins.recipes.settings import given

# Number of prompts whose answers are printed.
_SAMPLES_SHOWN = 2
# The number of tokens of `max_length` that a run's own length limit leaves for the prompt.
_MIN_PROMPT_TOKENS = 512


def evaluate_command(options: argparse.Namespace) -> tuple[Any, str]:
    config.join()
    model = Path(options.model)
    checkpoint = identity.checkpoint_step(model)
    run_folder = identity.run_folder(model)
    folder = run_folder or identity.output_dir_of(model) / files.RUN_FOLDER
    run_id = identity.run_id(run_folder) if run_folder else None
    settings = origins.run_settings(model)
    if settings and not any(model.glob("*config.json")):
        raise CurriError(f"No model is saved in {model}. Name one of its checkpoints, or call trainer.save_model().")
    try:
        baseline = options.baseline if "baseline" in options else origins.starting_model(options.model)
    except origins.UnknownInitialModel as error:
        raise CurriError(f"{error} Pass that model's folder as --baseline.") from None
    if not baseline:
        raise CurriError(f"{model} does not say which model it was trained from. Name one with --baseline.")
    if "baseline" not in options and settings.get("model_weights") and not Path(baseline).exists():
        raise CurriError(
            f"{model} was trained from the folder {baseline}, which was not found. Pass that model's "
            "current path as --baseline."
        )
    data = _name_of_data(options) or _held_out_file(run_folder)
    arguments = given(options, *(inspect.signature(evaluate).parameters.keys() - {"model", "baseline", "data"}))
    arguments = _grid_arguments(settings, options) | {"chat": settings.get("chat", False)} | arguments
    loading = given(options, "dataset_config", "dataset_streaming")
    source = _open_data(data, arguments.get("split"), **loading)
    arguments = _judge_arguments(settings, options, source) | arguments
    ranks.notify(f"Evaluating {model} against {baseline}, on {data}.")
    step = origins.saved_step(model)
    result = {"run": run_id, "model": options.model, "baseline": baseline, "data": data, **loading, "step": step}
    result |= evaluate(options.model, baseline, source, **arguments)

    lines = [as_table(evaluation_rows(result))]
    for sample in result["samples"][:_SAMPLES_SHOWN]:
        lines += ["", *(f"{side:>8}: {_excerpt(sample[side])!r}" for side in ("prompt", "model", "baseline"))]
    lines += ["", describe_verdict(result["verdict"])]
    if "output" in options or model.is_dir():
        # The name depends on the settings, so only a rerun with the same settings replaces the file.
        settings_hash = digest(data, baseline, arguments | given(options, "dataset_config"))[:6]
        weights_name = "final" if checkpoint is None else f"checkpoint-{checkpoint}"
        name = f"{weights_name}-{Path(data).name.partition('.')[0]}-{settings_hash}.json"
        path = Path(getattr(options, "output", folder / files.EVALUATIONS / name))
        ranks.on_main(lambda: files.write_json(path, result))
        lines.append(f"Wrote {path}")
    return result, "\n".join(lines)


def compare_command(options: argparse.Namespace) -> tuple[Any, str]:
    result = compare(**given(options, *inspect.signature(compare).parameters))
    if "verdict" not in result:
        return result, " ".join(["Nothing was trained.", *result["warnings"]])
    lines = [as_table(arm_table(result))]
    lines += ["", *(f"{title}: {text}" for title, text in difference_rows(result)), "", result["verdict"]]
    lines.append(f"Wrote the report to {result['page']}, and each arm's tuned config to the same folder.")
    if result["config"]:
        lines.append(f"To train the winner: curri train --config {result['config']}")
    return result, "\n".join(["", *lines])


def _name_of_data(options: argparse.Namespace) -> str | None:
    if options.data and "dataset_name" in options:
        raise CurriError(f"The data is named twice: {options.data}, and --dataset_name. Remove one of them.")
    return getattr(options, "dataset_name", options.data)


def _open_data(data: str, split: str | None, dataset_config: str | None = None, dataset_streaming: bool = False) -> Any:
    """Return the source to read. A local file or folder gives the same rows with `dataset_streaming` as without."""
    path = Path(data).expanduser()
    if dataset_config is None and (path.exists() or not dataset_streaming):
        return data
    if path.is_file():
        raise CurriError(f"{data} is one file, so it has no configurations. Remove --dataset_config.")
    try:
        splits = datasets.load_dataset(data, dataset_config, streaming=dataset_streaming)
    except Exception as error:  # The Hub client raises many exception types, with no common base class.
        raise CurriError(f"The dataset {data!r} could not be loaded: {error}") from error
    if not dataset_streaming:
        return splits
    # An evaluation needs every row of its split, but streaming saves downloading the others.
    name = split or ("train" if len(splits) > 1 else next(iter(splits)))
    check_choice("split", name, tuple(splits))
    return {name: list(splits[name])}


def _held_out_file(folder: Path | None) -> str:
    """Return the path of the file with the rows that the run in `folder` held out."""
    if folder is None or not (folder / files.HELD_OUT).exists():
        raise CurriError(
            "There is no data to evaluate on. Pass a data file, as in curri evaluate out test.jsonl. Only "
            "the prompts that curri train held out are found automatically."
        )
    path = folder / files.HELD_OUT
    if files.read_lines(path, 1)[0].get("run") != identity.run_id(folder):
        raise CurriError(f"{path} belongs to another run. Name the data to evaluate on.")
    return str(path)


def _excerpt(text: Text) -> str:
    return textwrap.shorten(plain_text(text if isinstance(text, str) else text[-1:])[:1000], 200, placeholder=" ...")


def _judge_arguments(settings: dict[str, Any], options: argparse.Namespace, source: Any) -> dict[str, Any]:
    """Return the run's judge and length limit as arguments for `evaluate`, if that judge checks the data's answers."""
    sampling = settings.get("online") or {}
    judge = as_answer_judge(sampling.get("judge"))
    if judge is None:
        return {}
    if "judge" not in options:
        first = Reading(source, inputs.reading_options(options), of_prompts=True).records.first
        if judge.find_column(first) is None:
            return {}
        ranks.notify(f"Judge: {judge.name}, as in the run.")
    # A response that is cut off before its answer would count as wrong.
    max_length = getattr(options, "max_length", MAX_LENGTH)
    limit = min(sampling["max_new_tokens"], max_length - _MIN_PROMPT_TOKENS)
    return {"judge": sampling["judge"]} | ({"max_new_tokens": limit} if limit > MAX_NEW_TOKENS else {})


def _grid_arguments(settings: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    """Return the run's grid as arguments for `evaluate`, with its prompt scorer if that needs only the baseline."""
    curriculum = settings.get("curriculum")
    if not curriculum:
        return {"grid": (1, 1)} if settings and not given(options, "prompt_scorer", "pair_scorer") else {}
    arguments = {"grid": curriculum["grid"]}
    scorer = curriculum["prompt_scorer"]
    needs_other_model = "scoring_model" in scorer or "generator" in scorer
    if scorer["name"] in ("perplexity_spread", "length") and not needs_other_model:
        arguments["prompt_scorer"] = scorer
    return arguments
