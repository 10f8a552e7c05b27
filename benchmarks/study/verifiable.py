"""Tasks with a reward of 0 or 1. `compare` has no GRPO, so they have a runner of their own.

Every arm gets the same search, at the full budget of sampled responses. An arm with a curriculum is then also run
on parts of that budget, each with the whole schedule of the learning rate.
"""

import functools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.study import distance, gym, puzzles
from benchmarks.study.dynamic_sampling import DynamicSamplingTrainer
from benchmarks.study.jobs import once, workers
from curri_plugins import (
    AutoCallback,
    CurriculumCallback,
    GroupCallback,
    OnlineSamplingCallback,
    PackingCallback,
    TargetKLCallback,
    online_dataset,
)
from curri_plugins.base import files
from curri_plugins.base.seeds import digest
from curri_plugins.evaluation.comparing.results import mean_with_interval

RESPONSES = 4
_AVERAGED = ("responses", "tied_share", "all_right_share", "on_training_prompts", "seconds")
CONTROLS = {"dpo": None, "dpo+curriculum": "dpo", "grpo": None, "grpo+curriculum": "grpo", "grpo+dynamic": "grpo"}


@dataclass(frozen=True)
class Task:
    title: str
    prepare: Callable[[Path], None]
    draw: Callable[[int, random.Random], list[files.Record]]
    prompts: int
    held_out: int
    """For validation, and as many for the test."""
    steps: int
    step_prompts: int
    new_tokens: int
    learning_rates: tuple[float, ...]
    betas: tuple[float, ...] = (0.1, 0.03)
    """For DPO. The others are tried at the best learning rate of the first. GRPO keeps TRL's 0."""
    arms: tuple[str, ...] = tuple(CONTROLS)
    budgets: tuple[float, ...] = (1 / 2, 2 / 3)
    seeds: int = 5
    lora_layers: tuple[int, ...] = ()
    targets: tuple[float, ...] | None = None
    """KL targets, as multiples of the tuned trial's own KL. `auto` is tried with them, unless this is None."""
    bf16: bool = False

    def rows(self) -> dict[str, list[files.Record]]:
        """Drawn apart. There are so few of the shortest prompts that those are in every split."""
        sizes = {"train": self.prompts, "validation": self.held_out, "test": self.held_out}
        return {split: self.draw(size, random.Random(split)) for split, size in sizes.items()}


_CHEAP: dict[str, Any] = {"betas": (0.1,), "budgets": (2 / 3,), "lora_layers": tuple(range(24, 30))}
TASKS = {
    "verifiable": Task("Sorting", puzzles.prepare_sorter, puzzles.lists, 800, 1000, 400, 16, 11, (3e-4, 5e-4, 8e-4)),
    "sums": Task("Sums", puzzles.prepare_adder, puzzles.sums, 300, 150, 45, 4, 7, (5e-4, 1.5e-3), **_CHEAP),
}


def _from_gym(title: str, puzzle: gym.Puzzle, **changes: Any) -> Task:
    """Return GRPO with and without the curriculum. As in sorting, a run has eight epochs."""
    settings = {"arms": ("grpo", "grpo+curriculum"), "budgets": (2 / 3,), "seeds": 3}
    settings |= {"prompts": 400, "steps": 200, "learning_rates": (1e-4, 4e-4)}
    return replace(TASKS["verifiable"], title=title, prepare=puzzle.prepare, draw=puzzle.draw, **settings | changes)


TASKS |= {
    "curriculum_sorting": replace(
        TASKS["verifiable"],
        title="Sorting: the curriculum in GRPO",
        arms=("grpo", "grpo+curriculum"),
        learning_rates=(3e-4, 5e-4),
        budgets=(2 / 3,),
        seeds=3,
    ),
    "spell_backward": _from_gym("Spelling backward", gym.SPELL_BACKWARD),
    "count_bits": _from_gym("Counting bits", gym.COUNT_BITS, new_tokens=3),
}


def _against_auto(task: str, title: str, **changes: Any) -> Task:
    """A tuned run, by default of GRPO, and the same run with the default KL target in place of its learning rate."""
    return replace(TASKS[task], title=f"{title}: a KL target", **{"arms": ("grpo",), "targets": ()} | changes)


