from curri_plugins.base.checks import takes
from curri_plugins.settings import TargetKLSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig


class TargetKLCallback(CurriCallback):
    """Set the learning rate so that the run ends about `target_kl` from its start, whatever rate it was given.

    The shape of the trainer's schedule and the ratios between its parameter groups stay.
    """

    needs = "health"

    @takes(TargetKLSettings)
    def __init__(self, settings: TargetKLSettings) -> None:
        super().__init__()
        self._settings = settings

    def configure(self, config: RunConfig) -> None:
        config.target_kl = self._settings.target_kl


class DefaultTargetKLCallback(TargetKLCallback):
    """That of `curri train` when it is given no learning rate. It gives way in a run that it cannot steer."""

    def configure(self, config: RunConfig) -> None:
        super().configure(config)
        config.target_gives_way = True
