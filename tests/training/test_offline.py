"""Stored responses: picked pairs, soft labels and the listwise loss, each against a loss computed without TRL."""

import itertools
import math

import pytest
import torch

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    GroupCallback,
    OfflineSamplingCallback,
    PackingCallback,
    SoftLabelCallback,
    attach,
    load_preferences,
)
from tests import tiny
from tests.plain import assert_trained_on, implicit, soft, train_one_step


@pytest.mark.parametrize(("name", "pairs", "packs"), [("mix_p", "list", True), ("mix_r", "top", False)])
@pytest.mark.matrix
def test_a_picked_pair_has_the_theorys_weight(tmp_path, name, pairs, packs):
    rankings = {row["prompt"]: row for row in tiny.rankings(3)}
    callbacks = [OfflineSamplingCallback(name, reward_scale=0.5), *[PackingCallback()] * packs]
    trainer = train_one_step(tmp_path, load_preferences(list(rankings.values()), pairs), *callbacks)
    policy, losses = tiny.model(), []
    for pair in tiny.round_pairs(tmp_path, 1):
        row = rankings[pair["prompt"]]
        rewards = {
            score: implicit(policy, row["prompt"], text)
            for text, score in zip(row["responses"], row["scores"], strict=True)
        }
        values = [value.item() for value in rewards.values()] if name == "mix_p" else [score / 2 for score in rewards]
        weights = [2 + 2 * math.cosh(min(abs(a - b), 1)) for a, b in itertools.combinations(values, 2)]
        better, worse = pair["chosen"]["reward"], pair["rejected"]["reward"]
        p = 1 / (1 + math.exp((worse - better) / 2))
        losses.append(sum(weights) / len(weights) / 4 * soft(rewards[better] - rewards[worse], p))
    assert_trained_on(trainer, policy, sum(losses) / len(losses))


def test_each_pass_draws_other_pairs_and_a_bare_list_will_do(tmp_path):
    callbacks = OfflineSamplingCallback("uniform", "hard"), CurriculumCallback("length", grid=(2, 2))
    trainer = tiny.trainer(tmp_path, *callbacks, data=load_preferences(tiny.rankings(6), "list"), num_train_epochs=2)
    watch = tiny.Watch(trainer)
    trainer.train()
    passes = [sorted(ids for _, batch in watch.batches[start : start + 3] for ids in batch) for start in (0, 3)]
    stored = [
        tiny.tokenizer()(f"{r['prompt']}{text}</s>").input_ids for r in tiny.rankings(6) for text in r["responses"]
    ]
    assert sorted(watch.rows[:6]) == sorted(watch.rows[6:]) == [*range(6)]
    assert passes[0] != passes[1]
    assert all(ids in stored for ids in passes[0] + passes[1])


@pytest.mark.parametrize("options", [{"column": "p"}, {"reward_scale": 0.3}])
def test_soft_labels_for_stored_pairs(tmp_path, options):
    data = tiny.pairs(4, p=[1, 0, 0.5, 0.8])
    data = data.map(lambda row: {side: f"{row[side]} " for side in ("chosen", "rejected")})
    trainer, policy, loss = train_one_step(tmp_path, data, SoftLabelCallback(**options)), tiny.model(), 0
    for row in data:
        margin = implicit(policy, row["prompt"], row["chosen"]) - implicit(policy, row["prompt"], row["rejected"])
        loss += soft(margin, row["p"] if "column" in options else 1 / (1 + math.exp(-0.3 * row["score_chosen"]))) / 4
    assert_trained_on(trainer, policy, loss)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.matrix
def test_the_listwise_loss_is_lipo_lambda(tmp_path, packs):
    rankings = tiny.rankings(3)
    rankings[1]["scores"][0] = rankings[1]["scores"][1]
    trainer = train_one_step(
        tmp_path,
        load_preferences(rankings, "list"),
        GroupCallback("lipo", size=256, reward_scale=1),
        *[PackingCallback()] * packs,
    )
    policy, loss = tiny.model(), 0
    for row in rankings:
        s = [implicit(policy, row["prompt"], text) for text in row["responses"]]
        labels = [sum(1 / (1 + math.exp(other - own)) for other in row["scores"]) / len(s) for own in row["scores"]]
        discounts = [1 / math.log(2 + sum(other > own for other in s)) for own in s]
        for i, j in itertools.permutations(range(len(s)), 2):
            if labels[i] > labels[j]:
                weight = (2 ** labels[i] - 2 ** labels[j]) * abs(discounts[i] - discounts[j])
                loss += weight * torch.log(1 + torch.exp(s[j] - s[i])) / 3
    assert_trained_on(trainer, policy, loss)


@pytest.mark.parametrize(
    ("callbacks", "data", "args", "message"),
    [
        ([OfflineSamplingCallback], tiny.pairs(2), {}, "more than two responses"),
        ([OfflineSamplingCallback], tiny.pairs(2).remove_columns("score_chosen"), {}, "need scores"),
        ([lambda: SoftLabelCallback("p")], tiny.pairs(2, p=[1, 80]), {}, r"Row 1 .* from 0 to 1"),
        ([lambda: SoftLabelCallback("p")], tiny.pairs(2), {}, "reads the columns"),
        ([SoftLabelCallback, GroupCallback], tiny.pairs(2), {}, "Keep one"),
    ],
)
def test_bad_input_fails_before_a_step(tmp_path, callbacks, data, args, message):
    with pytest.raises(CurriError, match=message):
        train_one_step(tmp_path, data, *(make() for make in callbacks), **args)


def test_other_labels_on_resume_are_refused(tmp_path):
    def build(p):
        return attach(
            tiny.trainer(
                tmp_path, SoftLabelCallback("p"), data=tiny.pairs(4, p=[p] * 4), save_strategy="steps", save_steps=1
            )
        )

    build(0.9).train()
    with pytest.raises(CurriError, match="other data or settings: scores"):
        build(0.8).train(str(tmp_path / "checkpoint-1"))
