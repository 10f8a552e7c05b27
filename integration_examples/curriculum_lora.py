"""An ordinary TRL script with LoRA, plus the curriculum and KL-adaptive reference updates.

    python integration_examples/curriculum_lora.py oasst1_messages.jsonl

The lengths are short enough for two CPU cores. On a GPU, raise them and leave the callbacks at their defaults.
"""

import argparse

import torch
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from curri_plugins import CurriculumCallback, PackingCallback, ReferenceUpdateCallback, load_preferences

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("data", help="anything that load_preferences reads as chats, such as OpenAssistant's messages")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--prompts", type=int, default=60)
parser.add_argument("--max-length", type=int, default=80)
parser.add_argument("--output-dir", default="runs/curriculum_lora")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
dataset = load_preferences(options.data).filter(
    lambda row: len(tokenizer.apply_chat_template(row["prompt"])["input_ids"]) < options.max_length - 28
)
prompts = list(dict.fromkeys(map(str, dataset["prompt"])))[: options.prompts]
dataset = dataset.filter(lambda row: str(row["prompt"]) in prompts)
print(f"{len(dataset)} pairs for {len(prompts)} prompts")

trainer = DPOTrainer(
    options.model,
    args=DPOConfig(
        options.output_dir,
        num_train_epochs=1,
        per_device_train_batch_size=6,
        learning_rate=1e-3,
        max_length=options.max_length,
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        logging_steps=3,
        report_to=[],
    ),
    train_dataset=dataset,
    processing_class=tokenizer,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[
        CurriculumCallback({"name": "perplexity_spread", "max_new_tokens": 6}),
        ReferenceUpdateCallback(batches=1, max_new_tokens=8),
        PackingCallback(),
    ],
)
trainer.train()
trainer.save_model()
