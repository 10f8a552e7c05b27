import contextlib
import copy
import inspect
import re
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trl import DPOTrainer

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    CurriWarning,
    OnlineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    attach,
    online_dataset,
)
from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.attention.route import routed
from curri_plugins.training import compat
from tests import plain, tiny

LOSS_TYPES = re.findall(r'loss_type == "(\w+)"', inspect.getsource(DPOTrainer._compute_loss))
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "per_device_train_batch_size": 3, "max_steps": 3}


class Tokens:
    """How many go through a model, with and without gradients."""

    def __init__(self, model):
        self.trained = self.other = 0
        model.get_input_embeddings().register_forward_pre_hook(self._see)

    def _see(self, module, args):
        name = "trained" if torch.is_grad_enabled() else "other"
        setattr(self, name, getattr(self, name) + args[0].numel())


def compare(folder, family="llama", callbacks=tuple, packs=True, tolerance=2e-5, changes=None, **args):
    """Train with and without packing. Under SGD, equal weights mean equal gradients."""
    runs = []
    for extra in ([], [PackingCallback()]):
        setup = {"policy": tiny.model(family, **changes or {})} | SGD | copy.deepcopy(args)
        if "peft" not in args:
            setup["ref_model"] = tiny.model(family, seed=1, **changes or {})
        trainer = attach(tiny.trainer(folder, *callbacks(), *extra, **setup))
        tokens = Tokens(trainer.model)
        with warnings.catch_warnings():
            if packs:
                warnings.filterwarnings("error", "PackingCallback")
            trainer.train()
        runs.append((trainer, tokens))
    (stock, stock_tokens), (packed, packed_tokens) = runs
    assert (packed_tokens.trained < 0.8 * stock_tokens.trained) == packs
    torch.testing.assert_close(tiny.weights(packed.model), tiny.weights(stock.model), atol=tolerance, rtol=0)
    for ours, theirs in zip(packed.state.log_history, stock.state.log_history, strict=True):
        theirs = {name: value for name, value in theirs.items() if not name.endswith(("_runtime", "_second", "_time"))}
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=20 * tolerance, abs=5 * tolerance)
    return packed


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bloom"])
@pytest.mark.matrix
def test_families(tmp_path, family, checkpointing):
    # Gemma 4 does not scale its attention down, so its gradients are far larger.
    gentle = {"learning_rate": 0.005} if family == "gemma4_text" else {}
    packed = compare(tmp_path, family, gradient_checkpointing=checkpointing, **gentle)
    assert packed.model.config._attn_implementation in ("sdpa", "eager")
    assert not any(layer._forward_pre_hooks for layer in packed.model.modules() if "Attention" in type(layer).__name__)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
@pytest.mark.matrix
def test_loss_types(tmp_path, loss_type):
    smoothing = 0.1 if loss_type in ("exo_pair", "robust", "udpo", "aot") else 0
    assert compare(tmp_path, loss_type=loss_type, label_smoothing=smoothing, learning_rate=2e-3).loss_types == [
        loss_type
    ]


