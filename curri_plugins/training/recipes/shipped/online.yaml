# For a judge: the best and the worst of four samples, with soft labels, in three rounds of four epochs.
#
#   curri train --recipe online --model_name_or_path my/model \
#     --dataset_name prompts.jsonl --judge my/reward-model
output_dir: runs/online
beta: 0.1
num_train_epochs: 12

sampler: {name: best_worst, candidates: 4}
resample_every: 4
labels: soft
groups: false
