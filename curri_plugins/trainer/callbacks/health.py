from typing import Any

from curri_plugins.errors import CurriError, check_count, check_number
from curri_plugins.generation.backend import resolve_follower
from curri_plugins.plugins.resolve import Spec
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import HealthSettings, RunConfig
from curri_plugins.trainer.monitor.monitor import Monitor


class HealthCallback(CurriCallback):
    """Warn when a run goes bad, and say what to do. It changes no weight.

    Args:
        every: The steps between two checks that sample, or below 1 a share of the run. By default, what keeps them
            within 5% of its time. The last step is always checked.
        max_kl: The budget of KL to the starting model, in nats per token. By default 1.
        stop: Save a checkpoint and stop, at the first warning.
        num_prompts: How many training prompts are followed. By default 16, or 8 in a short run.
        max_new_tokens: Of a sample. By default twice the length of a chosen response, and less in a short run.
        ref_model: Not needed. If given, it must be the trainer's.
        generator: `"local"` or `"vllm"`. By default vLLM if the run samples online with it.
    """

    needs = "health"

    def __init__(
        self,
        every: float | None = None,
        max_kl: float | None = None,
        stop: bool = False,
        *,
        num_prompts: int | None = None,
        max_new_tokens: int | None = None,
        ref_model: Any = None,
        generator: Spec | None = None,
    ) -> None:
        super().__init__(ref_model)
        is_share = isinstance(every, float) and 0 < every < 1
        counts = {"every": None if is_share else every, "num_prompts": num_prompts, "max_new_tokens": max_new_tokens}
        for setting, value in counts.items():
            if value is not None:
                check_count(setting, value)
        if max_kl is not None:
            check_number("max_kl", max_kl, above=True)
        if not isinstance(stop, bool):
            raise CurriError(f"stop={stop!r} must be True or False.")
        self._settings = HealthSettings(every, max_kl, stop, num_prompts, max_new_tokens)
        self._generator = None if generator is None else resolve_follower(generator, "a health check")

    def configure(self, config: RunConfig) -> None:
        config.health, config.health_generator = self._settings, self._generator

    @property
    def monitor(self) -> Monitor:
        """That of the latest `train()`. Like `prepare`, it is not public."""
        pipeline = self.attachment.pipeline if self.attachment else None
        if pipeline is None or pipeline.run.monitor is None:
            raise AttributeError("No run has been watched yet.")
        return pipeline.run.monitor
