"""Finding the reference that TRL's loss uses, and refusing settings that would fight it."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.training.compat import REFERENCE_COLUMNS, unwrap


def unchanging(policy: Any, model: Any, args: Any) -> Network | None:
    """The reference, if there is one and TRL does not move it."""
    is_adapter = adapters.is_peft(policy) and not policy.active_peft_config.is_prompt_learning
    is_synced = getattr(args, "sync_ref_model", False)
    return None if is_synced or (model is None and not is_adapter) else as_network(policy, model)


def as_network(policy: Any, model: Any) -> Network:
    return Network.reference_of(policy) if model is None else Network(model)


def check_was_loaded(policy: Any, model: Any) -> None:
    """TRL shards a reference as each rank has it, and some ranks may have loaded no weights."""
    if model is None or not (sharding.is_fsdp(policy) and sharding.is_fsdp(model := unwrap(model))):
        return
    ours, theirs = (sharding.local_part(next(iter(sharding.parameters(each).values()))) for each in (policy, model))
    # A blank is zeros, or whatever the memory held: then it is not the policy's copy that the first rank has.
    are_copies = ranks.gather(ours.shape == theirs.shape and torch.equal(ours.to(theirs), theirs))
    are_filled = ranks.gather(bool(theirs.any()))
    if any(found[0] and not all(found) for found in (are_copies, are_filled)):
        raise CurriError(
            "Only the first process has loaded the reference, so most of its weights are blank. "
            "Set fsdp_cpu_ram_efficient_loading: false, or use LoRA."
        )


def check_can_move(policy: Any, model: Any) -> None:
    if not adapters.is_peft(policy):
        return
    if model is not None:
        raise CurriError(
            "A separate ref_model cannot be moved to a policy that is an adapter. "
            "Remove ref_model: the reference is then a second adapter on the same base model."
        )
    if not (adapters.has_reference(policy) or isinstance(policy.active_peft_config, LoraConfig)):
        raise CurriError(
            f"A moving reference needs LoRA, not {type(policy.active_peft_config).__name__}. Or use policy='fixed'."
        )
    if getattr(policy.active_peft_config, "bias", "none") != "none":
        raise CurriError("The reference would share the base model's trained biases. Use LoraConfig(bias='none').")


def check_not_synced(who: str, args: Any) -> None:
    if getattr(args, "sync_ref_model", False):
        raise CurriError(
            f"sync_ref_model=True would move the reference unknown to {who}. Set it to False: "
            "ReferenceUpdateCallback('interval', every=..., alpha=...) does the same."
        )


def check_nothing_precomputed(who: str, args: Any, columns: Sequence[str] = ()) -> None:
    if getattr(args, "precompute_ref_log_probs", False):
        raise CurriError(
            f"precompute_ref_log_probs=True would go stale under {who}. Set it to False: "
            "PackingCallback reuses the reference's log-probabilities for as long as they hold."
        )
    if stale := [column for column in REFERENCE_COLUMNS if column in columns]:
        raise CurriError(f"The precomputed columns {stale} would go stale under {who}. Remove them from the dataset.")
