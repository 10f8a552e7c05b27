"""`PackingCallback` in GRPO and RLOO: sample with our engine where TRL would call `generate`."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from curri_plugins.base import files, ranks
from curri_plugins.models.attention.route import text_config, why_not_routable
from curri_plugins.models.generation import budget
from curri_plugins.models.generation.draw import Decoding, Request
from curri_plugins.models.generation.models import Models
from curri_plugins.models.weights import adapters, sharding
from curri_plugins.training import compat
from curri_plugins.training.compat import Method
from curri_plugins.training.component import Component, RunContext
from curri_plugins.training.features.packing import has_dropout
from curri_plugins.training.features.probe import why_cannot_sample

_GENERATION_METHOD = "_generate_single_turn"
# The settings of `generate` that the engine follows.
_FOLLOWED = {"do_sample", "max_new_tokens", "eos_token_id", "temperature", "top_k", "top_p"}
# The settings that do not change which tokens are sampled. `max_new_tokens` overrules `max_length`.
_IRRELEVANT = {
    *("pad_token_id", "bos_token_id", "max_length", "use_cache", "cache_implementation", "disable_compile"),
    *("transformers_version", "_from_model_config"),
}


class EngineGeneration(Component):
    """Samples the completions with our engine, which reads each prompt once and drops a row when it has ended.

    The trainer's own method still runs, and gets the engine's completions from the model's `generate`. So everything
    before and after the sampling is still TRL's code.
    """

    name = "engine_generation"
    _models: Models | None = None

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        self._obstacle = self._find_obstacle()
        self._has_notified = False
        if self._obstacle is None:
            self._models = run.adapter.models(run.data.chat_tokenizer)
            self._models.engine.is_limited_by_memory = False  # `generate` would hold all rows at once too.

    @classmethod
    def is_used(cls, run: RunContext) -> bool:
        packing = run.config.packing
        if not (packing and packing.generate and run.adapter.samples):
            return False
        other_samplers = ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged", "rollout_func")
        return not any(getattr(run.trainer, name, None) for name in other_samplers)

    def start(self) -> None:
        if self._obstacle:
            self._leave_to_trl(self._obstacle)
        else:
            self.run.cleanup.enter_context(compat.wrapped(self.run.trainer, _GENERATION_METHOD, self._generate))

    def state_dict(self) -> files.Record:
        """Save the engine's limits, which running out of memory lowers, since batches affect rounding."""
        return {"budget": self._models.engine.budget if self._models else None}

    def restore(self, state: files.Record, folder: Path) -> None:
        if self._models and state["budget"]:
            self._models.engine.budget = budget.resumed_budget(state["budget"])

    def _find_obstacle(self) -> str | None:
        run = self.run
        if not compat.runs_trls_code(run.trainer, _GENERATION_METHOD):
            return f"the {_GENERATION_METHOD} of {type(run.trainer).__name__}"
        if reason := why_cannot_sample(run):
            return reason
        if why_not_routable(run.model.get_base_model() if adapters.is_peft(run.model) else run.model, decodes=True):
            return "the model's architecture"
        if has_dropout(run.trainer, run.model):
            return "dropout, which TRL leaves on while it samples"
        window = getattr(text_config(run.model), "sliding_window", None)
        if window and window < (run.args.max_completion_length or 0):  # `generate` would keep a smaller cache.
            return "a sliding window that is shorter than max_completion_length"
        if not sharding.is_sharded(run.model):
            return None
        if run.model.device.type != run.args.device.type:
            return "offloaded weights"
        # With tools, each process samples as often as its own tool calls need.
        return "tools with sharded weights" if self._has_tools else None

    @property
    def _has_tools(self) -> bool:
        return bool(getattr(self.run.trainer, "tools", None) or compat.environments(self.run.trainer))

    def _generate(
        self, stock: Method, prompt_ids: Sequence[Sequence[int]], images: Any, fields: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wrap the trainer's method. The settings are read each time, since a callback may change them."""
        settings = _sampling_settings(self.run.trainer.generation_config, self.run.model.generation_config)
        obstacle = "images" if images or fields else _find_unsupported(settings)
        if obstacle:
            self._leave_to_trl(obstacle)
            return stock(prompt_ids, images, fields, *args, **kwargs)
        generate = functools.partial(_append_completions, self._sample(prompt_ids, settings), settings["pad_token_id"])
        with compat.wrapped(self.run.model, "generate", generate):
            return stock(prompt_ids, images, fields, *args, **kwargs)

    def _sample(self, prompts: Sequence[Sequence[int]], settings: Mapping[str, Any]) -> list[list[int]]:
        models = self._models
        assert models is not None
        end_tokens = set(torch.tensor(settings.get("eos_token_id", [])).flatten().tolist())
        models.engine.end_tokens = lambda is_chat: end_tokens
        # The seeds come from PyTorch's generator, which the trainer seeds for each process and saves in checkpoints.
        seeds = torch.randint(2**62, (len(prompts),), device="cpu").tolist()
        requests = [
            Request(tuple(prompt), seed, settings["max_new_tokens"])
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        sample = models.engine.sample if self._has_tools else models.respond_to_own
        return [response.token_ids for response in sample(requests, _as_decoding(settings))]

    def _leave_to_trl(self, obstacle: str) -> None:
        if not self._has_notified:
            self._has_notified = True
            ranks.notify(f"PackingCallback leaves generation to TRL, because of {obstacle}.")


def _sampling_settings(given: GenerationConfig, of_model: GenerationConfig) -> dict[str, Any]:
    """Return the settings that `generate` would use: the `given` ones, then the model's, then its own defaults."""
    settings = GenerationConfig._get_default_generation_params()
    for config in (of_model, given):
        settings |= {name: value for name, value in config.to_dict().items() if value is not None}
    return {name: value for name, value in settings.items() if value is not None}


def _as_decoding(settings: Mapping[str, Any]) -> Decoding:
    return Decoding(
        settings["temperature"], settings["top_k"] or None, settings["top_p"] if settings["top_p"] < 1 else None
    )


def _find_unsupported(settings: Mapping[str, Any]) -> str | None:
    """Name a setting that the engine lacks, or return None."""
    if not settings["do_sample"]:
        return "do_sample=False"
    if "max_new_tokens" not in settings:
        return "max_completion_length=None"
    defaults = GenerationConfig._get_default_generation_params()
    for name in sorted(settings.keys() - _FOLLOWED - _IRRELEVANT):
        if (settings[name] or None) != (defaults.get(name) or None):
            return f"{name}={settings[name]!r}"
    return None


def _append_completions(
    completions: Sequence[Sequence[int]], pad_token: int, stock: Method, input_ids: Tensor, **_: Any
) -> Tensor:
    """Stand in for `generate`, which returns the prompts and their completions, padded on the right."""
    padded = pad_sequence([torch.tensor(ids) for ids in completions], batch_first=True, padding_value=pad_token)
    return torch.cat([input_ids, padded.to(input_ids.device)], 1)
