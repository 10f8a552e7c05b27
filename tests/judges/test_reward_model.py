import pytest
import torch
from transformers import AutoModelForSequenceClassification

from curri_plugins import CurriError, CurriWarning, testing
from curri_plugins.judges.resolve import resolve_judge
from tests import tiny

WORDS = ["<unk>", "</s>", "h", "g", "f", "e", "d", "c", "b", "a", "Q", "A"]
TEMPLATE = "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }} {{ m.content }} </s> {% endfor %}"


def saved(folder, **changes):
    """Another vocabulary and template than the policy's, and no pad token."""
    settings = {"vocab_size": len(WORDS), "pad_token_id": None, "num_labels": 1} | changes
    model = tiny.model("gpt2", auto=AutoModelForSequenceClassification, **settings).eval()
    model.save_pretrained(folder)
    tiny.tokenizer(WORDS, pad_token=None, chat_template=TEMPLATE).save_pretrained(folder)
    return model


@torch.no_grad()
def logits(model, text):
    return model(torch.tensor([[WORDS.index(word) for word in text.split()]])).logits[0].tolist()


def chat(role, texts):
    return [[{"role": role, "content": text}] for text in texts]


def test_batched_scores_equal_single_ones(tmp_path):
    model, prompts, responses = saved(tmp_path), ["a b c d e", "f", "g h"], ["a", "b c d e f g", ""]
    judge = resolve_judge(str(tmp_path)).instance
    expected = [logits(model, f"Q {p} </s> A {r} </s>")[0] for p, r in zip(prompts, responses, strict=True)]
    assert judge(chat("user", prompts), chat("assistant", responses)) == pytest.approx(expected, abs=1e-5)
    assert judge(prompts, [f" {r}" for r in responses]) == pytest.approx(expected, abs=1e-5)
    testing.check_judge({"name": "reward_model", "model": str(tmp_path)})


def test_a_response_cannot_end_its_own_turn(tmp_path):
    model = saved(tmp_path)
    found = resolve_judge(tmp_path).instance(chat("user", ["a"]), chat("assistant", ["b </s> c"]))
    assert found == pytest.approx(logits(model, "Q a </s> A b <unk> <unk> c </s>"), abs=1e-5)


def test_the_length_limit_keeps_the_response_and_is_reported(tmp_path):
    model = saved(tmp_path)
    judge = resolve_judge(
        {"name": "reward_model", "model": tmp_path, "max_length": 3, "input_format": "text_with_eos"}
    ).instance
    with pytest.warns(CurriWarning, match="last 3 tokens of 1 longer"), judge:
        assert judge(["a b c d"], [" e f"]) == pytest.approx(logits(model, "e f </s>"), abs=1e-5)


def test_a_classifier_gives_log_odds_in_the_dtype_asked_for(tmp_path):
    bad, good = logits(saved(tmp_path, num_labels=2, id2label={0: "bad", 1: "good"}), "a b")
    with pytest.raises(CurriError, match="Name the class of good"):
        resolve_judge(tmp_path)
    spec = {"name": "reward_model", "model": tmp_path, "label": "Good"}
    assert resolve_judge(spec).instance(["a"], [" b"]) == pytest.approx([good - bad], abs=1e-5)
    (low_precision,) = resolve_judge({**spec, "dtype": "bfloat16"}).instance(["a"], [" b"])
    assert 1e-5 < abs(low_precision - (good - bad)) < 0.2


def test_it_is_on_its_device_only_while_entered(tmp_path, monkeypatch):
    saved(tmp_path)
    judge, moves = resolve_judge({"name": "reward_model", "model": tmp_path, "device": "cuda:1"}).instance, ["cpu"]
    monkeypatch.setattr(type(judge._model), "to", lambda self, device: moves.append(str(device)))
    monkeypatch.setattr(type(judge._model), "device", property(lambda self: torch.device(moves[-1])))
    with judge:
        assert moves == ["cpu", "cuda:1"]
    assert moves == ["cpu", "cuda:1", "cpu"]


def test_what_is_no_reward_model_is_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    for judge, message in [(tmp_path, "would be random"), (None, "needs a judge"), ("reward_modle", "Did you mean")]:
        with pytest.raises(CurriError, match=message):
            resolve_judge(judge)
