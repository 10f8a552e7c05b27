"""Real Axolotl, on the example config with a tiny model whose tokenizer adds a first token, as Llama's does."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import set_seed

from curri_plugins import (
    CurriError,
    CurriWarning,
    PackingCallback,
    ReferenceUpdateCallback,
    load_preferences,
)
from curri_plugins.models.generation.engine import Engine
from tests import tiny

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
pytest.importorskip("axolotl")

from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_preference_datasets
from axolotl.integrations.base import BasePlugin, PluginManager
from axolotl.train import setup_model_and_trainer

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = yaml.safe_load((ROOT / "integration_examples" / "axolotl.yml").read_text())
WORDS = [{"tool": "<s>", "h": "<end>"}.get(word, word) for word in tiny.WORDS]
BOS, END = WORDS.index("<s>"), WORDS.index("<end>")
TEMPLATE = "<s>" + tiny.TEMPLATE.replace("</s>", "<end>")
OFF = {"no_groups": True, "no_health": True}
SPREAD = {"name": "perplexity_spread", "samples": 2, "max_new_tokens": 4}
judged = []


def judge(prompts, completions):
    judged.extend(zip(prompts, completions, strict=True))
    return tiny.likes_a(prompts, completions)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Axolotl sets variables.
    tokenizer = tiny.tokenizer(WORDS, bos_token="<s>", chat_template=TEMPLATE, extra_special_tokens=["<end>"])
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save_pretrained("model")
    tiny.model(bos_token_id=BOS).save_pretrained("model")
    write(tiny.pairs(12).rename_columns({"score_chosen": "chosen_rating", "score_rejected": "rejected_rating"}))


def write(rows):
    stripped = ({name: v.strip() if isinstance(v, str) else v for name, v in row.items()} for row in rows)
    Path("pairs.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in stripped))


def configure(curri, **changes):
    """With `curri=None`, plain Axolotl."""
    small = {"base_model": "model", "sequence_len": 64, "learning_rate": 0.01, "val_set_size": 0, "lora_r": 4}
    small |= {"output_dir": "out", "dataset_num_proc": 1, "dataloader_num_workers": 0, "bf16": False, "seed": 1}
    config = EXAMPLE | small | {"curri": curri} | changes
    config = {name: value for name, value in config.items() if curri is not None or name not in ("curri", "plugins")}
    Path("config.yml").write_text(yaml.safe_dump(config))
    return "config.yml"


def build(curri, **changes):
    PluginManager.get_instance().plugins.clear()
    cfg = load_cfg(configure(curri, **changes))
    set_seed(cfg.seed)
    return setup_model_and_trainer(cfg, load_preference_datasets(cfg=cfg))[0]


@pytest.mark.parametrize(
    ("curri", "changes", "message"),
    [
        ({"smothing": 0}, {}, "Did you mean 'smoothing'"),
        ({"ordering": "sum_dp"}, {}, "sum_pd"),
        ({"no_health": "yes please"}, {}, "true or false"),
        ({"max_kl": -1}, {}, "max_kl"),
        ({"sampler": "on_policy"}, {}, "sampler has no effect without judge"),
        ({"no_curriculum": True, "grid": [2, 2]}, {}, "grid has no effect"),
        ({"test_size": 0.1}, {}, "val_set_size"),
        ({"filters": ["duplicate"]}, {}, "curri audit"),
        ({"columns": {"prompt": "question"}}, {}, "only score_chosen and score_rejected"),
        ({}, {"rl": "orpo"}, "needs rl: dpo"),
    ],
)
def test_axolotls_own_check_refuses_a_bad_block(curri, changes, message):
    with pytest.raises(ValueError, match=message):
        load_cfg(configure(curri, **changes))


def test_axolotl_stops_if_the_plugin_cannot_be_imported():
    with pytest.raises(ModuleNotFoundError):
        load_cfg(configure(OFF, plugins=["absent_package.integrations.axolotl.CurriPlugin"]))


@pytest.mark.parametrize("adapter", ["lora", None])
def test_packing_alone_has_plain_axolotls_losses_from_fewer_tokens(adapter):
    found = []
    for curri in (None, OFF):
        trainer, tokens = build(curri, adapter=adapter, num_epochs=2, saves_per_epoch=None, save_strategy="no"), []
        embeddings = trainer.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, args, seen=tokens: seen.append(args[0].numel()))
        trainer.train()
        found.append((tiny.logged(trainer), sum(tokens)))
    assert found[1][0] == pytest.approx(found[0][0], abs=1e-4)
    assert len(set(found[0][0])) > 3
    assert found[1][1] < 0.8 * found[0][1]


class Listing(BasePlugin):
    def add_callbacks_pre_trainer(self, cfg, model):
        return [PackingCallback(), ReferenceUpdateCallback("interval", every=2)]


def test_another_plugins_list_of_our_callbacks_gives_the_losses_of_ours():
    sys.modules["axolotl_listing"] = sys.modules[__name__]
    listed = build(OFF, adapter=None, num_epochs=2, plugins=["axolotl_listing.Listing"])
    listed.train()
    ours = build(OFF | {"reference_policy": {"name": "interval", "every": 2}}, adapter=None, num_epochs=2)
    ours.train()
    assert tiny.logged(listed) == tiny.logged(ours)
    assert tiny.logged(listed, "curri/reference_updates")[-1] > 0


def test_scores_survive_and_order_the_rows():
    trainer = build({"prompt_scorer": "length", "grid": [1, 3], "smoothing": 0, "max_kl": "1e-1"})
    watch = tiny.Watch(trainer)
    trainer.train()
    assert [row % 3 for row in watch.rows] == [2] * 4 + [1] * 4 + [0] * 4
    assert tiny.logged(trainer, "curri/kl_to_start")[-1] > 0


def test_scores_under_any_name():
    write(tiny.pairs(4).rename_columns({"score_chosen": "good", "score_rejected": "bad"}))
    rows = build(OFF | {"columns": {"score_chosen": "good", "score_rejected": "bad"}}).train_dataset
    assert (list(rows["score_chosen"]), list(rows["score_rejected"])) == (list(rows["good"]), list(rows["bad"]))
    with pytest.raises(CurriError, match="names 'best'"):
        build(OFF | {"columns": {"score_chosen": "best", "score_rejected": "bad"}})


def test_sampling_has_the_trainers_tokens_and_stops_at_the_end_of_a_turn(monkeypatch):
    sampled, stock = [], Engine.sample
    monkeypatch.setattr(Engine, "sample", lambda *args, **kw: sampled.extend(found := stock(*args, **kw)) or found)
    trainer = build({"prompt_scorer": SPREAD, "no_health": True}, max_steps=1, adapter=None)
    a, assistant = (WORDS.index(word) for word in ("a", "assistant"))
    tiny.dictate(trainer.model, [a, END, assistant], after=assistant)
    trainer.train()
    assert {each.request.prompt for each in sampled} == set(map(tuple, trainer.train_dataset["prompt_ids"]))
    assert {tuple(each.token_ids) for each in sampled} == {(a, END)}


def test_by_default_groups_pool_the_pairs_of_a_prompt():
    write(load_preferences(tiny.rankings(6), "adjacent"))
    trainer = build({}, gradient_accumulation_steps=1, warmup_ratio=0.34)
    watch = tiny.Watch(trainer, paired=False)
    trainer.train()
    assert sorted(watch.rows) == [number for number in range(6) for _ in range(3 + number % 3)]
    assert tiny.logged(trainer, "learning_rate")[:2] == [0, 0.01]


def test_online_the_judge_gets_messages():
    system, earlier = {"role": "system", "content": "c"}, [("user", "d"), ("assistant", "e")]
    prompts = [
        [
            *[system] * (n % 2),
            *({"role": r, "content": c} for r, c in earlier * (n // 2)),
            {"role": "user", "content": p},
        ]
        for n, p in enumerate(tiny.prompts(4))
    ]
    write({"prompt": prompt, "chosen": "a", "rejected": "b", "tools": [{"name": "f"}]} for prompt in prompts)
    judged.clear()
    sys.modules["axolotl_judge"] = sys.modules[__name__]
    trainer = build({"judge": "axolotl_judge:judge", "max_new_tokens": 4, "prompt_scorer": "length"}, num_epochs=2)
    watch = tiny.Watch(trainer)
    trainer.train()
    assert {json.dumps(prompt) for prompt, _ in judged} == set(map(json.dumps, prompts))
    assert {completion[0]["role"] for _, completion in judged} == {"assistant"}
    stored = list(trainer.train_dataset["prompt_ids"])
    assert all(any(row[: len(ids)] == ids for ids in stored) for _, rows in watch.batches for row in rows)


def test_a_judge_is_refused_text_in_another_template():
    write({"prompt": f"{prompt} <end> b", "chosen": " a", "rejected": " b"} for prompt in tiny.prompts(4))
    datasets = [{"path": "pairs.jsonl", "ds_type": "json", "split": "train", "type": "passthrough.default"}]
    with pytest.raises(CurriError, match=r"chat_template\.default"):
        build({"judge": "tests.tiny:likes_a"}, datasets=datasets)


def test_a_judge_gets_plain_text_with_a_warning():
    write({"prompt": f"{tag} a", "chosen": "b", "rejected": "c"} for tag in tiny.TAGS[:4])
    datasets = [{"path": "pairs.jsonl", "ds_type": "json", "split": "train", "type": "passthrough.default"}]
    with pytest.warns(CurriWarning, match="gets them as they are"):
        build({"judge": "tests.tiny:likes_a", "max_new_tokens": 4}, datasets=datasets)


def test_a_killed_run_resumes_to_the_unbroken_weights():
    curri = {"prompt_scorer": SPREAD, "labels": "soft", "reference_policy": {"name": "interval", "every": 2}}
    settings = {"num_epochs": 6, "saves_per_epoch": 1, "val_set_size": 0.1, "evals_per_epoch": 1, "save_total_limit": 9}

    def start():
        command = [sys.executable, "-m", "axolotl.cli.train", configure(curri, output_dir="killed", **settings)]
        with Path("killed.log").open("a") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": str(ROOT)})

    unbroken = build(curri, **settings)
    unbroken.train()
    unbroken.save_model("unbroken")
    process = start()
    while process.poll() is None and not Path("killed/checkpoint-6/trainer_state.json").exists():
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not Path("killed/adapter_model.safetensors").exists()
    Path("killed/checkpoint-15").mkdir(exist_ok=True)  # As if the kill had come in the middle of a save.
    assert start().wait() == 0, Path("killed.log").read_text()[-3000:]
    assert tiny.same(*(load_file(f"{name}/adapter_model.safetensors") for name in ("unbroken", "killed")))
    assert "Looking for an earlier checkpoint" in Path("killed.log").read_text()
