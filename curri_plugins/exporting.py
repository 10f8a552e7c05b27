"""A run's model as one that transformers loads alone."""

import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from curri_plugins.errors import CurriError, warn
from curri_plugins.evaluation import origins
from curri_plugins.generation.codec import Codec
from curri_plugins.generation.draw import exact_kl
from curri_plugins.generation.loading import base_of_adapter, load_model, load_tokenizer
from curri_plugins.report.card import write_card
from curri_plugins.report.runs import RunFiles, has_run, read_run
from curri_plugins.report.verdict import judge_run
from curri_plugins.weights import adapters

_DTYPES = ("float32", "bfloat16", "float16")
_PROBE_TOKENS = 64
_ROUNDING = 1e-4  # Nats per token, in float32.
_MOST_LOST = 0.1
"""Of an adapter's effect."""


def export(source: Path, output: Path, dtype: str | None = None) -> dict[str, Any]:
    """`source` is a run's `output_dir`, or one of its checkpoints."""
    if not any((source / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise CurriError(f"No model is saved in {source}. Name a run's output_dir, or one of its checkpoints.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CurriError(f"{output} is there already. Name a new or empty folder.")
    folder = origins.run_folder(source).parent
    run = read_run(folder, output.resolve().name) if has_run(folder) else RunFiles.empty(output.resolve().name)
    run = run.until(origins.checkpoint_step(source))
    trained_in = run.settings.get("dtype")
    dtype = dtype or (trained_in if trained_in in _DTYPES else "float32")
    if (verdict := judge_run(run)).level == "bad":
        warn(f"{verdict.title}. {verdict.text}")

    scratch = output.resolve().with_name(f".{output.resolve().name}.{uuid.uuid4().hex}.tmp")
    try:
        error = _write_model(source, scratch, run, getattr(torch, dtype))
        write_card(run, base_of_adapter(source) or run.settings.get("model"), scratch / "README.md")
        scratch.replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return {"output": str(output), "dtype": dtype, "merged": bool(base_of_adapter(source)), "kl_to_trained": error}


def _write_model(source: Path, output: Path, run: RunFiles, dtype: torch.dtype) -> float:
    """Returns the KL from the trained model to what loads from `output`."""
    base = base_of_adapter(source)
    revision = run.settings.get("revision") if base and base == run.settings.get("model") else None
    model, tokenizer = (
        load_model("model", AutoModelForCausalLM, source, torch.float32, revision),
        load_tokenizer("model", source),
    )
    if getattr(model, "is_quantized", False):
        raise CurriError(f"{base or source} is stored quantised, and merging into it would lose what was learnt.")
    probe = _probe(run, Codec(tokenizer, model), model)
    expected, effect = _logits(model, probe), None
    if adapters.is_peft(model):
        with model.disable_adapter():
            effect = exact_kl(expected, _logits(model, probe)).mean().item()
        model = _merge(model)
    if (source / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source)
    model.config.use_cache = model.generation_config.use_cache = True  # The trainer turns it off.
    model.to(dtype).save_pretrained(output)
    tokenizer.save_pretrained(output)
    del model
    error = exact_kl(expected, _logits(load_model("export", AutoModelForCausalLM, output, torch.float32), probe))
    _check_error(error.mean().item(), effect, dtype)
    return error.mean().item()


def _merge(adapted: Any) -> Any:
    """An adapter on the head or the embeddings makes the two differ, so they are tied again only if they do not."""
    if adapted.active_peft_config.is_prompt_learning:
        raise CurriError("A prompt-learning adapter cannot be merged into a model's weights. Keep it as an adapter.")
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    head = adapted.get_output_embeddings()
    head = head.get_base_layer() if hasattr(head, "get_base_layer") else getattr(head, "original_module", head)
    if was_tied:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        adapted.config.tie_word_embeddings = False  # Or PEFT warns that the merge has untied them.
    model = adapted.merge_and_unload(safe_merge=True)
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied:
        is_tied = torch.equal(head.weight, embeddings.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        head.weight = embeddings.weight if is_tied else head.weight
    return model


def _probe(run: RunFiles, codec: Codec, model: Any) -> list[int]:
    """Text of the run's own kind, where it has kept some."""
    if run.health and "prompts" in (first := run.health[0]):
        tokens = codec.encode(first["prompts"][0]) + codec.tokenizer(first["samples"][0]).input_ids
    else:
        tokens = list(range(3, min(35, len(model.get_input_embeddings().weight))))
    return tokens[-_PROBE_TOKENS:]


@torch.no_grad()
def _logits(model: Any, tokens: list[int]) -> torch.Tensor:
    return model.eval()(input_ids=torch.tensor([tokens])).logits[0, -len(tokens) :].float()


def _check_error(error: float, effect: float | None, dtype: torch.dtype) -> None:
    if dtype == torch.float32 and not error < _ROUNDING:
        raise CurriError(
            f"The merged model differs from the trained one, by {error:.2g} nats per token. Keep the adapter."
        )
    if dtype != torch.float32 and effect and not error < _MOST_LOST * effect:
        warn(
            f"Rounding to {str(dtype).removeprefix('torch.')} moves the model by {error:.2g} nats per token, and the "
            f"adapter moves it by only {effect:.2g}. --dtype float32 keeps all that was learnt."
        )
