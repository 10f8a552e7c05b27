import copy
import math

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model

from curri_plugins import CurriculumCallback, CurriError, CurriWarning, ReferenceUpdateCallback, attach
from curri_plugins.models.generation.engine import Engine
from tests import tiny
from tests.tiny import After

LN2 = pytest.approx(math.log(2), abs=1e-5)


def every(steps, **options):
    return ReferenceUpdateCallback("interval", every=steps, **options)


def fresh_steps(trainer):
    """Those whose loss is ln 2, as it is just when the reference that TRL uses equals the policy."""
    return [step for step, loss in enumerate(tiny.logged(trainer), 1) if loss == LN2]


@pytest.mark.parametrize("attached", [False, True])
def test_full_fine_tuning_moves_the_reference_that_trl_uses(tmp_path, attached):
    reference, snapshots = tiny.model(), {}
    callback = every(4) if attached else every(4, ref_model=reference)
    trainer = tiny.trainer(tmp_path, callback, ref_model=reference)
    trainer.add_callback(After(lambda step: snapshots.update({step: tiny.weights(trainer.model)})))
    (attach(trainer) if attached else trainer).train()
    assert fresh_steps(trainer) == [1, 5]
    assert tiny.same(tiny.weights(reference), snapshots[4])
    assert tiny.logged(trainer, "curri/reference_updates") == [0, 0, 0, 1, 1, 1]


def test_a_partial_move_equals_trls_own(tmp_path):
    ours = attach(tiny.trainer(tmp_path, every(2, alpha=0.6)))
    stock = tiny.trainer(tmp_path, sync_ref_model=True, ref_model_sync_steps=2, ref_model_mixup_alpha=0.6)
    ours.train(), stock.train()
    assert tiny.logged(ours) == pytest.approx(tiny.logged(stock), abs=1e-4)


def peft_setups():
    yield "peft_config", lambda: {"peft": tiny.lora()}
    yield "wrapped", lambda: {"policy": get_peft_model(tiny.model(), tiny.lora())}
    yield "pretrained", lambda: {"policy": get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False))}
    yield "modules_to_save", lambda: {"peft": tiny.lora(modules_to_save=["lm_head", "embed_tokens"])}
    yield "dora", lambda: {"peft": tiny.lora(use_dora=True)}
    yield "pissa", lambda: {"peft": tiny.lora(init_lora_weights="pissa")}
    yield "checkpointing", lambda: {"peft": tiny.lora(), "gradient_checkpointing": True}


@pytest.mark.parametrize(("name", "setup"), list(peft_setups()))
@pytest.mark.matrix
def test_lora_moves_an_adapter_and_leaves_the_base(tmp_path, name, setup):
    kls = []

    def policy(context):
        kls.append(context.estimate_kl(batches=1, max_new_tokens=4))
        return context.step == 3

    def frozen():
        named = trainer.model.named_parameters()
        return {name: value.detach().clone() for name, value in named if ".default" not in name and ".ref" not in name}

    callback = ReferenceUpdateCallback(policy)
    # The learning rate is 0 at step 4, so that step's check shows the KL just after the move.
    trainer = tiny.trainer(tmp_path, callback, save_strategy="steps", save_steps=5, **setup())
    trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda done: float(done != 3))
    base = frozen()
    trainer.train()
    assert [kl < 1e-9 for kl in kls] == [False, False, False, True, False, False]
    assert fresh_steps(trainer) == [1, 4, 5]
    assert tiny.same(frozen(), base)

    trainer.save_model(tmp_path / "saved")
    assert not list(tmp_path.glob("*/ref"))
    if name != "pissa":  # Its adapter needs the base model that it rewrote.
        expected = tiny.plain_logits(trainer.model, [20, 8, 9])
        loaded = PeftModel.from_pretrained(tiny.model(), tmp_path / "saved")
        torch.testing.assert_close(tiny.plain_logits(loaded, [20, 8, 9]), expected)
        torch.testing.assert_close(
            tiny.plain_logits(trainer.model.merge_and_unload(), [20, 8, 9]), expected, atol=1e-4, rtol=0
        )


