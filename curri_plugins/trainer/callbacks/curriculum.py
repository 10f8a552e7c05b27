import os
from collections.abc import Sequence

from curri_plugins.plugins.resolve import Spec
from curri_plugins.scoring import axes
from curri_plugins.scoring.axes import CurriculumSettings
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import RunConfig


class CurriculumCallback(CurriCallback):
    """Train from easy to hard, over a grid of prompt complexity and pair distinguishability.

    The method is that of 2D-Curri-DPO (arXiv 2504.07856). The number of steps and the learning-rate schedule stay the
    trainer's own.

    Args:
        prompt_scorer: How hard a prompt is. The default uses a `prompt_complexity` column if there is one.
        pair_scorer: How clear a preference is. `"auto"` goes by the scores, and without any gives no second axis.
        ordering: The path through the grid.
        grid: The bins on the two axes. An axis with one bin is not scored.
        pacing: `"proportional"` gives each cell steps by its size; `"equal"` gives each the same.
        smoothing: The share of a stage's steps in which the previous cell fades out.
        ties: `"spread"` shares pairs with no preference over all stages; `"last"` counts them as hardest.
        drop_hardest: That share of the rows, the lowest by the pair scorer, is not trained on. The others take their
            steps.
        cache_dir: Of the scores. By default `$CURRI_CACHE`, or `curri_plugins` in the Hugging Face cache.
    """

    needs = "curriculum"

    def __init__(
        self,
        prompt_scorer: Spec = axes.PROMPT_SCORER,
        pair_scorer: Spec = axes.PAIR_SCORER,
        ordering: Spec = axes.ORDERING,
        grid: Sequence[int] = axes.GRID,
        pacing: str = axes.PACING,
        smoothing: float = axes.SMOOTHING,
        *,
        ties: str = axes.TIES,
        cache_dir: str | os.PathLike[str] | None = None,
        drop_hardest: float = 0.0,
        selector: Spec = "auto",
    ) -> None:
        super().__init__()
        self._settings = CurriculumSettings.of(
            prompt_scorer, pair_scorer, ordering, grid, pacing, smoothing, ties, cache_dir, drop_hardest, selector
        )

    def configure(self, config: RunConfig) -> None:
        config.curriculum = self._settings
