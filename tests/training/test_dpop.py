"""`AutoCallback` adds the DPOP penalty if the chosen responses are already likely, and in no other case."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import TrainerCallback

from curri_plugins import AutoCallback, CurriError, GroupCallback, SoftLabelCallback, TargetKLCallback, load_preferences
from curri_plugins.cli.main import main
from curri_plugins.training.features.dpop import are_chosen_likely
from tests import tiny
from tests.training.test_auto import DEFAULT_RATE, OwnLoss, line, trained

BETA = 0.1


def build(folder, *callbacks, data=None, **args):
    return tiny.trainer(folder, *callbacks, data=data or tiny.easy_pairs(8), **DEFAULT_RATE | {"max_steps": 3} | args)


class FirstGradient(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.values = torch.cat([each.grad.flatten() for each in model.parameters()])


def plain_log_ratio(policy, reference, prompt, response):
    totals = []
    for model in (policy, reference):
        logits = model(torch.tensor([prompt + response], device=model.device)).logits[0, len(prompt) - 1 : -1]
        totals.append(logits.log_softmax(-1)[range(len(response)), response].sum())
    return totals[0] - totals[1].detach()


@pytest.mark.parametrize(
    "callbacks",
    [
        pytest.param(lambda: [AutoCallback("health")], id="groups"),
        pytest.param(lambda: [AutoCallback("health"), GroupCallback(max_tokens=14)], id="split groups"),
        pytest.param(lambda: [AutoCallback(["health", "groups"])], id="packed pairs"),
        pytest.param(lambda: [AutoCallback(["health", "groups", "packing"])], id="pairs"),
        pytest.param(lambda: [AutoCallback("health"), SoftLabelCallback("agreement")], id="soft labels"),
    ],
)
def test_the_gradient_is_that_of_a_plain_implementation_and_evaluation_has_no_penalty(tmp_path, callbacks):
    data = tiny.easy_pairs(8).add_column("agreement", [1.0] * 8)
    settings = {"per_device_train_batch_size": 8, "max_grad_norm": 0, "max_steps": 1}
    given = {"ref_model": tiny.model(seed=1), "given": {"eval_dataset": data}, "eval_on_start": True}
    trainer = build(tmp_path, *callbacks(), gradient := FirstGradient(), data=data, **given, **settings)
    trainer.train()

    policy, reference = tiny.model(), tiny.model(seed=1)
    chosen, rejected = (
        torch.stack([plain_log_ratio(policy, reference, row["prompt_ids"], row[side]) for row in trainer.train_dataset])
        for side in ("chosen_ids", "rejected_ids")
    )
    assert chosen.min() < 0 < chosen.max()
    dpo = -logsigmoid(BETA * (chosen - rejected)).mean()
    loss = dpo + 2 * BETA * (-chosen).relu().mean()
    loss.backward()
    assert tiny.logged(trainer) == pytest.approx([loss.item()], rel=1e-4)
    assert tiny.logged(trainer, "eval_loss")[0] == pytest.approx(dpo.item(), rel=1e-4)
    expected = torch.cat([each.grad.flatten() for each in policy.parameters()])
    torch.testing.assert_close(gradient.values, expected, atol=1e-5, rtol=1e-3)


def as_chat(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


def as_lists(pairs, scores):
    rows = [{"prompt": row["prompt"], "responses": [row["rejected"], row["chosen"]], "scores": scores} for row in pairs]
    return load_preferences(rows, "list")


def with_ties():
    """Half of the pairs would count against the penalty, but their scores are equal."""
    return tiny.easy_pairs(16, hard=8).map(
        lambda _, number: {"score_chosen": int(number >= 8), "score_rejected": 0}, with_indices=True
    )


@pytest.mark.parametrize(
    ("data", "is_added"),
    [
        pytest.param(lambda: tiny.easy_pairs(20, hard=5), True, id="75%"),
        pytest.param(lambda: tiny.easy_pairs(20, hard=6), False, id="70%"),
        pytest.param(lambda: tiny.easy_pairs(3), False, id="too few"),
        pytest.param(with_ties, True, id="ties"),
        pytest.param(lambda: tiny.easy_pairs(8).to_iterable_dataset(), True, id="stream"),
        pytest.param(lambda: tiny.easy_pairs(8).map(as_chat), True, id="chat"),
        pytest.param(lambda: as_lists(tiny.easy_pairs(8), [0, 1]), True, id="lists"),
        pytest.param(lambda: as_lists(tiny.easy_pairs(8), [1, 0]), False, id="reversed lists"),
    ],
)
def test_it_depends_on_the_share_of_pairs_that_the_model_already_ranks_right(tmp_path, capsys, data, is_added):
    build(tmp_path, AutoCallback("health"), data=data(), max_steps=1).train()
    assert ("DPOP penalty" in line(capsys)) == is_added
    assert tiny.plan(tmp_path)["settings"].get("dpop", False) == is_added


@pytest.mark.parametrize(("probability", "is_likely"), [(0.11, True), (0.09, False)])
def test_a_chosen_answer_that_the_model_often_gives_is_protected_even_if_the_rejected_one_is_likelier(
    probability, is_likely
):
    assert are_chosen_likely([math.log(probability)] * 50, [math.log(0.5)] * 50) == is_likely


@pytest.mark.parametrize(
    "args",
    [
        {"learning_rate": 1e-3},
        {"loss_type": "ipo"},
        {"loss_type": ["sigmoid", "sft"]},
        {"loss_weights": [0.1]},
        {"ld_alpha": 0.5},
        {"kind": OwnLoss},
    ],
    ids=["learning rate", "ipo", "sft", "weight", "variant", "subclass"],
)
def test_a_run_with_its_own_learning_rate_or_loss_keeps_its_loss(tmp_path, capsys, args):
    build(tmp_path, AutoCallback("health"), max_steps=1, **args).train()
    assert "DPOP" not in line(capsys)


def test_a_resumed_run_keeps_the_loss_that_it_began_with(tmp_path):
    weights = []
    for name, exclude in {"with": [], "without": ["dpop"]}.items():
        folder = tmp_path / name
        weights.append(trained(build(folder, AutoCallback(exclude), TargetKLCallback(0.1), max_steps=8, save_steps=1)))
        resumed = build(folder, AutoCallback(), TargetKLCallback(0.1), max_steps=8)
        assert tiny.same(weights[-1], trained(resumed, str(folder / "checkpoint-1")))
    assert not tiny.same(*weights)
    with pytest.raises(CurriError, match="trained with the DPOP penalty, which these settings turn off"):
        build(tmp_path / "with", AutoCallback("dpop"), max_steps=8).train(str(tmp_path / "with" / "checkpoint-1"))


def test_a_pair_with_a_label_of_0_is_treated_as_the_reversed_pair(tmp_path, capsys):
    def loss(data, label):
        data = data.add_column("agreement", [label] * 8)
        callbacks = AutoCallback("health"), SoftLabelCallback("agreement")
        (trainer := build(tmp_path, *callbacks, data=data, ref_model=tiny.model(seed=1), max_steps=1)).train()
        assert "DPOP penalty" in line(capsys)
        return tiny.logged(trainer)

    assert loss(tiny.easy_pairs(8, hard=8), 0.0) == pytest.approx(loss(tiny.easy_pairs(8), 1.0), rel=1e-5)


@pytest.mark.parametrize(("flags", "is_added"), [([], True), (["--loss_type", "sigmoid"], False)], ids=str)
def test_the_command_adds_it_unless_the_loss_is_given(tmp_path, monkeypatch, capsys, flags, is_added):
    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    tiny.easy_pairs(8).to_json("pairs.jsonl")
    command = "train --model_name_or_path model --dataset_name pairs.jsonl --output_dir out --max_steps 1"
    assert main([*command.split(), *flags]) == 0
    assert ("DPOP penalty" in line(capsys)) == is_added
