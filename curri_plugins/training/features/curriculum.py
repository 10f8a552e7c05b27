"""`CurriculumCallback`: score the rows, ask the selector for each step's rows, and tell it their results."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save_file
from transformers import TrainerControl

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.curriculum import plan
from curri_plugins.curriculum.bins import Bins, find_first_copies
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.curriculum.grid import Grid
from curri_plugins.curriculum.margin import AdapterSettings
from curri_plugins.curriculum.schedule import Schedule, Stage, build_schedule
from curri_plugins.curriculum.scoring import Scoring, ScoringServices, select_inputs
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import adapters
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Cell, RowResult, SelectionContext, Traversal
from curri_plugins.plugins.resolve import Plugin, resolve
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.adapter import Capability, LossAndMargin
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.config import RunConfig
from curri_plugins.training.dataset import has_transform
from curri_plugins.training.features.rewards import RewardRecord

_SCORES_FILE = "scores.safetensors"


class CurriculumCallback(CurriCallback):
    """Choose which rows to train on. The number of steps and the learning-rate schedule stay the trainer's own.

    Offline data goes from easy to hard, over the grid of 2D-Curri-DPO (arXiv 2504.07856). A run that samples its
    responses chooses the prompts that are likely to give the loss a gradient.

    Example:
        ```python
        trainer = GRPOTrainer(model, reward, args, prompts, callbacks=[CurriculumCallback()])
        trainer = DPOTrainer(model, args=args, train_dataset=pairs, callbacks=[CurriculumCallback(grid=(2, 3))])
        ```
    """

    needs = Capability.ORDER_ROWS

    @takes(CurriculumSettings)
    def __init__(self, settings: CurriculumSettings) -> None:
        super().__init__()
        self._config = CurriculumConfig(settings)

    @property
    def asks_for_grid(self) -> bool:
        return self._config.asks_for_grid

    def configure(self, config: RunConfig) -> None:
        config.curriculum = self._config


class Selection(Component):
    """Decides the rows of each step. Steps count from 0 here.

    The trainer's own order stands until the curriculum calls `begin`, or a source calls `shuffle`.
    """

    name = "selection"
    depends_on_rows = True

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        curriculum = run.config.curriculum
        self._selector = curriculum.selector if curriculum else resolve("selector", "grid")
        self.follows_rewards = self._selector.traits.follows_rewards
        self.wants_losses = self._selector.traits.report is not None and not self.follows_rewards
        self.schedule: Schedule | None = None
        """The rows of all steps, if they are known ahead."""
        self._traversal: Traversal | None = None
        self._selected: tuple[int, list[int]] | None = None
        """A step and its rows. After SIGTERM, a save can come between selecting them and reporting on them."""

    @property
    def has_begun(self) -> bool:
        return bool(self.schedule or self._traversal)

    def check_followed_reward(self, names: Sequence[str]) -> None:
        """Raise if the selector follows a reward function that is not among the run's `names`."""
        wanted = self._selector.traits.followed_reward
        if wanted is not None and wanted not in names:
            raise CurriError(
                f"The {self._selector} has reward={wanted!r}, but the run has no reward function or judge of that "
                f"name. {suggest(wanted, names)}"
            )

    def begin(self, traversal: Traversal) -> None:
        """Hand the steps of `traversal` to the selector."""
        make_plan = self._selector.traits.plan
        self._traversal = traversal
        self.schedule = make_plan(traversal) if make_plan else None

    def shuffle(self, rows: Rows, steps: range, seed: int) -> None:
        """Deal `rows` to `steps` at random, without the selector."""
        sizes = self.run.timeline.step_sizes(steps)
        self.schedule = build_schedule({(1, 1): rows}, sizes, seed=seed, first_step=steps.start)

    def select(self, step: int) -> Rows | None:
        """Return the step's rows for all processes, or None if the trainer chooses them."""
        if not self.has_begun:
            return None
        size = int(self.run.timeline.filled_sizes(range(step, step + 1))[0])
        return self.schedule.rows_at(step, size) if self.schedule else self.ask(step, size)

    def ask(self, step: int, size: int) -> Rows:
        """Return the selector's choice of `size` rows. It is asked only once for a step."""
        assert self._traversal is not None
        if not size:
            return np.zeros(0, np.int64)
        if self._selected is None or self._selected[0] != step:
            seed = self.run.order_seed
            context = SelectionContext(step + 1, size, self._traversal, stream(seed, "selector", step))
            with global_generators_seeded(derive_seed(seed, "selector", step)):
                rows = calls.select(self._selector, context)
            if len({each.tobytes() for each in ranks.gather(rows)}) > 1:
                raise CurriError(
                    f"The {self._selector} must choose the same rows on all processes. Draw from context.rng."
                )
            self._selected = step, rows.tolist()
        return np.array(self._selected[1])

    def report(self, results: Sequence[RowResult]) -> None:
        """Tell the selector the results of the rows that it chose."""
        self._selected = None
        if results and (report := self._selector.traits.report):
            report(results)

    def stage_at(self, step: int) -> Stage:
        """Return the stage that holds `step`. Without a plan, the whole run is one stage."""
        stage = self.schedule.stage_at(step) if self.schedule else None
        if stage:
            return stage
        if self._traversal and not self.schedule:
            return Stage.of_whole(self._traversal)
        run = self.run
        return Stage(1, ((1, 1),), range(run.first_step, run.timeline.max_steps), np.arange(len(run.data.rows)))

    def state_dict(self) -> files.Record:
        return {"selected": self._selected}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._selected = state["selected"]


