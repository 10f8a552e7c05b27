"""A GRPO run with the curriculum, of which a fixture holds a checkpoint.

`python -m tests.stored_grpo_run FOLDER` records it. It uses plain SGD at a constant learning rate, so that resuming
needs none of the trainer's pickles.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM

from curri_plugins import CurriculumCallback
from tests import rewarded, stored_runs, tiny

STOP = 12
ARGS = stored_runs.ARGS | {"max_steps": 24, "save_steps": STOP, "per_device_train_batch_size": 8}


def train(folder, checkpoint=None):
    """Returns each step's rows. The rewards are 0 or 1, and do not depend on the model."""
    steps = []

    def solved(number, **_):
        steps.append(number[::4])
        return [(1, 0, place % 2)[row % 3] for place, row in enumerate(number)]

    policy = AutoModelForCausalLM.from_pretrained(stored_runs.MODEL)
    policy.name_or_path = policy.config.name_or_path = "model"
    lora = tiny.lora(r=2, target_modules=["v_proj"])
    rewarded.build(folder, solved, CurriculumCallback(), policy=policy, peft=lora, **ARGS).train(checkpoint)
    return steps


def record(target):
    unwanted = shutil.ignore_patterns("*.pt", "*.pth", "*.bin", "*.md", "*.jinja", "tokenizer*")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        steps = train("out")
        shutil.copytree(f"out/checkpoint-{STOP}", target / f"checkpoint-{STOP}", ignore=unwanted)
        shutil.copy("out/_curri/prompts_without_signal.jsonl", target)
    (target / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
