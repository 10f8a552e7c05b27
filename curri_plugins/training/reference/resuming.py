"""Checks that a resumed run has the reference that it started with.

TRL makes the reference from the model that it is given. If that model is the checkpoint, the run goes on against the
wrong reference, and nothing else shows it.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from curri_plugins.base import files, identity, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.references.moving import MovingReference


class InitialReference:
    """Identifies the weights that the reference had before it moved. Every process must create one.

    Args:
        policy: The unwrapped model that is trained.
        model: The separate reference model, or None.
        moving: The reference, if the run moves it.
        args: The trainer's configuration.
    """

    def __init__(self, policy: Any, model: Any, moving: MovingReference | None, args: Any) -> None:
        self._policy = policy
        self._model = model
        self._is_precomputed = getattr(args, "precompute_ref_log_probs", False)
        is_synced = getattr(args, "sync_ref_model", False)
        with moving.at("initial") if moving else nullcontext():
            self._is_trained_adapter = adapters.reference_differs_from_base(policy)
            self.checksum = None if is_synced else self._take_checksum()
            """None if the weights are not available, or cannot be compared between two runs."""

    def check_is_same(self, checkpoint: Path, state: files.Record | None) -> None:
        """Raise unless this is the reference of the run that saved `checkpoint`. `state` is our state in it."""
        recorded = state.get("reference_checksum") if state else None
        if recorded is None or self.checksum is None:
            differs = self._was_loaded_from_run(checkpoint, state)
        else:
            differs = recorded != self.checksum
        if any(ranks.gather(differs)):
            raise CurriError(
                f"The reference model is not the one that the run in {checkpoint} started with. TRL makes the "
                "reference from the model that it is given, so pass the run's initial model (and its ref_model, if it "
                "had one), not a checkpoint. resume_from_checkpoint loads the trained weights."
            )

    def _take_checksum(self) -> int | None:
        if self._model is not None:
            return _sum_of_bits(self._model, list(sharding.parameters(self._model).values()))
        if not adapters.is_peft(self._policy):
            return None
        # PiSSA and similar methods compute their initial adapter, and the result depends on the hardware.
        if getattr(self._policy.active_peft_config, "init_lora_weights", None) not in (True, "gaussian"):
            return None
        # B is zero in a new adapter, so having no reference adapter gives the same sum. A is random.
        pairs = adapters.paired_parameters(self._policy)
        return _sum_of_bits(self._policy, [own for name, (_, own) in pairs.items() if ".lora_B." in name])

    def _was_loaded_from_run(self, checkpoint: Path, state: files.Record | None) -> bool:
        """Without a checksum, tell whether the reference came from `checkpoint` or another model that its run saved."""
        if self._model is None and adapters.is_peft(self._policy):
            began_from_base = state and state["run"] and not (state["first_step"] or state["began_from_adapter"])
            return bool(began_from_base and self._is_trained_adapter)
        if self._model is None and not self._is_precomputed:
            return False
        name = getattr(self._policy if self._model is None else self._model, "name_or_path", None)
        if not name or not Path(name).is_dir():
            return False
        run = identity.claimed_run(Path(name))
        return Path(name).samefile(checkpoint) or (run is not None and run == identity.claimed_run(checkpoint))


def _sum_of_bits(model: Any, parameters: list[Any]) -> int:
    """Add up the weights' bits in bfloat16, so that the sum depends on neither sharding nor mixed precision."""
    total = 0
    for parameter in parameters:
        values = sharding.own_values(parameter)
        bits = values.bfloat16().view(torch.int16) if values.is_floating_point() else values
        total += int(bits.sum())
    return sum(ranks.gather(total)) if sharding.is_sharded(model) else total
