"""One adapter for each family of trainer. To support another, subclass `Adapter` here, and add it to `_ADAPTERS`."""

from typing import Any

from curri_plugins.base.errors import CurriError
from curri_plugins.training import compat
from curri_plugins.training.adapters.base import Adapter, KTOAdapter, SFTAdapter
from curri_plugins.training.adapters.dpo import DPOAdapter
from curri_plugins.training.adapters.grpo import GRPOAdapter

__all__ = ["Adapter", "adapter_for", "is_known", "trainers_with"]

_ADAPTERS: dict[str, type[Adapter]] = {
    "DPOTrainer": DPOAdapter,
    "GRPOTrainer": GRPOAdapter,
    "RLOOTrainer": GRPOAdapter,
    "KTOTrainer": KTOAdapter,
    "SFTTrainer": SFTAdapter,
    "RewardTrainer": Adapter,
    "Trainer": Adapter,
}


def is_known(trainer: Any) -> bool:
    return _family(trainer) in _ADAPTERS


def trainers_with(feature: str) -> list[str]:
    return [name for name, adapter in _ADAPTERS.items() if feature in adapter.features]


def adapter_for(trainer: Any) -> Adapter:
    if not is_known(trainer):
        raise CurriError(
            f"curri-plugins does not know how a {_family(trainer)} makes its batches, and would break them. Remove its "
            f"callbacks, or use one of {', '.join(_ADAPTERS)}."
        )
    return _ADAPTERS[_family(trainer)](trainer, _family(trainer))


def _family(trainer: Any) -> str:
    """Name the nearest of the trainer's classes that is TRL's, or a rewritten copy of one, as Unsloth's are."""
    if compat.dpo_class(trainer) and any(kind.__name__.endswith("DPOConfig") for kind in type(trainer.args).__mro__):
        return "DPOTrainer"
    for kind in type(trainer).__mro__:
        if kind.__module__.startswith("trl.") and kind.__name__.endswith("Trainer") and "Base" not in kind.__name__:
            return kind.__name__
        # A copy has another module and a longer name, but keeps the attributes that TRL writes in a model card.
        original = f"{vars(kind).get('_name')}Trainer"
        if kind.__name__.endswith(original) and "trl" in vars(kind).get("_tag_names", ()):
            return original
    return "Trainer"
