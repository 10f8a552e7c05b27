"""One run: an arm on a problem, through the public API and the stock trainer."""

import copy
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback, set_seed
from trl import DPOConfig, DPOTrainer

import curri_plugins as curri
from benchmarks.study.arms import Arm
from benchmarks.study.problem import Judge, Metrics, Problem
from benchmarks.study.remedies import plugin
from benchmarks.study.settings import Judged, Settings


class CountingJudge:
    def __init__(self, judge: Judge | None) -> None:
        self._judge, self.calls = judge, 0

    def __call__(self, prompts: list[str], completions: list[str]) -> list[float]:
        self.calls += len(completions)
        return self._judge(prompts, completions)


class Snapshots(TrainerCallback):
    """Measures the policy at evenly spaced steps, the last among them."""

    def __init__(self, problem: Problem, splits: list[str], count: int) -> None:
        self._problem, self._count = problem, count
        self.curves: dict[str, list[Metrics]] = {split: [] for split in splits}

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step in {state.max_steps * part // self._count for part in range(1, self._count)}:
            self.take(model, state.global_step, in_full=False)

    def take(self, model: Any, step: int, in_full: bool) -> None:
        model.eval()
        with torch.no_grad(), torch.random.fork_rng():
            for split, curve in self.curves.items():
                curve.append({"step": step} | self._problem.measure(model, split, in_full and split == "test"))
        model.train()


def run(
    arm: Arm, problem: Problem, settings: Settings, learning_rate: float, seed: int, splits: list[str]
) -> dict[str, Any]:
    """For each split, the last metrics and the `curve` that led there; and what the run cost and did."""
    judge = CountingJudge(problem.judge)
    snapshots = Snapshots(problem, splits, problem.snapshots if "test" in splits else 1)
    with tempfile.TemporaryDirectory() as folder:
        set_seed(seed)  # For the adapter, which the trainer makes before it seeds anything.
        trainer = DPOTrainer(
            copy.deepcopy(problem.start),
            args=_arguments(folder, arm, problem, settings, learning_rate, seed),
            processing_class=problem.tokenizer,
            train_dataset=_dataset(arm, problem),
            callbacks=[snapshots],
            **_reference(problem, settings),
        )
        trainer.remove_callback(PrinterCallback)
        callbacks = _callbacks(arm, problem, settings, judge)
        (curri.attach(trainer, *callbacks) if callbacks else trainer).train()
        events = [
            json.loads(line)
            for log in Path(folder).glob("_curri/events.jsonl")
            for line in log.read_text().splitlines()
        ]
    snapshots.take(trainer.model, trainer.state.global_step, in_full=True)
    return {
        "steps": trainer.state.global_step,
        "judge_calls": judge.calls or sum(len(row["scores"]) for row in problem.rankings()),
        **_summarise(events),
        **{split: _with_curve(curve) for split, curve in snapshots.curves.items()},
    }


def _arguments(folder: str, arm: Arm, problem: Problem, settings: Settings, rate: float, seed: int) -> DPOConfig:
    """The optimizer and the clipping are the trainer's defaults."""
    return DPOConfig(
        folder,
        max_steps=problem.steps // (1 + arm.half_steps),
        lr_scheduler_type="constant" if arm.constant_rate else "linear",
        learning_rate=rate,
        seed=seed,
        beta=settings.beta,
        per_device_train_batch_size=settings.batch_size // settings.accumulation_steps,
        gradient_accumulation_steps=settings.accumulation_steps,
        max_length=problem.max_length,
        pad_to_multiple_of=None,
        bf16=settings.dtype == "bfloat16",
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        logging_strategy="no",
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )


def _reference(problem: Problem, settings: Settings) -> dict[str, Any]:
    if not settings.lora_rank:
        return {"ref_model": copy.deepcopy(problem.start)}
    rank = settings.lora_rank
    return {"peft_config": LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")}


def _dataset(arm: Arm, problem: Problem) -> Any:
    if arm.online is None:
        return curri.load_preferences(problem.rankings(), pairs=arm.pairs)
    return curri.online_dataset(problem.prompts[: len(problem.prompts) // _thinning(arm)])


def _thinning(arm: Arm) -> int:
    """A sampler that has more than two responses judged gets fewer prompts, and more epochs on them."""
    return arm.online.get("candidates", 2) // 2


def _callbacks(arm: Arm, problem: Problem, settings: Settings, judge: Judge) -> list[Any]:
    callbacks = [curri.PackingCallback()] if settings.packing else []
    if arm.curriculum is not None:
        callbacks.append(_curriculum(dict(arm.curriculum), problem, settings))
    if arm.reference is not None:
        check = {"batches": settings.kl_batches, "max_new_tokens": problem.complexity_tokens}
        is_checked = arm.reference["policy"] == "kl_adaptive"
        callbacks.append(curri.ReferenceUpdateCallback(**arm.reference | (check if is_checked else {})))
    if arm.online is not None:
        callbacks.append(_online(arm, settings, judge))
    for callback, options in (
        (curri.OfflineSamplingCallback, arm.offline),
        (curri.SoftLabelCallback, arm.soft_labels),
        (curri.ListwiseCallback, arm.listwise),
    ):
        if options is not None:
            callbacks.append(callback(**options))
    return callbacks


def _curriculum(options: dict[str, Any], problem: Problem, settings: Settings) -> Any:
    if "pair_scorer" in options:
        options["pair_scorer"] = plugin(options["pair_scorer"])
    if options.get("grid", [3])[0] > 1:
        sampling = {"samples": settings.complexity_samples, "max_new_tokens": problem.complexity_tokens}
        options["prompt_scorer"] = plugin(options.get("prompt_scorer", "perplexity_spread"), **sampling)
    return curri.CurriculumCallback(**options)


def _online(arm: Arm, settings: Judged, judge: Judge) -> Any:
    options = dict(arm.online)
    own = {name: options.pop(name) for name in ("candidates", "anchor") if name in options}
    options["sampler"] = plugin(options["sampler"], **own)
    options.setdefault("resample_every", settings.epochs * _thinning(arm) // (1 + arm.half_steps))
    return curri.OnlineSamplingCallback(
        judge=judge, temperature=settings.temperature, max_new_tokens=settings.response_tokens, **options
    )


def _summarise(events: list[dict[str, Any]]) -> dict[str, Any]:
    summary = {"reference_updates": sum(event["event"] == "reference_update" for event in events)}
    if rounds := [event for event in events if event["event"] == "round"]:
        summary["mixed_share"] = fmean(event["mixed_share"] for event in rounds)
        summary["identical_share"] = fmean(event["identical"] / event["pairs"] for event in rounds)
    return summary


def _with_curve(snapshots: list[Metrics]) -> Metrics:
    curve = {"curve": [[each["step"], each["kl"], each["reward"]] for each in snapshots]} if snapshots[1:] else {}
    return {name: value for name, value in snapshots[-1].items() if name != "step"} | curve
