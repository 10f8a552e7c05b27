"""Trainers and models whose code is not TRL's and transformers': copies, patches, and fused kernels."""

import functools
import inspect
import os
import sys
import types

import pytest
import trl
from datasets import Dataset
from peft import get_peft_model
from tokenizers.processors import TemplateProcessing
from trl import DPOTrainer
from trl.trainer import dpo_trainer

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    GroupCallback,
    HealthCallback,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    SoftLabelCallback,
    TargetKLCallback,
    attach,
    load_preferences,
)
from curri_plugins.models.chat_tokenizer import ChatTokenizer
from curri_plugins.models.generation.models import Models
from curri_plugins.models.network import Network
from curri_plugins.references.drift import estimate_kl
from tests import rewarded, tiny

SIGMOID = "-F.logsigmoid(self.beta * delta_score)"
OTHER_LOSS = SIGMOID, "-F.logsigmoid(self.beta * delta_score - 1)"


def rewritten(*change, module="UnslothDPOTrainer", original=DPOTrainer):
    """As Unsloth does it: the class's source, edited and renamed, in a module of its own, and a thin class on top.

    The thin class replaces the instance's `train` once the trainer is built.
    """
    name, source = original.__name__, inspect.getsource(original)
    assert not change or change[0] in source
    source = (source.replace(*change) if change else source).replace(f"class {name}", f"class _Unsloth{name}", 1)
    names = vars(sys.modules[original.__module__]) | {"__name__": module}
    exec(compile(source, f"Unsloth{name}.py", "exec"), names)
    copied = names[f"_Unsloth{name}"]

    def build(self, *args, **kwargs):
        copied.__init__(self, *args, **kwargs)
        self.train = types.MethodType(type(self).train, self)

    return type(f"Unsloth{name}", (copied,), {"__module__": module, "__init__": build})


def train(folder, kind, *callbacks, **settings):
    """Returns the logs, and how many sequences the reference was asked about in the second epoch."""
    trainer = attach(tiny.trainer(folder, kind=kind, num_train_epochs=2, **settings), *callbacks)
    asked = []
    trainer.ref_model.register_forward_pre_hook(lambda *_: asked.append(trainer.state.epoch >= 1))
    trainer.train()
    return trainer.state.log_history[:-1], sum(asked)


def assert_same(found, expected):
    assert found == [pytest.approx(log, abs=2e-4) for log in expected]


@pytest.mark.parametrize(
    ("callback", "data"),
    [(list, None), (SoftLabelCallback, None), (GroupCallback, lambda: load_preferences(tiny.rankings(6), "list"))],
)
@pytest.mark.slow
def test_a_faithful_copy_gets_all_that_trls_trainer_does(tmp_path, callback, data):
    expected, found = (
        train(tmp_path, kind, PackingCallback(), *filter(None, [callback()]), data=data and data())
        for kind in (DPOTrainer, rewritten())
    )
    assert_same(found[0], expected[0])
    assert found[1] == expected[1] == 0


@pytest.mark.parametrize("module", ["UnslothDPOTrainer", dpo_trainer.__name__])
@pytest.mark.parametrize("callback", [SoftLabelCallback, GroupCallback])
@pytest.mark.matrix
def test_another_loss_is_never_replaced_whatever_its_module(tmp_path, module, callback):
    with pytest.raises(CurriError, match="computes its own loss"):
        train(tmp_path, rewritten(*OTHER_LOSS, module=module), callback())


def test_in_bf16_a_copy_is_still_told_from_another_loss(tmp_path):
    assert train(tmp_path, rewritten(), PackingCallback(), GroupCallback(), bf16=True)[1] == 0
    with pytest.raises(CurriError, match="computes its own loss"):
        train(tmp_path, rewritten(SIGMOID, f"0.02 {SIGMOID}"), GroupCallback(), bf16=True)


def test_another_loss_is_packed_and_unchanged(tmp_path):
    kind = rewritten(*OTHER_LOSS)
    found, asked = train(tmp_path, kind, PackingCallback())
    assert_same(found, train(tmp_path, kind)[0])
    assert asked == 0


