"""Samples from the policy and measures their KL to the initial model, for the KL target and the health checks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from curri_plugins.base import files, ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.base.seeds import derive_seed, stream
from curri_plugins.base.text import Row
from curri_plugins.health import SampleStatistics
from curri_plugins.models.generation.draw import Decoding, Generation, Request, fit_to_context
from curri_plugins.models.generation.models import Backend, Models, backend_of
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.models.weights.snapshot import Snapshot
from curri_plugins.plugins.protocols import POLICY, REFERENCE, Source
from curri_plugins.references import drift
from curri_plugins.references.drift import Completion
from curri_plugins.settings import HealthSettings
from curri_plugins.training.component import CheckpointFiles, Component, RunContext, Step
from curri_plugins.training.features.reference import at_initial_reference

_SNAPSHOT_FILE = "start.safetensors"
# The KL between two copies of a model in different precisions, in nats per token.
_ROUNDING_KL = 2e-3
# The prompts are chosen among this many rows, and the length of the responses is estimated on as many.
_ROWS_SEEN = 256
# On offline data, one set of samples may have this share of the tokens that the run trains on.
_SHARE_OF_RUN = 1 / 400
# The bounds on the default length of a sample, in tokens.
_MIN_TOKENS = 24
_MAX_TOKENS = 256
# In plain text, at most this many tokens at the beginning serve as the prompt.
_TEXT_PROMPT_TOKENS = 32
# A KL target follows more prompts where the samples are short, to measure about this many tokens.
_TOKENS_FOR_TARGET = 192
_MAX_PROMPTS = 64
# The rounding floor is measured on the ends of a few prompts.
_FLOOR_PROMPTS = 4
_FLOOR_TOKENS = 16


@dataclass(frozen=True)
class Samples:
    """One response to each of the probe's prompts. `kl` is to the initial model, in nats per token."""

    statistics: SampleStatistics
    texts: list[str]
    completions: list[Completion]
    kl: float | None = None

    def record(self) -> files.Record:
        return {"kl": self.kl, **vars(self.statistics), "samples": self.texts}


