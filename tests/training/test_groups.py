"""Stored groups through the real trainer, each against a loss computed one sequence at a time."""

import itertools
import math
from collections import Counter
from statistics import fmean

import pytest
import torch
from datasets import Dataset

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    GroupCallback,
    OfflineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    attach,
    load_preferences,
    losses,
)
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from tests import tiny
from tests.plain import assert_same_training, assert_trained_on, implicit, log_probs, one_step_trainer, train_one_step

RANKINGS = tiny.rankings(3)
LISTS = load_preferences(RANKINGS, "list")
UNSCORED = tiny.pairs(2).remove_columns(["score_chosen", "score_rejected"])
SEVERAL_STEPS = {"max_steps": 6, "learning_rate": 0.1, "per_device_train_batch_size": 3}


def implicit_rewards(policy, row):
    return torch.stack([implicit(policy, row["prompt"], text) for text in row["responses"]])


def plain_loss(policy, loss=losses.soft_pairs, scale=None, rows=RANKINGS):
    scale = scale or tiny.automatic_scale(row["scores"] for row in rows)
    return sum(loss(implicit_rewards(policy, row), scale * torch.tensor(row["scores"])) for row in rows) / len(rows)


def squares(implicit_rewards, rewards):
    return ((implicit_rewards - rewards) ** 2).sum() / 100


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    ("options", "loss", "scale"),
    [
        ({"reward_scale": 0.5}, losses.soft_pairs, 0.5),
        ({"labels": "hard"}, losses.hard_pairs, 1),
        ({"loss": {"name": "regression", "reward_scale": 0.2}}, losses.regression, 0.2),
        ({"loss": "infonca"}, losses.infonca, None),
        ({"loss": "lipo"}, losses.lipo, None),
        ({"loss": squares}, squares, 1),
    ],
)
@pytest.mark.matrix
def test_a_batchs_loss_is_the_mean_over_its_ragged_groups(tmp_path, options, loss, scale, packs):
    trainer, policy = (
        train_one_step(tmp_path, LISTS, GroupCallback(**options), *[PackingCallback()] * packs),
        tiny.model(),
    )
    assert_trained_on(trainer, policy, plain_loss(policy, loss, scale))


@pytest.mark.parametrize("data", [tiny.pairs(9), tiny.pairs(9).remove_columns("score_chosen")], ids=["scored", "not"])
@pytest.mark.parametrize("args", [{}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.2], "max_length": 9}])
@pytest.mark.matrix
def test_groups_of_two_with_hard_labels_are_stock_dpo(tmp_path, data, args):
    evaluation = {"eval_strategy": "epoch", "given": {"eval_dataset": data}, "per_device_eval_batch_size": 9}
    ours, stock = (
        train_one_step(tmp_path, data, *callbacks, **SEVERAL_STEPS | evaluation | args)
        for callbacks in ([GroupCallback(size=2, labels="hard")], [])
    )
    assert_same_training(ours, stock)


def test_groups_of_two_with_soft_labels_are_soft_pairs(tmp_path):
    ours, pairs = (
        train_one_step(tmp_path, tiny.pairs(9), callback(reward_scale=0.5), **SEVERAL_STEPS)
        for callback in (GroupCallback, SoftLabelCallback)
    )
    assert_same_training(ours, pairs)