def test_the_reference_adapter_changes_no_loss_and_copies_no_base_weight(tmp_path):
    ours, stock = (tiny.trainer(tmp_path, *callbacks, peft=tiny.lora()) for callbacks in ([every(99)], []))
    trainable, total = stock.model.get_nb_trainable_parameters()
    assert ours.model.get_nb_trainable_parameters() == (trainable, total + trainable)
    ours.train(), stock.train()
    assert tiny.logged(ours) == pytest.approx(tiny.logged(stock), abs=1e-6)
    assert list(ours.model.peft_config) == ["default"]


def test_kl_adaptive_moves_just_when_the_threshold_is_passed(tmp_path):
    callback = ReferenceUpdateCallback({"name": "kl_adaptive", "threshold": 0.1, "every": 2, "max_new_tokens": 6})
    trainer = tiny.trainer(tmp_path, callback, peft=tiny.lora(), num_train_epochs=3, learning_rate=8e-3)
    trainer.train()
    checks = {log["step"]: log["curri/kl"] for log in trainer.state.log_history if "curri/kl" in log}
    moved = [step for step, kl in checks.items() if kl > 0.1]
    assert list(checks) == list(range(2, 19, 2))
    assert 0 < len(moved) < len(checks)
    assert [event["step"] for event in tiny.events(tmp_path, "reference_update")] == moved
    assert fresh_steps(trainer) == [1, *(step + 1 for step in moved if step < 18)]


def test_checks_do_not_disturb_training(tmp_path):
    def losses(*callbacks):
        trainer = attach(tiny.trainer(tmp_path, *callbacks, policy=tiny.model("gpt2"), disable_dropout=False))
        trainer.train()
        return tiny.logged(trainer)

    assert losses(ReferenceUpdateCallback(threshold=1e9, every=1, max_new_tokens=3)) == losses()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.matrix
def test_stages_are_shared_whatever_the_order_of_the_list(tmp_path, order):
    callbacks = [CurriculumCallback(grid=(1, 3)), ReferenceUpdateCallback("per_stage")][::order]
    trainer = tiny.trainer(tmp_path, *callbacks, peft=tiny.lora())
    trainer.train()
    assert fresh_steps(trainer) == [1, 3, 5]


def test_kl_is_measured_on_the_stages_own_prompts(tmp_path, monkeypatch):
    callbacks = CurriculumCallback(grid=(1, 3)), ReferenceUpdateCallback(max_new_tokens=1)
    trainer, seen = attach(tiny.trainer(tmp_path, *callbacks)), {}

    def sample(engine, requests, *args, **kwargs):
        rows = {request.prompt[0] - tiny.FIRST_TAG for request in requests}
        seen.setdefault(trainer.state.global_step, set()).update(rows)
        return stock(engine, requests, *args, **kwargs)

    stock = Engine.sample
    monkeypatch.setattr(Engine, "sample", sample)
    trainer.train()
    assert seen == {2: {2, 5, 8, 11}, 4: {1, 4, 7, 10}, 6: {0, 3, 6, 9}}


@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.matrix
def test_evaluation_is_against_the_starting_reference(tmp_path, peft, attached):
    def build(**args):
        reference = None if peft else tiny.model()
        given = {"eval_dataset": {"one": tiny.pairs(4), "two": tiny.pairs(6)}} if args else None
        callback = every(2, ref_model=reference)
        made = tiny.trainer(
            tmp_path, callback, peft=tiny.lora() if peft else None, ref_model=reference, given=given, **args
        )
        return attach(made) if attached else made

    def plain_loss():
        start, losses = tiny.model(), []
        for row in trainer.eval_dataset["two"]:
            ratios = [
                (
                    tiny.plain_log_probs(trainer.model, row["prompt_ids"], ids)
                    - tiny.plain_log_probs(start, row["prompt_ids"], ids)
                ).sum()
                for ids in (row["chosen_ids"], row["rejected_ids"])
            ]
            losses.append(-torch.nn.functional.logsigmoid(0.1 * (ratios[0] - ratios[1])).item())
        return sum(losses) / len(losses)

    trainer, unevaluated, expected = build(eval_strategy="steps", eval_steps=2), build(), []
    trainer.add_callback(After(lambda step: expected.append(plain_loss())))
    trainer.train(), unevaluated.train()
    assert tiny.logged(trainer, "eval_two_loss") == pytest.approx(expected[1::2], abs=1e-4)
    assert fresh_steps(trainer) == fresh_steps(unevaluated) == [1, 3, 5]
    assert trainer.evaluate()["eval_two_loss"] == pytest.approx(expected[-1], abs=1e-4)