class RowFeedback(Component):
    """Reports each step's results to the selector: the rows' losses and margins, or the rewards of their samples."""

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._selection = run.get(Selection)
        self._read_results: Callable[[], list[LossAndMargin]] | None = None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.curriculum is not None

    def before_step(self, step: Step) -> None:
        is_measured = self._selection.wants_losses and step.batch_of_row is not None
        self._read_results = self.run.adapter.measure_rows(step) if is_measured else None

    def after_optimizer_step(self, step: Step) -> None:
        if self._read_results is None:
            self._selection.report(step.sampled)
            return
        measured: dict[int, LossAndMargin] = {}
        for of_process in ranks.gather(dict(zip(step.own, self._read_results(), strict=True))):
            measured |= of_process
        rows = enumerate(zip(step.rows, step.rewards, strict=True))
        self._selection.report([RowResult(row, *measured[index], list(rewards)) for index, (row, rewards) in rows])


class Curriculum(Component):
    """Scores the rows, builds the grid, and passes it to the selector. The source calls this once it has the pairs."""

    name = "curriculum"
    depends_on_rows = True

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        assert run.config.curriculum is not None
        self._config = run.config.curriculum
        self._settings = self._config.settings
        self._selection = run.get(Selection)
        self._scoring = self._open_scoring()
        self._prompt_scorer = self._choose_prompt_scorer()
        self._pair_scorer = self._choose_pair_scorer()
        self._check_scorer_inputs(self._prompt_scorer)
        if not run.config.sampling:
            self._check_scorer_inputs(self._pair_scorer)
        self._checks_scores = True
        """Whether cheap scorers must give a resumed run the scores that its checkpoint has."""
        self._bins: Bins | None = None
        self._first_copies: Rows | None = None
        self._scores: dict[str, Scores] = {}
        """The scores by axis: `prompts` has one per dataset row, and `pairs` has one per pair of the traversal."""

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.config.curriculum is not None

    def after_step(self, global_step: int, control: TrainerControl) -> None:
        stage = self._selection.stage_at(global_step - 1)
        self.run.log.metrics["stage"] = stage.number
        if global_step - 1 == stage.steps.start:
            self.run.log.event("stage", global_step, stage=stage.number, cells=stage.cells, steps=len(stage.steps))

    def state_dict(self) -> files.Record:
        return {"checks_scores": self._checks_scores}

    def checkpoint_files(self) -> CheckpointFiles:
        return {_SCORES_FILE: self.run.log.folder / _SCORES_FILE}

    def restore(self, state: files.Record, folder: Path) -> None:
        """Load the saved scores, since the model that computed them is no longer available."""
        self._scores = load_file(folder / _SCORES_FILE)
        # A transform may be random, so its prompts need not get the same scores again.
        is_repeatable = self.run.has_same_tokens and not has_transform(self.run.data.given)
        self._checks_scores = state["checks_scores"] and is_repeatable

    @property
    def pair_columns(self) -> list[str] | None:
        """The columns that the pair scorer reads, or None if it may read any."""
        if self._pair_scorer is None:
            return []
        traits = self._pair_scorer.traits
        return None if traits.columns is None else [*traits.columns, *traits.optional_columns]

    def score_prompts(self) -> None:
        run, scorer = self.run, self._prompt_scorer
        column = scorer.traits.category_column if scorer and self._config.follows_rewards else None
        categories = Bins.of_categories(run.data.rows, column) if column else None
        if categories:
            self._keep_scores("prompts", categories.of_row.astype(float), scorer)
        else:
            self._score("prompts", scorer, run.data.rows)
        self._save_scores()
        if scorer:  # A column may stand in for the scorer that the settings name.
            run.log.add_settings(curriculum=self._config.describe() | {"prompt_scorer": scorer.describe()})
        if rewards := run.find(RewardRecord):
            self._bins = categories or Bins.of_scores(self._scores["prompts"], self._settings.grid[0])
            has_environment = run.data.seen_prompts is not None
            self._first_copies = find_first_copies(run.data.rows, self._bins.of_row, has_environment)
            rewards.count_rows(run.data.rows, self._first_copies)
            rewards.count_bins(self._bins)

    def score_pairs(self, pairs: Dataset) -> None:
        self._score("pairs", self._pair_scorer, pairs)
        self._save_scores()

    def forget_pairs(self) -> None:
        """Drop the pairs' scores, because a new round has other pairs."""
        self._scores.pop("pairs", None)

    def traverse_run(self, steps: range, rows: Rows | None = None) -> None:
        """Score the dataset, or those `rows` of it, and plan one traversal over `steps`."""
        dataset = self.run.data.rows
        if self._config.follows_rewards:
            self.score_prompts()
            self.traverse_bins(steps, np.arange(len(dataset)) if rows is None else rows)
            return
        # The pairs come first, since a bad score among them is found at once.
        self.score_pairs(dataset if rows is None else dataset.select(rows))
        self.score_prompts()
        self.traverse_grid(steps, rows)

    def traverse_bins(self, steps: range, rows: Rows) -> None:
        """Pass the prompts to a selector with `follows_rewards`, for which rewards replace the grid's second axis."""
        assert self._bins is not None
        grid = Grid((len(self._bins.names), 1), self._bins.cells(rows))
        unscored = np.broadcast_to(0.0, len(self._scores["prompts"]))
        traversal = self._begin(grid.cells, unscored, steps, self.run.order_seed)
        self.run.log.traversal({"round": None, **plan.describe(grid, traversal, None, None)})
        binned = f", in {len(grid.cells):,} bins by {self._prompt_scorer.name}" if self._prompt_scorer else ""
        choice = f"The {self._config.selector} chooses each step's prompts."
        if self._config.selector.name == "learnability":
            choice = "Each step favours the prompts whose responses get different rewards."
        ranks.notify(f"Curriculum: {len(rows):,} prompts{binned}. {choice}")

    def traverse_grid(self, steps: range, rows: Rows | None = None, round: int | None = None) -> None:
        """Plan a traversal of the scored pairs. `rows` gives each pair's row in the dataset, in ascending order."""
        run = self.run
        complexity = self._scores["prompts"]
        ids = np.arange(len(complexity)) if rows is None else rows
        distinguishability = np.full(len(complexity), np.nan)
        distinguishability[ids] = self._scores["pairs"]
        grid = self._config.build_grid(complexity[ids], self._scores["pairs"], self._pair_scorer, run.order_seed, round)
        grid = grid.of_rows(ids)
        cells = {cell: grid.cells[cell] for cell in self._order_cells(grid, round)}
        seed = run.order_seed if round is None else derive_seed(run.order_seed, round)
        traversal = self._begin(cells, distinguishability, steps, seed)
        self._announce(grid, traversal, round)
        if rows is None and run.data.is_dpo:
            dataset = run.data.rows.with_format(None)
            run.log.examples({cell: dataset[int(members[0])] for cell, members in cells.items()})
            run.log.dropped((row, distinguishability[row], dataset[row]) for row in grid.dropped.tolist())

    def _begin(self, cells: dict[Cell, Rows], distinguishability: Scores, steps: range, seed: int) -> Traversal:
        timeline = self.run.timeline
        traversal = Traversal(
            cells,
            self._scores["prompts"],
            distinguishability,
            steps.start + 1,
            timeline.step_sizes(steps),
            timeline.epoch_steps,
            seed,
            self._first_copies,
        )
        self._selection.begin(traversal)
        return traversal

    def _announce(self, grid: Grid, traversal: Traversal, round: int | None) -> None:
        schedule = self._selection.schedule
        scorer_name = self._pair_scorer.name if self._pair_scorer else None
        description = {"round": round, **plan.describe(grid, traversal, schedule, scorer_name)}
        self.run.log.traversal(description)
        title = "Curriculum" if round is None else f"Curriculum of round {round}"
        how = f"in the order {self._config.ordering.name}" if schedule else f"by the {self._config.selector}"
        ranks.notify(
            f"{title}: {description['rows']:,} rows, a {grid.shape[0]} x {grid.shape[1]} grid, "
            f"{description['steps']:,} steps, {how}.\n{plan.render(description)}"
        )
        stages = max(stage.number for stage in schedule.stages) if schedule else len(grid.cells)
        if stages < len(grid.cells):
            ranks.warn(
                f"There are too few steps to give each of the {len(grid.cells)} cells its own, so neighbouring cells "
                f"were merged into {stages} stages. Use a smaller grid or batch."
            )

    def _order_cells(self, grid: Grid, round: int | None) -> list[Cell]:
        """Return the cells in training order. A resumed run reuses the saved order, as an ordering may be stateful."""
        if planned := self.run.log.planned(round):
            return [(entry["cell"][0], entry["cell"][1]) for entry in planned["cells"]]
        with global_generators_seeded(derive_seed(self.run.order_seed, "ordering", round)):
            return calls.order(self._config.ordering, list(grid.cells), self.run.order_seed)

    def _score(self, axis: str, scorer: Plugin | None, dataset: Dataset) -> None:
        is_known = axis in self._scores
        if not is_known or scorer is None or (scorer.traits.cheap and self._checks_scores):
            self._keep_scores(axis, self._scoring.score(scorer, dataset), scorer)

    def _keep_scores(self, axis: str, scores: Scores, scorer: Plugin | None) -> None:
        if not np.array_equal(self._scores.setdefault(axis, scores), scores):
            raise CurriError(f"The checkpoint was made with other data: the {scorer} now gives other scores.")

    def _save_scores(self) -> None:
        if self.run.log.writes:
            with files.replacing(self.run.log.folder / _SCORES_FILE) as scratch:
                save_file(self._scores, scratch, metadata={"version": str(files.FORMAT_VERSION)})

    def _open_scoring(self) -> Scoring:
        run = self.run
        services = ScoringServices(lambda: run.models, lambda: run.data.chat_tokenizer, run.args.seed)
        training = AdapterSettings.of_run(
            run.args.learning_rate,
            getattr(run.args, "beta", AdapterSettings.beta),
            run.timeline.step_rows,
            run.data.max_length,
            is_lora=adapters.is_peft(run.model),
        )
        return Scoring(services, run.data.tokenizer, self._settings.cache_dir, training)

    @property
    def _can_generate(self) -> bool:
        return hasattr(self.run.model, "can_generate") and self.run.model.can_generate()

    def _choose_prompt_scorer(self) -> Plugin | None:
        scorer = self._config.choose_prompt_scorer(self.run.data.rows.column_names)
        if scorer and scorer.traits.uses_model and not self._can_generate:
            raise CurriError(
                f"{scorer.name} samples from the model, which a {type(self.run.model).__name__} cannot do. Add the "
                "scores beforehand with score_prompts(dataset, language_model), or use prompt_scorer='length'."
            )
        return scorer

    def _choose_pair_scorer(self) -> Plugin | None:
        config = self.run.config
        given = self._config.pair_scorer
        if config.sampling and given and given.traits.needs_starting_model:
            raise CurriError(
                f"{given.name} needs the initial model, which is gone by the time that later rounds have their "
                "pairs. Remove pair_scorer: drawn pairs have scores."
            )
        if self._config.follows_rewards:
            return None
        if config.resample_every == "step" or self.run.adapter.samples:
            self._check_has_one_axis()
            return None
        columns = (*SCORE_COLUMNS, "scores") if config.sampling else self.run.data.rows.column_names
        scorer = self._config.choose_pair_scorer(columns, config.groups is not None)
        if scorer and scorer.traits.needs_all_rows and not self._can_generate:
            raise CurriError(f"{scorer.name} needs a language model. Add the scores beforehand with score_pairs.")
        return scorer

    def _check_scorer_inputs(self, scorer: Plugin | None) -> None:
        if scorer is None:
            return
        select_inputs(scorer, self.run.data.rows)
        if self.run.data.has_images and (scorer.traits.sampled_tokens or scorer.traits.forward_passes):
            raise CurriError(
                f"The {scorer} would not see the images. Use prompt_scorer='length', score columns, or a function."
            )

    def _check_has_one_axis(self) -> None:
        reason = "Each step samples its own responses, so there is no pair to score ahead"
        fix = "" if self.run.adapter.samples else ", or sample in rounds instead of resample_every='step'"
        if self._settings.drop_hardest:
            raise CurriError(f"{reason}. Remove drop_hardest{fix}.")
        if self._settings.grid[1] == 1:
            return
        if self._config.pair_scorer is not None:
            raise CurriError(f"{reason}. Remove pair_scorer{fix}.")
        if self._settings.grid[0] == 1:
            raise CurriError(f"{reason}, and the grid gives the prompts one bin. Give them more{fix}.")
        ranks.notify(f"{reason}. The curriculum has one axis: it orders the prompts.")