def test_an_sft_term_trains_the_best_responses_and_metrics_cover_every_pair(tmp_path):
    rows = tiny.rankings(3)
    rows[1]["scores"] = [1.0, 0.0, 1.0, 0.5]
    args = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.25]}
    trainer, policy = train_one_step(tmp_path, load_preferences(rows, "list"), GroupCallback(), **args), tiny.model()
    best = [
        log_probs(policy, row["prompt"], text)
        for row in rows
        for text, score in zip(row["responses"], row["scores"], strict=True)
        if score == max(row["scores"])
    ]
    assert_trained_on(trainer, policy, plain_loss(policy, rows=rows) - 0.25 * torch.cat(best).mean())

    scored = [zip(implicit_rewards(policy, row).tolist(), row["scores"], strict=True) for row in rows]
    groups = [[(a, b) for (a, high), (b, low) in itertools.permutations(group, 2) if high > low] for group in scored]
    metrics = {
        "chosen": lambda a, b: a,
        "rejected": lambda a, b: b,
        "margins": float.__sub__,
        "accuracies": float.__gt__,
    }
    for name, metric in metrics.items():
        expected = fmean(fmean(itertools.starmap(metric, pairs)) for pairs in groups)
        assert tiny.logged(trainer, f"rewards/{name}") == pytest.approx([expected], abs=1e-5)


@pytest.mark.parametrize("pairs", ["top", "adjacent", "all"])
def test_scored_pairs_are_pooled_into_their_lists(tmp_path, pairs):
    data = load_preferences(RANKINGS, pairs).shuffle(seed=0)
    trainer = train_one_step(tmp_path, data, GroupCallback(), per_device_train_batch_size=3, max_steps=-1)
    assert_trained_on(trainer, policy := tiny.model(), plain_loss(policy))
    assert len(trainer.train_dataset) == len(data)


def test_pairs_without_scores_are_pooled_by_their_order(tmp_path):
    data = load_preferences(RANKINGS, "adjacent").remove_columns(["score_chosen", "score_rejected"])
    trainer, policy = train_one_step(tmp_path, data, GroupCallback(), per_device_train_batch_size=3), tiny.model()
    assert_trained_on(trainer, policy, plain_loss(policy, losses.hard_pairs))


@pytest.mark.parametrize("curriculum", [False, True])
@pytest.mark.matrix
def test_a_large_group_is_drawn_from_anew_and_never_all_tied(tmp_path, curriculum):
    texts = [f" {first} {second} " for first in "ab" for second in tiny.LETTERS]
    rows = [{"prompt": prompt, "responses": texts, "scores": [1] + [0] * 15} for prompt in tiny.prompts(2)]
    callbacks = [GroupCallback(size=3), *[CurriculumCallback("length", grid=(2, 1))] * curriculum]
    sizes = {"num_train_epochs": 30, "per_device_train_batch_size": 1, "logging_steps": 99}
    trainer = attach(tiny.trainer(tmp_path, *callbacks, data=load_preferences(rows, "list"), **sizes))
    watch = tiny.Watch(trainer)
    trainer.train()
    draws = [[tuple(ids[-3:-1]) for ids in batch] for _, batch in watch.batches]
    best = tuple(tiny.tokenizer()(texts[0]).input_ids)
    assert all(len(set(drawn)) == 3 and best in drawn for drawn in draws)
    assert len(Counter(itertools.chain(*draws))) == 16
    assert sum(first == second for first, second in itertools.pairwise(draws)) < 4


def test_the_curriculum_orders_groups_by_their_spread(tmp_path):
    scores = [[1, 0, 0, 0], [4, 4, 0, 0], [1, 1, 0, 0], [4, 2, 2, 0]]
    rows = [
        {"prompt": p, "responses": [" a ", " b ", " c ", " d "], "scores": s}
        for p, s in zip(tiny.prompts(4), scores, strict=True)
    ]
    for pairs in ("list", "all"):
        callbacks = GroupCallback(), CurriculumCallback(grid=(1, 4), smoothing=0)
        data = load_preferences(rows, pairs)
        trainer = attach(tiny.trainer(tmp_path, *callbacks, data=data, per_device_train_batch_size=1))
        watch = tiny.Watch(trainer, paired=False)
        trainer.train()
        assert watch.steps == [[1] * 4, [3] * 4, [2] * 4, [0] * 4]


