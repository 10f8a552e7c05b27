"""What is for accelerators, as far as a CPU can be made to do it."""

import math

import pytest
import torch
from accelerate import dispatch_model
from transformers import AutoModelForCausalLM

from curri_plugins import HealthCallback, attach
from tests import scenarios, tiny

GENTLE = {"online": True, "lora": True, "rows": 8, "adam_epsilon": 0.01}


@pytest.mark.slow
def test_fp16_with_steps_that_overflow_resumes_exactly(tmp_path):
    def run(resume=None, **settings):
        trainer = attach(scenarios.build(tmp_path, **GENTLE, fp16=True, groups={}, **settings), HealthCallback(2))
        trainer.accelerator.native_amp = True  # Accelerate turns it off on a CPU.
        trainer.accelerator.scaler = scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=2.0**25)
        kinds, layer = set(), trainer.model.get_base_model().model.layers[0].mlp.up_proj.base_layer
        layer.register_forward_hook(lambda module, args, output: (module.training and kinds.add(output.dtype)) or None)
        trainer.train(resume)
        assert kinds == {torch.float16}
        return trainer, scaler.get_scale()

    unbroken, scale = run(num_train_epochs=6, save_strategy="steps", save_steps=7)
    assert 2**13 < scale < 2**25
    assert all(map(math.isfinite, tiny.logged(unbroken)))
    assert tiny.logged(unbroken, "curri/kl_to_start")[-1] > 0
    resumed, _ = run(str(tmp_path / "checkpoint-7"), num_train_epochs=6)
    assert tiny.logged(resumed) == tiny.logged(unbroken)
    assert tiny.same(tiny.weights(resumed.model), tiny.weights(unbroken.model))


@pytest.mark.parametrize("placement", ["auto", "hooks"])
@pytest.mark.slow
def test_a_device_map_changes_nothing(tmp_path, placement):
    tiny.model().save_pretrained(tmp_path)
    found = []
    for device_map in (None, "auto"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map).to(tiny.DEVICE)
        if device_map and placement == "hooks":  # Those by which a split model's inputs go from device to device.
            parts = (
                "model.embed_tokens",
                "model.rotary_emb",
                "model.layers.0",
                "model.layers.1",
                "model.norm",
                "lm_head",
            )
            dispatch_model(model, dict.fromkeys(parts, model.device.index or "cpu"), force_hooks=True)
            assert hasattr(model.model.layers[1], "_hf_hook")
        torch.manual_seed(0)
        (trainer := scenarios.build(tmp_path / "out", policy=model, **GENTLE)).train()
        found.append(scenarios.comparable(trainer))
    assert found[1] == [pytest.approx(log, abs=1e-4) for log in found[0]]


def test_weights_that_are_offloaded_are_refused(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    parts = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), "cpu")
    placed = {"device_map": parts | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offloaded"}
    with pytest.raises(ValueError, match="offloaded"):
        scenarios.build(
            tmp_path / "out", policy=AutoModelForCausalLM.from_pretrained(tmp_path, **placed), **GENTLE
        ).train()
