from dataclasses import replace

from curri_plugins.base.checks import takes
from curri_plugins.models.generation.models import resolve_follower
from curri_plugins.settings import HealthSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.monitor import Monitor


class HealthCallback(CurriCallback):
    """Warn when a run goes bad, and say what to do. It changes no weight."""

    needs = "health"

    @takes(HealthSettings)
    def __init__(self, settings: HealthSettings) -> None:
        super().__init__(settings.ref_model)
        self._settings = replace(settings, ref_model=None)
        self._generator = resolve_follower(settings.generator, "a health check") if settings.generator else None

    def configure(self, config: RunConfig) -> None:
        config.health, config.health_generator = self._settings, self._generator

    @property
    def monitor(self) -> Monitor:
        """That of the latest `train()`. Like `prepare`, it is not public."""
        pipeline = self.attachment.pipeline if self.attachment else None
        if pipeline is None or pipeline.run.monitor is None:
            raise AttributeError("No run has been watched yet.")
        return pipeline.run.monitor
