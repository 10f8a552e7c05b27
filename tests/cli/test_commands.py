import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM
from trl.scripts import dpo

from curri_plugins.cli.main import COMMANDS
from curri_plugins.models.generation.engine import Engine
from curri_plugins.recipes.config import launcher_for
from tests import tiny

SPREAD = "{name: perplexity_spread, samples: 3, max_new_tokens: 4}"
CONFIG = f"""
model_name_or_path: model
dataset_name: ranked.csv
output_dir: out
per_device_train_batch_size: 4
num_train_epochs: 1
learning_rate: 1e-2
logging_steps: 1
max_length: 32
prompt_scorer: {SPREAD}
grid: [2, 2]
test_size: 0.25
"""


def test_plan_train_evaluate_report(curri):
    Path("run.yaml").write_text(CONFIG)
    planned = curri("plan", "--config", "run.yaml")
    policy = "{name: kl_adaptive, threshold: 1e-5, batches: 1, max_new_tokens: 3}"
    lora = ["--use_peft", "--lora_target_modules", "q_proj", "v_proj", "--eval_strategy", "epoch"]
    trained = curri("train", "--config", "run.yaml", "--reference-policy", policy, *lora)
    (followed,) = tiny.plan("out")["traversals"]
    assert trained["steps"] == planned["steps"]
    assert trained["metrics"]["curri/reference_updates"] > 0
    assert {name: planned[name] for name in followed.keys() - {"round"}} | {"round": None} == followed

    held_out = {row["prompt"] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))}
    assert len(held_out) == 3
    assert not held_out & {row["prompt"] for row in tiny.lines(Path("out/_curri/examples.jsonl"))}
    measured = curri("evaluate", "out", "--judge", "tests.tiny:likes_a", "--max_new_tokens", 4)
    assert (measured["baseline"], measured["win_rate"]["count"]) == ("model", 3)
    assert measured["kl"]["per_token"] > 0
    page = Path(curri("report", "out")["report"]).read_text()
    assert all(title in page for title in ("Win rate by difficulty", "KL checks", "Held-out answers", "Sample pairs"))


def test_a_configuration_of_trls_runs_unchanged_and_gives_its_weights(curri):
    Path("data").mkdir()
    tiny.pairs(8, score_chosen=[0.0] * 8).to_json("data/train.jsonl")  # All ties, which we would drop.
    settings = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "num_train_epochs": 1}
    settings |= {"use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 2}
    settings |= {"train_sampling_strategy": "sequential", "precompute_ref_log_probs": True, "report_to": "none"}
    Path("dpo.yaml").write_text(json.dumps(settings))
    dpo.main(*dpo.make_parser().parse_args_and_config(["--config", "dpo.yaml", "--output_dir", "theirs"]))
    curri("train", "--config", "dpo.yaml")
    ours, theirs, start = (
        AutoModelForCausalLM.from_pretrained(name).lm_head.weight for name in ("out", "theirs", "model")
    )
    assert (ours - theirs).abs().max() < 1e-5 < 1e-3 < (ours - start).abs().max()
    assert Path(curri("report", "theirs", "out")["report"]).read_text().count("step 4 of 4<") == 2


@pytest.mark.parametrize("output", ["scored.jsonl", "scored.parquet"])
def test_scored_columns_are_used_in_place_of_sampling(curri, monkeypatch, output):
    scoring = ["ranked.csv", "--model", "model", "--prompt_scorer", SPREAD]
    scored = curri("score", *scoring, "--output", output)
    monkeypatch.setattr(Engine, "sample", None)
    assert curri("score", *scoring, "--output", output) == scored
    assert curri("plan", output, "--no_groups")["cells"] == curri("plan", *scoring, "--no_groups")["cells"]


def test_plan_warns(curri):
    rows = [
        {
            "prompt": "a" * (n + 1),
            "chosen": "b",
            "rejected": "c",
            "score_chosen": 1 + (n < 2),
            "score_rejected": 0,
            "prompt_complexity": math.sqrt(n),
        }
        for n in range(40)
    ]
    Path("rows.json").write_text(json.dumps(rows))
    found = curri("plan", "rows.json", "--pacing", "equal", "--num_train_epochs", 3)
    collapsed, tiny_cell, follows = found["warnings"]
    assert "Distinguishability has collapsed to 2 of its 3" in collapsed
    assert "(1,1) has 2" in tiny_cell
    assert "length (rank correlation +1.00)" in follows
    assert found["cells"][0]["passes"] > 10
    assert [len(example["prompt"]) for example in found["examples"]] == [2, 8, 34]


TRAIN = ["train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["plan", "absent.csv"], "no file or folder"),
        (["plan", "ranked.csv", "--grid", "3"], "argument --grid"),
        (["plan", "ranked.csv", "--ordering", "{name: "], "not valid YAML"),
        (["score", "ranked.csv"], "needs the model"),
        (["report", "model"], "holds no run"),
        (["evaluate", "model", "ranked.csv"], "--baseline"),
        (["train", "--config", "absent.yaml"], "No such file"),
        ([*TRAIN, "--learning_rat", "1"], "Did you mean 'learning_rate'"),
        ([*TRAIN, "--sampler", "hybrid"], "--sampler has no effect without --judge"),
        ([*TRAIN, "--no_curriculum", "--ordering", "random"], "--ordering has no effect"),
        ([*TRAIN, "--eval_strategy", "epoch"], "--test_size"),
        ([*TRAIN, "--sync_ref_model", "--reference_policy", "interval"], "sync_ref_model"),
    ],
    ids=lambda value: " ".join(value[-2:]) if isinstance(value, list) else "",
)
def test_an_error_is_one_line(curri, argv, message):
    line = curri(*argv, status=2)
    assert line.startswith("curri: error: ")
    assert message in line


