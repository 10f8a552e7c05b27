"""Exports a run's model as one that transformers loads alone, with its model card."""

import functools
import math
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoModelForCausalLM, GenerationConfig

from curri_plugins.base import files, identity
from curri_plugins.base.checks import Moderate, checked
from curri_plugins.base.errors import CurriError, notify, warn
from curri_plugins.evaluation import origins
from curri_plugins.evaluation.report.figures import evaluation_rows
from curri_plugins.evaluation.report.runs import RunFiles, facts_of, has_run, read_run
from curri_plugins.evaluation.report.verdict import judge_run, warnings_of
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import base_of_adapter, load_model, load_tokenizer
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, fingerprint

_DTYPES = ("float32", "bfloat16", "float16")
_ROUNDING = 1e-4  # Nats per token, in float32.
_OTHER_KERNELS = 10
"""The machine that trained a model in 16 bits may round so many times worse than this one, as a KL."""
_MAX_LOST = 0.01
"""Of an adapter's effect, as a KL. That grows as a square, so it is a tenth of the update."""


@checked
def export(source: Path, output: Path, dtype: str | None = None, strength: Moderate = 1.0) -> dict[str, Any]:
    """`source` is a run's `output_dir`, or one of its checkpoints."""
    if not any((source / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise CurriError(f"No model is saved in {source}. Name a run's output_dir, or one of its checkpoints.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CurriError(f"{output} is there already. Name a new or empty folder.")
    target = output.resolve()
    run = read_run(source, target.name) if has_run(source) else RunFiles.empty(target.name)
    run = run.until(identity.checkpoint_step(source))
    if (verdict := judge_run(run)).level == "bad":
        warn(f"{verdict.title}{'' if strength == 1 else ', at full strength'}. {verdict.text}")
    with _filling(target) as scratch:
        dtype, error = _write_model(source, scratch, run, dtype, strength)
        write_card(run, base_of_adapter(source) or run.settings.get("model"), strength, scratch / "README.md")
    return {"output": str(output), "dtype": dtype, "merged": bool(base_of_adapter(source)), "kl_to_trained": error}


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files become those of `target` if, and only if, the block succeeds."""
    exists = target.exists()  # It may then be a mount point, which cannot be replaced.
    scratch = (target if exists else target.parent) / f".{target.name}.{uuid.uuid4().hex}.tmp"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if exists:  # Nothing loads without the configuration, so that comes last.
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)
        else:
            scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_model(source: Path, output: Path, run: RunFiles, asked: str | None, strength: float) -> tuple[str, float]:
    """Returns the precision, and the KL from the trained model to what loads from `output`."""
    base = base_of_adapter(source)
    revision = run.settings.get("revision") if base and base == run.settings.get("model") else None
    load = functools.partial(load_model, "model", AutoModelForCausalLM, source, base_revision=revision)
    model = load(torch.float32)
    tokenizer = load_tokenizer("model", source)
    adapters.check_can_merge(model)
    recorded = (identity.model_record(source) or {}).get("outputs")
    if recorded:
        _check_is_trained_model(recorded, model, load, tokenizer)
    probe = fingerprint.probe_tokens(ChatTokenizer(tokenizer).tokenizer, Network(model).vocabulary_size)
    expected, effect = fingerprint.log_probs(model, probe), 0.0
    if adapters.is_peft(model):
        with model.disable_adapter():
            effect = _kl(expected, fingerprint.log_probs(model, probe))
        model = adapters.merged(model)
    if strength != 1:
        _check_is_same(expected, fingerprint.log_probs(model, probe))
        start = _load_start(source)
        adapters.scale_update(model, start, strength)
        expected, recorded = fingerprint.log_probs(model, probe), None
        shared = slice(min(Network(each).vocabulary_size for each in (model, start)))
        known = [token for token in probe if token < shared.stop]
        effect = _kl(*(fingerprint.log_probs(each, known)[..., shared] for each in (model, start)))
        del start
    trained_in = run.settings.get("dtype")
    dtype = asked or (trained_in if trained_in in _DTYPES else "float32")
    if effect and dtype != "float32":
        with _rounded(model, getattr(torch, dtype)):
            lost = _kl(expected, fingerprint.log_probs(model, probe))
        dtype = dtype if lost < _MAX_LOST * effect else _too_coarse(dtype, asked, lost, effect)
    if (source / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source)
    model.config.use_cache = model.generation_config.use_cache = True  # The trainer turns it off.
    model.to(getattr(torch, dtype)).save_pretrained(output)
    tokenizer.save_pretrained(output)
    del model
    exported = load_model("export", AutoModelForCausalLM, output, torch.float32)
    found = fingerprint.log_probs(exported, probe)
    if dtype == "float32":
        _check_is_same(expected, found)
    return dtype, max(_kl(expected, found), fingerprint.kl_from_recorded(recorded, exported) if recorded else 0)


def _load_start(source: Path) -> Any:
    if (name := origins.starting_model(source)) is None:
        raise CurriError(f"{source} does not say which model it was trained from. Remove --strength.")
    adapters.check_can_merge(start := load_model("starting model", AutoModelForCausalLM, name, torch.float32))
    return adapters.merged(start)


def _check_is_same(trained: torch.Tensor, merged: torch.Tensor) -> None:
    if not (error := _kl(trained, merged)) < _ROUNDING:
        raise CurriError(
            f"The merged model differs from the trained one, by {error:.2g} nats per token. Keep the adapter."
        )


def _check_is_trained_model(recorded: files.Record, model: Any, load: Callable[[Any], Any], tokenizer: Any) -> None:
    """A quantised model is merged into its unquantised weights, so there the two must differ."""
    error, rounding = fingerprint.kl_from_recorded(recorded, model), _ROUNDING
    if recorded["is_quantized"] or error < rounding:
        return
    if recorded["dtype"] != "float32" and (
        own := fingerprint.record_outputs(load(getattr(torch, recorded["dtype"])), tokenizer)
    ):
        rounding += _OTHER_KERNELS * fingerprint.kl_from_recorded(own, model)
    if not error < rounding:
        raise CurriError(
            f"What loads differs by {error:.2g} nats per token from the outputs that the run recorded, so the weights "
            f"of {model.name_or_path} are not those that it had. Restore them."
        )


def _too_coarse(dtype: str, asked: str | None, lost: float, effect: float) -> str:
    """Returns the precision to write."""
    why = f"Rounding to {dtype} moves the model by {lost:.2g} nats per token, and training by only {effect:.2g}."
    if asked:
        warn(f"{why} --dtype float32 keeps all that was learnt.")
    else:
        notify(f"{why} So it is written in float32.")
    return asked or "float32"


@contextmanager
def _rounded(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Each layer's weights are rounded only while it runs, so no second model is held."""
    exact: dict[Any, torch.Tensor] = {}

    def round_weights(module: Any, _: Any) -> None:
        for parameter in module.parameters(recurse=False):
            exact[parameter], parameter.data = parameter.data, parameter.data.to(dtype).float()

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = exact.pop(parameter)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(round_weights))
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def _kl(expected: torch.Tensor, found: torch.Tensor) -> float:
    """Between log-probabilities, per token. In float64, since the effect of a short run is near float32's rounding."""
    expected, found = expected.double().log_softmax(-1), found.double().log_softmax(-1)
    return (expected.exp() * (expected - found)).where(expected > -math.inf, 0).sum(-1).mean().item()


_PAPERS = {
    "2D-Curri-DPO: Two-Dimensional Curriculum Learning for Direct Preference Optimization (arXiv 2504.07856)": (
        "curriculum",
        "reference",
    ),
    "The Crucial Role of Samplers in Online Direct Preference Optimization (arXiv 2409.19605)": (
        "online sampling",
        "offline sampling",
    ),
}


def write_card(run: RunFiles, base: str | None, strength: float, path: Path) -> None:
    facts, verdict = facts_of(run), judge_run(run)
    method = run.settings.get("trainer", "").removesuffix("Trainer").lower()
    tags = [*filter(None, (method, "trl", "curri-plugins"))]
    metadata: dict[str, object] = {"library_name": "transformers", "tags": tags}
    if _is_on_the_hub(base):
        metadata["base_model"] = base
    if _is_on_the_hub(dataset := run.settings.get("dataset")):
        metadata["datasets"] = [dataset]
    # A folder's path says nothing to a reader elsewhere, and may name its owner.
    facts |= {name: Path(facts[name]).name for name in ("model", "dataset") if Path(facts.get(name, "")).is_absolute()}
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_text(run.name)}", ""]
    lines += ["Trained with TRL and curri-plugins. It loads with transformers alone.", ""]
    if strength != 1:
        lines += [
            f"These weights are {strength:g} of the way from the starting model to the trained one. What "
            "follows is of the trained one, unless it names a strength.",
            "",
        ]
    lines += [f"**{verdict.title}.** {_text(verdict.text)}", ""]
    lines += [f"- At step {event['step']:,}: {_text(event['message'])}\n" for event in warnings_of(run)]
    lines += ["## Methods and data", "", *_table(list(facts.items())), "## Held-out figures", ""]
    rows = evaluation_rows(found) if (found := run.latest_evaluation) else []
    rows += [(name, Path(found[name]).name) for name in ("data", "baseline") if found.get(name)]
    rows += [("judge", found["judge"].get("model") or found["judge"]["name"])] if found.get("judge") else []
    for metric, title in (("rewards/accuracies", "accuracy"), ("loss", "loss")):
        if value := run.validation(metric, ".3f"):
            rows.append((f"{title} on the trainer's evaluation set", value))
    lines += _table(rows) if rows else ["None were measured.", ""]
    used = {name for name, text in facts.items() if not text.startswith("fixed")}
    used -= {"curriculum"} if (run.settings.get("curriculum") or {}).get("selector") else set()
    if papers := [title for title, methods in _PAPERS.items() if used.intersection(methods)]:
        lines += ["## Papers", "", *(f"- {title}" for title in papers), ""]
    path.write_text("\n".join(lines), encoding="utf-8")


def _is_on_the_hub(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _table(rows: list[tuple[str, str]]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {_text(title)} | {_text(text)} |" for title, text in rows), ""]


def _text(value: object) -> str:
    """Users' text stays text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))
