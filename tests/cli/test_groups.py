from pathlib import Path

import pytest

from curri_plugins import load_preferences
from tests import tiny

CONFIG = """
model_name_or_path: model
output_dir: out
per_device_train_batch_size: 4
num_train_epochs: 2
logging_steps: 1
max_length: 32
prompt_scorer: length
reference_policy: fixed
grid: [2, 2]
"""
TRAIN = ["train", "--config", "run.yaml"]


@pytest.mark.parametrize("data", ["ranked.csv", "pairs.jsonl"])
@pytest.mark.matrix
def test_train_follows_the_plan_of_groups(curri, data):
    load_preferences("ranked.csv", "all").to_json("pairs.jsonl")
    Path("run.yaml").write_text(f"{CONFIG}dataset_name: {data}\ngroup_loss: regression\ngroup_size: 3\ntest_size: 0.25")
    planned, trained = (
        curri("plan", "--config", "run.yaml"),
        curri(*TRAIN, "--eval_strategy", "epoch", "--reward_scale", 2),
    )
    (followed,) = tiny.plan("out")["traversals"]
    assert trained["steps"] == planned["steps"] == 6
    assert planned["cells"] == followed["cells"]
    assert set(tiny.metrics("out", "curri/group_size")) == set(tiny.metrics("out", "eval_curri/group_size")) == {3}
    assert tiny.plan("out")["settings"]["groups"] == {"loss": {"name": "regression", "reward_scale": 2}, "size": 3}


@pytest.mark.parametrize(("flag", "last"), [("--groups", 6), ("--no_replay", 3)])
@pytest.mark.matrix
def test_online_groups(curri, flag, last):
    Path("run.yaml").write_text(f"{CONFIG}dataset_name: ranked.csv\nsampler: {{name: mix_p, candidates: 3}}")
    curri(*TRAIN, flag, "--judge", "tests.tiny:likes_a", "--max_new_tokens", 3, "--labels", "hard")
    assert tiny.metrics("out", "curri/group_size") == [3] * 3 + [last] * 3


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([*TRAIN, "--group_loss", "infonca"], "needs scores"),
        (["plan", "--config", "run.yaml", "--group_loss", "infonca"], "needs scores"),
        ([*TRAIN, "--groups", "--picker", "uniform"], "--picker has no effect with groups"),
        ([*TRAIN, "--replay_size", 4], "--replay_size has no effect without --judge"),
        ([*TRAIN, "--groups", "--labels", "sampled"], "labels='sampled' must be 'soft' or 'hard'"),
    ],
)
def test_what_cannot_work_is_refused(curri, argv, message):
    tiny.pairs(4).remove_columns(["score_chosen", "score_rejected"]).to_json("pairs.jsonl")
    Path("run.yaml").write_text(f"{CONFIG}dataset_name: pairs.jsonl")
    assert message in curri(*argv, status=2)
