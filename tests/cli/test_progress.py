"""What `curri train` prints while it trains."""

import re

from curri_plugins.cli.main import main
from tests import tiny

TRAIN = "train --model_name_or_path model --dataset_name ranked.csv --output_dir out --max_steps 2 --logging_steps 1"


def printed(capsys, *flags):
    assert main([*TRAIN.split(), *flags]) == 0
    return "".join(capsys.readouterr())


def test_the_bar_shows_a_few_metrics_and_the_log_file_has_them_all(curri, capsys):
    output = printed(capsys)
    assert re.search(r"Training: .* 2/2 .*loss=[\d.]+, accuracy=[\d.]+", output)
    assert "grad_norm" not in output
    assert len(tiny.metrics("out", "grad_norm")) == 2


def test_without_a_bar_the_logs_are_printed(curri, capsys):
    assert printed(capsys, "--disable_tqdm", "true").count("'grad_norm'") == 2


def test_a_run_with_a_judge_says_how_it_samples(curri, capsys):
    output = printed(capsys, "--judge", "tests.tiny:likes_a", "--max_new_tokens", "3")
    assert "Sampling: 4 responses per prompt from on_policy at temperature 1, at every step, for the judge" in output
