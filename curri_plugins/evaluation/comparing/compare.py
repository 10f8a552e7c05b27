"""`compare`, with its estimate of the cost and the files that it writes."""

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

from curri_plugins.base import errors, files
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, Whole, check, checked
from curri_plugins.base.errors import CurriError, notify, warn
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.evaluation.comparing import results
from curri_plugins.evaluation.comparing.arms import Arm, Arms, build_arms, content, split
from curri_plugins.evaluation.comparing.identity import identify, name_of
from curri_plugins.evaluation.comparing.measuring import Metric, MetricFunction, resolve_metric
from curri_plugins.evaluation.comparing.runs import Job, RunAll, Runner, choose_devices, running
from curri_plugins.evaluation.comparing.search import Space, changes
from curri_plugins.evaluation.report.figures import describe_parameters, describe_value
from curri_plugins.evaluation.report.page import write_comparison_page
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.recipes import estimates
from curri_plugins.recipes.config import load_config, without_unset
from curri_plugins.recipes.estimates import duration
from curri_plugins.recipes.methods import build_callbacks
from curri_plugins.recipes.settings import CURRICULUM, given, wants_curriculum, wants_groups
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.state.lock import RunLock

_FOLDER = "_compare"
_MAX_NEW_TOKENS = 128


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
    """Tune each arm alike, train its best settings with several seeds, and return the test figures as JSON.

    A rerun reuses every run that has finished, and resumes one that was interrupted.

    Args:
        config: What `curri train` would get, as a YAML file or a dict.
        arms: Presets, YAML files of changes to `config`, or dicts from a name to such changes.
        trials: The settings that are tried for each arm. The first are its own.
        seeds: The runs of each arm's best settings. A winner needs two or more. 0 leaves the test split unread.
        search: Ranges for `learning_rate` and `beta`, and choices for `length`. By default around the arms' own.
        judge: Of held-out answers. By default that of `config`; with none, the held-out labels decide.
        max_new_tokens: Of an answer for the judge. By default that of `config`, or 128.
        metric: `f(model, tokenizer, prompts)`, or its name as `module:function`, to decide in place of a judge or the
            labels. It returns a number for each held-out prompt, and higher is better.
        devices: GPU numbers, or `"cpu"` as often as there should be processes. By default all GPUs.
        output_dir: By default `_compare` in that of `config`.
        dry_run: Only estimate the cost.
    """
    base, workers = Arm("config", without_unset(load_config(config))), choose_devices(devices)
    folder = Path(output_dir or Path(base.recipe().args.output_dir, _FOLDER))
    chosen = _choose_metric(base, judge, max_new_tokens, metric)
    runner = _prepare(base, build_arms(base.settings, arms), chosen, search or {}, folder)
    estimate = estimate_cost(runner, trials, seeds, len(workers))
    notify(
        f"{estimate['runs']} runs will take roughly {duration(estimate['seconds'])} on {estimate['devices']} "
        f"device{'s' if estimate['devices'] > 1 else ''}, less what is pruned or done"
        + (", and the judge's time on top." if chosen.judge else ".")
    )
    about = _about(base, runner) | {"trials": trials, "seeds": seeds, "estimate": estimate}
    if little := results.too_little_data(len(runner.splits.test.questions)):
        warn(little)
    if dry_run:
        return {
            "winner": None,
            "arms": {name: {} for name in runner.arms},
            "warnings": [*filter(None, [little])],
            **about,
        }
    with ExitStack() as stack:
        stack.callback(RunLock(folder).release)
        progress = _Progress(runner, stack.enter_context(running(runner, workers)))
        jobs = (Job(name, number, is_trial=True) for number in range(trials) for name in runner.arms)
        tried = progress.run([job for job in jobs if job.number < runner.arms[job.arm].trials(trials)])
        best = {name: found["parameters"] for name in runner.arms if (found := results.best_trial(tried[name]))}
        finals = progress.run(
            [Job(name, number, is_trial=False, parameters=best[name]) for number in range(seeds) for name in best]
        )
        result = results.summarise(tried, finals, chosen.untrained is not None)
        result |= about | {"warnings": progress.warnings}
        searched = {name: found for name, found in best.items() if not runner.arms[name].is_steered}
        for name in (name for name, found in searched.items() if runner.space.is_at_edge(found["learning_rate"])):
            progress.warn(f"The best learning rate of {name} is at the edge of the search. Widen that, with --search.")
        write_outputs(result, runner, folder)
    return result


