"""A row's values depend on its own positions alone, and a route that loses them is caught."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from curri_plugins import CurriWarning, PackingCallback, attach, score_prompts, testing
from curri_plugins.models.attention.packed import Packed
from curri_plugins.models.generation.decoders import open_decoder
from curri_plugins.models.network import Network
from tests import tiny

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 8, "factor": 16.0}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def test_under_longrope_a_row_does_not_depend_on_its_batch():
    model, tokenizer = tiny.model(rope_parameters=LONG_ROPE), tiny.tokenizer()
    prompts, found = ["a b", "a b c d e f", "a b c d e f g h a b c"], {}

    def scorer(rows, context):
        found["sampled"] = context.generate(rows, max_new_tokens=5)
        found["given"] = context.log_probs(rows, [" c "] * len(rows))
        return [0.0] * len(rows)

    score_prompts(tiny.pairs(3, prompt=prompts), model, scorer, tokenizer=tokenizer)
    for prompt, (sample,), given in zip(prompts, found["sampled"], found["given"], strict=True):
        ids, tokens = tokenizer(prompt).input_ids, sample.token_ids
        plain = [tiny.plain_logits(model, ids + tokens[:n])[-1].log_softmax(-1)[t].item() for n, t in enumerate(tokens)]
        assert sample.log_probs == pytest.approx(plain, abs=1e-4)
        assert given == pytest.approx(
            tiny.plain_log_probs(model, ids, tokenizer("c </s>").input_ids).tolist(), abs=1e-4
        )
    judge = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1, rope_parameters=LONG_ROPE)
    spec = {"name": "reward_model", "model": judge, "tokenizer": tiny.tokenizer(chat_template=None)}
    testing.check_judge(spec, prompts, [" a"] * 3)


def test_under_longrope_packing_gives_the_stock_losses(tmp_path):
    def losses(*callbacks):
        trainer = tiny.trainer(tmp_path, *callbacks, policy=tiny.model(rope_parameters=LONG_ROPE), num_train_epochs=2)
        attach(trainer).train()
        return tiny.logged(trainer)

    assert losses(PackingCallback()) == pytest.approx(losses(), abs=1e-4)


@pytest.fixture
def wrong_positions(monkeypatch):
    stock = Packed.model_inputs
    monkeypatch.setattr(
        Packed,
        "model_inputs",
        lambda self: stock(self) | {"position_ids": self.input_ids.new_ones(1, self.input_ids.shape[1]).cumsum(1) - 1},
    )


@pytest.mark.usefixtures("wrong_positions")
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2"])
def test_wrong_positions_are_caught_in_bf16(tmp_path, family):
    model = tiny.model(family, initializer_range=0.02).bfloat16()
    with torch.no_grad():
        assert not open_decoder(Network(model.eval())).refills
    with pytest.warns(CurriWarning, match="does not pack"):
        attach(tiny.trainer(tmp_path, PackingCallback(), policy=model, bf16=True, max_steps=1)).train()


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family not in tiny.CANNOT_BE_ROUTED])
def test_right_positions_pass_in_bf16(tmp_path, family, recwarn):
    model = tiny.model(family).bfloat16()
    with torch.no_grad():
        assert open_decoder(Network(model.eval())).refills
    attach(tiny.trainer(tmp_path, PackingCallback(), policy=model, bf16=True, max_steps=1)).train()
    assert not [warning for warning in recwarn if "does not pack" in str(warning.message)]
