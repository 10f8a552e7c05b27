"""What a comparison will cost, roughly."""

import argparse
import math
from statistics import fmean
from typing import Any

import numpy as np
from datasets import Dataset

from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.evaluation.comparing.arms import Arm
from curri_plugins.evaluation.comparing.runs import Runner
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.recipes import estimates, sizing
from curri_plugins.training.recipes.settings import CURRICULUM, given, wants_curriculum, wants_groups

_ROWS_SEEN = 1000
_SECONDS_TO_START = 2.0
_HEALTH_TOKENS = 2 * 16 * 48


def estimate(runner: Runner, trials: int, seeds: int, devices: int) -> dict[str, Any]:
    """With no trial pruned, and without the judge's time."""
    arms = runner.arms.values()
    seconds = sum(_of_arm(runner, arm, runner.training[arm.name], arm.trials(trials), seeds) for arm in arms)
    runs = sum(arm.trials(trials) + seeds for arm in arms)
    return {"runs": runs, "seconds": seconds / max(1, devices), "devices": max(1, devices)}


def _of_arm(runner: Runner, arm: Arm, dataset: Dataset, trials: int, seeds: int) -> float:
    recipe = arm.recipe()
    theirs = {name: getattr(part, name) for part in (recipe.args, recipe.model) for name in vars(part)}
    options = argparse.Namespace(**{name: theirs.get(name, value) for name, value in sizing.DEFAULTS.items()})
    vars(options).update(vars(recipe.options), model_name_or_path=recipe.model.model_name_or_path)
    options.max_length, options.dtype = options.max_length or math.inf, options.dtype or "float32"
    seen, chat_tokenizer = (
        dataset.select(range(min(len(dataset), _ROWS_SEEN))),
        open_chat_tokenizer(options.model_name_or_path),
    )
    new_tokens = getattr(options, "max_new_tokens", 128) if "judge" in options else 0
    rows, lengths = (
        sizing.of_prompts(seen, chat_tokenizer, new_tokens)
        if new_tokens
        else sizing.of_rows(seen, chat_tokenizer, options)
    )
    scale, costs = len(dataset) / len(seen), estimates.Estimates(options, lengths)
    timeline = sizing.timeline(options, round(scale * len(rows)))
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
