"""The files of a folder are read together only if they belong to one run."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from curri_plugins import CurriError, HealthCallback
from curri_plugins.training.run import Run
from tests import tiny

TRAIN = ("train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv", "--output_dir", "out")
TRAIN += ("--learning_rate", 0.01, "--per_device_train_batch_size", 2, "--test_size", 0.25)
EVALUATE = ("--max_new_tokens", 2)


def weights(folder):
    return tiny.weights(AutoModelForCausalLM.from_pretrained(folder))


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): hash(path.read_bytes()) for path in paths}


@pytest.fixture
def killed(curri, monkeypatch):
    """Runs a command up to the end of its third step."""

    def run(*argv):
        with monkeypatch.context() as patch:
            patch.setattr(Run, "after_step", interrupting)
            curri(*argv, status=130)

    def interrupting(self, control, stock=Run.after_step):
        if self.context.state.global_step > 2:
            raise KeyboardInterrupt
        stock(self, control)

    return run


def test_everything_carries_the_id(curri):
    curri(*TRAIN)
    curri("evaluate", "out", *EVALUATE)
    run = json.loads(Path("out/_curri/run.json").read_text())["id"]
    paths = ["curri_model.json", "checkpoint-5/curri_model.json", "checkpoint-5/curri/state.json"]
    for path in [*(Path("out", name) for name in paths), *Path("out/_curri/evaluations").iterdir()]:
        assert json.loads(path.read_text())["run"] == run
    assert {row["run"] for row in tiny.lines(Path("out/_curri/held_out.jsonl"))} == {run}


def test_a_second_run_sets_the_first_aside_whole_and_leaves_the_users_files(curri):
    curri(*TRAIN, "--use_peft")
    curri("evaluate", "out", *EVALUATE)
    first = contents("out")
    Path("out/notes.txt").write_text("mine")
    curri(*TRAIN)
    assert contents("out/_earlier/1") == first
    assert Path("out/notes.txt").exists()
    assert curri("export", "out", "second")["merged"] is False
    assert tiny.same(weights("second"), weights("out/checkpoint-5"))
    assert curri("export", "out/_earlier/1", "first")["merged"] is True
    assert "preference accuracy" in Path("first/README.md").read_text().partition("## Held-out")[2]
    assert "preference accuracy" not in Path("second/README.md").read_text().partition("## Held-out")[2]


@pytest.mark.slow
def test_a_killed_run_resumes_from_its_own_checkpoint(curri, killed):
    second = (*TRAIN, "--beta", 0.5, "--save_steps", 2)
    curri(*second, "--output_dir", "unbroken")
    curri(*TRAIN)
    killed(*second)
    curri(*second, "--resume_from_checkpoint", "true")
    assert tiny.same(weights("out"), weights("unbroken"))


def test_a_model_is_read_only_with_its_own_split(curri, killed):
    curri(*TRAIN)
    killed(*TRAIN, "--seed", 1)
    assert "No model is saved in out" in curri("evaluate", "out", *EVALUATE, status=2)
    assert "trained_on" not in curri("evaluate", "out/_earlier/1", *EVALUATE)
    shutil.copytree("out/_earlier/1/checkpoint-5", "out/checkpoint-5")
    assert "_earlier/1" in curri("evaluate", "out/checkpoint-5", *EVALUATE)["data"]


def test_a_model_that_stock_trl_saved_over_ours_does_not_get_our_split(curri):
    curri(*TRAIN)
    stock = tiny.trainer("out")
    stock.train()
    stock.save_model()
    assert "no data to evaluate on" in curri("evaluate", "out", "--baseline", "model", *EVALUATE, status=2)


def test_a_baseline_that_has_moved_is_asked_for(curri):
    curri(*TRAIN)
    Path("model").rename("moved")
    assert "current path as --baseline" in curri("evaluate", "out", *EVALUATE, status=2)
    assert curri("evaluate", "out", "--baseline", "moved", *EVALUATE)["baseline"] == "moved"


@pytest.mark.parametrize("output_dir", ["model", "./model/", "link"])
def test_the_starting_model_is_never_overwritten(curri, output_dir):
    Path("link").symlink_to("model")
    before = contents("model")
    assert "a model that the run reads" in curri(*TRAIN, "--output_dir", output_dir, status=2)
    with pytest.raises(CurriError, match="a model that the run reads"):
        tiny.trainer(output_dir, HealthCallback(), policy=AutoModelForCausalLM.from_pretrained("model")).train()
    assert contents("model") == before


def test_a_judge_is_not_moved_aside(curri):
    tiny.model(auto=AutoModelForSequenceClassification, num_labels=1).save_pretrained("out")
    tiny.tokenizer().save_pretrained("out")
    assert "a model that the run reads" in curri(*TRAIN, "--judge", "./out", status=2)
    assert Path("out/model.safetensors").exists()


@pytest.mark.slow
def test_the_baseline_is_followed_to_where_it_was_set_aside(curri):
    curri(*TRAIN)
    curri(*TRAIN, "--model_name_or_path", "out", "--output_dir", "second")
    expected = curri("evaluate", "second", *EVALUATE)
    curri(*TRAIN, "--seed", 1)
    found = curri("evaluate", "second", *EVALUATE)
    assert (found["baseline"], found["kl"]) == ("out/_earlier/1", expected["kl"])
    shutil.rmtree("out/_earlier")
    assert "have since been replaced" in curri("evaluate", "second", *EVALUATE, status=2)


def test_a_resume_takes_the_epochs_and_the_split_that_it_does_not_name(curri):
    curri(*TRAIN, "--num_train_epochs", 0.7, "--save_steps", 2, "--output_dir", "unbroken")
    assert curri(*TRAIN[:-2], "--resume_from_checkpoint", "unbroken/checkpoint-2")["steps"] == 4
    assert tiny.same(weights("out"), weights("unbroken"))