class Probe(Component):
    """Samples completions for fixed prompts with fixed random seeds, at most once per step.

    Call `prepare` before anything else, from a function that was given to `when_prompts_are_known`.
    """

    name = "probe"

    initial_model: "InitialModel"
    prompts: list[Any]
    max_new_tokens: int
    data_statistics: SampleStatistics | None
    """The statistics of the offline data's own responses to the same prompts."""
    _requests: list[Request]

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._settings = run.config.health or HealthSettings()
        self.policy = run.adapter.models(run.data.chat_tokenizer)
        """The policy alone, for measurements that need no second model."""
        self.floor = 0.0
        """The KL that rounding alone produces."""
        self._is_prepared = False
        self._stored: tuple[files.Record, Path] | None = None
        self._waiting: list[Callable[[], None]] = []
        self._latest: tuple[int, Samples] | None = None

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        return bool(run.config.health or run.config.target_kl) and why_cannot_sample(run) is None

    def when_prompts_are_known(self, action: Callable[[], None]) -> None:
        """Call `action` now or, if an environment makes the prompts, once the first step has shown some."""
        if self.run.data.waits_for_prompts:
            self._waiting.append(action)
        else:
            action()

    def before_step(self, step: Step) -> None:
        if self._waiting:
            self.run.adapter.when_tokenized(step, lambda batches: self._call_waiting())

    def prepare(self) -> None:
        """Find the initial model and choose the prompts, unless that has been done."""
        if self._is_prepared:
            return
        self.initial_model = InitialModel(self.run, self.policy)
        if self._stored and self._stored[0]["size"]:
            self._resume(*self._stored)
        else:
            self._choose_prompts()
            self.initial_model.find(self._requests[0].prompt)
            self.floor = self._measure_floor()
            if self.run.config.target_kl and not self._settings.num_prompts:
                self._add_prompts_if_short()
        self._is_prepared = True

    @property
    def has_sampled(self) -> bool:
        """Whether the policy has been sampled at this step."""
        return self._latest is not None and self._latest[0] == self.run.state.global_step

    def sample(self, with_initial: bool = False) -> list[Samples]:
        """Return the policy's samples for this step, followed by the initial model's if `with_initial`."""
        step = self.run.state.global_step
        others = [REFERENCE] if with_initial else []
        if self._latest and self.has_sampled:
            return [self._latest[1], *(self._generate(others) if others else ())]
        of_policy, *of_initial = self._generate([POLICY, *others])
        if step and self.initial_model.kind:
            of_policy = replace(of_policy, kl=self.kl_along(of_policy.completions))
        self._latest = step, of_policy
        return [of_policy, *of_initial]

    def forget_samples(self) -> None:
        self._latest = None

    def kl_along(self, completions: Sequence[Completion]) -> float:
        """Return KL(policy ‖ initial model) in nats per token, without the part that is due to rounding."""
        with self.initial_model.loaded():
            per_token = drift.kl_to_reference(self.initial_model.models, completions)
        return max(float(per_token.mean(dtype=float)) - self.floor, 0.0)

    def describe_kl(self, kl: float) -> str:
        if kl < self.floor:
            return f"below the {self.floor:.1g} nats per token that can be measured in this model's precision"
        return f"{kl:.2g} nats per token"

    def state_dict(self) -> files.Record | None:
        if not self._is_prepared:
            return None
        size = [len(self._requests), self.max_new_tokens]
        return {"start": self.initial_model.kind, "size": size, "floor": self.floor}

    def checkpoint_files(self) -> CheckpointFiles:
        return self.initial_model.checkpoint_files() if self._is_prepared else {}

    def restore(self, state: files.Record, folder: Path) -> None:
        self._stored = state, folder

    def close(self) -> None:
        if self._is_prepared:
            self.initial_model.close()

    def _call_waiting(self) -> None:
        while self._waiting:
            self._waiting.pop(0)()

    def _resume(self, state: files.Record, folder: Path) -> None:
        for name, kept in zip(("num_prompts", "max_new_tokens"), state["size"], strict=True):
            if getattr(self._settings, name) not in (None, kept):
                ranks.warn(
                    f"The health checks keep the run's {name}={kept}, so that their samples can be compared with "
                    "those of the initial model."
                )
        self.initial_model.restore(state["start"], folder)
        self._choose_prompts(state["size"])
        self.floor = self._measure_floor() if state["floor"] is None else state["floor"]

    def _choose_prompts(self, size: Sequence[int] | None = None) -> None:
        """Choose the prompts. `size` overrides the default number of prompts and `max_new_tokens`."""
        run = self.run
        chat_tokenizer = run.data.chat_tokenizer
        rows = self._draw_rows()
        count, self.max_new_tokens = size or self._default_size(rows)
        distinct = list({tuple(row["prompt_ids"] or chat_tokenizer.encode("")): row for row in rows}.items())
        chosen = [distinct[number % len(distinct)] for number in range(count)]
        self.prompts = [row.get("prompt") or chat_tokenizer.decode(ids) for ids, row in chosen]
        self._requests = [self._request(ids, number) for number, (ids, _) in enumerate(chosen)]
        responses = [row["chosen_ids"] for _, row in chosen]
        self.data_statistics = None
        if any(responses) and not run.config.samples:
            cut = [ids[: request.max_new_tokens] for ids, request in zip(responses, self._requests, strict=True)]
            ended = [len(part) == len(ids) for part, ids in zip(cut, responses, strict=True)]
            self.data_statistics = SampleStatistics.of(cut, ended)

    def _draw_rows(self) -> list[Row]:
        data = self.run.data
        if data.seen_prompts:
            return [{"prompt_ids": ids, "chosen_ids": []} for ids in data.seen_prompts]
        order = stream(self.run.args.seed, "health").permutation(len(data.rows))
        count = max(_ROWS_SEEN, 2 * (self._settings.num_prompts or 0))
        return [_tokenized(row, self.run) for row in data.rows.with_format(None).select(order[:count])]

    def _default_size(self, rows: Sequence[Row]) -> tuple[int, int]:
        """Return 16 prompts, and the length limit of a run that samples.

        On offline data, the limit is twice the length of the data's responses, and a short run gets less of both.
        """
        settings, timeline = self._settings, self.run.timeline
        response = response_length(self.run)
        if self.run.config.samples:
            return settings.num_prompts or 16, settings.max_new_tokens or int(min(response, _MAX_TOKENS))
        row_tokens = fmean(len(row["prompt_ids"]) for row in rows) + 2 * response
        budget = _SHARE_OF_RUN * timeline.max_steps * timeline.step_rows * row_tokens
        count = settings.num_prompts or (16 if budget >= 16 * _MIN_TOKENS else 8)
        tokens = max(_MIN_TOKENS, round(min(2 * response, budget / count, _MAX_TOKENS)))
        return count, settings.max_new_tokens or tokens

    def _request(self, prompt: Sequence[int], number: int) -> Request:
        run = self.run
        limit = self.initial_model.models.length_limit(run.data.max_length)
        kept, new_tokens = fit_to_context(prompt, self.max_new_tokens, limit)
        return Request(tuple(kept), derive_seed(run.args.seed, "health", number), new_tokens, is_chat=run.data.is_chat)

    def _add_prompts_if_short(self) -> None:
        (samples,) = self.sample()
        wanted = min(round(_TOKENS_FOR_TARGET / samples.statistics.length), _MAX_PROMPTS)
        if wanted > len(self._requests):
            self._choose_prompts((wanted, self.max_new_tokens))
            self.forget_samples()

    def _measure_floor(self) -> float:
        prompts = [request.prompt[-_FLOOR_TOKENS:] for request in self._requests[:_FLOOR_PROMPTS]]
        # The repeated last token is only there to be predicted.
        completions = [Completion(ids[:1], (*ids[1:], ids[-1])) for ids in prompts]
        with self.policy.phase():
            return drift.rounding_floor(self.policy, completions)

    def _generate(self, sources: Sequence[Source]) -> list[Samples]:
        """Sample from all sources in one batch."""
        config = self.run.config
        models = self.initial_model.models
        backend = backend_of(config.health_generator or (config.online.generator if config.online else None))

        def respond(share: Sequence[Request]) -> list[Generation]:
            return models.respond(share, Decoding())

        requests = [replace(request, source=source) for source in sources for request in self._requests]
        with self.initial_model.loaded(backend):
            responses = [response for _, chunk in models.in_chunks(respond, requests, 256) for response in chunk]
        count = len(self._requests)
        return [self._as_samples(responses[start : start + count]) for start in range(0, len(responses), count)]

    def _as_samples(self, responses: Sequence[Generation]) -> Samples:
        data = self.run.data
        ids = [response.token_ids for response in responses]
        return Samples(
            SampleStatistics.of(ids, [response.ended for response in responses]),
            [data.chat_tokenizer.decode(tokens, data.is_chat) for tokens in ids],
            [Completion(request.prompt, tokens) for request, tokens in zip(self._requests, ids, strict=True)],
        )


