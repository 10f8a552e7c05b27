"""`curri plan`: shows a dataset's grid, schedule and estimated cost, and can write its pairs in the planned order."""

import argparse
import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from curri_plugins.base import ranks
from curri_plugins.base.arrays import Scores
from curri_plugins.base.checks import check_choice
from curri_plugins.base.errors import CurriError, notify
from curri_plugins.base.text import DIFFICULTY_COLUMNS, plain_text
from curri_plugins.curriculum import plan
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.curriculum.grid import Grid
from curri_plugins.curriculum.margin import AdapterSettings
from curri_plugins.curriculum.scoring import open_scoring
from curri_plugins.data.auditing.audit import CLEANING_FILTERS, check_outputs
from curri_plugins.integrations import layouts
from curri_plugins.models.loading import open_chat_tokenizer
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Traversal
from curri_plugins.plugins.resolve import resolve
from curri_plugins.recipes import config as configuration
from curri_plugins.recipes import defaults, estimates, inputs
from curri_plugins.recipes.config import join
from curri_plugins.recipes.settings import (
    CURRICULUM,
    DATA,
    GROUPS,
    asks_for_groups,
    given,
    wants_curriculum,
    wants_groups,
)
from curri_plugins.settings import CurriculumSettings


def plan_command(options: argparse.Namespace) -> tuple[Any, str]:
    join()
    dataset, options = _read_dataset(options)
    has_groups = wants_groups(options)
    if "output" in options:
        layouts.check_fit(dataset, options.layout)
    is_shuffled = not getattr(options, "curriculum", True)
    settings = CurriculumSettings(grid=(1, 1)) if is_shuffled else CurriculumSettings(**given(options, *CURRICULUM))
    curriculum = CurriculumConfig(settings)
    make_schedule = curriculum.selector.traits.plan
    if not make_schedule:
        raise CurriError(f"The {curriculum.selector} chooses its rows during training, so there is no plan to show.")
    model = getattr(options, "model_name_or_path", None)
    dataset, lengths = estimates.of_rows(
        dataset, model and open_chat_tokenizer(model), options, bool(curriculum.pair_scorer)
    )
    prompt_scorer = curriculum.choose_prompt_scorer(dataset.column_names)
    pair_scorer = curriculum.choose_pair_scorer(dataset.column_names, has_groups)
    seed = options.data_seed
    timeline = estimates.timeline(options, len(dataset))
    costs = estimates.Estimates(options, lengths)
    scoring_cost = costs.scoring(prompt_scorer, pair_scorer)
    if model and scoring_cost["tokens"]:
        notify(estimates.describe("Estimated cost of scoring, at most", scoring_cost, is_exact=True))
    is_by_length = prompt_scorer is not None and prompt_scorer.traits.measures_length
    if model is None and prompt_scorer and (is_by_length or not (prompt_scorer.options or "prompt_scorer" in options)):
        notify("No --model was given, so prompt complexity is the prompt's length in characters.")
        prompt_scorer = resolve("prompt_scorer", _Characters())
        is_by_length = True
    max_length = options.max_length if options.max_length < math.inf else None
    training = AdapterSettings.of_run(
        options.learning_rate, options.beta, timeline.step_rows, max_length, options.use_peft
    )
    scoring = open_scoring(
        model, None, options.seed, curriculum.settings.cache_dir, [prompt_scorer, pair_scorer], training
    )
    distinguishability = scoring.score(pair_scorer, dataset)
    complexity = scoring.score(prompt_scorer, dataset)

    grid = curriculum.build_grid(complexity, distinguishability, pair_scorer, seed, None)
    cells = {cell: grid.cells[cell] for cell in calls.order(curriculum.ordering, list(grid.cells), seed)}
    sizes = timeline.step_sizes(range(timeline.max_steps))
    traversal = Traversal(cells, complexity, distinguishability, 1, sizes, timeline.epoch_steps, seed)
    schedule = make_schedule(traversal)
    result = plan.describe(grid, traversal, schedule, pair_scorer.name if pair_scorer else None)
    result["examples"] = _corner_examples(grid, dataset, complexity, distinguishability)
    result["warnings"] = plan.grid_warnings(
        grid, timeline.step_rows, complexity, None if is_by_length else lengths.prompts
    )
    moves = resolve("reference_policy", options.reference_policy).traits.moves
    result["estimates"] = {
        "device": costs.device(),
        "scoring": scoring_cost,
        "training": costs.training(schedule.slots, moves),
    }

    if "output" in options:
        row_order = schedule.slots.tolist()
        path = Path(options.output)
        result["output"] = ranks.on_main(lambda: layouts.write_in_order(dataset, row_order, options.layout, path))

    if is_shuffled:
        order = "shuffled"
    else:
        order = f"a {grid.shape[0]} x {grid.shape[1]} grid, in the order {curriculum.ordering.name}"
    rows = f"{len(dataset):,} {'groups' if has_groups else 'pairs'}"
    lines = [f"{rows}, {timeline.max_steps:,} steps of {timeline.step_rows}, {order}."]
    if not is_shuffled:
        lines += [plan.render(result), "", estimates.describe("Scoring, at most", scoring_cost, bool(model))]
    lines.append(estimates.describe("Training", result["estimates"]["training"], bool(model)))
    lines.append("\nA prompt:" if is_shuffled else "\nFrom the corners:")
    lines += [_describe_example(example) for example in result["examples"]]
    if written := result.get("output"):
        lines.append(f"\nWrote {written['pairs']:,} pairs in this order to {written['path']}. {written['settings']}")
    return result, "\n".join(lines + [f"\nWarning: {warning}" for warning in result["warnings"]])


