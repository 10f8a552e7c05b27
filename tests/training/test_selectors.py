"""A selector's rows reach the model, and the results that it is told are those rows' own."""

import copy
import math

import pytest
import torch
import trl
from transformers import PrinterCallback

from curri_plugins import CurriculumCallback, CurriError, GroupCallback, PackingCallback, load_preferences
from tests import scenarios, tiny
from tests.scenarios import ByLoss


def curriculum(selector):
    return CurriculumCallback(grid=(1, 1), selector=selector)


def plain_margin(policy, reference, row):
    prompt, *responses = (row[f"{name}_ids"] for name in ("prompt", "chosen", "rejected"))
    chosen, rejected = (
        (tiny.plain_log_probs(policy, prompt, ids) - tiny.plain_log_probs(reference, prompt, ids)).sum().item()
        for ids in responses
    )
    return 0.1 * (chosen - rejected)


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    ("loss_type", "loss_of"), [("sigmoid", lambda h: math.log1p(math.exp(-h))), ("hinge", lambda h: max(0, 1 - h))]
)
@pytest.mark.matrix
def test_each_result_is_that_rows_own_before_the_step(tmp_path, loss_type, loss_of, packs):
    selector, before = ByLoss(), [tiny.model(seed=1)]
    callbacks = [curriculum(selector), *([PackingCallback()] if packs else [])]
    callbacks.append(tiny.After(lambda step: before.append(copy.deepcopy(before[0]))))
    callbacks.append(tiny.After(lambda step: before[-1].load_state_dict(trainer.model.state_dict())))
    settings = {"ref_model": tiny.model(), "gradient_accumulation_steps": 2, "loss_type": loss_type}
    trainer = tiny.trainer(tmp_path, *callbacks, policy=tiny.model(seed=1), **settings)
    watch = tiny.Watch(trainer)
    trainer.train()
    assert [row for row, *_ in selector.results] == watch.rows
    for index, (number, loss, margin, *rewards) in enumerate(selector.results):
        row = trainer.train_dataset[number]
        expected = plain_margin(before[index // 4], tiny.model(), row)
        assert (loss, margin) == pytest.approx((loss_of(expected), expected), abs=1e-4)
        assert rewards == [row["score_chosen"], row["score_rejected"]]


def test_a_groups_results_add_up_to_the_logged_loss(tmp_path):
    data, selector = load_preferences(tiny.rankings(6), "list"), ByLoss()
    trainer = tiny.trainer(tmp_path, curriculum(selector), GroupCallback(max_tokens=20), data=data)
    trainer.train()
    losses = [loss for _, loss, *_ in selector.results]
    assert [sum(losses[n : n + 2]) / 2 for n in (0, 2, 4)] == pytest.approx(tiny.logged(trainer), abs=1e-4)
    assert all(sorted(rewards) == sorted(data[row]["scores"]) for row, _, _, *rewards in selector.results)


def test_another_trainer_gives_each_rows_loss(tmp_path):
    data, selector = tiny.pairs(4).map(lambda row: {"text": row["prompt"] + row["chosen"]}), ByLoss()
    args = tiny.config(tmp_path, trl.SFTConfig, per_device_train_batch_size=2, learning_rate=0)
    given = {"processing_class": tiny.tokenizer(), "callbacks": [curriculum(selector)]}
    trainer = trl.SFTTrainer(tiny.model(), args, train_dataset=data.select_columns("text"), **given)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert len(selector.results) == 4
    for row, loss, margin in selector.results:
        ids = torch.tensor([trainer.train_dataset[row]["input_ids"]])
        assert (loss, margin) == (pytest.approx(tiny.model()(ids, labels=ids).loss.item(), abs=1e-4), None)


@pytest.mark.parametrize("options", [{}, {"online": True}, {"online": "step", "groups": {}}])
@pytest.mark.slow
def test_it_resumes_to_the_same_rows(tmp_path, options):
    def train(resume):
        plugins = {"selector": (selector := ByLoss()), "prompt_scorer": "length"}
        trainer = scenarios.build(tmp_path, rows=8, plugins=plugins, save_strategy="steps", save_steps=1, **options)
        trainer.train(resume)
        return scenarios.comparable(trainer), selector.results

    assert train(None) == train(str(tmp_path / "checkpoint-1")) == train(str(tmp_path / "checkpoint-2"))


def test_listening_changes_no_loss(tmp_path):
    def first_rows(context):
        return context.traversal.rows[context.step : context.step + context.size]

    def losses():
        trainer = tiny.trainer(tmp_path, curriculum(first_rows), policy=tiny.model(attention_dropout=0.5), **settings)
        trainer.train()
        return tiny.logged(trainer)

    settings = {"disable_dropout": False, "loss_type": "ipo"}
    expected, first_rows.report = losses(), (heard := []).extend
    assert (losses(), len(heard)) == (expected, 12)


@pytest.mark.parametrize("answer", [[0], [0, 12], [0.0, 1.0], None])
def test_a_wrong_answer_is_refused(tmp_path, answer):
    with pytest.raises(CurriError, match=r"must return 2 ids from context\.traversal\.rows"):
        tiny.trainer(tmp_path, curriculum(lambda context: answer)).train()
