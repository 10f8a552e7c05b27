"""A run leaves the model as it found it, keeps out of other runs' folders, and does not slow down."""

import math
import subprocess
import sys

import pytest
import torch

from curri_plugins import (
    CurriculumCallback,
    CurriError,
    OfflineSamplingCallback,
    PackingCallback,
    ReferenceUpdateCallback,
    attach,
    load_preferences,
)
from curri_plugins.base import files
from tests import scenarios, tiny
from tests.tiny import After


def stop_at(last):
    def stop(step):
        if step == last:
            raise KeyboardInterrupt

    return After(stop)


def moving():
    return ReferenceUpdateCallback("interval", every=2)


@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.matrix
def test_a_stopped_lora_run_leaves_no_stale_reference(tmp_path, ours):
    model = tiny.model()
    stopped = tiny.trainer(tmp_path, moving(), stop_at(3), policy=model, peft=tiny.lora())
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    trainer = tiny.trainer(tmp_path, *[moving()] * ours, policy=model, peft=tiny.lora(), max_steps=1)
    trainer.train()
    assert tiny.logged(trainer) == pytest.approx([math.log(2)], abs=1e-5)


@pytest.mark.parametrize("failure", ["step", "forward", "refusal"])
@pytest.mark.matrix
def test_after_any_error_the_model_is_as_it_was(tmp_path, failure):
    def state():
        hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in trainer.model.modules()]
        trainable = {name: value.requires_grad for name, value in trainer.model.named_parameters()}
        return hooks, trainable, [*trainer.model.peft_config], "save_pretrained" in vars(trainer.model)

    def fail(module, args):
        if failure == "forward" and trainer.state.global_step == 3:
            raise KeyboardInterrupt

    # transformers leaves a hook of its own for gradient checkpointing.
    trainer = tiny.trainer(
        tmp_path, stop_at(3 if failure == "step" else 9), peft=tiny.lora(), gradient_checkpointing=False
    )
    trainer.model.get_base_model().model.layers[1].register_forward_pre_hook(fail)
    before = state()
    curriculum = CurriculumCallback(tiny.column("absent") if failure == "refusal" else "length")
    with pytest.raises((KeyboardInterrupt, CurriError)):
        attach(trainer, moving(), PackingCallback(), curriculum).train()
    assert state() == before
    assert trainer.model.config._attn_implementation == "sdpa"


@pytest.mark.slow
def test_a_second_live_run_in_the_folder_is_refused(tmp_path):
    def start_another(step):
        if step == 3:
            with pytest.raises(CurriError, match="Another run is using"):
                tiny.trainer(tmp_path, moving(), peft=tiny.lora()).train()
            assert len(tiny.events(tmp_path, "reference_update")) == 1

    trainer = tiny.trainer(tmp_path, moving(), After(start_another), peft=tiny.lora())
    assert trainer.train().global_step == 6


@pytest.mark.slow
def test_a_killed_run_leaves_no_lock(tmp_path):
    script = """
import pathlib, sys
from curri_plugins.training.log import RunLock
held = RunLock(pathlib.Path(sys.argv[1]))
input("locked\\n")
"""
    command = [sys.executable, "-c", script, tmp_path / "_curri"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(CurriError, match="Another run is using"):
            tiny.trainer(tmp_path, moving(), peft=tiny.lora()).train()
        other.kill()
    assert tiny.trainer(tmp_path, moving(), peft=tiny.lora()).train().global_step == 6


@pytest.mark.parametrize("online", [True, "step"])
@pytest.mark.slow
def test_a_late_step_encodes_and_remembers_no_more_than_an_early_one(tmp_path, monkeypatch, online):
    written, stock = {}, files.write_json

    def write_json(path, record):
        stock(path, record)
        written[trainer.state.global_step] = written.get(trainer.state.global_step, 0) + path.stat().st_size

    monkeypatch.setattr(files, "write_json", write_json)
    plugins = {"prompt_scorer": "length", "reference_policy": "fixed"}
    args = {"num_train_epochs": 12, "save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer = scenarios.build(tmp_path, online=online, rows=4, lora=True, plugins=plugins, **args)
    trainer.train()
    remembered = [(tmp_path / f"checkpoint-{n}/curri/reference_log_probs.safetensors").stat().st_size for n in (2, 11)]
    assert written[11] < 1.1 * written[2]
    assert remembered[1] < 1.1 * remembered[0]
    assert len(tiny.plan(tmp_path)["traversals"]) == (12 if online is True else 1)


def test_picking_pairs_with_a_diverged_model_says_so(tmp_path):
    trainer = tiny.trainer(tmp_path, data=load_preferences(tiny.rankings(2), "list"))
    trainer.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(CurriError, match="diverged"):
        attach(trainer, OfflineSamplingCallback()).train()
