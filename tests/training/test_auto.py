"""`AutoCallback` trains as the callbacks that it stands for, and says what it has left out."""

import pytest
import torch
import trl
from datasets import Dataset
from torch.utils.data import SequentialSampler

from curri_plugins import (
    AutoCallback,
    CurriculumCallback,
    CurriError,
    CurriWarning,
    GroupCallback,
    HealthCallback,
    OnlineSamplingCallback,
    PackingCallback,
    SoftLabelCallback,
    TargetKLCallback,
    attach,
    load_preferences,
    online_dataset,
)
from tests import rewarded, tiny

DEFAULT_RATE = {"learning_rate": 1e-6}


def lists():
    return load_preferences(tiny.rankings(8), "list")


def trained(trainer, checkpoint=None):
    trainer.train(checkpoint)
    return tiny.weights(trainer.model)


def line(capsys):
    (found,) = [each for each in capsys.readouterr().out.splitlines() if "Methods:" in each]
    return found[found.index("Methods:") :]


def test_in_dpo_it_is_groups_packing_a_kl_target_and_health_checks(tmp_path, capsys):
    saving = {"save_strategy": "steps", "save_steps": 2}
    auto = trained(tiny.trainer(tmp_path / "auto", AutoCallback(), data=lists(), **DEFAULT_RATE, **saving))
    assert line(capsys) == "Methods: groups, packing, KL target, health checks."
    explicit = GroupCallback(size=256), PackingCallback(), TargetKLCallback(), HealthCallback()
    assert tiny.same(auto, trained(tiny.trainer(tmp_path / "explicit", *explicit, data=lists(), **DEFAULT_RATE)))
    resumed = attach(tiny.trainer(tmp_path / "auto", data=lists(), **DEFAULT_RATE), AutoCallback())
    assert tiny.same(auto, trained(resumed, str(tmp_path / "auto" / "checkpoint-2")))


def test_it_trains_as_the_command_does(tmp_path, monkeypatch):
    from safetensors.torch import load_file

    from curri_plugins.cli.main import main

    monkeypatch.chdir(tmp_path)
    tiny.model().save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    Dataset.from_list(list(tiny.rankings(16))).to_json("ranked.jsonl")
    flags = "--model_name_or_path model --dataset_name ranked.jsonl --output_dir command --num_train_epochs 2"
    assert main(["train", *flags.split()]) == 0
    args = trl.DPOConfig("script", num_train_epochs=2, use_cpu=True, bf16=False)
    data = load_preferences("ranked.jsonl", "list")
    script = trained(trl.DPOTrainer("model", args=args, train_dataset=data, callbacks=[AutoCallback()]))
    assert tiny.same(script, load_file("command/model.safetensors"))
    assert not tiny.same(script, tiny.weights(tiny.model()))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.matrix
def test_in_grpo_it_is_the_curriculum_packing_a_kl_target_and_health_checks(tmp_path, capsys, kind):
    def run(name, *callbacks):
        return trained(
            rewarded.build(tmp_path / name, rewarded.Judge(), *callbacks, kind=kind, max_steps=4, **DEFAULT_RATE)
        )

    auto = run("auto", AutoCallback())
    assert line(capsys) == "Methods: curriculum, packing, KL target, health checks."
    explicit = CurriculumCallback(), PackingCallback(), TargetKLCallback(), HealthCallback()
    assert tiny.same(auto, run("explicit", *explicit))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.matrix
def test_a_callback_beside_it_replaces_its_choice(tmp_path, capsys, order):
    callbacks = [AutoCallback(), GroupCallback(size=2), TargetKLCallback(0.03), CurriculumCallback("length")][::order]
    trainer = tiny.trainer(tmp_path, *callbacks, data=lists(), max_steps=2)
    trainer.train()
    assert line(capsys) == "Methods: groups, curriculum, packing, KL target, health checks."
    assert tiny.logged(trainer, "curri/group_size") == [2, 2]
    assert tiny.plan(tmp_path)["settings"]["target_kl"] == 0.03


@pytest.mark.parametrize(
    ("build", "methods"),
    [
        (lambda: (tiny.pairs(4), SoftLabelCallback()), "soft labels, packing, health checks. Left out: KL"),
        (
            lambda: (online_dataset(tiny.prompts(4)), OnlineSamplingCallback(judge=tiny.likes_a, max_new_tokens=3)),
            "online sampling, groups, curriculum, packing, health checks. Left out: KL",
        ),
        (
            lambda: (
                online_dataset(tiny.prompts(4)),
                OnlineSamplingCallback(judge=tiny.likes_a, labels="sampled", max_new_tokens=3),
            ),
            "online sampling, curriculum, packing, health checks. Left out: groups, because of labels='sampled'; KL",
        ),
    ],
)
def test_it_fits_around_a_callback_that_sets_the_labels(tmp_path, capsys, build, methods):
    data, callback = build()
    tiny.trainer(tmp_path, AutoCallback(), callback, data=data, max_steps=1).train()
    assert line(capsys).startswith(f"Methods: {methods}")


