import errno
import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, EarlyStoppingCallback, TrainerCallback

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    GroupCallback,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    TargetKLCallback,
    attach,
    load_preferences,
    online_dataset,
)
from curri_plugins.judges.answers.choosing import ANSWER_JUDGES
from curri_plugins.plugins.registry import KINDS, catalogue
from tests import rewarded, scenarios, tiny
from tests.scenarios import comparable
from tests.tiny import After, Watch

SAVES = {"save_strategy": "steps", "save_steps": 1}


def assert_resumes(folder, steps, **options):
    unbroken = scenarios.build(folder, **SAVES | options)
    watch = Watch(unbroken)
    unbroken.train()
    files = {name: (folder / "_curri" / name).read_text() for name in ("events.jsonl", "plan.json")}
    for step in steps:
        resumed = scenarios.build(folder, **options)
        second = Watch(resumed)
        resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
        assert second.batches == [batch for batch in watch.batches if batch[0] >= step]
        assert comparable(resumed) == comparable(unbroken)
        assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))
        assert files == {name: (folder / "_curri" / name).read_text() for name in files}
    return unbroken


@pytest.mark.parametrize(
    ("online", "lora", "plain"),
    [(False, False, True), (False, True, False), (True, False, False), (True, True, True), ("step", False, False)],
)
@pytest.mark.slow
def test_resuming_is_exact(tmp_path, online, lora, plain):
    # In the first epoch, at its end with a move deferred, and in the second.
    unbroken = assert_resumes(tmp_path, [2, 3, 5], online=online, lora=lora, plain=plain, rows=11)
    assert tiny.logged(unbroken, "curri/reference_updates")[1] > 0


@pytest.mark.parametrize(
    ("online", "options"),
    [
        (False, {"lora": True, "dataloader_num_workers": 1, "dataloader_persistent_workers": True}),
        (False, {"data": load_preferences(tiny.rankings(6), "all")}),
        (True, {"plugins": {"pair_sampler": {"name": "mix_p", "candidates": 3}}, "groups": {"replay_size": 3}}),
        ("step", {"lora": True, "groups": {"replay_size": 2}}),
    ],
    ids=["lists", "pooled", "rounds", "steps"],
)
@pytest.mark.slow
def test_groups_resume_exactly(tmp_path, online, options):
    unbroken = assert_resumes(
        tmp_path, [1, 4, 5, 7], online=online, rows=6, num_train_epochs=5, **{"groups": {}} | options
    )
    assert tiny.logged(unbroken, "curri/group_size")[-1] == 3


def registered():
    return [(kind, name) for kind in KINDS if kind not in ("reader", "filter") for name in catalogue().names(kind)]


def answer_anything(body):
    """As a judge, a reward model or a generator would, and always alike for the same request."""
    number = len(str(body)) + body.get("seed", 0)
    verdict = "AB"[sum(str(body).encode()[::7]) % 2] if "Response A" in str(body) else 1 + number % 9
    choice = {"text": f"a {'bcd'[number % 3]}", "logprobs": {"token_logprobs": [-1, -2]}, "finish_reason": "stop"}
    return {"data": [{"probs": [number % 5]}], "choices": [choice | {"message": {"content": f"[[{verdict}]]"}}]}


