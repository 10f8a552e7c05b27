"""What `curri evaluate` and `curri report` tell a team that gates a release on them."""

import inspect
import json
import shutil
from pathlib import Path

import pytest

from curri_plugins import evaluate
from curri_plugins.base import files, identity
from curri_plugins.cli.main import main
from curri_plugins.recipes.settings import DATA
from tests import tiny
from tests.evaluation import many

TRAIN = ("train", "--model_name_or_path", "model", "--dataset_name", "pairs.jsonl", "--output_dir", "out")
TRAIN += ("--learning_rate", 1e-3, "--test_size", 0.5, "--num_train_epochs", 1, "--save_steps", 2)
SHORT = ("--max_new_tokens", 2)
UNTRAINED = ("evaluate", "model", "--baseline", "model", "--grid", 1, 1, *SHORT)


@pytest.fixture
def trained(curri):
    """A run of three steps in `out`, which has learnt the task of its 24 held-out prompts and of `new.jsonl`."""
    pairs = many.pairs(72)
    pairs.select(range(48)).to_json("pairs.jsonl")
    pairs.select(range(48, 72)).to_json("new.jsonl")
    curri(*TRAIN)


@pytest.fixture
def printed(capsys):
    """Runs a command without --json, and returns its exit status and its output."""

    def run(*argv):
        capsys.readouterr()
        return main([*map(str, argv)]), capsys.readouterr().out

    return run


def keep(step):
    """Leave the files of a run that chose the weights of `step` by its held-out prompts."""
    files.append_lines(
        Path("out/_curri/events.jsonl"), [{"event": "best_model", "step": step, "chosen_on": "held_out"}]
    )
    shutil.copy(f"out/checkpoint-{step}/model.safetensors" if step else "model/model.safetensors", "out")
    identity.record_model(Path("out"), identity.run_id(Path("out/_curri")), step=step)


@pytest.mark.usefixtures("trained")
def test_both_commands_print_one_verdict_and_gate_on_it(curri, printed):
    assert printed("report", "out", "--gate")[0] == 1
    verdict = curri("evaluate", "out", *SHORT, "--gate")["verdict"]
    assert (verdict["passed"], verdict["outcome"], verdict["caveats"]) == (True, "better", [])
    assert "on 24 prompts: 24 wins, 0 ties, 0 losses" in verdict["text"]
    status, text = printed("report", "out", "--gate")
    assert (status, text.splitlines()[0]) == (0, f"out: Better than its baseline. {verdict['text']}")

    status, text = printed("evaluate", "out", *SHORT, "--limit", 5, "--gate")
    assert (status, "Too few prompts for a verdict. " in text) == (1, True)
    assert curri("report", "out")["verdict"]["outcome"] == "too_few_prompts"


@pytest.mark.usefixtures("trained")
def test_figures_from_the_prompts_that_chose_the_weights_are_marked(curri, printed):
    assert curri("evaluate", "out/checkpoint-2", *SHORT)["verdict"]["passed"]
    keep(2)
    assert curri("report", "out")["verdict"]["caveats"] == ["chose_weights"]
    found = curri("evaluate", "out", *SHORT)
    assert (found["step"], found["chose_weights"], found["verdict"]["passed"]) == (2, 24, False)
    assert found["verdict"]["title"] == "Better than its baseline, but these prompts chose its weights"
    shutil.copy("out/_curri/held_out.jsonl", "copy.jsonl")
    accuracy = next(line for line in printed("evaluate", "out", "copy.jsonl", *SHORT)[1].splitlines() if "%" in line)
    assert "optimistic, since these prompts were used to choose the best weights" in accuracy
    assert curri("evaluate", "out", "new.jsonl", *SHORT)["verdict"]["passed"]
    assert "chose_weights" not in curri("evaluate", "out/checkpoint-3", *SHORT)


@pytest.mark.usefixtures("trained")
def test_a_run_that_kept_its_initial_weights_is_evaluated_at_step_0(curri):
    keep(0)
    found = curri("evaluate", "out", *SHORT)
    assert (found["step"], found["verdict"]["outcome"]) == (0, "initial_weights")
    reported = curri("report", "out")["verdict"]
    assert reported == {"run": "out", **found["verdict"]}
    assert reported["title"] == "The initial weights were kept"
    assert reported["text"].startswith("Training showed no gain on the held-out prompts.")


def test_every_data_flag_of_train_reaches_the_evaluation(curri):
    assert set(DATA) <= inspect.signature(evaluate).parameters.keys()
    tiny.pairs(6, level=[7] * 6).to_json("pairs.jsonl")
    flags = ("--filters", "{name: score_gap, least: 3}", "--keep", "level", "--judge", f"{__name__}:by_level")
    found = curri(*UNTRAINED, "--dataset_name", "pairs.jsonl", "--dataset_streaming", *flags)
    assert (found["prompts"], found["reward"]["model"]) == (2, 7)


def by_level(level, **_):
    return level


@pytest.mark.parametrize("flags", [(), ("--dataset_streaming",)])
def test_a_configuration_and_a_split_are_chosen_as_in_train(curri, flags):
    configs = []
    for name, size in (("small", 2), ("large", 3)):
        paths = {split: f"{name}-{split}.jsonl" for split in ("train", "test")}
        tiny.pairs(size + 4).to_json(Path("data", paths["train"]))
        tiny.pairs(size).to_json(Path("data", paths["test"]))
        configs.append({"config_name": name, "data_files": [{"split": k, "path": v} for k, v in paths.items()]})
    Path("data/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    chosen = ("--dataset_name", "data", "--dataset_config", "large", "--dataset_test_split", "test")
    assert curri(*UNTRAINED, *chosen, *flags)["prompts"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("ranked.csv", "--dataset_name", "prompts.txt"), "named twice"),
        (("ranked.csv", "--dataset_config", "small"), "Remove --dataset_config"),
        (("ranked.csv", "--filters", "{name: score_gap, least: 99}"), "no usable pair"),
        (("prompts.txt", "--filters", "duplicate"), "has no effect"),
    ],
)
def test_a_data_flag_that_cannot_work_is_refused(curri, flags, message):
    Path("prompts.txt").write_text("a\n")
    assert message in curri("evaluate", "model", *flags, "--baseline", "model", status=2)
