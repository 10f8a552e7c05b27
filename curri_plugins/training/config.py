"""What the callbacks in a trainer's list ask for, together."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.config import CurriculumConfig
from curri_plugins.models.generation import models
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.sampling.online import OnlineConfig
from curri_plugins.sampling.rounds import SamplingConfig
from curri_plugins.settings import HealthSettings, SoftLabelSettings

_MAX_KL = 1.0


@dataclass(frozen=True)
class GroupConfig:
    loss: Plugin
    size: int
    replay_size: int = 0
    max_tokens: int | None = None
    is_listwise: bool = False
    """`ListwiseCallback` takes each distinct response once, pairs them inwards for metrics, and evaluates on pairs."""


@dataclass
class RunConfig:
    curriculum: CurriculumConfig | None = None
    sampling: SamplingConfig | None = None
    resample_every: int | str = 1
    """Epochs, or `"step"`."""
    label_options: dict[str, Any] = field(default_factory=dict)
    """Those of `labels` and `reward_scale` that the sampling callback was given."""
    soft_labels: SoftLabelSettings | None = None
    groups: GroupConfig | None = None
    labelled_by: str | None = None
    """The callback that sets the rows' labels."""
    reference_policy: Plugin | None = None
    reference_users: list[str] = field(default_factory=list)
    """The callbacks that run the reference themselves, or move it."""
    health: HealthSettings | None = None
    """It changes no weight, so it is not among the settings that a resumed run must keep."""
    health_generator: Plugin | None = None
    target_kl: float | str | None = None
    auto_target: float = 0.0
    """What `"auto"` comes to for this run's responses, before any budget."""
    target_gives_way: bool = False
    """Whether it is a default that nobody asked for."""
    packs: bool = False
    held_out: Iterable[files.Record] | None = None
    test_size: float | None = None
    """As `curri train` was given it."""
    keeps_best: bool = False
    """Whether to end with the weights that do best on the evaluation data, as `curri train` does under a KL target."""
    keeps_stored_rate: bool = False
    """Whether a resumed run goes on with its checkpoint's learning rate, because the command was given none."""
    samples: bool = False
    """Whether the responses are sampled as the run goes, by us or by the trainer."""

    def settle(self, trainer_samples: bool, state: files.Record | None) -> None:
        """What the user has left at its default, by the kind of run and our `state` in its checkpoint."""
        self.samples = trainer_samples or self.online is not None
        if self.curriculum:
            stored = (state["settings"] or {}).get("curriculum") if state else None
            self.curriculum = self.curriculum.for_run(self.samples, stored)

    def drop_target(self, why: str | None) -> None:
        """If there is a reason why the KL target cannot work."""
        if not (why and self.target_kl):
            return
        if not self.target_gives_way:
            raise CurriError(f"TargetKLCallback {why}, or remove it.")
        ranks.warn(f"The run has TRL's default learning rate, since a KL target {why}, or give --learning_rate.")
        self.target_kl = None

    @property
    def reward_scale(self) -> float | str | None:
        """None where only the order of the scores counts."""
        if self.groups:
            return self.groups.loss.traits.reward_scale
        if self.sampling and (self.sampling.labels != "hard" or self.sampling.sampler.traits.reads_reward_scale):
            return self.sampling.reward_scale
        return self.soft_labels.reward_scale if self.soft_labels and self.soft_labels.column is None else None

    @property
    def online(self) -> OnlineConfig | None:
        return self.sampling if isinstance(self.sampling, OnlineConfig) else None

    @property
    def health_backend(self) -> models.Backend | None:
        return models.backend_of(self.health_generator or (self.online.generator if self.online else None))

    @property
    def anchor(self) -> str:
        """The reference that responses are drawn against: `"initial"` or `"current"`."""
        return self.sampling.sampler.traits.anchor if self.sampling else "current"

    @property
    def moves_reference(self) -> bool:
        return self.reference_policy is not None and self.reference_policy.traits.moves

    @property
    def max_kl(self) -> float:
        """The run's budget of KL to the start, in nats per token, whichever callback was given it."""
        policy = self.reference_policy.traits if self.reference_policy else None
        given = self.health and self.health.max_kl, policy and policy.per == "token" and policy.max_kl
        target = self.target_kl if isinstance(self.target_kl, float | int) else self.auto_target
        return next((each for each in given if each and each != "auto"), max(_MAX_KL, 2 * target))

    @property
    def reads_data(self) -> bool:
        return bool(self.curriculum or self.labelled_by or self.moves_reference or self.target_kl)

    @property
    def plugins(self) -> dict[str, Plugin]:
        found = [*(self.curriculum.plugins if self.curriculum else ()), self.reference_policy]
        found += [*(self.sampling.plugins if self.sampling else ()), self.groups.loss if self.groups else None]
        return {plugin.kind: plugin for plugin in found if plugin}

    def describe(self) -> files.Record:
        sampling = self.sampling and {**self.sampling.describe(), "resample_every": self.resample_every}
        labels = self.soft_labels and {"name": "soft", **vars(self.soft_labels)}
        groups = None
        if self.groups and self.groups.is_listwise:
            labels = {"name": "listwise", **self.groups.loss.options}
        elif self.groups:
            groups = {"loss": self.groups.loss.describe(), "size": self.groups.size}
            groups |= {"replay_size": self.groups.replay_size} if self.online else {}
        return {
            "curriculum": self.curriculum and self.curriculum.describe(),
            "online": sampling if self.online else None,
            "offline": None if self.online else sampling,
            "labels": labels,
            "groups": groups,
            "reference_policy": self.reference_policy and self.reference_policy.describe(),
            "target_kl": self.target_kl,
        }
