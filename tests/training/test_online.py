import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    OnlineSamplingCallback,
    ReferenceUpdateCallback,
    online_dataset,
)
from curri_plugins.sampling.groups import Response, label
from tests import tiny
from tests.tiny import After, Watch


def online(sampler="mix_p", judge=tiny.likes_a, **options):
    return OnlineSamplingCallback(sampler, judge, **{"max_new_tokens": 6} | options)


def build(folder, *callbacks, prompts=8, **args):
    data = online_dataset(tiny.prompts(prompts) if isinstance(prompts, int) else prompts)
    return tiny.trainer(folder, *callbacks, data=data, **args)


def sequences(pair):
    return [pair["prompt_ids"] + pair[side]["token_ids"] for side in ("chosen", "rejected")]


def margin(policy, reference, pair):
    """DPO's logit at β = 0.1, with gradients, computed without TRL."""

    def log_prob(model, ids):
        log_probs = model(input_ids=torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return log_probs[range(len(ids) - 1), ids[1:]][len(pair["prompt_ids"]) - 1 :].sum()

    chosen, rejected = (log_prob(policy, ids) - log_prob(reference, ids).detach() for ids in sequences(pair))
    return 0.1 * (chosen - rejected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_each_round_trains_on_the_very_tokens_that_were_sampled(tmp_path, workers):
    args = {"dataloader_num_workers": workers, "dataloader_persistent_workers": bool(workers)}
    trainer = build(tmp_path, online(max_new_tokens=30), num_train_epochs=2, per_device_train_batch_size=1, **args)
    watch = Watch(trainer)
    with pytest.warns(CurriWarning, match="cut off"):
        trainer.train()
    for number in (1, 2):
        pairs = tiny.round_pairs(tmp_path, number)
        assert sorted(rows for _, rows in watch.batches[8 * number - 8 : 8 * number]) == sorted(map(sequences, pairs))
        responses = [pair[side] for pair in pairs for side in ("chosen", "rejected")]
        assert all((response["token_ids"][-1] != tiny.EOS) == response["truncated"] for response in responses)
        assert all(pair["chosen"]["reward"] >= pair["rejected"]["reward"] for pair in pairs)
        log = trainer.state.log_history[8 * number - 1]
        assert log["curri/reward"] == pytest.approx(np.mean([response["reward"] for response in responses]))
        assert 0 < log["curri/truncated_share"] == np.mean([response["truncated"] for response in responses]) < 1


@pytest.mark.parametrize(
    ("sampler", "sources"),
    [
        ("on_policy", [(1, 0), (1, 0)]),
        ("reference", [(0, 1), (0, 1)]),
        ("hybrid", [(0, 1), (1, 0)]),
        ({"name": "mix_p", "mix_ratio": 1}, [(0.5, 0.5), (1.5, -0.5)]),
    ],
)
@pytest.mark.parametrize("peft", [False, True])
@pytest.mark.matrix
def test_responses_come_from_their_sources(tmp_path, sampler, sources, peft):
    callback = online(sampler, top_k=1, labels="hard")
    trainer = build(tmp_path, callback, peft=tiny.lora() if peft else None, num_train_epochs=2, warmup_steps=1)
    checked = []

    def greedy(prompt, a, b):
        ids = list(prompt)
        while len(ids) < len(prompt) + 6 and ids[-1] != tiny.EOS:
            ids.append(
                int((a * tiny.plain_logits(trainer.model, ids) + b * tiny.plain_logits(start, ids))[-1].argmax())
            )
        return ids

    def at_the_end_of_round_one(step):
        if step == 4:
            checked.extend(sorted(greedy(row["prompt_ids"], *s) for s in sources) for row in trainer.train_dataset)

    start = tiny.model()
    trainer.add_callback(After(at_the_end_of_round_one))
    trainer.train()
    pairs = sorted(tiny.round_pairs(tmp_path, 2), key=lambda pair: pair["row"])
    assert [sorted(sequences(pair)) for pair in pairs] == checked


@pytest.mark.parametrize("gap", [0, 0.4, 50, -50])
@pytest.mark.matrix
def test_the_soft_loss_and_its_gradient_match_the_formula(tmp_path, gap):
    def judge(prompts, completions):
        return [gap * (1 + place // 2) if place % 2 == 0 else 0.0 for place in range(len(completions))]

    args = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "per_device_train_batch_size": 4}
    trainer = build(
        tmp_path, online("on_policy", judge, reward_scale=2), prompts=4, ref_model=tiny.model(seed=1), **args
    )
    trainer.train()

    policy, reference, loss = tiny.model(), tiny.model(seed=1), 0
    for pair in tiny.round_pairs(tmp_path, 1):
        h = margin(policy, reference, pair)
        p = torch.tensor(2 * (pair["chosen"]["reward"] - pair["rejected"]["reward"])).sigmoid()
        loss += (-p * logsigmoid(h) - (1 - p) * logsigmoid(-h)) / 4
    loss.backward()
    assert tiny.logged(trainer) == pytest.approx([loss.item()], abs=1e-5)
    for before, after in zip(policy.parameters(), trainer.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=2e-6, rtol=1e-3)
    assert (trainer.loss_types, trainer.label_smoothing) == (["sigmoid"], 0)


@pytest.mark.slow
def test_certain_soft_labels_are_stock_dpo_and_even_ones_give_no_gradient(tmp_path):
    def run(rewards, labels):
        scale = {"reward_scale": 1} if labels == "soft" else {}
        judge = online("on_policy", lambda p, c: list(rewards) * (len(c) // 2), labels=labels, **scale)
        trainer = build(tmp_path, judge)
        watch = Watch(trainer)
        trainer.train()
        return trainer, watch.batches[0][1]

    (soft, first_wins), (hard, _), (_, second_wins) = run((99, 0), "soft"), run((99, 0), "hard"), run((0, 99), "soft")
    assert tiny.logged(soft) == pytest.approx(tiny.logged(hard), abs=1e-4)
    assert second_wins == first_wins[2:] + first_wins[:2]
    assert tiny.logged(run((1, 1), "soft")[0], "grad_norm")[0] < 1e-6 < tiny.logged(hard, "grad_norm")[0]


def test_sampled_labels_draw_the_winner_with_probability_p():
    first, second = (Response("", [1], reward) for reward in (0.5, 0.0))
    rng = np.random.default_rng(0)
    outcomes = [label(first, second, "sampled", 2.0, rng) for _ in range(4000)]
    assert np.mean([chosen is first for chosen, _, _ in outcomes]) == pytest.approx(1 / (1 + math.exp(-1)), abs=0.02)
    assert {p for _, _, p in outcomes} == {1}


def test_the_label_scale_follows_the_reward_margin_and_cut_responses_are_penalised(tmp_path):
    build(
        tmp_path,
        online(
            judge=lambda p, c: [0.1, 0.0] * (len(c) // 2), reward_margin=4, missing_eos_penalty=1, max_new_tokens=30
        ),
    ).train()
    for pair in (pairs := tiny.round_pairs(tmp_path, 1)):
        assert pair["label"] == pytest.approx(
            1 / (1 + math.exp(-4 * (pair["chosen"]["reward"] - pair["rejected"]["reward"])))
        )
    assert {(pair["rejected"]["truncated"], pair["rejected"]["reward"] < 0) for pair in pairs} <= {
        (True, True),
        (False, False),
    }


@pytest.mark.parametrize("order", list(itertools.permutations(range(3)))[::2])
@pytest.mark.matrix
def test_both_papers_together(tmp_path, order):
    moves_always = ReferenceUpdateCallback(threshold=0, max_new_tokens=2)
    callbacks = (
        online(mix_ratio=1),
        CurriculumCallback(tiny.column("level"), grid=(2, 2), smoothing=0, ties="last"),
        moves_always,
    )
    prompts = [{"prompt": prompt, "level": row % 2} for row, prompt in enumerate(tiny.prompts(16))]
    trainer = build(
        tmp_path,
        *(callbacks[n] for n in order),
        prompts=prompts,
        num_train_epochs=3,
        peft=tiny.lora(),
        learning_rate=3e-3,
    )
    watch = Watch(trainer)
    trainer.train()
    # The move at the end of a round comes after the next is sampled, and before its first step.
    assert [event["mixed_share"] for event in tiny.events(tmp_path, "round")] == [0, 1, 1]
    assert tiny.logged(trainer)[::8] == pytest.approx([math.log(2)] * 3, abs=1e-5)
    for number in (1, 2, 3):
        gaps = {p["row"]: p["chosen"]["reward"] - p["rejected"]["reward"] for p in tiny.round_pairs(tmp_path, number)}
        rows = watch.rows[16 * number - 16 : 16 * number]
        assert sorted(rows) == list(range(16))
        falls = [place for place in range(1, 16) if rows[place] % 2 < rows[place - 1] % 2]
        assert len(falls) == 1  # (1,1) (2,1), then back to simple prompts for (1,2) (2,2).
        assert min(gaps[row] for row in rows[: falls[0]]) > max(gaps[row] for row in rows[falls[0] :])


def test_the_initial_anchor_samples_from_the_starting_model(tmp_path):
    def from_reference(context):
        return [(0, 1), (0, -1)]

    def second_round(anchor):
        from_reference.anchor = anchor
        build(
            tmp_path, online(from_reference, top_k=1), ReferenceUpdateCallback("interval", every=1), num_train_epochs=2
        ).train()
        return [[sorted(sequences(pair)) for pair in tiny.round_pairs(tmp_path, number)] for number in (1, 2)]

    (first, second), (_, moved) = second_round("initial"), second_round("current")
    assert first == second != moved


def test_equal_models_need_no_second_pass_and_one_round_says_so(tmp_path):
    trainer, passes = build(tmp_path, online(mix_ratio=1)), []
    trainer.ref_model.register_forward_hook(lambda *_: passes.append(None))
    with pytest.warns(CurriWarning, match="one round"):
        trainer.train()
    assert len(passes) == 1 + 4  # The comparison of the two, then one for each step.
    assert set(tiny.logged(trainer, "curri/mixed_share")) == {0}


def test_a_round_may_last_several_epochs_and_samples_only_what_it_uses(tmp_path):
    trainer = build(tmp_path, online(resample_every=2), max_steps=10)
    watch = Watch(trainer)
    trainer.train()
    assert [(event["step"], event["pairs"]) for event in tiny.events(tmp_path, "round")] == [(0, 8), (8, 4)]
    assert sorted(watch.rows[:16]) == sorted([*range(8)] * 2)


def test_the_judge_gets_chat_messages_and_the_other_columns(tmp_path):
    calls = []

    async def judge(completions, **columns):
        calls.append((completions, columns))
        return tiny.likes_a(None, completions)

    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [
        {"prompt": [*turns, {"role": "user", "content": f"t{n}"}], "answer": n, "tools": [{"name": "f"}]}
        for n in range(4)
    ]
    build(tmp_path, online(judge=judge), prompts=rows).train()
    ((completions, columns),) = calls
    assert [prompt[-1]["content"] for prompt in columns["prompts"]] == [f"t{n}" for n in columns["answer"]]
    assert {completion[0]["role"] for completion in completions} == {"assistant"}
    assert (
        tiny.tokenizer().decode(tiny.round_pairs(tmp_path, 1)[0]["prompt_ids"])
        == "tool user a </s> assistant b </s> user t0 </s> assistant"
    )


def test_unscored_pairs_are_left_out_and_counted(tmp_path):
    def judge(prompts, completions):
        return [{"t0": None, "t1": math.nan}.get(prompt.split()[0], place) for place, prompt in enumerate(prompts)]

    trainer = build(tmp_path, online(judge=judge), CurriculumCallback("length"))
    watch = Watch(trainer)
    with pytest.warns(CurriWarning, match="2 unscored pairs"):
        trainer.train()
    assert (len(watch.rows), set(watch.rows)) == (8, set(range(2, 8)))
    assert np.isfinite(tiny.logged(trainer)).all()


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        (lambda prompts, completions: [1.0], "1 scores for 16 completions"),
        (lambda prompts, completions: None, "returned None"),
        (lambda prompts, completions: [None] * len(prompts), "scored no pair"),
        (lambda prompts, completions: {}["quota"], "KeyError: 'quota'"),
    ],
)
def test_a_broken_judge_stops_the_run_with_its_cause(tmp_path, judge, message):
    with pytest.raises(CurriError, match=message):
        build(tmp_path, online(judge=judge)).train()


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.matrix
def test_what_was_judged_before_a_failure_is_reused_if_the_judge_is_known_to_be_the_same(tmp_path, has_key):
    prompts, judged, quota = [f"t{n % 48} {'a ' * (n // 48)}" for n in range(140)], [], [1]

    def judge(prompts, completions):
        quota[0] -= 1
        assert quota[0] >= 0
        judged.extend(prompts)
        return tiny.likes_a(prompts, completions)

    if has_key:
        judge.cache_key = lambda: "the same"
    with pytest.raises(CurriError, match="AssertionError"):
        build(tmp_path, online(judge=judge), prompts=prompts, per_device_train_batch_size=70).train()
    assert len(tiny.lines(tmp_path / "_curri" / "rounds" / "round-0001.partial.jsonl")) == len(judged) / 2 == 128
    quota[0] = 2
    build(tmp_path, online(judge=judge), prompts=prompts, per_device_train_batch_size=70).train()
    assert set(judged) == set(prompts)
    assert len(judged) == 2 * (140 if has_key else 128 + 140)


def test_immediate_end_tokens_give_finite_values_and_are_counted(tmp_path):
    models = tiny.model(), tiny.model()
    for model in models:
        model.model.norm.register_forward_hook(lambda _, args, hidden: 0 * hidden + 1)
        model.lm_head.weight.data[tiny.EOS] = 1
    callbacks = online(), CurriculumCallback(), ReferenceUpdateCallback()
    trainer = build(tmp_path, *callbacks, policy=models[0], ref_model=models[1])
    trainer.train()
    assert np.isfinite(tiny.logged(trainer) + tiny.logged(trainer, "curri/kl")).all()
    (summary,) = tiny.events(tmp_path, "round")
    assert (summary["identical"], summary["empty_responses"]) == (8, 16)


def test_long_prompts_are_reported_and_nothing_overflows(tmp_path):
    prompts = [*tiny.prompts(4), "t4" + " a" * 200, "t5" + " a" * 125]
    callbacks = (
        online(),
        CurriculumCallback({"name": "perplexity_spread", "max_new_tokens": 4}),
        ReferenceUpdateCallback(),
    )
    trainer = build(tmp_path, *callbacks, prompts=prompts, policy=tiny.model("gpt2"), max_length=None)
    watch = Watch(trainer)
    with pytest.warns(CurriWarning) as warnings:
        trainer.train()
    assert any("1 prompts fill the model's context of 128" in str(warning.message) for warning in warnings)
    assert set(watch.rows) == {0, 1, 2, 3, 5}


def test_evaluation_on_prompts_is_finite_and_leaves_training_alone(tmp_path):
    def run(**args):
        callbacks = online(labels="sampled"), ReferenceUpdateCallback("interval", every=3)
        trainer = build(tmp_path, *callbacks, peft=tiny.lora(), num_train_epochs=2, **args)
        trainer.train()
        return trainer

    with pytest.warns(CurriWarning, match="cut off"):
        evaluated = run(eval_strategy="steps", eval_steps=2, given={"eval_dataset": online_dataset(tiny.prompts(5))})
    assert tiny.logged(evaluated) == tiny.logged(run())
    for name in ("eval_loss", "eval_curri/reward"):
        values = tiny.logged(evaluated, name)
        assert np.isfinite(values).all()
        assert len(values) == 4
        assert len(set(values)) > 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: build(f, online(max_new_tokens=64), max_length=32), "max_new_tokens=64.*max_length=32"),
        (lambda f: build(f, online(), ref_model=tiny.model(vocab_size=70)), "vocabulary of 70"),
        (lambda f: build(f, online(), loss_type="ipo"), "loss_type='sigmoid'"),
        (lambda f: build(f, online(), precompute_ref_log_probs=True), "precompute_ref_log_probs"),
        (lambda f: build(f, online(), sync_ref_model=True), "sync_ref_model"),
        (lambda f: build(f, online(), prompts=1, dataloader_drop_last=True, max_steps=1), "drop the only batch"),
        (lambda f: build(f, CurriculumCallback("length")), "prompts and no pairs"),
        (lambda f: online(judge=None), "needs a judge"),
        (lambda f: online(labels="hard", reward_scale=2), "no effect"),
        (lambda f: online(temperature=0), "temperature=0"),
        (lambda f: online(resample_every=0.5), "resample_every=0.5"),
        (lambda f: online(mix_ration=1), "Did you mean 'mix_ratio'"),
    ],
)
def test_bad_input_fails_before_anything_is_sampled(tmp_path, make, message):
    with pytest.raises(CurriError, match=message):
        make(tmp_path).train()
    assert not (tmp_path / "_curri" / "rounds").exists()


def test_a_rounds_pair_scorer_gets_each_pairs_own_columns(tmp_path):
    seen, prompts = [], tiny.prompts(8)

    def scorer(rows, context):
        seen.extend((row["prompt"], row["number"]) for row in rows)
        return [row["number"] for row in rows]

    data = online_dataset([{"prompt": prompt, "number": number} for number, prompt in enumerate(prompts)])
    sampling = online("on_policy")
    tiny.trainer(tmp_path, sampling, CurriculumCallback(pair_scorer=scorer, grid=(1, 2)), data=data).train()
    assert set(seen) == set(zip(prompts, range(8), strict=True))
