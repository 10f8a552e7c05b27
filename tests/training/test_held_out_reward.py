"""A run that samples ends with its held-out reward before and after training."""

import json
import re
from statistics import fmean

import pytest
from datasets import Dataset
from transformers import TrainerCallback

from curri_plugins import (
    AutoCallback,
    CurriculumCallback,
    CurriWarning,
    HealthCallback,
    PackingCallback,
    online_dataset,
)
from curri_plugins.base.intervals import paired_test
from curri_plugins.training.features import held_out_reward
from tests import tiny, vllm_stand_in
from tests.held_out_runs import HELD_OUT, TRAINED, Correct, dpo, grpo, is_right, result, rows
from tests.training.test_late_prompts import TOOL_TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore:More than 20% of the responses were cut off")
FEW = range(24, 28)


def steered_grpo(folder, judge, *callbacks, **args):
    return grpo(folder, judge, CurriculumCallback(), *callbacks, **args)


def greedy_token(model, number):
    return int(tiny.plain_logits(model, tiny.tokenizer()(tiny.prompts(48)[number]).input_ids)[-1].argmax())


def plain_figures(judge, step, model):
    """Each figure's value on each prompt. The greedy responses must be those of `model`."""
    responses = [judge.responses(step)[number] for number in HELD_OUT]
    assert [each[4][0] for each in responses] == [greedy_token(model, number) for number in HELD_OUT]
    return {
        "pass@1": [fmean(map(is_right, each[:4])) for each in responses],
        "greedy accuracy": [is_right(each[4]) for each in responses],
        "pass@4": [float(any(map(is_right, each[:4]))) for each in responses],
    }


def assert_printed(text, before, after, suffix=""):
    words = " ".join(text.split())
    for name in after:
        test = paired_test([new - old for old, new in zip(before[name], after[name], strict=True)], bound=1)
        change = "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * value for value in (test.mean, *test.interval)))
        assert f"{name}{suffix} {fmean(before[name]):.1%} {fmean(after[name]):.1%} {change}" in words


class Stateful(Correct):
    """Its rewards depend on how many responses it has seen."""

    count = 0

    def __call__(self, completion_ids, number, trainer_state, **_):
        self.count += len(number) + 1
        rewards = super().__call__(completion_ids, number, trainer_state)
        return [reward * ((self.count + place) % 7 > 0) for place, reward in enumerate(rewards)]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (steered_grpo, {}),
        (steered_grpo, {"kind": "RLOO"}),
        (lambda *arguments: grpo(*arguments, AutoCallback()), {}),
    ],
    ids=["grpo", "rloo", "packed"],
)
@pytest.mark.matrix
def test_grpo_prints_the_figures_of_what_the_reward_function_saw(tmp_path, capsys, build, options):
    trainer = build(tmp_path, judge := Correct(), **options)
    trainer.train()
    text = capsys.readouterr().out
    assert "Held-out reward on 23 prompts, with 4 samples each:" in text
    assert_printed(text, plain_figures(judge, 0, tiny.model()), plain_figures(judge, 4, trainer.model))
    assert not trainer._metrics["eval"]
    assert not any("eval" in name for log in trainer.state.log_history for name in log)
    assert set(trainer._logs["prompt"]) <= set(rows(TRAINED)["prompt"])


