"""Holds the policy and the reference model of a run, and shares the work of sampling among processes."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from accelerate import PartialState

from curri_plugins.base import ranks
from curri_plugins.base.errors import CurriError
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation import budget, likelihood
from curri_plugins.models.generation.budget import Budget
from curri_plugins.models.generation.draw import Decoding, Generation, Request, exact_kl
from curri_plugins.models.generation.engine import Engine
from curri_plugins.models.network import Diverged, Network
from curri_plugins.models.weights import sharding
from curri_plugins.plugins.protocols import POLICY, Sample
from curri_plugins.plugins.resolve import Plugin, Spec, resolve

# The tokens of a completion, possibly too many, and their log-probabilities under the sampling settings. None stands
# for NaN.
Drawn = tuple[list[int], list[float | None]]

Item = TypeVar("Item")
Result = TypeVar("Result")

# The backend's number in `Models._wait_for_turn`. The policy is 0 and the reference model is 1.
_BACKEND_TURN = 2


class BackendFailed(CurriError):
    """A call of `Backend.sample` failed on every process that took part."""


class BackendSettings(NamedTuple):
    decoding: Decoding
    end_tokens: tuple[int, ...]
    context_length: int | None


class Backend(Protocol):
    """An external sampler, such as vLLM. This protocol is not public.

    A built-in generator, or a scorer that has such a generator, exposes it as the attribute `sampling_backend`.
    """

    is_collective: bool
    """Whether all processes must join each call of `sample`. A process without requests passes no settings."""
    context_length: int | None

    def following(self, policy: Any, tokenizer: Any) -> AbstractContextManager[None]:
        """Sample with the weights of `policy`, which must not change in this context. All processes enter it."""

    def sample(self, requests: Sequence[Request], settings: BackendSettings | None) -> list[Drawn]: ...


class Models:
    """A policy, an optional reference model, their tokenizer, and the engine that samples from them.

    Args:
        gather: Whether to gather sharded weights for a whole `phase`, if they fit in memory.
        optimizer: The trainer's optimizer, which is needed under ZeRO-3.
    """

    def __init__(
        self,
        policy: Network,
        reference: Network | None,
        chat_tokenizer: ChatTokenizer,
        *,
        gather: bool = True,
        optimizer: Any = None,
    ) -> None:
        self.policy = policy
        self.reference = reference
        self.chat_tokenizer = chat_tokenizer
        self.engine = Engine(policy, reference, chat_tokenizer.end_tokens)
        self._gather = gather
        self._optimizer = optimizer
        # Whether all processes must run each forward pass of the current phase together.
        self.in_lockstep = False
        self._backend: Backend | None = None
        # Whether KL is measured with operations cast to float32. That stops if it fails or turns out to be unneeded.
        self.is_widened = True

    def beside(self, reference: Network | None) -> "Models":
        """Return the same policy with another reference model. The checks already made on the policy are reused."""
        return Models(self.policy, reference, self.chat_tokenizer, gather=self._gather, optimizer=self._optimizer)

    @property
    def context_length(self) -> int | None:
        return min(filter(None, (network.context_length for network in self.engine.networks)), default=None)

    def length_limit(self, max_length: int | None) -> int | None:
        """Return the smaller of `max_length` and the context length, or None if neither is set."""
        return min(filter(None, (max_length, self.context_length)), default=None)

    @contextmanager
    def phase(self, backend: Backend | None = None) -> Iterator[None]:
        """Prepare the models for inference. All processes must enter this around their calls of `in_chunks`.

        If a `backend` is given, it samples in place of the policy.
        """
        sharded = [network.module for network in self.engine.networks if sharding.is_sharded(network.module)]
        # A backend reads the shards itself, and occupies the memory that gathering would need.
        gathers = bool(sharded) and self._gather and not backend and all(ranks.gather(self._has_room_for(sharded)))
        if sharded and not gathers and self.policy.device.type != PartialState().device.type:
            raise CurriError(
                "The weights are offloaded, and cannot be gathered on the device to sample. Turn offloading off, or "
                "set a learning rate and remove the health checks and any other method that samples."
            )
        self.in_lockstep = bool(sharded) and not gathers
        self._backend = backend
        try:
            with ExitStack() as stack:
                if backend:
                    sharding.parameters(self.policy.module)
                    stack.enter_context(backend.following(self.policy.module, self.chat_tokenizer.tokenizer))
                if gathers:
                    stack.enter_context(sharding.gathered(sharded))
                self.engine.budget = Budget.within(*ranks.gather(self.engine.fitting_budget()))
                yield
        finally:
            if self.in_lockstep:
                sharding.reset_prefetch_trace(self._optimizer)
            for module in sharded:
                sharding.parameters(module)  # Reshard what the last forward pass left gathered.
            self.in_lockstep = False
            self._backend = None

    def in_chunks(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], per_rank: int
    ) -> Iterator[tuple[Sequence[Item], list[Result]]]:
        """Split `items` among the processes like `ranks.in_chunks`, for work that runs the models."""

        def work_in_step(share: Sequence[Item]) -> Sequence[Result]:
            takes_turns = self.in_lockstep or (self._backend and self._backend.is_collective)
            with self._lockstep() if takes_turns else nullcontext():
                return work(share) if share else []

        return ranks.in_chunks(work_in_step, items, per_rank)

    def respond_to_own(self, requests: Sequence[Request], decoding: Decoding) -> list[Generation]:
        """Sample for this process's own requests, in a phase of their own. All processes must call this."""
        with self.phase(), self._lockstep() if self.in_lockstep else nullcontext():
            return self.engine.sample(requests, decoding)

    def respond(
        self, requests: Sequence[Request], decoding: Decoding, *, measure_kl: bool = False, scored: bool = False
    ) -> list[Generation]:
        """Return a completion for each request. Without `scored`, those of a backend may lack log-probabilities."""
        uses_backend = [self._backend is not None and request.source == POLICY for request in requests]
        for_engine = [request for request, uses in zip(requests, uses_backend, strict=True) if not uses]
        for_backend = [request for request, uses in zip(requests, uses_backend, strict=True) if uses]
        from_engine = iter(self.engine.sample(for_engine, decoding, measure_kl=measure_kl) if for_engine else [])
        from_backend = iter(
            self._respond_with_backend(for_backend, decoding, measure_kl, scored) if for_backend else []
        )
        return [next(from_backend if uses else from_engine) for uses in uses_backend]

    def sample(self, requests: Sequence[Request], decoding: Decoding, scored: bool = True) -> list[Sample]:
        """Return the completions of `respond`, decoded to text."""
        return [
            Sample(
                response.token_ids,
                response.log_probs,
                self.chat_tokenizer.decode(response.token_ids, request.is_chat),
                not response.ended,
                self.chat_tokenizer.answer(request.prompt, response.token_ids, request.is_chat),
            )
            for request, response in zip(requests, self.respond(requests, decoding, scored=scored), strict=True)
        ]

    def log_ratios(self, prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]]) -> list[float]:
        """Return log(policy / reference) of each response."""
        assert self.reference is not None
        policy, reference = (likelihood.log_probs(network, prompts, responses) for network in self.engine.networks)
        return [sum(ours) - sum(theirs) for ours, theirs in zip(policy, reference, strict=True)]

    def differ(self, prompt: Sequence[int]) -> bool:
        """Return whether the logits of the policy and the reference differ on `prompt`. Call this in a `phase`."""
        outputs = [self._logits(network, prompt) for network in self.engine.networks]
        return any(ranks.gather(not torch.equal(outputs[0], outputs[-1])))

    def kl_on(self, prompt: Sequence[int]) -> float:
        """Return the mean KL(policy ‖ reference) over the positions of `prompt`. Call this in a `phase`."""
        policy, reference = (self._logits(network, prompt).float() for network in self.engine.networks)
        return max(ranks.gather(exact_kl(policy, reference).mean().item()))

    def seconds_per_pass(self) -> float:
        """Time a forward pass of the policy on a single token. Call this in a `phase`."""
        times = []
        for _ in range(2):  # The first may be a warm-up.
            began = time.perf_counter()
            self._logits(self.policy, [0])
            times.append(time.perf_counter() - began)
        return min(times)

    def _respond_with_backend(
        self, requests: Sequence[Request], decoding: Decoding, measure_kl: bool, scored: bool
    ) -> list[Generation]:
        assert self._backend is not None
        found: dict[bool, Iterator[Generation]] = {}
        for is_chat in sorted({request.is_chat for request in requests}):
            limit = self._backend.context_length or self.context_length
            settings = BackendSettings(decoding, tuple(sorted(self.chat_tokenizer.end_tokens(is_chat))), limit)
            group = [request for request in requests if request.is_chat == is_chat]
            _check_fits_context(self._backend, group)
            if self._backend.is_collective:
                self._wait_for_turn(_BACKEND_TURN)
            found[is_chat] = iter(_sample_with_backend(self._backend, group, settings))
        responses = [next(found[request.is_chat]) for request in requests]
        _add_missing_values(responses, self.engine.networks, decoding, measure_kl, scored)
        return responses

    @staticmethod
    def _logits(network: Network, tokens: Sequence[int]) -> torch.Tensor:
        with network.evaluating():
            ids = torch.tensor([tokens], device=network.device)
            return network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].cpu()

    def _has_room_for(self, modules: Sequence[torch.nn.Module]) -> bool:
        """Return whether the full weights fit on the compute device, which is not where offloaded weights are."""
        size = sum(map(sharding.whole_size, dict.fromkeys(modules)))
        device = PartialState().device
        return device.type == "cpu" or size < 0.7 * budget.free_memory(device)  # The caches need the rest.

    @contextmanager
    def _lockstep(self) -> Iterator[None]:
        """Keep the processes in step, as sharded weights and collective backends require.

        A process that has no work left runs dummy passes until all have finished.
        """
        if self.in_lockstep:
            for number, network in enumerate(self.engine.networks):
                network.wait_for_turn = functools.partial(self._wait_for_turn, number)
        all_processes_failed = False
        try:
            yield
        except BackendFailed:
            all_processes_failed = bool(self._backend and self._backend.is_collective)
            raise
        finally:
            for network in self.engine.networks:
                network.wait_for_turn = None
            if not all_processes_failed:
                self._wait_for_turn(None)

    def _wait_for_turn(self, wanted: int | None) -> None:
        """Join the passes of other processes until it is the turn of the network `wanted`.

        With None, return when no process has a pass left to run.
        """
        while (turn := min({*ranks.gather(wanted)} - {None}, default=None)) != wanted:  # type: ignore[type-var]
            assert turn is not None
            if turn == _BACKEND_TURN and self._backend:
                self._backend.sample([], None)
                continue
            network = self.engine.networks[turn]
            with network.evaluating():
                network.forward(input_ids=torch.zeros(1, 1, dtype=torch.long, device=network.device), use_cache=False)


