"""A KL target in real trainers: the rates that reach the optimizer, and where the model ends."""

import math

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from curri_plugins import (
    CurriError,
    GroupCallback,
    HealthCallback,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    TargetKLCallback,
    online_dataset,
)
from curri_plugins.base.errors import HealthWarning
from tests import rewarded, tiny
from tests.training.test_settings import other_trainer


class Rates(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.seen.append([group["lr"] for group in optimizer.param_groups])


@torch.no_grad()
def plain_kl(model, tokens=8):
    """To the tiny starting model, along the model's own samples."""
    torch.manual_seed(0)
    model, start, found = model.float().eval(), tiny.model(), []
    for prompt in tiny.prompts(12):
        ids = torch.tensor([tiny.tokenizer()(prompt).input_ids] * 8, device=model.device)
        is_open = torch.ones(8, dtype=torch.bool, device=model.device)
        for _ in range(tokens):
            ours, theirs = (each(ids.to(each.device)).logits[:, -1].log_softmax(-1) for each in (model, start))
            found += (ours.exp() * (ours - theirs.to(ours))).sum(-1)[is_open].tolist()
            ids = torch.cat([ids, ours.exp().multinomial(1)], 1)
            is_open &= ids[:, -1] != tiny.EOS
    return sum(found) / len(found)


def build(folder, kind, *callbacks, **args):
    args = {"max_steps": 40, "gradient_checkpointing": False} | args
    if kind in ("GRPO", "RLOO"):
        return rewarded.build(folder, tiny.likes_a, *callbacks, kind=kind, **args)
    if kind == "SFT":
        data = tiny.pairs(12).rename_column("chosen", "completion").select_columns(["prompt", "completion"])
        given = {"train_dataset": data, "processing_class": tiny.tokenizer(), "callbacks": list(callbacks)}
        return trl.SFTTrainer(tiny.model(), tiny.config(folder, trl.SFTConfig, **args), **given)
    if kind == "KTO":
        return other_trainer("kto", folder, *callbacks, **args)
    if kind == "online":
        callbacks += OnlineSamplingCallback("on_policy", tiny.likes_a, max_new_tokens=4), GroupCallback()
        args["data"] = online_dataset(rewarded.prompts(12))
    if kind == "stream":
        args["data"] = tiny.pairs(24).to_iterable_dataset()
    if kind == "moving":
        callbacks += (ReferenceUpdateCallback("interval", every=4),)
    return tiny.trainer(folder, *callbacks, peft=tiny.lora() if kind == "lora" else None, **args)


@pytest.mark.parametrize(
    ("kind", "target", "args"),
    [
        *((kind, 0.02, {}) for kind in ("pairs", "lora", "online", "moving", "GRPO", "RLOO", "SFT", "KTO")),
        ("pairs", 0.1, {"warmup_steps": 5, "lr_scheduler_type": "cosine"}),
        ("pairs", 0.02, {"bf16": True}),
    ],
    ids=str,
)
def test_the_run_ends_within_twice_the_target(tmp_path, kind, target, args):
    trainer = build(tmp_path, kind, TargetKLCallback(target), **args)
    trainer.train()
    assert target / 2 < tiny.logged(trainer, "curri/kl_to_start")[-1] < 2 * target
    assert target / 2 < plain_kl(trainer.model) < 2 * target


def test_so_does_one_in_fp16_whose_first_steps_overflow(tmp_path):
    trainer = build(tmp_path, "pairs", TargetKLCallback(0.02), fp16=True, optim="adamw_torch")
    trainer.accelerator.native_amp = True  # Accelerate turns it off on a CPU.
    trainer.accelerator.scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=2.0**25)
    trainer.train()
    assert 20 < trainer.lr_scheduler.last_epoch < 38  # The schedule waits for a step that is skipped.
    assert 0.02 / 2 < plain_kl(trainer.model) < 2 * 0.02


def test_under_qlora_the_run_ends_within_twice_the_target(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    policy = AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map="cpu")
    (trainer := build(tmp_path, "lora", TargetKLCallback(0.05), policy=policy, max_steps=16)).train()
    assert 0.05 / 2 < tiny.logged(trainer, "curri/kl_to_start")[-1] < 2 * 0.05


def test_the_health_checks_advise_on_the_target_and_not_on_the_rate(tmp_path):
    with pytest.warns(HealthWarning, match="or raise target_kl"):
        build(tmp_path, "pairs", TargetKLCallback(1e-5), HealthCallback(), max_steps=4).train()