@pytest.mark.parametrize(
    "evaluation", [{"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}, {}], ids=len
)
@pytest.mark.matrix
def test_online_dpo_prints_them_too_and_judges_no_response_twice(tmp_path, capsys, evaluation):
    trainer = dpo(tmp_path, judge := Correct(), **evaluation)
    trainer.train()
    assert [len(judge.seen[step]) for step in (0, 2, 4)] == [23 * 5, 23 * 4 * bool(evaluation), 23 * 5]
    before, after = plain_figures(judge, 0, tiny.model()), plain_figures(judge, 4, trainer.model)
    assert_printed(capsys.readouterr().out, before, after)
    assert [each["after"]["pass@1"] for each in result(tmp_path)["by_prompt"]] == after["pass@1"]


@pytest.mark.parametrize(
    ("build", "options"),
    [(grpo, {}), (grpo, {"kind": "RLOO", "peft": tiny.lora(lora_dropout=0.3), "beta": 0.1}), (dpo, {})],
    ids=["grpo", "rloo with dropout", "dpo"],
)
@pytest.mark.matrix
def test_training_is_the_same_without_held_out_prompts(tmp_path, build, options):
    def train(name, **given):
        trainer = build(tmp_path / name, Stateful(), HealthCallback(9), max_steps=2, **options | given)
        trainer.train()
        return tiny.weights(trainer.model)

    assert tiny.same(train("with", held_out=rows(FEW)), train("without", given={"eval_dataset": None}))
    assert result(tmp_path / "with")["figures"]


@pytest.mark.parametrize("build", [steered_grpo, dpo])
@pytest.mark.matrix
def test_a_resumed_run_has_the_same_result_or_says_what_it_lacks(tmp_path, capsys, build):
    def train(checkpoint, numbers=FEW):
        build(tmp_path, judge := Correct(), held_out=rows(numbers), max_steps=2, save_steps=1).train(checkpoint)
        return result(tmp_path), set(judge.seen)

    unbroken, _ = train(None)
    assert "Too few prompts for a verdict (it needs 20): pass@1 rose on" in capsys.readouterr().out
    checkpoint = tmp_path / "checkpoint-1"
    assert train(str(checkpoint)) == (unbroken, {2})
    with pytest.warns(CurriWarning, match="The prompts of eval_dataset.* differ from the checkpoint's"):
        assert "before" not in train(str(checkpoint), range(30, 34))[0]["figures"][0]

    state = json.loads((checkpoint / "curri" / "state.json").read_text())
    del state["held_out_reward"]
    (checkpoint / "curri" / "state.json").write_text(json.dumps(state))
    capsys.readouterr()
    train(str(checkpoint))
    text = capsys.readouterr().out
    assert re.search(rf"\n  pass@1 +{unbroken['figures'][0]['after']:.1%}\n", text)
    assert "resumed from a checkpoint that lacks the reward before training" in text


def test_unchanged_weights_get_the_same_responses_and_dense_rewards_no_greedy_ones(tmp_path, capsys):
    def dense(completion_ids, number, trainer_state, **_):
        judge(completion_ids, number, trainer_state)
        return [None if row == 24 else ids[0] / 10 for row, ids in zip(number, completion_ids, strict=True)]

    judge = Correct()
    held_out = {"first": rows([*FEW, 25]), "second": rows(HELD_OUT)}
    steered_grpo(tmp_path, dense, held_out=held_out, max_steps=1, learning_rate=0.0, num_generations_eval=2).train()
    assert judge.seen[0] == judge.seen[1]
    assert [row for row, _ in judge.seen[0]] == sorted([*FEW, *FEW])
    mean = fmean(ids[0] / 10 for row, ids in judge.seen[0] if row != 24)
    text = " ".join(capsys.readouterr().out.split())
    assert "Held-out reward on 4 prompts of eval_dataset['first'], with 2 samples each" in text
    assert f"mean reward {mean:.4g} {mean:.4g} +0 (+0 to +0), on the 3 prompts with a reward" in text


@pytest.mark.parametrize("build", [steered_grpo, dpo])
@pytest.mark.slow
def test_each_right_or_wrong_function_of_several_gets_its_figures(tmp_path, capsys, build):
    def size(completion_ids, **_):
        return [ids[0] / 100 for ids in completion_ids]

    trainer = build(tmp_path, [judge := Correct(), size])
    trainer.train()
    before, after = plain_figures(judge, 0, tiny.model()), plain_figures(judge, 4, trainer.model)
    assert_printed(capsys.readouterr().out, before, after, " (correct)")
    total, *_, last = result(tmp_path)["figures"]
    sampled = [ids for each in judge.responses(4).values() for ids in each[:4]]
    assert (total["name"], last["name"]) == ("mean reward", "mean reward (size)")
    assert total["after"] == pytest.approx(fmean(is_right(ids) + ids[0] / 100 for ids in sampled))


@pytest.mark.parametrize("sampler", ["dpo", "vllm"])
@pytest.mark.slow
def test_after_is_of_the_best_model_if_that_is_loaded_at_the_end(tmp_path, capsys, request, sampler):
    def ruin(step):
        if step == 4:
            policy.lm_head.weight.data.normal_(0, 9)

    def prefer_step_2(stock):
        return lambda *args, **kwargs: stock(*args, **kwargs) | {"eval_loss": trainer.state.global_step}

    policy = vllm_stand_in.named(tiny.model())
    settings = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    if sampler == "vllm":
        request.getfixturevalue("vllm")
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "per_device_eval_batch_size": 16}
    build = dpo if sampler == "dpo" else steered_grpo
    trainer = build(tmp_path, judge := Correct(), tiny.After(ruin), policy=policy, held_out=rows(FEW), **settings)
    trainer.evaluate = prefer_step_2(trainer.evaluate)
    trainer.train()
    found = result(tmp_path)
    assert found["step"] == 2
    assert [ids[0] for _, ids in judge.seen[4][-4:]] == [greedy_token(trainer.model, number) for number in FEW]
    sampled = judge.seen[2] if sampler == "dpo" else judge.seen[4][16:32]
    assert len(judge.seen[4]) == (20 if sampler == "dpo" else 36)
    assert found["figures"][0]["after"] == fmean(is_right(ids) for _, ids in sampled)
    assert (
        "The figures are optimistic, since these prompts were used to choose the best weights."
        in capsys.readouterr().out
    )


@pytest.mark.parametrize(("steps", "prompts"), [(1, 2), (20, 3), (1000, 5)])
def test_the_number_of_prompts_follows_the_samples_of_the_run(tmp_path, monkeypatch, capsys, steps, prompts):
    """A step has 16 samples, and a held-out prompt costs 10."""

    class Stop(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            raise KeyboardInterrupt

    monkeypatch.setattr(held_out_reward, "_MIN_PROMPTS", 2)
    monkeypatch.setattr(held_out_reward, "_MAX_PROMPTS", 5)
    with pytest.raises(KeyboardInterrupt):
        steered_grpo(tmp_path, judge := Correct(), Stop(), max_steps=steps).train()
    assert len(judge.responses(0)) == prompts
    assert f"before training, on {prompts} of the 23 prompts, with 4 samples each." in capsys.readouterr().out


def test_packing_alone_measures_nothing(tmp_path):
    grpo(tmp_path, judge := Correct(), PackingCallback(), max_steps=1).train()
    assert not judge.seen


@pytest.mark.skipif(tiny.IS_TRL_1_0, reason="its environments need jmespath")
@pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")
@pytest.mark.slow
def test_an_environment_makes_the_held_out_prompts(tmp_path):
    class Environment:
        def reset(self, number, **row):
            return f"t{number}"

    given = {"environment_factory": Environment, "processing_class": tiny.tokenizer(chat_template=TOOL_TEMPLATE)}
    given["train_dataset"] = Dataset.from_dict({"number": TRAINED})
    held_out = Dataset.from_dict({"number": [24, 25, 25]}).to_iterable_dataset()
    grpo(tmp_path, Correct(), HealthCallback(), held_out=held_out, given=given, max_steps=1).train()
    assert [each["prompt"] for each in result(tmp_path)["by_prompt"]] == ["t24", "t25", "t25"]


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.slow
def test_a_rollout_function_gets_no_greedy_accuracy(tmp_path, capsys):
    def rollout(prompts, trainer):
        completions = [[8 + place % 2] for place in range(len(prompts))]
        return {"prompt_ids": tiny.tokenizer()(prompts).input_ids, "completion_ids": completions, "logprobs": None}

    steered_grpo(tmp_path, Correct(), held_out=rows([0, 24]), given={"rollout_func": rollout}, max_steps=1).train()
    figures = {figure["name"]: figure["after"] for figure in result(tmp_path)["figures"]}
    assert figures == {"pass@1": 0.5, "pass@4": 1}
    text = capsys.readouterr().out
    assert "Greedy accuracy is left out, because rollout_func does the sampling." in text
    assert "The training data has 1 of these prompts too" in text


@pytest.mark.slow
def test_a_judge_that_only_compares_is_not_asked(tmp_path, capsys):
    judge = Correct()
    judge.compares = True
    dpo(tmp_path, judge, given={"eval_dataset": {"questions": online_dataset(rows(FEW))}}, max_steps=1).train()
    assert not judge.seen
    assert "left out, because the judge only ranks responses against each other" in capsys.readouterr().out


@pytest.mark.slow
def test_a_failure_stops_the_run_before_training_but_does_not_lose_it_afterwards(tmp_path, capsys):
    def failing_at(step):
        def judge(completion_ids, trainer_state, **_):
            if trainer_state.global_step == step:
                raise ConnectionError("The server is down")
            return [*map(is_right, completion_ids)]

        return steered_grpo(tmp_path, judge, held_out=rows(FEW), max_steps=1)

    with pytest.raises(ConnectionError) as error:
        failing_at(0).train()
    assert "measuring the reward on eval_dataset before training" in error.value.__notes__[0]
    assert failing_at(1).train().global_step == 1
    assert "sampling or scoring failed (ConnectionError: The server is down)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_got_sigterm_leaves_the_measurement_to_the_resumed_run(tmp_path):
    def preempt(step):
        saver = next(each for each in stopped.callback_handler.callbacks if hasattr(each, "jit_manager"))
        saver.jit_manager.is_checkpoint_requested = step == 1

    settings = {"held_out": rows(FEW), "max_steps": 4}
    stopped = steered_grpo(tmp_path, judge := Correct(), tiny.After(preempt), enable_jit_checkpoint=True, **settings)
    assert stopped.train().global_step < 4
    assert set(judge.seen) == {0}
    steered_grpo(tmp_path, Correct(), **settings).train(True)
    assert "before" in result(tmp_path)["figures"][0]
