"""GRPO and RLOO sample for our prompts, and the selector hears those prompts' own rewards."""

import json
import math
from collections import Counter

import pytest
import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

from curri_plugins import CurriculumCallback, CurriError, GroupCallback, HealthCallback
from curri_plugins.base import ranks
from curri_plugins.base.errors import HealthWarning
from curri_plugins.evaluation.report.page import write_report
from curri_plugins.training import compat
from curri_plugins.training.features.grpo import GenerationSource
from tests import tiny, vllm_stand_in
from tests.rewarded import Heard, Judge, build, prompts

KINDS = ["GRPO", "RLOO"]
SHAPES = [
    {},
    {"gradient_accumulation_steps": 2},
    {"num_iterations": 2},
    {"steps_per_generation": 2},
    {"steps_per_generation": 1, "gradient_accumulation_steps": 5},
    {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "num_iterations": 2, "max_steps": 11},
]


def train(folder, *callbacks, resume=None, **options):
    trainer = build(folder, judge := Judge(), *callbacks, **options)
    trainer.train(resume)
    return trainer, judge


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_the_steps_and_groups_are_trls_and_the_prompts_are_ours(tmp_path, kind, shape):
    stock, theirs = train(tmp_path / "stock", kind=kind, **shape)
    trainer, ours = train(tmp_path, CurriculumCallback(selector=(selector := Heard())), kind=kind, **shape)
    assert trainer.state.global_step == stock.state.global_step
    assert [(step, len(rows)) for step, rows, _ in ours.calls] == [(step, len(rows)) for step, rows, _ in theirs.calls]
    assert ours.groups == [(result.row, result.rewards) for result in selector.results]
    assert [row for row, _ in ours.groups] == selector.chosen


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_the_loss_is_trls_own(tmp_path, kind):
    """With responses that are no matter of chance, a stock run over the same rows in the same order must agree."""

    def weights(*callbacks, **options):
        trainer = build(tmp_path, Judge(), *callbacks, kind=kind, beta=0.1, adam_epsilon=0.01, **options)
        stock = trainer._generate_single_turn

        def generate(prompt_ids, *args, **kwargs):
            found = stock(prompt_ids, *args, **kwargs)
            responses = [[7 + number % 4, 8, 1][: 2 + number % 2] for number in range(len(prompt_ids))]
            return (responses, *found[1:]) if isinstance(found, tuple) else responses

        trainer._generate_single_turn = generate
        trainer.train()
        return tiny.weights(trainer.model)

    by_number = CurriculumCallback(tiny.column("number"), grid=(12, 1), smoothing=0)
    expected = weights(shuffle_dataset=False)
    torch.testing.assert_close(weights(by_number), expected, atol=1e-5, rtol=0)
    assert not tiny.same(expected, tiny.weights(tiny.model()))


@pytest.mark.parametrize(("kind", "limit"), [("GRPO", math.inf), ("RLOO", 2.5)])
@pytest.mark.matrix
@pytest.mark.skipif(not compat.ignores_unscored_completions(), reason="this release of TRL counts None as 0")
def test_several_functions_are_weighed_and_none_is_no_verdict(tmp_path, kind, limit):
    def first(number, **_):
        return [None if n < 2 or (n < 6 and place % 4 == 0) else 1.0 for place, n in enumerate(number)]

    def second(number, **_):
        return [None if n < 4 else float(place % 4) for place, n in enumerate(number)]

    clip = {"reward_clip_range": (0, limit)} if kind == "RLOO" else {}
    callback = CurriculumCallback(selector=(selector := Heard()))
    build(tmp_path, [first, second], callback, kind=kind, reward_weights=[2, 0.5], num_train_epochs=1, **clip).train()
    heard = {result.row: result.rewards for result in selector.results}
    assert [heard[row] for row in (0, 2)] == [[], [2, 2, 2]]
    assert heard[4] == [min(reward, limit) for reward in (0, 2.5, 3, 3.5)]
    assert heard[6] == [min(reward, limit) for reward in (2, 2.5, 3, 3.5)]
    idle = {line["row"]: line["verdict"] for line in tiny.lines(tmp_path / "_curri" / "prompts_without_signal.jsonl")}
    assert idle == {0: "unscored", 1: "unscored", 2: "too hard", 3: "too hard"}


def test_evaluation_keeps_its_prompts_and_changes_nothing(tmp_path):
    held_out = Dataset.from_dict({"prompt": tiny.prompts(4), "number": [100, 101, 102, 103], "topic": ["x"] * 4})
    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4, "eval_on_start": True}
    _, plain = train(tmp_path / "plain", CurriculumCallback())
    _, judge = train(tmp_path, CurriculumCallback(), given={"eval_dataset": held_out}, **settings)
    assert [group for group in judge.groups if group[0] < 100] == plain.groups
    # Seven evaluations, and the held-out reward before and after training.
    assert Counter(row for row, _ in judge.groups if row >= 100) == dict.fromkeys(range(100, 104), 7 + 2)


