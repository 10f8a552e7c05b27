"""The margin scorers, and the short DPO run on a side adapter that `held_out_margin` needs."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D

from curri_plugins.base import files, ranks
from curri_plugins.base.cache import Cache
from curri_plugins.base.checks import Count, Moderate, Per, Several, checked
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, digest, stream
from curri_plugins.base.text import PROMPT_COLUMNS, Row
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.likelihood import Sequences, response_log_probs
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Diverged
from curri_plugins.models.weights.fingerprint import fingerprint
from curri_plugins.plugins.protocols import ScoringContext
from curri_plugins.sampling.groups import draw


class SideAdapter:
    """Adds scale · x A B to the output of each linear layer but the head. B starts at 0."""

    def __init__(self, model: Any, rank: int, scale: float, seed: int) -> None:
        head = model.get_output_embeddings()
        self._layers = [
            layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and not ("lora_" in name or "modules_to_save" in name)
            if not any(layer is part for part in head.modules())
        ]
        if not self._layers:
            raise CurriError(f"{type(model).__name__} has no linear layer to put an adapter on.")
        generator, matrices = torch.Generator().manual_seed(seed), list[Tensor]()
        for layer in self._layers:
            inputs, outputs = (
                (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
            )
            matrices += [
                (2 * torch.rand(inputs, rank, generator=generator) - 1) / inputs**0.5,
                torch.zeros(rank, outputs),
            ]
        self._shapes, self._scale = [matrix.shape for matrix in matrices], scale
        device = model.get_input_embeddings().weight.device
        self.weights = nn.Parameter(torch.cat([matrix.flatten() for matrix in matrices]).to(device))
        """All of them, in one vector."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass."""
        parts = self.weights.split([shape.numel() for shape in self._shapes])
        matrices = iter(part.view(shape) for part, shape in zip(parts, self._shapes, strict=True))
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = functools.partial(_add, next(matrices), self._scale * next(matrices))
                hooks.enter_context(layer.register_forward_hook(hook))
            yield


