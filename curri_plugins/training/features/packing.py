"""`PackingCallback`: pack the forward passes and, in DPO, cache the reference's log-probabilities.

`grpo_packing.py` and `grpo_generation.py` have what it does in GRPO and RLOO.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import Tensor
from torch.nn.functional import pad

from curri_plugins import migrations
from curri_plugins.base import files, ranks
from curri_plugins.base.checks import takes
from curri_plugins.base.errors import CurriError, warn
from curri_plugins.models.attention import route
from curri_plugins.models.attention.hooks import Packer
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.settings import PackingSettings
from curri_plugins.training import compat
from curri_plugins.training.adapter import Capability
from curri_plugins.training.callback import CurriCallback
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.config import RunConfig
from curri_plugins.training.loss.trainer_loss import TrainerLoss

Inputs = dict[str, Any]

_CACHE_FILE = "reference_log_probs.safetensors"
# The tensors of a batch of text.
_TEXT_INPUTS = {"input_ids", "attention_mask", "completion_mask"}
# The packed pass is compared with the stock pass on this many tokens of each of three sequences.
_TOKENS_CHECKED = 16
# Where prompts are padded on the left, it is compared again with this much padding.
_PADDING_CHECKED = 5


class PackingCallback(CurriCallback):
    """Compute the same loss and gradients with less work.

    No padding goes through the model, a prompt is computed once, and the output head sees only labelled positions. In
    DPO, the reference is not asked twice about a response while it has not moved. In GRPO and RLOO, tied groups are
    skipped where that is exact, and completions are sampled by our engine. A little of the first batch is also run the
    stock way: a model on which the two differ takes the stock path, with a warning.

    Example:
        ```python
        trainer = GRPOTrainer(model, reward, args, prompts, callbacks=[PackingCallback()])
        ```
    """

    needs = Capability.PACK_PASSES

    @takes(PackingSettings)
    def __init__(self, settings: PackingSettings) -> None:
        super().__init__()
        self._settings = settings

    def check_trainer(self, trainer: Any) -> None:
        if compat.uses_liger_loss(trainer.args):
            raise CurriError(
                "In this release of TRL, use_liger_kernel=True also replaces the loss, which PackingCallback cannot "
                "reach. Keep one, or upgrade TRL."
            )
        turned_off = [name for name, value in vars(self._settings).items() if not value]
        if turned_off and compat.dpo_class(trainer):
            raise CurriError(f"{turned_off[0]}=False has an effect only in GRPO and RLOO. Remove it.")

    def configure(self, config: RunConfig) -> None:
        config.packing = self._settings


class Packing:
    """Packs the passes of the policy and the reference, each once that has been shown to change nothing.

    Args:
        trainer: The trainer.
        trainer_loss: What is known about DPO's loss, if the trainer has that.
        pads_left: Whether the trainer pads prompts on the left.
    """

    def __init__(self, trainer: Any, trainer_loss: TrainerLoss | None = None, pads_left: bool = False) -> None:
        self._trainer = trainer
        self._trainer_loss = trainer_loss
        self._pads_left = pads_left
        self._packers: list[Packer] | None = None
        self._reported: set[str] = set()

    @property
    def is_verified(self) -> bool:
        return self._packers is not None

    @property
    def saved_tokens(self) -> int:
        """The padding and the repeated prefixes that have not gone through the models so far."""
        return sum(packer.saved_tokens for packer in self._packers or ())

    @property
    def is_possible(self) -> bool:
        """Whether the policy can be packed, as far as is known yet."""
        model = compat.unwrap(self._trainer.model)
        return self._packers is None or any(packer.outer is model for packer in self._packers)

    def verify(self, model: Any, inputs: Inputs) -> list[Packer]:
        """Return the packers of the models that give the same values packed. Only the first call compares them."""
        if self._packers is None:
            wrapped_models = [each for each in (model, self._trainer.ref_model) if each is not None]
            verified = (self._verified_packer(each, inputs) for each in wrapped_models)
            self._packers = [packer for packer in verified if packer]
        return self._packers

    @contextmanager
    def applied(self, model: Any, inputs: Inputs) -> Iterator[None]:
        """Pack the passes over `inputs`. `model` is the policy as the loss gets it, with its wrappers."""
        packers = self.verify(model, inputs)
        with ExitStack() as stack:
            for packer in packers:
                stack.enter_context(packer.packing(self._wanted_logits(inputs)))
            yield
        for reason in {packer.passed_over for packer in packers if packer.passed_over} - self._reported:
            self._reported.add(reason)
            warn(
                f"PackingCallback does not pack batches where {reason}. They use TRL's own forward pass, which gives "
                "the same result more slowly."
            )

    def close(self) -> None:
        for packer in self._packers or ():
            packer.close()

    def forget_models(self) -> None:
        """Check and pack the trainer's models afresh at the next batch."""
        self.close()
        self._packers = None

    def _wanted_logits(self, inputs: Inputs) -> Tensor | None:
        """Return a mask of the positions whose logits the loss reads, or None if it may read any."""
        if not (self._trainer_loss and self._trainer_loss.allows_shortcuts and "completion_mask" in inputs):
            return None
        return pad(inputs["completion_mask"][:, 1:], (0, 1)).bool()

    def _verified_packer(self, wrapped_model: Any, inputs: Inputs) -> Packer | None:
        model = compat.unwrap(wrapped_model)
        base = model.get_base_model() if adapters.is_peft(model) else model
        packer = Packer(model, base, self._trainer.args.torch_compile, self._pads_left)
        reason = route.why_not_routable(packer.model)
        if reason is None and has_dropout(self._trainer, model):
            reason = (
                "with dropout or other noise, a shared prompt would get the same noise for both responses, unlike in "
                "TRL"
            )
        if reason is None:
            excerpt = _excerpt(inputs)
            reason = self._find_disagreement(packer, wrapped_model, excerpt)
            if self._pads_left:  # Every process makes this pass too, since sharded weights need them all.
                padded = {name: pad(values, (_PADDING_CHECKED, 0)) for name, values in excerpt.items()}
                with_padding = self._find_disagreement(packer, wrapped_model, padded)
                reason = reason or with_padding
            reason = next(filter(None, ranks.gather(reason)), None)
        if reason is None:
            return packer
        packer.close()
        ranks.warn(
            f"PackingCallback does not pack {type(packer.model).__name__}, and uses TRL's own forward pass: {reason}."
        )
        return None

    def _find_disagreement(self, packer: Packer, wrapped_model: Any, inputs: Inputs) -> str | None:
        """Run `inputs` both ways, as the installed TRL would call the model, and describe any difference."""
        is_fused = compat.has_fused_head()
        arguments = compat.model_arguments(inputs, is_fused)
        is_completion = inputs["completion_mask" if "completion_mask" in inputs else "attention_mask"].bool()

        def forward() -> Tensor:
            outputs = wrapped_model(**arguments)
            values = outputs.log_probs if is_fused else outputs.logits[:, :-1]
            return values[:, 1 - is_completion.shape[1] :][is_completion[:, 1:].to(values.device)]

        with (
            torch.no_grad(),
            global_generators_seeded(0),
            torch.compiler.set_stance("force_eager"),
            route.first_attention_inputs(packer.model) as passes,
        ):
            expected = forward()
            try:
                with packer.packing(self._wanted_logits(inputs)):
                    found = forward()
            except torch.OutOfMemoryError:
                raise
            except route.ROUTING_ERRORS as error:
                return f"it cannot be run packed ({type(error).__name__}: {error})"
        if packer.latest is not None and not packer.was_routed:
            return "its attention has been replaced, and does not go through the attention interface of transformers"
        if passes and packer.latest is not None:
            is_token = inputs["attention_mask"].bool()
            indices = packer.latest[is_token]
            plain = [values[is_token.to(values.device)] for values in passes[0]]
            packed = [values[0, indices.to(values.device)] for values in passes[-1]]
            # Left padding shifts rotary positions, which changes nothing, and absolute ones, which are in the states.
            compared = slice(None) if is_token[:, 0].all() else slice(1)
            if not route.are_close(packed[compared], plain[compared]):
                return "packed, it gave other values on the first batch: its tokens lose their positions"
        args = self._trainer.args
        is_low_precision = args.bf16 or args.fp16 or packer.model.dtype.itemsize < 4
        if not route.outputs_agree(found, expected, is_low_precision):
            return "packed, it gave other values on the first batch"
        return None