def test_a_patch_that_reads_every_logit_gets_them(tmp_path, monkeypatch):
    stock = DPOTrainer.compute_loss

    @functools.wraps(stock)
    def with_z_loss(self, model, inputs, *args, **kwargs):
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        return stock(self, model, inputs, *args, **kwargs) + logits[inputs["attention_mask"] == 1].square().mean()

    monkeypatch.setattr(DPOTrainer, "compute_loss", with_z_loss)
    assert_same(train(tmp_path, DPOTrainer, PackingCallback())[0], train(tmp_path, DPOTrainer)[0])


def test_a_loss_that_is_set_on_the_trainer_is_never_replaced(tmp_path):
    trainer = tiny.trainer(tmp_path)
    trainer._compute_loss = types.MethodType(rewritten(*OTHER_LOSS)._compute_loss, trainer)
    with pytest.raises(CurriError, match="computes its own loss"):
        attach(trainer, SoftLabelCallback()).train()


def test_replaced_attention_takes_the_stock_path(tmp_path):
    policy = tiny.model()
    for layer in policy.model.layers:  # It mixes no tokens, so packing would even give the same values.
        layer.self_attn.forward = lambda hidden_states, o=layer.self_attn.o_proj, **_: (o(hidden_states), None)
    with pytest.warns(CurriWarning, match="its attention has been replaced"):
        attach(tiny.trainer(tmp_path, policy=policy, max_steps=1), PackingCallback()).train()


def test_a_fused_lora_kernel_gets_the_references_adapter():
    def fused(mlp, states):
        def project(layer, inputs):
            delta = layer.lora_B.default.weight @ layer.lora_A.default.weight * layer.scaling["default"]
            return inputs @ (layer.weight if layer.disable_adapters else layer.weight + delta).T

        return project(mlp.down_proj, mlp.act_fn(project(mlp.gate_proj, states)) * project(mlp.up_proj, states))

    found = []
    for is_fused in (False, True):
        model = get_peft_model(tiny.model(), tiny.lora(init_lora_weights=False))
        for layer in model.get_base_model().model.layers if is_fused else ():
            layer.mlp.forward = types.MethodType(fused, layer.mlp)
        models = Models(Network(model), Network.reference_of(model), ChatTokenizer(tiny.tokenizer()))
        found.append(estimate_kl(models, [(7, 8), (9,)], seed=0, max_new_tokens=4))
    assert found[1] == pytest.approx(found[0], rel=1e-3)


