"""What a run would spend on a GPU outside its passes, counted on a CPU."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from curri_plugins import OnlineSamplingCallback, PackingCallback, ReferenceUpdateCallback, attach, online_dataset
from curri_plugins.base import files
from curri_plugins.evaluation import origins
from curri_plugins.models import loading
from curri_plugins.models.generation import budget
from curri_plugins.models.generation.engine import Engine
from curri_plugins.models.weights import fingerprint, sharding
from curri_plugins.training.features import rounds
from curri_plugins.training.features.packing import ReferenceCache
from tests import scenarios, tiny
from tests.counting import Transfers


def counted(monkeypatch, owner, name):
    calls, stock = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or stock(*args, **kwargs))
    return calls


def online(folder, *callbacks, judge=tiny.likes_a, every="epoch", anchor="current", **args):
    sampling = OnlineSamplingCallback(judge=judge, resample_every=every, max_new_tokens=3, anchor=anchor)
    return attach(tiny.trainer(folder, sampling, *callbacks, data=online_dataset(tiny.prompts(4)), **args))


def test_no_round_hashes_the_weights(tmp_path, monkeypatch):
    hashed = counted(monkeypatch, rounds, "fingerprint")
    online(tmp_path, num_train_epochs=3).train()
    assert not hashed
    model = tiny.model()
    with Transfers() as transfers:
        before = fingerprint.checksum(model)
    assert transfers.syncs == 1
    weight = model.lm_head.weight.data
    weight[3, 3] = weight[3, 3].nextafter(torch.tensor(9.0))
    assert fingerprint.checksum(model) != before == fingerprint.checksum(tiny.model())


def test_a_round_that_goes_by_the_hash_of_all_weights_is_still_reused(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tiny.likes_a, "cache_key", lambda: "the same", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "checksum", fingerprint.fingerprint)
        online(tmp_path).train()
    finished = tmp_path / "_curri" / "rounds" / "round-0001.jsonl"
    as_format_1 = finished.read_text().replace(f'{{"version": {files.FORMAT_VERSION},', '{"version": 1,')
    finished.with_suffix(".partial.jsonl").write_text(as_format_1)
    online(tmp_path).train()
    assert "reusing 4 pairs" in capsys.readouterr().out


@pytest.mark.parametrize(("has_room", "moves"), [(True, 3), (False, 7)])
def test_at_every_step_the_judge_stays_on_the_device_if_there_is_room(tmp_path, monkeypatch, has_room, moves):
    monkeypatch.setattr(budget, "fits_beside_peak", lambda device, size: has_room)
    moved = counted(monkeypatch, loading.OffloadedModel, "_move_home")
    model = tiny.model(auto=AutoModelForSequenceClassification, num_labels=1)
    judge = [{"name": "reward_model", "model": model, "tokenizer": tiny.tokenizer()}, tiny.likes_a]
    online(tmp_path, judge=judge, every="step", num_train_epochs=3).train()
    assert len(moved) == moves  # The last is at the end of the run.


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.matrix
def test_an_anchored_reference_goes_to_the_device_once_training_has_shown_the_room(tmp_path, monkeypatch, lora):
    asked = []
    monkeypatch.setattr(budget, "fits_beside_peak", lambda *_: not asked.append(trainer.state.global_step))
    moving, peft = ReferenceUpdateCallback("interval", every=1), tiny.lora() if lora else None
    trainer = online(tmp_path, moving, every="step", anchor="initial", peft=peft, num_train_epochs=3)
    copies = counted(monkeypatch, torch.Tensor, "to")
    trainer.train()
    assert len(asked) == 1 < asked[0]
    assert any(args[1:] == ("cpu",) for args in copies) != lora


def test_the_reference_is_looked_over_once_a_step(tmp_path, monkeypatch):
    looks = counted(monkeypatch, ReferenceCache, "_hash_some_weights")
    attach(tiny.trainer(tmp_path, PackingCallback(), gradient_accumulation_steps=3)).train()
    assert len(looks) == 2


def test_the_first_batch_check_reads_a_few_tokens(tmp_path):
    data = tiny.pairs(8, prompt=["a b c " * 15] * 8)
    trainer, sizes = attach(tiny.trainer(tmp_path, PackingCallback(), data=data, per_device_train_batch_size=8)), []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    trainer.train()
    stock, packed, *_ = sizes
    assert packed < stock == 3 * 16


def test_a_resumed_run_keeps_its_sampling_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "free_memory", lambda device: 60_000)
    unbroken = online(tmp_path, num_train_epochs=2, save_strategy="steps", save_steps=1)
    unbroken.train()
    assert json.loads((tmp_path / "checkpoint-1" / "curri" / "state.json").read_text())["sampling_budget"] == [64, 2]
    (tmp_path / "_curri" / "rounds" / "round-0002.jsonl").unlink()
    monkeypatch.setattr(budget, "free_memory", lambda device: 10**9)
    engines, resumed = counted(monkeypatch, Engine, "sample"), online(tmp_path, num_train_epochs=2)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert {engine.budget for engine, *_ in engines} == {(64, 2)}
    assert scenarios.comparable(resumed) == scenarios.comparable(unbroken)


def test_on_an_accelerator_an_evaluation_has_the_baselines_precision(tmp_path, monkeypatch):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert origins.choose_dtype(tmp_path, tiny.model()) == "float32"
    with monkeypatch.context() as patch:
        patch.setattr(origins, "PartialState", lambda: torch.empty(0, device="meta"))
        dtype = origins.choose_dtype(tmp_path)
        assert origins.choose_dtype(tmp_path, tiny.model()) == "float32"
    model = loading.load_models("model", tmp_path, dtype=dtype).policy.module
    assert 2 * sharding.whole_size(model) == sharding.whole_size(tiny.model())
