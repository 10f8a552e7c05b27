"""The trainer tests on CUDA, and the benchmarks on a random 1B model, with no network: `make gpu-check`.

Each part has ten minutes. `--download` fetches, on a machine with a network, the wheels that the other one lacks.
"""

import argparse
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
_ENGINE = ["tests/models", "tests/training/test_packing.py", "tests/training/test_costs.py"]
_STEERED = ["tests/training/test_target_kl.py", "tests/training/test_grpo.py"]
_STEERED += ["tests/training/test_grpo_packing.py", "tests/training/test_grpo_generation.py"]
TESTS = {
    "engine-tests": _ENGINE,
    "target-kl-and-grpo": _STEERED,
    "trainer-tests": ["tests/training", *(f"--ignore={path}" for path in (*_ENGINE, *_STEERED))],
}
BENCHMARKS = {
    "training": ["pairs"],
    "sampling": ["scoring", "lora", "--bf16"],
    "online": ["online"],
    "grpo": ["grpo_step", "grpo_update"],
    "grpo-generation": ["grpo_128", "grpo_1024", "grpo_batching", "--bf16"],
    "vllm": ["vllm", "--bf16"],
}
TWO_PROCESSES = "two-processes"
_WORDS = 49_152


def missing(installed: dict[str, str]) -> list[str]:
    """What is not `installed`, or not in a version that will do, in the versions of this environment."""
    installed = {name: version for name, version in installed.items() if name != "curri-plugins"}  # The checkout runs.
    found, waiting = {}, [*map(Requirement, ["curri-plugins", "gguf", "hypothesis", "pytest-xdist", "tensorboard"])]
    while waiting:
        name = canonicalize_name((need := waiting.pop()).name)
        if name not in found and not (name in installed and need.specifier.contains(installed[name], prereleases=True)):
            found[name] = metadata.version(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return [f"{name}=={version}" for name, version in sorted(found.items()) if name != "curri-plugins"]


def download(options: argparse.Namespace) -> int:
    listed = re.findall(r"^([\w.-]+)[ =]+(\d\S*)", options.download.read_text(), re.MULTILINE)
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + [
        "--platform=manylinux2014_x86_64"
    ]
    target = ["--only-binary=:all:", f"--python-version={options.python_version}", *platforms]
    if not (wanted := missing({canonicalize_name(name): version for name, version in listed})):
        print("The other machine has every package. There is nothing to download.")
        return 0
    return subprocess.call(
        [sys.executable, "-m", "pip", "download", "--no-deps", *target, "-d", options.wheels, *wanted]
    )


def write_workload(folder: Path, is_small: bool) -> None:
    """A tokenizer of made-up words, a configuration, and pairs with about UltraFeedback's lengths."""
    from transformers import LlamaConfig

    from benchmarks.shrinking import write_model

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=256 if is_small else _WORDS, **sizes)  # `--random-1b` replaces its sizes.
    rng, words = random.Random(0), write_model(config, folder)
    with (folder / "pairs.jsonl").open("w") as file:
        for _ in range(400):
            lengths = {
                "prompt": rng.lognormvariate(4.6, 1),
                "chosen": rng.expovariate(1 / 300),
                "rejected": rng.expovariate(1 / 250),
            }
            print(
                json.dumps({name: " ".join(rng.choices(words, k=1 + int(n))) for name, n in lengths.items()}), file=file
            )


def command(part: str, folder: Path, is_rehearsal: bool) -> list[str]:
    if part in TESTS:
        return ["pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--disable-warnings", "--tb=short", *TESTS[part]]
    write_workload(model := folder / "model", is_rehearsal)
    if part == TWO_PROCESSES:
        train = ["train", "--model_name_or_path", model, "--dataset_name", model / "pairs.jsonl", "--chat"]
        train += ["--output_dir", folder / "run", "--max_steps", 2 if is_rehearsal else 20]
        launch = ["torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "-m", "curri_plugins"]
        return [*map(str, launch + train)]
    size = ["--repeats", "1"] if is_rehearsal else ["--random-1b", "--scale", "2"]
    given = [model / "pairs.jsonl", "--model", model, "--results", folder / "benchmarks.jsonl"]
    return ["benchmarks", *map(str, given), *size, "--only", *BENCHMARKS[part]]


def run(arguments: list[str], log: Path, environment: dict[str, str]) -> str:
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, start_new_session=True, **streams
        )
    try:
        return "failed" if process.wait(SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        return "out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def check(options: argparse.Namespace) -> int:
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("PyTorch sees no GPU. With --rehearse, the parts run on the CPU with a tiny model.")
    card = "CPU rehearsal" if options.rehearse else torch.cuda.get_device_name()
    (folder := (options.output / re.sub(r"\W+", "-", card)).resolve()).mkdir(parents=True, exist_ok=True)
    environment = {"CUDA_VISIBLE_DEVICES": "0", **os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {"CURRI_TEST_DEVICE": "cuda"}
    versions = {name: metadata.version(name) for name in ("torch", "transformers", "trl", "peft")}
    outcomes = []
    lacks = {"vllm": not find_spec("vllm"), TWO_PROCESSES: not options.rehearse and torch.cuda.device_count() < 2}
    for part in options.parts or [*TESTS, *BENCHMARKS, TWO_PROCESSES]:
        if lacks.get(part):
            print(f"{part}: not run, since this machine lacks what it needs.")
            continue
        began, log = time.perf_counter(), folder / f"{part}.log"
        cards = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}
        given = environment | (cards if part == TWO_PROCESSES and not options.rehearse else {})
        outcomes.append(run(command(part, folder, options.rehearse), log, given))
        record = {"card": card, **versions, "outcome": outcomes[-1], "seconds": round(time.perf_counter() - began)}
        (folder / f"{part}.json").write_text(json.dumps(record, indent=2))
        print(f"{part} on {card}: {outcomes[-1]}, in {record['seconds']} s. See {log}", flush=True)
    return int(set(outcomes) != {"passed"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*TESTS, *BENCHMARKS, TWO_PROCESSES], help="by default all")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, to see that the parts run")
    parser.add_argument("--download", type=Path, metavar="FILE", help="what `pip list` prints on the other machine")
    parser.add_argument("--python-version", default="3.12", help="of the other machine")
    parser.add_argument("--wheels", default="wheels", metavar="FOLDER")
    options = parser.parse_args()
    return download(options) if options.download else check(options)


if __name__ == "__main__":
    sys.exit(main())