_IN_BF16: dict[str, Any] = {"arms": ("dpo",), "steps": 30, "learning_rates": (1.5e-4, 5e-4, 1.5e-3), "bf16": True}
TASKS |= {
    "target_sorting_200": _against_auto(
        "verifiable", "Sorting, 200 steps", steps=200, learning_rates=(3e-4, 5e-4, 8e-4, 1.3e-3)
    ),
    "target_verifiable": _against_auto("verifiable", "Sorting, 400 steps", targets=(1,)),
    "target_sorting_800": _against_auto("verifiable", "Sorting, 800 steps", steps=800, seeds=3),
    "target_sorting_3200": _against_auto(
        "verifiable", "Sorting, 3,200 steps", steps=3200, learning_rates=(1.5e-4, 3e-4), seeds=1
    ),
    "target_sums_grpo": _against_auto("sums", "Sums, GRPO", seeds=2),
    "target_sums": _against_auto("sums", "Sums, online DPO in bf16", targets=(1,), **_IN_BF16),
}
_GIVEN_RATES = (1e-7, 1e-6, 1e-4, 1e-3, 1e-2)
"""To the runs with a KL target, one for each seed."""


@dataclass(frozen=True)
class Job:
    arm: str
    learning_rate: float
    beta: float
    seed: int = 0
    """0 is a trial's, which is read on the validation prompts."""
    budget: float = 1
    target_kl: float | str | None = None

    @property
    def name(self) -> str:
        if self.target_kl:
            return f"target_{self.target_kl}"
        return self.arm if self.budget == 1 else f"{self.arm} at {self.budget:.0%}"


def run(task: Task, folder: Path, tune_only: bool, processes: int) -> files.Record | None:
    """It goes on from the last run that finished in `folder`."""
    if not (folder / "model" / "model.safetensors").exists():
        task.prepare(folder / "model")
    with workers(processes) as pool:
        results: dict[Job, files.Record] = {}

        def run_all(jobs: Sequence[Job]) -> None:
            results.update(zip(jobs, pool.map(functools.partial(_stored, task, folder), jobs), strict=True))

        def best(arm: str) -> Job:
            trials = (job for job in results if job.arm == arm and not job.seed)
            return max(trials, key=lambda job: fmean(results[job]["values"]))

        betas = {arm: task.betas if arm.startswith("dpo") else (0.0,) for arm in task.arms}
        run_all([Job(arm, rate, betas[arm][0]) for arm in task.arms for rate in task.learning_rates])
        run_all([Job(arm, best(arm).learning_rate, beta) for arm in task.arms for beta in betas[arm][1:]])
        if tune_only:
            return None
        run_all(
            [
                Job(arm, best(arm).learning_rate, best(arm).beta, seed, budget)
                for seed in range(1, task.seeds + 1)
                for arm in task.arms
                for budget in (1, *(task.budgets if arm.endswith("curriculum") else ()))
            ]
        )
        if task.targets is not None:
            kl = float(f"{results[tuned := best(*task.arms)]['kl']:.1g}")
            targets = [*(float(f"{kl * share:.2g}") for share in task.targets), "auto"]
            seeds = list(enumerate(_GIVEN_RATES[: task.seeds], 1))
            run_all([replace(tuned, learning_rate=r, seed=s, target_kl=each) for each in targets for s, r in seeds])
    return _summarise(task, results, fmean(measure(task, folder, load(folder, task.bf16)[0], "test")["values"]))


def _stored(task: Task, folder: Path, job: Job) -> files.Record:
    settings = [task.prompts, task.held_out, task.steps, task.step_prompts, task.lora_layers, vars(job)]
    path = folder / "runs" / f"{job.arm}-{digest(settings)[:8]}.json"
    found = once(path, functools.partial(train, task, folder, job))
    print(f"{job}: {fmean(found['values']):.1%}, in {found['seconds']:.0f} seconds", flush=True)
    return found


