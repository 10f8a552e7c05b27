import json
import re
import subprocess
import sys

import pytest
from transformers import AutoModelForSequenceClassification

from curri_plugins.cli import demo
from curri_plugins.cli.main import main
from tests import tiny


def test_the_module_runs_as_the_command():
    done = subprocess.run(
        [sys.executable, "-m", "curri_plugins", "plugins"], capture_output=True, text=True, check=True
    )
    assert "pair_sampler\n  mix_p\n" in done.stdout


@pytest.fixture
def tiny_demo(tmp_path, monkeypatch):
    tiny.model("gpt2").save_pretrained(tmp_path / "POLICY")
    tiny.model("gpt2", auto=AutoModelForSequenceClassification, num_labels=2).save_pretrained(tmp_path / "JUDGE")
    for name in ("POLICY", "JUDGE"):
        tiny.tokenizer().save_pretrained(tmp_path / name)
        monkeypatch.setattr(demo, name, str(tmp_path / name))


@pytest.mark.usefixtures("tiny_demo")
@pytest.mark.slow
def test_the_demo_reports_what_its_run_did(tmp_path, capsys):
    assert main(["demo", "--quick", "--all_methods", "--output-dir", str(tmp_path / "run")]) == 0
    out = capsys.readouterr().out
    assert re.search(r"before: [+-]\d.*\n +after: [+-]\d", out)
    assert f"Reference updates: {len(tiny.events(tmp_path / 'run', 'reference_update'))}" in out
    assert f"{tiny.events(tmp_path / 'run', 'round')[1]['mixed_share']:.0%} in round 2" in out


@pytest.mark.usefixtures("tiny_demo")
def test_by_default_the_demo_has_four_responses_judged_against_a_fixed_reference(tmp_path, capsys, monkeypatch):
    judged, judge = [], demo.RewardModel.__call__
    monkeypatch.setattr(demo.RewardModel, "__call__", lambda *given: judged.extend(given[1]) or judge(*given))
    assert main(["demo", "--quick", "--json", "--output-dir", str(tmp_path / "run")]) == 0
    printed = capsys.readouterr()
    assert judged.count(demo.prompts_about(demo._TRAINING_SUBJECTS)[0]) == 2 * 4
    assert "step 8/8  round 2" in printed.err
    assert json.loads(printed.out).items() >= {"reference_updates": [], "mixed_share": [0, 0]}.items()


def test_the_demo_without_a_hub_fails_in_one_line(capsys):
    assert main(["demo"]) == 2
    assert re.fullmatch(r"curri: error: The demo downloads .*\n", capsys.readouterr().err)


def test_the_demos_held_out_prompts_are_not_trained_on():
    assert not {*demo.prompts_about(demo._TRAINING_SUBJECTS)} & {*demo.prompts_about(demo._HELD_OUT_SUBJECTS)}
