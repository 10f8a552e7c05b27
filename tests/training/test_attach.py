"""A callback in a trainer's list finds that trainer, and no other, and can be handled like a stock callback."""

import copy
import gc
import math
import pickle
import weakref

import pytest
from transformers import DataCollatorForLanguageModeling, Trainer, TrainerCallback, TrainingArguments
from trl import DPOTrainer

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    GroupCallback,
    HealthCallback,
    OfflineSamplingCallback,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    TargetKLCallback,
    attach,
    load_preferences,
    online_dataset,
)
from curri_plugins.plugins.registry import catalogue
from curri_plugins.training.callback import collect_config
from tests import rewarded, scenarios, tiny


def callbacks(every=2):
    return [GroupCallback(), PackingCallback(), ReferenceUpdateCallback("interval", every=every)]


def history(trainer):
    trainer.train()
    return scenarios.comparable(trainer)


def attached(folder, every=2, **settings):
    return history(attach(tiny.trainer(folder, **settings), *callbacks(every)))


class Subclass(DPOTrainer):
    def __init__(self, *args, **kwargs):
        self._build(*args, **kwargs)
        self.trained = 0

    def _build(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def train(self, *args, **kwargs):
        self.trained += 1
        return super().train(*args, **kwargs)


def test_in_a_subclass(tmp_path):
    trainer = tiny.trainer(tmp_path, *callbacks(), kind=Subclass)
    assert (history(trainer), trainer.trained) == (attached(tmp_path), 1)


@pytest.mark.slow
def test_with_two_trainers_alive(tmp_path):
    first, second = (tiny.trainer(tmp_path / str(every), *callbacks(every)) for every in (2, 3))
    assert [history(first), history(second)] == [attached(tmp_path, 2), attached(tmp_path, 3)]


@pytest.mark.parametrize("event", ["on_init_end", "on_step_end"])
@pytest.mark.slow
def test_in_a_trainer_that_is_built_inside_anothers_callback(tmp_path, event):
    def build_once(self, *args, **kwargs):
        inner[:] = inner or [tiny.trainer(tmp_path / "inner", *callbacks(3))]

    inner, builder = [], type("Builder", (TrainerCallback,), {event: build_once})()
    outer = tiny.trainer(tmp_path / "outer", builder, *callbacks())
    assert [history(outer), history(inner[0])] == [attached(tmp_path), attached(tmp_path, 3)]


def test_one_list_serves_two_trainers_in_turn(tmp_path):
    shared = callbacks()
    first, second = (tiny.trainer(tmp_path / name, *shared) for name in "ab")
    assert history(first) == history(second) == attached(tmp_path)


def test_a_callback_that_was_added_later_is_named(tmp_path):
    (trainer := tiny.trainer(tmp_path)).add_callback(PackingCallback())
    with pytest.raises(CurriError, match=r"PackingCallback was added to a trainer that was already built.*attach"):
        trainer.train()


def test_a_shared_list_leaves_the_first_trainers_evaluation_alone(tmp_path):
    shared, given = callbacks(), {"eval_dataset": tiny.pairs(4)}
    (first := tiny.trainer(tmp_path / "a", *shared, given=given, max_steps=2)).train()
    loss = first.evaluate()["eval_loss"]
    tiny.trainer(tmp_path / "b", *shared, given=given, max_steps=2).train()
    assert first.evaluate()["eval_loss"] == loss != pytest.approx(math.log(2), abs=1e-4)


def test_the_callbacks_of_one_trainer_can_be_given_to_another(tmp_path):
    first = tiny.trainer(tmp_path / "a", *callbacks())
    second = tiny.trainer(tmp_path / "b", *first.callback_handler.callbacks)
    assert history(second) == attached(tmp_path)
    assert not (tmp_path / "a" / "_curri").exists()


def steered():
    return [CurriculumCallback("length"), TargetKLCallback(0.01), HealthCallback(2, num_prompts=2), *callbacks()]


KINDS = {
    "steered": lambda: (None, steered()),
    "soft": lambda: (None, [SoftLabelCallback(), CurriculumCallback(scenarios.SPREAD)]),
    "picked": lambda: (load_preferences(tiny.rankings(6), "list"), [OfflineSamplingCallback()]),
    "online": lambda: (
        online_dataset(tiny.prompts(6)),
        [OnlineSamplingCallback(judge=tiny.likes_a, max_new_tokens=3), CurriculumCallback(), ReferenceUpdateCallback()],
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_used_callbacks_keep_no_model_alive_and_their_copies_train_alike(tmp_path, kind):
    def build(given):
        return tiny.trainer(tmp_path, *given, data=data, max_steps=3)

    data, used = KINDS[kind]()
    trainer = build(used)
    expected = history(trainer)
    copies = copy.deepcopy(used), pickle.loads(pickle.dumps(used))
    alive = [weakref.ref(each) for each in (trainer, trainer.model, trainer.ref_model)]
    del trainer
    gc.collect()
    assert [each() for each in alive] == [None] * 3
    assert [history(build(each)) for each in copies] == [expected] * 2


@pytest.mark.parametrize(
    "build",
    [
        *(lambda url, name=name: CurriculumCallback(ordering=name) for name in catalogue().names("ordering")),
        *(lambda url, name=name: OfflineSamplingCallback(name) for name in catalogue().names("pair_picker")),
        *(
            lambda url, name=name: OnlineSamplingCallback(name, tiny.likes_a)
            for name in catalogue().names("pair_sampler")
        ),
        *(lambda url, name=name: ReferenceUpdateCallback(name) for name in ("kl_adaptive", "per_stage", "fixed")),
        *(lambda url, name=name: GroupCallback(name) for name in catalogue().names("loss")),
        lambda url: OnlineSamplingCallback(judge={"name": "llm_score", "base_url": url, "model": "judge"}),
    ],
)
def test_a_callback_with_a_built_in_plugin_can_be_copied_and_pickled(stand_in, monkeypatch, build):
    monkeypatch.setenv("OPENAI_API_KEY", "a-made-up-key")
    callback = build(stand_in.url)
    expected, pickled = collect_config([callback]).describe(), pickle.dumps(callback)
    for copied in (copy.deepcopy(callback), pickle.loads(pickled)):
        assert collect_config([copied]).describe() == expected
    assert b"a-made-up-key" not in pickled


def test_a_ref_model_argument_is_not_kept_alive():
    reference = tiny.model()
    kept = [kind(ref_model=reference) for kind in (HealthCallback, ReferenceUpdateCallback, OfflineSamplingCallback)]
    alive = weakref.ref(reference)
    assert len(pickle.dumps(kept)) < sum(each.nbytes for each in reference.parameters())
    del reference
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("settings", [{}, {"peft": tiny.lora(), "bf16": True}], ids=["full", "lora"])
@pytest.mark.slow
def test_a_deep_copy_of_a_trainer_is_a_trainer_of_its_own(tmp_path, settings):
    original = tiny.trainer(tmp_path, *steered(), max_steps=3, **settings)
    initial = tiny.weights(original.model)
    copied = history(copy.deepcopy(original))
    assert tiny.same(tiny.weights(original.model), initial)
    assert copied == history(original)
    assert copied[-1]["curri/reference_updates"] == 1
    trained = tiny.weights(original.model)
    assert history(copy.deepcopy(original))[-1]["curri/kl_to_start"] > 0
    assert tiny.same(tiny.weights(original.model), trained)


@pytest.mark.parametrize("event", ["on_train_begin", "on_epoch_begin", "on_step_end", "on_log", "on_train_end"])
@pytest.mark.matrix
def test_a_subclass_may_override_an_event_without_calling_super(tmp_path, event):
    heard = []
    subclass = type("Mine", (GroupCallback,), {event: lambda *args, **kwargs: heard.append(event)})
    found = history(tiny.trainer(tmp_path / "mine", subclass(), *callbacks()[1:], max_steps=3))
    assert heard
    assert found == attached(tmp_path, max_steps=3)
    assert tiny.metrics(tmp_path / "mine", "loss") == [log["loss"] for log in found]


def test_each_trial_of_a_hyperparameter_search_is_a_run_of_its_own(tmp_path):
    def watched_model():
        model = tiny.model()
        model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["input_ids"]), with_kwargs=True)
        return model

    seen, tokenizer = [], tiny.tokenizer()
    rows = tiny.pairs(4, level=[3, 2, 1, 0]).map(lambda row: tokenizer(row["prompt"]))
    trainer = Trainer(
        model_init=watched_model,
        args=tiny.config(tmp_path, TrainingArguments, per_device_train_batch_size=1, save_steps=2),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=rows,
        eval_dataset=rows.select([0]),
        processing_class=tokenizer,
        callbacks=[CurriculumCallback(tiny.column("level"), grid=(4, 1), smoothing=0)],
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)}, n_trials=2, backend="optuna"
    )
    assert [ids[0, 0] - tiny.FIRST_TAG for ids in seen] == [3, 2, 1, 0, 0] * 2  # The last of each is the evaluation.
    for trial in ("run-0", "run-1"):
        assert (tmp_path / trial / "checkpoint-2" / "curri" / "state.json").exists()
        assert len(tiny.metrics(tmp_path / trial, "loss")) == 4
    assert not list(tmp_path.rglob("_earlier"))


def test_each_new_model_of_model_init_starts_from_the_initial_reference(tmp_path):
    trainer = tiny.trainer(tmp_path, *callbacks(), max_steps=3)
    initial = copy.deepcopy(trainer.model)  # With what TRL has added to it.
    trainer.model_init = lambda: copy.deepcopy(initial)
    first, second = (tiny.logged(trainer) for _ in range(2) if trainer.train())
    assert first == second == [log["loss"] for log in attached(tmp_path, max_steps=3)]


def test_a_grpo_trainer_is_freed_too(tmp_path):
    kept = CurriculumCallback(), HealthCallback(num_prompts=2), ReferenceUpdateCallback("interval", every=1)
    trainer = rewarded.build(tmp_path, rewarded.Judge(), *kept, beta=0.1, max_steps=1)
    trainer.train()
    alive = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert alive() is None
