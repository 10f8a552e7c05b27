from curri_plugins.base.checks import takes
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class CurriculumCallback(CurriCallback):
    """Choose which rows to train on. The number of steps and the learning-rate schedule stay the trainer's own.

    Stored rows go from easy to hard, over the grid of 2D-Curri-DPO (arXiv 2504.07856). A run that samples its
    responses chooses the prompts that are likely to give the loss a gradient.
    """

    needs = "curriculum"

    @takes(CurriculumSettings)
    def __init__(self, settings: CurriculumSettings) -> None:
        super().__init__()
        self._config = CurriculumConfig(settings)

    def configure(self, config: RunConfig) -> None:
        config.curriculum = self._config