def _choose_metric(base: Arm, judge: Any, max_new_tokens: int | None, function: Any) -> Metric:
    if function is not None and judge is not None:
        raise CurriError("Either a metric or a judge decides a comparison. Remove one of them.")
    judge = base.settings.get("judge") if judge is None and function is None else judge
    if judge is None and max_new_tokens is not None:
        raise CurriError("max_new_tokens is for the answers that a judge reads, and there is no judge. Remove it.")
    tokens = base.settings.get("max_new_tokens", _MAX_NEW_TOKENS) if max_new_tokens is None else max_new_tokens
    check("max_new_tokens", tokens, Count)
    return Metric(judge, tokens, None if function is None else resolve_metric(function))


def _prepare(base: Arm, arms: Sequence[Arm], metric: Metric, search: Mapping[str, Any], folder: Path) -> Runner:
    args = base.recipe().args
    space, held_out = Space.around([arm.recipe().args for arm in arms], search), split(base)
    measured = [content(each.rows) for each in (held_out.validation, held_out.test)]
    training, folders = {arm.name: held_out.training_rows(arm) for arm in arms}, {}
    arms = [arm.fitted_to(training[arm.name]) for arm in arms]
    for arm in arms:
        recipe = arm.recipe()
        if not arm.is_stock:
            build_callbacks(recipe.options, recipe.args)  # Refuses now what its first run would.
        identity = identify(arm, training[arm.name], metric, measured, vars(space))
        folders[arm.name] = folder / "runs" / f"{arm.name}-{identity[:8]}"
    named = {arm.name: arm for arm in arms}
    return Runner(named, training, folders, held_out, metric, space, args.seed, Cache("evaluation", folder))


def _about(base: Arm, runner: Runner) -> dict[str, Any]:
    held_out, judge, function = runner.splits, runner.metric.judge, runner.metric.function
    sizes = {"validation": len(held_out.validation.questions), "test": len(held_out.test.questions)}
    return {
        "model": base.settings["model_name_or_path"],
        "dataset": base.settings.get("dataset_name"),
        "metric": runner.metric.name,
        "function": function and name_of(function),
        "judge": judge and judge.describe(),
        "prompts": {"training": held_out.training_prompts, **sizes},
        "search": {name: list(values) for name, values in vars(runner.space).items()},
    }


class _Progress:
    def __init__(self, runner: Runner, run_all: RunAll) -> None:
        self._runner, self._run_all = runner, run_all
        self.warnings: list[str] = []

    def run(self, jobs: Sequence[Job]) -> dict[str, list[files.Record]]:
        """The records of each arm, in the order of `jobs`."""
        waiting = [job for job in jobs if self._runner.stored(job) is None]
        if len(waiting) < len(jobs):
            notify(f"{len(jobs) - len(waiting)} of these {len(jobs)} runs are done already.")
        for job, record in self._run_all(waiting):
            is_shown = job.is_trial and record["value"] is not None
            outcome = describe_value(record["value"], self._runner.metric.name) if is_shown else record["state"]
            notify(f"{job}: {describe_parameters(record['parameters'])}: {outcome}, in {duration(record['seconds'])}")
        found: dict[str, list[files.Record]] = {}
        for job in jobs:
            found.setdefault(job.arm, []).append(record := self._runner.stored(job) or {})
            for text in record["warnings"] if job.number == 0 else ():
                self.warn(f"{job.arm}: {text}")
        return found

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            warn(text)


_ROWS_SEEN = 1000
_SECONDS_TO_START = 2.0
_HEALTH_TOKENS = 2 * 16 * 48


