"""Trainer settings, other trainers, subclasses and collators."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    AutoModelForSequenceClassification,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    Trainer,
    TrainingArguments,
)
from trl.trainer.dpo_trainer import DataCollatorForPreference

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    ReferenceUpdateCallback,
    attach,
    load_preferences,
    online_dataset,
)
from curri_plugins.models.weights.workarounds import keep_trainable
from curri_plugins.training.checks import check_launch
from tests import scenarios, tiny
from tests.tiny import Watch

LEVELS = [row % 3 for row in range(12)]


def by_level():
    return CurriculumCallback(tiny.column("level"), grid=(3, 1), smoothing=0)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "args",
    [
        {"gradient_checkpointing": True},
        {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
        {"eval_strategy": "epoch", "eval_on_start": True, "given": {"eval_dataset": online_dataset(tiny.prompts(3))}},
    ],
    ids=lambda args: next(iter(args)),
)
@pytest.mark.slow
def test_settings_that_must_change_nothing(tmp_path, args, lora):
    runs = [scenarios.build(tmp_path, online=True, lora=lora, rows=9, **changes) for changes in ({}, args)]
    for trainer in runs:
        trainer.train()
    assert scenarios.history(runs[1]) == [pytest.approx(log, abs=1e-4) for log in scenarios.history(runs[0])]


@pytest.mark.parametrize(
    ("args", "steps"),
    [({"bf16": True}, 6), ({"dataloader_drop_last": True}, 4), ({"num_train_epochs": 1.5}, 5), ({"max_steps": 7}, 7)],
)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.matrix
def test_settings_that_change_the_run(tmp_path, args, steps, lora):
    trainer = scenarios.build(tmp_path, online=True, lora=lora, rows=9, **args)
    trainer.train()
    assert len(tiny.logged(trainer)) == steps
    assert np.isfinite(tiny.logged(trainer)).all()
    assert tiny.logged(trainer, "curri/mixed_share")[-1] > 0
    assert tiny.logged(trainer, "curri/reference_updates")[-1] > 0


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.slow
def test_early_stopping_and_the_best_model_go_by_the_starting_reference(tmp_path, lora):
    swapped = tiny.pairs(8).rename_columns({"chosen": "rejected", "rejected": "chosen"})
    selection = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    plugins = {"reference_policy": {"name": "interval", "every": 1}}
    trainer = scenarios.build(
        tmp_path, lora=lora, rows=8, max_steps=9, plugins=plugins, given={"eval_dataset": swapped}, **selection
    )
    attach(trainer, EarlyStoppingCallback(2)).train()
    losses = tiny.logged(trainer, "eval_loss")
    assert math.log(2) < losses[0] < losses[1] < losses[2] == losses[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.slow
def test_auto_find_batch_size_plans_again(tmp_path):
    trainer = scenarios.build(tmp_path, online=True, rows=12, per_device_train_batch_size=4, auto_find_batch_size=True)

    def run_out(module, args, kwargs):
        if torch.is_grad_enabled() and len(kwargs["input_ids"]) > 6:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.register_forward_pre_hook(run_out, with_kwargs=True)
    watch = Watch(trainer)
    trainer.train()
    assert sorted(watch.rows) == sorted([*range(12)] * 2)
    assert len(tiny.events(tmp_path, "round")) == 2


@pytest.mark.slow
def test_torch_compile(tmp_path):
    compiled = {"torch_compile": True, "torch_compile_backend": "eager", "pad_to_multiple_of": 16}
    runs = [scenarios.build(tmp_path, online=True, plain=True, rows=4, **args) for args in ({}, compiled)]
    for trainer in runs:
        trainer.train()
    assert tiny.logged(runs[1]) == pytest.approx(tiny.logged(runs[0]), abs=1e-4)
    assert tiny.logged(runs[1], "curri/reference_updates")[-1] > 0


@pytest.mark.slow
def test_a_second_train_traverses_the_grid_again(tmp_path):
    trainer = scenarios.build(tmp_path, lora=True, plugins={"prompt_scorer": "length"})
    watch = Watch(trainer)
    trainer.train()
    first, watch.batches = watch.batches, []
    trainer.train()
    assert watch.batches == first


@pytest.mark.slow
def test_tool_calls_and_several_turns(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    rows = [
        {
            "prompt": [{"role": "user", "content": f"t{row}"}, call, {"role": "tool", "content": "a " * (8 - row)}],
            "chosen": [call],
            "rejected": [{"role": "assistant", "content": "b"}],
            "tools": [{"name": "f"}],
        }
        for row in range(8)
    ]
    for scorer in (scenarios.SPREAD, "length"):
        trainer = scenarios.build(tmp_path, data=load_preferences(rows), plugins={"prompt_scorer": scorer})
        watch = Watch(trainer)
        trainer.train()
        assert sorted(watch.rows) == sorted([*range(8)] * 2)
    assert set(watch.steps[0]) <= {4, 5, 6, 7}


@pytest.mark.slow
def test_metrics_reach_tensorboard(tmp_path):
    scenarios.build(tmp_path, online=True, lora=True, plain=True, rows=4, report_to=["tensorboard"]).train()
    scalars = EventAccumulator(str(next(tmp_path.rglob("events.out.*")))).Reload()
    names = ("stage", "kl", "kl_to_start", "reference_updates", "reward", "mixed_share", "truncated_share")
    assert {f"train/curri/{name}" for name in names} <= set(scalars.Tags()["scalars"])


@pytest.mark.slow
def test_qlora(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    def quantised():
        config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base", quantization_config=config, device_map="cpu")

    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    plugins = {"reference_policy": {"name": "interval", "every": 3}}
    policy = quantised()
    layers = [module for module in policy.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]
    for layer in layers:
        layer.support_avx512bf16_for_cpu = True  # On such a CPU, a pass in evaluation mode repacks the weights.
    before = [layer.weight.data.clone() for layer in layers]
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "given": {"eval_dataset": tiny.pairs(2)}}
    trainer = scenarios.build(tmp_path, online=True, lora=True, rows=8, policy=policy, plugins=plugins, **evaluation)
    trainer.train()
    assert all(tiny.logged(trainer, "grad_norm"))
    assert {torch.equal(layer.weight.data, weight) for layer, weight in zip(layers, before, strict=True)} == {True}
    assert [abs(loss - math.log(2)) < 1e-6 for loss in tiny.logged(trainer)] == [True, False, False, True]
    trainer.save_model(tmp_path / "saved")
    loaded = PeftModel.from_pretrained(quantised(), tmp_path / "saved")
    keep_trainable(loaded)
    torch.testing.assert_close(
        tiny.plain_logits(loaded, [20, 8]), tiny.plain_logits(trainer.model, [20, 8]), atol=0.05, rtol=0
    )


def other_trainer(name, folder, callback, **args):
    texts, tokenizer = tiny.pairs(12, level=LEVELS), tiny.tokenizer()
    completions = texts.rename_column("chosen", "completion").select_columns(["prompt", "completion", "level"])
    common = {"processing_class": tokenizer, "callbacks": [callback]}
    if name == "plain":
        data = completions.map(lambda row: tokenizer(row["prompt"] + row["completion"]))
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return Trainer(
            tiny.model(), tiny.config(folder, TrainingArguments, eval_on_start=True), collator, data, data, **common
        )
    if name == "sft":
        return trl.SFTTrainer(tiny.model(), tiny.config(folder, trl.SFTConfig), train_dataset=completions, **common)
    if name == "reward":
        model = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1)
        return trl.RewardTrainer(model, tiny.config(folder, trl.RewardConfig), train_dataset=texts, **common)
    if not hasattr(trl.KTOConfig, "__dataclass_fields__") or "experimental" in trl.KTOTrainer.__mro__[1].__module__:
        pytest.skip("KTOTrainer is experimental in this release of TRL")
    data = completions.add_column("label", [row % 2 == 0 for row in range(12)])
    return trl.KTOTrainer(
        tiny.model(), tiny.model(), tiny.config(folder, trl.KTOConfig, **args), train_dataset=data, **common
    )


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("name", ["plain", "sft", "reward", "kto"])
@pytest.mark.matrix
def test_the_curriculum_orders_other_trainers(tmp_path, name, attached):
    trainer = other_trainer(name, tmp_path, by_level(), loss_type="apo_zero_unpaired", train_sampling_strategy="random")
    watch = Watch(attach(trainer) if attached else trainer, paired=name == "reward")
    for _ in range(2):
        watch.batches.clear()
        trainer.train()
        assert [row % 3 for row in watch.rows] == sorted(LEVELS)
    if name == "plain":
        assert math.isfinite(trainer.evaluate()["eval_loss"])


def test_ktos_reference_moves(tmp_path):
    trainer = other_trainer("kto", tmp_path, ReferenceUpdateCallback("interval", every=3))
    trainer.train()
    assert [abs(loss - 0.5) < 1e-6 for loss in tiny.logged(trainer)] == [True, False, False] * 2
    assert tiny.same(tiny.weights(trainer.ref_model), tiny.weights(trainer.model))


def test_other_trainers_get_one_axis_or_a_refusal(tmp_path):
    with pytest.warns(CurriWarning, match="one axis"):
        other_trainer("sft", tmp_path, CurriculumCallback(scenarios.SPREAD)).train()
    for name, callback, message in (
        ("reward", CurriculumCallback(), "score_prompts"),
        ("sft", ReferenceUpdateCallback(), "needs a DPOTrainer"),
        ("kto", by_level(), "KL term needs a fixed order"),
    ):
        with pytest.raises(CurriError, match=message):
            other_trainer(name, tmp_path, callback).train()


@pytest.mark.slow
def test_a_users_collator_sees_only_its_usual_columns(tmp_path):
    columns = set()

    def collate(rows):
        columns.update(*rows)
        return DataCollatorForPreference(tiny.PAD)(rows)

    runs = [scenarios.build(tmp_path, online=True, rows=8, given=given) for given in ({"data_collator": collate}, None)]
    for trainer in runs:
        trainer.train()
    assert columns == {"prompt_ids", "chosen_ids", "rejected_ids"}
    assert tiny.logged(runs[0]) == tiny.logged(runs[1])


def test_attach_wants_a_trainer():
    with pytest.raises(CurriError, match="takes the trainer first"):
        attach(Dataset.from_dict({}))


def test_a_column_that_only_a_subclass_keeps_is_served(tmp_path):
    class Weighted(trl.DPOTrainer):
        def _set_signature_columns_if_needed(self):
            self._signature_columns = ["prompt_ids", "chosen_ids", "rejected_ids", "level"]

    def collate(rows):
        seen.extend(row.get("level") for row in rows)
        return DataCollatorForPreference(tiny.PAD)(rows)

    def build():
        data = tiny.pairs(12, level=LEVELS)
        return tiny.trainer(tmp_path, by_level(), data=data, kind=Weighted, given={"data_collator": collate})

    seen = []
    build().train()
    assert seen == sorted(LEVELS)


def test_uneven_batches_are_refused(tmp_path):
    trainer = tiny.trainer(tmp_path, CurriculumCallback("length"), accelerator_config={"even_batches": False})
    with pytest.raises(CurriError, match="even_batches"):
        trainer.train()


@pytest.mark.parametrize(
    ("args", "model", "message"),
    [
        ({}, type("FullyShardedDataParallel", (torch.nn.Module,), {})(), "FSDP1"),
        ({"parallelism_config": SimpleNamespace(cp_size=2)}, torch.nn.Module(), "context and sequence parallelism"),
        ({"world_size": 2}, torch.nn.Module(), "the trainer counts 2"),
    ],
)
def test_launches_that_cannot_be_right_are_refused(args, model, message):
    with pytest.raises(CurriError, match=message):
        check_launch(SimpleNamespace(**{"world_size": 1} | args), model)
