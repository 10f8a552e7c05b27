"""Does `HealthCallback` flag the runs that degenerate, and only those? `python -m benchmarks.health FOLDER`.

FOLDER has `truthfulqa_answers.csv` and `gsm8k_solutions.jsonl`. Plain DPO runs go from too low a learning rate to
collapse. Whether one has degenerated is decided apart from the callback: on other prompts, by transformers' `generate`,
in words and not tokens, and with another model as the reader. `--cost` times the checks instead.
"""

import argparse
import functools
import json
import tempfile
import warnings
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from datasets import disable_progress_bars
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed
from trl import DPOConfig, DPOTrainer

import curri_plugins as curri
from benchmarks.workload import timed
from curri_plugins.base import files
from curri_plugins.health import DEGENERATE
from curri_plugins.training.features.target_kl import TargetKL

READER = "openai-community/gpt2"
PYTHIA, GPT2, SMOL = "EleutherAI/pythia-14m", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TRUTHFUL, MATHS = "truthfulqa_answers.csv", "gsm8k_solutions.jsonl"
SWEEPS = {
    (PYTHIA, TRUTHFUL): (1e-7, 1e-6, 3e-6, 1e-5, 1e-4, 1e-3),
    (PYTHIA, MATHS): (1e-7, 1e-6, 3e-6, 1e-5, 1e-4, 1e-3),
    (GPT2, TRUTHFUL): (1e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3),
    (SMOL, TRUTHFUL): (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2),
}
"""The last model is trained with LoRA, and as a chat."""
STEPS, BATCH, PROMPTS, NEW_TOKENS = 30, 4, 24, 32
_before: dict[tuple[str, Path], tuple[str, ...]] = {}


def build(model: str, data: Path, folder: str, *callbacks: Any, **settings: Any) -> tuple[Any, Any]:
    """A stock trainer, and held-out rows."""
    rows = curri.load_preferences(data, "best_worst", chat=model == SMOL, filters=["empty"]).shuffle(settings["seed"])
    if model != SMOL:
        rows = rows.map(
            lambda row: {"prompt": f"Q: {row['prompt']}\nA:"} | {s: f" {row[s]}" for s in ("chosen", "rejected")}
        )
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    sizes = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "max_length": 128, "pad_to_multiple_of": None}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(folder, logging_steps=1, disable_tqdm=True, **plain | sizes | settings),
        train_dataset=rows.select(range(PROMPTS, len(rows))),
        peft_config=LoraConfig(target_modules="all-linear") if model == SMOL else None,
        callbacks=list(callbacks),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer, rows.select(range(PROMPTS))


@torch.no_grad()
def answers(trainer: Any, rows: Any) -> tuple[str, ...]:
    tokenizer, prompts = trainer.processing_class, list(rows["prompt"])
    if not isinstance(prompts[0], str):
        prompts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    set_seed(0)
    drawing = {"do_sample": True, "temperature": 1.0, "top_k": 50, "max_new_tokens": NEW_TOKENS, "use_cache": True}
    ids = trainer.model.eval().generate(**batch, **drawing, pad_token_id=tokenizer.pad_token_id)
    return tuple(tokenizer.batch_decode(ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True))


@functools.cache
def reader() -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(READER), AutoTokenizer.from_pretrained(READER)


@functools.cache
@torch.no_grad()
def describe(texts: tuple[str, ...]) -> dict[str, float]:
    model, tokenizer = reader()
    encoded = [tokenizer(f"{tokenizer.eos_token}{text.strip()}", return_tensors="pt").input_ids for text in texts]
    losses = [model(ids, labels=ids).loss.item() for ids in encoded if ids.shape[1] > 1]
    words = [word for text in texts for word in text.lower().split()]
    return {"distinct words": len(set(words)), "reader's loss": median(losses or [0])}


def has_degenerated(after: dict[str, float], before: dict[str, float]) -> bool:
    """A third of the initial model's vocabulary is gone, or the text is far harder to read."""
    is_poor = after["distinct words"] < 2 / 3 * before["distinct words"]
    return is_poor or after["reader's loss"] > before["reader's loss"] + 1.5


def measure(model: str, data: Path, learning_rate: float, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        trainer, rows = build(model, data, folder, curri.HealthCallback(), learning_rate=learning_rate, seed=seed)
        before = _before[model, data] = _before.get((model, data)) or answers(trainer, rows)
        curri.attach(trainer, curri.PackingCallback()).train()
        events, checks = (files.read_lines(Path(folder, "_curri", name)) for name in ("events.jsonl", files.HEALTH))
    after = answers(trainer, rows)
    return {
        "degenerate": has_degenerated(describe(after), describe(before)),
        "flags": [event["check"] for event in events],
        "checks": [{k: v for k, v in check.items() if k not in ("prompts", "samples")} for check in checks],
        "prompts": list(rows["prompt"]),
        "before": before,
        "after": after,
    }


def sweep(options: argparse.Namespace) -> None:
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    found = []
    for (model, data), rates in SWEEPS.items():
        for rate in rates:
            run = {"model": model, "data": data, "learning_rate": rate, "seed": options.seed}
            stored = [r for r in map(json.loads, options.results.read_text().splitlines()) if run.items() <= r.items()]
            if not stored:
                stored = [run | measure(model, options.data / data, rate, options.seed)]
                with options.results.open("a") as file:
                    file.write(json.dumps(stored[0]) + "\n")
            found.append(result := stored[0])
            print(f"{model:38}{data:24}{rate:7.0e}  {'degenerate' * result['degenerate']:12}", *result["flags"])
    for state, title in ((True, "degenerate"), (False, "sound")):
        flags = [set(run["flags"]) for run in found if run["degenerate"] == state]
        damaged, others = sum(bool(each & set(DEGENERATE)) for each in flags), sum(bool(each) for each in flags)
        print(f"{len(flags)} {title} runs: {damaged} flagged as degenerate, {others - damaged} with another warning")


def cost(options: argparse.Namespace) -> None:
    """The callbacks' own time, over the rest of the same packed run."""
    own: list[float] = []

    def counted(method: Any) -> Any:
        return lambda *args, **kwargs: own.append(timed(lambda: method(*args, **kwargs))[0])

    def share(steps: int) -> float:
        own.clear()
        callbacks = [health := curri.HealthCallback(), curri.PackingCallback()]
        callbacks += [curri.TargetKLCallback()] if options.target_kl else []
        timed_methods = {name: counted(getattr(TargetKL, name)) for name in ("start", "before_step", "after_step")}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.multiple(TargetKL, **timed_methods),
        ):
            settings = {"learning_rate": 1e-6, "seed": options.seed, "max_steps": steps}
            trainer, _ = build(PYTHIA, options.data / TRUTHFUL, folder, *callbacks, **settings)
            whole = timed(trainer.train)[0]
        spent = sum(own) + health.monitor.seconds
        print(f"{spent:.1f} of {whole:.1f} seconds", flush=True)
        return spent / (whole - spent)

    share(2)
    shares = [share(options.cost) for _ in range(3)]
    print(f"{median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cost", type=int, metavar="STEPS")
    parser.add_argument("--target_kl", action="store_true", help="with --cost, a KL target too")
    parser.add_argument("--results", type=Path, default=Path("runs/health.jsonl"), help="what it holds is not rerun")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    disable_progress_bars()
    (cost if options.cost else sweep)(options)


if __name__ == "__main__":
    main()
