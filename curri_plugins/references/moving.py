"""A reference that moves towards the policy, and can still show where it started."""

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

_SWAPS_IN_TWO_STEPS = 4


class MovingReference:
    """The weights of `model` or, where that is None, of the policy's reference adapter."""

    def __init__(self, policy: Any, model: Any) -> None:
        self.policy, self.model = policy, model
        self.swaps_often = False
        """The copy of the starting weights then goes from host memory to the device, if training leaves room."""
        self._swaps = 0
        self.moves = 0
        self.shows_start = False
        self._hidden: dict[str, Tensor] | None = None
        """The starting weights or, while those are on show, the current ones."""
        self._parked: dict[str, Tensor] | None = None
        self._owns_adapter = False

    @property
    def version(self) -> int:
        """Names the weights on show. 0 is the starting ones."""
        return 0 if self.shows_start else self.moves

    @property
    def is_sharded(self) -> bool:
        return sharding.is_sharded(self.policy if self.model is None else self.model)

    def install(self, policy_is_untrained: bool = True) -> None:
        """Make sure that there is a reference adapter, and that the model is saved without it."""
        if self.model is not None:
            return
        if not adapters.has_reference(self.policy):
            adapters.add_reference(self.policy)
            self._owns_adapter = True
            for name, (policy, reference) in self._pairs().items():
                if self._parked is not None:
                    sharding.assign(reference, self._parked[name])
                elif policy_is_untrained:  # PiSSA and its kin start away from the base model.
                    sharding.assign(reference, sharding.whole(policy))
        adapters.hide_reference_from_base(self.policy)
        if "save_pretrained" not in vars(self.policy):
            self.policy.save_pretrained = functools.partial(_save_without_reference, self.policy)

    def uninstall(self) -> None:
        """Leave a PEFT model as we found it. A later `install` goes on from here."""
        if self.model is not None:
            return
        self.show(start=True)
        if not adapters.has_reference(self.policy):
            return
        if self._owns_adapter and not self.is_sharded:
            self._parked = {name: reference.detach().cpu() for name, (_, reference) in self._pairs().items()}
            self.policy.delete_adapter(adapters.REFERENCE)
            del self.policy.save_pretrained
            self._owns_adapter = False

    def check(self) -> None:
        """Raise unless a full move would make the reference compute just what the policy does."""
        pairs = self._pairs()
        covered = {policy for policy, _ in pairs.values()}
        for name, parameter in sharding.parameters(self.policy).items():
            if parameter.requires_grad and parameter not in covered:
                raise CurriError(
                    f"{name} is trained but is no part of the adapter, so the reference would share it with the "
                    "policy. Freeze it, or list its module in modules_to_save."
                )

    def move(self, alpha: float) -> None:
        """reference ← alpha · policy + (1 − alpha) · reference."""
        self._prepare_to_change()
        for policy, reference in self._pairs().values():
            target = sharding.whole(policy)
            if alpha != 1 and target.is_floating_point():
                target = torch.lerp(sharding.whole(reference).to(target.device).float(), target.float(), alpha)
            sharding.assign(reference, target)

    def show(self, *, start: bool) -> None:
        """Put the starting weights, or the current ones, in the model."""
        if self._hidden is not None and start != self.shows_start:
            parts = {name: sharding.local_part(reference) for name, (_, reference) in self._pairs().items()}
            self._swaps += 1
            size, device = sum(part.nbytes for part in parts.values()), next(iter(parts.values())).device
            moves_in = (
                self.swaps_often and self._swaps == _SWAPS_IN_TWO_STEPS + 1 and budget.fits_beside_peak(device, size)
            )
            for name, part in parts.items():
                shown = part.to(part.device if moves_in else self._hidden[name].device, copy=True)
                part.copy_(self._hidden[name])
                self._hidden[name] = shown
            self.shows_start = start

    @contextmanager
    def at(self, anchor: str) -> Iterator[None]:
        """Show the `"initial"` weights or the `"current"` ones for a while."""
        showed_start = self.shows_start
        try:
            self.show(start=anchor == "initial")
            yield
        finally:
            self.show(start=showed_start)

    def save(self, path: Path | None) -> None:
        """With sharded weights every rank takes part, but only those given a `path` write."""
        tensors = {}
        with self.at("current"):
            for name, (_, reference) in self._pairs().items():
                tensor = sharding.whole(reference)
                if path is not None:
                    tensors[name] = tensor.cpu().contiguous()
            if path is not None:
                with files.replacing(path) as scratch:
                    save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})

    def load(self, path: Path, moves: int) -> None:
        with safe_open(path, "pt") as file:
            pairs = self._pairs()
            stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            if stored != {name: _shape(reference) for name, (_, reference) in pairs.items()}:
                raise CurriError(f"{path} holds the reference of another model or adapter. Resume with the same one.")
            if moves or self.moves:
                self._prepare_to_change()
            self.moves = moves
            for name, (_, reference) in pairs.items():
                sharding.assign(reference, file.get_tensor(name))

    def _prepare_to_change(self) -> None:
        self.show(start=False)
        if not self.moves:
            parts = {name: sharding.local_part(reference) for name, (_, reference) in self._pairs().items()}
            stays = self.model is None
            self._hidden = {name: part.to(part.device if stays else "cpu", copy=True) for name, part in parts.items()}
        self.moves += 1

    def _pairs(self) -> dict[str, tuple[nn.Parameter, nn.Parameter]]:
        """Looked up afresh each time, since sharding replaces a model's parameters."""
        if self.model is None:
            return adapters.paired_parameters(self.policy)
        policy, reference = sharding.parameters(self.policy), sharding.parameters(self.model)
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
