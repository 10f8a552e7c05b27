"""The pair scorers `reference_margin` and `held_out_margin`, and the short DPO run that the second one needs."""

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
from curri_plugins.sampling.groups import draw_responses

# Part of every cache key. Raise it when the margins change.
_CACHE_VERSION = 1
# The approximate number of tokens in one forward pass.
_TOKENS_PER_PASS = 2048
# The number of rows that each process scores between two writes to the cache.
_ROWS_PER_CHUNK = 64
# How often the adapter is saved, so that interrupted training can resume.
_SECONDS_BETWEEN_SAVES = 60
# Upper bound on the number of a prompt's responses in one training step.
_MAX_GROUP_SIZE = 8
# The adapter's lora_alpha / r.
_ADAPTER_SCALE = 2.0
# Lower bound on the adapter's learning rate, unless the run has its own rate for LoRA. See `Training.of_run`.
_MIN_LEARNING_RATE = 1e-5
_TRL_DEFAULT_LEARNING_RATE = 1e-6


class ReferenceMargin:
    """The pair scorer `reference_margin`: log p(chosen) − log p(rejected) under the initial model.

    Args:
        per: `"token"` averages each response's log-probabilities, so that length does not decide the score.
            `"sequence"` sums them.
        signed: Whether to keep the sign. If so, a pair that the model ranks the wrong way round is the hardest. If not,
            it counts as easy as the same pair with the opposite label.

    Example:
        ```python
        CurriculumCallback(pair_scorer={"name": "reference_margin", "per": "sequence"})
        ```
    """

    version = 1
    forward_passes = 1
    needs_starting_model = True
    columns = ("prompt", "chosen", "rejected")
    optional_columns = PROMPT_COLUMNS

    @checked
    def __init__(self, per: Per = "token", signed: bool = True) -> None:
        self._total = fmean if per == "token" else sum
        self._signed = signed

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        chosen = context.log_probs(rows, [row["chosen"] for row in rows])
        rejected = context.log_probs(rows, [row["rejected"] for row in rows])
        margins = [self._total(a or [0.0]) - self._total(b or [0.0]) for a, b in zip(chosen, rejected, strict=True)]
        return margins if self._signed else [*map(abs, margins)]


