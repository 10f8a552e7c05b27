# What `curri train` runs with no recipe, since it did best in our study (docs/evidence.md): one epoch on every judged
# response of a prompt at once, packed, against a fixed reference, with a KL target and health checks. A small file gets
# more epochs. A batch size counts prompts.
#
#   curri train --model_name_or_path my/model --dataset_name ranked.csv --output_dir out
#
# With questions and answers, or prompts and a --judge, it samples four responses per prompt at every step, and the
# curriculum chooses the prompts.
output_dir: runs/recommended