def test_an_unforeseen_evaluation_is_against_the_starting_reference(tmp_path):
    trainer = tiny.trainer(tmp_path, every(6))
    trainer.train()
    stock = tiny.trainer(tmp_path / "stock", policy=trainer.model, ref_model=tiny.model())
    expected = stock.evaluate(stock.train_dataset)["eval_loss"]
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(expected, abs=1e-6) != LN2


def with_stale_columns():
    return tiny.pairs(4, ref_chosen_logps=[-1.0] * 4, ref_rejected_logps=[-2.0] * 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f: tiny.trainer(f, every(2, ref_model=(m := tiny.model())), policy=m), "ref_model is model"),
        (lambda f: attach(tiny.trainer(f, every(2, ref_model=tiny.model()))), "is not the trainer's"),
        (lambda f: attach(tiny.trainer(f, every(2), peft=tiny.lora(), ref_model=tiny.model())), "Remove ref_model"),
        (lambda f: tiny.trainer(f, every(2), sync_ref_model=True), "sync_ref_model"),
        (lambda f: attach(tiny.trainer(f, sync_ref_model=True), every(2)), "sync_ref_model"),
        (lambda f: tiny.trainer(f, every(2), precompute_ref_log_probs=True), "precompute_ref_log_probs"),
        (lambda f: tiny.trainer(f, every(2), peft=tiny.lora(), data=with_stale_columns()), "ref_chosen_logps"),
        (lambda f: attach(tiny.trainer(f, every(2), ref_model=tiny.model(intermediate_size=8))), "same architecture"),
        (lambda f: tiny.trainer(f, every(2), policy=tiny.model("qwen2"), peft=tiny.lora(bias="all")), "bias='none'"),
        (lambda f: tiny.trainer(f, every(2), peft=IA3Config(task_type="CAUSAL_LM")), "needs LoRA"),
        (lambda f: tiny.trainer(f, every(2), every(3), peft=tiny.lora()), "twice"),
    ],
)
def test_conflicts_fail_before_the_first_step(tmp_path, build, message):
    def train():
        trainer = build(tmp_path)
        trainer.add_callback(After(lambda step: pytest.fail("a step was taken")))
        trainer.train()

    with pytest.raises(CurriError, match=message):
        train()


@pytest.mark.slow
def test_a_second_train_goes_on_from_the_moved_reference(tmp_path):
    for peft in (tiny.lora(), None):
        reference = None if peft else tiny.model()
        trainer = tiny.trainer(tmp_path, every(3, ref_model=reference), peft=copy.deepcopy(peft), ref_model=reference)
        trainer.train(), trainer.train()
        assert fresh_steps(trainer) == [1, 4]


def test_an_adapter_added_late_has_no_dropout_where_trl_turned_it_off(tmp_path):
    trainer = attach(tiny.trainer(tmp_path, peft=tiny.lora(lora_dropout=0.5)), every(3))
    trainer.train()
    assert fresh_steps(trainer) == [1, 4]


@pytest.mark.slow
def test_attaching_after_stock_training_keeps_the_base_model_as_reference(tmp_path):
    trainer = tiny.trainer(tmp_path, peft=tiny.lora())
    trainer.train()
    attach(trainer, every(3)).train()
    assert fresh_steps(trainer) == [4]


@pytest.mark.parametrize("policy", ["per_stage", "interval"])
def test_a_policy_that_can_never_move_says_so(tmp_path, policy):
    with pytest.warns(CurriWarning, match="will never move"):
        tiny.trainer(tmp_path, ReferenceUpdateCallback(policy), peft=tiny.lora(), max_steps=1).train()
