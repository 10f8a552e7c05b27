"""In GRPO and RLOO, the curriculum follows the signal that TRL's loss gets, and the run explains a lack of it."""

import json
import math
import shutil
import warnings
from collections import Counter
from pathlib import Path

import pytest

from curri_plugins import CurriculumCallback, CurriError, HealthCallback
from curri_plugins.base.errors import CurriWarning, HealthWarning
from tests import rewarded, stored_grpo_run, tiny
from tests.rewarded import Heard

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v3" / "grpo_curriculum"
# Six prompts with four completions of one token in each step.
QUICK = {"per_device_train_batch_size": 24, "max_completion_length": 1, "gradient_checkpointing": False}


def train(folder, rewards, *callbacks, **options):
    """Returns the number of each prompt that was sampled, in order."""
    rows = []
    trainer = rewarded.build(folder, rewards, *callbacks, **QUICK | {"rows": 24} | options)
    stock = trainer._calculate_rewards

    def note_rows(inputs, *args):
        rows.extend(row["number"] for row in inputs[::4])
        return stock(inputs, *args)

    trainer._calculate_rewards = note_rows
    trainer.train()
    return rows


def by_row(name, rewards):
    """Makes a reward function from `rewards(row)`, which returns those of a prompt's four completions."""

    def function(number, **_):
        return [rewards(row)[place % 4] for place, row in enumerate(number)]

    function.__name__ = name
    return function


def verdicts(folder):
    return {line["row"]: line["verdict"] for line in tiny.lines(folder / "_curri" / "prompts_without_signal.jsonl")}


def following(reward):
    return CurriculumCallback(selector={"name": "learnability", "reward": reward})


accuracy = by_row("accuracy", lambda row: ([1] * 4, [0] * 4, [0, 1, 0, 1])[row % 3])
brevity = by_row("brevity", lambda row: [0, -0.01, -0.02, -0.01])
small = by_row("small", lambda row: [None] * 4 if row % 2 else [0, 1, 0, 0])
large = by_row("large", lambda row: [0, 0, 100, 0] if row % 2 else [None] * 4)
penalised = by_row("penalised", lambda row: [0, 1, 0, -100 * (row < 2)])


