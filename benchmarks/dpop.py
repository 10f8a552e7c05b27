"""Offline DPO with `AutoCallback()` on right and wrong answers, with and without the DPOP penalty.

The result is the exact probability of a right answer to the test prompts, in percent, with its range over the seeds.
"""

import argparse
import functools
import itertools
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from tabulate import tabulate
from trl import DPOConfig, DPOTrainer

from benchmarks.study.jobs import once
from benchmarks.study.verifiable import TASKS, Task, load, pass_rates
from curri_plugins import AutoCallback
from curri_plugins.base import files

KINDS = {
    "sampled": "right against the model's own errors",
    "edited": "right against a copy with one error",
    "swapped": "right against another prompt's answer",
    "both_wrong": "one error against two",
}
# What each arm excludes from `AutoCallback`.
ARMS = {"without the penalty": ["dpop"], "default": []}


def with_error(answer: str, characters: list[str], rng: random.Random) -> str:
    """Return `answer` with one character changed, repeated or removed."""
    index = rng.randrange(len(answer))
    edits = [rng.choice([each for each in characters if each != answer[index]]), 2 * answer[index]]
    if len(answer) > 1:
        edits.append("")
    return answer[:index] + rng.choice(edits) + answer[index + 1 :]


def sampled_pairs(task: Task, model: Any, tokenizer: Any) -> Dataset:
    """Pair each right answer with every distinct wrong one among four samples of the model."""
    pairs = []
    for row in task.rows()["train"]:
        prompt = torch.tensor([tokenizer(row["prompt"]).input_ids] * 4)
        sampling = {"do_sample": True, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=task.new_tokens, **sampling)
        wrong = set(tokenizer.batch_decode(ids[:, prompt.shape[1] :], skip_special_tokens=True)) - {row["answer"]}
        pairs += [{"prompt": row["prompt"], "chosen": row["answer"], "rejected": text} for text in sorted(wrong)]
    return Dataset.from_list(pairs)


def made_up_pairs(task: Task, kind: str, rng: random.Random) -> Dataset:
    """Give each prompt one chosen answer and two rejected ones."""
    rows = task.rows()["train"]
    answers = [row["answer"] for row in rows]
    characters = sorted(set("".join(answers)))
    pairs = []
    for row in rows:
        chosen = with_error(row["answer"], characters, rng) if kind == "both_wrong" else row["answer"]
        others = [answer for answer in answers if answer != chosen]
        for _ in range(2):
            rejected = rng.choice(others) if kind == "swapped" else with_error(chosen, characters, rng)
            pairs.append({"prompt": row["prompt"], "chosen": chosen, "rejected": rejected})
    return Dataset.from_list(pairs)


def pass_rate(task: Task, model: Any, tokenizer: Any) -> float:
    return 100 * pass_rates(model, tokenizer, task.rows()["test"]).mean().item()


def train(task: Task, folder: Path, kind: str, arm: str, seed: int, output: str) -> files.Record:
    model, tokenizer = load(folder)
    torch.manual_seed(seed)
    pairs = (
        sampled_pairs(task, model, tokenizer) if kind == "sampled" else made_up_pairs(task, kind, random.Random(seed))
    )
    sizes = {"per_device_train_batch_size": 16, "num_train_epochs": 2, "max_length": 32}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(output, seed=seed, disable_tqdm=True, report_to=[], **sizes, **plain),
        train_dataset=pairs,
        processing_class=tokenizer,
        peft_config=LoraConfig(layers_to_transform=list(task.lora_layers)) if task.lora_layers else None,
        callbacks=[AutoCallback(ARMS[arm])],
    )
    trainer.train()
    return {"pass_rate": pass_rate(task, trainer.model, tokenizer)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dpop", description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=["verifiable", "spell_backward", "count_bits", "sums"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=[*KINDS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/study"), help="what it holds is not rerun")
    options = parser.parse_args()
    disable_progress_bars()

    table = []
    for name, kind in itertools.product(options.tasks, options.kinds):
        task, folder = TASKS[name], options.runs / name
        if not (folder / "model" / "model.safetensors").exists():
            task.prepare(folder / "model")
        row = [task.title, KINDS[kind], f"{pass_rate(task, *load(folder)):.1f}"]
        for arm in ARMS:
            rates = []
            for seed in range(1, options.seeds + 1):
                path = folder / "dpop" / f"{kind}-{arm}-{seed}.json"
                rates.append(once(path, functools.partial(train, task, folder, kind, arm, seed))["pass_rate"])
            row.append(f"{fmean(rates):.1f} ({min(rates):.1f} to {max(rates):.1f})")
        table.append(row)
    print(tabulate(table, ["task", "chosen against rejected", "initial model", *ARMS], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
