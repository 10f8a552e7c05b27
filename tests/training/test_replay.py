"""Online groups. The judge gives every response a reward of its own, so that a loss can tell which ones it sees."""

import itertools

import pytest
import torch

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    GroupCallback,
    OnlineSamplingCallback,
    PackingCallback,
    attach,
    losses,
    online_dataset,
)
from curri_plugins.evaluation.report.page import write_report
from tests import tiny
from tests.plain import assert_same_training


class Numbering:
    """The nth response to prompt p gets 100 p + n."""

    def __init__(self, abstains=()):
        self.counts, self.texts, self.abstains = [0] * 8, {}, abstains

    def __call__(self, prompts, completions, completion_ids):
        rewards = []
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            number = tiny.TAGS.index(prompt.split()[0])
            rewards.append(reward := 100 * number + self.counts[number])
            self.counts[number] += 1
            self.texts[reward] = tiny.tokenizer()(prompt).input_ids + ids
        return [None if reward in self.abstains else reward for reward in rewards]


def train(folder, groups, online=None, *others, judge=None, **args):
    """Returns the judge, and for each step its groups' rewards."""
    judge, seen = judge or Numbering(), []

    def loss(implicit_rewards, rewards):
        if torch.is_grad_enabled():
            seen.append((trainer.state.global_step, [*map(round, rewards.tolist())]))
        return losses.hard_pairs(implicit_rewards, rewards)

    callbacks = GroupCallback(loss, **groups), OnlineSamplingCallback(judge=judge, max_new_tokens=4, **online or {})
    data = online_dataset(tiny.prompts(2))
    trainer = attach(tiny.trainer(folder, *callbacks, *others, data=data, **{"num_train_epochs": 3} | args))
    watch = tiny.Watch(trainer)
    trainer.train()
    steps = [[rewards for _, rewards in groups] for _, groups in itertools.groupby(seen, lambda each: each[0])]
    assert [batch for _, batch in watch.batches] == [
        [judge.texts[r] for group in step for r in group] for step in steps
    ]
    return judge, [sorted(map(sorted, step)) for step in steps]


@pytest.mark.parametrize("every", ["epoch", "step"])
@pytest.mark.parametrize(
    ("sampler", "each"),
    [
        ("hybrid", 2),
        ("mix_p_star", 2),
        ({"name": "mix_p", "candidates": 3}, 3),
        ({"name": "on_policy", "candidates": 3}, 3),
        ("best_worst", 4),
    ],
)
@pytest.mark.matrix
def test_a_group_is_all_that_was_judged_for_its_prompt(tmp_path, sampler, each, every):
    judge, steps = train(tmp_path, {"size": 12}, {"sampler": sampler, "resample_every": every}, PackingCallback())
    assert steps == [[[*range(n * each)], [*range(100, 100 + n * each)]] for n in (1, 2, 3)]
    assert judge.counts[:2] == [3 * each] * 2
    assert [event["replayed"] for event in tiny.events(tmp_path, "round")] == [0, 2 * each, 4 * each]
    assert "Sample pairs" in write_report([tmp_path]).read_text()


def test_without_replay_a_round_forgets_the_last(tmp_path):
    assert train(tmp_path, {"replay": False})[1][-1] == [[4, 5], [104, 105]]


def test_a_response_without_a_verdict_is_left_out_and_its_rival_is_kept(tmp_path):
    assert train(tmp_path, {}, judge=Numbering(abstains={1}))[1][1] == [[0, 2, 3], [100, 101, 102, 103]]


