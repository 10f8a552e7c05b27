"""Every line of the manual's table of the papers' methods runs, and does something that no other line does."""

import json
import re
import shlex
from pathlib import Path

import pytest

from curri_plugins.curriculum.model_scorers import CompletionSampler
from tests import tiny

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = re.split(r"^## ", (ROOT / "docs" / "papers.md").read_text(), flags=re.MULTILINE)[1:]
LINES = [
    shlex.split(re.search(r"^curri .*", section, re.MULTILINE)[0])[1:]
    + shlex.split(flags.replace("`", "").replace("nothing", ""))
    for section in SECTIONS
    for flags in re.findall(r"^\|[^|]+\| (`[^|]+`|nothing) \|", section, re.MULTILINE)
]
TINY = "--model_name_or_path model --output_dir out --max_steps 2 --gradient_accumulation_steps 1 --save_strategy no"
TINY += " --bf16 false"


def test_the_lines_are_found_and_differ():
    assert len({*map(tuple, LINES)}) == len(LINES) == 35


@pytest.mark.parametrize("line", LINES, ids=lambda line: " ".join(line[5:]) or line[2])
def test_a_line_runs(curri, monkeypatch, line):
    if line[0] == "bandit":
        assert all(values[-1] < values[0] for values in curri(*line).values())
        return
    stock = CompletionSampler.__init__
    monkeypatch.setattr(CompletionSampler, "__init__", lambda self, _, __, *rest: stock(self, 2, 2, *rest))
    line = [re.sub(r"my/\w+", "model", word) for word in line]
    online = line[2] == "samplers"
    extra = ["--judge", "tests.tiny:likes_a", "--max_new_tokens", 3] if online else []
    if not online and "--reference_policy" not in line:
        extra = ["--reference_policy", "{name: kl_adaptive, batches: 1, max_new_tokens: 1}"]
    found = curri(*line, *TINY.split(), *extra, "--gradient_checkpointing", "false")
    assert found["steps"] == 2
    assert found["metrics"]["train_loss"] > 0
    settings = json.dumps(tiny.plan("out")["settings"])
    for flag in {"--ordering", "--sampler", "--picker", "--reference_policy", "--prompt_scorer"} & set(line):
        name = re.match(r"(?:\{name: )?(\w+)", line[line.index(flag) + 1])[1]
        assert f'"name": "{name}"' in settings