def _read_dataset(options: argparse.Namespace) -> tuple[Any, argparse.Namespace]:
    """Return the training data, and `options` as the config and the defaults complete them."""
    config = configuration.read_config(options)
    if drawn := [name for name in ("judge", "picker") if config.get(name)]:
        raise CurriError(f"With a {drawn[0]}, pairs are drawn during the run, so there is nothing to plan ahead.")
    # Building the parser raises an error for any setting that `curri train` would reject.
    parser = configuration.parser_for(config)[0] if config else None
    implied = {"pairs": "list" if config.get("listwise") else None, "num_processes": config.get("nproc_per_node")}
    config = implied | config
    if config.get("truncation_mode") == "keep_end":
        config["max_length"] = None
    known = (
        *estimates.DEFAULTS,
        *DATA,
        *CURRICULUM,
        *GROUPS,
        "curriculum",
        "no_curriculum",
        "no_groups",
        "labels",
        "reward_scale",
        "model_name_or_path",
        "test_size",
        "label_column",
        "data_seed",
        "dataloader_drop_last",
    )
    configuration.fill_in(
        options, {name: config.get(name) for name in known} | {"split": config.get("dataset_train_split")}
    )
    name = options.data or config.get("dataset_name")
    if not name:
        raise CurriError("Name the data, as in `curri plan ranked.csv`, or give a --config with a dataset_name.")
    _prepare_output(options, name)
    if parser:  # Without a config or a recipe, the plan always shows the curriculum.
        options.curriculum = wants_curriculum(options) or "output" in options
        options = defaults.fit_to_settings(options, parser.parse_known_args([])[0])
    has_target = "target_kl" in config or "learning_rate" not in options
    lacks_epochs = "num_train_epochs" not in options
    configuration.fill_in(options, defaults.trl_defaults(options))
    configuration.fill_in(
        options,
        estimates.DEFAULTS | {"max_length": config.get("max_length", estimates.DEFAULTS["max_length"]) or math.inf},
    )
    try:
        dataset = inputs.read_data(name, getattr(options, "split", None), options, config=config.get("dataset_config"))
    except inputs.QuestionsWithoutJudge:
        raise CurriError(
            f"{name} holds questions with answers. Their responses are sampled during the run, so there is nothing to "
            "plan ahead. Check the file with curri audit, and pass it to curri train."
        ) from None
    dataset = inputs.with_prompts(dataset)
    configuration.fill_in(options, {"data_seed": options.seed})
    options = defaults.fit_to_data(options, dataset)
    if getattr(options, "test_size", 0) or inputs.has_no_test_split(name, config.get("eval_strategy") or "no"):
        dataset = inputs.hold_out(dataset, options, options.data_seed)[0]
    if has_target and lacks_epochs:
        options.num_train_epochs = defaults.epochs_with_target(options, dataset) or options.num_train_epochs
    return dataset, options


def _prepare_output(options: argparse.Namespace, source: str) -> None:
    """Check and complete the options for `--output`.

    The file holds the pairs of the whole run, which is one epoch by default, cleaned as `curri audit` cleans them.
    """
    if "output" not in options:
        if "layout" in options:
            raise CurriError("--layout has no effect without --output. Name the file to write.")
        return
    # The other trainer has its own limit on length.
    configuration.fill_in(options, {"layout": "trl", "max_length": math.inf, "test_size": 0})
    check_choice("layout", options.layout, tuple(layouts.LAYOUTS))
    configuration.fill_in(options, {"chat": layouts.LAYOUTS[options.layout].is_chat or None})
    check_outputs(Path(options.output), None, [source])
    if asks_for_groups(options) or getattr(options, "pairs", None) == "list":
        raise CurriError("Other trainers take pairs, not groups. Remove those settings, and try --pairs balanced.")
    options.groups = False
    user_filters = getattr(options, "filters", [])
    if not isinstance(user_filters, list):
        user_filters = [user_filters]
    options.filters = [*(name for name in CLEANING_FILTERS if name not in user_filters), *user_filters]


class _Characters:
    """A prompt scorer that counts characters, for planning without a model."""

    cheap = True
    uses_model = False
    columns = ("prompt",)

    def __call__(self, rows: Any, context: Any) -> list[int]:
        return [len(plain_text(row["prompt"])) for row in rows]


def _describe_example(example: dict[str, Any]) -> str:
    last = example["prompt"] if isinstance(example["prompt"], str) else plain_text(example["prompt"][-1:])
    excerpt = textwrap.shorten(last[:1000], 100, placeholder=" ...")
    return f"  ({example['cell'][0]},{example['cell'][1]})  {excerpt!r}"


def _corner_examples(grid: Grid, dataset: Any, complexity: Scores, distinguishability: Scores) -> list[dict[str, Any]]:
    """Return an example from each corner cell of the grid.

    The search starts at the cell's median complexity, and takes the first row whose prompt is not shown yet.
    """
    examples: list[dict[str, Any]] = []
    for cell in plan.corners(grid):
        rows = grid.cells[cell]
        by_complexity = rows[np.argsort(complexity[rows], kind="stable")]
        ranked = np.roll(by_complexity, -(len(rows) // 2))[:100].tolist()
        shown = [example["prompt"] for example in examples]
        row = next((row for row in ranked if dataset[row]["prompt"] not in shown), ranked[0])
        scores = dict(zip(DIFFICULTY_COLUMNS, (float(complexity[row]), float(distinguishability[row])), strict=True))
        examples.append({"cell": list(cell), "prompt": dataset[row]["prompt"], **scores})
    return examples
