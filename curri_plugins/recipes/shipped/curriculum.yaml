# The settings of "2D-Curri-DPO" (arXiv 2504.07856), for 8 GPUs of 80 GB, sharded by FSDP2, in mixed bf16.
#
#   curri train --recipe curriculum --dataset_name ranked.jsonl --chat
#
# A card's memory, by arithmetic, for 7.24 billion parameters:
#   18 GB  weights, gradients, Adam's two moments and the reference: 20 bytes a parameter, over 8 cards
#   29 GB  the reference in its pass: TRL shards it as one unit, so it is gathered whole in bf16, through a buffer as large
#    5 GB  a pair of 2,048 tokens each: 32 checkpointed layers, one layer's activations, and logits
#   52 GB  in all. Sampling takes half of what is then free, and gathers the policy only if that fits
#
# Left at our defaults, which are the paper's: a 3 x 3 grid in the order sum_pd, smoothing 0.1, and a KL
# check every 50 steps with the threshold 0.05.
model_name_or_path: alignment-handbook/zephyr-7b-sft-full
output_dir: runs/curriculum
beta: 0.1
learning_rate: 5.0e-7
warmup_steps: 0.1
weight_decay: 0.01
max_length: 2048
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 3

dtype: float32
bf16: true
fsdp: true
fsdp_config: {version: 2, auto_wrap_policy: TRANSFORMER_BASED_WRAP}

groups: false
pairs: top
pacing: equal
reference_policy: kl_adaptive
