"""What a release has stored must open whole. A fixture is never rewritten: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from curri_plugins import CurriError, evaluate, files, score_prompts
from curri_plugins.generation.engine import Engine
from curri_plugins.judges.verdicts import Verdicts
from curri_plugins.online.store import read_pairs
from curri_plugins.report.page import write_report
from tests import scenarios, tiny

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("v*"))


def starting_model(fixture):
    return AutoModelForCausalLM.from_pretrained(fixture / "model")


def build(fixture, folder, **args):
    """The run that the fixture is a checkpoint of, after the first of its four steps."""
    plugins = {"reference_policy": {"name": "interval", "every": 1}}
    return scenarios.build(folder, online=2, lora=True, rows=8, plugins=plugins, policy=starting_model(fixture), **args)


def evaluated(fixture, cache):
    options = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 3, "prompt_scorer": "length", "cache_dir": cache}
    return evaluate(starting_model(fixture), starting_model(fixture), tiny.pairs(4), tiny.likes_a, **options)


def test_the_current_format_has_a_fixture():
    assert FIXTURES[-1].name == f"v{files.FORMAT_VERSION}"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_checkpoint_resumes(fixture, tmp_path):
    shutil.copytree(fixture / "checkpoint-1", tmp_path / "checkpoint-1")
    trainer = build(fixture, tmp_path)
    watch = tiny.Watch(trainer)
    trainer.train(resume_from_checkpoint=True)
    expected = json.loads((fixture / "expected.json").read_text())
    assert watch.steps == expected["steps"][1:]
    assert tiny.logged(trainer, "curri/reference_updates") == [1, 2, 3, 4]
    assert tiny.logged(trainer)[:2] == pytest.approx(expected["losses"][:2], abs=1e-4)
    assert tiny.lines(tmp_path / "_curri" / "events.jsonl") == tiny.lines(fixture / "_curri" / "events.jsonl")
    plans = [files.read_json(folder / "_curri" / "plan.json")["traversals"] for folder in (tmp_path, fixture)]
    assert plans[0] == plans[1]
    assert len(read_pairs(fixture / "_curri" / "rounds" / "round-0001.jsonl")) == 8


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_a_stored_cache_is_found(fixture, tmp_path, capsys):
    shutil.copy(fixture / "scores.sqlite", tmp_path)
    score_prompts(
        tiny.pairs(8), starting_model(fixture), scenarios.SPREAD, tokenizer=tiny.tokenizer(), cache_dir=tmp_path
    )
    assert "8 of the 8 prompts are in the cache" in capsys.readouterr().out


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_logs_and_evaluations_are_reported(fixture, tmp_path):
    page = write_report([fixture], tmp_path / "report.html").read_text()
    assert all(text in page for text in ("step 4 of 4<", 'alt="Loss', "adjusted win rate", "cell (1,1)"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_stored_answers_and_verdicts_are_found(fixture, tmp_path, monkeypatch):
    for name in ("evaluation.sqlite", "verdicts.sqlite"):
        shutil.copy(fixture / name, tmp_path)
    monkeypatch.setattr(Engine, "sample", None)
    stored = files.read_json(fixture / "_curri" / "evaluations" / "final.json")
    assert evaluated(fixture, tmp_path)["win_rate"] == stored["win_rate"]
    assert Verdicts("judge", tmp_path).get(["question"], None) == [7.5]


def test_a_log_may_end_in_half_a_line_but_not_be_newer(tmp_path):
    (tmp_path / "log").write_text('{"version": 1, "a": 1}\n{"version": 1, "a')
    assert files.read_lines(tmp_path / "log") == [{"a": 1}]
    (tmp_path / "log").write_text('{"version": 2}\n')
    with pytest.raises(CurriError, match="format version 2"):
        files.read_lines(tmp_path / "log")