@pytest.mark.parametrize("pairs", ["list", "top"])
@pytest.mark.matrix
def test_held_out_groups_are_evaluated_against_the_starting_reference(tmp_path, pairs):
    held_out = {"given": {"eval_dataset": {"held": load_preferences(RANKINGS, pairs)}}, "per_device_eval_batch_size": 3}
    callbacks = GroupCallback(max_tokens=20), ReferenceUpdateCallback("interval", every=1), PackingCallback()
    trainer = train_one_step(tmp_path, LISTS, *callbacks, **held_out)
    found = trainer.evaluate()
    assert found["eval_held_loss"] == pytest.approx(plain_loss(trainer.model).item(), abs=1e-5)
    assert found["eval_held_samples_per_second"] > 0
    assert tiny.logged(trainer, "eval_curri/group_size") == [4]


def passes(model):
    """The number of tokens in each pass through `model`, with gradients and without."""
    seen = {True: [], False: []}
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: seen[torch.is_grad_enabled()].append(args[0].numel()))
    return seen


def test_packed_each_prompt_and_response_goes_through_a_model_once(tmp_path):
    trainer = one_step_trainer(tmp_path, LISTS, GroupCallback(), PackingCallback(), max_steps=3, save_strategy="no")
    policy, reference = passes(trainer.model), passes(trainer.ref_model)
    trainer.train()
    tokens = sum(
        len(f"{row['prompt']} {'</s>'.join(row['responses'])}</s>".replace("</s>", " </s> ").split())
        for row in RANKINGS
    )
    assert policy[True] == [tokens] * 3
    assert (len(policy[False]), reference[False][2:]) == (2, [tokens])  # Two passes check the first batch.


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 25, 60])
@pytest.mark.matrix
def test_a_split_batch_gives_the_same_gradients_and_metrics(tmp_path, max_tokens, packs):
    args = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3], "gradient_accumulation_steps": 2}
    args |= SEVERAL_STEPS | {"max_steps": 2, "pad_to_multiple_of": 2}
    data, runs = load_preferences(tiny.rankings(6), "list"), []
    for limit in (max_tokens, None):
        runs.append(
            one_step_trainer(tmp_path, data, GroupCallback(max_tokens=limit), *[PackingCallback()] * packs, **args)
        )
        seen = passes(runs[-1].model)
        runs[-1].train()
        assert (max(seen[True]) <= max(max_tokens, 14)) == (limit is not None)
    assert_same_training(*runs)


def fail_above(model, limit, backwards):
    def fail(*_):
        raise torch.OutOfMemoryError("stand-in")

    def look(module, args, output):
        if output.requires_grad and output.shape[0] * output.shape[1] > limit:
            output.register_hook(fail) if backwards else fail()

    model.model.layers[0].mlp.register_forward_hook(look)


@pytest.mark.parametrize("backwards", [False, True])
def test_running_out_of_memory_splits_the_batch_and_loses_nothing(tmp_path, backwards):
    args = SEVERAL_STEPS | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "max_steps": 2}
    args["train_sampling_strategy"] = "sequential"  # The first group fits, and a later one does not.
    trainer = one_step_trainer(tmp_path, LISTS, GroupCallback(), **args)
    fail_above(trainer.model, 35, backwards)
    with pytest.warns(CurriWarning, match=r"max_tokens=\d+"):
        trainer.train()
    assert_same_training(trainer, train_one_step(tmp_path, LISTS, GroupCallback(), **args))


def test_a_single_response_that_does_not_fit_is_named(tmp_path):
    trainer = one_step_trainer(tmp_path, LISTS, GroupCallback())
    fail_above(trainer.model, 1, False)
    with pytest.warns(CurriWarning), pytest.raises(CurriError, match="a single response"):
        trainer.train()


