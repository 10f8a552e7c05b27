from typing import Any

from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.plugins.resolve import resolve
from curri_plugins.settings import ReferenceUpdateSettings
from curri_plugins.training.callbacks.base import CurriCallback
from curri_plugins.training.config import RunConfig
from curri_plugins.training.reference import finding


class ReferenceUpdateCallback(CurriCallback):
    """Move the reference to the policy when a reference policy says so."""

    needs = "reference"

    @takes(ReferenceUpdateSettings, options="of the policy, as in `ReferenceUpdateCallback(threshold=0.1)`")
    def __init__(self, settings: ReferenceUpdateSettings, **options: Any) -> None:
        super().__init__(settings.ref_model)
        self._policy = resolve("reference_policy", settings.policy, **options)
        self.moves_reference = self._policy.traits.moves

    def prepare(self, args: Any, model: Any) -> None:
        super().prepare(args, model)
        finding.check_not_synced("ReferenceUpdateCallback", args)
        if not self.moves_reference:
            return
        if getattr(args, "beta", None) == 0:
            raise CurriError("With beta=0 the loss has no reference to move. Set beta, or remove the callback.")
        finding.check_nothing_precomputed("a moving reference", args)

    def configure(self, config: RunConfig) -> None:
        config.reference_policy = self._policy
        if self.moves_reference:
            config.reference_users.append(type(self).__name__)
