"""The generator `vllm`, which samples from the policy's current weights through TRL's `VLLMGeneration`."""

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

# The options of each `vllm_mode`, with the defaults of `GRPOConfig`.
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
# The `max_num_seqs` of a colocated engine.
_MAX_SEQUENCES = 256
# The number of prompts in one request. The server rejects more.
_MAX_PROMPTS = 1024
# From this version on, TRL sends the weights to vLLM without merging adapters in place, which would round them.
_OLDEST_TRL = Version("1.20")
# Keys of a model's config that training may change, and that do not describe its architecture.
_SET_BY_TRAINING = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache")

# The running engines, by their options and architecture. vLLM never frees its memory, so a process shares them.
_engines: dict[str, Any] = {}


class VLLM:
    """The generator `vllm`, colocated or on a server. It receives the policy's weights before each sampling phase.

    Args:
        vllm_mode: `"colocate"` runs vLLM in the training processes, and `"server"` connects to a vLLM server.
        **options: The `vllm_*` settings of TRL's `GRPOConfig` for that mode.

    Example:
        ```python
        generator = {"name": "vllm", "vllm_gpu_memory_utilization": 0.4}
        OnlineSamplingCallback(judge=my_reward_function, sampler="on_policy", generator=generator)
        ```
    """

    sources = (POLICY,)

    def __init__(self, vllm_mode: str = "colocate", **options: Any) -> None:
        check_choice("vllm_mode", vllm_mode, tuple(_OPTIONS))
        self.sampling_backend = _Backend(vllm_mode, _validate_options(vllm_mode, options))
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
        return context.sample_locally(requests)  # `Models` passes requests for the policy on to the backend.


class _Backend:
    """The sampling backend that sends the policy's weights and the requests to vLLM."""

    def __init__(self, mode: str, options: dict[str, Any]) -> None:
        self._options: dict[str, Any] = options | {"mode": mode}
        self._ranks_per_model: int = options.get("tensor_parallel_size", 1)
        # In sleep mode the weights are sent again after each sleep, which involves all processes.
        is_independent = options.get("tensor_parallel_size") == 1 and not options["enable_sleep_mode"]
        self.is_collective = not is_independent
        self.context_length: int | None = options.get("max_model_length")
        self._engine: Any = None

    @property
    def is_following(self) -> bool:
        return self._engine is not None

    @contextmanager
    def following(self, policy: Any, tokenizer: Any) -> Iterator[None]:
        """Start vLLM if needed and send it the policy's weights, for sampling within this context."""
        key = digest(self._options, _architecture(policy))
        with global_generators_seeded(0):  # vLLM reseeds the global generators when it starts.
            engine = _engines[key] = _engines.get(key) or self._start(policy, tokenizer)
        # The engine may have been started for another model, or before this one was sharded.
        engine._dist = type(engine._dist)(_fake_accelerator(policy))
        engine.model = policy
        self._engine = engine
        try:
            with _reraising("did not take the policy's weights"):
                engine.sync_weights()
            yield
        finally:
            engine.model = self._engine = None

    def sample(self, requests: Sequence[Request], settings: BackendSettings | None) -> list[Drawn]:
        """Sample a completion for each request.

        TRL takes one length limit and one set of settings in a call, so there is a call for each combination that any
        process needs.
        """
        if self._options.get("enable_sleep_mode"):
            sharding.parameters(self._engine.model)  # vLLM reads the shards again when it wakes up.
        call_settings = (
            [(settings, limit) for limit in _length_limits(requests, settings.context_length)] if settings else []
        )
        wanted = ranks.gather(set(call_settings)) if self.is_collective else [set(call_settings)]
        generate = self._on_server if self._options["mode"] == "server" else self._colocated
        drawn: dict[int, Drawn] = {}
        for kind in sorted(set().union(*wanted), key=repr):
            indices = [index for index, own in enumerate(call_settings) if own == kind]
            with _reraising("did not sample", BackendFailed):
                drawn |= zip(indices, generate([requests[index] for index in indices], *kind), strict=True)
        return [drawn[index] for index in range(len(requests))]

    def _colocated(self, requests: Sequence[Request], settings: BackendSettings, limit: int) -> list[Drawn]:
        engine = self._engine
        vars(engine).update(_sampling_options(settings), max_completion_length=limit)
        # A seed in the request would give all of a prompt's samples the same text. Without one, vLLM uses the global
        # generators, so the processes that share a model must seed those identically.
        seeds = [request.seed for request in requests]
        group = ranks.index() // self._ranks_per_model
        with global_generators_seeded(derive_seed(ranks.gather(seeds) if self.is_collective else seeds, group)):
            _, ids, log_probs, *_ = engine.generate([list(request.prompt) for request in requests], None, 1)
        return _as_drawn(ids, log_probs)

    def _on_server(self, requests: Sequence[Request], settings: BackendSettings, limit: int) -> list[Drawn]:
        """Sample through the client. In TRL's `generate`, an error on the main process leaves the others waiting."""
        shares = ranks.gather([list(request.prompt) for request in requests])
        prompts = [prompt for share in shares for prompt in share]
        options = _sampling_options(settings)

        def generate() -> list[Drawn]:
            parts = (prompts[start : start + _MAX_PROMPTS] for start in range(0, len(prompts), _MAX_PROMPTS))
            found = (self._engine.vllm_client.generate(part, max_tokens=limit, logprobs=0, **options) for part in parts)
            return [drawn for each in found for drawn in _as_drawn(each["completion_ids"], each["logprobs"])]

        start = sum(map(len, shares[: ranks.index()]))
        return ranks.on_main(generate)[start : start + len(requests)]

    def _start(self, policy: Any, tokenizer: Any) -> Any:
        from trl.generation.vllm_generation import VLLMGeneration

        name = Network(policy).base.name_or_path
        options = dict(self._options)
        if options["mode"] == "colocate":
            if not name:
                raise CurriError("vLLM loads the model by its name, and it has none. Save it, and load that folder.")
            options |= {"max_num_seqs": _MAX_SEQUENCES, "trust_remote_code": _runs_remote_code(policy)}
        # A PEFT model's name is the adapter's folder, but vLLM must load the base model.
        original_name = policy.name_or_path
        policy.name_or_path = name
        try:
            with _reraising("did not start"):
                return VLLMGeneration(policy, _fake_accelerator(policy), tokenizer, **options, logprobs=0)
        finally:
            policy.name_or_path = original_name