def _add(down: Tensor, up: Tensor, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    inputs = args[0]
    return output + (inputs @ down.to(inputs) @ up.to(inputs)).to(output.dtype)


_VERSION = 1
_TOKENS_PER_PASS = 2048
_ROWS_PER_CHUNK = 64  # For each rank, between two writes to the cache.
_SECONDS_BETWEEN_SAVES = 60
_GROUP_SIZE = 8
_SCALE = 2.0  # lora_alpha / r.
_MIN_LEARNING_RATE, _TRLS_LEARNING_RATE = 1e-5, 1e-6


@dataclass(frozen=True)
class Training:
    """The run's settings. The defaults are for scoring outside a run."""

    learning_rate: float = 1e-4
    beta: float = 0.1
    batch_size: int = 16
    max_length: int | None = 1024
    epochs: float = 1.0
    rank: int = 8

    @classmethod
    def of_run(cls, learning_rate: float, beta: float, batch_size: int, max_length: Any, is_lora: bool) -> "Training":
        # At the learning rates of full fine-tuning, an adapter would move the model by less than its rounding.
        # TRL's default is such a rate, and stands in the arguments of a run that a KL target steers.
        floor = 0 if is_lora and learning_rate > _TRLS_LEARNING_RATE else _MIN_LEARNING_RATE
        return cls(max(float(learning_rate), floor), float(beta), batch_size, max_length)


class Probe:
    """It is made outside a phase of the models. Within one, all processes make the same calls for the same results."""

    def __init__(self, models: Models, training: Training, seed: int, cache: Cache) -> None:
        self._models, self._training, self._seed, self._cache = models, training, seed, cache
        self._model = digest(_VERSION, fingerprint(models.policy.module))
        self._data: _Data | None = None
        self._references: dict[str, list[float]] = {}
        self._calls = 0

    def __call__(
        self, rows: Sequence[Row], trained: Sequence[int], scored: Sequence[int], **options: Any
    ) -> list[float]:
        if self._models.in_lockstep:
            raise CurriError(
                "This scorer trains on the whole model, and the sharded weights cannot be gathered on one device. Add "
                "the scores beforehand, with score_pairs or curri score."
            )
        self._calls += 1
        training = dataclasses.replace(self._training, **options)
        limit = min(filter(None, (training.max_length, self._models.context_length)), default=None)
        if self._data is None or self._data.rows is not rows or self._data.max_length != limit:
            self._data = _Data(rows, self._models.chat_tokenizer, self._model, limit)
        data = self._data
        key = digest(
            [value and float(value) for value in dataclasses.astuple(training)],
            self._seed,
            [data.keys[index] for index in trained],
        )
        keys = {index: digest(key, data.keys[index]) for index in scored}
        margins = ranks.on_main(lambda: self._cache.get([*keys.values()]))
        if missing := [index for index in scored if keys[index] not in margins]:
            self._find_references(data, [*trained, *missing])
            adapter = SideAdapter(self._models.policy.base, training.rank, _SCALE, derive_seed(self._seed) // 2)
            saved = self._cache.path.with_name("unfinished") / f"{key}.safetensors"
            self._train(adapter, data, trained, training, saved)
            for indices, found in self._log_probs(data, missing, adapter, "scoring"):
                new = {
                    keys[index]: training.beta
                    * _margin(np.subtract(values, self._references[data.keys[index]]), rows[index])
                    for index, values in zip(indices, found, strict=True)
                }
                ranks.on_main(lambda new=new: self._cache.put(new))  # type: ignore[misc]
                margins |= new
            ranks.on_main(lambda: saved.unlink(missing_ok=True))
        else:
            ranks.notify(f"The margins of {len(scored):,} held-out rows are in the cache, {self._cache.path}.")
        return [margins[keys[index]] for index in scored]

    def _find_references(self, data: "_Data", indices: Sequence[int]) -> None:
        wanted = {data.keys[index]: index for index in sorted(indices) if data.keys[index] not in self._references}
        stored = ranks.on_main(lambda: self._cache.get([*wanted]))
        self._references |= {key: [*map(float, text.split())] for key, text in stored.items()}
        missing = [index for key, index in wanted.items() if key not in stored]
        for some, found in self._log_probs(data, missing, None, "reference"):
            new = {data.keys[index]: values for index, values in zip(some, found, strict=True)}
            ranks.on_main(lambda new=new: self._cache.put({k: " ".join(map(repr, v)) for k, v in new.items()}))  # type: ignore[misc]
            self._references |= new

    def _log_probs(
        self, data: "_Data", indices: Sequence[int], adapter: SideAdapter | None, what: str
    ) -> Iterator[tuple[Sequence[int], list[list[float]]]]:
        """Of each response of each row, chunk by chunk."""
        network = self._models.policy

        def work(share: Sequence[int]) -> list[list[float]]:
            groups = [data.sequences(index) for index in share]
            values: list[float] = []
            with network.evaluating():
                for some in _passes([[sequence] for group in groups for sequence in group]):
                    with adapter.applied() if adapter else nullcontext():
                        values += response_log_probs(network, [sequence for (sequence,) in some]).tolist()
            if not np.isfinite(values).all():
                raise Diverged
            found = iter(values)
            return [[next(found) for _ in group] for group in groups]

        with self._bar(what, len(indices)) as bar:
            for some, found in ranks.in_chunks(work, indices, _ROWS_PER_CHUNK):
                yield some, found
                bar.update(len(some))

    def _train(
        self, adapter: SideAdapter, data: "_Data", indices: Sequence[int], training: Training, saved: Path
    ) -> None:
        """With the trainer's default optimizer, schedule and clipping."""
        rng = stream(self._seed, "probe")
        order = np.concatenate([rng.permutation(indices) for _ in range(int(np.ceil(training.epochs)))])
        order = order[: max(1, round(training.epochs * len(indices)))]
        batches = [
            order[start : start + training.batch_size].tolist() for start in range(0, len(order), training.batch_size)
        ]
        optimizer = torch.optim.Adam([adapter.weights])
        first, last_save = _restore(saved, adapter, optimizer), time.monotonic()
        with self._bar("training", len(batches), first) as bar, self._models.policy.evaluating(), torch.enable_grad():
            self._models.policy.module.requires_grad_(False)  # `evaluating` undoes it.
            for step, batch in enumerate(batches[first:], first):
                adapter.weights.grad = torch.zeros_like(adapter.weights)
                ranks.on_each(lambda s=step, b=batch: self._add_gradients(adapter, data, b, training.beta, s))  # type: ignore[misc]
                ranks.add_up(adapter.weights.grad)
                torch.nn.utils.clip_grad_norm_(adapter.weights, 1.0)
                optimizer.param_groups[0]["lr"] = training.learning_rate * (1 - step / len(batches))
                optimizer.step()
                if ranks.gather(time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES)[0]:
                    ranks.on_main(lambda: _save(saved, adapter, optimizer))
                    last_save = time.monotonic()
                bar.update()

    def _add_gradients(self, adapter: SideAdapter, data: "_Data", batch: Sequence[int], beta: float, step: int) -> None:
        groups, targets = [], []
        for index in batch[ranks.index() :: ranks.count()]:
            scores = _labelled(data.rows[index])[1]
            drawn = draw(scores, 0, _GROUP_SIZE, stream(self._seed, "probe", step, index))
            sequences, reference = data.sequences(index), self._references[data.keys[index]]
            groups.append([sequences[each] for each in drawn])
            targets.append(([reference[each] for each in drawn], [scores[each] for each in drawn]))
        remaining = iter(targets)
        for some in _passes(groups):
            with adapter.applied():
                values = response_log_probs(self._models.policy, [sequence for group in some for sequence in group])
            losses = [_loss(own, *next(remaining), beta) for own in values.split([len(group) for group in some])]
            (torch.stack(losses).sum() / len(batch)).backward(inputs=[adapter.weights])

    def _bar(self, what: str, total: int, initial: int = 0) -> Any:
        return tqdm(
            desc=f"Held-out fold {self._calls}: {what}",
            total=total,
            initial=initial,
            disable=ranks.index() or not total,
        )


class _Data:
    def __init__(self, rows: Sequence[Row], chat_tokenizer: ChatTokenizer, model: str, max_length: int | None) -> None:
        self.rows, self.max_length, self._chat_tokenizer = rows, max_length, chat_tokenizer
        self.keys = [digest(model, self.sequences(n), _labelled(rows[n])[1]) for n in range(len(rows))]
        """Of each row's tokens and labels under this model, so that the trainer's rows and the file's have the same."""

    def sequences(self, index: int) -> Sequences:
        """Cut as the trainer cuts them."""
        row = self.rows[index]
        prompt, responses = self._chat_tokenizer.encode_responses(row, _labelled(row)[0])
        return [((*prompt, *response)[: self.max_length], len(prompt)) for response in responses]


def _labelled(row: Row) -> tuple[Sequence[Any], Sequence[float]]:
    if (scores := row.get("scores") or row.get("ranks")) and row.get("responses"):
        return row["responses"], scores
    return (row["chosen"], row["rejected"]), (1, 0)


def _margin(log_ratios: np.ndarray, row: Row) -> float:
    """The mean over the pairs that have a preference."""
    scores = np.array(_labelled(row)[1])
    beats = scores[:, None] > scores
    return float((log_ratios[:, None] - log_ratios)[beats].sum() / max(beats.sum(), 1))


def _loss(log_probs: Tensor, reference: Sequence[float], scores: Sequence[float], beta: float) -> Tensor:
    implicit, rewards = beta * (log_probs - log_probs.new_tensor(reference)), log_probs.new_tensor(scores)
    beats = rewards[:, None] > rewards
    return (-logsigmoid(implicit[:, None] - implicit) * beats).sum() / beats.sum().clamp(min=1)


def _passes(groups: Sequence[Sequences]) -> Iterator[Sequence[Sequences]]:
    """Whole groups, up to a number of tokens."""
    totals = itertools.accumulate(sum(len(ids) for ids, _ in group) for group in groups)
    for _, some in itertools.groupby(zip(totals, groups, strict=True), lambda both: (both[0] - 1) // _TOKENS_PER_PASS):
        yield [group for _, group in some]


def _save(path: Path, adapter: SideAdapter, optimizer: torch.optim.Optimizer) -> None:
    tensors = {"weights": adapter.weights.detach(), **optimizer.state[adapter.weights]}
    with files.replacing(path) as scratch:
        save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})


def _restore(path: Path, adapter: SideAdapter, optimizer: torch.optim.Optimizer) -> int:
    """Returns the number of steps that were taken. A file that cannot be read only costs those steps."""

    def read() -> dict[str, Tensor] | None:
        with suppress(OSError, SafetensorError):
            return load_file(path)
        return None

    if (tensors := ranks.on_main(read)) is None:
        return 0
    adapter.weights.data.copy_(tensors.pop("weights"))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: tensors}})
    return int(tensors["step"])