class HeldOutMargin:
    """The pair scorer `held_out_margin`: the implicit reward margin under a model trained briefly on other prompts.

    It follows Selective DPO (arXiv 2502.09650). The prompts are split into folds, and each fold is scored by an adapter
    that was trained on the other folds. A low or negative margin means that a pair is hard or mislabelled. A group gets
    the mean over its pairs.

    Args:
        folds: The number of folds.
        learning_rate: The adapter's learning rate. By default the run's, raised if it is too low for an adapter.
        beta: DPO's β. By default the run's.
        batch_size: The number of rows in a step. By default the run's.
        max_length: The maximum number of tokens in a prompt with its response. By default the run's.
        epochs: The number of epochs to train each adapter for.
        rank: The adapter's LoRA rank.

    Example:
        ```python
        CurriculumCallback(pair_scorer={"name": "held_out_margin", "folds": 3}, drop_hardest=0.2)
        ```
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
        self.folds = folds
        self.options = {name: value for name, value in options.items() if value is not None}
        self.forward_passes = 2 + 2 * epochs * (folds - 1)

    def __call__(self, rows: Sequence[Row], context: ScoringContext) -> list[float]:
        assert context.held_out_margins is not None
        prompts = [digest(context.seed, row["prompt"]) for row in rows]
        fold_of = {prompt: number % self.folds for number, prompt in enumerate(sorted(set(prompts)))}
        if len(fold_of) < self.folds:
            raise CurriError(f"held_out_margin needs a prompt for each of {self.folds} folds, and has {len(fold_of)}.")
        margins: dict[int, float] = {}
        for fold in range(self.folds):
            trained = [index for index, prompt in enumerate(prompts) if fold_of[prompt] != fold]
            scored = [index for index, prompt in enumerate(prompts) if fold_of[prompt] == fold]
            margins.update(zip(scored, context.held_out_margins(rows, trained, scored, **self.options), strict=True))
        return [margins[number] for number in range(len(rows))]


@dataclass(frozen=True)
class AdapterSettings:
    """The settings for training the held-out adapter. The defaults apply to scoring outside a run."""

    learning_rate: float = 1e-4
    beta: float = 0.1
    batch_size: int = 16
    max_length: int | None = 1024
    epochs: float = 1.0
    rank: int = 8

    @classmethod
    def of_run(
        cls, learning_rate: float, beta: float, batch_size: int, max_length: Any, is_lora: bool
    ) -> "AdapterSettings":
        """Take the settings from a run, and raise its learning rate if that is too low for an adapter."""
        # At a learning rate meant for full fine-tuning, an adapter would change the model by less than its rounding
        # error. TRL's default is such a rate, and a run with a KL target leaves that default in its arguments.
        floor = 0 if is_lora and learning_rate > _TRL_DEFAULT_LEARNING_RATE else _MIN_LEARNING_RATE
        return cls(max(float(learning_rate), floor), float(beta), batch_size, max_length)


class SideAdapter:
    """A LoRA adapter that works through forward hooks, so that the model's modules stay unchanged.

    It adds scale · x A B to the output of each linear layer except the LM head. B starts at 0.
    """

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
        generator = torch.Generator().manual_seed(seed)
        matrices: list[Tensor] = []
        for layer in self._layers:
            inputs, outputs = (
                (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)
            )
            matrices += [
                (2 * torch.rand(inputs, rank, generator=generator) - 1) / inputs**0.5,
                torch.zeros(rank, outputs),
            ]
        self._shapes = [matrix.shape for matrix in matrices]
        self._scale = scale
        device = model.get_input_embeddings().weight.device
        self.weights = nn.Parameter(torch.cat([matrix.flatten() for matrix in matrices]).to(device))
        """All the A and B matrices, flattened into one vector."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the adapter for one forward pass."""
        parts = self.weights.split([shape.numel() for shape in self._shapes])
        matrices = iter(part.view(shape) for part, shape in zip(parts, self._shapes, strict=True))
        with ExitStack() as hooks:
            for layer in self._layers:
                hook = functools.partial(_add_adapter_output, next(matrices), self._scale * next(matrices))
                hooks.enter_context(layer.register_forward_hook(hook))
            yield


