"""Large data: the time to the first step, and the memory of a long stream."""

import contextlib
import itertools
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
from trl import DPOConfig, DPOTrainer

from benchmarks.workload import Workload, write_like
from curri_plugins import GroupCallback, load_preferences
from curri_plugins.cli.main import main

_STREAM_ROWS = 100_000, 1_000_000


class _Begun(BaseException):
    pass


def first_step(workload: Workload, side: str, count: int) -> dict[str, Any]:
    """From a file of pairs that no cache knows. `curri train` is `watched` by default, for which it first samples."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(DPOTrainer, "training_step", side_effect=_Begun):
        write_like(workload, path := Path(folder, "pairs.jsonl"), count)
        datasets.config.HF_DATASETS_CACHE, output, began = Path(folder), f"{folder}/out", time.perf_counter()
        with contextlib.suppress(_Begun):
            if side != "trl":
                given = ["--model_name_or_path", workload.model_name, "--dataset_name", str(path)]
                given += [] if side == "watched" else ["--no_health", "--learning_rate", "1e-6"]
                main(["train", *given, "--output_dir", output, "--chat"])
            else:
                dataset = datasets.load_dataset("json", data_files=str(path), split="train").map(_as_chat)
                args = DPOConfig(**workload.trainer_settings(output))
                DPOTrainer(workload.model_name, args=args, train_dataset=dataset).train()
            raise RuntimeError("The first step was not reached.")
        return {"seconds": time.perf_counter() - began, "work": count}


def _as_chat(row: dict[str, Any]) -> dict[str, Any]:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


def stream(workload: Workload) -> dict[str, Any]:
    """Adjacent pairs, from our reader to the trainer's batches. The model and its tokenizer are left out."""
    peaks, began = [], time.perf_counter()

    def records() -> Iterator[dict[str, Any]]:
        for number in itertools.count():
            if number in _STREAM_ROWS:
                peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
            yield {"prompt": f"p{number // 4}", "chosen": "a", "rejected": f"b{number}"}

    rows = load_preferences(datasets.IterableDataset.from_generator(records))
    with tempfile.TemporaryDirectory() as folder:
        args = DPOConfig(**workload.trainer_settings(folder) | {"max_steps": 1, "per_device_train_batch_size": 64})
        trainer = DPOTrainer(workload.model_name, args=args, train_dataset=rows, callbacks=[GroupCallback()])
        trainer.train_dataset = rows.map(lambda row: {"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]})
        for _ in trainer.get_train_dataloader():
            if len(peaks) == len(_STREAM_ROWS):
                break
    return {"seconds": time.perf_counter() - began, "work": _STREAM_ROWS[-1], "added_gb": peaks[-1] - peaks[0]}