class ReferenceMargin:
    """log p(chosen) − log p(rejected) under the starting model, per token so that length does not decide it.

    It keeps its sign: a pair that the model has the wrong way round is the hardest, not as easy as its opposite.
    """

    version = 1
    forward_passes = 1
    needs_starting_model = True
    columns = ("prompt", "chosen", "rejected")
    optional_columns = PROMPT_COLUMNS

    @checked
    def __init__(self, per: Per = "token", signed: bool = True) -> None:
        self._total, self._signed = fmean if per == "token" else sum, signed

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        chosen, rejected = (context.log_probs(rows, [row[side] for row in rows]) for side in ("chosen", "rejected"))
        margins = [self._total(a or [0.0]) - self._total(b or [0.0]) for a, b in zip(chosen, rejected, strict=True)]
        return margins if self._signed else [*map(abs, margins)]


class HeldOutMargin:
    """h(chosen) − h(rejected) under a model that was trained briefly on the other folds of the prompts.

    It follows Selective DPO (arXiv 2502.09650). Low or negative means hard, or wrongly labelled. A group has the mean
    over its pairs. Options that are left at None are the run's own.
    """

    needs_all_rows = True
    needs_starting_model = True
    zero_is_tie = False
    columns = ("prompt", "chosen", "rejected")
    optional_columns = (*PROMPT_COLUMNS, "responses", "scores", "ranks")

    @checked
    def __init__(
        self,
        folds: Several = 2,
        learning_rate: Moderate | None = None,
        beta: Moderate | None = None,
        batch_size: Count | None = None,
        max_length: Count | None = None,
        epochs: Moderate = 1.0,
        rank: Annotated[int, Field(ge=1, le=10**6)] = 8,
    ) -> None:
        options = {"learning_rate": learning_rate, "beta": beta, "epochs": epochs}
        options |= {"batch_size": batch_size, "max_length": max_length, "rank": rank}
        self.folds, self.options = folds, {name: value for name, value in options.items() if value is not None}
        self.forward_passes = 2 + 2 * epochs * (folds - 1)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        assert context.held_out_margins is not None
        prompts = [digest(context.seed, row["prompt"]) for row in rows]
        fold_of = {prompt: number % self.folds for number, prompt in enumerate(sorted(set(prompts)))}
        if len(fold_of) < self.folds:
            raise CurriError(f"held_out_margin needs a prompt for each of {self.folds} folds, and has {len(fold_of)}.")
        margins: dict[int, float] = {}
        for fold in range(self.folds):
            trained, scored = (
                [n for n, key in enumerate(prompts) if (fold_of[key] == fold) == side] for side in (False, True)
            )
            margins.update(zip(scored, context.held_out_margins(rows, trained, scored, **self.options), strict=True))
        return [margins[number] for number in range(len(rows))]
