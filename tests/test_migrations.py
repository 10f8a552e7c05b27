"""What a release has stored must open whole. A fixture is never rewritten: a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from curri_plugins import CurriError, CurriWarning, evaluate, load_preferences, score_prompts
from curri_plugins.base import files
from curri_plugins.cli.main import main
from curri_plugins.evaluation.report.page import write_report
from curri_plugins.judges.client import VerdictCache
from curri_plugins.models.generation.engine import Engine
from curri_plugins.sampling.rounds import read_groups
from tests import scenarios, stored_runs, stored_steered_runs, tiny

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("v*"))
RUNS = [run for fixture in FIXTURES for run in sorted(fixture.glob("runs/*"))]
V1 = FIXTURES[0]
# These runs had a fault of their release, and go on without it. The changelog lists the corrections.
CORRECTED = {"v1-history", "v1-folder", "v2-bare", "v2-contrary", "v2-recommended", "v2-stored_groups"}


def name_of(run):
    return f"{run.parents[1].name}-{run.name}"


def resume(run, checkpoint, *flags):
    if run.name in stored_runs.SCRIPTS:
        stored_runs.script(run.name, "out").train(checkpoint)
    else:
        command = stored_runs.command(run.name)
        if run.name == "judged":  # Format 2 guessed the format, which now has to be given.
            command[command.index("./judge")] = "{name: reward_model, model: ./judge, input_format: chat}"
        assert main([*command, "--resume_from_checkpoint", checkpoint, *flags]) == 0


def starting_model():
    return AutoModelForCausalLM.from_pretrained(V1 / "model")


def build(folder, **args):
    """The run that the fixture is a checkpoint of, after the first of its four steps."""
    plugins = {"reference_policy": {"name": "interval", "every": 1}}
    return scenarios.build(folder, online=2, lora=True, rows=8, plugins=plugins, policy=starting_model(), **args)


def evaluated(cache):
    options = {"tokenizer": tiny.tokenizer(), "max_new_tokens": 3, "prompt_scorer": "length", "cache_dir": cache}
    return evaluate(starting_model(), starting_model(), tiny.pairs(4), tiny.likes_a, **options)


def test_the_current_format_has_a_fixture():
    assert FIXTURES[-1].name == f"v{files.FORMAT_VERSION}"


def test_a_stored_checkpoint_resumes(tmp_path):
    shutil.copytree(V1 / "checkpoint-1", tmp_path / "checkpoint-1")
    trainer = build(tmp_path)
    watch = tiny.Watch(trainer)
    trainer.train(resume_from_checkpoint=True)
    expected = json.loads((V1 / "expected.json").read_text())
    assert watch.steps == expected["steps"][1:]
    assert tiny.logged(trainer, "curri/reference_updates") == [1, 2, 3, 4]
    assert tiny.logged(trainer)[:2] == pytest.approx(expected["losses"][:2], abs=1e-4)
    events = [event for event in tiny.lines(tmp_path / "_curri" / "events.jsonl") if event["event"] != "kl_to_start"]
    assert events == tiny.lines(V1 / "_curri" / "events.jsonl")  # Format 1 did not bound the reference's distance.
    plans = [tiny.plan(folder)["traversals"] for folder in (tmp_path, V1)]
    assert plans[0] == plans[1]
    assert len(read_groups(V1 / "_curri" / "rounds" / "round-0001.jsonl")) == 8


@pytest.mark.parametrize("run", RUNS, ids=name_of)
@pytest.mark.matrix
def test_every_kind_of_run_resumes_to_its_own_losses(run, tmp_path, monkeypatch):
    """And again from a checkpoint of the resumed run."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "out")
    stored = stored_runs.losses(run)
    resume(run, "out/checkpoint-2")
    losses = stored_runs.losses("out")
    if name_of(run) in CORRECTED:
        assert losses[:2] == stored[:2]
        assert losses[2:] != pytest.approx(stored[2:], abs=2e-5)
    else:
        assert losses == pytest.approx(stored, abs=2e-5)
        assert len(tiny.plan("out")["traversals"]) == len(tiny.plan(run)["traversals"])
    resume(run, "out/checkpoint-4")
    assert stored_runs.losses("out") == pytest.approx(losses, abs=1e-6)
    if run.name == "split":
        assert tiny.lines(Path("out/_curri/held_out.jsonl")) == tiny.lines(run / "_curri" / "held_out.jsonl")
    assert f"step {len(stored)} of {len(stored)}<" in write_report([run], tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("test_size", "evaluates"), [("0.5", False), ("0.25", True)])