@pytest.mark.parametrize(("kind", "name"), registered())
@pytest.mark.matrix
def test_every_registered_plugin_resumes(tmp_path, request, stand_in, kind, name):
    if name == "vllm":
        request.getfixturevalue("vllm")
    if name == "reward_model":
        tiny.model(auto=AutoModelForSequenceClassification, num_labels=1).save_pretrained(tmp_path / "judge")
        tiny.tokenizer().save_pretrained(tmp_path / "judge")
    stand_in.reply, few = answer_anything, {"samples": 2, "max_new_tokens": 2}
    options = {
        "column": {"column": "score_chosen"},
        "consensus": few | {"scoring_models": [(tiny.model(), tiny.tokenizer())] * 2} if name == "consensus" else {},
        "interval": {"every": 2, "alpha": 0.5},
        "judge": {"judge": tiny.likes_a},
        "kl_adaptive": scenarios.KL,
        "perplexity_spread": few,
        "reward_model": {"model": str(tmp_path / "judge")},
        "reward_spread": few | {"judge": tiny.likes_a},
        "vllm": {"vllm_mode": "server"},
        "weighted": {"judges": [tiny.likes_a] * 2},
    } | {remote: {"base_url": stand_in.url} for remote in ("server", "llm_score", "llm_compare")}
    options["reward_server"] = {"base_url": stand_in.url, "input_format": "text"}
    plugins = {"prompt_scorer": "length", "reference_policy": {"name": "interval", "every": 3}}
    plugins |= {"pair_sampler": {"name": "hybrid", "anchor": "initial"}, kind: {"name": name, **options.get(name, {})}}
    sizes = {"rows": 4, "gradient_accumulation_steps": 1, "save_steps": 3, "plain": kind not in ("pair_picker", "loss")}
    if name in ANSWER_JUDGES:  # The tiny model is seldom right, so a second judge breaks the ties.
        answer = {"exact_match": "a", "multiple_choice": "A"}.get(name, "1")
        sizes["data"] = online_dataset([{"prompt": prompt, "answer": answer} for prompt in tiny.prompts(4)])
        plugins["judge"] = [name, tiny.likes_a]
    unbroken = assert_resumes(
        tmp_path, [3], plugins=plugins, online=kind in ("pair_sampler", "judge", "generator", "selector"), **sizes
    )
    assert unbroken.state.global_step == 4


class Counting:
    """A reference policy, an ordering or a judge whose answers depend on how often it was asked."""

    calls = 0

    def __call__(self, context=None, completions=None):
        self.calls += 1
        if isinstance(context, list):
            return sorted(context, reverse=self.calls % 2 == 0)
        return self.calls % 3 == 0 if context else [random.random() * self.calls for _ in completions]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("online", [True, "step"])
@pytest.mark.slow
def test_plugin_state_and_a_judges_randomness_come_back(tmp_path, online):
    def run(resume, **args):
        trainer = scenarios.build(
            tmp_path,
            online=online,
            rows=9,
            plugins={"reference_policy": Counting(), "judge": Counting(), "ordering": Counting()},
            **args,
        )
        trainer.train(resume)
        return comparable(trainer)

    assert run(None, **SAVES) == run(str(tmp_path / "checkpoint-2"))


@pytest.mark.slow
def test_dropout_draws_the_same(tmp_path):
    def run(resume, **args):
        callbacks = CurriculumCallback(scenarios.SPREAD), ReferenceUpdateCallback(scenarios.KL)
        trainer = tiny.trainer(
            tmp_path, *callbacks, peft=tiny.lora(lora_dropout=0.5), disable_dropout=False, num_train_epochs=2, **args
        )
        trainer.train(resume)
        return comparable(trainer)

    assert run(None, **SAVES) == run(str(tmp_path / "checkpoint-4")) == run(str(tmp_path / "checkpoint-6"))


@pytest.mark.slow
def test_the_current_round_is_neither_sampled_nor_judged_again(tmp_path):
    calls = []

    def judge(prompts, completions):
        calls.append(len(prompts))
        return tiny.likes_a(prompts, completions)

    scenarios.build(tmp_path / "run", online=True, plugins={"judge": judge}, **SAVES).train()
    shutil.move(tmp_path / "run" / "checkpoint-8", tmp_path / "moved")
    shutil.rmtree(tmp_path / "run")
    resumed = scenarios.build(tmp_path / "elsewhere", online=True, plugins={"judge": judge})
    resumed.train(str(tmp_path / "moved"))
    assert calls == [42, 42]
    assert len(tiny.events(tmp_path / "elsewhere", "round")) == 2


def test_the_reference_comes_back_and_an_unchanged_one_is_linked(tmp_path):
    def build(**args):
        return attach(tiny.trainer(tmp_path, ReferenceUpdateCallback("interval", every=3), max_steps=6, **args))

    build(**SAVES).train()
    resumed, seen = build(), []
    resumed.add_callback(
        type(
            "Look", (TrainerCallback,), {"on_step_begin": lambda *a, **k: seen.append(tiny.weights(resumed.ref_model))}
        )()
    )
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert tiny.same(seen[0], load_file(tmp_path / "checkpoint-3" / "model.safetensors"))
    inodes = [
        (tmp_path / f"checkpoint-{step}" / "curri" / "reference.safetensors").stat().st_ino for step in range(1, 7)
    ]
    assert [inodes.index(inode) + 1 for inode in inodes] == [1, 1, 3, 3, 3, 6]