class InitialModel:
    """The model that the run started as.

    Attributes:
        kind: `"reference"` if the trainer's reference is that model, and otherwise `"snapshot"`, a copy of the
            trainable weights. None if it is out of reach, since sharded weights cannot be copied.
        models: The policy, with the initial model as its reference.
    """

    def __init__(self, run: RunContext, policy: Models) -> None:
        self._run = run
        self._policy = policy
        self._path = run.log.folder / _SNAPSHOT_FILE
        self._snapshot: Snapshot | None = None
        self._is_written = False
        reference = None if getattr(run.args, "sync_ref_model", False) else run.adapter.reference_network()
        is_comparable = reference is not None and reference.vocabulary_size == policy.policy.vocabulary_size
        self.models = policy.beside(reference if is_comparable else None)
        self.kind: str | None = None

    def find(self, prompt: Sequence[int]) -> None:
        """Use the reference as the initial model if it matches the policy on `prompt`. A resumed run assumes so."""
        is_resumed = self._run.state.global_step > 0
        self.kind = "reference" if self.models.reference else None
        if self.kind and not is_resumed:
            with self.loaded():
                is_same = self.models.kl_on(prompt[-32:]) < _ROUNDING_KL
            self.kind = "reference" if is_same else None
        if self.kind is None and not sharding.is_sharded(self._run.model):
            self.kind = "snapshot"
            if is_resumed:
                ranks.warn("The checkpoint has no health checks, so their baseline is the model as it is now.")
        self._open()

    def restore(self, kind: str | None, folder: Path) -> None:
        lacks_reference = kind == "reference" and self.models.reference is None
        cannot_copy = kind == "snapshot" and sharding.is_sharded(self._run.model)
        self.kind = None if lacks_reference or cannot_copy else kind
        self._open()
        if self._snapshot:
            self._snapshot.load(folder / _SNAPSHOT_FILE)
            self._run.log.write(files.link, folder / _SNAPSHOT_FILE, self._path)
            self._is_written = True

    @contextmanager
    def loaded(self, backend: Backend | None = None) -> Iterator[None]:
        """Put the initial weights in place. Every process enters this around its use of `models`."""
        with ExitStack() as stack:
            if self._snapshot:
                stack.enter_context(self._snapshot.on_device())
            elif self.kind:
                stack.enter_context(at_initial_reference(self._run))
            stack.enter_context(self.models.phase(backend))
            yield

    def checkpoint_files(self) -> CheckpointFiles:
        if self._snapshot is None:
            return {}
        if not self._is_written:
            self._snapshot.save(self._path)
            self._is_written = True
        return {_SNAPSHOT_FILE: self._path}

    def close(self) -> None:
        ranks.gather(None)  # Another node may still be linking the file into the last checkpoint.
        if self._run.log.writes:
            self._path.unlink(missing_ok=True)
        self._snapshot = None
        self.models = self._policy

    def _open(self) -> None:
        if self.kind == "snapshot":
            self._snapshot = Snapshot(self._run.model)
            self.models = self._policy.beside(Network(self._run.model, self._snapshot.selected))
        elif self.kind is None:
            self.models = self._policy
            ranks.warn(
                "The initial model's weights are not available, so the KL to it is not measured. The other health "
                "checks still run. To measure it, use a reference that starts as the model does and is not synced or "
                "precomputed."
            )


