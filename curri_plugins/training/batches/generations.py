"""GRPO and RLOO sample their own responses. We give them the prompts, and read the rewards."""

import json
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save

from curri_plugins.base import files, ranks
from curri_plugins.base.arrays import Rows
from curri_plugins.base.seeds import derive_seed
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.plugins.protocols import RowResult
from curri_plugins.training import compat
from curri_plugins.training.batches.source import GroupSource, Supplied
from curri_plugins.training.curriculum import Curriculum
from curri_plugins.training.rewards import UNKNOWN_ROW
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
    results: list[RowResult] = field(default_factory=list)
    """Its step's, to which it adds its own."""

    def __contains__(self, column: object) -> bool:
        return False  # The trainer looks for labels in each batch.


class GenerationSource(GroupSource):
    """The trainer samples for one batch, trains on the responses for several, and ignores those batches' rows."""

    def __init__(self, trainer: Any, setup: Setup, selection: Selection, curriculum: Curriculum | None) -> None:
        super().__init__(setup, selection, curriculum, None)
        assert isinstance(setup.timeline, GenerationTimeline)
        self._trainer, self._timeline = trainer, setup.timeline
        self._current: _Generation | None = None
        self._unfinished: list[bytes] = []
        """Each process's responses, while later steps are still to train on them."""
        self._wrapped = ExitStack()

    def start(self, steps: range) -> None:
        trainer = self._trainer
        if self.curriculum:
            self.curriculum.traverse_run(steps)
        wrappers = {"_prepare_inputs": self._prepare_inputs, "_calculate_rewards": self._calculate_rewards}
        wrapped = {name: partial(wrapper, getattr(trainer, name)) for name, wrapper in wrappers.items()}
        self._wrapped.enter_context(compat.replaced(trainer, **wrapped))
        trainer._step = self._timeline.batches(self.setup.state.global_step).start
        mine = self._unfinished[ranks.index()] if len(self._unfinished) == ranks.count() else None
        trainer._buffered_inputs = mine and _unpack(mine, self.setup.args.device)

    def begin_epoch(self, step: int) -> None:
        self._check_epoch_is_whole(step)

    def supply(self, step: int, rows: Rows | None, loaded: list[Any]) -> Supplied:
        timeline, results, batches = self._timeline, list[RowResult](), list(loaded)
        first, repeats = timeline.batches(step).start, self._trainer.num_generations
        due = [number for number in timeline.batches(step)[: len(loaded)] if not number % timeline.generate_every]
        for count, number in enumerate(due):
            if rows is None:
                ids, examples = [UNKNOWN_ROW] * timeline.prompts, loaded[number - first]
            else:
                own = rows[count * timeline.prompts :][: timeline.prompts]
                share = own.repeat(repeats).reshape(ranks.count(), -1)[ranks.index()].tolist()
                ids, examples = own.tolist(), self.setup.collate([self.setup.loader.dataset[row] for row in share])
            batches[number - first] = _Generation(number, examples, ids, results)
        return Supplied(batches, sampled=results)

    def finish_step(self, step: int, supplied: Supplied) -> None:
        super().finish_step(step, supplied)
        if not self._timeline.batches(step).stop % self._timeline.generate_every:
            self._unfinished = []
        elif supplied.sampled or not self._unfinished:  # Only some processes are there when a checkpoint is written.
            self._unfinished = ranks.gather(_pack(self._trainer._buffered_inputs))

    def state_dict(self) -> files.Record:
        return {"unfinished_generations": len(self._unfinished)}

    def large_files(self) -> dict[str, Path | bytes]:
        return {_BUFFER_FILE.format(rank): packed for rank, packed in enumerate(self._unfinished)}

    def restore(self, state: files.Record, folder: Path) -> None:
        count = state["unfinished_generations"]
        self._unfinished = [(folder / _BUFFER_FILE.format(rank)).read_bytes() for rank in range(count)]

    def release(self) -> None:
        self._wrapped.close()

    def _prepare_inputs(self, stock: Callable[..., Any], batch: Any) -> Any:
        if not isinstance(batch, _Generation):
            return stock(batch)
        # With no buffer, TRL would work its count out from the step, which is wrong after an epoch's short last one.
        self._trainer._step, self._trainer._buffered_inputs, self._current = batch.number, [], batch
        # A save after SIGTERM has the random state of the middle of a step, from which other responses would follow.
        seed = derive_seed(self.setup.args.seed, "generation", batch.number, ranks.index())
        try:
            with global_generators_seeded(seed) if self.curriculum else nullcontext():
                return stock(batch.examples)
        finally:
            self._current = None

    def _calculate_rewards(self, stock: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        """It returns those of all processes, unweighted: (responses, reward functions). NaN is no verdict."""
        by_function = stock(*args, **kwargs)
        if batch := self._current:
            found = by_function.float().cpu()
            rewards = (
                (found * self._trainer.reward_weights.cpu()).nansum(1).masked_fill(found.isnan().all(1), torch.nan)
            )
            if limits := getattr(self._trainer, "reward_clip_range", None):
                rewards = rewards.clamp(*limits)
            for row, own in zip(batch.rows, rewards.view(len(batch.rows), -1), strict=True):
                batch.results.append(RowResult(row, None, None, own[~own.isnan()].tolist()))
        return by_function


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
