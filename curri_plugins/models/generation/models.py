"""The policy and the reference of a run, and how processes share the work of sampling from them."""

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

Drawn = tuple[list[int], list[float | None]]
"""A response's tokens, perhaps too many, and their log-probabilities under the decoding. None stands for NaN."""


class BackendFailed(CurriError):
    """A call of `Backend.sample` has failed, on every rank that took part."""


class BackendSettings(NamedTuple):
    decoding: Decoding
    end_tokens: tuple[int, ...]
    context_length: int | None


class Backend(Protocol):
    """The attribute `sampling_backend` of a built-in generator, or of a scorer that has one. It is not public."""

    is_collective: bool
    """Whether every rank must take part in each call of `sample`. One that has no requests has no settings either."""
    context_length: int | None

    def following(self, policy: Any, tokenizer: Any) -> AbstractContextManager[None]:
        """Take the weights of `policy`, which stand still while this is entered. Every rank enters it."""

    def sample(self, requests: Sequence[Request], settings: BackendSettings | None) -> list[Drawn]: ...


def backend_of(plugin: Plugin | None) -> Backend | None:
    return plugin.traits.sampling_backend if plugin else None


def resolve_follower(generator: Spec, who: str) -> Plugin:
    """A generator that samples from whichever weights it is shown."""
    plugin = resolve("generator", generator)
    if not hasattr(plugin.instance, "sampling_backend"):
        raise CurriError(f"The {plugin} cannot be given the weights that {who} samples from. Use 'local' or 'vllm'.")
    return plugin


def check_fits(backend: Backend, requests: Sequence[Request]) -> None:
    limit, needed = backend.context_length, max(request.width for request in requests) + 1
    if limit and needed > limit:
        raise CurriError(f"A prompt and its response need {needed:,} tokens. Raise vllm_max_model_length={limit}.")


def sample_with_backend(backend: Backend, requests: Sequence[Request], settings: BackendSettings) -> list[Generation]:
    responses = [Generation(request) for request in requests]
    for response, (tokens, log_probs) in zip(responses, backend.sample(requests, settings), strict=True):
        kept = tokens[: response.request.max_new_tokens]
        length = next((index + 1 for index, token in enumerate(kept) if token in settings.end_tokens), len(kept))
        response.token_ids, response.ended = kept[:length], bool(kept) and kept[length - 1] in settings.end_tokens
        response.log_probs = [value for value in log_probs[:length] if value is not None]
        if len(response.log_probs) < length:
            raise Diverged
    return responses


def complete(
    responses: Sequence[Generation], networks: Sequence[Network], decoding: Decoding, measure_kl: bool, scored: bool
) -> None:
    """Add what a backend cannot tell, by passes of our own models over its tokens."""
    given = [response.request.prompt for response in responses], [response.token_ids for response in responses]
    if decoding != Decoding():  # It reports log-probabilities after the temperature and truncation.
        values = likelihood.log_probs(networks[0], *given) if scored else [[] for _ in responses]
        for response, own in zip(responses, values, strict=True):
            response.log_probs = own
    if measure_kl:
        values = likelihood.per_token(networks, *given, lambda _, *logits: exact_kl(*logits))
        for response, own in zip(responses, values, strict=True):
            response.kl = own


Item = TypeVar("Item")
Result = TypeVar("Result")

_BACKEND = 2
"""Its turn among the ranks, after the two networks'."""