@pytest.mark.parametrize(
    "args",
    [
        {"peft": tiny.lora()},
        {"peft": tiny.lora(use_dora=True, modules_to_save=["lm_head"]), "gradient_checkpointing": True},
        {"peft": tiny.lora(), "gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
        {"ld_alpha": 0.5, "use_weighting": True, "f_divergence_type": "js_divergence"},
        {"precompute_ref_log_probs": True},
        {"sync_ref_model": True, "ref_model_sync_steps": 2, "max_steps": 10},
        {"max_length": 9, "pad_to_multiple_of": 16},
        {"gradient_accumulation_steps": 2, "max_steps": 6},
        {"eval_strategy": "steps", "eval_steps": 1, "eval_on_start": True, "given": {"eval_dataset": tiny.pairs(5)}},
        {"changes": {"attn_implementation": "eager"}},
        {"data": tiny.pairs(12).to_iterable_dataset()},
    ],
    ids=lambda args: " ".join(args),
)
@pytest.mark.matrix
def test_settings(tmp_path, args):
    assert compare(tmp_path, **args).state.global_step >= 3


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.slow
def test_torch_compile(tmp_path, checkpointing):
    compiled = {"torch_compile": True, "torch_compile_backend": "aot_eager", "gradient_checkpointing": checkpointing}
    stock = tiny.trainer(tmp_path, gradient_checkpointing=checkpointing, **SGD)
    stock.train()
    packed = attach(tiny.trainer(tmp_path, PackingCallback(), **compiled, **SGD))
    with mock.patch.object(Packed, "attend", autospec=True, side_effect=Packed.attend) as attend:
        packed.train()
    assert sum(call.args[3].requires_grad for call in attend.call_args_list) == 3 * 2 * (1 + checkpointing)
    plain.assert_same_training(packed, stock, tolerance=2e-5)


def test_bf16(tmp_path):
    packed = compare(tmp_path, bf16=True, tolerance=1e-2, max_steps=1, loss_type="sft")
    assert packed.accelerator.mixed_precision == "bf16"


def test_compute_metrics_gets_the_stock_logits(tmp_path):
    given = {
        "eval_dataset": tiny.pairs(4),
        "compute_metrics": lambda found: {"sum": float(abs(found.predictions).sum())},
    }
    assert tiny.logged(compare(tmp_path, eval_strategy="steps", eval_steps=3, given=given), "eval_sum")


@pytest.mark.parametrize("peft", [{}, {"peft": tiny.lora()}])
@pytest.mark.slow
def test_with_the_other_callbacks(tmp_path, peft):
    def callbacks():
        online = OnlineSamplingCallback(judge=tiny.likes_a, max_new_tokens=4, resample_every=2)
        return online, CurriculumCallback("length", grid=(2, 2)), ReferenceUpdateCallback("interval", every=5)

    packed = compare(tmp_path, callbacks=callbacks, data=online_dataset(tiny.prompts(9)), max_steps=12, **peft)
    assert tiny.logged(packed, "curri/round")[-1] == tiny.logged(packed, "curri/reference_updates")[-1] == 2


@pytest.mark.parametrize(
    ("family", "args", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("gpt2", {"disable_dropout": False}, "dropout"),
    ],
)
def test_what_cannot_be_packed_takes_the_stock_path(tmp_path, family, args, reason):
    with pytest.warns(CurriWarning, match=reason):
        compare(tmp_path, family, packs=False, **args)


def test_an_unknown_model_is_caught_on_the_first_batch(tmp_path):
    model = tiny.model()
    # A layer that looks at the previous token, though nothing in the configuration says so.
    model.model.layers[0].mlp.register_forward_hook(
        lambda _, args, out: out + torch.nn.functional.pad(out, (0, 0, 1, -1))
    )
    with pytest.warns(CurriWarning, match="other values on the first batch"):
        compare(tmp_path, packs=False, policy=model)


def test_a_subclass_may_read_any_logit(tmp_path):
    class WithPromptLoss(DPOTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return super().compute_loss(model, inputs) + logits[:, 0].square().mean()

    assert isinstance(compare(tmp_path, kind=WithPromptLoss), WithPromptLoss)


def test_each_token_is_computed_once_and_only_labels_reach_the_head(tmp_path, monkeypatch):
    trainer, heads = attach(tiny.trainer(tmp_path, PackingCallback())), []
    tokens = Tokens(trainer.model)
    trainer.model.lm_head.register_forward_hook(lambda _, args, out: heads.append(args[0]))
    with contextlib.suppress(AttributeError):  # The fused head of later TRL releases.
        from trl.trainer import utils

        stock = utils._ChunkedLogProbFunction.apply
        monkeypatch.setattr(utils._ChunkedLogProbFunction, "apply", lambda *a: heads.append(a[0]) or stock(*a))
    trainer.train()
    answers = sum(len(row["chosen_ids"] + row["rejected_ids"]) for row in trainer.train_dataset)
    assert tokens.trained == answers + sum(map(len, trainer.train_dataset["prompt_ids"]))
    assert sum(len(hidden) for hidden in heads if hidden.requires_grad) == answers


def test_the_reference_is_asked_again_only_after_it_has_moved(tmp_path):
    def move_it_ourselves(step):
        if step == 20:
            trainer.ref_model.lm_head.weight.data.mul_(0.9)

    callbacks = PackingCallback(), ReferenceUpdateCallback("interval", every=12), tiny.After(move_it_ourselves)
    trainer, asked = attach(tiny.trainer(tmp_path, *callbacks, per_device_train_batch_size=3, max_steps=23)), set()
    trainer.ref_model.register_forward_hook(lambda *_: asked.add(trainer.state.global_step + 1))
    trainer.train()
    assert asked == {1, 2, 3, 4, 13, 14, 15, 16, 21, 22, 23}


@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=9), min_size=1, max_size=5))
def test_any_sequences_pack_exactly(sequences):
    packed = Packed(sequences, WINDOWED.device)
    with torch.no_grad(), routed(WINDOWED, packed):
        logits = WINDOWED(**packed.model_inputs(), use_cache=False).logits[0]
    assert len(logits) == len({tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)})
    for ids, indices in zip(sequences, packed.indices, strict=True):
        torch.testing.assert_close(
            logits[indices[: len(ids)]].cpu(), tiny.plain_logits(WINDOWED, ids), atol=1e-5, rtol=0
        )


WINDOWED = tiny.model("gemma3_text").eval()


def test_ligers_loss_is_refused_and_its_layer_kernels_are_not(tmp_path):
    args = tiny.config(tmp_path, use_liger_kernel=True)
    with contextlib.nullcontext() if compat.has_fused_head() else pytest.raises(CurriError, match="upgrade TRL"):
        PackingCallback().check_trainer(SimpleNamespace(args=args))
    assert compat.uses_liger_loss(args) == hasattr(DPOTrainer, "_compute_loss_liger")
