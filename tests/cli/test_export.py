import functools
import resource
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from curri_plugins import HealthCallback
from curri_plugins.evaluation import exporting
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
@pytest.mark.matrix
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
    assert yaml.safe_load(metadata)["tags"][0] == "dpo"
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
    assert "--dtype float32 to keep" in warned[-1]
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16


def test_nothing_is_overwritten_or_left_half_written(curri, monkeypatch):
    assert "already exists" in curri("export", "model", "model", status=2)
    assert "No model is saved" in curri("export", "nowhere", "merged", status=2)
    before = set(Path().iterdir())
    monkeypatch.setattr(exporting, "write_card", lambda *_: Path("no/such/folder").touch())
    curri("export", "model", "merged", status=2)
    assert set(Path().iterdir()) == before


def train_adapter(policy, **options):
    trainer = tiny.trainer("out", HealthCallback(), policy=policy, peft=tiny.lora(**options))
    trainer.train()
    trainer.save_model()
    return tiny.plain_logits(trainer.model, IDS)


@pytest.mark.parametrize("init", ["pissa_niter_4", "pissa", "olora"])
@pytest.mark.matrix
def test_an_adapter_that_changed_its_base_weights_is_exported_as_it_was_trained(curri, init):
    expected = train_adapter(AutoModelForCausalLM.from_pretrained("model"), init_lora_weights=init)
    for source in ("out", "out/checkpoint-6"):
        target = f"merged-{len(source)}"
        assert curri("export", source, target)["kl_to_trained"] < 1e-6
        found = tiny.plain_logits(AutoModelForCausalLM.from_pretrained(target), IDS)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("init", ["pissa_niter_4", "olora"])
@pytest.mark.matrix
def test_such_an_adapter_is_trained_further_from_where_it_was(curri, init):
    expected = train_adapter(AutoModelForCausalLM.from_pretrained("model"), init_lora_weights=init)
    curri(*TRAIN, "--model_name_or_path", "out", "--output_dir", "further", "--learning_rate", 1e-12)
    curri("export", "further", "merged")
    found = tiny.plain_logits(AutoModelForCausalLM.from_pretrained("merged"), IDS)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert curri("evaluate", "further", "ranked.csv", "--max_new_tokens", 2)["kl"]["per_token"] < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.matrix
def test_the_export_is_checked_against_what_the_run_recorded(curri, dtype):
    tiny.model(initializer_range=1.0).save_pretrained("model")  # Its large logits round badly.
    curri(*TRAIN, *SMALL, *LORA, "--dtype", dtype)
    curri("export", "out", "sound")
    tiny.model(seed=1).save_pretrained("model")
    assert "from the outputs that the run recorded" in curri("export", "out", "merged", status=2)
    assert "have since been replaced" in curri("evaluate", "out", "ranked.csv", "--baseline", "sound", status=2)


def test_a_base_whose_spare_rows_were_removed(curri):
    tiny.model(vocab_size=len(tiny.WORDS) + 9).save_pretrained("model")
    (policy := AutoModelForCausalLM.from_pretrained("model")).resize_token_embeddings(len(tiny.WORDS))
    expected = train_adapter(policy)
    curri("export", "out", "merged")
    torch.testing.assert_close(
        tiny.plain_logits(AutoModelForCausalLM.from_pretrained("merged"), IDS), expected, atol=1e-4, rtol=0
    )
    assert curri("evaluate", "out", "ranked.csv", "--max_new_tokens", 2)["kl"]["per_token"] > 0


@pytest.mark.parametrize(("learning_rate", "dtype"), [(1e-5, "float32"), (0.03, "bfloat16")])
@pytest.mark.matrix
def test_by_default_the_precision_keeps_the_update(curri, learning_rate, dtype):
    tiny.model().bfloat16().save_pretrained("model")
    curri(*TRAIN, *SMALL, *LORA, "--dtype", "bfloat16", "--learning_rate", learning_rate)
    assert curri("export", "out", "merged")["dtype"] == dtype
    load = functools.partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    models = load("merged"), PeftModel.from_pretrained(load("model"), "out"), load("model")
    found, trained, start = (tiny.plain_logits(model, IDS) for model in models)
    assert (found - trained).norm() < 0.1 * (trained - start).norm()


def test_a_link_to_an_empty_folder_is_filled(curri):
    Path("disk").mkdir()
    Path("merged").symlink_to("disk")
    curri("export", "model", "merged")
    assert Path("merged").is_symlink()
    assert tiny.same(tiny.weights(AutoModelForCausalLM.from_pretrained("disk")), tiny.weights(tiny.model()))


@pytest.mark.parametrize(
    ("command", "most_bytes"),
    [
        (("export", "model", "merged"), 20_000),
        ((*TRAIN, *SMALL), 40_000),
        ((*TRAIN, *SMALL, "--reference_policy", "fixed"), 120_000),
    ],
    ids=["export", "weights", "optimizer"],
)
@pytest.mark.matrix
def test_a_failed_write_is_one_line(curri, command, most_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        message = curri(*command, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith("curri: error: A file could not be written")