@pytest.mark.parametrize("callback", [GroupCallback, lambda: OfflineSamplingCallback("uniform")])
def test_only_the_lists_that_a_step_takes_are_tokenized(tmp_path, monkeypatch, callback):
    encoded, stock = [], ChatTokenizer.encode_responses
    monkeypatch.setattr(ChatTokenizer, "encode_responses", lambda *args: encoded.append(1) or stock(*args))
    train_one_step(tmp_path, load_preferences(tiny.rankings(40), "list"), callback(), per_device_train_batch_size=2)
    assert 2 <= len(encoded) <= 4  # The loader looks one batch ahead.


@pytest.mark.parametrize(
    ("callbacks", "data", "args", "message"),
    [
        (lambda: [GroupCallback("regression")], UNSCORED, {}, "'regression' needs scores.*labels='hard'"),
        (lambda: [GroupCallback(labels="soft")], UNSCORED, {}, "needs scores"),
        (lambda: [GroupCallback("infonca")], LISTS, {"given": {"eval_dataset": UNSCORED}}, "needs scores"),
        (
            lambda: [GroupCallback()],
            LISTS,
            {"given": {"eval_dataset": LISTS, "compute_metrics": dict}},
            "compute_metrics",
        ),
        (lambda: [GroupCallback()], LISTS, {"loss_type": "ipo"}, "loss_type"),
        (lambda: [GroupCallback()], LISTS, {"ld_alpha": 0.5}, "ld_alpha"),
        (lambda: [GroupCallback()], LISTS, {"precompute_ref_log_probs": True}, "precompute"),
        (lambda: [GroupCallback()], LISTS.map(lambda _: {"scores": [1.0]}), {}, "a score for each"),
        (lambda: [GroupCallback()], LISTS.map(lambda r: {"scores": [math.nan] * len(r["scores"])}), {}, "score nan"),
        (lambda: [GroupCallback(), SoftLabelCallback()], LISTS, {}, "Keep one"),
        (lambda: [GroupCallback(), OfflineSamplingCallback()], LISTS, {}, "Keep one"),
        (lambda: [GroupCallback(replay_size=4)], LISTS, {}, "no effect without"),
        (lambda: [GroupCallback(size=1)], LISTS, {}, "size=1"),
        (lambda: [GroupCallback(labels="hard", reward_scale=2)], LISTS, {}, "no effect"),
        (lambda: [GroupCallback("regression", labels="hard")], LISTS, {}, "no option 'labels'"),
        (lambda: [GroupCallback(lambda h, r: h - r)], LISTS, {}, "one number for the group"),
        (lambda: [GroupCallback(lambda h, r: (h - r).sum() * math.nan)], LISTS, {}, "NaN or infinite"),
    ],
)
def test_bad_input_fails_before_the_weights_change(tmp_path, callbacks, data, args, message):
    policy = tiny.model()
    with pytest.raises(CurriError, match=message):
        train_one_step(tmp_path, data, *callbacks(), policy=policy, **args)
    assert tiny.same(tiny.weights(policy), tiny.weights(tiny.model()))


def test_other_scores_or_settings_on_resume_are_refused(tmp_path):
    def build(scale=1, **options):
        data = Dataset.from_list([row | {"scores": [scale * s for s in row["scores"]]} for row in LISTS])
        return attach(tiny.trainer(tmp_path, GroupCallback(**options), data=data, save_strategy="steps", save_steps=1))

    build().train()
    for changes, message in (({"scale": 2}, "scores"), ({"size": 2}, "groups.size"), ({"loss": "lipo"}, "groups.loss")):
        with pytest.raises(CurriError, match=f"other data or settings: {message}"):
            build(**changes).train(str(tmp_path / "checkpoint-1"))


def test_pairs_without_scores_are_saved_and_resumed(tmp_path):
    def build():
        data = tiny.pairs(8).remove_columns(["score_chosen", "score_rejected"])
        callbacks = GroupCallback(), PackingCallback()
        return attach(tiny.trainer(tmp_path, *callbacks, data=data, save_strategy="steps", save_steps=2))

    whole, resumed = build(), build()
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(whole.model))