def test_a_learning_rate_that_the_user_has_set_stays(tmp_path, capsys):
    trainer = tiny.trainer(tmp_path, AutoCallback(), learning_rate=3e-3, lr_scheduler_type="constant", max_steps=2)
    trainer.train()
    assert line(capsys).endswith("health checks. Left out: KL target, because of learning_rate=0.003.")
    assert tiny.logged(trainer, "learning_rate") == [3e-3, 3e-3]


def test_the_rate_of_the_users_own_optimizer_stays(tmp_path, capsys):
    policy = tiny.model()
    given = {"optimizers": (torch.optim.SGD(policy.parameters(), 0.5), None)}
    trainer = tiny.trainer(tmp_path, AutoCallback(), policy=policy, given=given, max_steps=1, **DEFAULT_RATE)
    trainer.train()
    assert "KL target, because of the optimizer" in line(capsys)
    assert tiny.logged(trainer, "learning_rate") == [0.5]


class OwnLoss(trl.DPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"loss_type": "ipo"}, "loss_type"),
        ({"ld_alpha": 0.5}, "ld_alpha"),
        ({"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
        ({"given": {"compute_metrics": lambda prediction: {}}}, "compute_metrics"),
        ({"kind": OwnLoss}, "the loss of OwnLoss"),
    ],
)
@pytest.mark.matrix
def test_groups_are_left_out_where_they_cannot_work(tmp_path, capsys, settings, reason):
    trainer = tiny.trainer(tmp_path / "auto", AutoCallback(), max_steps=2, **settings)
    trainer.train()
    assert f"Methods: packing, health checks. Left out: groups, because of {reason};" in line(capsys)
    stock = tiny.trainer(tmp_path / "stock", max_steps=2, **settings)
    stock.train()
    assert tiny.logged(trainer) == pytest.approx(tiny.logged(stock), rel=1e-4)


class OwnSampler(trl.GRPOTrainer):
    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(self.train_dataset)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"shuffle_dataset": False}, "shuffle_dataset=False"), ({"trainer": OwnSampler}, "the trainer's own Sequential")],
)
def test_the_curriculum_is_left_out_where_the_trainer_has_its_own_order(tmp_path, capsys, settings, reason):
    judge = rewarded.Judge()
    rewarded.build(tmp_path, judge, AutoCallback(), max_steps=1, **settings).train()
    assert f"Left out: curriculum, because of {reason}" in line(capsys)
    assert judge.calls[0][1] == sorted(judge.calls[0][1])


def test_its_kl_target_gives_way_to_a_scheduler_that_it_cannot_use(tmp_path, capsys):
    settings = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", **DEFAULT_RATE}
    trainer = tiny.trainer(tmp_path, AutoCallback(), given={"eval_dataset": tiny.pairs(2)}, max_steps=1, **settings)
    with pytest.warns(
        CurriWarning, match="default learning rate, since a KL target cannot control a ReduceLROnPlateau"
    ):
        trainer.train()
    assert line(capsys) == "Methods: groups, packing, health checks."
    assert tiny.logged(trainer, "learning_rate") == [1e-6]


def test_methods_can_be_excluded(tmp_path, capsys):
    tiny.trainer(tmp_path, AutoCallback(exclude=["groups", "health", "target_kl"]), max_steps=1).train()
    assert line(capsys) == "Methods: packing."
    with pytest.raises(CurriError, match="Did you mean 'groups'"):
        AutoCallback(exclude="group")


@pytest.mark.parametrize(
    ("kind", "columns", "methods"),
    [("SFT", {}, "health checks"), ("KTO", {"label": [True, False] * 2}, "KL target, health checks")],
)
def test_other_trainers_get_what_works_in_them(tmp_path, capsys, kind, columns, methods):
    if not hasattr(trl, f"{kind}Trainer"):
        pytest.skip(f"this release of TRL has no {kind}Trainer")
    tiny.model().save_pretrained(tmp_path / "model")
    data = Dataset.from_dict({"prompt": tiny.prompts(4), "completion": [" a", " b"] * 2} | columns)
    args = getattr(trl, f"{kind}Config")(tmp_path / "out", max_steps=1, use_cpu=True, bf16=False, report_to=[])
    given = {"args": args, "train_dataset": data, "processing_class": tiny.tokenizer(), "callbacks": [AutoCallback()]}
    getattr(trl, f"{kind}Trainer")(str(tmp_path / "model"), **given).train()
    assert line(capsys) == f"Methods: {methods}."


def test_a_trainer_for_which_nothing_is_recommended_raises(tmp_path):
    tiny.model().save_pretrained(tmp_path / "model")
    given = {"train_dataset": tiny.pairs(4), "processing_class": tiny.tokenizer(), "callbacks": [AutoCallback()]}
    with pytest.raises(CurriError, match=r"AutoCallback needs a DPOTrainer .*, not a RewardTrainer"):
        trl.RewardTrainer(str(tmp_path / "model"), tiny.config(tmp_path / "out", trl.RewardConfig), **given)
