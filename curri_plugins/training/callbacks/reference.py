from typing import Any

from curri_plugins.base.declarations import takes
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters
from curri_plugins.plugins.resolve import resolve
from curri_plugins.references.moving import MovingReference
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
        self._moves = self._policy.traits.moves

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super().prepare(args, model)
        finding.check_not_synced("ReferenceUpdateCallback", args)
        if not self._moves:
            return
        if getattr(args, "beta", None) == 0:
            raise CurriError("With beta=0 the loss has no reference to move. Set beta, or remove the callback.")
        finding.check_nothing_precomputed("a moving reference", args)
        if adapters.is_peft(model):  # Now, before the model is sharded.
            finding.check_can_move(model, getattr(self._trainer, "ref_model", None))
            self._open(model, None).install(policy_is_untrained)

    def configure(self, config: RunConfig) -> None:
        config.reference_policy = self._policy
        if self._moves:
            config.reference_users.append(type(self).__name__)

    def use_reference(self, model: Any, ref_model: Any) -> None:
        if self._moves:
            finding.check_can_move(model, ref_model)
            self._open(model, ref_model)

    def release(self, failed: bool) -> None:
        if self.moving:
            self.moving.uninstall()
            if failed:
                self.moving.show(start=True)

    def _open(self, model: Any, ref_model: Any) -> MovingReference:
        """The same one for a second `train()`, which goes on from where the reference stands."""
        if self.moving is None or self.moving.policy is not model or self.moving.model is not ref_model:
            self.moving = MovingReference(model, ref_model)
        return self.moving