def test_the_given_rate_does_not_matter_and_the_log_shows_the_one_in_use(tmp_path, capsys):
    def run(rate):
        trainer = build(tmp_path, "pairs", TargetKLCallback(0.02), rates := Rates(), learning_rate=rate, max_steps=12)
        trainer.train()
        assert tiny.logged(trainer, "learning_rate") == [step[0] for step in rates.seen]
        return tiny.weights(trainer.model), sum(step[0] for step in rates.seen)

    (low, total), (high, _) = run(1e-7), run(1e-2)
    assert tiny.same(low, high)
    found = tiny.plan(tmp_path)["settings"]["learning_rate"]
    assert found == pytest.approx(total / sum(1 - step / 12 for step in range(12)))
    assert f"learning_rate={found:.2g}" in capsys.readouterr().out


def test_the_schedules_shape_and_the_groups_ratios_stay(tmp_path):
    policy = tiny.model()
    head, *others = policy.parameters()
    optimizer = torch.optim.AdamW([{"params": [head], "lr": 1e-4}, {"params": others, "lr": 4e-4}])
    given = {"policy": policy, "given": {"optimizers": (optimizer, None)}, "max_steps": 48}
    trainer = build(tmp_path, "pairs", TargetKLCallback(0.02), rates := Rates(), **given)
    trainer.train()
    assert all(second == pytest.approx(4 * first) for first, second in rates.seen)
    peaks = [first / (1 - step / 48) for step, (first, _) in enumerate(rates.seen)]
    changes = [step for step in range(1, 48) if not math.isclose(peaks[step], peaks[step - 1])]
    assert set(changes) <= {entry["step"] for entry in trainer.state.log_history if "curri/step_kl" in entry}
    assert len(changes) < 24


@pytest.mark.parametrize("kind", ["pairs", "lora", "moving", "GRPO", "stream"])
def test_it_resumes_exactly(tmp_path, kind):
    def run(resume):
        trainer = build(tmp_path, kind, TargetKLCallback(0.02), HealthCallback(), max_steps=12, save_steps=1)
        trainer.train(resume)
        return tiny.weights(trainer.model), [tiny.logged(trainer, name) for name in ("learning_rate", "curri/step_kl")]

    weights, logs = run(None)
    for step in (2, 7):
        again = run(str(tmp_path / f"checkpoint-{step}"))
        assert again[1] == logs
        assert tiny.same(again[0], weights)
    with pytest.raises(CurriError, match=r"target_kl was 0\.02 and is 0\.1"):
        build(tmp_path, kind, TargetKLCallback(0.1), max_steps=12).train(str(tmp_path / "checkpoint-2"))


def test_the_health_checks_read_its_samples_and_change_nothing(tmp_path):
    (alone := build(tmp_path, "pairs", TargetKLCallback(0.02), max_steps=8)).train()
    (both := build(tmp_path, "pairs", TargetKLCallback(0.02), HealthCallback(), max_steps=8)).train()
    assert tiny.same(tiny.weights(both.model), tiny.weights(alone.model))
    checks = tiny.lines(tmp_path / "_curri" / "health.jsonl")
    assert [check["step"] for check in checks] == [0, 2, 5, 8]
    assert checks[-1]["kl"] == pytest.approx(tiny.logged(alone, "curri/kl_to_start")[-1], rel=1e-3)


def test_a_loss_that_has_converged_is_left_there(tmp_path, capsys):
    trainer = build(tmp_path, "online", TargetKLCallback(0.5), beta=10.0, max_steps=60)
    trainer.train()
    assert plain_kl(trainer.model) < 0.5 / 2
    assert "the loss has converged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("max_kl", "tokens", "target", "budget"),
    [(None, 2, 1, 2), (None, 4, 0.75, 1.5), (None, 20, 0.15, 1), (0.2, 4, 0.1, 0.2)],
)
def test_auto_goes_by_the_responses_length_and_the_budget(tmp_path, max_kl, tokens, target, budget):
    callbacks = TargetKLCallback(), HealthCallback(max_kl=max_kl)
    build(tmp_path, "GRPO", *callbacks, max_steps=1, max_completion_length=tokens).train()
    assert tiny.plan(tmp_path)["settings"]["target_kl"] == target
    assert callbacks[1].monitor.state_dict()["max_kl"] == budget


def test_with_no_signal_the_rate_does_not_climb(tmp_path):
    callbacks = TargetKLCallback(), (rates := Rates())
    rewarded.build(tmp_path, lambda prompts, **_: [0.0] * len(prompts), *callbacks, weight_decay=0.1).train()
    assert max(step[0] for step in rates.seen) == rates.seen[0][0]


@pytest.mark.parametrize(
    ("callbacks", "args", "message"),
    [
        ((), {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}, "steer a ReduceLROnPlateau"),
        ((HealthCallback(max_kl=1e-9),), {}, "past the budget, max_kl=1e-09"),
        ((), {"bf16": True}, "Rounding to 16 bits alone"),
    ],
)
def test_what_cannot_be_steered_is_refused(tmp_path, callbacks, args, message):
    with pytest.raises(CurriError, match=message):
        build(
            tmp_path, "pairs", TargetKLCallback(1e-8), *callbacks, given={"eval_dataset": tiny.pairs(2)}, **args
        ).train()
