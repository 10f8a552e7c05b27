"""`compare`: estimates the cost of a comparison, runs its trials and seeds, and writes the results."""

import argparse
import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import yaml
from datasets import Dataset

from curri_plugins.base import files, redaction
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, Whole, check, checked
from curri_plugins.base.errors import CurriError, notify, warn
from curri_plugins.base.text import counted
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.evaluation.comparing import results
from curri_plugins.evaluation.comparing.arms import Arm, Arms, build_arms, digest_rows, split_by_prompt
from curri_plugins.evaluation.comparing.identity import identify, name_of
from curri_plugins.evaluation.comparing.measuring import Metric, MetricFunction, resolve_metric
from curri_plugins.evaluation.comparing.runs import CHECKS_PER_TRIAL, Job, RunAll, Runner, choose_devices, worker_pool
from curri_plugins.evaluation.comparing.search import Space, trainer_settings
from curri_plugins.evaluation.report.figures import describe_parameters, describe_value
from curri_plugins.evaluation.report.page import write_comparison_page
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.recipes import estimates
from curri_plugins.recipes.answers import uses_chat_by_default
from curri_plugins.recipes.config import load_config, without_unset
from curri_plugins.recipes.estimates import duration
from curri_plugins.recipes.methods import build_callbacks
from curri_plugins.recipes.settings import CURRICULUM, given, wants_curriculum, wants_groups
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.log import RunLock

# The default folder of a comparison, inside the config's `output_dir`.
_FOLDER = "_compare"

# The default length limit, in tokens, of an answer for the judge.
_MAX_NEW_TOKENS = 128

# Number of training rows that are tokenized for the cost estimate.
_ESTIMATE_ROWS = 1000

# Estimated seconds to set up one run.
_SECONDS_TO_START = 2.0

# Estimated number of tokens that one health check generates.
_HEALTH_TOKENS = 2 * 16 * 48


