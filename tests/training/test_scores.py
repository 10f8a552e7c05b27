"""What scores mean: on any scale, beside a label that disagrees, and when they say nothing."""

import pytest
import torch
from datasets import Dataset

from curri_plugins import (
    CurriError,
    GroupCallback,
    OfflineSamplingCallback,
    OnlineSamplingCallback,
    PackingCallback,
    SoftLabelCallback,
    evaluate,
    load_preferences,
    online_dataset,
    testing,
)
from tests import tiny

RANKINGS = tiny.rankings(6)
SGD = {"optim": "sgd", "learning_rate": 0.5, "num_train_epochs": 2}


def stored(pairs, *callbacks):
    def build(scale):
        rows = [row | {"scores": [scale * score + 7 for score in row["scores"]]} for row in RANKINGS]
        return load_preferences(rows, pairs), [callback() for callback in callbacks]

    return build


def online(*callbacks, **options):
    def build(scale):
        def judge(prompts, completions):
            return [scale * reward for reward in tiny.likes_a(prompts, completions)]

        sampling = OnlineSamplingCallback(judge=judge, max_new_tokens=4, **options)
        return online_dataset(tiny.prompts(6)), [sampling, *(callback() for callback in callbacks)]

    return build


RUNS = {
    "lists": stored("list", GroupCallback),
    "pooled": stored("all", GroupCallback),
    "regression": stored("list", lambda: GroupCallback("regression")),
    "soft": stored("top", SoftLabelCallback),
    "listwise": stored("list", lambda: GroupCallback("lipo")),
    "picked": stored("list", lambda: OfflineSamplingCallback("mix_r")),
    "rounds": online(),
    "mix_r": online(sampler="mix_r", labels="sampled"),
    "steps": online(resample_every="step"),
    "replay": online(GroupCallback),
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.matrix
def test_a_ranking_gives_the_same_model_on_any_scale(tmp_path, name):
    def train(scale):
        data, callbacks = RUNS[name](scale)
        trainer = tiny.trainer(tmp_path / str(scale), *callbacks, data=data, **SGD)
        trainer.train()
        return tiny.weights(trainer.model), tiny.plan(tmp_path / str(scale))["settings"]["reward_scale"]

    (small, of_small), (large, of_large) = train(1 / 128), train(128)
    torch.testing.assert_close(small, large, atol=2e-4, rtol=0)
    assert not tiny.same(small, tiny.weights(tiny.model()))
    assert of_small == pytest.approx(128**2 * of_large)
    if name in ("lists", "pooled", "soft", "picked"):
        assert 128 * of_large == pytest.approx(tiny.automatic_scale(row["scores"] for row in RANKINGS))


def test_online_the_scale_is_the_first_rounds_and_a_resumed_run_keeps_it(tmp_path):
    def build(**options):
        data, callbacks = online(GroupCallback, **options)(1)
        return tiny.trainer(tmp_path, *callbacks, data=data, save_steps=4, **SGD)

    build().train()
    expected = tiny.automatic_scale(
        [each["reward"] for each in group["responses"]] for group in tiny.round_pairs(tmp_path, 1)
    )
    build().train(str(tmp_path / "checkpoint-4"))
    assert tiny.plan(tmp_path)["settings"]["reward_scale"] == pytest.approx(expected)
    with pytest.raises(CurriError, match=r"reward_scale was .* and is 3"):
        build(reward_scale=3).train(str(tmp_path / "checkpoint-4"))


@pytest.mark.parametrize("callback", [GroupCallback, lambda: GroupCallback("regression"), SoftLabelCallback])
@pytest.mark.matrix
def test_the_label_wins_over_scores_that_disagree(tmp_path, callback):
    data = tiny.pairs(12, score_chosen=[1.0] * 12, score_rejected=[5.0] * 12)
    trainer = tiny.trainer(tmp_path, callback(), data=data, num_train_epochs=2)
    trainer.train()
    stock = tiny.trainer(tmp_path / "stock", policy=trainer.model, ref_model=tiny.model(), data=data)
    stock.evaluate(stock.train_dataset)
    assert stock.state.log_history[-1]["eval_rewards/accuracies"] > 0.8


def test_one_mistyped_score_leaves_the_labels_of_the_other_prompts(tmp_path):
    def first_loss(score):
        rows = tiny.rankings(24)
        rows[-1]["scores"][0] = score
        settings = {"max_steps": 1, "train_sampling_strategy": "sequential", "ref_model": tiny.model(seed=1), "beta": 1}
        trainer = tiny.trainer(tmp_path / str(score), GroupCallback(), data=load_preferences(rows, "list"), **settings)
        return trainer.train().training_loss, tiny.plan(tmp_path / str(score))["settings"]["reward_scale"]

    assert first_loss(400) == pytest.approx(first_loss(4), rel=0.05)


def tied_lists():
    return Dataset.from_list(
        [row | {"scores": [1.0] * len(row["scores"])} for row in load_preferences(RANKINGS, "list")]
    )


@pytest.mark.parametrize(
    ("data", "callback", "message"),
    [
        (tied_lists, GroupCallback, "tied by their scores"),
        (lambda: tiny.pairs(4, score_chosen=[0.0] * 4), SoftLabelCallback, "tied by their scores"),
        (
            lambda: tiny.pairs(4, chosen=[" c" * 70 + " a"] * 4, rejected=[" c" * 70 + " b"] * 4),
            PackingCallback,
            "identical within max_length=64",
        ),
    ],
)
def test_data_with_nothing_to_learn_is_refused(tmp_path, data, callback, message):
    trainer = tiny.trainer(tmp_path, callback(), data=data())
    with pytest.raises(CurriError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_judge_gets_what_trl_gives_a_reward_function(tmp_path):
    def judge(prompts, completions, trainer_state, log_metric, log_extra):
        log_metric("seen_step", trainer_state.global_step)
        log_extra("size", [len(text) for text in completions])
        return tiny.likes_a(prompts, completions)

    data = online_dataset(tiny.prompts(4))
    sampling = OnlineSamplingCallback(judge=[judge], max_new_tokens=3)
    trainer = tiny.trainer(tmp_path, sampling, data=data, given={"eval_dataset": data}, num_train_epochs=2)
    trainer.train()
    assert tiny.logged(trainer, "seen_step") == [0, 2]
    trainer.evaluate()
    assert tiny.logged(trainer, "eval_seen_step") == [4]
    assert all(
        pair["chosen"]["extra"] == {"size": len(pair["chosen"]["text"])} for pair in tiny.round_pairs(tmp_path, 2)
    )
    testing.check_judge(judge)
    found = evaluate(
        trainer.model, tiny.model(), ["t0 a"], judge, tokenizer=tiny.tokenizer(), max_new_tokens=2, grid=(1, 1)
    )
    assert found["win_rate"]["count"] == 1
