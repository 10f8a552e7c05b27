"""A KL target in real trainers: the rates that reach the optimizer, and where the model ends."""

import json
import math
import statistics

import numpy as np
import pytest
import torch
import trl
from accelerate.utils import extract_model_from_parallel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainerCallback

from curri_plugins import (
    CurriError,
    CurriWarning,
    GroupCallback,
    HealthCallback,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    TargetKLCallback,
    online_dataset,
)
from curri_plugins.base.errors import HealthWarning
from curri_plugins.training.features.step_signal import draw_completions
from tests import rewarded, tiny
from tests.training.test_settings import other_trainer


class Rates(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        self.seen.append([group["lr"] for group in optimizer.param_groups])


@torch.no_grad()
def plain_kl(model, tokens=8, start=None):
    """To the tiny initial model, along the model's own samples, in float32."""
    torch.manual_seed(0)
    model, found = extract_model_from_parallel(model, keep_fp32_wrapper=False).float().eval(), []
    start = (start or tiny.model()).eval()
    for prompt in tiny.prompts(12):
        ids = torch.tensor([tiny.tokenizer()(prompt).input_ids] * 8, device=model.device)
        is_open = torch.ones(8, dtype=torch.bool, device=model.device)
        for _ in range(tokens):
            ours, theirs = (each(ids.to(each.device)).logits[:, -1].log_softmax(-1) for each in (model, start))
            found += (ours.exp() * (ours - theirs.to(ours))).sum(-1)[is_open].tolist()
            ids = torch.cat([ids, ours.exp().multinomial(1)], 1)
            is_open &= ids[:, -1] != tiny.EOS
    return sum(found) / len(found)


def kl_terms(model, start, completions):
    """The KL at each position of the (prompt, completion) pairs."""
    terms = []
    for prompt, tokens in completions:
        ours, theirs = (
            tiny.plain_logits(each, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(-1) for each in (model, start)
        )
        terms += (ours.exp() * (ours - theirs)).sum(-1).tolist()
    return terms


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
@pytest.mark.matrix
def test_the_run_ends_within_twice_the_target(tmp_path, kind, target, args):
    trainer = build(tmp_path, kind, TargetKLCallback(target), **args)
    trainer.train()
    assert target / 2 < tiny.logged(trainer, "curri/kl_to_start")[-1] < 2 * target
    assert target / 2 < plain_kl(trainer.model, 4 if kind in ("online", "GRPO", "RLOO") else 8) < 2 * target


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
    (trainer := build(tmp_path, "lora", TargetKLCallback(0.05), policy=policy, max_steps=24)).train()
    assert 0.05 / 2 < tiny.logged(trainer, "curri/kl_to_start")[-1] < 2 * 0.05


def test_the_health_checks_advise_on_the_target_and_not_on_the_rate(tmp_path):
    with pytest.warns(HealthWarning, match="Train for more than"):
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
    assert f"would use learning_rate={found:.2g}" in capsys.readouterr().out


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
    measured = (entry for entry in trainer.state.log_history if entry.keys() & {"curri/step_kl", "curri/kl_to_start"})
    assert set(changes) <= {entry["step"] for entry in measured}
    assert len(changes) < 24


@pytest.mark.parametrize("kind", ["pairs", "lora", "moving", "GRPO", "stream"])
@pytest.mark.slow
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


@pytest.mark.parametrize("kind", ["pairs", "GRPO"])
@pytest.mark.slow
def test_a_resumed_run_follows_a_lower_target(tmp_path, kind):
    build(tmp_path, kind, TargetKLCallback(0.3), max_steps=24, save_steps=3).train()
    (resumed := build(tmp_path, kind, TargetKLCallback(0.02), max_steps=24)).train(str(tmp_path / "checkpoint-3"))
    assert 0.02 / 2 < tiny.logged(resumed, "curri/kl_to_start")[-1] < 2 * 0.02
    with pytest.warns(CurriWarning, match="the learning rate is 0.*resume from an earlier checkpoint"):
        build(tmp_path, kind, TargetKLCallback(1e-3), max_steps=24).train(str(tmp_path / "checkpoint-21"))


@pytest.mark.parametrize(
    "first", [[], [HealthCallback()], [TargetKLCallback(0.02)]], ids=["stock", "watched", "steered"]
)
@pytest.mark.matrix
def test_a_resumed_run_follows_a_lower_learning_rate(tmp_path, first):
    build(tmp_path, "pairs", *first, max_steps=4, save_steps=1).train()
    for step in (2, 3):  # And again from a checkpoint of the resumed run.
        trainer = build(
            tmp_path, "pairs", HealthCallback(), rates := Rates(), max_steps=4, save_steps=1, learning_rate=1e-4
        )
        trainer.train(str(tmp_path / f"checkpoint-{step}"))
        assert [rate for rate, _ in rates.seen] == pytest.approx([1e-4 * (1 - n / 4) for n in range(step, 4)])


def test_a_scheduler_that_cannot_follow_a_new_learning_rate_says_so(tmp_path):
    args = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch", "max_steps": 2, "save_steps": 1}
    args["given"] = {"eval_dataset": tiny.pairs(2)}
    build(tmp_path, "pairs", HealthCallback(), **args).train()
    with pytest.raises(CurriError, match=r"learning_rate was 0\.01 and is 0\.001"):
        build(tmp_path, "pairs", HealthCallback(), learning_rate=1e-3, **args).train(str(tmp_path / "checkpoint-1"))


def test_the_health_checks_read_its_samples_and_change_nothing(tmp_path):
    (alone := build(tmp_path, "pairs", TargetKLCallback(0.02), max_steps=8)).train()
    (both := build(tmp_path, "pairs", TargetKLCallback(0.02), HealthCallback(), max_steps=8)).train()
    assert tiny.same(tiny.weights(both.model), tiny.weights(alone.model))
    checks = tiny.lines(tmp_path / "_curri" / "health.jsonl")
    assert (checks[0]["step"], checks[-1]["step"]) == (0, 8)
    assert len(checks) > 2
    assert checks[-1]["kl"] == pytest.approx(tiny.logged(alone, "curri/kl_to_start")[-1], rel=1e-3)


@pytest.mark.slow
def test_a_run_that_ends_short_says_whether_its_kl_levelled_off(tmp_path, capsys):
    converged = build(tmp_path, "GRPO", TargetKLCallback(0.5), beta=20.0, max_steps=48)
    converged.train()
    assert plain_kl(converged.model, 4) < 0.5 / 2
    assert "KL levelled off" in capsys.readouterr().out
    build(tmp_path, "GRPO", TargetKLCallback(0.9), max_steps=24).train()
    assert "KL was still growing" in capsys.readouterr().out


def with_end_token_bias(bias):
    policy = tiny.model()
    policy.lm_head.bias = torch.nn.Parameter(bias * (torch.arange(len(tiny.WORDS)) == tiny.EOS), requires_grad=False)
    return policy


@pytest.mark.parametrize(("bias", "max_kl"), [(-20.0, None), (20.0, None), (20.0, 0.2)])
def test_offline_auto_goes_by_the_longer_of_the_samples_and_the_data_and_by_the_budget(tmp_path, bias, max_kl):
    callbacks = TargetKLCallback(), HealthCallback(max_kl=max_kl)
    (trainer := build(tmp_path, "pairs", *callbacks, policy=with_end_token_bias(bias), max_steps=1)).train()
    data_length = statistics.fmean(map(len, trainer.train_dataset["chosen_ids"]))
    wanted = 0.1 if max_kl else 3 / 24 if bias < 0 else 3 / data_length
    assert tiny.plan(tmp_path)["settings"]["target_kl"] == pytest.approx(wanted, rel=0.01)


def test_a_model_that_ends_at_once_is_measured_where_it_is_trained(tmp_path):
    def model():
        """It is sure to end after a prompt, whose last word is a tag here, and nowhere else."""
        policy = tiny.model()
        embeddings = policy.model.embed_tokens.weight.data
        embeddings[:, 0] = 10.0 * (torch.arange(len(embeddings)) >= tiny.FIRST_TAG)
        policy.lm_head.weight.data[tiny.EOS, 0] = 4
        return policy

    data = tiny.pairs(12, prompt=tiny.TAGS[:12])
    trainer = build(
        tmp_path, "pairs", TargetKLCallback(0.05), HealthCallback(), policy=model(), data=data, max_steps=60
    )
    trainer.train()
    assert tiny.lines(tmp_path / "_curri" / "health.jsonl")[0]["length"] == 1
    terms = kl_terms(trainer.model, model(), [(row["prompt_ids"], row["chosen_ids"]) for row in trainer.train_dataset])
    assert 0.05 / 4 < statistics.fmean(terms) < 2 * 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.slow
def test_rounding_to_16_bits_is_not_reported_as_movement(tmp_path, family, dtype):
    """With such large weights, rounding alone gives a KL of over 0.001."""

    def model():
        return tiny.model(family, initializer_range=1.0).to(dtype)

    trainer = build(tmp_path, "pairs", TargetKLCallback(5e-4), policy=model(), bf16=True, max_steps=24, save_steps=24)
    trainer.train()
    reported = tiny.logged(trainer, "curri/kl_to_start")[-1]
    # A few positions hold most of such a model's KL, so the comparison has to use the run's own samples.
    state = json.loads((tmp_path / "checkpoint-24" / "curri" / "state.json").read_text())
    trained = extract_model_from_parallel(trainer.model, keep_fp32_wrapper=False).float().eval()
    terms = kl_terms(trained, model().float().eval(), state["target_kl"]["samples"]["completions"])
    assert reported == pytest.approx(statistics.fmean(terms), rel=0.01)
    assert 1e-6 < reported < 1e-3


def only_in_16_bits():
    def refuse(module, inputs):
        if inputs[0].dtype == torch.float32:
            raise RuntimeError("This kernel needs bfloat16.")

    policy = tiny.model(initializer_range=1.0).bfloat16()
    policy.model.layers[0].mlp.register_forward_pre_hook(refuse)
    return policy


def test_a_model_that_fails_in_float32_is_told_what_cannot_be_measured(tmp_path):
    refused = build(tmp_path, "pairs", TargetKLCallback(1e-4), policy=only_in_16_bits(), bf16=True)
    with pytest.warns(CurriWarning, match="needs bfloat16"), pytest.raises(CurriError, match="Rounding alone"):
        refused.train()
    args = {"policy": only_in_16_bits(), "bf16": True, "learning_rate": 1e-5, "max_steps": 4}
    with pytest.warns(HealthWarning, match="did not change.*below the .* that can be measured"):
        build(tmp_path, "pairs", HealthCallback(), **args).train()


def test_padding_free_batches_are_measured_as_padded_ones_are(tmp_path):
    def rates(padding_free):
        args = {"padding_free": padding_free, "max_length": None, "per_device_train_batch_size": 3, "max_steps": 1}
        (trainer := build(tmp_path, "SFT", **args)).train()
        batch = trainer.data_collator([trainer.train_dataset[row] for row in range(3)])
        return draw_completions([batch], 1, np.random.default_rng(0)), trainer.train_dataset[0]

    (padded, row), (packed, _) = rates(False), rates(True)
    assert packed == padded
    assert tuple(row["input_ids"]) in [(*each.prompt, *each.tokens) for each in packed]
    assert {tiny.WORDS[each.tokens[0]] for each in packed} == {"a"}


def test_with_no_signal_the_rate_does_not_climb(tmp_path):
    callbacks = TargetKLCallback(), (rates := Rates())
    rewarded.build(tmp_path, lambda prompts, **_: [0.0] * len(prompts), *callbacks, weight_decay=0.1).train()
    assert max(step[0] for step in rates.seen) == rates.seen[0][0]


@pytest.mark.parametrize(
    ("callbacks", "args", "message"),
    [
        ((), {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}, "control a ReduceLROnPlateau"),
        ((HealthCallback(max_kl=1e-9),), {}, "above the KL budget, max_kl=1e-09"),
        ((), {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 1e-5}}, "min_lr_rate"),
    ],
)
def test_what_cannot_be_steered_is_refused(tmp_path, callbacks, args, message):
    with pytest.raises(CurriError, match=message):
        build(
            tmp_path, "pairs", TargetKLCallback(1e-8), *callbacks, given={"eval_dataset": tiny.pairs(2)}, **args
        ).train()
