"""vLLM, through TRL's `VLLMGeneration`, with the policy's weights of the moment."""

import importlib.util
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import trl
from accelerate import PartialState
from packaging.version import Version

from curri_plugins.base import ranks
from curri_plugins.base.checks import Count, PositiveShare, check, check_choice
from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.seeds import derive_seed, digest
from curri_plugins.models.generation.draw import Request
from curri_plugins.models.generation.models import BackendFailed, BackendSettings, Drawn
from curri_plugins.models.network import Network
from curri_plugins.models.randomness import global_generators_seeded
from curri_plugins.models.weights import sharding
from curri_plugins.plugins.protocols import POLICY, GenerationContext, GenerationRequest, Sample

_OPTIONS: dict[str, dict[str, Any]] = {
    "colocate": {
        "gpu_memory_utilization": 0.3,
        "max_model_length": None,
        "tensor_parallel_size": 1,
        "enable_sleep_mode": False,
        "model_impl": "vllm",
    },
    "server": {
        "server_base_url": None,
        "server_host": "0.0.0.0",
        "server_port": 8000,
        "server_timeout": 240.0,
        "group_port": 51216,
    },
}
"""Of each mode, with the defaults of `GRPOConfig`."""
_MAX_SEQUENCES = 256
_MAX_PROMPTS = 1024  # A server refuses a request for more.
_OLDEST_TRL = Version("1.20")  # Its weights go to vLLM without being merged in place, which would round them.
_SET_BY_TRAINING = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")

_engines: dict[str, Any] = {}
"""vLLM does not give its memory back, so all who ask for the same one in a process share it."""


class VLLM:
    """vLLM, colocated or on a server. It gets the policy's weights each time before it samples.

    The options are the `vllm_*` settings of TRL's `GRPOConfig`.
    """

    sources = (POLICY,)

    def __init__(self, vllm_mode: str = "colocate", **options: Any) -> None:
        check_choice("vllm_mode", vllm_mode, tuple(_OPTIONS))
        self.sampling_backend = _Backend(vllm_mode, _checked(vllm_mode, options))
        if importlib.util.find_spec("vllm") is None or Version(trl.__version__).release < _OLDEST_TRL.release:
            raise CurriError(
                f"The generator 'vllm' needs vLLM, and TRL {_OLDEST_TRL} or later. Install this package with its "
                'extra: pip install ".[vllm]"'
            )

    def cache_key(self) -> Any:
        return "vllm"

    def __call__(self, requests: Sequence[GenerationRequest], context: GenerationContext) -> list[Sample]:
        if not self.sampling_backend.is_following:
            raise CurriError("The generator 'vllm' has not been given the weights: only built-in scorers can use it.")
        return context.sample_locally(requests)  # The models hand the policy's rows to the backend.


def _checked(mode: str, given: Mapping[str, Any]) -> dict[str, Any]:
    known = {f"vllm_{name}": owner for owner, names in _OPTIONS.items() for name in names}
    for name in given:
        if name not in known:
            raise CurriError(f"The generator 'vllm' has no option {name!r}. {suggest(name, ['vllm_mode', *known])}")
        if known[name] != mode:
            raise CurriError(f"{name} has no effect with vllm_mode={mode!r}. Remove it, or set {known[name]!r}.")
    for name in given.keys() & {"vllm_max_model_length", "vllm_tensor_parallel_size"}:
        check(name, given[name], Count | None)
    check("vllm_gpu_memory_utilization", given.get("vllm_gpu_memory_utilization", 1), PositiveShare)
    return _OPTIONS[mode] | {name.removeprefix("vllm_"): value for name, value in given.items()}


