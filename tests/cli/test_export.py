from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from curri_plugins import exporting
from tests import tiny

TRAIN = ("train", "--model_name_or_path", "model", "--dataset_name", "ranked.csv", "--output_dir", "out")
SMALL = ("--max_steps", 4, "--learning_rate", 3e-3, "--prompt_scorer", "length", "--reference_policy", "per_stage")
LORA = ("--use_peft", "--lora_target_modules", "q_proj", "v_proj")
IDS = [9, 12, 20, 8, 7]


@pytest.mark.parametrize(
    ("flags", "is_tied"),
    [
        ((), False),
        (LORA, False),
        (LORA, True),
        ((*LORA, "embed_tokens"), True),
        ((*LORA, "--lora_modules_to_save", "lm_head"), True),
    ],
    ids=["full", "lora", "tied", "tied, lora on the embeddings", "tied, head saved"],
)
def test_the_export_computes_what_was_trained(curri, flags, is_tied, recwarn):
    tiny.model(tie_word_embeddings=is_tied).save_pretrained("model")
    curri(*TRAIN, *SMALL, *flags)
    recwarn.clear()
    curri("export", "out", "merged")
    assert not [each for each in recwarn if "no longer tied" in str(each.message)]
    load = AutoModelForCausalLM.from_pretrained
    trained = PeftModel.from_pretrained(load("model"), "out") if flags else load("out")
    found, expected, start = (tiny.plain_logits(model, IDS) for model in (load("merged"), trained, load("model")))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (found - start).abs().max() > 0.01
    assert load("merged").config.tie_word_embeddings == (is_tied and flags == LORA)
    assert not list(Path("merged").glob("adapter*"))
    assert AutoTokenizer.from_pretrained("merged").chat_template == tiny.TEMPLATE


def test_the_card_has_the_methods_the_data_and_that_checkpoints_own_figures(curri):
    Path("ranked.csv").rename(name := "<b>|[x](y).csv")
    curri(*TRAIN, *SMALL, *LORA, "--dataset_name", name, "--test_size", 0.3, "--save_steps", 2)
    accuracy = curri("evaluate", "out", "--max_new_tokens", 2)["preference_accuracy"]["rate"]
    curri("export", "out", "merged")
    _, metadata, card = Path("merged/README.md").read_text().split("---\n", 2)
    assert "base_model" not in yaml.safe_load(metadata)  # A local folder is none.
    for text in (
        "| learning rate | 3e-3 |",
        "per_stage",
        "sum_pd",
        r"\<b\>\|\[x\](y).csv",
        f"accuracy | {accuracy:.1%}",
    ):
        assert text in card
    curri("export", "out/checkpoint-2", "early")
    assert "None were measured" in Path("early/README.md").read_text()


def test_rounding_that_loses_the_adapter_is_reported(curri, monkeypatch):
    curri(*TRAIN, *SMALL, *LORA, "--learning_rate", 1e-6)
    monkeypatch.setattr(exporting, "warn", (warned := []).append)
    curri("export", "out", "merged", "--dtype", "bfloat16")
    assert "--dtype float32 keeps" in warned[-1]
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16


def test_nothing_is_overwritten_or_left_half_written(curri, monkeypatch):
    assert "is there already" in curri("export", "model", "model", status=2)
    assert "No model is saved" in curri("export", "nowhere", "merged", status=2)
    before = set(Path().iterdir())
    monkeypatch.setattr(exporting, "write_card", lambda *_: Path("no/such/folder").touch())
    curri("export", "model", "merged", status=2)
    assert set(Path().iterdir()) == before
