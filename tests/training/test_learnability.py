"""Online DPO under the default curriculum: what the judge is asked about, and what reaches the model."""

from collections import Counter

import pytest

from curri_plugins import CurriculumCallback, CurriError, GroupCallback, OnlineSamplingCallback, online_dataset
from curri_plugins.base.errors import CurriWarning
from tests import rewarded, tiny
from tests.rewarded import Judge


def build(folder, judge, curriculum=None, every="step", sampler="mix_p", groups=False, **args):
    callbacks = [OnlineSamplingCallback(sampler, judge, resample_every=every, max_new_tokens=2)]
    callbacks += [curriculum or CurriculumCallback(), *([GroupCallback()] if groups else [])]
    settings = {"num_train_epochs": 5, "per_device_train_batch_size": 6} | args
    return tiny.trainer(folder, *callbacks, data=online_dataset(rewarded.prompts(24)), **settings)


@pytest.mark.parametrize(("sampler", "groups"), [("mix_p", False), ("best_worst", False), ("hybrid", True)])
@pytest.mark.parametrize("every", ["step", "epoch"])
def test_the_judge_is_asked_where_rewards_differ_and_the_model_trains_on_that(tmp_path, every, sampler, groups):
    trainer = build(tmp_path, judge := Judge(), None, every, sampler, groups)
    watch = tiny.Watch(trainer, paired=not groups)
    trainer.train()
    size = sum(len(rows) for _, rows, _ in judge.calls) // 120
    judged = [row for _, rows, _ in judge.calls for row in rows[::size]]
    assert every == "step" or sorted(judged[:24]) == list(range(24))
    assert Counter(map(Judge.topic, judged[48:]))["open"] > 45  # Of 72.
    assert set(watch.rows[-12:]) <= set(judged[-24:])
    assert groups or Counter(watch.rows) == Counter(judged)
    spent = [sum(window["responses"]) for window in tiny.events(tmp_path, "samples")]
    assert sum(spent) == 120 * size
    idle = tiny.lines(tmp_path / "_curri" / "prompts_without_signal.jsonl")
    assert [(line["row"], line["verdict"]) for line in idle] == [
        (row, f"too {Judge.topic(row)}") for row in sorted(set(judged)) if Judge.topic(row) != "open"
    ]
    assert tiny.logged(trainer, "curri/tied_share")[-1] < 0.51


def test_a_prompt_that_comes_twice_in_a_round_gets_other_responses(tmp_path):
    build(tmp_path, Judge(), every="epoch", num_train_epochs=3).train()
    pairs = [(p["row"], *p["chosen"]["token_ids"], *p["rejected"]["token_ids"]) for p in tiny.round_pairs(tmp_path, 3)]
    assert len({row for row, *_ in pairs}) < len(set(pairs)) == 24


@pytest.mark.parametrize("every", ["step", "epoch"])
def test_it_resumes_to_the_same_prompts(tmp_path, every):
    def run(folder, resume=None):
        trainer = build(tmp_path / folder, judge := Judge(), every=every, groups=True, num_train_epochs=3, save_steps=1)
        trainer.train(resume)
        return judge.calls, (tiny.logged(trainer), tiny.logged(trainer, "curri/tied_share"))

    calls, logs = run("whole")
    for step in (2, 3):
        later = [call for call in calls if call[0] >= step + (every == "epoch")]  # A checkpoint holds the next round.
        assert later
        assert run(f"from-{step}", str(tmp_path / "whole" / f"checkpoint-{step}")) == (later, logs)


@pytest.mark.parametrize(
    ("options", "selector", "scorer"),
    [
        ({}, {"name": "learnability"}, "length"),
        ({"prompt_scorer": tiny.column("topic"), "grid": (2, 2)}, {"name": "learnability"}, "column"),
        *(
            ({"prompt_scorer": "length", name: value}, None, "length")
            for name, value in {"ordering": "sum_pd", "pacing": "per_epoch", "smoothing": 0, "ties": "spread"}.items()
        ),
        ({"prompt_scorer": "length", "grid": (1, 3)}, None, "length"),
    ],
    ids=str,
)
def test_a_setting_of_the_grid_chooses_the_grid(tmp_path, options, selector, scorer):
    build(tmp_path, Judge(), CurriculumCallback(**options), "epoch", max_steps=1).train()
    settings = tiny.plan(tmp_path)["settings"]["curriculum"]
    assert (settings["selector"], settings["prompt_scorer"]["name"]) == (selector, scorer)


def test_a_column_that_stands_in_is_the_scorer_on_record(tmp_path):
    data = online_dataset(rewarded.prompts(8).add_column("prompt_complexity", range(8)))
    sampling = OnlineSamplingCallback("on_policy", Judge(), max_new_tokens=2)
    with pytest.warns(CurriWarning, match="one round, .* so the curriculum only shuffles"):
        tiny.trainer(tmp_path, sampling, CurriculumCallback(), data=data, num_train_epochs=1).train()
    assert tiny.plan(tmp_path)["settings"]["curriculum"]["prompt_scorer"]["column"] == "prompt_complexity"


def test_ties_at_the_end_of_a_round_are_no_long_tie(tmp_path, monkeypatch):
    def judge(prompts, **_):
        return [1.0, *[0.0] * (len(prompts) - 1)]

    monkeypatch.setattr("curri_plugins.training.rewards._LONG_TIE", 8)
    build(tmp_path, judge, every="epoch", num_train_epochs=1).train()
    assert not tiny.events(tmp_path, "health")


def test_it_is_refused_on_stored_responses(tmp_path):
    with pytest.raises(CurriError, match="this run samples none"):
        tiny.trainer(tmp_path, CurriculumCallback(selector="learnability")).train()
