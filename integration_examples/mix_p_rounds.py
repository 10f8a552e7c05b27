"""Rounds of Mix-P on your prompts, judged by a reward model.

    python integration_examples/mix_p_rounds.py oasst1_messages.jsonl

The lengths are short enough for two CPU cores, and the default judge merely likes a cheerful tone.
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from curri_plugins import OnlineSamplingCallback, PackingCallback, ReferenceUpdateCallback, online_dataset

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="anything that online_dataset reads as chats, such as OpenAssistant's messages")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--judge", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
parser.add_argument("--prompts", type=int, default=16)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--max-length", type=int, default=80)
parser.add_argument("--max-new-tokens", type=int, default=16)
parser.add_argument("--output-dir", default="runs/mix_p_rounds")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
token_budget = options.max_length - options.max_new_tokens - 8
dataset = online_dataset(options.data).filter(
    lambda row: len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) < token_budget
)

trainer = DPOTrainer(
    options.model,
    args=DPOConfig(
        options.output_dir,
        num_train_epochs=options.rounds,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        max_length=options.max_length,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_strategy="epoch",
        report_to=[],
    ),
    train_dataset=dataset.select(range(min(options.prompts, len(dataset)))),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[
        OnlineSamplingCallback("mix_p", judge=options.judge, max_new_tokens=options.max_new_tokens),
        ReferenceUpdateCallback(batches=1, max_new_tokens=8),
        PackingCallback(),
    ],
)
trainer.train()
trainer.save_model()