@pytest.mark.parametrize(
    ("selector", "options"),
    [
        *(("learnability", shape) for shape in SHAPES[::2]),
        ("learnability", SHAPES[-1] | {"kind": "RLOO"}),
        ("learnability", SHAPES[3] | {"peft": tiny.lora(), "beta": 0.1}),
        ("grid", SHAPES[-1]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_resumes_exactly_even_between_two_generations(tmp_path, selector, options):
    def run(resume):
        callback = CurriculumCallback("length", selector=selector)
        trainer, judge = train(tmp_path, callback, resume=resume, save_steps=1, **options)
        idle = (tmp_path / "_curri" / "prompts_without_signal.jsonl").read_text()
        shown = idle, tiny.events(tmp_path, "samples"), tiny.logged(trainer, "curri/tied_share")
        return judge.calls, tiny.weights(trainer.model), shown

    calls, weights, shown = run(None)
    for step in (1, 3):
        again = run(str(tmp_path / f"checkpoint-{step}"))
        assert (again[0], again[2]) == ([call for call in calls if call[0] >= step], shown)
        assert tiny.same(again[1], weights)


def test_a_save_in_the_middle_of_a_step_resumes_exactly(tmp_path):
    class Preempt(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 4:
                trainer._save_checkpoint(trainer.model, trial=None)

    trainer = build(tmp_path, judge := Judge(), CurriculumCallback(), Preempt(), **SHAPES[-1] | {"num_iterations": 1})
    trainer.train()
    resumed, again = train(
        tmp_path, CurriculumCallback(), resume=str(tmp_path / "checkpoint-4"), **SHAPES[-1] | {"num_iterations": 1}
    )
    assert again.calls == [call for call in judge.calls if call[0] >= 4]
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(trainer.model))


@pytest.mark.parametrize(("saving", "steps"), [({"save_strategy": "no"}, []), ({"save_steps": 5}, [5])])
def test_buffered_responses_are_sent_to_other_processes_only_for_a_save(tmp_path, monkeypatch, saving, steps):
    def gather(value):
        if isinstance(value, bytes):
            sent.append(trainer.state.global_step)
        return [value]

    sent = []
    monkeypatch.setattr(ranks, "gather", gather)
    trainer = build(tmp_path, Judge(), CurriculumCallback(), steps_per_generation=2, max_steps=6, **saving)
    trainer.train()
    assert sent == steps


@pytest.mark.parametrize("scorer", [tiny.column("topic"), tiny.column("number"), "length"], ids=str)
@pytest.mark.matrix
def test_the_samples_go_where_the_rewards_differ_and_the_run_shows_it(tmp_path, scorer):
    trainer, judge = train(tmp_path, CurriculumCallback(scorer), rows=24, max_steps=60, max_completion_length=2)
    late = Counter(Judge.topic(row) for row, _ in judge.groups[60:])
    assert late["open"] > 40
    assert late["easy"] <= late["hard"] + 2
    tied = [len(set(rewards)) == 1 for _, rewards in judge.groups]
    assert tiny.logged(trainer, "curri/tied_share") == [sum(tied[n : n + 2]) / 2 for n in range(0, 120, 2)]
    idle = tiny.lines(tmp_path / "_curri" / "prompts_without_signal.jsonl")
    seen = Counter(row for row, _ in judge.groups)
    assert [(line["row"], line["verdict"], line["responses"], line["prompt"]) for line in idle] == [
        (row, f"too {Judge.topic(row)}", 4 * seen[row], tiny.prompts(24)[row])
        for row in sorted(seen)
        if Judge.topic(row) != "open"
    ]
    if scorer == tiny.column("topic"):
        assert tiny.plan(tmp_path)["settings"]["bins"] == ["easy", "hard", "open"]
        windows, everywhere = tiny.events(tmp_path, "samples"), Counter(map(Judge.topic, seen.elements()))
        spent = [sum(window["responses"][number] for window in windows) for number in range(3)]
        assert spent == [4 * everywhere[topic] for topic in ("easy", "hard", "open")]
        assert {window["rewards"][0] for window in windows} == {None, 1}
        page = write_report([tmp_path]).read_text()
        assert 'alt="Where the samples went"' in page
        assert 'alt="Reward in each bin"' in page


@pytest.mark.parametrize("callback", [CurriculumCallback, HealthCallback])
def test_rewards_that_all_tie_are_reported_while_the_run_goes(tmp_path, callback):
    def constant(prompts, **_):
        return [0.0] * len(prompts)

    sizes = {"per_device_train_batch_size": 24, "num_generations": 2, "max_completion_length": 1, "max_steps": 13}
    with pytest.warns(HealthWarning, match="Every reward so far was 0, so check that the judge or reward function"):
        build(tmp_path, constant, callback(), **sizes).train()
    events = tiny.events(tmp_path, "health")
    assert [(event["check"], event["step"]) for event in events] == [("all_tied", 11), ("not_learning", 13)]


def test_a_long_tie_stops_a_run_that_is_to_stop(tmp_path):
    sizes = {"per_device_train_batch_size": 24, "num_generations": 2, "max_completion_length": 1, "max_steps": 13}
    trainer = build(tmp_path, lambda prompts, **_: [0.0] * len(prompts), HealthCallback(stop=True), **sizes)
    trainer.train()
    assert trainer.state.global_step == 11
    assert (tmp_path / "checkpoint-11").is_dir()


@pytest.mark.parametrize("lowest", [0, -10])
def test_partial_credit_is_not_too_easy(tmp_path, lowest):
    def reward(number, **_):
        return [(2, 1, (lowest, 2)[place % 2])[row % 3] for place, row in enumerate(number)]

    build(tmp_path, reward, CurriculumCallback(), num_train_epochs=1).train()
    idle = tiny.lines(tmp_path / "_curri" / "prompts_without_signal.jsonl")
    assert {(line["reward"], line["verdict"]) for line in idle} == {(2, "too easy"), (1, "too hard")}


def test_health_checks_leave_a_stream_that_ends_and_begins_again_alone(tmp_path):
    def run(*callbacks):
        given = {"train_dataset": prompts(6).to_iterable_dataset()}
        return train(tmp_path, *callbacks, given=given, max_steps=5, accelerator_config={"dispatch_batches": False})

    try:
        _, plain = run()
    except NotImplementedError:
        pytest.skip("this release of TRL takes no stream in GRPO")
    trainer, watched = run(HealthCallback())
    assert watched.calls == plain.calls
    assert len(tiny.logged(trainer, "curri/tied_share")) == 5


def test_saved_responses_are_not_dropped_for_another_number_of_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(GenerationSource, "state_dict", lambda self: {"unfinished_generations": 2})
    train(tmp_path, CurriculumCallback(), num_iterations=2, max_steps=2, save_steps=1)
    with pytest.raises(CurriError, match="responses that each of 2 processes is still to train on"):
        train(tmp_path, CurriculumCallback(), resume=str(tmp_path / "checkpoint-1"), num_iterations=2, max_steps=2)


@pytest.mark.parametrize(("kind", "options"), [("GRPO", {}), ("RLOO", {}), ("GRPO", {"peft": tiny.lora()})], ids=str)
@pytest.mark.matrix
def test_health_checks_measure_the_kl_and_change_nothing(tmp_path, kind, options):
    plain, _ = train(tmp_path / "plain", kind=kind, **options)
    trainer, _ = train(tmp_path, HealthCallback(6, max_kl=1e-4), kind=kind, **options)
    assert tiny.same(tiny.weights(trainer.model), tiny.weights(plain.model))
    assert len(kls := tiny.logged(trainer, "curri/kl_to_start")) == 2
    assert min(kls) > 1e-4
    assert "runaway_kl" in [event["check"] for event in tiny.events(tmp_path, "health")]


def test_prompts_are_read_with_the_trainers_template_arguments(tmp_path):
    seen = []

    def scorer(rows, context):
        seen.extend(context.encode(row) for row in rows)
        return [1.0] * len(rows)

    chats = [[{"role": "user", "content": prompt}] for prompt in tiny.prompts(4)]
    data = Dataset.from_dict({"prompt": chats, "number": range(4), "topic": ["x"] * 4, "tools": [json.dumps([{}])] * 4})
    given = {"processing_class": tiny.tokenizer(chat_template="{{ first }} " + tiny.TEMPLATE), "train_dataset": data}
    trainer, _ = train(tmp_path, CurriculumCallback(scorer), given=given, chat_template_kwargs={"first": "h"})
    assert seen == [given["processing_class"](f"h user {p} </s> assistant").input_ids for p in tiny.prompts(4)]
    assert trainer.train_dataset.column_names == data.column_names


def test_with_vllm_it_samples_for_our_prompts(tmp_path, vllm):
    policy, callback = vllm_stand_in.named(tiny.model()), CurriculumCallback(selector=(selector := Heard()))
    _, judge = train(tmp_path, callback, HealthCallback(), policy=policy, use_vllm=True, vllm_mode="colocate")
    assert judge.groups == [(result.row, result.rewards) for result in selector.results]
    assert vllm[0].responses == 4 * len(selector.chosen) == 96


class InOrder(trl.GRPOTrainer):
    def _get_train_sampler(self, dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (CurriculumCallback, {"shuffle_dataset": False}, "shuffle_dataset=False"),
        (CurriculumCallback, {"trainer": InOrder}, "with a SequentialSampler of its own"),
        (lambda: CurriculumCallback("length", "score_gap"), {}, "no pair to score ahead. Remove pair_scorer"),
        (lambda: CurriculumCallback(selector="learnability", pacing="equal"), {}, "pacing has no effect"),
        (CurriculumCallback, {"rows": 1, "max_steps": 2}, "samples for 2 prompts at a time, and the dataset has 1"),
        (GroupCallback, {}, "GroupCallback needs a DPOTrainer, not a GRPOTrainer"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, callback, options, message):
    with pytest.raises(CurriError, match=message):
        train(tmp_path, callback(), **options)