def train(task: Task, folder: Path, job: Job, output: str) -> files.Record:
    (model, tokenizer), rows, sampled = load(folder, task.bf16), task.rows(), list[float]()

    def reward(completions: list[str], answer: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.extend(rewards := puzzles.is_right(completions, answer, completion_ids))
        return rewards

    args = {"max_steps": round(task.steps * job.budget), "learning_rate": job.learning_rate, "beta": job.beta}
    args |= {"warmup_steps": task.steps // 20, "seed": job.seed, "save_strategy": "no", "logging_steps": task.steps}
    args |= {"use_cpu": True, "bf16": task.bf16, "gradient_checkpointing": False, "disable_tqdm": True, "report_to": []}
    lora = task.lora_layers and LoraConfig(
        r=16, lora_alpha=32, target_modules=rf".*\.({'|'.join(map(str, task.lora_layers))})\..*_proj"
    )
    given = {"train_dataset": online_dataset(rows["train"]), "processing_class": tokenizer, "peft_config": lora or None}
    callbacks: list[Any] = [CurriculumCallback()] if job.arm.endswith("curriculum") else []
    callbacks += [TargetKLCallback(job.target_kl)] if job.target_kl else []
    if job.arm.endswith("auto"):
        callbacks.append(AutoCallback())
        del args["learning_rate"]
    set_seed(job.seed)
    if job.arm.startswith("dpo"):
        sampler = {"name": "on_policy", "candidates": RESPONSES}
        sampling = {"resample_every": "step", "max_new_tokens": task.new_tokens, "temperature": 1.0}
        callbacks += [OnlineSamplingCallback(sampler, reward, **sampling), GroupCallback(replay=False)]
        callbacks += [PackingCallback()] if lora else []
        config = DPOConfig(output, per_device_train_batch_size=task.step_prompts, pad_to_multiple_of=None, **args)
        trainer = DPOTrainer(model, None if lora else load(folder)[0], args=config, callbacks=callbacks, **given)
    else:
        args |= {"num_generations": RESPONSES, "max_completion_length": task.new_tokens}
        config = GRPOConfig(output, per_device_train_batch_size=RESPONSES * task.step_prompts, **args)
        kind = DynamicSamplingTrainer if job.arm.endswith("dynamic") else GRPOTrainer
        trainer = kind(model, reward, config, callbacks=callbacks, **given)
    began = time.perf_counter()
    trainer.train()
    groups = np.reshape(sampled, (-1, RESPONSES))
    return {
        "seconds": time.perf_counter() - began,
        "responses": len(sampled),
        "tied_share": float((np.ptp(groups, axis=1) == 0).mean()),
        "all_right_share": float(groups.all(axis=1).mean()),
        "on_training_prompts": float(pass_rates(trainer.model, tokenizer, rows["train"][: task.held_out]).mean()),
        **measure(task, folder, trainer.model, "test" if job.seed else "validation"),
    }


@torch.no_grad()
def measure(task: Task, folder: Path, model: Any, split: str) -> files.Record:
    """Each prompt's pass rate, and the KL to the start."""
    (start, tokenizer), rows = load(folder, task.bf16), task.rows()[split]
    return {
        "values": pass_rates(model, tokenizer, rows).tolist(),
        "kl": distance.kl(model, start, tokenizer, [row["prompt"] for row in rows], task.new_tokens),
    }


@torch.no_grad()
def pass_rates(model: Any, tokenizer: Any, rows: list[files.Record]) -> torch.Tensor:
    return puzzles.log_probs(model.eval(), tokenizer, rows).exp()


def load(folder: Path, bf16: bool = False) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype="bfloat16" if bf16 else "float32")
    return model, AutoTokenizer.from_pretrained(folder / "model")


def _summarise(task: Task, results: dict[Job, files.Record], start: float) -> files.Record:
    """An arm on a part of the budget is held against its control on the whole."""
    runs: dict[str, list[Job]] = {}
    for job in sorted((job for job in results if job.seed), key=lambda job: (task.arms.index(job.arm), job.budget)):
        runs.setdefault(job.name, []).append(job)
    values = {name: np.array([results[job]["values"] for job in jobs]) for name, jobs in runs.items()}
    arms = {}
    for name, jobs in runs.items():
        first = jobs[0]
        control = first.arm if first.target_kl else CONTROLS[first.arm]
        trials = [job for job in results if job.arm == first.arm and not (job.seed or first.target_kl)]
        arms[name] = dict(zip(("mean", "interval"), mean_with_interval(values[name]), strict=True)) | {
            "parameters": {"learning_rate": first.learning_rate, "beta": first.beta},
            "kl_by_seed": [results[job]["kl"] for job in jobs],
            "by_seed": values[name].mean(1).tolist(),
            **{key: fmean(results[job][key] for job in jobs) for key in _AVERAGED},
            "control": control,
            "against": {control: mean_with_interval(values[name] - values[control])} if control else {},
            "trials": [[job.learning_rate, job.beta, fmean(results[job]["values"])] for job in trials],
        }
    return {"start": start, "seeds": len(next(iter(runs.values()))), "arms": arms}
