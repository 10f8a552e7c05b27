# Soft labels on pairs, for responses that come with scores, not mere ranks.
#
#   curri train --recipe stored --model_name_or_path my/model \
#     --dataset_name ranked.csv
output_dir: runs/stored
beta: 0.1
num_train_epochs: 1

labels: soft
groups: false
