"""The reference's log-probabilities, remembered for as long as the reference stands still."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor

from curri_plugins import migrations
from curri_plugins.base import files, ranks
from curri_plugins.models.attention.route import rope_switch
from curri_plugins.models.weights import sharding
from curri_plugins.training import compat
from curri_plugins.training.compat import unwrap
from curri_plugins.training.objective.packing import has_dropout
from curri_plugins.training.objective.their_loss import TheirLoss

CACHE_FILE = "reference_log_probs.safetensors"

Values = dict[int, float]
"""From a sequence's key to the log-probability of its response."""


@dataclass
class _Table:
    reference: str = ""
    known: Values = field(default_factory=dict)
    fresh: Values = field(default_factory=dict)
    """Not looked at until `share`, so that all ranks, and a resumed run, know the same at the same step."""


class ReferenceCache:
    def __init__(self, trainer: Any, their_loss: TheirLoss, version: Callable[[], int]) -> None:
        """`version()` names the weights that a moving reference shows."""
        self._trainer, self._their_loss, self._version = trainer, their_loss, version
        self._tables = {"train": _Table(), "eval": _Table()}
        self._applies: bool | None = None
        self._spots: tuple[tuple[int, int], str] | None = None

    def applies(self, inputs: dict[str, Any]) -> bool:
        trainer = self._trainer
        if self._applies is None:
            is_steady = not trainer.args.sync_ref_model and not has_dropout(trainer, unwrap(trainer.model))
            self._applies = is_steady and self._their_loss.takes_shortcuts and not trainer.precompute_ref_logps
        # Past LongRoPE's switch, a pair's values depend on its batch.
        switch = rope_switch(unwrap(trainer.model))
        is_text = inputs.keys() == {"input_ids", "attention_mask", "completion_mask"}
        return self._applies and is_text and not (switch and any(ranks.gather(inputs["input_ids"].shape[1] > switch)))

    def get(
        self, inputs: dict[str, Any], is_paired: bool, packed: Callable[[dict[str, Any]], AbstractContextManager[None]]
    ) -> Tensor:
        """The value of each sequence: (sequences,). Only those that are new go through the reference."""
        table, keys = self._current_table(), _keys(inputs, is_paired)
        missing = [index for index, key in enumerate(keys) if key not in table.known]
        # A pass through sharded weights needs every rank, also one that has nothing to ask.
        if sharding.is_sharded(self._reference) and any(ranks.gather(bool(missing))):
            missing = missing or [0, len(keys) // 2]
        computed: Values = {}
        if missing:
            rows = missing if missing[1:] else missing * 2  # TRL's method wants two halves.
            with packed(some := {name: value[rows] for name, value in inputs.items()}):
                values = compat.reference_log_probs(self._trainer, some).tolist()
            computed = {keys[index]: value for index, value in zip(rows, values, strict=True)}
            table.fresh |= computed
        found = [table.known[key] if key in table.known else computed[key] for key in keys]
        return torch.tensor(found, device=inputs["input_ids"].device)

    def share(self, mode: str, keeps: bool = True) -> None:
        """The next pass deals the rows to other ranks. A stream's values are not kept, since they have no bound."""
        table = self._tables[mode]
        for fresh in ranks.gather(table.fresh) if keeps else ():
            table.known.update(fresh)
        table.fresh = {}

    def forget(self) -> None:
        self._tables = {"train": _Table(), "eval": _Table()}
        self._spots = None

    def save(self, path: Path) -> Path:
        """A value computed in another batch would round otherwise, so an exact resume needs these very ones."""
        table = self._tables["train"]
        arrays: dict[str, np.ndarray] = {
            "keys": np.fromiter(table.known, np.uint64, len(table.known)),
            "log_probs": np.array(list(table.known.values()), np.float32),
        }
        with files.replacing(path) as scratch:
            save_file(arrays, scratch, metadata={"version": str(files.FORMAT_VERSION), "reference": table.reference})
        return path

    def restore(self, path: Path | None) -> None:
        self.forget()
        if path is not None and path.exists():
            with safe_open(path, "np") as file:
                keys, values = file.get_tensor("keys"), file.get_tensor("log_probs")
                keys = migrations.reference_keys(keys, values)
                known = dict(zip(keys.ravel().tolist(), values.ravel().tolist(), strict=True))
                self._tables["train"] = _Table(file.metadata()["reference"], known)

    @property
    def _reference(self) -> Any:
        return unwrap(self._trainer.model if self._trainer.ref_model is None else self._trainer.ref_model)

    def _current_table(self) -> _Table:
        mode = "train" if self._trainer.model.training else "eval"
        when = self._trainer.state.global_step, self._version()
        if mode == "eval" or self._spots is None or self._spots[0] != when:  # No one moves it within a step.
            self._spots = when, self._spot_check()
        reference = f"{self._version()} {self._trainer.ld_alpha} {self._spots[1]}"
        if self._tables[mode].reference != reference:
            self._tables[mode] = _Table(reference)
        return self._tables[mode]

    def _spot_check(self) -> str:
        """A few values from each of the reference's tensors, to notice when someone else's callback moves it."""
        model = self._reference
        if sharding.is_sharded(model):
            return ""
        own_adapter = f".{model.active_adapter}." if self._trainer.ref_model is None else None
        spots = [
            tensor.detach().flatten()[:: max(1, tensor.numel() // 7)].to(model.device, torch.float32)
            for name, tensor in model.named_parameters()
            if own_adapter is None or own_adapter not in f"{name}."
        ]
        return xxhash.xxh3_64_hexdigest(torch.cat(spots).cpu().numpy().data)


def _keys(inputs: dict[str, Any], is_paired: bool) -> list[int]:
    """Hashes of the tokens. In a pair, of both sides', since `ld_alpha` makes each value depend on the other."""
    tokens = (
        (2 * inputs["input_ids"] + inputs["completion_mask"]).where(inputs["attention_mask"] != 0, -1).cpu().numpy()
    )
    real = tokens >= 0
    hashes = np.array([xxhash.xxh3_64_intdigest(row[mask]) for row, mask in zip(tokens, real, strict=True)], np.uint64)
    if not is_paired:
        return hashes.tolist()
    pairs = [xxhash.xxh3_64_intdigest(pair.tobytes()) for pair in hashes.reshape(2, -1).T.copy()]
    return pairs + [key ^ 1 for key in pairs]