def backend_of(plugin: Plugin | None) -> Backend | None:
    return plugin.traits.sampling_backend if plugin else None


def resolve_backend_generator(generator: Spec, who: str) -> Plugin:
    """Resolve a generator that can sample from the weights of any model. `who` names the caller in the error."""
    plugin = resolve("generator", generator)
    if not hasattr(plugin.instance, "sampling_backend"):
        raise CurriError(f"The {plugin} cannot be given the weights that {who} samples from. Use 'local' or 'vllm'.")
    return plugin


def _check_fits_context(backend: Backend, requests: Sequence[Request]) -> None:
    limit = backend.context_length
    needed = max(request.width for request in requests) + 1
    if limit and needed > limit:
        raise CurriError(f"A prompt and its response need {needed:,} tokens. Raise vllm_max_model_length={limit}.")


def _sample_with_backend(backend: Backend, requests: Sequence[Request], settings: BackendSettings) -> list[Generation]:
    responses = [Generation(request) for request in requests]
    for response, (tokens, log_probs) in zip(responses, backend.sample(requests, settings), strict=True):
        kept = tokens[: response.request.max_new_tokens]
        length = next((index + 1 for index, token in enumerate(kept) if token in settings.end_tokens), len(kept))
        response.token_ids = kept[:length]
        response.ended = bool(kept) and kept[length - 1] in settings.end_tokens
        response.log_probs = [value for value in log_probs[:length] if value is not None]
        if len(response.log_probs) < length:
            raise Diverged
    return responses


def _add_missing_values(
    responses: Sequence[Generation], networks: Sequence[Network], decoding: Decoding, measure_kl: bool, scored: bool
) -> None:
    """Fill in the log-probabilities and the KL that a backend cannot give, by running our models on its tokens."""
    prompts = [response.request.prompt for response in responses]
    token_ids = [response.token_ids for response in responses]
    if decoding != Decoding():  # The backend reports log-probabilities after temperature and truncation.
        values = likelihood.log_probs(networks[0], prompts, token_ids) if scored else [[] for _ in responses]
        for response, log_probs in zip(responses, values, strict=True):
            response.log_probs = log_probs
    if measure_kl:
        values = likelihood.per_token(networks, prompts, token_ids, lambda _, *logits: exact_kl(*logits))
        for response, kl in zip(responses, values, strict=True):
            response.kl = kl
