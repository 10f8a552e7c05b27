"""What the callbacks in a trainer's list ask for, together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from curri_plugins import files
from curri_plugins.errors import CurriError
from curri_plugins.online.picking import PairSettings
from curri_plugins.online.sampling import OnlineSettings
from curri_plugins.plugins.resolve import Plugin
from curri_plugins.scoring.axes import CurriculumSettings
from curri_plugins.trainer.reuse import Reuse
from curri_plugins.trainer.setup import Setup
from curri_plugins.weights.moving import MovingReference


@dataclass
class Wishes:
    curriculum: CurriculumSettings | None = None
    pairs: PairSettings | None = None
    resample_every: int | str = 1
    """Epochs, or `"step"`."""
    labels: files.Record | None = None
    """Describes what `serve_labels` does to the stored rows."""
    serve_labels: Callable[[Setup], None] | None = None
    rows_claimed_by: str | None = None
    reference_policy: Plugin | None = None
    find_moving_reference: Callable[[Any, Any], MovingReference] | None = None
    """From the policy and the reference model. None if the reference does not move."""
    reuse: Reuse | None = None

    def claim_rows(self, callback: object) -> None:
        if self.rows_claimed_by:
            raise CurriError(
                f"{self.rows_claimed_by} and {type(callback).__name__} would both set the pairs' labels. Keep one."
            )
        self.rows_claimed_by = type(callback).__name__

    @property
    def online(self) -> OnlineSettings | None:
        return self.pairs if isinstance(self.pairs, OnlineSettings) else None

    @property
    def is_anchored(self) -> bool:
        """Whether pairs are drawn against the starting reference."""
        return self.pairs is not None and self.pairs.sampler.trait("anchor") == "initial"

    @property
    def reads_data(self) -> bool:
        return bool(self.curriculum or self.rows_claimed_by or self.find_moving_reference)

    @property
    def plugins(self) -> dict[str, Plugin]:
        found = [*(self.curriculum.plugins if self.curriculum else ()), self.reference_policy]
        return {plugin.kind: plugin for plugin in [*found, *(self.pairs.plugins if self.pairs else ())] if plugin}

    def describe(self) -> files.Record:
        pairs = self.pairs and {**self.pairs.describe(), "resample_every": self.resample_every}
        return {
            "curriculum": self.curriculum and self.curriculum.describe(),
            "online": pairs if self.online else None,
            "offline": None if self.online else pairs,
            "labels": self.labels,
            "reference_policy": self.reference_policy and self.reference_policy.describe(),
        }
