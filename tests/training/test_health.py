"""`HealthCallback`, and the KL budget."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from peft import PromptTuningConfig

from curri_plugins import (
    CurriError,
    CurriWarning,
    GroupCallback,
    HealthCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    attach,
)
from curri_plugins.health import Progress, SampleStatistics, not_learning, repetition
from curri_plugins.training.features import health as monitoring
from tests import scenarios, tiny

SMALL = {"num_prompts": 4, "max_new_tokens": 6}
A = tiny.WORDS.index("a")


def checks(folder):
    return tiny.lines(folder / "_curri" / "health.jsonl")


def troubles(folder):
    return [(event["check"], event["step"]) for event in tiny.events(folder, "health")]


def plain_kl(policy, start, prompts):
    """At the first position of a response, where no sampling is involved."""
    ids = [tiny.tokenizer()(prompt).input_ids for prompt in prompts]
    ours, theirs = (
        torch.stack([tiny.plain_logits(m, each)[-1] for each in ids]).log_softmax(-1) for m in (policy, start)
    )
    return (ours.exp() * (ours - theirs)).sum(-1).mean().item()


def favouring(model, token, strength, first_step=3):
    """A callback that makes `model`, and not its reference, prefer one token from a step on."""

    def steer(module, args, output):
        return output + strength * (torch.arange(output.shape[-1]) == token)

    return tiny.After(lambda step: step == first_step - 1 and model.lm_head.register_forward_hook(steer))


SET_UPS = {
    "full": {},
    "attached": {"attaches": True},
    "lora": {"peft": tiny.lora},
    "pissa": {"peft": lambda: tiny.lora(init_lora_weights="pissa")},
    "another reference": {"attaches": True, "ref_model": lambda: tiny.model(seed=1)},
    "synced": {"attaches": True, "args": {"sync_ref_model": True, "ref_model_sync_steps": 2}},
    "moving": {
        "attaches": True,
        "others": lambda: [ReferenceUpdateCallback("interval", every=2, max_kl=None), PackingCallback()],
    },
    "moving lora": {"peft": tiny.lora, "others": lambda: [ReferenceUpdateCallback("interval", every=2)]},
    "groups": {"attaches": True, "others": lambda: [GroupCallback()]},
}


def build(folder, name, *callbacks, **args):
    set_up = SET_UPS[name]
    given = {kind: set_up[kind]() for kind in ("peft", "ref_model") if kind in set_up}
    args |= {"policy": tiny.model(attention_dropout=0.1), "disable_dropout": False} | set_up.get("args", {})
    trainer = tiny.trainer(folder, *set_up.get("others", list)(), *callbacks, **given, **args)
    return attach(trainer) if set_up.get("attaches") else trainer


@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.matrix
def test_kl_is_to_the_starting_model_and_watching_changes_no_weight(tmp_path, name):
    unwatched = build(tmp_path / "plain", name)
    unwatched.train()
    trainer = build(tmp_path, name, HealthCallback(3, num_prompts=5, max_new_tokens=1))
    trainer.train()
    start, _, last = checks(tmp_path)
    assert tiny.same(tiny.weights(trainer.model), tiny.weights(unwatched.model))
    assert last["kl"] == pytest.approx(plain_kl(trainer.model, tiny.model(), start["prompts"]), rel=1e-3)
    assert tiny.logged(trainer, "curri/kl_to_start")[-1] == last["kl"] > 0.001
    assert (start["step"], start["kl"], last["step"], len(set(start["prompts"]))) == (0, 0, 6, 5)


@pytest.mark.parametrize("name", ["full", "lora", "moving", "moving lora", "pissa"])
@pytest.mark.slow
def test_a_resumed_run_goes_on_with_the_same_checks(tmp_path, name):
    def train(resume):
        callback = HealthCallback(2, max_kl=1e-4, **SMALL)
        build(tmp_path, name, callback, save_strategy="steps", save_steps=3).train(resume)
        return checks(tmp_path), troubles(tmp_path)

    unbroken = train(None)
    assert train(str(tmp_path / "checkpoint-3")) == unbroken
    assert unbroken[1] == [("runaway_kl", 2)]
    assert (tmp_path / "checkpoint-3" / "curri" / "start.safetensors").exists() == (name == "pissa")
    assert not (tmp_path / "_curri" / "start.safetensors").exists()


@pytest.mark.slow
def test_it_can_join_and_leave_a_run_that_is_resumed(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 4}
    (unbroken := scenarios.build(tmp_path, **saving)).train()
    joined = attach(scenarios.build(tmp_path, **saving), HealthCallback(4, num_prompts=3, max_new_tokens=1))
    joined.train(str(tmp_path / "checkpoint-4"))
    start, *_, last = checks(tmp_path)
    assert last["kl"] == pytest.approx(plain_kl(joined.model, tiny.model(), start["prompts"]), rel=1e-3)
    (left := scenarios.build(tmp_path)).train(str(tmp_path / "checkpoint-8"))
    assert tiny.logged(left) == tiny.logged(joined) == tiny.logged(unbroken)


@pytest.mark.parametrize(
    ("token", "expected"), [(A, {"repetition", "runaway_kl"}), (tiny.EOS, {"repetition", "runaway_kl", "length_drift"})]
)
@pytest.mark.matrix
def test_a_collapse_is_named_once_with_its_samples(tmp_path, token, expected):
    policy = tiny.model()
    trainer = attach(
        tiny.trainer(tmp_path, HealthCallback(1), favouring(policy, token, 30), policy=policy, learning_rate=1e-4)
    )
    with pytest.warns(CurriWarning, match="Health check") as caught:
        trainer.train()
    found = [(name, step) for name, step in troubles(tmp_path) if name in expected]
    assert sorted(found) == [(name, 3) for name in sorted(expected)]
    assert min(step for _, step in troubles(tmp_path)) == 3
    assert len([each for each in caught if "Health check repetition" in str(each.message)]) == 1
    assert set(checks(tmp_path)[-1]["samples"]) == {" ".join("a" * 24) if token == A else ""}


@pytest.mark.parametrize("name", ["full", "moving"])
@pytest.mark.matrix
def test_stop_saves_a_checkpoint_that_resumes(tmp_path, name):
    (unbroken := build(tmp_path / "unbroken", name)).train()
    trainer = build(tmp_path, name, HealthCallback(2, max_kl=1e-4, stop=True, **SMALL))
    with pytest.warns(CurriWarning, match="past max_kl=0.0001.*saved, and stops"):
        trainer.train()
    assert (trainer.state.global_step, [path.name for path in tmp_path.glob("checkpoint-*")]) == (2, ["checkpoint-2"])
    (resumed := build(tmp_path, name, HealthCallback(2, max_kl=1e-4, stop=True, **SMALL))).train(True)
    assert tiny.logged(resumed) == tiny.logged(unbroken)


def test_a_stopped_run_resumes_with_a_larger_budget_and_stops_at_that(tmp_path):
    def train(max_kl, resume):
        moving = ReferenceUpdateCallback(max_kl=max_kl, every=1, batches=1, max_new_tokens=2)
        trainer = attach(
            tiny.trainer(tmp_path, moving, HealthCallback(1, max_kl, stop=True, **SMALL), learning_rate=1e-3)
        )
        trainer.train(resume)
        return trainer.state.global_step

    assert train(1e-5, None) == 1
    assert 1 < train(2 * checks(tmp_path)[-1]["kl"], True) < 6


def test_stop_saves_also_a_model_that_is_not_the_best(tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "given": {"eval_dataset": tiny.pairs(2)}}
    best = {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True}
    tiny.trainer(tmp_path, HealthCallback(2, max_kl=1e-4, stop=True, **SMALL), **evaluation | best).train()
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]


def test_a_sound_run_gets_no_warning(tmp_path):
    with warnings.catch_warnings(action="error", category=CurriWarning):
        tiny.trainer(tmp_path, HealthCallback(4), learning_rate=1e-3, num_train_epochs=3).train()
    assert [check["troubles"] for check in checks(tmp_path)] == [[]] * 6


def test_too_low_a_learning_rate(tmp_path):
    with pytest.warns(CurriWarning, match="not_learning.*Raise the learning rate"):
        tiny.trainer(tmp_path, HealthCallback(**SMALL), learning_rate=1e-8, num_train_epochs=2).train()


@pytest.mark.parametrize(("accuracy", "rows", "warns"), [(0.5, 32, True), (0.5, 1, False), (0.56, 32, False)])
def test_accuracy_at_chance_needs_enough_rows_to_tell(accuracy, rows, warns):
    progress = Progress()
    for step in range(1, 101):
        progress.add({"rewards/chosen": 0, "rewards/margins": 0.2, "rewards/accuracies": accuracy}, step, 100, 0.1)
    assert ("about chance" in (not_learning(progress, 100, rows) or "")) == warns


@pytest.mark.parametrize("others", [[], [("interval", 2)]], ids=["fixed", "moving"])
def test_chosen_responses_that_fall_stop_the_run_from_the_logs_alone(tmp_path, others):
    """Every step takes a little from all tokens but one, so no one reference sees much of the fall."""
    policy = tiny.model()
    policy.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tiny.WORDS)))
    sinking = tiny.After(lambda step: policy.lm_head.bias.data[tiny.PAD].add_(0.4))
    moving = [ReferenceUpdateCallback(name, every=every * 3) for name, every in others]
    callback = HealthCallback(1000, max_kl=100, stop=True, **SMALL)
    trainer = tiny.trainer(tmp_path, sinking, *moving, callback, policy=policy, learning_rate=1e-9, max_steps=60)
    attach(trainer).train()
    (name, step), *_ = troubles(tmp_path)
    assert (name, trainer.state.global_step, checks(tmp_path)[-1]["step"]) == ("chosen_falling", step, step)
    assert 12 < step < 50
    assert (tmp_path / f"checkpoint-{step}" / "trainer_state.json").exists()


def test_a_model_that_diverges_is_reported_and_the_run_is_not_ended_by_us(tmp_path):
    policy = tiny.model()
    ruin = tiny.After(lambda step: step == 2 and policy.model.norm.weight.data.fill_(torch.nan))
    trainer = tiny.trainer(tmp_path, ruin, HealthCallback(2, **SMALL), policy=policy)
    with pytest.warns(CurriWarning, match="NaN"):
        trainer.train()
    assert (troubles(tmp_path), trainer.state.global_step) == ([("runaway_kl", 2)], 6)


def test_a_run_that_another_callback_stops_is_checked_at_its_end(tmp_path):
    trainer = tiny.trainer(tmp_path, HealthCallback(100, **SMALL))
    trainer.add_callback(tiny.After(lambda step: setattr(trainer.control, "should_training_stop", step == 4)))
    trainer.train()
    assert [check["step"] for check in checks(tmp_path)] == [0, 4]


def test_a_stream_is_watched_and_loses_no_row(tmp_path):
    def train(*callbacks):
        trainer = tiny.trainer(tmp_path, *callbacks, data=tiny.pairs(12).to_iterable_dataset(), max_steps=4)
        trainer.train()
        return tiny.logged(trainer)

    assert train() == train(HealthCallback(2, **SMALL))
    assert [check["step"] for check in checks(tmp_path) if check["kl"]] == [2, 4]


@pytest.mark.skipif(tiny.IS_TRL_1_0, reason="it cannot train a prompt")
def test_what_cannot_be_sampled_is_watched_by_its_logs(tmp_path):
    peft = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    trainer = tiny.trainer(tmp_path, callback := HealthCallback(), peft=peft, ref_model=tiny.model(), max_steps=1)
    with pytest.warns(CurriWarning, match="cannot sample with a prompt-learning"):
        trainer.train()
    assert (checks(tmp_path), callback.monitor.state_dict()["progress"]["logged_step"]) == ([], 1)


@pytest.mark.parametrize(("steps", "cost", "guess"), [(1000, 5, 5), (1000, 5, 0.5), (10_000, 0.1, 1), (300, 12, 9)])
def test_by_default_the_checks_keep_to_their_share_of_the_time(monkeypatch, steps, cost, guess):
    """On a clock of our own, where a step takes 1."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(monitoring, "time", clock)
    pace, checked = monitoring._Pacing(None, 0, steps, guess), []
    for step in range(1, steps + 1):
        clock.now += 1
        if pace.is_due(step):
            clock.now += cost
            checked.append(step)
            pace.note_check(step, cost)
    assert min(50, 0.03 * steps // cost) <= len(checked) <= min(51, 0.05 * steps / cost)
    assert checked[-1] == steps


@pytest.mark.parametrize("options", [{"every": 0}, {"every": 1.5}, {"max_kl": 0}, {"stop": "no"}, {"num_prompts": 0}])
def test_bad_options(options):
    with pytest.raises(CurriError, match=next(iter(options))):
        HealthCallback(**options)


@pytest.mark.parametrize("peft", [None, tiny.lora()], ids=["full", "lora"])
@pytest.mark.slow
def test_past_max_kl_the_reference_stays(tmp_path, peft):
    def train(max_kl):
        callback = ReferenceUpdateCallback(threshold=0, every=1, batches=2, max_new_tokens=4, max_kl=max_kl)
        attach(tiny.trainer(tmp_path, callback, peft=copy.deepcopy(peft), learning_rate=2e-3)).train()
        return tiny.events(tmp_path, "kl_to_start"), [e["step"] for e in tiny.events(tmp_path, "reference_update")]

    free, updates = train(100)
    assert updates == [1, 2, 3, 4, 5, 6]
    assert free[-1]["kl"] > 5 * tiny.events(tmp_path, "kl")[-1]["kl"]
    budget = (free[1]["kl"] + free[2]["kl"]) / 2
    with pytest.warns(CurriWarning, match="so the reference stays"):
        bounded, updates = train(budget)
    assert updates == [event["step"] for event in bounded if event["kl"] <= budget]
    assert {1, 2, 3} & set(updates) == {1, 2}


def test_a_check_far_past_its_threshold_says_why(tmp_path):
    callback = ReferenceUpdateCallback(threshold=1e-4, every=2, batches=1, max_new_tokens=4)
    with pytest.warns(CurriWarning, match="times the threshold.*learning rate or the interval"):
        attach(tiny.trainer(tmp_path, callback)).train()
    assert [event["step"] for event in tiny.events(tmp_path, "kl_overshoot")] == [2]


@pytest.mark.parametrize(("length", "is_degenerate"), [(3, False), (12, True)])
def test_online_only_long_answers_that_are_all_alike_have_collapsed(length, is_degenerate):
    start = SampleStatistics.of([range(20 * n, 20 * n + length) for n in range(16)], [True] * 16)
    alike = SampleStatistics.of([range(length)] * 16, [True] * 16)
    assert bool(repetition(alike, start, None)) == is_degenerate
