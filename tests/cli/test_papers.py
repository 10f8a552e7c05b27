"""Every line of the manual's table of the papers' methods runs, and does something that no other line does."""

import json
import re
import shlex
from pathlib import Path

import pytest

from curri_plugins.curriculum.model_scorers import CompletionSampler
from curri_plugins.recipes import builder
from curri_plugins.training.callback import collect_config

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = re.split(r"^## ", (ROOT / "docs" / "papers.md").read_text(), flags=re.MULTILINE)[1:]
LINES = [
    shlex.split(re.search(r"^curri .*", section, re.MULTILINE)[0])[1:]
    + shlex.split(flags.replace("`", "").replace("nothing", ""))
    for section in SECTIONS
    for flags in re.findall(r"^\|[^|]+\| (`[^|]+`|nothing) \|", section, re.MULTILINE)
]
TRAINING = [line for line in LINES if line[0] == "train"]
TINY = "--model_name_or_path model --output_dir out --max_steps 2 --gradient_accumulation_steps 1 --save_strategy no"
TINY += " --bf16 false"


class Built(Exception):
    pass


def shrunk(line):
    line = [re.sub(r"my/\w+", "model", word) for word in line]
    extra = ["--judge", "tests.tiny:likes_a", "--max_new_tokens", 3] if line[2] == "samplers" else []
    return [*line, *TINY.split(), *extra, "--gradient_checkpointing", "false"]


def test_each_line_builds_a_run_that_no_other_line_builds(curri, monkeypatch):
    def describe(recipe, training, evaluation, callbacks):
        config = collect_config(callbacks)
        config.settle_defaults(False, None)
        runs.append(json.dumps([config.describe(), recipe.args.loss_type, training.column_names, len(training)]))
        raise Built

    runs = []
    monkeypatch.setattr(builder, "build_trainer", describe)
    for line in TRAINING:
        with pytest.raises(Built):
            curri(*shrunk(line))
        for flag in {"--ordering", "--sampler", "--reference_policy", "--prompt_scorer"} & set(line):
            name = re.match(r"(?:\{name: )?(\w+)", line[line.index(flag) + 1])[1]
            assert f'"name": "{name}"' in runs[-1]
    assert len(set(runs)) == len(TRAINING) == 30


@pytest.mark.parametrize(
    "line",
    [
        line if len(line) < 7 or "--listwise" in line else pytest.param(line, marks=pytest.mark.slow)
        for line in TRAINING
    ],
    ids=lambda line: " ".join(line[5:]) or line[2],
)
@pytest.mark.matrix
def test_a_line_trains(curri, monkeypatch, line):
    stock = CompletionSampler.__init__
    monkeypatch.setattr(CompletionSampler, "__init__", lambda self, _, __, *rest: stock(self, 2, 2, *rest))
    has_default_policy = line[2] == "curriculum" and "--reference_policy" not in line
    quick = ["--reference_policy", "{name: kl_adaptive, batches: 1, max_new_tokens: 1}"] if has_default_policy else []
    found = curri(*shrunk(line), *quick)
    assert found["steps"] == 2
    assert found["metrics"]["train_loss"] > 0


def test_each_bandit_converges_along_a_path_of_its_own(curri):
    results = [curri(*line) for line in LINES if line[0] == "bandit"]
    assert all(values[-1] < values[0] for result in results for values in result.values())
    assert len({json.dumps(result) for result in results}) == 5
