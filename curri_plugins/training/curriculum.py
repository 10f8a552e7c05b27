"""The curriculum's part in a run: score the rows, and hand the grid to the selector."""

from pathlib import Path

import numpy as np
from datasets import Dataset
from safetensors.numpy import load_file, save_file

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows, Scores
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed
from curri_plugins.curriculum import plan
from curri_plugins.curriculum.bins import Bins, find_first_copies
from curri_plugins.curriculum.grid import Grid
from curri_plugins.curriculum.margin import Training
from curri_plugins.curriculum.scoring import Scoring, Services, select_inputs
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import adapters
from curri_plugins.plugins import calls
from curri_plugins.plugins.protocols import Cell, Traversal
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.pooling import SCORE_COLUMNS
from curri_plugins.training.config import RunConfig
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup

SCORES_FILE = "scores.safetensors"


class Curriculum:
    def __init__(self, config: RunConfig, setup: Setup, selection: Selection) -> None:
        assert config.curriculum is not None
        self._config, self._settings = config.curriculum, config.curriculum.settings
        self._setup, self._selection = setup, selection
        services = Services(lambda: setup.models, lambda: setup.chat_tokenizer, setup.args.seed)
        args, tokenizer = setup.args, getattr(setup.processing_class, "tokenizer", setup.processing_class)
        shape = getattr(args, "beta", Training.beta), setup.timeline.step_rows, setup.max_length
        training = Training.of_run(args.learning_rate, *shape, is_lora=adapters.is_peft(setup.model))
        self._scoring = Scoring(services, tokenizer, self._settings.cache_dir, training)
        self._prompt_scorer = self._choose_prompt_scorer()
        self._pair_scorer = self._choose_pair_scorer(config)
        for scorer in (self._prompt_scorer, None if config.sampling else self._pair_scorer):
            if scorer:
                select_inputs(scorer, setup.dataset)
            if scorer and setup.has_images and (scorer.traits.sampled_tokens or scorer.traits.forward_passes):
                raise CurriError(
                    f"The {scorer} would not see the images. Use prompt_scorer='length', score columns, or a function."
                )
        self._checks_scores = True
        self._bins: Bins | None = None
        self._first_copies: Rows | None = None
        """Whether other columns add to the prompt, as with an environment. Copies must then agree in all of them."""
        self._scores: dict[str, Scores] = {}
        """`prompts` has one for each row of the dataset, `pairs` one for each pair of the current traversal."""

    @property
    def pair_columns(self) -> list[str] | None:
        """Those that the pair scorer reads; None for all."""
        scorer = self._pair_scorer
        required = scorer.traits.columns if scorer else []
        return None if required is None else [*required, *(scorer.traits.optional_columns if scorer else ())]

    def restore(self, folder: Path, has_same_tokens: bool) -> None:
        """The model that gave these scores is gone by now. Those that come from the data must still agree."""
        self._scores, self._checks_scores = load_file(folder / SCORES_FILE), has_same_tokens

    def forget_pairs(self) -> None:
        self._scores.pop("pairs", None)

    def score_prompts(self) -> None:
        setup, scorer = self._setup, self._prompt_scorer
        column = scorer.traits.category_column if scorer and self._config.follows_rewards else None
        categories = Bins.of_categories(setup.dataset, column) if column else None
        if categories:
            self._keep("prompts", categories.of_row.astype(float), scorer)
        else:
            self._score("prompts", scorer, setup.dataset)
        self._save()
        if scorer:  # A column may stand in for the one that the settings name.
            setup.log.add_settings(curriculum=self._config.describe() | {"prompt_scorer": scorer.describe()})
        if setup.rewards:
            self._bins = categories or Bins.of_scores(self._scores["prompts"], self._settings.grid[0])
            self._first_copies = find_first_copies(setup.dataset, self._bins.of_row, setup.seen_prompts is not None)
            setup.rewards.count_rows(setup.dataset, self._first_copies, setup.state.global_step)
            setup.rewards.count_bins(self._bins)

    def score_pairs(self, pairs: Dataset) -> None:
        self._score("pairs", self._pair_scorer, pairs)
        self._save()

    def traverse_run(self, steps: range, rows: Rows | None = None) -> None:
        """One traversal of the dataset, or of those `rows` of it."""
        dataset = self._setup.dataset
        if self._config.follows_rewards:
            self.score_prompts()
            self.traverse_bins(steps, np.arange(len(dataset)) if rows is None else rows)
            return
        self.score_pairs(dataset if rows is None else dataset.select(rows))  # First: a bad score is found in no time.
        self.score_prompts()
        self.traverse(steps, rows)

    def traverse_bins(self, steps: range, rows: Rows) -> None:
        """For a selector that follows the rewards, which take the place of the second axis."""
        assert self._bins is not None
        bins, complexity, setup = self._bins, self._scores["prompts"], self._setup
        grid, unscored = Grid((len(bins.names), 1), bins.cells(rows)), np.broadcast_to(0.0, len(complexity))
        traversal = self._begin(grid.cells, unscored, steps, setup.order_seed)
        setup.log.traversal({"round": None, **plan.describe(grid, traversal, None, None)})
        binned = f", in {len(grid.cells):,} bins by {scorer.name}" if (scorer := self._prompt_scorer) else ""
        ranks.notify(f"Curriculum: {len(rows):,} prompts{binned}. The {self._config.selector} chooses as the run goes.")

    def traverse(self, steps: range, rows: Rows | None = None, round: int | None = None) -> None:
        """Of the scored groups, over `steps`. Online, `rows` gives each group's row in the dataset, ascending."""
        config, setup, complexity = self._config, self._setup, self._scores["prompts"]
        ids, distinguishability = np.arange(len(complexity)) if rows is None else rows, np.full(len(complexity), np.nan)
        distinguishability[ids] = self._scores["pairs"]
        grid = config.build_grid(complexity[ids], self._scores["pairs"], self._pair_scorer, setup.order_seed, round)
        grid = grid.of_rows(ids)
        cells = {cell: grid.cells[cell] for cell in self._order(grid, round)}
        seed = setup.order_seed if round is None else derive_seed(setup.order_seed, round)
        traversal = self._begin(cells, distinguishability, steps, seed)
        self._announce(grid, traversal, round)
        if rows is None and setup.is_dpo:
            plain = setup.dataset.with_format(None)
            setup.log.examples({cell: plain[int(cells[cell][0])] for cell in cells})
            setup.log.dropped((row, distinguishability[row], plain[row]) for row in grid.dropped.tolist())

    def _begin(self, cells: dict[Cell, Rows], distinguishability: Scores, steps: range, seed: int) -> Traversal:
        timeline = self._setup.timeline
        when = steps.start + 1, timeline.step_sizes(steps), timeline.epoch_steps
        traversal = Traversal(cells, self._scores["prompts"], distinguishability, *when, seed, self._first_copies)
        self._selection.begin(traversal)
        return traversal

    def _announce(self, grid: Grid, traversal: Traversal, round: int | None) -> None:
        config, schedule = self._config, self._selection.schedule
        by = self._pair_scorer.name if self._pair_scorer else None
        description = {"round": round, **plan.describe(grid, traversal, schedule, by)}
        self._setup.log.traversal(description)
        title = "Curriculum" if round is None else f"Curriculum of round {round}"
        how = f"in the order {config.ordering.name}" if schedule else f"by the {config.selector}"
        ranks.notify(
            f"{title}: {description['rows']:,} rows, a {grid.shape[0]} x {grid.shape[1]} grid, "
            f"{description['steps']:,} steps, {how}.\n{plan.render(description)}"
        )
        if schedule and (stages := max(stage.number for stage in schedule.stages)) < len(grid.cells):
            ranks.warn(
                f"There are too few steps to give each of the {len(grid.cells)} cells its own, so neighbouring cells "
                f"were merged into {stages} stages. Use a smaller grid or batch."
            )

    def _save(self) -> None:
        if self._setup.log.writes:
            with files.replacing(self._setup.log.folder / SCORES_FILE) as scratch:
                save_file(self._scores, scratch, metadata={"version": str(files.FORMAT_VERSION)})

    def _score(self, axis: str, scorer: Plugin | None, dataset: Dataset) -> None:
        stored = self._scores.get(axis)
        if stored is None or scorer is None or (scorer.traits.cheap and self._checks_scores):
            self._keep(axis, self._scoring.score(scorer, dataset), scorer)

    def _keep(self, axis: str, scores: Scores, scorer: Plugin | None) -> None:
        if not np.array_equal(self._scores.setdefault(axis, scores), scores):
            raise CurriError(f"The checkpoint was made with other data: the {scorer} now gives other scores.")

    def _order(self, grid: Grid, round: int | None) -> list[Cell]:
        """On resume, the order that was planned: an ordering with state has moved on since."""
        if planned := self._setup.log.planned(round):
            return [(entry["cell"][0], entry["cell"][1]) for entry in planned["cells"]]
        with global_generators_seeded(derive_seed(self._setup.order_seed, "ordering", round)):
            return calls.order(self._config.ordering, list(grid.cells), self._setup.order_seed)

    def _choose_prompt_scorer(self) -> Plugin | None:
        scorer, model = self._config.choose_prompt_scorer(self._setup.dataset.column_names), self._setup.model
        if scorer and scorer.traits.uses_model and not getattr(model, "can_generate", lambda: False)():
            raise CurriError(
                f"{scorer.name} samples from the model, which a {type(model).__name__} cannot do. Add the scores "
                "beforehand with score_prompts(dataset, language_model), or use prompt_scorer='length'."
            )
        return scorer

    def _choose_pair_scorer(self, config: RunConfig) -> Plugin | None:
        chosen = self._config.pair_scorer
        if config.sampling and chosen and chosen.traits.needs_starting_model:
            raise CurriError(
                f"{chosen.name} needs the starting model, which is gone by the time that later rounds have their "
                "pairs. Remove pair_scorer: drawn pairs have scores."
            )
        if self._config.follows_rewards:
            return None
        if config.resample_every == "step" or self._setup.trainer_samples:
            self._check_has_one_axis()
            return None
        of_groups = config.groups is not None and not config.groups.is_listwise
        columns = (*SCORE_COLUMNS, "scores") if config.sampling else self._setup.dataset.column_names
        scorer = self._config.choose_pair_scorer(columns, of_groups)
        if scorer and scorer.traits.needs_all_rows and not getattr(self._setup.model, "can_generate", bool)():
            raise CurriError(f"{scorer.name} needs a language model. Add the scores beforehand with score_pairs.")
        return scorer

    def _check_has_one_axis(self) -> None:
        reason = "Each step samples its own responses, so there is no pair to score ahead"
        fix = "" if self._setup.trainer_samples else ", or sample in rounds instead of resample_every='step'"
        if self._settings.drop_hardest:
            raise CurriError(f"{reason}. Remove drop_hardest{fix}.")
        if self._settings.grid[1] == 1:
            return
        if self._config.pair_scorer is not None:
            raise CurriError(f"{reason}. Remove pair_scorer{fix}.")
        if self._settings.grid[0] == 1:
            raise CurriError(f"{reason}, and the grid gives the prompts one bin. Give them more{fix}.")
        ranks.notify(f"{reason}. The curriculum has one axis: it orders the prompts.")