@pytest.mark.matrix
def test_a_checkpoint_without_its_runs_folder_is_not_evaluated_on_what_it_trained_on(
    tmp_path, monkeypatch, capsys, test_size, evaluates
):
    """It does not say what it held out, so only the same split is safe."""
    monkeypatch.chdir(tmp_path)
    run = FIXTURES[2] / "runs" / "split"
    shutil.copytree(run / "checkpoint-2", "out/checkpoint-2")
    for checkpoint in ("out/checkpoint-2", "out/checkpoint-4"):
        resume(run, checkpoint, "--test_size", test_size)
        assert bool(tiny.metrics("out", "eval_loss")) == Path("out/_curri/held_out.jsonl").exists() == evaluates
        assert ("may have been trained on" in capsys.readouterr().err) != evaluates


@pytest.mark.parametrize("kind", stored_steered_runs.KINDS)
@pytest.mark.parametrize("fixture", FIXTURES[2:], ids=lambda path: path.name)
@pytest.mark.matrix
def test_a_kl_target_goes_on_from_its_stored_rate_and_estimates(tmp_path, fixture, kind):
    stop, target = stored_steered_runs.STOP, stored_steered_runs.TARGET
    checkpoint = shutil.copytree(fixture / f"steered_{kind}" / f"checkpoint-{stop}", tmp_path / f"checkpoint-{stop}")
    (trainer := stored_steered_runs.script(kind, tmp_path)).train(str(checkpoint))
    before, after = tiny.logged(trainer, "learning_rate")[stop - 1 : stop + 1]
    assert before / 3 < after < 3 * before
    kls = tiny.logged(trainer, "curri/kl_to_start")
    assert target / 3 < kls[-1] <= max(kls) < 2 * target
    assert tiny.lines(tmp_path / "_curri" / "health.jsonl")[0]["step"] == 0


def test_a_script_whose_history_column_is_now_read_goes_on_with_it(tmp_path):
    data = load_preferences(list(tiny.pairs(6, history=[[["c", "d"]]] * 6)))
    with pytest.warns(CurriWarning, match="in a new order"):
        output = stored_runs.script("pairs", tmp_path, data).train(str(V1 / "runs" / "pairs" / "checkpoint-2"))
    assert output.global_step == 6


def test_rows_that_are_now_read_differently_are_planned_afresh(tmp_path):
    rows = load_preferences(tiny.rankings(8), "list")
    trainer = stored_runs.script("groups", tmp_path, rows)
    with pytest.warns(CurriWarning, match="corrects how it is read"):
        trainer.train(str(FIXTURES[2] / "runs" / "groups" / "checkpoint-2"))
    assert tiny.logged(trainer, "curri/reference_updates") == [0, 1, 1, 2, 2, 3]
    assert tiny.plan(tmp_path)["traversals"][-1]["steps"] == 4
    with pytest.raises(CurriError, match="other data"):
        stored_runs.script("groups", tmp_path).train(str(tmp_path / "checkpoint-4"))


def test_a_key_that_an_earlier_release_stored_is_not_shown(tmp_path):
    run = shutil.copytree(V1 / "runs" / "rounds", tmp_path / "out")
    for path in (run / "checkpoint-2" / "curri" / "state.json", run / "_curri" / "plan.json"):
        path.write_text(path.read_text().replace('"likes_a"', '"likes_a", "api_key": 31415926'))
    assert "31415926" not in write_report([run]).read_text()
    assert stored_runs.script("rounds", run).train(True).global_step == 6


def test_a_stored_cache_is_found(tmp_path, capsys):
    shutil.copy(V1 / "scores.sqlite", tmp_path)
    score_prompts(tiny.pairs(8), starting_model(), scenarios.SPREAD, tokenizer=tiny.tokenizer(), cache_dir=tmp_path)
    assert "8 of the 8 prompts are in the cache" in capsys.readouterr().out


def test_stored_logs_and_evaluations_are_reported(tmp_path):
    page = write_report([V1], tmp_path / "report.html").read_text()
    assert all(
        text in page
        for text in (
            "step 4 of 4<",
            'alt="Loss',
            "win rate (a tie counts half)",
            "prompt difficulty 1, pair difficulty 1",
        )
    )


def test_stored_answers_and_verdicts_are_found(tmp_path, monkeypatch):
    for name in ("evaluation.sqlite", "verdicts.sqlite"):
        shutil.copy(V1 / name, tmp_path)
    monkeypatch.setattr(Engine, "sample", None)
    stored = files.read_json(V1 / "_curri" / "evaluations" / "final.json")
    found = evaluated(tmp_path)["win_rate"]
    assert all(found[name] == stored["win_rate"][name] for name in ("rate", "wins", "ties", "losses"))
    assert VerdictCache("judge", tmp_path).get(["question"], None) == [7.5]


def test_a_log_may_end_in_half_a_line_but_not_be_newer(tmp_path):
    (tmp_path / "log").write_text('{"version": 1, "a": 1}\n{"version": 1, "a')
    assert files.read_lines(tmp_path / "log") == [{"a": 1}]
    (tmp_path / "log").write_text('{"version": 99}\n')
    with pytest.raises(CurriError, match="format version 99"):
        files.read_lines(tmp_path / "log")