@dataclass
class _Table:
    """The log-probabilities of responses under one state of the reference, by the key of their sequence.

    `fresh` values are not read until `share`, so that all processes, and a resumed run, know the same at the same step.
    """

    reference: str = ""
    known: dict[int, float] = field(default_factory=dict)
    fresh: dict[int, float] = field(default_factory=dict)


class ReferenceCache:
    """Remembers the reference's log-probabilities for as long as the reference does not move.

    Args:
        trainer: The trainer.
        trainer_loss: What is known about its loss.
        version: Returns a number for the weights that a moving reference has now.
    """

    def __init__(self, trainer: Any, trainer_loss: TrainerLoss, version: Callable[[], int]) -> None:
        self._trainer = trainer
        self._trainer_loss = trainer_loss
        self._version = version
        self._tables = {"train": _Table(), "eval": _Table()}
        self._is_possible: bool | None = None
        self._spot_hash: tuple[tuple[int, int], str] | None = None
        """The step and the version at which the reference's weights were last hashed, and that hash."""

    def applies(self, inputs: Inputs) -> bool:
        """Return whether cached values can stand in for the reference's pass over `inputs`."""
        trainer = self._trainer
        model = compat.unwrap(trainer.model)
        if self._is_possible is None:
            is_steady = not trainer.args.sync_ref_model and not has_dropout(trainer, model)
            self._is_possible = is_steady and self._trainer_loss.allows_shortcuts and not trainer.precompute_ref_logps
        if not self._is_possible or inputs.keys() != _TEXT_INPUTS:
            return False
        switch = route.rope_switch(model)  # Past LongRoPE's switch, a pair's values depend on its batch.
        return not (switch and any(ranks.gather(inputs["input_ids"].shape[1] > switch)))

    def get(self, inputs: Inputs, is_paired: bool, packed: Callable[[Inputs], AbstractContextManager[None]]) -> Tensor:
        """Return the value of each sequence, of shape (sequences,). Only new ones go through the reference."""
        table = self._current_table()
        keys = _sequence_keys(inputs, is_paired)
        missing = [index for index, key in enumerate(keys) if key not in table.known]
        # A pass through sharded weights needs every process, also one that has nothing to ask.
        if sharding.is_sharded(self._reference) and any(ranks.gather(bool(missing))):
            missing = missing or [0, len(keys) // 2]
        computed: dict[int, float] = {}
        if missing:
            rows = missing if len(missing) > 1 else missing * 2  # TRL's method expects two halves.
            batch = {name: value[rows] for name, value in inputs.items()}
            with packed(batch):
                values = compat.reference_log_probs(self._trainer, batch).tolist()
            computed = {keys[index]: value for index, value in zip(rows, values, strict=True)}
            table.fresh |= computed
        found = [table.known[key] if key in table.known else computed[key] for key in keys]
        return torch.tensor(found, device=inputs["input_ids"].device)

    def share(self, mode: str, keeps: bool = True) -> None:
        """Give every process the new values, since the next epoch deals the rows to other processes."""
        table = self._tables[mode]
        if keeps:
            for fresh in ranks.gather(table.fresh):
                table.known.update(fresh)
        table.fresh = {}

    def forget(self) -> None:
        self._tables = {"train": _Table(), "eval": _Table()}
        self._spot_hash = None

    def save(self, path: Path) -> None:
        table = self._tables["train"]
        arrays: dict[str, np.ndarray] = {
            "keys": np.fromiter(table.known, np.uint64, len(table.known)),
            "log_probs": np.array(list(table.known.values()), np.float32),
        }
        with files.replacing(path) as scratch:
            save_file(arrays, scratch, metadata={"version": str(files.FORMAT_VERSION), "reference": table.reference})

    def load(self, path: Path) -> None:
        with safe_open(path, "np") as file:
            values = file.get_tensor("log_probs")
            keys = migrations.reference_keys(file.get_tensor("keys"), values)
            known = dict(zip(keys.ravel().tolist(), values.ravel().tolist(), strict=True))
            self._tables["train"] = _Table(file.metadata()["reference"], known)

    @property
    def _reference(self) -> Any:
        trainer = self._trainer
        return compat.unwrap(trainer.model if trainer.ref_model is None else trainer.ref_model)

    def _current_table(self) -> _Table:
        mode = "train" if self._trainer.model.training else "eval"
        now = self._trainer.state.global_step, self._version()
        if mode == "eval" or self._spot_hash is None or self._spot_hash[0] != now:  # Nothing moves it within a step.
            self._spot_hash = now, self._hash_some_weights()
        reference = f"{self._version()} {self._trainer.ld_alpha} {self._spot_hash[1]}"
        if self._tables[mode].reference != reference:
            self._tables[mode] = _Table(reference)
        return self._tables[mode]

    def _hash_some_weights(self) -> str:
        """Hash a few values from each of the reference's tensors, to notice when another callback moves it."""
        model = self._reference
        if sharding.is_sharded(model):
            return ""
        policy_adapter = f".{model.active_adapter}." if self._trainer.ref_model is None else None
        spots = [
            tensor.detach().flatten()[:: max(1, tensor.numel() // 7)].to(model.device, torch.float32)
            for name, tensor in model.named_parameters()
            if policy_adapter is None or policy_adapter not in f"{name}."
        ]
        return xxhash.xxh3_64_hexdigest(torch.cat(spots).cpu().numpy().data)


class ReferenceCacheKeeper(Component):
    """Shares, clears and saves the `ReferenceCache` during a run.

    A value that is computed in another batch rounds differently, so an exact resume needs the cached ones.
    """

    name = "reference_cache"

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        assert run.adapter.reference_cache is not None
        self._cache = run.adapter.reference_cache
        self._cache.forget()

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return run.adapter.reference_cache is not None

    def state_dict(self) -> files.Record:
        return {}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._cache.load(folder / _CACHE_FILE)

    def after_optimizer_step(self, step: Step) -> None:
        self._cache.share("train", keeps=not self.run.data.is_stream)  # A stream's values would have no bound.

    @contextmanager
    def around_sampling(self) -> Iterator[None]:
        yield
        if self.run.config.online:  # Otherwise the values of responses that never come again would pile up.
            self._cache.forget()

    def checkpoint_files(self) -> CheckpointFiles:
        path = self.run.log.folder / _CACHE_FILE
        self._cache.save(path)
        return {_CACHE_FILE: path}


def has_dropout(trainer: Any, model: Any) -> bool:
    config = route.text_config(model)
    has_layers = any(isinstance(module, torch.nn.Dropout) and module.p for module in model.modules())
    has_settings = any(getattr(config, name, 0) for name in ("attention_dropout", "router_jitter_noise"))
    return has_layers or has_settings or trainer.args.neftune_noise_alpha is not None


def _excerpt(inputs: Inputs) -> Inputs:
    """Return the tokens around the prompts' ends of three sequences, of which two share a prompt."""
    if inputs.keys() - compat.REFERENCE_COLUMNS != _TEXT_INPUTS:
        return inputs
    count, width = inputs["input_ids"].shape
    # Row 0 shares its prompt with row 1 in a batch of groups, and with the middle row in a batch of pairs.
    rows = sorted({0, min(1, count - 1), count // 2})
    first_tokens, first_completion_tokens = (
        inputs[name][rows].argmax(1, keepdim=True) for name in ("attention_mask", "completion_mask")
    )
    starts = torch.maximum(first_completion_tokens - _TOKENS_CHECKED // 2, first_tokens)
    columns = starts + torch.arange(min(_TOKENS_CHECKED, width), device=starts.device)
    return {name: pad(inputs[name][rows], (0, width)).gather(1, columns) for name in _TEXT_INPUTS}


def _sequence_keys(inputs: Inputs, is_paired: bool) -> list[int]:
    """Hash each sequence's tokens. In a pair both sides count, since `ld_alpha` makes each depend on the other."""
    marked = 2 * inputs["input_ids"] + inputs["completion_mask"]
    tokens = marked.where(inputs["attention_mask"] != 0, -1).cpu().numpy()
    hashes = np.array([xxhash.xxh3_64_intdigest(row[row >= 0]) for row in tokens], np.uint64)
    if not is_paired:
        return hashes.tolist()
    pairs = [xxhash.xxh3_64_intdigest(pair.tobytes()) for pair in hashes.reshape(2, -1).T.copy()]
    return pairs + [key ^ 1 for key in pairs]
