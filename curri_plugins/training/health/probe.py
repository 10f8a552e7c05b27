"""Samples of the policy beside its starting model, for the health checks and the KL target alike."""

from pathlib import Path

from curri_plugins.base import files, ranks
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import POLICY, REFERENCE
from curri_plugins.references.moving import MovingReference
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.sampler import Sampler, Samples
from curri_plugins.training.health.start import StartingModel
from curri_plugins.training.setup import Setup


def why_no_samples(setup: Setup) -> str | None:
    if adapters.is_peft(setup.model) and setup.model.active_peft_config.is_prompt_learning:
        return "a prompt-learning adapter"
    return "images" if setup.has_images else None


class Probe:
    sampler: Sampler

    def __init__(
        self, config: RunConfig, setup: Setup, reference: Network | None, moving: MovingReference | None
    ) -> None:
        self._config, self._setup = config, setup
        self.starting_model = StartingModel(setup, reference, moving)
        self._latest: tuple[int, Samples] | None = None

    def start(self, state: files.Record | None, folder: Path | None) -> None:
        """`state` is its own in the checkpoint that is resumed."""
        if state and state["size"] and folder:
            for name, kept in zip(("num_prompts", "max_new_tokens"), state["size"], strict=True):
                if getattr(self._config.health, name, None) not in (None, kept):
                    ranks.warn(f"The health checks keep the run's {name}={kept}, so that they compare with its start.")
            self.starting_model.restore(state["start"], folder)
            self.sampler = Sampler(self._config, self._setup, self.starting_model, state["size"])
        else:
            self.sampler = Sampler(self._config, self._setup, self.starting_model, None)
            self.starting_model.find(self.sampler.requests[0].prompt)

    @property
    def has_sampled(self) -> bool:
        """At this step."""
        return self._latest is not None and self._latest[0] == self._setup.state.global_step

    def sample(self, with_start: bool = False) -> list[Samples]:
        """The policy's, once a step. The starting model's share their batch."""
        others = [REFERENCE] if with_start else []
        if self._latest and self.has_sampled:
            return [self._latest[1], *(self.sampler.sample(*others) if others else ())]
        found = self.sampler.sample(POLICY, *others)
        self._latest = self._setup.state.global_step, found[0]
        return found

    def state_dict(self) -> files.Record:
        return {"start": self.starting_model.kind, "size": self.sampler.size}