def test_our_state_is_there_before_the_upload_and_survives_rotation(tmp_path):
    trainer, uploaded = scenarios.build(tmp_path, online=True, save_total_limit=1, max_steps=3, **SAVES), []
    trainer.args.push_to_hub = True
    trainer._push_from_checkpoint = lambda folder: uploaded.append(
        {path.name for path in Path(folder, "curri").iterdir()}
    )
    trainer._finish_current_push = lambda: None
    trainer.train()
    assert len(uploaded) == 3
    assert all(
        {"state.json", "reference.safetensors", "round.jsonl", "scores.safetensors"} <= names for names in uploaded
    )
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.slow
def test_the_trainers_own_callback_restoring_leaves_ours_alone(tmp_path):
    def run(resume, **args):
        evaluation = {
            "eval_strategy": "steps",
            "metric_for_best_model": "eval_loss",
            "given": {"eval_dataset": tiny.pairs(4)},
        }
        trainer = scenarios.build(
            tmp_path, lora=True, plain=True, restore_callback_states_from_checkpoint=True, **evaluation, **args
        )
        trainer.add_callback(EarlyStoppingCallback(99))
        trainer.train(resume)
        return comparable(trainer), tiny.logged(trainer, "eval_loss")

    assert run(None, **SAVES) == run(str(tmp_path / "checkpoint-7"))


