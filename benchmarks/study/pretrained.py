"""A pretrained chat model on a file of questions: `curri train` against GRPO, on the same number of samples.

GRPO runs with `PackingCallback`, which saves time and leaves its updates unchanged. Its learning rate is chosen on the
test questions, which favours it.
"""

import csv
import functools
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from benchmarks.study import gym, puzzles
from benchmarks.study.jobs import once, workers
from curri_plugins import CurriculumCallback, PackingCallback
from curri_plugins.base import files
from curri_plugins.base.intervals import paired_test
from curri_plugins.cli.main import main as curri
from curri_plugins.judges.resolve import resolve_judge

NAME = "pretrained"
TITLE = "SmolLM2 on a file of questions"
COMMAND = "curri train"
LEARNING_RATES = (1e-5, 5e-5)

_FILE_QUESTIONS = 125
_TEST_QUESTIONS = 60
_NEW_TOKENS = 24
_EPOCHS = 2
# The sizes that `curri train` arrives at: it holds out a fifth of the questions.
_STEPS = 26
_STEP_PROMPTS = 8
_RESPONSES = 4


def run(folder: Path, processes: int) -> files.Record:
    """Train and test every arm. Finished runs in `folder` are not repeated."""
    stock = [f"GRPO at {rate:g}" for rate in LEARNING_RATES]
    with workers(processes) as pool:
        arms = [COMMAND, "initial model", *stock]
        found = dict(zip(arms, pool.map(functools.partial(_run_once, folder), arms), strict=True))
        tuned = max(stock, key=lambda arm: fmean(found[arm]["values"]))
        with_curriculum = f"{tuned}, with the curriculum"
        found[with_curriculum] = pool.submit(_run_once, folder, with_curriculum).result()

    def difference(arm: str, other: str) -> list[Any] | None:
        test = paired_test(np.subtract(found[arm]["values"], found[other]["values"]))
        return None if arm == other else [test.mean, test.interval]

    summaries = {
        arm: {
            "mean": fmean(found[arm]["values"]),
            "against_start": difference(arm, "initial model"),
            "against_tuned": difference(arm, tuned),
        }
        for arm in ("initial model", *stock, with_curriculum, COMMAND)
    }
    return {"tuned": tuned, "arms": summaries}


def _questions() -> list[files.Record]:
    """Return distinct sums and differences of two digits. The first are for the file, and the rest for the test."""
    items = gym.questions("chain_sum", 2000, 0, max_terms=2, max_digits=1)
    answers = {item["question"]: item["answer"] for item in items}
    return [{"Question": question, "Answer": answer} for question, answer in answers.items()]


def _as_chats(questions: list[files.Record]) -> list[files.Record]:
    return [{"prompt": [{"role": "user", "content": row["Question"]}], "answer": row["Answer"]} for row in questions]


def _run_once(folder: Path, arm: str) -> files.Record:
    def train_and_test(output: str) -> files.Record:
        if arm == COMMAND:
            _curri_train(output)
        elif arm.startswith("GRPO"):
            _grpo(output, float(arm.split()[2].rstrip(",")), arm.endswith("curriculum"))
        return {"values": _pass_rates(puzzles.PRETRAINED if arm == "initial model" else output)}

    found = once(folder / f"{arm}.json", train_and_test)
    print(f"{arm}: {fmean(found['values']):.1%}", flush=True)
    return found


def _curri_train(output: str) -> None:
    path = Path(output, "questions.csv")
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["Question", "Answer"])
        writer.writeheader()
        writer.writerows(_questions()[:_FILE_QUESTIONS])
    given = {"model_name_or_path": puzzles.PRETRAINED, "dataset_name": path, "output_dir": output}
    given |= {"max_new_tokens": _NEW_TOKENS, "num_train_epochs": _EPOCHS, "gradient_checkpointing": False}
    if curri(["train", *(f"--{name}={value}" for name, value in given.items())]):
        raise RuntimeError("curri train failed.")


def _grpo(output: str, learning_rate: float, has_curriculum: bool) -> None:
    sizes = {"per_device_train_batch_size": _STEP_PROMPTS * _RESPONSES, "num_generations": _RESPONSES}
    sizes |= {"max_steps": _STEPS, "max_completion_length": _NEW_TOKENS}
    on_a_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    args = GRPOConfig(output, learning_rate=learning_rate, **sizes, **on_a_cpu)
    dataset = Dataset.from_list(_as_chats(_questions()[: _FILE_QUESTIONS * 4 // 5]))
    callbacks = [PackingCallback(), *([CurriculumCallback()] if has_curriculum else [])]
    trainer = GRPOTrainer(puzzles.PRETRAINED, resolve_judge("numeric").instance, args, dataset, callbacks=callbacks)
    trainer.train()
    trainer.save_model()


@torch.no_grad()
def _pass_rates(name: str) -> list[float]:
    """Return each test question's share of right responses, sampled by transformers at temperature 1."""
    rows = _as_chats(_questions()[_FILE_QUESTIONS:][:_TEST_QUESTIONS])
    rows = [row for row in rows for _ in range(_RESPONSES)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    prompts = [row["prompt"] for row in rows]
    batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    set_seed(0)
    ids = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=_NEW_TOKENS, use_cache=True)
    completions = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    judge = resolve_judge("numeric").instance
    rewards = judge(prompts=prompts, completions=completions, answer=[row["answer"] for row in rows])
    return np.reshape(rewards, (-1, _RESPONSES)).mean(1).tolist()
