"""Kill runs with SIGKILL at random moments, resume them, and compare the final weights with an unbroken run's.

python -m benchmarks.kills --kills 30
"""

import argparse
import gc
import json
import multiprocessing
import os
import pkgutil
import random
import signal
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

PHASES = {
    "scoring": "curri_plugins.curriculum.scoring:Scoring._score_distinct",
    "sampling": "curri_plugins.training.features.rounds:RoundSource._collect",
    "saving": "transformers:Trainer._save_checkpoint",
    "updates": "curri_plugins.training.features.reference:ReferenceUpdater.after_step",
}
SETUPS = [{"lora": lora, "processes": processes} for processes in (1, 2) for lora in (False, True)]


def train(folder: Path, lora: bool, rank: int, processes: int, port: int, kill: tuple[str, int, float] | None) -> None:
    """One process. `kill` is a phase, which entry into it, and the seconds from that entry to the signal."""
    os.environ |= {"CURRI_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    if processes > 1:
        os.environ |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"MASTER_ADDR": "127.0.0.1"}
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes)) | {"MASTER_PORT": str(port)}
    with (folder / f"log-{rank}").open("a") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)

    import torch

    from curri_plugins.curriculum import scoring
    from curri_plugins.models.weights.fingerprint import fingerprint
    from curri_plugins.sampling import online
    from tests import scenarios

    gc.freeze()
    torch.set_num_threads(1)
    online.PROMPTS_PER_CHUNK = scoring._ROWS_PER_CHUNK = 3  # So that a kill can fall between two chunks.
    durations = {
        phase: _watch(target, kill[1:] if kill and kill[0] == phase else None) for phase, target in PHASES.items()
    }
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    saving |= {"plugins": {"selector": "learnability"} if lora else {}}
    trainer = scenarios.build(
        folder, online=2, lora=lora, rows=12, num_train_epochs=3, gradient_accumulation_steps=2 // processes, **saving
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    (folder / f"result-{rank}.json").write_text(
        json.dumps({"weights": fingerprint(trainer.model), "durations": durations})
    )


def _watch(target: str, kill: tuple[int, float] | None) -> list[float]:
    """Time each call of the method `target`, and set the signal off during one of them."""
    owner, name = pkgutil.resolve_name(target.rpartition(".")[0]), target.rpartition(".")[2]
    stock, durations = getattr(owner, name), []

    def watched(*args: Any, **kwargs: Any) -> Any:
        timer = (
            threading.Timer(kill[1], os.kill, (os.getpid(), signal.SIGKILL))
            if kill and kill[0] == len(durations)
            else None
        )
        if timer:
            sys.setswitchinterval(1e-4)
            timer.start()
        start, result = time.perf_counter(), stock(*args, **kwargs)
        durations.append(time.perf_counter() - start)
        if timer:  # The call was quicker than in the unbroken run.
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, watched)
    return durations


def launch(folder: Path, lora: bool, processes: int, kill: Any = None, victim: int = 0) -> list[dict[str, Any]]:
    """Each rank's result, or none if the run was killed. As under torchrun, one rank's death ends the others."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("forkserver")
    # Accelerate imports DeepSpeed in every run, if it is installed. The preload passes over it if it is not.
    context.set_forkserver_preload(["tests.scenarios", "curri_plugins.training.attach", "deepspeed"])
    arguments = [(folder, lora, rank, processes, port, kill if rank == victim else None) for rank in range(processes)]
    workers = [context.Process(target=train, args=each) for each in arguments]
    for worker in workers:
        worker.start()
    for worker in [workers[victim]] if kill else workers:
        wait([worker.sentinel], timeout=300)
    for worker in workers:
        worker.kill()
        worker.join()
    if workers[victim].exitcode != (-signal.SIGKILL if kill else 0):
        raise RuntimeError(f"The run ended with {workers[victim].exitcode}:\n{(folder / 'log-0').read_text()[-4000:]}")
    return [] if kill else [json.loads((folder / f"result-{rank}.json").read_text()) for rank in range(processes)]


def trial(kills: int, seed: int, setups: list[dict[str, Any]] = SETUPS) -> Counter[tuple[str, bool]]:
    """How many kills in each phase were, and were not, followed by the same final weights."""
    rng, outcomes, unbroken = random.Random(seed), Counter[tuple[str, bool]](), {}
    with tempfile.TemporaryDirectory() as root:
        for number in range(kills):
            kind, phase = (number + number // len(PHASES)) % len(setups), list(PHASES)[number % len(PHASES)]
            setup = setups[kind]
            if kind not in unbroken:
                unbroken[kind] = launch(Path(root, f"unbroken-{kind}"), **setup)
            victim = rng.randrange(setup["processes"])
            durations = unbroken[kind][victim]["durations"][phase]
            (entry,) = rng.choices(range(len(durations)), weights=durations)
            launch(
                Path(root, str(number)), **setup, kill=(phase, entry, rng.random() * durations[entry]), victim=victim
            )
            same = {found["weights"] for found in launch(Path(root, str(number)), **setup)} == {
                unbroken[kind][0]["weights"]
            }
            outcomes[phase, same] += 1
            print(f"{setup}, rank {victim} killed in {phase} {entry + 1}: {'same' if same else 'DIFFERENT'}")
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    same = sum(count for (_, is_same), count in trial(options.kills, options.seed).items() if is_same)
    print(f"{same} of {options.kills} resumed runs ended with the weights of the unbroken run.")
    sys.exit(same != options.kills)