def why_cannot_sample(run: RunContext) -> str | None:
    """Name what keeps our engine from sampling in this run, or return None."""
    if adapters.is_peft(run.model) and run.model.active_peft_config.is_prompt_learning:
        return "a prompt-learning adapter"
    return "images" if run.data.has_images else None


def response_length(run: RunContext) -> float:
    """Return the mean tokens of a chosen response or, where they cannot be counted ahead, the limit on them."""
    data = run.data
    limit = data.max_length or float("inf")
    if run.config.online:
        return min(run.config.online.max_new_tokens, limit)
    if run.adapter.samples or data.has_images:
        return min(getattr(run.args, "max_completion_length", None) or _MAX_TOKENS, limit)
    spread = range(0, len(data.rows), max(1, len(data.rows) // _ROWS_SEEN))
    rows = (_tokenized(row, run) for row in data.rows.with_format(None).select(spread))
    return fmean(max(1, min(len(row["chosen_ids"]), limit - len(row["prompt_ids"]))) for row in rows)


def _tokenized(row: Row, run: RunContext) -> Row:
    """Return `row` with `prompt_ids` and `chosen_ids`, whatever the trainer."""
    if "prompt_ids" in row:
        return {"chosen_ids": row.get("completion_ids", [])} | dict(row)
    whole = row.get("input_ids") or []
    if row.get("prompt") is not None:
        prompt = run.data.chat_tokenizer.encode(row)
    elif whole:
        prompt = whole[: min(_TEXT_PROMPT_TOKENS, (len(whole) + 1) // 2)]
    else:
        raise CurriError(f"The health checks need a prompt or input_ids, and the rows have only {list(row)}.")
    return dict(row) | {"prompt_ids": prompt, "chosen_ids": whole[len(prompt) :]}
