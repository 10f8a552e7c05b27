"""GRPO and RLOO sample their own responses. We give them the prompts."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load, save

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.training.batches.source import Supplied
from curri_plugins.training.batches.trainer_rewards import RewardSource
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.selection import Selection
from curri_plugins.training.setup import Setup
from curri_plugins.training.state.timeline import GenerationTimeline

_BUFFER_FILE = "generation-{}.safetensors"


@dataclass
class _Generation:
    """A batch for which the trainer will sample."""

    number: int
    """Among the run's batches."""
    examples: list[Any]
    """This process's share. Each prompt comes `num_generations` times."""
    rows: list[int]
    """Of all processes, each prompt once."""

    def __contains__(self, column: object) -> bool:
        return False  # The trainer looks for labels in each batch.


class GenerationSource(RewardSource):
    """The trainer samples for one batch, trains on the responses for several, and ignores those batches' rows."""

    def __init__(self, trainer: Any, setup: Setup, selection: Selection, curriculum: Curriculum | None) -> None:
        super().__init__(trainer, setup, selection, curriculum)
        assert isinstance(setup.timeline, GenerationTimeline)
        self._timeline = setup.timeline
        self._buffer: list[dict[str, Any]] | None = None
        """This process's responses at the end of the latest step, if later steps are still to train on them."""
        self._unfinished: list[bytes] = []
        """Those of all processes, once they have been gathered for a checkpoint."""

    def start(self, steps: range) -> None:
        trainer, unfinished = self._trainer, self._unfinished
        if self.curriculum:
            self.curriculum.traverse_run(steps)
        else:
            self.selection.shuffle(np.arange(len(self.setup.dataset)), steps, self.setup.order_seed)
        super().start(steps)
        self._wrap("_prepare_inputs", self._prepare_inputs)
        self._wrap("_save_checkpoint", self._save_checkpoint)
        trainer._step = self._timeline.batches(self.setup.state.global_step).start
        self._buffer = _unpack(unfinished[ranks.index()], self.setup.args.device) if unfinished else None
        trainer._buffered_inputs = self._buffer

    def begin_epoch(self, step: int) -> None:
        self._check_epoch_is_whole(step)

    def supply(self, step: int, rows: Rows | None, loaded: list[Any]) -> Supplied:
        assert rows is not None
        timeline, numbers, batches = self._timeline, self._timeline.batches(step), list(loaded)
        due = [number for number in numbers if not number % timeline.generate_every]
        for number, own in zip(due, rows.reshape(-1, timeline.prompts), strict=True):
            share = own.repeat(self._trainer.num_generations).reshape(ranks.count(), -1)[ranks.index()].tolist()
            examples = self.setup.collate([self.setup.loader.dataset[row] for row in share])
            batches[number - numbers.start] = _Generation(number, examples, own.tolist())
        return super().supply(step, rows, batches)

    def finish_step(self, step: int, supplied: Supplied) -> None:
        super().finish_step(step, supplied)
        is_used_up = self._timeline.batches(step).stop % self._timeline.generate_every == 0
        buffer = None if is_used_up else self._trainer._buffered_inputs
        if buffer is not self._buffer:
            self._buffer = buffer
            self._unfinished = []
        # SIGTERM reaches each process at its own moment, so they could not all meet during that save.
        if getattr(self.setup.args, "enable_jit_checkpoint", False):
            self._gather_buffers()

    def state_dict(self) -> files.Record:
        return {"unfinished_generations": len(self._unfinished)}

    def large_files(self) -> dict[str, Path | bytes]:
        return {_BUFFER_FILE.format(rank): packed for rank, packed in enumerate(self._unfinished)}

    def restore(self, state: files.Record, folder: Path) -> None:
        if (count := state["unfinished_generations"]) not in (0, ranks.count()):
            raise CurriError(
                f"The checkpoint holds responses that each of {count} processes is still to train on. Resume with as "
                "many, or from a step at which the trainer samples anew."
            )
        self._unfinished = [(folder / _BUFFER_FILE.format(rank)).read_bytes() for rank in range(count)]

    def _prepare_inputs(self, stock: Callable[..., Any], batch: Any) -> Any:
        if not isinstance(batch, _Generation):
            self._rows = ()  # It may sample all the same, after a checkpoint that was made without us.
            return stock(batch)
        # With no buffer, TRL would work its count out from the step, which is wrong after an epoch's short last one.
        self._trainer._step, self._trainer._buffered_inputs, self._rows = batch.number, [], batch.rows
        # A save after SIGTERM has the random state of the middle of a step, from which other responses would follow.
        with global_generators_seeded(derive_seed(self.setup.args.seed, "generation", batch.number, self._sampler)):
            return stock(batch.examples)

    @property
    def _sampler(self) -> int:
        """The number of the model copy that samples here. The shards of one vLLM model must draw the same tokens."""
        args = self.setup.args
        is_colocated = args.use_vllm and args.vllm_mode == "colocate"
        return ranks.index() // (args.vllm_tensor_parallel_size if is_colocated else 1)

    def _save_checkpoint(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every process calls this, but only those that write files ask for our state."""
        self._gather_buffers()
        return stock(*args, **kwargs)

    def _gather_buffers(self) -> None:
        if self._buffer and not self._unfinished:
            self._unfinished = ranks.gather(_pack(self._buffer))


def _pack(batches: list[dict[str, Any]]) -> bytes:
    """What is no tensor, such as the count of each row's images, goes in as JSON."""
    tensors, others = {}, [dict[str, Any]() for _ in batches]
    for number, batch in enumerate(batches):
        for name, value in batch.items():
            if torch.is_tensor(value):
                tensors[f"{number}/{name}"] = value.to("cpu", copy=True).contiguous()
            else:
                others[number][name] = value
    return save(tensors | {"others": torch.tensor(list(json.dumps(others).encode()), dtype=torch.uint8)})


def _unpack(packed: bytes, device: torch.device) -> list[dict[str, Any]]:
    tensors = load(packed)
    batches = json.loads(bytes(tensors.pop("others").tolist()))
    for key, tensor in tensors.items():
        number, name = key.split("/", 1)
        batches[int(number)][name] = tensor.to(device)
    return batches
