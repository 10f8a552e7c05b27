from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from curri_plugins import CurriError, evaluate
from tests import tiny

TRAIN = ("train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv", "--output_dir", "out")
TRAIN += ("--max_steps", 4, "--learning_rate", 3e-3, "--test_size", 0.3)
LORA = ("--use_peft", "--lora_target_modules", "q_proj", "v_proj")
IDS = [9, 12, 20, 8, 7]
load = AutoModelForCausalLM.from_pretrained


def first_token(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@pytest.mark.parametrize(
    "flags", [(), LORA, (*LORA, "--use_dora", "--lora_modules_to_save", "lm_head")], ids=["full", "lora", "dora"]
)
@pytest.mark.matrix
def test_the_export_lies_on_the_line_and_is_what_was_evaluated(curri, flags):
    tiny.model(tie_word_embeddings=True).save_pretrained("model")
    curri(*TRAIN, *flags)
    options = "--max_new_tokens", 3, "--temperature", 1, "--judge", f"{__name__}:first_token"
    found = curri("evaluate", "out", *options, "--strengths", 0.25, 1, 1.5)
    assert [each["strength"] for each in found["strengths"]] == [0.25, 1, 1.5]
    assert found["strengths"][1]["kl"] == found["kl"] == curri("evaluate", "out", *options)["kl"]

    curri("export", "out", "whole")
    curri("export", "out", "part", "--strength", 0.25)
    start, whole, part = (load(name).state_dict() for name in ("model", "whole", "part"))
    torch.testing.assert_close(part, {name: 0.75 * start[name] + 0.25 * whole[name] for name in start})
    alone = curri("evaluate", "part", found["data"], "--baseline", "model", "--grid", 1, 1, *options)
    assert 0 < alone["kl"]["per_token"] < found["kl"]["per_token"] / 4
    for key, figure in (("kl", "per_token"), ("reward", "model"), ("preference_accuracy", "rate")):
        assert found["strengths"][0][key][figure] == pytest.approx(alone[key][figure], rel=1e-2)
    card = Path("part/README.md").read_text()
    assert "interpolated 0.25 of the way" in card
    if flags == LORA:
        scaled = PeftModel.from_pretrained(load("model"), "out")
        for module in scaled.modules():
            getattr(module, "scale_layer", float)(0.25)
        torch.testing.assert_close(
            *(tiny.plain_logits(each, IDS) for each in (load("part"), scaled)), atol=1e-4, rtol=0
        )


def test_a_run_that_began_from_an_adapter_goes_back_to_that(curri):
    curri(*TRAIN, *LORA, "--output_dir", "first")
    curri(*TRAIN, "--model_name_or_path", "first")
    found = curri("evaluate", "out", "--max_new_tokens", 2, "--strengths", 0.01)
    assert found["strengths"][0]["kl"]["per_token"] < found["kl"]["per_token"] / 100
    for name, source, strength in (("start", "first", 1), ("whole", "out", 1), ("part", "out", 0.5)):
        curri("export", source, name, "--strength", strength)
    start, whole, part = (load(name).state_dict() for name in ("start", "whole", "part"))
    torch.testing.assert_close(part, {name: (start[name] + whole[name]) / 2 for name in start})


def test_runs_that_are_compared_share_the_chart(curri):
    for name in ("one", "two"):
        curri(*TRAIN, "--output_dir", name)
        curri("evaluate", name, "--max_new_tokens", 2, "--strengths", 0.5)
    curri("report", "one", "two", "--output", "both.html")
    page = Path("both.html").read_text()
    assert page.count('alt="At each strength"') == 3
    assert page.count("at strength 0.5") == 2
    assert "the baseline must be" in curri("evaluate", "one", "--baseline", "two", "--strengths", 0.5, status=2)


@pytest.mark.parametrize("value", [0, -1, "nan"])
def test_a_strength_is_above_0(curri, value):
    assert "strength" in curri("evaluate", "model", "ranked.csv", "--baseline", "model", "--strengths", value, status=2)
    assert "strength=" in curri("export", "model", "part", "--strength", value, status=2)


def test_it_is_refused_with_no_start_or_on_an_instance(curri):
    assert "does not say which model" in curri("export", "model", "part", "--strength", 0.5, status=2)
    with pytest.raises(CurriError, match="would change the weights"):
        evaluate(tiny.model(), "model", "ranked.csv", strengths=[0.5])
