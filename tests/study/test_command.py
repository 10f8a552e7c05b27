import shlex
import shutil

import pytest

from benchmarks.study import page, solvable
from benchmarks.study.__main__ import PAGE, RESULTS, build_parser, main, plan
from benchmarks.study.arms import ARMS, BY_TASK
from benchmarks.study.results import Results
from benchmarks.study.settings import TASKS

SMALL = ["prompts=4", "batch_size=2", "held_out_prompts=2", "rounds=2", "snapshots=2", "complexity_samples=2"]
SMALL += ["tuning_seeds=1", "seeds=1"]


def study(folder, arms, *more, rates="[0.001]"):
    sizes = ["--set", *SMALL, f"learning_rates={rates}"]
    return main(["--tasks", "solvable", "--results", str(folder), "--arms", *arms, *sizes, *more])


def test_arms_have_equal_steps_and_judge_calls(tmp_path):
    assert study(tmp_path, ["dpo", "everything", "best_worst", "mix_p/half", "mix_p/step"], "--tune-only") == 0
    records = Results(tmp_path, "solvable").records
    assert [(record["steps"], record["judge_calls"]) for record in records] == [(8, 16)] * 3 + [(4, 16)] * 2


def test_the_test_is_read_after_the_search_and_a_stopped_study_goes_on(tmp_path, monkeypatch):
    read, measure = [], solvable.Game.measure
    monkeypatch.setattr(solvable.Game, "measure", lambda *given: read.append(given[2]) or measure(*given))
    study(tmp_path, ["dpo"], "--tune-only", rates="[1e-9,0.001]")
    assert read == ["validation"] * 2
    study(tmp_path, ["dpo"], rates="[1e-9,0.001]")
    results = Results(tmp_path, "solvable")
    *tuning, final = results.records
    assert final["learning_rate"] == max(tuning, key=lambda run: run["validation"]["objective"])["learning_rate"]
    assert final["seed"] not in [run["seed"] for run in tuning]

    results.path.write_bytes(results.path.read_bytes()[:-20])
    study(tmp_path, ["dpo"], rates="[1e-9,0.001]")
    *kept, again = Results(tmp_path, "solvable").records
    assert (kept, again | {"seconds": 0}) == (tuning, final | {"seconds": 0})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks solvable --set beta=0.2", "with beta=0.1, not 0.2. Give --results another folder"),
        ("--tasks solvable --model gpt2", "solvable has no setting 'model'"),
        ("--tasks solvable --set prompts=20", "a multiple of 32"),
        ("--tasks solvable --set seeds=many", "seeds='many'"),
        ("--tasks preferences", "Give --rankings"),
        ("--tasks preferences --rankings x.csv --arms mix_p", "stored responses only"),
    ],
)
def test_refusals(tmp_path, capsys, arguments, message):
    shutil.copytree(RESULTS, tmp_path, dirs_exist_ok=True)
    assert main([*arguments.split(), "--results", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("folder", "stored"), [(RESULTS, PAGE), (RESULTS / "longer", RESULTS / "longer" / PAGE.name)])
def test_the_page_has_the_tables_of_the_stored_results(tmp_path, folder, stored):
    page.write(folder, shutil.copy(stored, tmp_path / PAGE.name))
    assert (tmp_path / PAGE.name).read_text() == stored.read_text()


def test_the_commands_on_the_page_are_accepted():
    lines = [line for line in PAGE.read_text().replace("\\\n", "").splitlines() if line.startswith("python -m")]
    commands = [build_parser().parse_args(shlex.split(line, comments=True)[3:]) for line in lines]
    planned = [plan(task, options) for options in commands if not options.report_only for task in options.tasks]
    assert len(planned) > len(TASKS)


@pytest.mark.parametrize("task", TASKS)
def test_the_stored_study_is_whole_and_fair(task):
    results = Results(RESULTS, task)
    settings, stock = results.records[0]["settings"], results.find("dpo", "final")[0]
    assert {record["arm"] for record in results.records} == set(BY_TASK[task])
    for arm in BY_TASK[task]:
        tuning, final = results.find(arm, "tuning"), results.find(arm, "final")
        assert sorted(run["learning_rate"] for run in tuning) == sorted(
            settings["learning_rates"] * settings["tuning_seeds"]
        )
        assert not any("test" in run for run in tuning)
        assert sorted(run["seed"] for run in final) == list(range(TASKS[task].seeds))
        assert {(run["learning_rate"], run["steps"], run["judge_calls"]) for run in final} == {
            (results.best_rate(arm), stock["steps"] // (1 + ARMS[arm].half_steps), stock["judge_calls"])
        }
