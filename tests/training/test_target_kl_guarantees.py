"""What a KL target promises in GRPO and RLOO, whatever the rewards: a bound, no harm, and a true account."""

import itertools
import random
import re

import pytest
import torch
from transformers import TrainerCallback

from curri_plugins import HealthCallback, TargetKLCallback
from tests import rewarded, tiny
from tests.training.test_target_kl import plain_kl

STEPS = 48
LETTERS = [tiny.WORDS.index(letter) for letter in tiny.LETTERS]


def is_right(ids):
    return float(ids[0] in LETTERS)


PATTERNS = {
    "dense": lambda ids, row, step: sum(token in LETTERS for token in ids) + ids[0] / 100,
    "binary": lambda ids, row, step: is_right(ids),
    "sparse": lambda ids, row, step: is_right(ids) * (row % 6 == 0),
    "long ties": lambda ids, row, step: 0.3 if 4 <= step < 34 else is_right(ids),
    "late": lambda ids, row, step: is_right(ids) * (step >= 30),
    "growing scale": lambda ids, row, step: is_right(ids) * (1e-3 if step < 30 else 1),
    "shrinking scale": lambda ids, row, step: is_right(ids) * (1e-4 if step % 20 > 3 else 100),
    "tiny, then ordinary": lambda ids, row, step: is_right(ids) * (1e-10 if step < 36 else 1),
    "early outlier": lambda ids, row, step: -100 * (ids[0] % 2) if step == 0 else is_right(ids),
    "none": lambda ids, row, step: 0.3,
}
UNNORMALIZED = ("growing scale", "shrinking scale", "tiny, then ordinary", "early outlier")
SCHEDULES = [
    {"lr_scheduler_type": "linear"},
    {"lr_scheduler_type": "constant"},
    {"lr_scheduler_type": "cosine", "warmup_steps": 10},
    {"lr_scheduler_type": "cosine_with_restarts", "lr_scheduler_kwargs": {"num_cycles": 2}},
]


class Run(TrainerCallback):
    """Trains, and notes the learning rate of each step in which the rewards of some prompt differed."""

    def __init__(self, folder, pattern, target, *callbacks, lora=False, **args):
        self.pattern, self.rates, self.differed = PATTERNS[pattern], [], False
        args = {"max_steps": STEPS, "learning_rate": 1e-6, "gradient_checkpointing": False} | args
        callbacks = TargetKLCallback(target), *callbacks, self
        self.trainer = rewarded.build(folder, self.reward, *callbacks, peft=tiny.lora() if lora else None, **args)
        self.trainer.train()

    def reward(self, completion_ids, number, trainer_state, **_):
        step = trainer_state.global_step
        rewards = [self.pattern(ids, row, step) for ids, row in zip(completion_ids, number, strict=True)]
        self.differed = any(len(set(rewards[start : start + 4])) > 1 for start in range(0, len(rewards), 4))
        return rewards

    def on_pre_optimizer_step(self, args, state, control, optimizer, lr_scheduler, **kwargs):
        if self.differed:
            self.rates.append((optimizer.param_groups[0]["lr"], lr_scheduler.lr_lambdas[0](state.global_step)))


def pass_rate(model, stride=1):
    prompts = (tiny.tokenizer()(prompt).input_ids for prompt in tiny.prompts(12)[::stride])
    return torch.stack([tiny.plain_logits(model, ids)[-1].float().softmax(-1)[LETTERS].sum() for ids in prompts]).mean()


def draw_settings(pattern, repeat):
    rng = random.Random(f"{pattern} {repeat}")
    return rng.choice(SCHEDULES) | {
        "seed": rng.randrange(1000),
        "max_completion_length": rng.choice([1, 2, 4, 12]),
        "lora": rng.random() < 0.4,
        "bf16": rng.random() < 0.3,
        "kind": "RLOO" if pattern in UNNORMALIZED else rng.choice(["GRPO", "GRPO", "RLOO"]),
        "beta": rng.choice([0.0, 0.0, 0.04]),
        "target": rng.choice([0.005, 0.03, 0.1]),
    }


@pytest.mark.parametrize(("pattern", "repeat"), [*itertools.product(PATTERNS, range(2))])
@pytest.mark.matrix
def test_no_measurement_is_past_twice_the_target_and_the_account_is_true(tmp_path, capsys, pattern, repeat):
    settings = draw_settings(pattern, repeat)
    run, target = Run(tmp_path, pattern, **settings), settings["target"]
    printed, measured = capsys.readouterr().out, tiny.logged(run.trainer, "curri/kl_to_start")
    true_kl = plain_kl(run.trainer.model, settings["max_completion_length"])
    assert max(*measured, true_kl) <= 2 * target
    if not run.rates:
        assert "KL to the initial model" not in printed
        assert [event["check"] for event in tiny.events(tmp_path, "health")][-1] == "not_learning"
        return
    said = float(re.search(r"KL to the initial model is (\S+) nats", printed)[1])
    assert true_kl / 2 < said < 2 * true_kl
    assert ("ends below the target" in printed) == (measured[-1] < target / 2)
    if cap := re.search(r"by only (\S+) nats", printed):
        assert max(tiny.logged(run.trainer, "curri/step_kl")) > float(cap[1]) / 10
    if few := re.search(r"only (\d+) of", printed):
        assert int(few[1]) == len(run.rates)
    rates, shares = zip(*run.rates, strict=True)
    assert float(re.search(r"learning_rate=(\S+)\.", printed)[1]) == pytest.approx(sum(rates) / sum(shares), rel=0.06)


