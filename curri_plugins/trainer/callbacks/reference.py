from typing import Any

from curri_plugins.plugins.resolve import Spec, resolve
from curri_plugins.trainer.callbacks.base import CurriCallback
from curri_plugins.trainer.config import RunConfig
from curri_plugins.trainer.reference import finding
from curri_plugins.weights import adapters
from curri_plugins.weights.moving import MovingReference


class ReferenceUpdateCallback(CurriCallback):
    """Move the reference to the policy when a reference policy says so.

    Args:
        policy: `"kl_adaptive"`, `"per_stage"`, `"interval"`, `"fixed"`, or another plugin.
        ref_model: Not needed. If given, it must be the trainer's.
        **options: Of the policy, as in `ReferenceUpdateCallback(threshold=0.1)`.
    """

    needs = "reference"

    def __init__(self, policy: Spec = "kl_adaptive", ref_model: Any = None, **options: Any) -> None:
        super().__init__(ref_model)
        self._policy = resolve("reference_policy", policy, **options)
        self._moves = self._policy.trait("moves", True)

    def prepare(self, args: Any, model: Any, policy_is_untrained: bool = True) -> None:
        super().prepare(args, model)
        finding.check_not_synced("ReferenceUpdateCallback", args)
        if not self._moves:
            return
        finding.check_nothing_precomputed("a moving reference", args)
        if adapters.is_peft(model):  # Now, before the model is sharded.
            finding.check_can_move(model, getattr(self._trainer, "ref_model", None))
            self._open(model, None).install(policy_is_untrained)

    def configure(self, config: RunConfig) -> None:
        config.reference_policy = self._policy
        config.reference_users += [type(self).__name__] * bool(self._moves)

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