@pytest.mark.parametrize(
    ("rewards", "options"),
    [
        ([small, large], {}),
        ([small, large], {"multi_objective_aggregation": "normalize_then_sum"}),
        ([small, large], {"kind": "RLOO"}),
        (penalised, {}),
        (penalised, {"kind": "RLOO"}),
    ],
)
@pytest.mark.matrix
def test_prompts_whose_rewards_differ_are_chosen_equally_often(tmp_path, rewards, options):
    rows = train(tmp_path, rewards, CurriculumCallback(), max_steps=12, **options)
    assert Counter(rows) == dict.fromkeys(range(24), 3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_truncated_completions": True},
        {"scale_rewards": "none", "mask_truncated_completions": True},
        {"scale_rewards": "batch"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"kind": "RLOO", "beta": 0, "reward_clip_range": (0, 50), "mask_truncated_completions": True},
    ],
    ids=str,
)
@pytest.mark.matrix
def test_the_signal_agrees_with_the_advantages_that_trl_trains_on(tmp_path, options):
    first = by_row("first", lambda row: ([0, 1, 0, 0], [1] * 4, [0, 0, 100, 0])[row % 3])
    second = by_row("second", lambda row: ([None] * 4, [0, 0, 2, 2])[row // 3 % 2])
    selector = Heard()
    settings = QUICK | {"rows": 6, "max_steps": 1, "reward_weights": [1, 0.25]} | options
    trainer = rewarded.build(tmp_path, [first, second], CurriculumCallback(selector=selector), **settings)
    generate, score = trainer._generate_single_turn, trainer._generate_and_score_completions
    advantages = []

    def end_some(*args, **kwargs):
        """The first group is all truncated, and each other group's third completion is."""
        found = generate(*args, **kwargs)
        completions = [[7 if place < 4 or place % 4 == 2 else tiny.EOS] for place in range(24)]
        return (completions, *found[1:]) if isinstance(found, tuple) else completions

    def note_advantages(inputs):
        batch = score(inputs)
        advantages.append(batch["advantages"] * batch["completion_mask"].any(1))
        return batch

    trainer._generate_single_turn, trainer._generate_and_score_completions = end_some, note_advantages
    trainer.train()
    largest = advantages[0].view(6, 4).abs().amax(1).cpu()
    assert [result.has_signal for result in selector.results] == (largest > 1e-3).tolist()
    assert [result.is_masked for result in selector.results] == ["mask_truncated_completions" in options] + [False] * 5


def test_a_missing_reward_counts_as_trl_counts_it(tmp_path):
    reward, selector = by_row("reward", lambda row: [1, None, 1, None]), Heard()
    trainer = rewarded.build(tmp_path, reward, CurriculumCallback(selector=selector), **QUICK, max_steps=1)
    trainer.train()
    assert {result.has_signal for result in selector.results} == {tiny.logged(trainer, "grad_norm")[0] > 0}


@pytest.mark.parametrize("value", [math.inf, -math.inf])
def test_an_infinite_reward_is_no_reward(tmp_path, value):
    if tiny.IS_TRL_1_0:
        pytest.skip("this release of TRL trains on NaN advantages")
    rewards = by_row("checker", lambda row: [0, 1, 0, 1 if row else value])
    with pytest.warns(CurriWarning, match="'checker' returned an infinite reward"):
        rows = train(tmp_path, rewards, CurriculumCallback(), max_steps=8)
    assert Counter(rows) == dict.fromkeys(range(24), 2)


def test_it_suggests_following_the_function_whose_ties_are_hidden(tmp_path):
    formatted = by_row("formatted", lambda row: [1] * 4)
    with pytest.warns(CurriWarning, match='pass selector={"name": "learnability", "reward": "accuracy"}') as caught:
        rows = train(tmp_path, [formatted, brevity, accuracy], CurriculumCallback(), max_steps=8)
    assert sum("pass selector=" in str(each.message) for each in caught) == 1
    assert Counter(rows) == dict.fromkeys(range(24), 2)


def test_following_one_function_chooses_as_if_it_were_alone(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pass selector=")
        rows = train(tmp_path, [brevity, accuracy], following("accuracy"), max_steps=14)
        assert rows == train(tmp_path, accuracy, CurriculumCallback(), max_steps=14)
    assert Counter(row % 3 for row in rows[48:])[2] > 20  # Of 36. A shuffle gives 12.


def test_prompts_that_the_followed_function_does_not_score_are_not_starved(tmp_path):
    assert Counter(train(tmp_path, [small, large], following("small"), max_steps=8)) == dict.fromkeys(range(24), 2)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_an_unknown_reward_is_refused(tmp_path, kind):
    with pytest.raises(CurriError, match=r"reward='acuracy', but .* Did you mean 'accuracy'"):
        train(tmp_path, [accuracy, brevity], following("acuracy"), kind=kind)


def test_a_reward_must_be_a_name():
    with pytest.raises(CurriError, match=r"reward=.* must be a valid string"):
        following(["accuracy"])


def test_copies_of_a_prompt_share_an_estimate_and_a_verdict(tmp_path):
    copies = rewarded.prompts(12).select([*range(12)] * 100).add_column("id", range(1200))
    callback = CurriculumCallback(grid=(1, 1))
    rows = train(tmp_path, accuracy, callback, given={"train_dataset": copies}, max_steps=14)
    assert Counter(row % 3 for row in rows[48:])[2] > 24  # Of 36. A shuffle gives 12.
    assert verdicts(tmp_path) == {row: ("too easy", "too hard")[row % 3] for row in set(rows) if row % 3 < 2}


@pytest.mark.parametrize("formatted", [lambda row: [1] * 4, lambda row: [1, 1, 1, row % 2]], ids=["always", "mostly"])
def test_a_format_reward_does_not_make_unsolved_prompts_too_easy(tmp_path, formatted):
    rewards = [by_row("formatted", formatted), by_row("accuracy", lambda row: [0] * 4)]
    train(tmp_path, rewards, CurriculumCallback(), max_steps=2)
    assert set(verdicts(tmp_path).values()) == {"unknown"}


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([[1] * 4, [0, 1, 0, 1], [0, 100, 0, 0], [100] * 4, [0] * 4], {0: "unknown", 3: "too easy", 4: "too hard"}),
        ([[1] * 4, [0, 1, 0, -100], [0] * 4], {0: "too easy", 2: "unknown"}),
    ],
    ids=["two scales", "a large penalty"],
)
def test_a_verdict_is_right_or_unknown(tmp_path, groups, expected):
    rewards = by_row("reward", lambda row: groups[row] if row < len(groups) else groups[1])
    train(tmp_path, rewards, CurriculumCallback(), rows=6, max_steps=1)
    assert verdicts(tmp_path) == expected


@pytest.mark.parametrize(
    ("rewards", "options", "check", "message", "verdict"),
    [
        ([None] * 4, {}, "no_rewards", "every reward was None or not finite.* reward_funcs", "unscored"),
        (
            [0, 1, 0, 1],
            {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [tiny.EOS, tiny.PAD]}},
            "all_masked",
            "every completion was truncated.* Raise max_completion_length, or set mask_truncated_completions=False",
            "truncated",
        ),
    ],
)
def test_a_run_without_a_gradient_names_the_cause(tmp_path, monkeypatch, rewards, options, check, message, verdict):
    monkeypatch.setattr("curri_plugins.training.features.rewards._LONG_TIE", 12)
    with pytest.warns(HealthWarning, match=f"The model did not change. Throughout the run, {message}"):
        train(tmp_path, by_row("reward", lambda row: rewards), CurriculumCallback(), max_steps=3, **options)
    events = tiny.events(tmp_path, "health")
    assert [(event["check"], event["step"]) for event in events] == [(check, 2), ("not_learning", 3)]
    assert set(verdicts(tmp_path).values()) == {verdict}


def test_a_collapse_is_not_blamed_on_the_prompts(tmp_path, monkeypatch):
    def reward(number, trainer_state, **_):
        return [place % 2 * (trainer_state.global_step < 2) for place in range(len(number))]

    monkeypatch.setattr("curri_plugins.training.features.rewards._LONG_TIE", 12)
    with pytest.warns(HealthWarning, match="fallen from 0.5 to 0, .* collapsed: .* lower learning_rate"):
        train(tmp_path, reward, HealthCallback(), max_steps=4)


def test_a_checkpoint_of_format_3_resumes_from_its_estimates(tmp_path):
    """Its next steps have the prompts that the release which wrote it chose."""
    name = f"checkpoint-{stored_grpo_run.STOP}"
    checkpoint = shutil.copytree(FIXTURE / name, tmp_path / name)
    expected = json.loads((FIXTURE / "steps.json").read_text())
    assert stored_grpo_run.train(tmp_path, str(checkpoint))[:4] == expected[stored_grpo_run.STOP :][:4]
    stored = tiny.lines(FIXTURE / "prompts_without_signal.jsonl")
    assert verdicts(tmp_path) == {line["row"]: line["verdict"] for line in stored}
