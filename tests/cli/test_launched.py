"""Our commands under `accelerate launch`, on two processes."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

SPREAD = "'{name: perplexity_spread, samples: 2, max_new_tokens: 3}'"
TRAIN = "--model_name_or_path model --dataset_name ranked.csv --test_size 0.4 --num_train_epochs 1 --save_strategy no"
EVALUATE = "evaluate out --judge tests.distributed.commands:judge --max_new_tokens 4 --max_length 64"
COMMANDS = [
    "audit ranked.csv --output clean.jsonl",
    f"score ranked.csv --model model --prompt_scorer {SPREAD}",
    f"plan ranked.csv --model model --prompt_scorer {SPREAD} --output ordered.jsonl",
    f"train {TRAIN} --output_dir out --prompt_scorer {SPREAD} --per_device_train_batch_size 2 --learning_rate 0.01",
    f"{EVALUATE} --output launched.json",
    "report out",
    "export out merged",
]


def leaves(value):
    if isinstance(value, dict | list):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in leaves(each)]
    return [value]


@pytest.mark.slow
def test_they_share_the_work_and_answer_once(curri, monkeypatch):
    Path("commands.txt").write_text("\n".join(f"{command} --json" for command in COMMANDS))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(probe.getsockname()[1])]
    # Accelerate has no other way to start processes on CPUs without MPI.
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2", *address]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [*launcher, "-m", "tests.distributed.commands"], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    results = [json.loads(text) for text in re.findall(r"^\{$.*?^\}$", done.stdout, re.MULTILINE | re.DOTALL)]
    assert len(results) == len(COMMANDS)
    assert results[3]["steps"] == -(-(12 - len(tiny.lines(Path("out/_curri/held_out.jsonl")))) // 4)
    assert sorted(len(Path(f"judged-{rank}").read_text()) for rank in (0, 1)) == [4, 6]
    assert Path("merged/config.json").is_file()

    monkeypatch.setenv("CURRI_CACHE", "another-cache")
    assert leaves(results[4]) == [
        pytest.approx(leaf, rel=1e-3, abs=1e-5) if isinstance(leaf, float) else leaf
        for leaf in leaves(curri(*EVALUATE.split()))
    ]