@checked
def compare(
    config: str | os.PathLike[str] | Mapping[str, Any],
    arms: Arms = ("stock", "config"),
    *,
    trials: Count = 6,
    seeds: Whole = 5,
    search: Mapping[str, Any] | None = None,
    judge: Any = None,
    max_new_tokens: int | None = None,
    metric: MetricFunction | str | None = None,
    devices: Sequence[int | str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Tune each arm with the same search, train its best settings with several seeds, and compare on test prompts.

    A rerun reuses every run that has finished, and resumes a run that was interrupted.

    Args:
        config: The configuration that `curri train` would get, as a YAML file or a dict.
        arms: The configurations to compare: presets, YAML files of changes to `config`, or dicts from a name to such
            changes.
        trials: The number of hyperparameter settings to try for each arm. The first trial uses the arm's own.
        seeds: The number of runs with each arm's best settings. A winner needs two or more. With 0, the test split is
            not evaluated.
        search: Ranges for `learning_rate` and `beta`, and choices for `length`. By default they are set around the
            arms' own values.
        judge: The judge of held-out answers. The default is the judge in `config`. Without a judge, the held-out
            preference labels decide.
        max_new_tokens: The maximum number of tokens in an answer for the judge. The default is the value in `config`,
            or 128.
        metric: A function `f(model, tokenizer, prompts)`, or its name as `module:function`, that decides in place of a
            judge or the labels. It returns a number for each held-out prompt, and higher is better.
        devices: GPU numbers, or `"cpu"` once for each process. The default is all GPUs.
        output_dir: The folder for the runs and the results. The default is `_compare` in the `output_dir` of `config`.
        dry_run: Whether to only estimate the cost, without training.

    Returns:
        A JSON-serializable dict with the `winner` (None if there is none), the `verdict` as text, the results of the
        `arms` and their `differences`. A dry run gives the cost `estimate` and no verdict.

    Example:
        ```python
        result = compare("run.yaml", arms=["stock", "config"], trials=6, seeds=5)
        print(result["verdict"])
        ```
    """
    base = Arm("config", without_unset(load_config(config)))
    if uses_chat_by_default(base.recipe()):
        base = Arm(base.name, base.settings | {"chat": True})
    workers = choose_devices(devices)
    folder = Path(output_dir or Path(base.recipe().args.output_dir, _FOLDER))
    deciding_metric = _choose_metric(base, judge, max_new_tokens, metric)
    runner = _prepare(base, build_arms(base.settings, arms), deciding_metric, search or {}, folder)
    estimate = _estimate_cost(runner, trials, seeds, len(workers))
    judging = ", plus the judge's time" if deciding_metric.judge else ""
    notify(
        f"{estimate['runs']} runs will take roughly {duration(estimate['seconds'])} on "
        f"{counted(estimate['devices'], 'device')}, or less if some are pruned or already done{judging}."
    )
    setup = _describe_setup(base, runner) | {"trials": trials, "seeds": seeds, "estimate": estimate}
    data_warning = results.too_little_data(len(runner.splits.test.questions))
    if data_warning:
        warn(data_warning)
    if dry_run:
        return {
            "winner": None,
            "arms": {name: {} for name in runner.arms},
            "warnings": [data_warning] if data_warning else [],
            **setup,
        }
    with ExitStack() as stack:
        stack.callback(RunLock(folder).release)
        progress = _Progress(runner, stack.enter_context(worker_pool(runner, workers)))
        trial_jobs = [
            Job(name, number, is_trial=True)
            for number in range(trials)
            for name, arm in runner.arms.items()
            if number < arm.trials(trials)
        ]
        trial_records = progress.run(trial_jobs)
        best = {name: trial["parameters"] for name in runner.arms if (trial := results.best_trial(trial_records[name]))}
        seed_records = progress.run(
            [Job(name, number, is_trial=False, parameters=best[name]) for number in range(seeds) for name in best]
        )
        result = results.summarise(trial_records, seed_records, deciding_metric.initial_value is not None)
        result |= setup | {"warnings": progress.warnings}
        for name, parameters in best.items():
            if not runner.arms[name].is_steered and runner.space.is_at_edge(parameters["learning_rate"]):
                progress.warn(
                    f"The best learning rate of {name} is at the edge of the search. Widen the range with --search."
                )
        _write_outputs(result, runner, folder)
    return result


def _choose_metric(base: Arm, judge: Any, max_new_tokens: int | None, function: Any) -> Metric:
    if function is not None and judge is not None:
        raise CurriError("Either a metric or a judge decides a comparison. Remove one of them.")
    if judge is None and function is None:
        judge = base.settings.get("judge")
    if judge is None and max_new_tokens is not None:
        raise CurriError("max_new_tokens is for the answers that a judge reads, and there is no judge. Remove it.")
    tokens = _length_limit(base.settings) if max_new_tokens is None else max_new_tokens
    check("max_new_tokens", tokens, Count)
    return Metric(judge, tokens, None if function is None else resolve_metric(function))


def _prepare(base: Arm, arms: Sequence[Arm], metric: Metric, search: Mapping[str, Any], folder: Path) -> Runner:
    """Split the data, validate each arm, and name each arm's folder by what its results depend on."""
    args = base.recipe().args
    space = Space.around([arm.recipe().args for arm in arms], search)
    splits = split_by_prompt(base)
    held_out_digests = [digest_rows(each.rows) for each in (splits.validation, splits.test)]
    training = {arm.name: splits.training_rows(arm) for arm in arms}
    arms = [arm.with_default_epochs(training[arm.name]) for arm in arms]
    folders = {}
    for arm in arms:
        recipe = arm.recipe()
        if not arm.is_stock:
            build_callbacks(recipe.options, recipe.args)  # Raises an error now, not in the arm's first run.
        identity = identify(arm, training[arm.name], metric, held_out_digests, vars(space))
        folders[arm.name] = folder / "runs" / f"{arm.name}-{identity[:8]}"
    arms_by_name = {arm.name: arm for arm in arms}
    return Runner(arms_by_name, training, folders, splits, metric, space, args.seed, Cache("evaluation", folder))


def _describe_setup(base: Arm, runner: Runner) -> dict[str, Any]:
    splits = runner.splits
    judge = runner.metric.judge
    function = runner.metric.function
    sizes = {"validation": len(splits.validation.questions), "test": len(splits.test.questions)}
    return {
        "model": base.settings["model_name_or_path"],
        "dataset": base.settings.get("dataset_name"),
        "metric": runner.metric.name,
        "function": name_of(function) if function else None,
        "judge": judge.describe() if judge else None,
        "prompts": {"training": splits.training_prompts, **sizes},
        "search": {name: list(values) for name, values in vars(runner.space).items()},
    }


class _Progress:
    """Runs the jobs that have not finished yet, reports each result, and collects the warnings."""

    def __init__(self, runner: Runner, run_all: RunAll) -> None:
        self._runner = runner
        self._run_all = run_all
        self.warnings: list[str] = []

    def run(self, jobs: Sequence[Job]) -> dict[str, list[files.Record]]:
        """Return the records of each arm, in the order of `jobs`."""
        waiting = [job for job in jobs if self._runner.stored(job) is None]
        if len(waiting) < len(jobs):
            notify(f"{len(jobs) - len(waiting)} of these {len(jobs)} runs are done already.")
        for job, record in self._run_all(waiting):
            is_shown = job.is_trial and record["value"] is not None
            outcome = describe_value(record["value"], self._runner.metric.name) if is_shown else record["state"]
            notify(f"{job}: {describe_parameters(record['parameters'])}: {outcome}, in {duration(record['seconds'])}")
        records: dict[str, list[files.Record]] = {}
        for job in jobs:
            record = self._runner.stored(job) or {}
            records.setdefault(job.arm, []).append(record)
            if job.number == 0:
                for text in record["warnings"]:
                    self.warn(f"{job.arm}: {text}")
        return records

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            warn(text)


def _length_limit(settings: Mapping[str, Any]) -> Any:
    """Return the `max_new_tokens` of the settings. One that each run measures for itself is not known here."""
    limit = settings.get("max_new_tokens", "auto")
    return _MAX_NEW_TOKENS if limit == "auto" else limit


def _estimate_cost(runner: Runner, trials: int, seeds: int, devices: int) -> dict[str, Any]:
    """Estimate the number of runs and their duration, with no trial pruned and without the judge's time."""
    arms = runner.arms.values()
    seconds = sum(
        _estimate_arm_seconds(runner, arm, runner.training[arm.name], arm.trials(trials), seeds) for arm in arms
    )
    runs = sum(arm.trials(trials) + seeds for arm in arms)
    return {"runs": runs, "seconds": seconds / max(1, devices), "devices": max(1, devices)}


def _estimate_arm_seconds(runner: Runner, arm: Arm, dataset: Dataset, trials: int, seeds: int) -> float:
    recipe = arm.recipe()
    trl_settings = {name: getattr(part, name) for part in (recipe.args, recipe.model) for name in vars(part)}
    options = argparse.Namespace(**{name: trl_settings.get(name, value) for name, value in estimates.DEFAULTS.items()})
    vars(options).update(vars(recipe.options), model_name_or_path=recipe.model.model_name_or_path)
    options.max_length = options.max_length or math.inf
    options.dtype = options.dtype or "float32"
    seen = dataset.select(range(min(len(dataset), _ESTIMATE_ROWS)))
    chat_tokenizer = open_chat_tokenizer(options.model_name_or_path)
    new_tokens = _length_limit(vars(options)) if "judge" in options else 0
    rows, lengths = (
        estimates.of_prompts(seen, chat_tokenizer, new_tokens)
        if new_tokens
        else estimates.of_rows(seen, chat_tokenizer, options)
    )
    scale = len(dataset) / len(seen)
    costs = estimates.Estimates(options, lengths)
    timeline = estimates.timeline(options, round(scale * len(rows)))
    epochs = timeline.max_steps / timeline.epoch_steps * fmean(runner.space.length)
    moves = options.reference_policy != "fixed"
    epoch_seconds = costs.training(np.arange(len(rows)), moves)["seconds"]
    epoch_seconds += costs.inference_seconds(0, 4 * new_tokens * len(rows))
    run_seconds = _SECONDS_TO_START + epochs * scale * epoch_seconds

    scoring_seconds = 0.0
    if wants_curriculum(options):
        curriculum = CurriculumConfig(CurriculumSettings(**given(options, *CURRICULUM)))
        curriculum = curriculum.for_run(samples="judge" in options)
        columns = rows.column_names
        pair_scorer = curriculum.choose_pair_scorer(columns, wants_groups(options)) if curriculum.pair_scorer else None
        scoring_seconds = scale * costs.scoring(curriculum.choose_prompt_scorer(columns), pair_scorer)["seconds"]

    held_out = runner.splits.test
    if runner.metric.judge:
        check_seconds = costs.inference_seconds(0, len(held_out.questions) * runner.metric.max_new_tokens)
    else:
        check_seconds = costs.inference_seconds(2 * len(held_out.rows) * float(lengths.longest.mean()), 0)
    check_seconds += costs.inference_seconds(0, _HEALTH_TOKENS)

    trial_seconds = run_seconds + CHECKS_PER_TRIAL * check_seconds
    seed_seconds = run_seconds + check_seconds
    # The trials share a seed, so the curriculum's scores are computed once for all of them.
    return trials * trial_seconds + seeds * seed_seconds + (1 + seeds) * scoring_seconds


def _write_outputs(result: dict[str, Any], runner: Runner, folder: Path) -> None:
    """Write each arm's tuned config, the HTML page and the JSON file, and add the paths to `result`."""
    (folder / "winner.yaml").unlink(missing_ok=True)
    for name, arm_result in result["arms"].items():
        if arm_result["parameters"]:
            arm = runner.arms[name]
            tuned = _as_yaml_values(redaction.without_secrets(arm.settings))
            tuned |= trainer_settings(arm_result["parameters"], arm)
            stems = (name, "winner") if name == result["winner"] else (name,)
            for stem in stems:
                files.write_bytes(folder / f"{stem}.yaml", yaml.safe_dump(tuned, sort_keys=False).encode())
            arm_result["config"] = str(folder / f"{name}.yaml")
    result["config"] = str(folder / "winner.yaml") if result["winner"] else None
    result["page"] = str(write_comparison_page(result, folder / "comparison.html"))
    files.write_json(folder / "comparison.json", result)


def _as_yaml_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` with paths, functions and other objects replaced by their names."""

    def as_name(value: Any) -> str:
        if not (hasattr(value, "__qualname__") or isinstance(value, os.PathLike)):
            warn(
                f"A tuned config cannot hold an instance of {type(value).__name__}, so it only names the class. Edit "
                "the config before you train with it."
            )
        return name_of(value)

    return json.loads(json.dumps(settings, default=as_name))
