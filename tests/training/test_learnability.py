"""Online DPO under the default curriculum: what the judge is asked about, and what reaches the model."""

import warnings
from collections import Counter

import pytest

from curri_plugins import CurriculumCallback, CurriError, GroupCallback, OnlineSamplingCallback, online_dataset
from curri_plugins.base.errors import CurriWarning
from curri_plugins.sampling.rounds import read_groups
from tests import rewarded, tiny
from tests.rewarded import Judge


def build(folder, judge, curriculum=None, every="step", sampler="mix_p", groups=False, **args):
    callbacks = [OnlineSamplingCallback(sampler, judge, resample_every=every, max_new_tokens=2)]
    callbacks += [curriculum or CurriculumCallback(), *([GroupCallback()] if groups else [])]
    settings = {"num_train_epochs": 5, "per_device_train_batch_size": 6} | args
    return tiny.trainer(folder, *callbacks, data=online_dataset(rewarded.prompts(24)), **settings)


@pytest.mark.parametrize(("sampler", "groups"), [("mix_p", False), ("best_worst", False), ("hybrid", True)])
@pytest.mark.parametrize("every", ["step", "epoch"])
@pytest.mark.matrix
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
@pytest.mark.slow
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
@pytest.mark.matrix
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

    monkeypatch.setattr("curri_plugins.training.features.rewards._LONG_TIE", 8)
    build(tmp_path, judge, every="epoch", num_train_epochs=1).train()
    assert not tiny.events(tmp_path, "health")


def accuracy(number, **_):
    return [(1, 0, place % 2)[row % 3] for place, row in enumerate(number)]


def brevity(number, **_):
    return [-0.01 * (place % 2) for place in range(len(number))]


def open_share(folder):
    """Returns the share of the later samples that went to the prompts on which `accuracy` differs."""
    files = sorted((folder / "_curri" / "rounds").iterdir())
    rows = [record["row"] for file in files for record in tiny.lines(file)][48:]
    return sum(row % 3 == 2 for row in rows) / len(rows)


@pytest.mark.parametrize(("every", "groups"), [("step", True), ("epoch", False)])
@pytest.mark.slow
def test_it_follows_one_judge_of_a_list_and_suggests_that(tmp_path, every, groups):
    def train(name, **options):
        callbacks = [OnlineSamplingCallback("on_policy", [accuracy, brevity], resample_every=every, max_new_tokens=2)]
        callbacks += [GroupCallback(labels="hard")] if groups else []
        callbacks += [CurriculumCallback(selector={"name": "learnability", **options})]
        data = online_dataset(rewarded.prompts(24))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            tiny.trainer(
                tmp_path / name, *callbacks, data=data, num_train_epochs=4, per_device_train_batch_size=6
            ).train()
        return [str(each.message) for each in caught if '"reward": "accuracy"' in str(each.message)]

    assert not train("followed", reward="accuracy")
    assert open_share(tmp_path / "followed") > 0.6
    assert len(train("summed")) == 1
    assert open_share(tmp_path / "summed") == pytest.approx(1 / 3)


def test_a_single_judge_is_followed_without_the_penalty_and_its_rewards_are_stored(tmp_path):
    sampling = OnlineSamplingCallback("on_policy", accuracy, max_new_tokens=1, missing_eos_penalty=5)
    curriculum = CurriculumCallback(selector={"name": "learnability", "reward": "accuracy"})
    tiny.trainer(tmp_path, sampling, curriculum, data=online_dataset(rewarded.prompts(3))).train()
    groups = read_groups(tmp_path / "_curri" / "rounds" / "round-0001.jsonl")
    assert {group.row: group.rewards_by_judge["accuracy"] for group in groups} == {0: [1, 1], 1: [0, 0], 2: [0, 1]}
    assert min(reward for group in groups for reward in group.rewards) < 0


@pytest.mark.parametrize(
    ("judge", "names"),
    [(brevity, "brevity"), ([brevity, accuracy, accuracy], r"accuracy\[1\], accuracy\[2\], brevity")],
)
def test_a_reward_that_names_no_one_judge_is_refused(tmp_path, judge, names):
    curriculum = CurriculumCallback(selector={"name": "learnability", "reward": "accuracy"})
    with pytest.raises(CurriError, match=f"reward='accuracy', but the run has no .* Choose from: {names}"):
        build(tmp_path, judge, curriculum).train()


@pytest.mark.parametrize("has_curriculum", [True, False])
@pytest.mark.matrix
def test_the_run_records_how_many_different_prompts_it_sampled(tmp_path, has_curriculum):
    def train(checkpoint=None):
        callbacks = [OnlineSamplingCallback("on_policy", judge, resample_every="step", max_new_tokens=2)]
        callbacks += [CurriculumCallback()] if has_curriculum else []
        tiny.trainer(tmp_path, *callbacks, data=data, max_steps=6, save_steps=3).train(checkpoint)
        return tiny.plan(tmp_path)["settings"]["sampled_prompts"]

    judge = Judge()
    data = online_dataset(rewarded.prompts(12))
    data = data.select([*range(12)] * 2)
    assert train() == len({row for _, rows, _ in judge.calls for row in rows}) < 12
    assert train(str(tmp_path / "checkpoint-3")) == len({row for _, rows, _ in judge.calls for row in rows})


def test_it_is_refused_on_stored_responses(tmp_path):
    with pytest.raises(CurriError, match="this run samples none"):
        tiny.trainer(tmp_path, CurriculumCallback(selector="learnability")).train()
