"""Samples of the policy, and their KL to the initial model, for the health checks and the KL target alike."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from curri_plugins.base import files, ranks
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.protocols import POLICY, REFERENCE
from curri_plugins.references import drift
from curri_plugins.references.drift import Completion
from curri_plugins.references.moving import MovingReference
from curri_plugins.training.config import RunConfig
from curri_plugins.training.health.sampler import Sampler, Samples
from curri_plugins.training.health.start import StartingModel
from curri_plugins.training.setup import Setup, build_models

# A KL target follows more prompts where the samples are short, to measure about this many tokens.
_TOKENS_TO_STEER_BY = 192
_MAX_PROMPTS = 64
# The rounding floor is measured on the ends of a few prompts.
_FLOOR_PROMPTS = 4
_FLOOR_TOKENS = 16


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
        self.policy = build_models(setup.model, None, setup.chat_tokenizer, setup.args, setup.optimizer)
        """For measurements that need no second model."""
        self.starting_model = StartingModel(setup, self.policy, reference, moving)
        self.floor = 0.0
        """The KL that rounding alone produces."""
        self._latest: tuple[int, Samples] | None = None

    def start(self, state: files.Record | None, folder: Path | None) -> None:
        """`state` is its own in the checkpoint that is resumed."""
        if state and state["size"] and folder:
            for name, kept in zip(("num_prompts", "max_new_tokens"), state["size"], strict=True):
                if getattr(self._config.health, name, None) not in (None, kept):
                    ranks.warn(f"The health checks keep the run's {name}={kept}, so that they compare with its start.")
            self.starting_model.restore(state["start"], folder)
            self.sampler = Sampler(self._config, self._setup, self.starting_model, state["size"])
            self.floor = self._measure_floor() if state["floor"] is None else state["floor"]
            return
        self.sampler = Sampler(self._config, self._setup, self.starting_model, None)
        self.starting_model.find(self.sampler.requests[0].prompt)
        self.floor = self._measure_floor()
        if self._config.target_kl and not getattr(self._config.health, "num_prompts", None):
            self._add_prompts_if_short()

    @property
    def has_sampled(self) -> bool:
        """At this step."""
        return self._latest is not None and self._latest[0] == self._setup.state.global_step

    def sample(self, with_start: bool = False) -> list[Samples]:
        """Return the policy's samples, which are drawn once a step; `with_start`, the initial model's follow."""
        step, others = self._setup.state.global_step, [REFERENCE] if with_start else []
        if self._latest and self.has_sampled:
            return [self._latest[1], *(self.sampler.sample(*others) if others else ())]
        own, *of_start = self.sampler.sample(POLICY, *others)
        if step and self.starting_model.kind:
            own = replace(own, kl=self.kl_along(own.completions))
        self._latest = step, own
        return [own, *of_start]

    def forget_samples(self) -> None:
        self._latest = None

    def kl_along(self, completions: Sequence[Completion]) -> float:
        """Return KL(policy ‖ initial model) in nats per token, without the part that is due to rounding."""
        with self.starting_model.at_hand():
            found = drift.kl_to_reference(self.starting_model.models, completions)
        return max(float(found.mean(dtype=float)) - self.floor, 0.0)

    def describe_kl(self, kl: float) -> str:
        if kl < self.floor:
            return f"below the {self.floor:.1g} nats per token that can be measured in this model's precision"
        return f"{kl:.2g} nats per token"

    def state_dict(self) -> files.Record:
        return {"start": self.starting_model.kind, "size": self.sampler.size, "floor": self.floor}

    def _measure_floor(self) -> float:
        prompts = [request.prompt[-_FLOOR_TOKENS:] for request in self.sampler.requests[:_FLOOR_PROMPTS]]
        with self.policy.phase():  # The last token is only there to be predicted.
            return drift.rounding_floor(self.policy, [Completion(ids[:1], (*ids[1:], ids[-1])) for ids in prompts])

    def _add_prompts_if_short(self) -> None:
        (samples,) = self.sample()
        count, max_new_tokens = self.sampler.size
        wanted = min(round(_TOKENS_TO_STEER_BY / samples.statistics.length), _MAX_PROMPTS)
        if wanted > count:
            self.sampler = Sampler(self._config, self._setup, self.starting_model, (wanted, max_new_tokens))
            self.forget_samples()