def cut(name):
    return lambda checkpoint: os.truncate(checkpoint / name, (checkpoint / name).stat().st_size // 2)


def make_newer(checkpoint):
    path = checkpoint / "curri" / "state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    trainer = scenarios.build(folder, rows=8, plugins={"prompt_scorer": "length"}, **SAVES)
    trainer.train()
    shutil.rmtree(folder / "checkpoint-4")
    return folder, comparable(trainer)


def resumable(saved_run, folder, **changes):
    shutil.copytree(saved_run[0], folder, dirs_exist_ok=True)
    return scenarios.build(folder, **{"rows": 8, "plugins": {"prompt_scorer": "length"}} | changes)


@pytest.mark.parametrize(
    "damage",
    [
        *map(cut, ["curri/state.json", "curri/reference.safetensors", "model.safetensors", "optimizer.pt"]),
        *map(cut, ["trainer_state.json", "rng_state.pth"]),
        lambda checkpoint: shutil.rmtree(checkpoint / "curri"),
        lambda checkpoint: (checkpoint / "checkpoint-is-incomplete.txt").touch(),
    ],
)
@pytest.mark.matrix
def test_a_torn_checkpoint_is_refused_by_name_and_skipped_when_searching(saved_run, tmp_path, damage):
    trainer = resumable(saved_run, tmp_path)
    damage(tmp_path / "checkpoint-3")
    with pytest.raises(CurriError, match="checkpoint-3 is cut short"):
        trainer.train(str(tmp_path / "checkpoint-3"))
    with pytest.warns(CurriWarning, match="Looking for an earlier"):
        trainer.train(resume_from_checkpoint=True)
    assert comparable(trainer) == saved_run[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": tiny.pairs(9).select(range(1, 9))}, "data was"),
        ({"data": tiny.pairs(8, score_chosen=[9.0, *range(1, 8)])}, "other scores"),
        (
            {"plugins": {"prompt_scorer": "length", "ordering": "reverse"}},
            "ordering.name was 'sum_pd' and is 'reverse'",
        ),
        ({"per_device_train_batch_size": 4}, "global_batch was 4 and is 8"),
        ({"num_train_epochs": 3}, "max_steps was 4 and is 6"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
    ],
)
@pytest.mark.matrix
def test_other_data_or_settings_are_refused(saved_run, tmp_path, changes, message):
    with pytest.raises(CurriError, match=message):
        resumable(saved_run, tmp_path, **changes).train(resume_from_checkpoint=True)


def test_a_newer_format_is_refused(saved_run, tmp_path):
    trainer = resumable(saved_run, tmp_path)
    make_newer(tmp_path / "checkpoint-3")
    with pytest.raises(CurriError, match="format version 99"):
        trainer.train(resume_from_checkpoint=True)


def test_the_same_global_batch_may_be_divided_otherwise(saved_run, tmp_path):
    trainer = resumable(saved_run, tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=1)
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert tiny.logged(trainer) == pytest.approx([log["loss"] for log in saved_run[1]], abs=1e-4)


@pytest.mark.parametrize("online", [False, True])
@pytest.mark.slow
def test_a_checkpoint_without_our_callbacks_starts_them(tmp_path, capsys, online):
    tiny.trainer(tmp_path, data=tiny.pairs(21), gradient_accumulation_steps=2, max_steps=2, **SAVES).train()
    trainer = scenarios.build(tmp_path, online=online)
    trainer.train(resume_from_checkpoint=True)
    assert "They start now, at step 3" in capsys.readouterr().out
    stages = tiny.logged(trainer, "curri/stage")
    assert (len(stages), stages[0]) == (10, 1)


def test_a_full_disk_leaves_the_last_checkpoint_usable(saved_run, tmp_path, monkeypatch):
    def fill_the_disk(step):
        def refuse(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        if step == 3:
            monkeypatch.setattr(os, "fsync", refuse)

    def build():
        return scenarios.build(tmp_path, rows=8, plugins={"prompt_scorer": "length"}, save_total_limit=1, **SAVES)

    with pytest.raises(OSError, match="No space"):
        attach(build(), After(fill_the_disk)).train()
    monkeypatch.undo()
    assert not list(tmp_path.rglob("*.tmp"))
    (resumed := build()).train(resume_from_checkpoint=True)
    assert comparable(resumed) == saved_run[1]


class Terminate(TrainerCallback):
    """SIGTERM, with the trainer's wait before it acts cut to nothing."""

    def __init__(self, event=None, step=None):
        if event:
            setattr(
                self, event, lambda args, state, control, **kwargs: (state.global_step == step and self.send()) or None
            )

    @staticmethod
    def send():
        manager = signal.getsignal(signal.SIGTERM).__self__
        manager.kill_wait = 0
        signal.raise_signal(signal.SIGTERM)
        while not manager.is_checkpoint_requested:
            pass


@pytest.fixture
def own_signal_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.usefixtures("own_signal_handler")
@pytest.mark.parametrize(("online", "plain"), [("step", False), (True, True)])
@pytest.mark.slow
def test_sigterm_saves_our_state(tmp_path, online, plain):
    def build(name, **args):
        return scenarios.build(
            tmp_path / name, online=online, plain=plain, rows=8, plugins={"judge": Counting()}, **args
        )

    (unbroken := build("unbroken")).train()
    # The trainer then saves before the optimizer step, before we hear of the step's end, or as a step begins.
    for event, step in (("on_substep_end", 1), ("on_optimizer_step", 1), ("on_epoch_begin", 2)):
        stopped = build(event, enable_jit_checkpoint=True)
        stopped.add_callback(Terminate(event, step))
        assert stopped.train().global_step < 4
        (resumed := build(event)).train(resume_from_checkpoint=True)
        assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))
        assert all(
            tiny.events(tmp_path / event, kind) == tiny.events(tmp_path / "unbroken", kind) for kind in ("kl", "round")
        )


