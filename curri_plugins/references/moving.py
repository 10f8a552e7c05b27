"""Moves the reference model towards the policy, and keeps its initial weights so that they can be swapped back in."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from curri_plugins.base import files
from curri_plugins.base.errors import CurriError
from curri_plugins.models.generation import budget
from curri_plugins.models.weights import adapters, sharding

# After this many swaps, two training steps have run, so the peak memory shows whether the inactive weights fit on the
# device.
_SWAPS_IN_TWO_STEPS = 4


class MovingReference:
    """The weights of the reference `model` or, if that is None, of the policy's reference adapter."""

    def __init__(self, policy: Any, model: Any) -> None:
        self.policy = policy
        self.model = model
        # If set, the inactive weights move from host memory to the device, provided that training leaves room.
        self.swaps_often = False
        self._swaps = 0
        self.moves = 0
        self.shows_start = False
        # The weights that are not in the model: the initial ones or, while `shows_start`, the current ones.
        self._inactive: dict[str, Tensor] | None = None
        # The weights of the reference adapter that `uninstall` removed.
        self._uninstalled_weights: dict[str, Tensor] | None = None
        self._owns_adapter = False

    @property
    def version(self) -> int:
        """The number of updates in the weights that the model now holds. It is 0 for the initial weights."""
        return 0 if self.shows_start else self.moves

    @property
    def is_sharded(self) -> bool:
        return sharding.is_sharded(self.policy if self.model is None else self.model)

    def install(self, policy_is_untrained: bool = True) -> None:
        """Make sure that a PEFT policy has a reference adapter, and that it is saved without that adapter."""
        if self.model is not None:
            return
        if not adapters.has_reference(self.policy):
            adapters.add_reference(self.policy)
            self._owns_adapter = True
            for name, (policy, reference) in self._parameter_pairs().items():
                if self._uninstalled_weights is not None:
                    sharding.assign(reference, self._uninstalled_weights[name])
                elif policy_is_untrained:  # With PiSSA and similar methods, the untrained adapter is not zero.
                    sharding.assign(reference, sharding.whole(policy))
        adapters.hide_reference_from_base(self.policy)
        if "save_pretrained" not in vars(self.policy):
            self.policy.save_pretrained = functools.partial(_save_without_reference, self.policy)

    def uninstall(self) -> None:
        """Restore a PEFT model to its state before `install`. A later `install` continues with the same reference."""
        if self.model is not None:
            return
        self.show(start=True)
        if not adapters.has_reference(self.policy):
            return
        if self._owns_adapter and not self.is_sharded:
            self._uninstalled_weights = {
                name: reference.detach().cpu() for name, (_, reference) in self._parameter_pairs().items()
            }
            self.policy.delete_adapter(adapters.REFERENCE)
            del self.policy.save_pretrained
            self._owns_adapter = False

    def check(self) -> None:
        """Raise an error unless a full update would make the reference compute exactly what the policy does."""
        pairs = self._parameter_pairs()
        covered = {policy for policy, _ in pairs.values()}
        for name, parameter in sharding.parameters(self.policy).items():
            if parameter.requires_grad and parameter not in covered:
                raise CurriError(
                    f"{name} is trained but is no part of the adapter, so the reference would share it with the "
                    "policy. Freeze it, or list its module in modules_to_save."
                )

    def move(self, alpha: float) -> None:
        """Set reference ← alpha · policy + (1 − alpha) · reference."""
        self._prepare_to_change()
        for policy, reference in self._parameter_pairs().values():
            target = sharding.whole(policy)
            if alpha != 1 and target.is_floating_point():
                target = torch.lerp(sharding.whole(reference).to(target.device).float(), target.float(), alpha)
            sharding.assign(reference, target)

    def show(self, *, start: bool) -> None:
        """Put the initial weights in the model if `start` is true, and the current ones otherwise."""
        if self._inactive is None or start == self.shows_start:
            return
        parts = {name: sharding.local_part(reference) for name, (_, reference) in self._parameter_pairs().items()}
        self._swaps += 1
        size = sum(part.nbytes for part in parts.values())
        device = next(iter(parts.values())).device
        should_check_room = self.swaps_often and self._swaps == _SWAPS_IN_TWO_STEPS + 1
        moves_to_device = should_check_room and budget.fits_beside_peak(device, size)
        for name, part in parts.items():
            outgoing = part.to(part.device if moves_to_device else self._inactive[name].device, copy=True)
            part.copy_(self._inactive[name])
            self._inactive[name] = outgoing
        self.shows_start = start

    @contextmanager
    def at(self, anchor: str) -> Iterator[None]:
        """Temporarily put the `"initial"` or the `"current"` weights in the model."""
        showed_start = self.shows_start
        try:
            self.show(start=anchor == "initial")
            yield
        finally:
            self.show(start=showed_start)

    def save(self, path: Path | None) -> None:
        """Save the current weights. If they are sharded, all processes take part, but only those with `path` write."""
        tensors = {}
        with self.at("current"):
            for name, (_, reference) in self._parameter_pairs().items():
                tensor = sharding.whole(reference)
                if path is not None:
                    tensors[name] = tensor.cpu().contiguous()
            if path is not None:
                with files.replacing(path) as scratch:
                    save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})

    def load(self, path: Path, moves: int) -> None:
        with safe_open(path, "pt") as file:
            pairs = self._parameter_pairs()
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            if stored != {name: _shape(reference) for name, (_, reference) in pairs.items()}:
                raise CurriError(f"{path} holds the reference of another model or adapter. Resume with the same one.")
            if moves or self.moves:
                self._prepare_to_change()
            self.moves = moves
            for name, (_, reference) in pairs.items():
                sharding.assign(reference, file.get_tensor(name))

    def _prepare_to_change(self) -> None:
        """Activate the current weights, copy the initial ones before the first update, and count the update."""
        self.show(start=False)
        if not self.moves:
            parts = {name: sharding.local_part(reference) for name, (_, reference) in self._parameter_pairs().items()}
            stays = self.model is None
            self._inactive = {name: part.to(part.device if stays else "cpu", copy=True) for name, part in parts.items()}
        self.moves += 1

    def _parameter_pairs(self) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
        """Map each name to (policy parameter, reference parameter). Not cached, since sharding replaces them."""
        if self.model is None:
            return adapters.paired_parameters(self.policy)
        policy = sharding.parameters(self.policy)
        reference = sharding.parameters(self.model)
        for name in sorted(policy.keys() | reference.keys()):
            if name not in policy or name not in reference or _shape(policy[name]) != _shape(reference[name]):
                raise CurriError(
                    f"The reference cannot be moved to the policy: they differ in the shape of {name}. "
                    "Use a ref_model of the same architecture and vocabulary, or policy='fixed'."
                )
        return {name: (policy[name], parameter) for name, parameter in reference.items()}


def _shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _save_without_reference(model: Any, *args: Any, **kwargs: Any) -> None:
    kwargs.setdefault("selected_adapters", [name for name in model.peft_config if name != adapters.REFERENCE])
    type(model).save_pretrained(model, *args, **kwargs)