def test_help_has_examples_and_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from curri_plugins.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {{"torch", "numpy", "datasets", "matplotlib"}} & sys.modules.keys()
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.count("examples:\n  curri ") == len(COMMANDS)


def test_a_saved_data_set_with_a_column_of_labels(curri):
    tiny.pairs(4, p=["0,5"] * 4).save_to_disk("saved")
    flags = ["--label_column", "p", "--no_curriculum", "--reference_policy", "fixed", "--num_train_epochs", 2]
    trained = curri(*TRAIN[:-1], "saved", *flags, "--learning_rate", 0.1, "--optim", "sgd", "--output_dir", "out")
    assert trained["metrics"]["train_loss"] == pytest.approx(math.log(2))  # Even labels give no gradient.


@pytest.mark.slow
def test_an_online_run_is_evaluated_as_chats_and_its_evaluations_go_with_it(curri):
    judge = ["--judge", "tests.tiny:likes_a", "--max_new_tokens", 3]
    flags = [*TRAIN, *judge, "--chat", "--test_size", 0.25, "--output_dir", "out", "--max_steps", 1]
    flags += ["--prompt_scorer", "length", "--reference_policy", "fixed"]
    curri(*flags)
    assert curri("evaluate", "out", *judge)["win_rate"]["count"] == 3
    Path("prompts.txt").write_text("a\n")
    assert curri("evaluate", "out", "prompts.txt", *judge)["samples"][0]["prompt"] == [{"role": "user", "content": "a"}]
    curri(*flags)
    assert "win rate (a tie counts half)" not in Path(curri("report", "out")["report"]).read_text()
    assert len([*Path("out").glob("_earlier/1/_curri/evaluations/*.json")]) == 2


def test_a_launchers_flags_go_to_that_launcher(monkeypatch):
    assert launcher_for([], []) is None
    assert launcher_for(["--nproc_per_node", "2"], [])[2] == "torch.distributed.run"
    *_, module, flag, path = launcher_for(["--accelerate_config", "zero3"], [])
    assert (module, flag, Path(path).is_file()) == ("accelerate.commands.launch", "--config_file", True)
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert launcher_for(["--nproc_per_node", "2"], []) is None


@pytest.mark.slow
def test_a_kl_target_is_a_flag_and_the_checkpoint_keeps_it(curri):
    train = ("train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv", "--output_dir", "out")
    train += ("--max_steps", 12, "--save_steps", 6)
    kl = curri(*train, "--target_kl", "1e-2")["metrics"]["curri/kl_to_start"]
    assert 1e-3 < kl < 2e-2
    assert curri(*train, "--resume_from_checkpoint", "out/checkpoint-6")["metrics"]["curri/kl_to_start"] == kl


@pytest.mark.slow
def test_training_is_watched_and_max_kl_is_the_references_budget_too(curri):
    train = ("train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv", "--output_dir", "out")
    train += ("--max_steps", 4, "--learning_rate", 0.01, "--no_curriculum")
    assert curri(*train)["metrics"]["curri/kl_to_start"] > 0
    assert tiny.plan("out")["settings"]["dataset"] == "ranked.csv"
    assert "curri/kl_to_start" not in curri(*train, "--no_health")["metrics"]
    assert (
        curri(*train, "--reference_policy", "kl_adaptive", "--max_kl", 0.001, "--health_every", 2, "--health_stop")[
            "steps"
        ]
        == 2
    )
    assert tiny.plan("out")["settings"]["reference_policy"]["max_kl"] == 0.001
    assert curri("evaluate", "out", "ranked.csv", "--max_new_tokens", 1, "--grid", 1, 1)["step"] == 2
    assert "has no effect" in curri(*train, "--no_health", "--max_kl", 1, "--sync_ref_model", status=2)
    assert "has no effect" in curri(*train, "--no_health", "--health_stop", status=2)
    assert "has no effect" in curri(*train, "--no_health", "--max_kl", 1, "--reference_policy", "fixed", status=2)