class _Backend:
    def __init__(self, mode: str, options: dict[str, Any]) -> None:
        self._options: dict[str, Any] = options | {"mode": mode}
        self._ranks_per_model: int = options.get("tensor_parallel_size", 1)
        # After each sleep, the weights are sent again.
        is_alone = options.get("tensor_parallel_size") == 1 and not options["enable_sleep_mode"]
        self.is_collective = not is_alone
        self.context_length: int | None = options.get("max_model_length")
        self._engine: Any = None

    @property
    def is_following(self) -> bool:
        return self._engine is not None

    @contextmanager
    def following(self, policy: Any, tokenizer: Any) -> Iterator[None]:
        key = digest(self._options, _architecture(policy))
        with global_generators_seeded(0):  # vLLM seeds them as it starts.
            engine = _engines[key] = _engines.get(key) or self._start(policy, tokenizer)
        # It may have been started for another model, or before this one was sharded.
        engine.model, engine._dist, self._engine = policy, type(engine._dist)(_accelerator(policy)), engine
        try:
            with _explaining("did not take the policy's weights"):
                engine.sync_weights()
            yield
        finally:
            engine.model = self._engine = None

    def sample(self, requests: Sequence[Request], settings: BackendSettings | None) -> list[Drawn]:
        """TRL takes one length and one set of settings a call, so there is a call for each that any rank has."""
        if self._options.get("enable_sleep_mode"):
            sharding.parameters(self._engine.model)  # Waking, it reads the shards again.
        kinds = [(settings, limit) for limit in _limits(requests, settings.context_length)] if settings else []
        wanted = ranks.gather(set(kinds)) if self.is_collective else [set(kinds)]
        generate = self._on_server if self._options["mode"] == "server" else self._colocated
        drawn: dict[int, Drawn] = {}
        for kind in sorted(set().union(*wanted), key=repr):
            indices = [index for index, own in enumerate(kinds) if own == kind]
            with _explaining("did not sample", BackendFailed):
                drawn |= zip(indices, generate([requests[index] for index in indices], *kind), strict=True)
        return [drawn[index] for index in range(len(requests))]

    def _colocated(self, requests: Sequence[Request], settings: BackendSettings, limit: int) -> list[Drawn]:
        engine = self._engine
        vars(engine).update(_sampling(settings), max_completion_length=limit)
        # One seed in the request would give all of a prompt's samples the same text. Without it, vLLM draws from the
        # global generators, which the ranks that share a model must seed alike.
        seeds, group = [request.seed for request in requests], ranks.index() // self._ranks_per_model
        with global_generators_seeded(derive_seed(ranks.gather(seeds) if self.is_collective else seeds, group)):
            _, ids, log_probs, *_ = engine.generate([list(request.prompt) for request in requests], None, 1)
        return _drawn(ids, log_probs)

    def _on_server(self, requests: Sequence[Request], settings: BackendSettings, limit: int) -> list[Drawn]:
        """Not by TRL's `generate`, in which the other ranks would wait in vain after the first has had an error."""
        shares = ranks.gather([list(request.prompt) for request in requests])
        prompts, options = [prompt for share in shares for prompt in share], _sampling(settings)

        def generate() -> list[Drawn]:
            parts = (prompts[start : start + _MAX_PROMPTS] for start in range(0, len(prompts), _MAX_PROMPTS))
            found = (self._engine.vllm_client.generate(part, max_tokens=limit, logprobs=0, **options) for part in parts)
            return [drawn for each in found for drawn in _drawn(each["completion_ids"], each["logprobs"])]

        start = sum(map(len, shares[: ranks.index()]))
        return ranks.on_main(generate)[start : start + len(requests)]

    def _start(self, policy: Any, tokenizer: Any) -> Any:
        from trl.generation.vllm_generation import VLLMGeneration

        name, options = Network(policy).base.name_or_path, dict(self._options)
        if options["mode"] == "colocate":
            if not name:
                raise CurriError("vLLM loads the model by its name, and it has none. Save it, and load that folder.")
            options |= {"max_num_seqs": _MAX_SEQUENCES, "trust_remote_code": _runs_remote_code(policy)}
        given, policy.name_or_path = policy.name_or_path, name  # An adapter's is its own folder.
        try:
            with _explaining("did not start"):
                return VLLMGeneration(policy, _accelerator(policy), tokenizer, **options, logprobs=0)
        finally:
            policy.name_or_path = given


def _runs_remote_code(policy: Any) -> bool:
    """The user has then loaded it with `trust_remote_code`, which vLLM needs too for the same repository."""
    base = Network(policy).base
    return any(type(each).__module__.startswith("transformers_modules.") for each in (base, base.config))


@contextmanager
def _explaining(what: str, kind: type[CurriError] = CurriError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # TRL's client raises this very class.
        raise kind(f"vLLM {what}: {type(error).__name__}: {error}") from error


def _sampling(settings: BackendSettings) -> dict[str, Any]:
    decoding = settings.decoding
    truncation = {"top_k": decoding.top_k or 0, "top_p": decoding.top_p or 1.0}
    return {
        "temperature": decoding.temperature,
        **truncation,
        "generation_kwargs": {"stop_token_ids": [*settings.end_tokens]},
    }


def _drawn(ids: Sequence[Sequence[int]], log_probs: Sequence[Any]) -> list[Drawn]:
    return [(list(own), [value for value, *_ in values]) for own, values in zip(ids, log_probs, strict=True)]


def _limits(requests: Sequence[Request], context_length: int | None) -> list[int]:
    """The longest for all, except where the context has no room for it."""
    longest, room = max(request.max_new_tokens for request in requests), context_length or math.inf
    return [request.max_new_tokens if len(request.prompt) + longest > room else longest for request in requests]


def _accelerator(policy: Any) -> Any:
    """What TRL asks of one. A second `Accelerator` would reset the trainer's gradient accumulation."""
    names = ("device", "is_main_process", "local_process_index", "num_processes", "process_index", "wait_for_everyone")
    is_fsdp, state = sharding.is_fsdp(policy), SimpleNamespace()
    state.fsdp_plugin = SimpleNamespace(fsdp_version=2) if is_fsdp else None
    state.deepspeed_plugin = SimpleNamespace(zero_stage=3) if sharding.is_sharded(policy) and not is_fsdp else None
    return SimpleNamespace(state=state, **{name: getattr(PartialState(), name) for name in names})


def _architecture(policy: Any) -> Any:
    """The same for models that differ only in their weights."""

    def lasting(settings: Mapping[Any, Any]) -> dict[str, Any]:
        return {
            str(name): lasting(value) if isinstance(value, dict) else value
            for name, value in settings.items()
            if name not in _SET_BY_TRAINING and not str(name).endswith("_token_id")
        }

    return lasting(policy.config.to_dict())