@pytest.mark.parametrize("every", ["epoch", "step"])
@pytest.mark.matrix
def test_the_store_is_bounded_and_a_checkpoints_part_of_it_never_changes(tmp_path, every):
    saved, sizes = {}, []

    def look(step):
        saved.update(
            {path: path.read_bytes() for path in tmp_path.glob("checkpoint-*/curri/replay/*") if path not in saved}
        )
        sizes.append(
            sum(len(line["responses"]) for path in tmp_path.glob("_curri/replay/*") for line in tiny.lines(path))
        )

    args = {"num_train_epochs": 12, "save_strategy": "steps", "save_steps": 2}
    _, steps = train(tmp_path, {"replay_size": 4}, {"resample_every": every}, tiny.After(look), **args)
    assert steps[-1][0] == [*range(18, 24)]
    assert sizes[:6] == [0, 4, 8, 12, 16, 8]  # It grows by appending, and is rewritten when half is evicted.
    assert max(sizes) == 16
    assert len(saved) > 4
    assert all(path.read_bytes() == content for path, content in saved.items())


def test_new_responses_are_not_crowded_out(tmp_path):
    _, steps = train(tmp_path, {"size": 4}, num_train_epochs=8)
    assert [step[0][-2:] for step in steps] == [[2 * n, 2 * n + 1] for n in range(8)]
    assert len({tuple(step[0][:2]) for step in steps}) > 2


def test_the_curriculum_sees_the_replayed_rewards_too(tmp_path):
    train(tmp_path, {}, None, CurriculumCallback(grid=(1, 2)))
    spreads = [plan["cells"][0]["distinguishability"][0] for plan in tiny.plan(tmp_path)["traversals"]]
    assert spreads == pytest.approx([torch.arange(n).double().std().item() for n in (2, 4, 6)])


def build(folder, *callbacks, **args):
    settings = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 2} | args
    trainer = attach(tiny.trainer(folder, *callbacks, data=online_dataset(tiny.prompts(4)), **settings))
    trainer.train()
    return trainer


def online(**options):
    return OnlineSamplingCallback(**{"judge": tiny.likes_a, "max_new_tokens": 4} | options)


@pytest.mark.parametrize("options", [{}, {"reward_scale": 3}, {"reward_margin": 2}])
@pytest.mark.matrix
def test_groups_of_two_without_replay_train_as_online_pairs_do(tmp_path, options):
    groups, pairs = build(tmp_path, GroupCallback(replay=False), online(**options)), build(tmp_path, online(**options))
    torch.testing.assert_close(tiny.weights(groups.model), tiny.weights(pairs.model), atol=2e-6, rtol=0)


def test_hard_labels_may_be_given_to_either_callback(tmp_path):
    assert_same_training(
        build(tmp_path, GroupCallback(), online(labels="hard")), build(tmp_path, online(), GroupCallback(labels="hard"))
    )
    assert tiny.plan(tmp_path)["settings"]["groups"]["loss"]["labels"] == "hard"


def test_held_out_prompts_are_evaluated_as_groups(tmp_path):
    evaluation = {"eval_strategy": "epoch", "given": {"eval_dataset": online_dataset(tiny.prompts(3))}}
    trainer = build(tmp_path, GroupCallback(), online(candidates=3), **evaluation)
    assert tiny.logged(trainer, "eval_curri/group_size") == [3, 3]
    assert len(tiny.logged(trainer, "eval_curri/reward")) == 2


class Comparing:
    compares = True
    __call__ = staticmethod(tiny.likes_a)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (lambda: [GroupCallback(), online(judge=Comparing())], "replay=False"),
        (lambda: [GroupCallback(), online(labels="sampled")], "labels='sampled'"),
        (lambda: [GroupCallback("regression"), online(labels="hard")], "labels='hard'"),
        (lambda: [GroupCallback(reward_scale=2), online(reward_scale=3)], "reward_scale=3"),
        (lambda: [GroupCallback(), online(sampler="mix_r", weigh_loss=True)], "weigh_loss"),
        (lambda: [online(candidates=3)], "Add a GroupCallback"),
        (lambda: [GroupCallback(), online(sampler="mix_p_star", candidates=3)], "no option 'candidates'"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(tmp_path, callbacks, message):
    with pytest.raises(CurriError, match=message):
        build(tmp_path, *callbacks())
