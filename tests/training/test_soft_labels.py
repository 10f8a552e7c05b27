"""Our loss in the place of TRL's: with each of its settings, and under a subclass."""

import inspect
import textwrap

import pytest
import torch
from trl import DPOTrainer
from trl.trainer import dpo_trainer

from curri_plugins import CurriError, CurriWarning, GroupCallback, PackingCallback, SoftLabelCallback
from tests import tiny
from tests.plain import assert_same_training, train_one_step

PAIRS = tiny.pairs(4)
SETTINGS = [
    {},
    {"ld_alpha": 0.3},
    {"use_weighting": True, "loss_type": ["sigmoid", "sft"], "loss_weights": [90.0, 9.0]},
    {"f_divergence_type": "js_divergence"},
    {"f_divergence_type": "forward_kl", "learning_rate": 0.001},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.8},
    {"precompute_ref_log_probs": True},
    {"max_length": 9, "gradient_checkpointing": True},
]


def soft(folder, p, *callbacks, **args):
    return train_one_step(folder, PAIRS.add_column("p", [p] * 4), SoftLabelCallback("p"), *callbacks, **args)


def step(trainer):
    return torch.cat(
        [(a - b).flatten() for a, b in zip(trainer.model.parameters(), tiny.model().parameters(), strict=True)]
    )


@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("args", SETTINGS, ids=lambda args: " ".join(map(str, args.values())))
@pytest.mark.matrix
def test_a_certain_label_gives_trls_gradients_and_metrics(tmp_path, args, packs):
    if tiny.IS_TRL_1_0 and "use_weighting" in args:
        pytest.skip("its own loss fails to weigh an SFT term")
    assert_same_training(
        soft(tmp_path, 1.0, *[PackingCallback()] * packs, **args), train_one_step(tmp_path, PAIRS, **args)
    )


def test_the_routers_loss_is_kept(tmp_path):
    def models():
        return {"policy": tiny.model("mixtral"), "ref_model": tiny.model("mixtral", seed=1)}

    assert_same_training(soft(tmp_path, 1.0, **models()), train_one_step(tmp_path, PAIRS, **models()))


@pytest.mark.parametrize("args", [{}, {"ld_alpha": 0.3, "f_divergence_type": "js_divergence"}])
@pytest.mark.matrix
def test_a_soft_label_mixes_trls_steps_in_both_orders(tmp_path, args):
    swapped = PAIRS.rename_columns({"chosen": "rejected", "rejected": "chosen"})
    forwards, backwards = (step(train_one_step(tmp_path, data, **args)) for data in (PAIRS, swapped))
    torch.testing.assert_close(
        step(soft(tmp_path, 0.3, **args)), 0.3 * forwards + 0.7 * backwards, atol=2e-6, rtol=1e-3
    )


class Outer(DPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return 2 * super().compute_loss(model, {name: inputs[name] for name in inputs})


class WithOutputs(DPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        assert outputs.logits.shape[:2] == inputs["input_ids"].shape
        assert len(self._metrics["train"]["rewards/margins"]) == 1
        return 2 * loss


class Inner(DPOTrainer):
    def _compute_loss(self, model, inputs, return_outputs):
        return 2 * super()._compute_loss(model, inputs, return_outputs)


def pasted(old, new):
    """A subclass with a changed copy of TRL's loss."""
    names, source = dict(vars(dpo_trainer)), textwrap.dedent(inspect.getsource(DPOTrainer._compute_loss))
    assert old in source
    exec(source.replace(old, new), names := names | {"__name__": __name__})
    return type("Pasted", (DPOTrainer,), {"_compute_loss": names["_compute_loss"]})


class OwnLoss(DPOTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(input_ids=inputs["input_ids"]).logits.mean()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize(
    "kind", [Outer, WithOutputs, Inner, pasted("return_outputs else loss", "return_outputs else 2 * loss")]
)
@pytest.mark.matrix
def test_a_subclass_that_doubles_the_loss_doubles_the_soft_one(tmp_path, kind, packs):
    trainer = soft(tmp_path, 0.3, *[PackingCallback()] * packs, kind=kind)
    torch.testing.assert_close(step(trainer), 2 * step(soft(tmp_path, 0.3)), atol=2e-6, rtol=1e-3)
    assert trainer.loss_weights == [1]


@pytest.mark.parametrize(
    "kind",
    [
        OwnLoss,
        pasted("chosen_scores - rejected_scores", "chosen_scores - rejected_scores - 5"),
        pasted("return_outputs else loss", "return_outputs else (1 + loss) ** 2"),
    ],
)
def test_a_subclass_with_another_loss_is_refused(tmp_path, kind):
    with pytest.raises(CurriError, match="labels='sampled'"):
        soft(tmp_path, 0.3, kind=kind)


def test_groups_go_through_a_subclass_or_are_refused(tmp_path):
    with pytest.warns(CurriWarning, match="its own compute_loss"):
        doubled = train_one_step(tmp_path, PAIRS, GroupCallback(max_tokens=20), kind=Outer)
    torch.testing.assert_close(
        step(doubled), 2 * step(train_one_step(tmp_path, PAIRS, GroupCallback())), atol=2e-6, rtol=1e-3
    )
    for kind in (Inner, OwnLoss):
        with pytest.raises(CurriError, match="its own loss"):
            train_one_step(tmp_path, PAIRS, GroupCallback(), kind=kind)
