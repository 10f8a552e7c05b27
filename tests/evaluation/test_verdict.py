import json
from dataclasses import replace

import pytest

from curri_plugins.evaluation.report.figures import evaluation_rows
from curri_plugins.evaluation.report.runs import RunFiles, read_evaluation
from curri_plugins.evaluation.report.verdict import describe_health, judge_evaluation, judge_run
from curri_plugins.evaluation.statistics import length_controlled, rate

WON = list(enumerate([1.0] * 14 + [0.5] * 60 + [0.0]))
BETTER = {"prompts": 75, "preference_accuracy": rate(WON)}
WARNINGS = [
    {"event": "health", "step": 2, "check": "chosen_falling", "message": "They fall."},
    {"event": "kl_overshoot", "step": 3, "message": "It is far."},
]


def watched(*events, repetition=0.1, troubles=()):
    start = {"step": 0, "kl": 0.0, "repetition": repetition, "troubles": []}
    end = {"step": 8, "kl": 0.36, "repetition": repetition, "troubles": list(troubles)}
    return replace(RunFiles.empty("run"), events=list(events), health=[start, end], evaluations={"final": BETTER})


def kept(step):
    return {"event": "best_model", "step": step, "chosen_on": "held_out"}


@pytest.mark.parametrize(
    "run",
    [
        watched(*WARNINGS),
        watched(*WARNINGS, troubles=["repetition"]),
        watched(*WARNINGS, kept(0)),
        watched(*WARNINGS, {"event": "health", "step": 8, "check": "idle", "message": "The model did not change."}),
    ],
    ids=["sound", "degenerate", "initial weights", "unchanged"],
)
def test_every_warning_is_named_and_fails_the_gate(run):
    named = "Health warnings: chosen_falling at step 2, kl_overshoot at step 3"
    assert named in describe_health(run)
    assert named in judge_run(run).text
    assert not judge_run(run).passed


def test_a_sound_and_better_run_passes_and_its_kl_says_what_it_measures():
    verdict = judge_run(watched())
    assert (verdict.passed, verdict.level, verdict.title) == (True, "good", "Better than its baseline")
    assert "on 75 prompts: 14 wins, 60 ties, 1 loss" in verdict.text
    assert "0.36 nats per token from the initial model (KL on its samples for training prompts" in verdict.text
    rows = dict(evaluation_rows({"temperature": 0.1, "kl": {"per_token": 0.064, "per_sequence": 2}}))
    assert rows["KL to the baseline"].endswith("on its answers to these prompts, at temperature 0.1")


@pytest.mark.parametrize(("model", "caveats"), [(0.25, ("truncated",)), (0.08, ())])
def test_a_model_whose_answers_stop_ending_fails_the_gate(model, caveats):
    evaluation = BETTER | {"prompts": 75, "truncated_share": {"model": model, "baseline": 0.04}}
    verdict = judge_run(replace(watched(), evaluations={"final": evaluation}))
    assert (verdict.outcome, verdict.caveats, verdict.passed) == ("better", caveats, not caveats)


def test_samples_that_looped_from_the_start_are_not_called_free_of_repetition():
    assert "92% of a sample repeats itself (92% at the start)" in describe_health(watched(repetition=0.92))
    assert "no repetition" in describe_health(watched())


def test_a_run_that_kept_its_initial_weights_says_so_whatever_came_later():
    run = watched(kept(0), troubles=["repetition"])
    assert (run.kept_step, run.kept_kl) == (0, 0)
    assert describe_health(run) == (
        "The initial weights were kept, because training showed no gain on the held-out prompts."
    )
    assert judge_run(run).outcome == "initial_weights"


@pytest.mark.parametrize(("gap", "expected"), [(10, "longer"), (-10, "better"), (0, "better")])
def test_wins_by_longer_answers_must_hold_at_equal_lengths(gap, expected):
    evaluation = {
        "win_rate": rate(WON),
        "length_controlled_win_rate": length_controlled(WON, [gap] * 14 + [0] * 61),
        "length": {"model": 30 + gap * 14 / 75, "baseline": 30},
    }
    assert judge_evaluation(evaluation, None).outcome == expected


def stored(folder, version, **evaluation):
    (path := folder / "final.json").write_text(json.dumps({"version": version, **evaluation}))
    return read_evaluation(path)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_evaluation_gets_todays_verdict_from_its_counts(tmp_path, version):
    counts = {"rate": 44 / 75, "interval": [0.47, 0.69], "count": 75, "wins": 14, "ties": 60, "losses": 1}
    found = stored(tmp_path, version, prompts=77, win_rate=counts | {"unscored": 2, "by_cell": {"1,1": counts}})
    assert found["win_rate"]["interval"] == found["win_rate"]["by_cell"]["1,1"]["interval"] == rate(WON)["interval"]
    assert judge_evaluation(found, None).passed


def test_stored_counts_of_pairs_are_not_taken_for_prompts(tmp_path):
    pairs = {"rate": 44 / 75, "interval": [0.47, 0.69], "count": 225, "wins": 42, "ties": 180, "losses": 3}
    verdict = judge_evaluation(stored(tmp_path, 2, prompts=75, preference_accuracy=pairs), None)
    assert (verdict.outcome, "evaluate again" in verdict.text) == ("no_difference", True)
    assert judge_evaluation(stored(tmp_path, 2, prompts=5, preference_accuracy=pairs), None).outcome == (
        "too_few_prompts"
    )
    ours = pairs | {"by_prompt": {str(prompt): value for prompt, value in WON}}
    assert judge_evaluation(stored(tmp_path, 3, prompts=75, preference_accuracy=ours), None).passed
    against_another_run = {
        "preference_accuracy": ours,
        "baseline_preference_accuracy": pairs | {"by_prompt": dict.fromkeys(ours["by_prompt"], 1)},
        "preference_accuracy_difference": {"mean": -31 / 75, "interval": [-0.5, -0.3]},
    }
    verdict = judge_evaluation(stored(tmp_path, 3, prompts=75, **against_another_run), None)
    assert (verdict.outcome, "0 wins, 14 ties, 61 losses" in verdict.text) == ("worse", True)


def test_repetition_in_a_stored_evaluation_is_reported(tmp_path):
    found = stored(tmp_path, 3, **BETTER, repetition={"model": 0.92, "baseline": 0.9}, degenerate=False)
    assert judge_evaluation(found, None).caveats == ("repetitive",)
