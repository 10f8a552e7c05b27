# DPO with LoRA under Axolotl, small enough for a CPU:   AXOLOTL_DO_NOT_TRACK=1 axolotl train axolotl.yml
# All but `plugins` and `curri` is Axolotl's own.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: tokenizer_default
rl: dpo
datasets:
  - path: pairs.jsonl   # prompt, chosen, rejected, and perhaps score_chosen and score_rejected
    ds_type: json
    split: train
    type: chat_template.default
    field_messages: prompt
val_set_size: 0.05
output_dir: outputs/dpo
sequence_len: 512

adapter: lora
lora_r: 16
lora_alpha: 16
lora_target_linear: true

micro_batch_size: 2
gradient_accumulation_steps: 2
num_epochs: 1
optimizer: adamw_torch
learning_rate: 1.0e-4
bf16: false   # on a GPU, auto
logging_steps: 1
saves_per_epoch: 4
auto_resume_from_checkpoints: true

plugins:
  - curri_plugins.integrations.axolotl.CurriPlugin
curri:   # the flags of `curri train`; groups, packing and health checks are on, and a prompt_scorer adds the curriculum
  prompt_scorer: {name: perplexity_spread, samples: 4, max_new_tokens: 16}
  max_kl: 0.5
