# The Safe-RLHF settings of "The Crucial Role of Samplers in Online Direct Preference Optimization" (arXiv 2409.19605),
# for 8 GPUs of 80 GB, sharded by FSDP2, in mixed bf16: three rounds of two epochs, against a reference that never moves.
#
#   curri train --recipe samplers --dataset_name prompts.jsonl
#
# A card's memory, by arithmetic, for 6.74 billion parameters:
#   17 GB  weights, gradients, Adam's two moments and the reference: 20 bytes a parameter, over 8 cards
#   27 GB  the reference in its pass: TRL shards it as one unit, so it is gathered whole in bf16, through a buffer as large
#   15 GB  the judge, 7.5 billion parameters in bf16
#    1 GB  a pair of 256 tokens each
#   60 GB  in all. Sampling takes half of what is then free, and gathers the policy only if that fits
#
# For its Iterative-Prompt settings, add: --model_name_or_path openlm-research/open_llama_3b_v2 --max_length 384
#   --per_device_train_batch_size 2 --reward_scale 1 --sampler '{name: mix_p, mix_ratio: 1}'
model_name_or_path: PKU-Alignment/alpaca-7b-reproduced
output_dir: runs/samplers
learning_rate: 5.0e-7
max_length: 256
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
num_train_epochs: 6

dtype: float32
bf16: true
fsdp: true
fsdp_config: {version: 2, auto_wrap_policy: TRANSFORMER_BASED_WRAP}

judge: sfairXC/FsfairX-LLaMA3-RM-v0.1
sampler: mix_p
reward_scale: 4
resample_every: 2
temperature: 0.7
max_new_tokens: 128
groups: false