class Models:
    def __init__(
        self,
        policy: Network,
        reference: Network | None,
        chat_tokenizer: ChatTokenizer,
        *,
        gather: bool = True,
        optimizer: Any = None,
    ) -> None:
        """With `gather`, sharded weights are gathered for a whole phase if they fit. ZeRO-3 needs `optimizer`."""
        self.policy, self.reference, self.chat_tokenizer = policy, reference, chat_tokenizer
        self.engine = Engine(policy, reference, chat_tokenizer.end_tokens)
        self._gather, self._optimizer = gather, optimizer
        self.in_lockstep = False
        """Whether, in this phase, each forward pass needs every rank."""
        self._backend: Backend | None = None
        self.is_widened = True
        """Whether KL is measured under `in_float32`. That stops once it fails, or proves to change nothing."""

    def beside(self, reference: Network | None) -> "Models":
        """Return the same policy with another reference. What is known about the policy is not found out again."""
        return Models(self.policy, reference, self.chat_tokenizer, gather=self._gather, optimizer=self._optimizer)

    @property
    def context_length(self) -> int | None:
        return min(filter(None, (network.context_length for network in self.engine.networks)), default=None)

    @contextmanager
    def phase(self, backend: Backend | None = None) -> Iterator[None]:
        """Every rank enters this around its calls to `in_chunks`. A `backend` then samples for the policy."""
        sharded = [network.module for network in self.engine.networks if sharding.is_sharded(network.module)]
        # A backend reads the shards itself, and has taken the memory.
        gathers = bool(sharded) and self._gather and not backend and all(ranks.gather(self._has_room_for(sharded)))
        if sharded and not gathers and self.policy.device.type != PartialState().device.type:
            raise CurriError(
                "The weights are offloaded, and cannot be gathered on the device to sample. Turn the offload off; or "
                "give a learning rate, and remove the health checks and whatever else samples."
            )
        self.in_lockstep, self._backend = bool(sharded) and not gathers, backend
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
                sharding.forget_passes(self._optimizer)
            for module in sharded:
                sharding.parameters(module)  # Lets go of what the last forward pass left gathered.
            self.in_lockstep, self._backend = False, None

    def in_chunks(
        self, work: Callable[[Sequence[Item]], Sequence[Result]], items: Sequence[Item], per_rank: int
    ) -> Iterator[tuple[Sequence[Item], list[Result]]]:
        """`ranks.in_chunks`, for work that runs the models."""

        def work_in_step(share: Sequence[Item]) -> Sequence[Result]:
            takes_turns = self.in_lockstep or (self._backend and self._backend.is_collective)
            with self._lockstep() if takes_turns else nullcontext():
                return work(share) if share else []

        return ranks.in_chunks(work_in_step, items, per_rank)

    def respond(
        self, requests: Sequence[Request], decoding: Decoding, *, measure_kl: bool = False, scored: bool = False
    ) -> list[Generation]:
        """Unless they are to be `scored`, a backend's responses may come without log-probabilities."""
        is_theirs = [self._backend is not None and request.source == POLICY for request in requests]
        ours, theirs = ([r for r, own in zip(requests, is_theirs, strict=True) if own == side] for side in (0, 1))
        local = self.engine.sample(ours, decoding, measure_kl=measure_kl) if ours else []
        found = iter(local), iter(self._by_backend(theirs, decoding, measure_kl, scored) if theirs else ())
        return [next(found[own]) for own in is_theirs]

    def sample(self, requests: Sequence[Request], decoding: Decoding, scored: bool = True) -> list[Sample]:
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
        """log(policy / reference) of each response."""
        assert self.reference is not None
        policy, reference = (likelihood.log_probs(network, prompts, responses) for network in self.engine.networks)
        return [sum(ours) - sum(theirs) for ours, theirs in zip(policy, reference, strict=True)]

    def differ(self, prompt: Sequence[int]) -> bool:
        """Whether the policy and the reference give different logits anywhere on `prompt`. Call it in a phase."""
        outputs = [self._logits(network, prompt) for network in self.engine.networks]
        return any(ranks.gather(not torch.equal(outputs[0], outputs[-1])))

    def kl_on(self, prompt: Sequence[int]) -> float:
        """KL(policy ‖ reference), as a mean over the positions of `prompt`. Call it in a phase."""
        policy, reference = (self._logits(network, prompt).float() for network in self.engine.networks)
        return max(ranks.gather(exact_kl(policy, reference).mean().item()))

    def seconds_per_pass(self) -> float:
        """The policy's, on a single token. Call it in a phase."""
        times = []
        for _ in range(2):  # The first may be a warm-up.
            began = time.perf_counter()
            self._logits(self.policy, [0])
            times.append(time.perf_counter() - began)
        return min(times)

    def _by_backend(
        self, requests: Sequence[Request], decoding: Decoding, measure_kl: bool, scored: bool
    ) -> list[Generation]:
        assert self._backend is not None
        found: dict[bool, Iterator[Generation]] = {}
        for is_chat in sorted({request.is_chat for request in requests}):
            limit = self._backend.context_length or self.context_length
            settings = BackendSettings(decoding, tuple(sorted(self.chat_tokenizer.end_tokens(is_chat))), limit)
            some = [request for request in requests if request.is_chat == is_chat]
            check_fits(self._backend, some)
            if self._backend.is_collective:
                self._wait_for_turn(_BACKEND)
            found[is_chat] = iter(sample_with_backend(self._backend, some, settings))
        responses = [next(found[request.is_chat]) for request in requests]
        complete(responses, self.engine.networks, decoding, measure_kl, scored)
        return responses

    @staticmethod
    def _logits(network: Network, tokens: Sequence[int]) -> torch.Tensor:
        with network.evaluating():
            ids = torch.tensor([tokens], device=network.device)
            return network(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].cpu()

    def _has_room_for(self, modules: Sequence[torch.nn.Module]) -> bool:
        """On the device that runs them. Offloaded weights lie on another."""
        size, device = sum(map(sharding.whole_size, dict.fromkeys(modules))), PartialState().device
        return device.type == "cpu" or size < 0.7 * budget.free_memory(device)  # The caches need the rest.

    @contextmanager
    def _lockstep(self) -> Iterator[None]:
        """A pass on sharded weights, or a collective backend, needs every rank: one that has no work runs a blank."""
        for number, network in enumerate(self.engine.networks if self.in_lockstep else ()):
            network.wait_for_turn = functools.partial(self._wait_for_turn, number)
        are_all_out = False
        try:
            yield
        except BackendFailed:
            are_all_out = bool(self._backend and self._backend.is_collective)
            raise
        finally:
            for network in self.engine.networks:
                network.wait_for_turn = None
            if not are_all_out:
                self._wait_for_turn(None)

    def _wait_for_turn(self, wanted: int | None) -> None:
        """Return when all ranks are about to run the network `wanted`; with None, when none has any left to run."""
        while (turn := min({*ranks.gather(wanted)} - {None}, default=None)) != wanted:  # type: ignore[type-var]
            assert turn is not None
            if turn == _BACKEND and self._backend:
                self._backend.sample([], None)
                continue
            network = self.engine.networks[turn]
            with network.evaluating():
                network.forward(input_ids=torch.zeros(1, 1, dtype=torch.long, device=network.device), use_cache=False)