@pytest.mark.usefixtures("own_signal_handler")
@pytest.mark.slow
def test_sigterm_in_the_middle_of_sampling(tmp_path, monkeypatch):
    monkeypatch.setattr("curri_plugins.sampling.online.PROMPTS_PER_CHUNK", 4)
    calls = []

    def judge(prompts, completions):
        calls.append(len(prompts) // 2)
        if len(calls) == 4 and hasattr(signal.getsignal(signal.SIGTERM), "__self__"):
            Terminate.send()
        return tiny.likes_a(prompts, completions)

    def build(name, **args):
        callbacks = OnlineSamplingCallback(judge=judge, max_new_tokens=4), ReferenceUpdateCallback(threshold=0)
        return attach(
            tiny.trainer(tmp_path / name, *callbacks, data=online_dataset(tiny.prompts(12)), num_train_epochs=2, **args)
        )

    assert build("stopped", enable_jit_checkpoint=True).train().global_step == 6
    assert sum(calls) == 12 + 4
    (resumed := build("stopped")).train(resume_from_checkpoint=True)
    assert sum(calls) == 12 + 12
    (unbroken := build("unbroken")).train()
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.slow
def test_the_same_trainer_resumes_after_an_error(tmp_path, stop):
    def fail_once(module, args):
        if module.training and trainer.state.global_step == stop:
            hook.remove()
            raise KeyboardInterrupt

    options = {"online": True, "rows": 8, "plugins": {"prompt_scorer": "length"}}
    (unbroken := scenarios.build(tmp_path / "unbroken", **options)).train()
    trainer = scenarios.build(tmp_path, save_strategy="epoch", **options)
    hook = trainer.model.register_forward_pre_hook(fail_once)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert comparable(trainer) == comparable(unbroken)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-4"]


def test_weights_that_are_saved_under_older_names_are_resumed(tmp_path):
    def run(resume=None, **settings):
        models = {"policy": tiny.model("mixtral"), "ref_model": tiny.model("mixtral")}
        trainer = tiny.trainer(tmp_path, CurriculumCallback("length"), **models, max_steps=2, **settings)
        trainer.train(resume)
        return tiny.weights(trainer.model)

    assert tiny.same(run(save_strategy="steps", save_steps=1), run(str(tmp_path / "checkpoint-1")))


def forget(checkpoint, *keys):
    """Remove an entry of our state, which earlier releases did not record."""
    path = checkpoint / "curri" / "state.json"
    owner = state = json.loads(path.read_text())
    for key in keys[:-1]:
        owner = owner[key]
    del owner[keys[-1]]
    path.write_text(json.dumps(state))


@pytest.mark.parametrize("kind", ["DPO", "precomputed", "LoRA", "GRPO"])
@pytest.mark.slow
def test_a_checkpoint_given_as_the_model_never_becomes_the_reference(tmp_path, kind):
    def run(model, resume=None):
        settings = {"max_steps": 3, **SAVES}
        if kind == "GRPO":
            trainer = rewarded.build(out, rewarded.Judge(), CurriculumCallback(), policy=model, beta=0.1, **settings)
        else:
            is_adapter = Path(model, "adapter_config.json").exists()
            trainer = trl.DPOTrainer(
                PeftModel.from_pretrained(tiny.model(), model, is_trainable=True) if is_adapter else model,
                args=tiny.config(out, precompute_ref_log_probs=kind == "precomputed", **settings),
                train_dataset=tiny.pairs(6),
                processing_class=tiny.tokenizer(),
                peft_config=tiny.lora() if kind == "LoRA" and not is_adapter else None,
                callbacks=[PackingCallback()],
            )
        trainer.train(resume)
        return tiny.logged(trainer)

    def check():
        for model in (checkpoint, out / "checkpoint-1"):
            with pytest.raises(CurriError, match="pass the run's initial model"):
                run(str(model), str(checkpoint))

    out, start = tmp_path / "out", str(tmp_path / "start")
    checkpoint = out / "checkpoint-2"
    tiny.model().save_pretrained(start)
    unbroken = run(start)
    check()
    forget(checkpoint, "initial_reference", "checksum")
    check()
    assert run(start, str(checkpoint)) == unbroken
    assert not (out / "_earlier").exists()


def test_any_other_reference_is_refused_but_another_precision_is_not(tmp_path):
    def run(reference, resume=None):
        return tiny.trainer(tmp_path, PackingCallback(), ref_model=reference, max_steps=2, **SAVES).train(resume)

    run(tiny.model())
    with pytest.raises(CurriError, match="reference model is not the one"):
        run(tiny.model(seed=1), str(tmp_path / "checkpoint-1"))
    assert run(tiny.model().bfloat16(), str(tmp_path / "checkpoint-1")).global_step == 2


def test_without_a_reference_the_checkpoint_may_be_the_model(tmp_path):
    def run(**options):
        trainer = rewarded.build(tmp_path, rewarded.Judge(), CurriculumCallback(), max_steps=2, **SAVES, **options)
        trainer.train(options.get("policy"))
        return tiny.weights(trainer.model)

    assert tiny.same(run(), run(policy=str(tmp_path / "checkpoint-1")))


@pytest.mark.parametrize("named", [True, "True", "checkpoint-2"])
@pytest.mark.matrix
def test_a_checkpoint_that_only_the_config_names_is_resumed(saved_run, tmp_path, named):
    is_path = named == "checkpoint-2"
    trainer = resumable(saved_run, tmp_path, resume_from_checkpoint=str(tmp_path / named) if is_path else named)
    watch = Watch(trainer)
    trainer.train()
    assert (len(watch.steps), comparable(trainer)) == (2 if is_path else 1, saved_run[1])
    assert not (tmp_path / "_earlier").exists()


@pytest.mark.parametrize("kind", ["GRPO", "judge"])
@pytest.mark.matrix
def test_a_changed_column_that_rewards_can_depend_on_is_refused(tmp_path, kind):
    def run(resume, **columns):
        rows = {"prompt": tiny.prompts(4), "number": range(4), "topic": ["x"] * 4} | columns
        rows, settings = Dataset.from_dict(rows), {"max_steps": 2, **SAVES}
        if kind == "GRPO":
            given = {"train_dataset": rows}
            trainer = rewarded.build(tmp_path, rewarded.Judge(), CurriculumCallback(), given=given, **settings)
        else:
            sampling = OnlineSamplingCallback(judge=tiny.likes_a, max_new_tokens=3)
            trainer = tiny.trainer(tmp_path, sampling, data=online_dataset(rows), **settings)
        trainer.train(resume)
        return tiny.weights(trainer.model)

    unbroken, checkpoint = run(None), tmp_path / "checkpoint-1"
    with pytest.raises(CurriError, match=r"data was different in the columns \['number'\]"):
        run(str(checkpoint), number=[0, 1, 2, 5])
    assert tiny.same(run(str(checkpoint), note=["new"] * 4), unbroken)
    forget(checkpoint, "fingerprint", "columns")
    assert tiny.same(run(str(checkpoint)), unbroken)


@pytest.mark.parametrize("kind", ["pairs", "groups", "GRPO"])
@pytest.mark.matrix
def test_a_stream_that_has_changed_anywhere_before_the_checkpoint_is_refused(tmp_path, monkeypatch, kind):
    """The first two rows stand for the stream, and the checkpoint comes after six."""
    monkeypatch.setattr("curri_plugins.training.features.streams._CHUNK_ROWS", 2)
    monkeypatch.setattr("curri_plugins.training.adapter._STREAM_ROWS_SEEN", 2)

    def run(resume=None, changed=None, **args):
        name, rows = ("number", rewarded.prompts(10)) if kind == "GRPO" else ("prompt", tiny.pairs(10))
        if kind == "groups":
            name, rows = "scores", load_preferences(tiny.rankings(10), "list")
        other = {"number": 99, "prompt": "t40 a", "scores": [2 * score for score in rows[5].get("scores", ())]}[name]
        rows = Dataset.from_list([row | {name: other} if n == changed else row for n, row in enumerate(rows)])
        stream, args = rows.to_iterable_dataset(), {"max_steps": 4, "gradient_checkpointing": False} | SAVES | args
        if kind == "GRPO":
            args |= {"shuffle_dataset": False, "accelerator_config": {"dispatch_batches": False}}
            given = {"train_dataset": stream}
            trainer = rewarded.build(tmp_path, rewarded.Judge(), TargetKLCallback(0.01), given=given, **args)
        else:
            callback = GroupCallback() if kind == "groups" else ReferenceUpdateCallback("interval", every=2)
            trainer = tiny.trainer(tmp_path, callback, data=stream, **args)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return tiny.weights(trainer.model)

    try:
        unbroken = run()
    except NotImplementedError:
        pytest.skip("this release of TRL takes no stream in GRPO")
    assert tiny.same(run(resume=1), unbroken)  # The later checkpoints are now those of a resumed run.
    with pytest.raises(CurriError, match="the stream's rows up to the checkpoint"):
        run(resume=3, changed=5)
    assert tiny.same(run(resume=3), unbroken)
    if kind == "pairs":
        with pytest.warns(CurriWarning, match="split into other batches"):
            run(resume=3, per_device_train_batch_size=1, gradient_accumulation_steps=2)
        forget(tmp_path / "checkpoint-3", "stream")
        assert tiny.same(run(resume=3), unbroken)
