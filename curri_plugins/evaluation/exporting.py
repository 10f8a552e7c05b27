"""Exports a run's model so that it loads with transformers alone, and writes its model card."""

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
from curri_plugins.evaluation.report.figures import describe_reward_change, evaluation_rows
from curri_plugins.evaluation.report.runs import RunFiles, facts_of, has_run, read_run
from curri_plugins.evaluation.report.verdict import judge_run, warnings_of
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.loading import base_of_adapter, load_model, load_tokenizer
from curri_plugins.models.network import Network
from curri_plugins.models.weights import adapters, fingerprint

_DTYPES = ("float32", "bfloat16", "float16")

# A KL below this, in nats per token, counts as rounding error in float32.
_KL_TOLERANCE = 1e-4

# The machine that trained a model in 16 bits may have this many times the rounding error of this one, as a KL.
_OTHER_MACHINE_FACTOR = 10

# The largest share of the update's KL that rounding to 16 bits may lose. KL grows with the square of a change in the
# weights, so this is a tenth of the update.
_MAX_LOST_SHARE = 0.01

# The papers that a model card cites, each with the keys of `facts_of` that show that the run used its methods.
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


@checked
def export(source: Path, output: Path, dtype: str | None = None, strength: Moderate = 1.0) -> dict[str, Any]:
    """Write the model in `source` to `output`, with any adapter merged, and check that the result loads.

    `source` is a run's `output_dir` or one of its checkpoints. `strength` scales the update from the initial model.
    """
    if not any((source / name).is_file() for name in ("config.json", "adapter_config.json")):
        raise CurriError(f"No model is saved in {source}. Name a run's output_dir, or one of its checkpoints.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CurriError(f"{output} already exists. Name a new or empty folder.")
    target = output.resolve()
    run = read_run(source, target.name) if has_run(source) else RunFiles.empty(target.name)
    run = run.until(identity.checkpoint_step(source))
    verdict = judge_run(run)
    if verdict.level == "bad":
        warn(f"{verdict.title}{'' if strength == 1 else ', at full strength'}. {verdict.text}")
    with _atomic_folder(target) as scratch:
        dtype, kl_to_trained = _write_model(source, scratch, run, dtype, strength)
        write_card(run, base_of_adapter(source) or run.settings.get("model"), strength, scratch / "README.md")
    return {
        "output": str(output),
        "dtype": dtype,
        "merged": bool(base_of_adapter(source)),
        "kl_to_trained": kl_to_trained,
    }


def write_card(run: RunFiles, base: str | None, strength: float, path: Path) -> None:
    """Write the model card: the verdict, the methods and data, the held-out results and the papers to cite."""
    facts = facts_of(run)
    verdict = judge_run(run)
    method = run.settings.get("trainer", "").removesuffix("Trainer").lower()
    tags = [*filter(None, (method, "trl", "curri-plugins"))]
    metadata: dict[str, object] = {"library_name": "transformers", "tags": tags}
    if _is_on_the_hub(base):
        metadata["base_model"] = base
    dataset = run.settings.get("dataset")
    if _is_on_the_hub(dataset):
        metadata["datasets"] = [dataset]
    # A local path means nothing to a reader of the card, and may contain the user's name.
    facts |= {name: Path(facts[name]).name for name in ("model", "dataset") if Path(facts.get(name, "")).is_absolute()}
    lines = ["---", yaml.safe_dump(metadata).strip(), "---", "", f"# {_escape(run.name)}", ""]
    lines += ["Trained with TRL and curri-plugins. It loads with transformers alone.", ""]
    if strength != 1:
        lines += [
            (
                f"These weights are interpolated {strength:g} of the way from the initial model to the trained one. "
                "The results below are those of the trained model, unless they name a strength."
            ),
            "",
        ]
    lines += [f"**{verdict.title}.** {_escape(verdict.text)}", ""]
    lines += [f"- At step {event['step']:,}: {_escape(event['message'])}\n" for event in warnings_of(run)]
    lines += ["## Methods and data", "", *_markdown_table(list(facts.items())), "## Held-out figures", ""]
    evaluation = run.latest_evaluation
    rows = evaluation_rows(evaluation) if evaluation else []
    rows += [(name, Path(evaluation[name]).name) for name in ("data", "baseline") if evaluation.get(name)]
    if judge := evaluation.get("judge"):
        rows.append(("judge", judge.get("model") or judge["name"]))
    if run.reward_change:
        rows.append(("held-out reward", describe_reward_change(run.reward_change)))
    for metric, title in (("rewards/accuracies", "accuracy"), ("loss", "loss")):
        if value := run.validation(metric, ".3f"):
            rows.append((f"{title} on the trainer's evaluation set", value))
    lines += _markdown_table(rows) if rows else ["None were measured.", ""]
    used = {name for name, text in facts.items() if not text.startswith("fixed")}
    if (run.settings.get("curriculum") or {}).get("selector"):
        used.discard("curriculum")
    if papers := [title for title, methods in _PAPERS.items() if used.intersection(methods)]:
        lines += ["## Papers", "", *(f"- {title}" for title in papers), ""]
    path.write_text("\n".join(lines), encoding="utf-8")


@contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files are moved to `target` if, and only if, the block succeeds."""
    exists = target.exists()  # An existing folder may be a mount point, which cannot be replaced.
    scratch = (target if exists else target.parent) / f".{target.name}.{uuid.uuid4().hex}.tmp"
    try:
        scratch.mkdir(parents=True)
        yield scratch
        if exists:  # Move config.json last, since nothing loads without it.
            for path in sorted(scratch.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(target / path.name)
        else:
            scratch.replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _write_model(
    source: Path, output: Path, run: RunFiles, requested_dtype: str | None, strength: float
) -> tuple[str, float]:
    """Save the merged model. Return its dtype, and the KL from the trained model to the saved one."""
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
    expected = fingerprint.log_probs(model, probe)
    update_kl = 0.0
    if adapters.is_peft(model):
        with model.disable_adapter():
            update_kl = _kl(expected, fingerprint.log_probs(model, probe))
        model = adapters.merge_adapter(model)
    if strength != 1:
        _check_is_same(expected, fingerprint.log_probs(model, probe))
        initial_model = _load_initial_model(source)
        adapters.scale_update(model, initial_model, strength)
        expected = fingerprint.log_probs(model, probe)
        recorded = None  # The run recorded its outputs at full strength.
        shared_size = min(Network(each).vocabulary_size for each in (model, initial_model))
        shared_probe = [token for token in probe if token < shared_size]
        update_kl = _kl(
            *(fingerprint.log_probs(each, shared_probe)[..., :shared_size] for each in (model, initial_model))
        )
        del initial_model
    trained_in = run.settings.get("dtype")
    dtype = requested_dtype or (trained_in if trained_in in _DTYPES else "float32")
    if update_kl and dtype != "float32":
        with _rounded(model, getattr(torch, dtype)):
            rounding_kl = _kl(expected, fingerprint.log_probs(model, probe))
        if not rounding_kl < _MAX_LOST_SHARE * update_kl:
            dtype = _dtype_after_rounding_loss(dtype, requested_dtype, rounding_kl, update_kl)
    if (source / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(source)
    model.config.use_cache = model.generation_config.use_cache = True  # The trainer turns it off.
    model.to(getattr(torch, dtype)).save_pretrained(output)
    tokenizer.save_pretrained(output)
    del model
    exported = load_model("export", AutoModelForCausalLM, output, torch.float32)
    actual = fingerprint.log_probs(exported, probe)
    if dtype == "float32":
        _check_is_same(expected, actual)
    kl_to_expected = _kl(expected, actual)
    kl_to_recorded = fingerprint.kl_from_recorded(recorded, exported) if recorded else 0
    return dtype, max(kl_to_expected, kl_to_recorded)


def _load_initial_model(source: Path) -> Any:
    name = origins.starting_model(source)
    if name is None:
        raise CurriError(f"{source} does not say which model it was trained from. Remove --strength.")
    start = load_model("initial model", AutoModelForCausalLM, name, torch.float32)
    adapters.check_can_merge(start)
    return adapters.merge_adapter(start)


def _check_is_same(trained: torch.Tensor, merged: torch.Tensor) -> None:
    error = _kl(trained, merged)
    if not error < _KL_TOLERANCE:
        raise CurriError(
            f"The merged model differs from the trained one, by {error:.2g} nats per token. Keep the adapter."
        )


def _check_is_trained_model(recorded: files.Record, model: Any, load: Callable[[Any], Any], tokenizer: Any) -> None:
    """Raise an error if `model` does not reproduce the outputs that the run recorded.

    A quantized run is not checked: its adapter is merged into the unquantized weights, so the outputs must differ.
    """
    error = fingerprint.kl_from_recorded(recorded, model)
    tolerance = _KL_TOLERANCE
    if recorded["is_quantized"] or error < tolerance:
        return
    if recorded["dtype"] != "float32":
        local_outputs = fingerprint.record_outputs(load(getattr(torch, recorded["dtype"])), tokenizer)
        if local_outputs:
            tolerance += _OTHER_MACHINE_FACTOR * fingerprint.kl_from_recorded(local_outputs, model)
    if not error < tolerance:
        raise CurriError(
            f"The exported model differs by {error:.2g} nats per token from the outputs that the run recorded, so the "
            f"weights of {model.name_or_path} have changed since training. Restore them."
        )


def _dtype_after_rounding_loss(dtype: str, requested_dtype: str | None, rounding_kl: float, update_kl: float) -> str:
    """Report that `dtype` loses too much of the update. Return float32, unless the user requested a dtype."""
    why = (
        f"Rounding to {dtype} moves the model by {rounding_kl:.2g} nats per token, and training by only "
        f"{update_kl:.2g}."
    )
    if requested_dtype:
        warn(f"{why} Pass --dtype float32 to keep all that the model learned.")
    else:
        notify(f"{why} The model is therefore saved in float32.")
    return requested_dtype or "float32"


@contextmanager
def _rounded(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """Run `model` as if its weights were rounded to `dtype`.

    Each layer's weights are rounded only while that layer runs, so no second copy of the model is held in memory.
    """
    exact: dict[Any, torch.Tensor] = {}

    def round_weights(module: Any, _: Any) -> None:
        for parameter in module.parameters(recurse=False):
            exact[parameter] = parameter.data
            parameter.data = parameter.data.to(dtype).float()

    def restore(module: Any, *_: Any) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = exact.pop(parameter)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(round_weights))
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def _kl(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Return the mean KL per token between two tensors of log-probabilities.

    This uses float64, since the effect of a short run is close to the rounding error of float32.
    """
    expected = expected.double().log_softmax(-1)
    actual = actual.double().log_softmax(-1)
    return (expected.exp() * (expected - actual)).where(expected > -math.inf, 0).sum(-1).mean().item()


def _is_on_the_hub(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _markdown_table(rows: list[tuple[str, str]]) -> list[str]:
    return ["| | |", "|---|---|", *(f"| {_escape(title)} | {_escape(text)} |" for title, text in rows), ""]


def _escape(value: object) -> str:
    """Escape `value` so that Markdown shows it as plain text on one line."""
    return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))
