"""The combined settings of the callbacks in a trainer's list."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.rounds import SamplingConfig
from curri_plugins.settings import HealthSettings, PackingSettings, SoftLabelSettings

# The default budget of KL to the initial model, in nats per token.
_MAX_KL = 1.0


@dataclass(frozen=True)
class GroupConfig:
    loss: Plugin
    size: int
    replay_size: int = 0
    max_tokens: int | None = None


@dataclass(frozen=True)
class CommandConfig:
    """The settings that only `curri train` has.

    Attributes:
        held_out: The rows that `curri evaluate` reads by default.
        split: Digests of the prompts that the command took out of the training data, or None if it took none.
        test_size: The value of `--test_size`, if it was given.
        keeps_best: Whether to end with the weights that do best on the evaluation data.
        keeps_stored_rate: Whether a resumed run keeps its checkpoint's learning rate, since the command has none.
    """

    held_out: Dataset | None = None
    split: list[str] | None = None
    test_size: float | None = None
    keeps_best: bool = False
    keeps_stored_rate: bool = False


@dataclass
class RunConfig:
    """The settings of a run. Each callback fills in its own fields, which keep their defaults if it is absent."""

    callbacks: Sequence[Any] = ()
    curriculum: CurriculumConfig | None = None
    sampling: SamplingConfig | None = None
    resample_every: int | str = 1
    """A number of epochs, or `"step"`."""
    measures_length: bool = False
    """Whether online sampling's `max_new_tokens` is to be measured on the model's own responses."""
    label_options: dict[str, Any] = field(default_factory=dict)
    """The values of `labels` and `reward_scale` that the sampling callback was given."""
    soft_labels: SoftLabelSettings | None = None
    groups: GroupConfig | None = None
    labelled_by: str | None = None
    """The name of the callback that sets the rows' labels."""
    reference_policy: Plugin | None = None
    reference_users: list[str] = field(default_factory=list)
    """The names of the callbacks that run the reference themselves, or move it."""
    health: HealthSettings | None = None
    health_generator: Plugin | None = None
    target_kl: float | str | None = None
    auto_target: float = 0.0
    """The value of `target_kl="auto"` for the length of this run's responses. It is set as the run measures that."""
    target_is_optional: bool = False
    """Whether `AutoCallback` chose the KL target, so that a run in which it cannot work goes on without it."""
    allows_dpop: bool = False
    """Whether offline DPO may get the DPOP penalty, which only `AutoCallback` allows."""
    packing: PackingSettings | None = None
    left_out: dict[str, str] | None = None
    """The reason for each method that `AutoCallback` left out. None without that callback."""
    command: CommandConfig = field(default_factory=CommandConfig)
    samples: bool = False
    """Whether the responses are sampled during the run, by us or by the trainer."""

    def claim_labels(self, callback: Any) -> None:
        """Record that `callback` sets the rows' labels, and raise if another does too."""
        name = type(callback).__name__
        if self.labelled_by:
            raise CurriError(f"{self.labelled_by} and {name} would both set the pairs' labels. Keep one.")
        self.labelled_by = name

    def check(self) -> None:
        """Raise if the settings of two callbacks do not fit together."""
        sampler = self.online.sampler if self.online else None
        if sampler and sampler.traits.candidates > 2 and not (self.groups or sampler.traits.pick):
            raise CurriError(f"The {sampler} has more than two candidates, and a pair takes two. Add a GroupCallback.")
        if isinstance(self.target_kl, float | int) and self.target_kl > self.max_kl:
            raise CurriError(f"target_kl={self.target_kl:g} is above the KL budget, max_kl={self.max_kl:g}. Lower it.")

    def settle_defaults(self, trainer_samples: bool, stored_settings: files.Record | None) -> None:
        """Choose the defaults that depend on the kind of run, or on the settings in the checkpoint that it resumes."""
        self.samples = trainer_samples or self.online is not None
        if self.curriculum:
            stored = stored_settings.get("curriculum") if stored_settings else None
            self.curriculum = self.curriculum.for_run(self.samples, stored)

    @property
    def online(self) -> OnlineConfig | None:
        return self.sampling if isinstance(self.sampling, OnlineConfig) else None

    @property
    def has_rounds(self) -> bool:
        """Whether responses are sampled or picked in rounds of whole epochs."""
        return self.sampling is not None and self.resample_every != "step"

    @property
    def evaluation_samples(self) -> int:
        """The number of responses that online DPO samples for each evaluation prompt."""
        return self.online.sampler.traits.candidates if self.online and self.groups else 2

    @property
    def reward_scale(self) -> float | str | None:
        """The factor from rewards to log-odds, `"auto"`, or None if only the order of the rewards counts."""
        if self.groups:
            return self.groups.loss.traits.reward_scale
        if self.sampling and (self.sampling.labels != "hard" or self.sampling.sampler.traits.reads_reward_scale):
            return self.sampling.reward_scale
        if self.soft_labels and self.soft_labels.column is None:
            return self.soft_labels.reward_scale
        return None

    @property
    def anchor(self) -> str:
        """The reference that responses are sampled against: `"initial"` or `"current"`."""
        return self.sampling.sampler.traits.anchor if self.sampling else "current"

    @property
    def moves_reference(self) -> bool:
        return self.reference_policy is not None and self.reference_policy.traits.moves

    @property
    def max_kl(self) -> float:
        """The maximum KL to the initial model, in nats per token, from whichever callback sets it."""
        if self.health and self.health.max_kl:
            return self.health.max_kl
        policy = self.reference_policy.traits if self.reference_policy else None
        if policy and policy.per == "token" and isinstance(policy.max_kl, float | int):
            return policy.max_kl
        target = self.target_kl if isinstance(self.target_kl, float | int) else self.auto_target
        return max(_MAX_KL, 2 * target)

    @property
    def has_plan(self) -> bool:
        """Whether the run's state depends on its rows and their order. Packing and health checks alone do not."""
        return bool(self.curriculum or self.labelled_by or self.moves_reference or self.target_kl)

    @property
    def plugins(self) -> dict[str, Plugin]:
        """The run's plugins, by kind."""
        plugins = list(self.curriculum.plugins) if self.curriculum else []
        if self.reference_policy:
            plugins.append(self.reference_policy)
        if self.sampling:
            plugins += self.sampling.plugins
        if self.groups:
            plugins.append(self.groups.loss)
        return {plugin.kind: plugin for plugin in plugins if plugin}

    def describe(self) -> files.Record:
        """Return the settings that decide the trained weights, as a checkpoint and `plan.json` store them."""
        sampling = {**self.sampling.describe(), "resample_every": self.resample_every} if self.sampling else None
        groups = None
        if self.groups:
            groups = {"loss": self.groups.loss.describe(), "size": self.groups.size}
            if self.online:
                groups["replay_size"] = self.groups.replay_size
        return {
            "curriculum": self.curriculum.describe() if self.curriculum else None,
            "online": sampling if self.online else None,
            "offline": None if self.online else sampling,
            "labels": {"name": "soft", **vars(self.soft_labels)} if self.soft_labels else None,
            "groups": groups,
            "reference_policy": self.reference_policy.describe() if self.reference_policy else None,
            "target_kl": self.target_kl,
        }
