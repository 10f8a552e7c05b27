from curri_plugins.base.declarations import takes
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.settings import CurriculumSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class CurriculumCallback(CurriCallback):
    """Train from easy to hard, over a grid of prompt complexity and pair distinguishability.

    The method is that of 2D-Curri-DPO (arXiv 2504.07856). The number of steps and the learning-rate schedule stay the
    trainer's own.
    """

    needs = "curriculum"

    @takes(CurriculumSettings)
    def __init__(self, settings: CurriculumSettings) -> None:
        super().__init__()
        self._config = CurriculumConfig(settings)

    def configure(self, config: RunConfig) -> None:
        config.curriculum = self._config
