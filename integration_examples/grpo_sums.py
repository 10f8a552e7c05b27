"""An ordinary GRPO script, plus a curriculum that follows the model, and health checks.

    python integration_examples/grpo_sums.py
    curri report runs/grpo_sums

The model adds numbers of one to five digits. The sizes are small enough for two CPU cores.
"""

import argparse
import random
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from curri_plugins import CurriculumCallback, HealthCallback

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output-dir", default="runs/grpo_sums")
options = parser.parse_args()


def draw_sum(digits: int, rng: random.Random) -> dict[str, object]:
    first, second = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
    return {"prompt": f"The sum is {first} + {second} = ", "answer": str(first + second), "digits": digits}


def solved(completions: list[str], answer: list[str], **columns: object) -> list[float]:
    numbers = (re.findall(r"\d+", completion)[:1] for completion in completions)
    return [float(found == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]


rng = random.Random(0)
trainer = GRPOTrainer(
    options.model,
    reward_funcs=solved,
    args=GRPOConfig(
        options.output_dir,
        max_steps=options.steps,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=7,
        learning_rate=2e-4,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=5,
        report_to=[],
    ),
    train_dataset=Dataset.from_list([draw_sum(1 + number % 5, rng) for number in range(500)]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[CurriculumCallback({"name": "column", "column": "digits"}), HealthCallback()],
)
trainer.train()
trainer.save_model()
