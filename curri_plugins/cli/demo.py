"""`curri demo`: a complete run with real models, small enough for two CPU cores."""

import argparse
import itertools
import random
import warnings
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
from transformers.utils import logging
from trl import DPOConfig, DPOTrainer

from curri_plugins.base.errors import CurriError
from curri_plugins.curriculum.scoring import ScoringServices
from curri_plugins.data.prompts import online_dataset
from curri_plugins.evaluation.report.page import write_report
from curri_plugins.judges.reward_model import RewardModel
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.training.features.curriculum import CurriculumCallback
from curri_plugins.training.features.health import HealthCallback
from curri_plugins.training.features.packing import PackingCallback
from curri_plugins.training.features.reference import ReferenceUpdateCallback
from curri_plugins.training.features.sampling import OnlineSamplingCallback
from curri_plugins.training.features.target_kl import TargetKLCallback

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 12

_TRAINING_SUBJECTS = "film book meal hotel album concert play game show service phone trip course lecture café museum"
_HELD_OUT_SUBJECTS = "novel restaurant sequel festival laptop tour"
_OPENINGS = (
    "The {} was",
    "I thought the {} was",
    "Honestly, this {} is",
    "My review of the {}:",
    "After that {} we felt",
    "Critics say the {}",
    "All in all, the {}",
    "What a {}. It",
)


def demo_command(options: argparse.Namespace) -> tuple[Any, str]:
    logging.disable_progress_bar()
    # Some supported releases do not know the argument's new name.
    warnings.filterwarnings("ignore", ".*gradient_checkpointing.* is deprecated")
    warnings.filterwarnings("ignore", ".*cut off before their end token")  # distilgpt2 never learnt to stop.
    datasets.disable_progress_bars()
    rounds, num_training, num_held_out = (2, 16, 8) if options.quick else (3, 64, 32)
    prompts = prompts_about(_HELD_OUT_SUBJECTS)[:num_held_out]
    try:
        model = AutoModelForCausalLM.from_pretrained(POLICY)
        tokenizer = AutoTokenizer.from_pretrained(POLICY)
    except OSError as error:
        raise CurriError(f"The demo downloads {POLICY} from huggingface.co, and could not: {error}") from error
    judge = RewardModel(JUDGE)
    trainer = DPOTrainer(
        model,
        processing_class=tokenizer,
        train_dataset=online_dataset(prompts_about(_TRAINING_SUBJECTS)[:num_training]),
        args=DPOConfig(
            options.output_dir,
            num_train_epochs=rounds,
            per_device_train_batch_size=4 if options.quick else 8,
            max_length=64,
            pad_to_multiple_of=None,
            bf16=False,
            gradient_checkpointing=False,
            dataloader_pin_memory=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            seed=options.seed,
        ),
        callbacks=[
            *_methods(judge, options.all_methods),
            TargetKLCallback(),
            PackingCallback(),
            HealthCallback(),
            _Progress(),
        ],
    )
    trainer.remove_callback(PrinterCallback)
    before = _sample_and_judge(trainer, judge, prompts)
    trainer.train()
    after = _sample_and_judge(trainer, judge, prompts)
    return _summarise(trainer, prompts, before, after, options.all_methods)


def prompts_about(subjects: str) -> list[str]:
    """Return every opening for each of the space-separated `subjects`, in a fixed shuffled order."""
    prompts = [opening.format(subject) for subject, opening in itertools.product(subjects.split(), _OPENINGS)]
    return random.Random(0).sample(prompts, len(prompts))


def _methods(judge: RewardModel, all_methods: bool) -> list[TrainerCallback]:
    """Return callbacks that train on the best and worst of four samples or, with `all_methods`, follow both papers."""
    if not all_methods:
        return [OnlineSamplingCallback("best_worst", judge=judge, max_new_tokens=NEW_TOKENS)]
    return [
        OnlineSamplingCallback("mix_p", judge=judge, max_new_tokens=NEW_TOKENS),
        CurriculumCallback(
            {"name": "perplexity_spread", "samples": 4, "max_new_tokens": 6}, grid=(2, 2), selector="grid"
        ),
        ReferenceUpdateCallback(batches=2, max_new_tokens=6),
    ]


class _Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" not in logs:
            return
        line = f"step {state.global_step}/{state.max_steps}  round {logs['curri/round']}  loss {logs['loss']:.3f}"
        if "curri/kl" in logs:
            line += f"  stage {logs['curri/stage']}  KL {logs['curri/kl']:.3f}"
            line += f"  reference updates {logs['curri/reference_updates']}"
        print(line)


def _sample_and_judge(trainer: Any, judge: RewardModel, prompts: list[str]) -> list[tuple[str, float]]:
    """Return two completions of each prompt with their rewards, using the same random numbers on every call."""
    models = Models(Network(trainer.model), None, ChatTokenizer(trainer.processing_class, trainer.model))
    services = ScoringServices(lambda: models, lambda: models.chat_tokenizer, trainer.args.seed)
    groups = services.generate(prompts, samples=2, max_new_tokens=NEW_TOKENS, temperature=0.7)
    texts = [sample.text for group in groups for sample in group]
    with judge:
        rewards = judge([prompt for prompt in prompts for _ in range(2)], texts)
    return [(text, reward or 0.0) for text, reward in zip(texts, rewards, strict=True)]


def _summarise(
    trainer: Any, prompts: list[str], before: list[tuple[str, float]], after: list[tuple[str, float]], all_methods: bool
) -> tuple[Any, str]:
    logs = [log for log in trainer.state.log_history if "loss" in log]
    lines = [f"\nReward on {len(prompts)} held-out prompts (log-odds of positive sentiment, ± standard error)"]
    means = {}
    for name, samples in (("before", before), ("after", after)):
        rewards = [reward for _, reward in samples]
        means[name] = fmean(rewards)
        lines.append(f"  {name:>6}: {means[name]:+.2f} ± {stdev(rewards) / len(rewards) ** 0.5:.2f}")
    update_counts = [0, *(log.get("curri/reference_updates", 0) for log in logs)]
    update_steps = [
        log["step"] for log, (old, new) in zip(logs, itertools.pairwise(update_counts), strict=True) if new > old
    ]
    mixed_shares = {log["curri/round"]: log["curri/mixed_share"] for log in logs}
    if all_methods:
        lines.append(
            f"Reference updates: {len(update_steps)}"
            + (f", after steps {', '.join(map(str, update_steps))}" if update_steps else "")
        )
        lines.append(
            "Pairs really mixed: " + ", ".join(f"{share:.0%} in round {n}" for n, share in mixed_shares.items())
        )
    lines.append("Samples")
    for number, prompt in enumerate(prompts[:4]):
        lines.append(f"  {prompt}\n    before: {before[2 * number][0]!r}\n     after: {after[2 * number][0]!r}")
    report = write_report([Path(trainer.args.output_dir)])
    result = {
        "reward": means,
        "reference_updates": update_steps,
        "mixed_share": list(mixed_shares.values()),
        "report": str(report),
    }
    return result, "\n".join([*lines, f"The report is {report}"])
