"""How clearly a model prefers the chosen response: as it starts, or after training on other prompts."""

from collections.abc import Sequence
from statistics import fmean
from typing import Annotated

from pydantic import Field

from curri_plugins.base.checks import Count, Moderate, Per, Several, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import digest
from curri_plugins.base.text import PROMPT_COLUMNS, Row
from curri_plugins.plugins.protocols import ScoringContext


class ReferenceMargin:
    """log p(chosen) − log p(rejected) under the starting model, per token so that length does not decide it.

    It keeps its sign: a pair that the model has the wrong way round is the hardest, not as easy as its opposite.
    """

    version = 1
    forward_passes = 1
    needs_starting_model = True
    columns = ("prompt", "chosen", "rejected")
    optional_columns = PROMPT_COLUMNS

    @checked
    def __init__(self, per: Per = "token", signed: bool = True) -> None:
        self._total, self._signed = fmean if per == "token" else sum, signed

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        chosen, rejected = (context.log_probs(rows, [row[side] for row in rows]) for side in ("chosen", "rejected"))
        margins = [self._total(a or [0.0]) - self._total(b or [0.0]) for a, b in zip(chosen, rejected, strict=True)]
        return margins if self._signed else [*map(abs, margins)]


class HeldOutMargin:
    """h(chosen) − h(rejected) under a model that was trained briefly on the other folds of the prompts.

    It follows Selective DPO (arXiv 2502.09650). Low or negative means hard, or wrongly labelled. A group has the mean
    over its pairs. Options that are left at None are the run's own.
    """

    needs_all_rows = True
    needs_starting_model = True
    zero_is_tie = False
    columns = ("prompt", "chosen", "rejected")
    optional_columns = (*PROMPT_COLUMNS, "responses", "scores", "ranks")

    @checked
    def __init__(
        self,
        folds: Several = 2,
        learning_rate: Moderate | None = None,
        beta: Moderate | None = None,
        batch_size: Count | None = None,
        max_length: Count | None = None,
        epochs: Moderate = 1.0,
        rank: Annotated[int, Field(ge=1, le=10**6)] = 8,
    ) -> None:
        options = {"learning_rate": learning_rate, "beta": beta, "epochs": epochs}
        options |= {"batch_size": batch_size, "max_length": max_length, "rank": rank}
        self.folds, self.options = folds, {name: value for name, value in options.items() if value is not None}
        self.forward_passes = 2 + 2 * epochs * (folds - 1)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        assert context.held_out_margins is not None
        prompts = [digest(context.seed, row["prompt"]) for row in rows]
        fold_of = {prompt: number % self.folds for number, prompt in enumerate(sorted(set(prompts)))}
        if len(fold_of) < self.folds:
            raise CurriError(f"held_out_margin needs a prompt for each of {self.folds} folds, and has {len(fold_of)}.")
        margins: dict[int, float] = {}
        for fold in range(self.folds):
            trained, scored = (
                [n for n, key in enumerate(prompts) if (fold_of[key] == fold) == side] for side in (False, True)
            )
            margins.update(zip(scored, context.held_out_margins(rows, trained, scored, **self.options), strict=True))
        return [margins[number] for number in range(len(rows))]