def _validate_options(mode: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the user's options, and return all the options of `mode` without their `vllm_` prefix."""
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


def _runs_remote_code(policy: Any) -> bool:
    """Return whether the user loaded the model with `trust_remote_code`, which vLLM then needs too."""
    base = Network(policy).base
    return any(type(each).__module__.startswith("transformers_modules.") for each in (base, base.config))


@contextmanager
def _reraising(what: str, kind: type[CurriError] = CurriError) -> Iterator[None]:
    """Turn any exception into an error of type `kind` that says what vLLM failed to do."""
    try:
        yield
    except Exception as error:  # TRL's client raises a plain `Exception`.
        raise kind(f"vLLM {what}: {type(error).__name__}: {error}") from error


def _sampling_options(settings: BackendSettings) -> dict[str, Any]:
    decoding = settings.decoding
    truncation = {"top_k": decoding.top_k or 0, "top_p": decoding.top_p or 1.0}
    return {
        "temperature": decoding.temperature,
        **truncation,
        "generation_kwargs": {"stop_token_ids": [*settings.end_tokens]},
    }


def _as_drawn(ids: Sequence[Sequence[int]], log_probs: Sequence[Any]) -> list[Drawn]:
    return [(list(own), [value for value, *_ in values]) for own, values in zip(ids, log_probs, strict=True)]


def _length_limits(requests: Sequence[Request], context_length: int | None) -> list[int]:
    """Return each request's length limit: the longest in the batch, or its own if that would exceed the context."""
    longest = max(request.max_new_tokens for request in requests)
    room = context_length or math.inf
    return [request.max_new_tokens if len(request.prompt) + longest > room else longest for request in requests]


def _fake_accelerator(policy: Any) -> Any:
    """Return the parts of an `Accelerator` that TRL uses.

    Creating a second real one would reset the trainer's gradient accumulation.
    """
    names = ("device", "is_main_process", "local_process_index", "num_processes", "process_index", "wait_for_everyone")
    is_fsdp = sharding.is_fsdp(policy)
    state = SimpleNamespace()
    state.fsdp_plugin = SimpleNamespace(fsdp_version=2) if is_fsdp else None
    state.deepspeed_plugin = SimpleNamespace(zero_stage=3) if sharding.is_sharded(policy) and not is_fsdp else None
    return SimpleNamespace(state=state, **{name: getattr(PartialState(), name) for name in names})


def _architecture(policy: Any) -> Any:
    """Return a description of the model that is equal for models that differ only in their weights."""

    def stable_settings(settings: Mapping[Any, Any]) -> dict[str, Any]:
        return {
            str(name): stable_settings(value) if isinstance(value, dict) else value
            for name, value in settings.items()
            if name not in _SET_BY_TRAINING and not str(name).endswith("_token_id")
        }

    return stable_settings(policy.config.to_dict())