@pytest.mark.parametrize("first_tokens", [1, 2])
def test_a_chat_that_was_rendered_ahead_is_sampled_as_the_trainer_reads_it(tmp_path, first_tokens):
    class Trimming(DPOTrainer):
        def _prepare_dataset(self, *args):
            rows = super()._prepare_dataset(*args)
            return rows.map(lambda row: {"prompt_ids": row["prompt_ids"][2 - first_tokens :]})

    first, end, a, assistant = map(tiny.WORDS.index, ("system", "tool", "a", "assistant"))
    tokenizer = tiny.tokenizer(bos_token="system")
    tokenizer.add_tokens(["tool"], special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("system $A", special_tokens=[("system", first)])
    rows = Dataset.from_dict({"prompt": ["system t0 tool assistant"] * 3, "chosen": [" a tool ", " a tool ", " a "]})
    sampling = OnlineSamplingCallback("on_policy", tiny.likes_a, max_new_tokens=6)
    policy = tiny.dictate(tiny.model(), [a, end, assistant], after=assistant)
    settings = {"data": rows.add_column("rejected", [" b tool "] * 3), "given": {"processing_class": tokenizer}}
    trainer = attach(tiny.trainer(tmp_path, sampling, kind=Trimming, policy=policy, **settings))
    watch = tiny.Watch(trainer)
    trainer.train()
    assert {tuple(row) for _, batch in watch.batches for row in batch} == {
        (*[first] * first_tokens, tiny.FIRST_TAG, end, assistant, a, end)
    }


def with_every_method(folder, name, is_copy, lora=False, **args):
    """A trainer of four steps, with each callback that it takes."""
    original = getattr(trl, f"{name}Trainer", None)
    if name == "KTO" and (original is None or "experimental" in original.__mro__[1].__module__):
        pytest.skip("KTOTrainer is experimental in this release of TRL")
    kind = rewritten(module=f"Unsloth{name}Trainer", original=original) if is_copy else original
    callbacks = [CurriculumCallback("length", grid=(2, 1)), TargetKLCallback(0.01), HealthCallback(2, num_prompts=2)]
    callbacks += [] if name == "SFT" else [ReferenceUpdateCallback("interval", every=1, alpha=0.5)]
    args = {"max_steps": 4, "save_steps": 1, "gradient_checkpointing": False} | args
    peft = tiny.lora() if lora else None
    if name in ("GRPO", "RLOO"):
        return rewarded.build(folder, rewarded.Judge(), *callbacks, kind=name, trainer=kind, beta=0.1, **args)
    if name == "DPO":
        return tiny.trainer(folder, *callbacks, kind=kind, peft=peft, **args)
    rows = tiny.pairs(8).rename_column("chosen", "completion").select_columns(["prompt", "completion"])
    given = {"processing_class": tiny.tokenizer(), "callbacks": callbacks}
    if name == "SFT":
        return kind(tiny.model(), tiny.config(folder, trl.SFTConfig, **args), train_dataset=rows, **given)
    config = tiny.config(folder, trl.KTOConfig, loss_type="apo_zero_unpaired", train_sampling_strategy="random", **args)
    return kind(tiny.model(), tiny.model(), config, train_dataset=rows.add_column("label", [True, False] * 4), **given)


@pytest.mark.parametrize(
    ("name", "lora"), [("DPO", True), ("GRPO", False), ("RLOO", False), ("SFT", False), ("KTO", False)]
)
@pytest.mark.slow
def test_a_copy_trains_as_trls_trainer_does_and_resumes_exactly(tmp_path, name, lora):
    def run(folder, is_copy, resume=None):
        trainer = with_every_method(tmp_path / folder, name, is_copy, lora)
        trainer.train(resume_from_checkpoint=resume)
        return tiny.weights(trainer.model), tiny.logged(trainer, "curri/kl_to_start")

    weights, kls = run("stock", is_copy=False)
    assert kls[-1] > 0
    for resume in (None, str(tmp_path / "copy" / "checkpoint-2")):
        found_weights, found_kls = run("copy", is_copy=True, resume=resume)
        assert tiny.same(found_weights, weights)
        assert found_kls == kls
    assert tiny.plan(tmp_path / "copy")["settings"]["trainer"] == f"{name}Trainer"
    assert not (tmp_path / "copy" / "_earlier").exists()


def test_a_trainer_that_replaces_its_train_method_still_chooses_and_checks_its_checkpoint(tmp_path):
    def build(**args):
        callbacks = CurriculumCallback("length"), ReferenceUpdateCallback("interval", every=1, alpha=0.5)
        return tiny.trainer(tmp_path, *callbacks, kind=kind, max_steps=3, save_steps=1, **args)

    kind = rewritten()
    (unbroken := build()).train()
    os.truncate(tmp_path / "checkpoint-3" / "trainer_state.json", 10)
    with pytest.raises(CurriError, match="checkpoint-3 is cut short"):
        build().train(str(tmp_path / "checkpoint-3"))
    with pytest.raises(CurriError, match="is set in the config, but this trainer would ignore it"):
        build(resume_from_checkpoint="true").train()
    with pytest.raises(CurriError, match="seed was"):
        build(seed=1).train(str(tmp_path / "checkpoint-2"))
    with pytest.warns(CurriWarning, match="Looking for an earlier"):
        (resumed := build()).train(True)  # The failed run has let go of the folder.
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))
    assert len(list(tmp_path.glob("_incomplete-checkpoint-3-*"))) == 1


def test_a_copy_of_a_trainer_that_we_do_not_know_is_refused_even_if_it_extends_one_that_we_do(tmp_path):
    kind = type("_UnslothGKDTrainer", (trl.SFTTrainer,), {"_name": "GKD", "_tag_names": ["trl", "gkd"]})
    given = {"train_dataset": Dataset.from_dict({"text": ["a b"]}), "processing_class": tiny.tokenizer()}
    trainer = kind(tiny.model(), tiny.config(tmp_path, trl.SFTConfig), callbacks=[HealthCallback()], **given)
    with pytest.raises(CurriError, match="does not know how a GKDTrainer makes its batches"):
        trainer.train()
