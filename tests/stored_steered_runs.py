"""Runs with a KL target, of which each format's fixture from 3 on holds a checkpoint.

`python -m tests.stored_steered_runs FIXTURE` records them. They use plain SGD, so that they need no pickle to resume.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from curri_plugins import HealthCallback, TargetKLCallback
from tests import rewarded, stored_runs, tiny

KINDS = ("dpo", "grpo")
STOP = 10
TARGET = 0.02


def script(kind, folder, *callbacks):
    policy = AutoModelForCausalLM.from_pretrained(stored_runs.MODEL)
    policy.name_or_path = policy.config.name_or_path = "model"
    args = {"optim": "sgd", "lr_scheduler_type": "constant", "max_steps": 30, "save_steps": STOP}
    args |= {"policy": policy, "peft": tiny.lora(r=2, target_modules=["v_proj", "down_proj"])}
    callbacks = TargetKLCallback(TARGET), HealthCallback(), *callbacks
    if kind == "grpo":
        return rewarded.build(folder, tiny.likes_a, *callbacks, **args)
    return tiny.trainer(folder, *callbacks, **args)


if __name__ == "__main__":
    for kind in KINDS:
        with tempfile.TemporaryDirectory() as folder:
            script(kind, folder).train()
            target = Path(sys.argv[1], f"steered_{kind}", f"checkpoint-{STOP}")
            shutil.copytree(f"{folder}/checkpoint-{STOP}", target, ignore=stored_runs.UNWANTED)