class HeldOutTrainer:
    """Implements `ScoringContext.held_out_margins`: trains an adapter on chunk rows, and scores others with it.

    Create it outside `Models.phase()`, and call it inside. All processes must make the same calls, and get the same
    results.
    """

    def __init__(self, models: Models, training: AdapterSettings, seed: int, cache: Cache) -> None:
        self._models = models
        self._training = training
        self._seed = seed
        self._cache = cache
        self._model_key = digest(_CACHE_VERSION, fingerprint(models.policy.module))
        self._data: _TokenizedRows | None = None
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
        limit = self._models.length_limit(training.max_length)
        if self._data is None or self._data.rows is not rows or self._data.max_length != limit:
            self._data = _TokenizedRows(rows, self._models.chat_tokenizer, self._model_key, limit)
        data = self._data
        settings = [float(value) if value else value for value in dataclasses.astuple(training)]
        adapter_key = digest(settings, self._seed, [data.keys[index] for index in trained])
        keys = {index: digest(adapter_key, data.keys[index]) for index in scored}
        margins = ranks.on_main(lambda: self._cache.get([*keys.values()]))
        missing = [index for index in scored if keys[index] not in margins]
        if missing:
            self._compute_references(data, [*trained, *missing])
            adapter = SideAdapter(self._models.policy.base, training.rank, _ADAPTER_SCALE, derive_seed(self._seed) // 2)
            checkpoint = self._cache.path.with_name("unfinished") / f"{adapter_key}.safetensors"
            self._train(adapter, data, trained, training, checkpoint)
            for indices, log_probs in self._log_probs(data, missing, adapter, "scoring"):
                new = {}
                for index, values in zip(indices, log_probs, strict=True):
                    log_ratios = np.subtract(values, self._references[data.keys[index]])
                    new[keys[index]] = training.beta * _mean_margin(log_ratios, rows[index])
                ranks.on_main(lambda new=new: self._cache.put(new))  # type: ignore[misc]
                margins |= new
            ranks.on_main(lambda: checkpoint.unlink(missing_ok=True))
        else:
            ranks.notify(f"The margins of {len(scored):,} held-out rows are in the cache, {self._cache.path}.")
        return [margins[keys[index]] for index in scored]

    def _compute_references(self, data: "_TokenizedRows", indices: Sequence[int]) -> None:
        """Fill in the rows' log-probabilities without the adapter, from the cache where possible."""
        wanted = {data.keys[index]: index for index in sorted(indices) if data.keys[index] not in self._references}
        stored = ranks.on_main(lambda: self._cache.get([*wanted]))
        self._references |= {key: [*map(float, text.split())] for key, text in stored.items()}
        missing = [index for key, index in wanted.items() if key not in stored]
        for chunk, found in self._log_probs(data, missing, None, "reference"):
            new = {data.keys[index]: values for index, values in zip(chunk, found, strict=True)}
            ranks.on_main(lambda new=new: self._cache.put({k: " ".join(map(repr, v)) for k, v in new.items()}))  # type: ignore[misc]
            self._references |= new

    def _log_probs(
        self, data: "_TokenizedRows", indices: Sequence[int], adapter: SideAdapter | None, what: str
    ) -> Iterator[tuple[Sequence[int], list[list[float]]]]:
        """Yield chunks of row indices, each with the log-probability of every response of those rows."""
        network = self._models.policy

        def work(share: Sequence[int]) -> list[list[float]]:
            groups = [data.sequences(index) for index in share]
            values: list[float] = []
            with network.evaluating():
                for chunk in _split_into_passes([[sequence] for group in groups for sequence in group]):
                    with adapter.applied() if adapter else nullcontext():
                        values += response_log_probs(network, [sequence for (sequence,) in chunk]).tolist()
            if not np.isfinite(values).all():
                raise Diverged
            found = iter(values)
            return [[next(found) for _ in group] for group in groups]

        with self._progress_bar(what, len(indices)) as bar:
            for chunk, found in ranks.in_chunks(work, indices, _ROWS_PER_CHUNK):
                yield chunk, found
                bar.update(len(chunk))

    def _train(
        self,
        adapter: SideAdapter,
        data: "_TokenizedRows",
        indices: Sequence[int],
        training: AdapterSettings,
        checkpoint: Path,
    ) -> None:
        """Train the adapter with DPO, with the trainer's default optimizer, schedule and gradient clipping."""
        rng = stream(self._seed, "probe")
        order = np.concatenate([rng.permutation(indices) for _ in range(int(np.ceil(training.epochs)))])
        order = order[: max(1, round(training.epochs * len(indices)))]
        batches = [
            order[start : start + training.batch_size].tolist() for start in range(0, len(order), training.batch_size)
        ]
        optimizer = torch.optim.Adam([adapter.weights])
        first_step = _restore(checkpoint, adapter, optimizer)
        last_save = time.monotonic()
        with (
            self._progress_bar("training", len(batches), first_step) as bar,
            self._models.policy.evaluating(),
            torch.enable_grad(),
        ):
            self._models.policy.module.requires_grad_(False)  # `evaluating` restores this on exit.
            for step, batch in enumerate(batches[first_step:], first_step):
                adapter.weights.grad = torch.zeros_like(adapter.weights)
                ranks.on_each(lambda s=step, b=batch: self._add_gradients(adapter, data, b, training.beta, s))  # type: ignore[misc]
                ranks.all_reduce_sum(adapter.weights.grad)
                torch.nn.utils.clip_grad_norm_(adapter.weights, 1.0)
                optimizer.param_groups[0]["lr"] = training.learning_rate * (1 - step / len(batches))
                optimizer.step()
                if ranks.gather(time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES)[0]:
                    ranks.on_main(lambda: _save(checkpoint, adapter, optimizer))
                    last_save = time.monotonic()
                bar.update()

    def _add_gradients(
        self, adapter: SideAdapter, data: "_TokenizedRows", batch: Sequence[int], beta: float, step: int
    ) -> None:
        """Accumulate the gradient of this process's share of `batch`."""
        groups = []
        targets = []
        for index in batch[ranks.index() :: ranks.count()]:
            scores = _responses_and_scores(data.rows[index])[1]
            drawn = draw_responses(scores, 0, _MAX_GROUP_SIZE, stream(self._seed, "probe", step, index))
            sequences = data.sequences(index)
            reference = self._references[data.keys[index]]
            groups.append([sequences[each] for each in drawn])
            targets.append(([reference[each] for each in drawn], [scores[each] for each in drawn]))
        remaining = iter(targets)
        for chunk in _split_into_passes(groups):
            with adapter.applied():
                values = response_log_probs(self._models.policy, [sequence for group in chunk for sequence in group])
            losses = [_dpo_loss(own, *next(remaining), beta) for own in values.split([len(group) for group in chunk])]
            (torch.stack(losses).sum() / len(batch)).backward(inputs=[adapter.weights])

    def _progress_bar(self, what: str, total: int, initial: int = 0) -> Any:
        return tqdm(
            desc=f"Held-out fold {self._calls}: {what}",
            total=total,
            initial=initial,
            disable=ranks.index() or not total,
        )


class _TokenizedRows:
    """The rows to train on and to score, with their token sequences and cache keys."""

    def __init__(self, rows: Sequence[Row], chat_tokenizer: ChatTokenizer, model: str, max_length: int | None) -> None:
        self.rows = rows
        self.max_length = max_length
        self._chat_tokenizer = chat_tokenizer
        self.keys = [digest(model, self.sequences(n), _responses_and_scores(rows[n])[1]) for n in range(len(rows))]
        """Hashes of the model and each row's tokens and labels, so a row has one key in the trainer and in its file."""

    def sequences(self, index: int) -> Sequences:
        """Return the prompt with each response of a row, truncated as the trainer truncates them."""
        row = self.rows[index]
        prompt, responses = self._chat_tokenizer.encode_responses(row, _responses_and_scores(row)[0])
        return [((*prompt, *response)[: self.max_length], len(prompt)) for response in responses]


def _responses_and_scores(row: Row) -> tuple[Sequence[Any], Sequence[float]]:
    scores = row.get("scores") or row.get("ranks")
    if scores and row.get("responses"):
        return row["responses"], scores
    return (row["chosen"], row["rejected"]), (1, 0)


def _mean_margin(log_ratios: np.ndarray, row: Row) -> float:
    """Return the better response's log-ratio minus the worse one's, averaged over the row's untied pairs."""
    scores = np.array(_responses_and_scores(row)[1])
    beats = scores[:, None] > scores
    return float((log_ratios[:, None] - log_ratios)[beats].sum() / max(beats.sum(), 1))


def _dpo_loss(log_probs: Tensor, reference: Sequence[float], scores: Sequence[float], beta: float) -> Tensor:
    """Return the DPO loss of one group, averaged over its untied pairs."""
    implicit = beta * (log_probs - log_probs.new_tensor(reference))
    rewards = log_probs.new_tensor(scores)
    beats = rewards[:, None] > rewards
    return (-logsigmoid(implicit[:, None] - implicit) * beats).sum() / beats.sum().clamp(min=1)


def _split_into_passes(groups: Sequence[Sequences]) -> Iterator[Sequence[Sequences]]:
    """Yield batches of whole groups, with about `_TOKENS_PER_PASS` tokens each."""
    totals = itertools.accumulate(sum(len(ids) for ids, _ in group) for group in groups)
    for _, chunk in itertools.groupby(zip(totals, groups, strict=True), lambda both: (both[0] - 1) // _TOKENS_PER_PASS):
        yield [group for _, group in chunk]


def _save(path: Path, adapter: SideAdapter, optimizer: torch.optim.Optimizer) -> None:
    tensors = {"weights": adapter.weights.detach(), **optimizer.state[adapter.weights]}
    with files.replacing(path) as scratch:
        save_file(tensors, scratch, metadata={"version": str(files.FORMAT_VERSION)})


def _restore(path: Path, adapter: SideAdapter, optimizer: torch.optim.Optimizer) -> int:
    """Load a saved adapter and return its number of steps. If the file cannot be read, return 0 to start again."""

    def read() -> dict[str, Tensor] | None:
        with suppress(OSError, SafetensorError):
            return load_file(path)
        return None

    if (tensors := ranks.on_main(read)) is None:
        return 0
    adapter.weights.data.copy_(tensors.pop("weights"))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: tensors}})
    return int(tensors["step"])


def _add_adapter_output(down: Tensor, up: Tensor, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    inputs = args[0]
    return output + (inputs @ down.to(inputs) @ up.to(inputs)).to(output.dtype)