@pytest.mark.parametrize("pattern", ["binary", "sparse", "long ties", "late", "shrinking scale", "early outlier"])
@pytest.mark.slow
def test_a_target_that_is_out_of_reach_ends_short_and_does_no_harm(tmp_path, capsys, pattern):
    settings = draw_settings(pattern, "far") | {"target": 3, "max_completion_length": 4}
    settings["max_steps"] = 2 * STEPS if pattern == "sparse" else STEPS
    run = Run(tmp_path, pattern, settings.pop("target"), HealthCallback(), **settings)
    assert "ends below the target" in capsys.readouterr().out
    assert plain_kl(run.trainer.model, 4) < 1.5
    stride = 6 if pattern == "sparse" else 1
    assert pass_rate(run.trainer.model, stride) > pass_rate(tiny.model(), stride)
    assert not any(check["troubles"] for check in tiny.lines(tmp_path / "_curri" / "health.jsonl"))


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.slow
def test_sgd_does_not_jump_when_the_rewards_grow(tmp_path, seed):
    args = {"kind": "RLOO", "optim": "sgd", "lr_scheduler_type": "constant", "seed": seed, "beta": 0.0}
    measured = tiny.logged(Run(tmp_path, "growing scale", 0.01, **args).trainer, "curri/kl_to_start")
    assert 0.01 / 10 < max(measured) <= 2 * 0.01


@pytest.mark.slow
def test_an_early_outlier_does_not_hold_the_rate_down(tmp_path):
    run = Run(tmp_path, "early outlier", "auto", kind="RLOO", beta=0.0)
    assert pass_rate(run.trainer.model) > 1.5 * pass_rate(tiny.model())


def test_a_very_short_run_does_not_blame_the_cap(tmp_path, capsys):
    Run(tmp_path, "dense", 0.1, max_steps=3)
    assert "finding the learning rate took much of the run" in capsys.readouterr().out


def test_steps_with_no_signal_leave_the_rate_where_it_was(tmp_path):
    run = Run(tmp_path, "long ties", "auto", lr_scheduler_type="constant", weight_decay=0.1, beta=0.04)
    during_ties = tiny.logged(run.trainer, "learning_rate")[4:35]
    assert max(during_ties) == during_ties[0]


def test_auto_learns_and_slows_down_before_the_budget(tmp_path, capsys):
    run = Run(tmp_path, "dense", "auto", HealthCallback(max_kl=0.1), lr_scheduler_type="constant")
    assert 0.05 < max(tiny.logged(run.trainer, "curri/kl_to_start")) <= 0.1
    assert "to stay within max_kl=0.1" in capsys.readouterr().out
    assert pass_rate(run.trainer.model) > 1.2 * pass_rate(tiny.model())


@pytest.mark.slow
def test_a_length_limit_that_no_completion_reaches_has_no_effect(tmp_path):
    def rates(limit):
        policy = tiny.model()
        bias = 4.0 * (torch.arange(len(tiny.WORDS)) == tiny.EOS)
        policy.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
        run = Run(tmp_path, "binary", "auto", policy=policy, max_completion_length=limit, max_steps=16)
        assert max(tiny.logged(run.trainer, "completions/clipped_ratio")) == 0
        return tiny.logged(run.trainer, "learning_rate")

    assert rates(100) == pytest.approx(rates(40), rel=1e-3)


@pytest.mark.parametrize(
    "args",
    [{"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}, {"num_iterations": 2}, {"bf16": True}],
    ids=str,
)
@pytest.mark.matrix
def test_the_logged_kl_of_a_step_is_that_along_its_untied_completions(tmp_path, args):
    """The tiny vocabulary fits into the buckets, and a step has so few tokens that all are measured."""
    completions, weights = [], []

    def reward(prompts, completion_ids, number, **_):
        completions[:] = {
            (tuple(tiny.tokenizer()(prompt).input_ids), tuple(ids))
            for place, (prompt, ids) in enumerate(zip(prompts, completion_ids, strict=True))
            if place < 4
        }
        return [place * (place < 4) for place in range(len(prompts))]

    def note(step):
        weights.append((tiny.weights(trainer.model), completions.copy()))

    trainer = rewarded.build(tmp_path, reward, TargetKLCallback(), tiny.After(note), max_steps=6, **args)
    trainer.train()
    models = [tiny.model(), tiny.model()]
    for model, (state, _) in zip(models, weights[3:5], strict=True):
        model.load_state_dict(state)
    terms = []
    for prompt, ids in weights[4][1]:
        before, after = (tiny.plain_logits(m, prompt + ids)[len(prompt) - 1 : -1].log_softmax(-1) for m in models)
        terms += (before.exp() * (before - after)).sum(-1).tolist()
    assert trainer.state.log_history[4]["curri/step_kl"] == pytest.approx(sum(terms) / len(terms), rel=0.05)