def estimate_cost(runner: Runner, trials: int, seeds: int, devices: int) -> dict[str, Any]:
    """With no trial pruned, and without the judge's time."""
    arms = runner.arms.values()
    seconds = sum(_of_arm(runner, arm, runner.training[arm.name], arm.trials(trials), seeds) for arm in arms)
    runs = sum(arm.trials(trials) + seeds for arm in arms)
    return {"runs": runs, "seconds": seconds / max(1, devices), "devices": max(1, devices)}


def _of_arm(runner: Runner, arm: Arm, dataset: Dataset, trials: int, seeds: int) -> float:
    recipe = arm.recipe()
    theirs = {name: getattr(part, name) for part in (recipe.args, recipe.model) for name in vars(part)}
    options = argparse.Namespace(**{name: theirs.get(name, value) for name, value in estimates.DEFAULTS.items()})
    vars(options).update(vars(recipe.options), model_name_or_path=recipe.model.model_name_or_path)
    options.max_length, options.dtype = options.max_length or math.inf, options.dtype or "float32"
    seen, chat_tokenizer = (
        dataset.select(range(min(len(dataset), _ROWS_SEEN))),
        open_chat_tokenizer(options.model_name_or_path),
    )
    new_tokens = getattr(options, "max_new_tokens", 128) if "judge" in options else 0
    rows, lengths = (
        estimates.of_prompts(seen, chat_tokenizer, new_tokens)
        if new_tokens
        else estimates.of_rows(seen, chat_tokenizer, options)
    )
    scale, costs = len(dataset) / len(seen), estimates.Estimates(options, lengths)
    timeline = estimates.timeline(options, round(scale * len(rows)))
    passes = timeline.max_steps / timeline.epoch_steps * fmean(runner.space.length)
    moves = options.reference_policy != "fixed"
    epoch = costs.training(np.arange(len(rows)), moves)["seconds"] + costs.inference_seconds(
        0, 4 * new_tokens * len(rows)
    )
    scoring = 0.0
    if wants_curriculum(options):
        curriculum, columns = CurriculumConfig(CurriculumSettings(**given(options, *CURRICULUM))), rows.column_names
        curriculum = curriculum.for_run(samples="judge" in options)
        pair_scorer = curriculum.pair_scorer and curriculum.choose_pair_scorer(columns, wants_groups(options))
        scoring = scale * costs.scoring(curriculum.choose_prompt_scorer(columns), pair_scorer or None)["seconds"]
    held_out = runner.splits.test
    if runner.metric.judge:
        measure = costs.inference_seconds(0, len(held_out.questions) * runner.metric.max_new_tokens)
    else:
        measure = costs.inference_seconds(2 * len(held_out.rows) * float(lengths.longest.mean()), 0)
    look, run = measure + costs.inference_seconds(0, _HEALTH_TOKENS), _SECONDS_TO_START + passes * scale * epoch
    # The trials share a seed, and so their scores.
    return trials * (run + 3 * look) + seeds * (run + look) + (1 + seeds) * scoring


def write_outputs(result: dict[str, Any], runner: Runner, folder: Path) -> None:
    (folder / "winner.yaml").unlink(missing_ok=True)
    for name, found in result["arms"].items():
        if found["parameters"]:
            arm = runner.arms[name]
            tuned = _as_yaml_values(errors.without_secrets(arm.settings)) | changes(found["parameters"], arm)
            for stem in (name, "winner") if name == result["winner"] else (name,):
                files.write_bytes(folder / f"{stem}.yaml", yaml.safe_dump(tuned, sort_keys=False).encode())
            found["config"] = str(folder / f"{name}.yaml")
    result["config"] = result["winner"] and str(folder / "winner.yaml")
    result["page"] = str(write_comparison_page(result, folder / "comparison.html"))
    files.write_json(folder / "comparison.json", result)


def _as_yaml_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    def spell(value: Any) -> str:
        if not (hasattr(value, "__qualname__") or isinstance(value, os.PathLike)):
            warn(f"A tuned config cannot hold an instance of {type(value).__name__}, so it only names the class.")
        return name_of(value)

    return json.loads(json.dumps(settings, default=spell))
